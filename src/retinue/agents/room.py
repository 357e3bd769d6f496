"""Agents in a group chat."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Unpack

from retinue._util.checks import check_count
from retinue.agents.function import resolved, takes_context
from retinue.agents.llm import prompts
from retinue.agents.llm.toolbox import list_agents
from retinue.agents.mentions import fold, mentions
from retinue.agents.until import FreshState, check_until
from retinue.agents.workflow import Workflow
from retinue.kernel import (
    AgentOptions,
    BaseAgent,
    InvocationContext,
    Message,
    ModelChoice,
    ModelRequest,
    Reply,
    UsageError,
    Warned,
    check_model,
    choices,
)

Speaker = Literal["mention", "round_robin", "model"] | Callable[[InvocationContext], Any]
SPEAKERS = ("mention", "round_robin", "model")
WORD = re.compile(r"\w[\w\\-]*")
MAX_ANSWER = 500  # Characters of the model's answer that are searched for a name.


class RoomAgent(Workflow):
    """Its sub-agents take turns in one conversation. It replies as the last that said anything.

    It ends when a member escalates, when `until` holds, or after `max_turns`.

    Args:
        speaker: Who has the next turn. With "mention", each member that the message or a reply
            mentions as @name, and else the next in order. With "model", whom `model` picks. A
            function of the context returns a member or its name, or None to end. A resume calls
            that function again, so it must be deterministic.
        until: A function of the state, as a cycle's is, and perhaps of the context after it.
        max_turns: With None, the run's `Limits` end it.
        model: It picks the speakers, and serves the members that have no model.
    """

    catches_escalation = True

    def __init__(
        self,
        name: str,
        *,
        sub_agents: Iterable[BaseAgent],
        speaker: Speaker = "mention",
        until: Callable[..., Any] | None = None,
        max_turns: int | None = 10,
        model: ModelChoice | None = None,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(name, sub_agents=sub_agents, **options)
        if not (callable(speaker) or speaker in SPEAKERS):
            raise UsageError(
                f"speaker is {speaker!r:.80}. {choices(str(speaker), SPEAKERS)} "
                "Or give a function of the context."
            )
        check_until(until)
        check_count("max_turns", max_turns, optional=True)
        check_model(model)
        self.speaker = speaker
        self.until = until
        self.max_turns = max_turns
        self.model = model
        self._names = [agent.name for agent in self.sub_agents]
        if len(set(map(fold, self._names))) < len(self._names):
            raise UsageError(
                f"Two members of {name!r} have the same name, but perhaps for its case, so a "
                "mention could not tell them apart. List each member once, or rename one."
            )

    async def run(self, ctx: InvocationContext) -> Reply:
        if (until := self.until) is None:
            return await self._talk(ctx, None)

        def holds(state: Mapping[str, Any]) -> Any:
            return until(state, ctx) if takes_context(until) else until(state)

        with FreshState(ctx, holds, self._output_keys) as state:
            return await self._talk(ctx, state)

    async def _talk(self, ctx: InvocationContext, state: FreshState | None) -> Reply:
        result, said = Reply(), ctx.message
        spoken: list[str] = []
        mentioned: list[str] = []  # Those who have yet to answer, in order.
        while len(spoken) != self.max_turns:
            last = spoken[-1] if spoken else None
            if self.speaker == "mention":
                named = mentions(said, self._names)[0]
                mentioned += [name for name in named if name != last and name not in mentioned]
            name = mentioned.pop(0) if mentioned else await self._choose(ctx, last)
            if name is None:
                return result
            reply = await ctx.call(self.sub_agents[self._names.index(name)])
            spoken.append(name)
            result, said = reply if reply.text else result, reply.text
            all_spoke = set(spoken).issuperset(self._names)
            if reply.escalated or (state is not None and await state.ends_cycle(all_spoke)):
                return result
        if state is not None:
            text = f"The room stopped at max_turns={self.max_turns}, and `until` never held."
            ctx.emit(Warned(text))
        return result

    async def _choose(self, ctx: InvocationContext, last: str | None) -> str | None:
        if callable(self.speaker):
            chosen = await resolved(self.speaker(ctx))
            name = chosen.name if isinstance(chosen, BaseAgent) else chosen
            if name is not None and name not in self._names:
                raise UsageError(
                    f"The speaker function of {self.name!r} gave {name!r:.80}, which is no member. "
                    f"{choices(str(name), self._names)} Return None to end the chat."
                )
            return name
        if self.speaker == "model" and (picked := await self._ask_model(ctx)):
            return picked
        return self._names[(self._names.index(last) + 1) % len(self._names) if last else 0]

    async def _ask_model(self, ctx: InvocationContext) -> str | None:
        question = prompts.WHO_SPEAKS.format(names=", ".join(self._names))
        request = ModelRequest(
            instruction=prompts.PICK_SPEAKER.format(agents=list_agents(self.sub_agents)),
            messages=[*ctx.messages, Message("user", question)],
        )
        answer = (await ctx.generate(request, private=True, allow_cutoff=True)).text
        # With an @ put before it, a bare name is found as a mention is: whole, and the longest.
        answer = answer[:MAX_ANSWER].replace("`", " ")
        for text in answer, *(f"@{answer[word.start() :]}" for word in WORD.finditer(answer)):
            if named := mentions(text, self._names)[0]:
                return named[0]
        ctx.emit(Warned("The room's model named no member, so the next in order spoke."))
        return None
