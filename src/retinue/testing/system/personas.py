"""Personas: canned answers that stand in for agents."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import msgspec

from retinue.kernel import (
    AgentRequest,
    BaseFilter,
    InvocationContext,
    Reply,
    StateError,
    UsageError,
    Value,
    as_text,
    choices,
    take_conversation,
    to_jsonable,
)
from retinue.pool.root import SAID, TASK
from retinue.testing.foreign.agent import RequestAgent
from retinue.testing.foreign.routes import last_heard
from retinue.testing.replay.filter import NextAgent
from retinue.testing.replay.recording import AnswerCache, is_foreign
from retinue.testing.system.matching import folded

NOT_SURE = "I am not sure."


class PersonaLine(Value, frozen=True):
    """One answer of a persona."""

    text: str = ""
    state: dict[str, Any] = {}
    transfer: str | None = None
    escalate: bool = False


class Persona:
    """Answers with the first of `facts` whose keyword it hears, else `script`, else `default`.

    A keyword may stand anywhere in the message, in any case. Only a message that matches no fact
    uses up a line of the script. An answer is text, data (said as JSON), or a dict of any of
    `text`, `state`, `transfer` and `escalate`.

    In a conversation it hears the replies since the user's message, latest first, and then that
    message. A pooled agent's persona goes by its id, or else its template's. In a crew file,
    `name`, `goal` and `expected` are remarks.

    In a crew of another framework, the agent is the one whose system prompt holds `prompt_has`.
    Given alone, that only names the agent, which stays real. There, `state` and `escalate` do
    nothing, and `transfer` calls the handoff tool.
    """

    def __init__(
        self,
        *,
        facts: Mapping[str, Any] | None = None,
        script: Iterable[Any] | None = None,
        default: Any = None,
        prompt_has: str | None = None,
    ) -> None:
        if not (prompt_has is None or (isinstance(prompt_has, str) and prompt_has.strip())):
            raise UsageError('prompt_has must be a part of a prompt, such as "You are billing".')
        if not isinstance(facts, Mapping | None):
            raise UsageError('facts must map keywords to replies, as in {"price": "5 euros"}.')
        if isinstance(script, str | Mapping) or not isinstance(script, Iterable | None):
            raise UsageError('script must be a list of replies, as in ["first", "second"].')
        self.prompt_has = prompt_has
        self.plays = prompt_has is None or (facts, script, default) != (None, None, None)
        self.facts = {str(key): _line(value) for key, value in (facts or {}).items()}
        self.script = [_line(value) for value in script or ()]
        self.default = _line(NOT_SURE if default is None else default)


def _line(given: Any) -> PersonaLine:
    try:
        value = to_jsonable(given)
    except StateError as error:
        raise UsageError(f"A reply must be text or plain data, but {error}.") from None
    if not isinstance(value, dict | list):
        return PersonaLine("" if value is None else str(value))
    fields = PersonaLine.__struct_fields__
    if isinstance(value, list) or value.keys().isdisjoint(fields):
        return PersonaLine(as_text(value))
    if wrong := [key for key in value if key not in fields]:
        raise UsageError(
            f"A reply has no field {wrong[0]!r}. {choices(wrong[0], fields)} "
            'If it is all data, give it as {"text": {...}}.'
        )
    try:
        line = msgspec.convert({**value, "text": as_text(value.get("text", ""))}, PersonaLine)
    except msgspec.ValidationError as error:
        raise UsageError(f"The reply {as_text(value):.80} is not valid: {error}.") from None
    # State keeps the types that JSON lacks, such as Decimal.
    return line.replace(state=dict(given.get("state", {}))) if isinstance(given, dict) else line


class Personas(BaseFilter):
    """Answers for each agent that has a persona, under its name or its id in a pool."""

    observes_only = True

    def __init__(
        self,
        personas: Mapping[str, Persona],
        lines: AnswerCache,
        position: Callable[[InvocationContext], Hashable],
    ) -> None:
        self._personas = personas
        self._lines = lines
        self._position = position
        self.replaced: set[str] = set()  # The agents for which a persona has answered.
        self.real: set[str] = set()  # The agents that ran, and the ids of pooled ones.

    async def agent(
        self, ctx: InvocationContext, request: AgentRequest, call_next: NextAgent
    ) -> Reply:
        names = [request.agent.name]
        if is_foreign(ctx.run_id):
            names = names if isinstance(request.agent, RequestAgent) else []
        elif len(ctx.path) == 1:
            # With one of these keys, a pool runs its agent for an errand and not for an answer.
            names = [] if SAID in ctx.state or TASK in ctx.state else [ctx.session_id, *names]
        name = next((name for name in names if name in self._personas), None)
        if name is None:
            self.real.update(names)
            return await call_next(request)
        self.replaced.add(request.agent.name)
        line = self._choose(ctx, name)
        if isinstance(request.agent, RequestAgent):
            return Reply(await request.agent.play(ctx, line.text, line.transfer))
        return await _act(ctx, line)

    def _choose(self, ctx: InvocationContext, name: str) -> PersonaLine:
        persona, position = self._personas[name], self._position(ctx)
        # After a crash, a function's threads may make their calls in another order.
        self._lines.release(position, but=name)
        for text in map(folded, _heard(ctx)):
            for keyword, line in persona.facts.items():
                if folded(keyword) in text:
                    return line
        return self._lines.take(position, name, persona.script) or persona.default


def _heard(ctx: InvocationContext) -> list[str]:
    """The replies since the user's message or the delegated one, latest first, then that."""
    messages, topic = ctx.messages, ctx.message
    if isinstance(ctx.agent, RequestAgent):
        messages = list(ctx.agent.request.messages)
        topic = last_heard(ctx.agent.request)
    replies = []
    for message in reversed(messages):
        if message.role == "user" and not message.agent:
            break
        if message.role == "assistant" and message.text:
            replies.append(message.text)
    return [*replies, topic]


async def _act(ctx: InvocationContext, line: PersonaLine) -> Reply:
    agent, transfer = ctx.agent, line.transfer
    ctx.state.update(line.state)
    for tool in agent.tools:
        if transfer and tool.transfers and getattr(tool, "target", None) == transfer:
            await tool.run(ctx, {})  # The agent passes the conversation on with this tool.
            transfer = None
    if agent.output_schema not in (None, str) and line.text:
        try:
            msgspec.json.decode(line.text)
        except msgspec.DecodeError:
            raise UsageError(
                f"{agent.name!r} has an output_schema, but its persona said {line.text[:80]!r}. "
                "Give the persona data that fits the schema."
            ) from None
    take_conversation(ctx)
    return Reply(line.text, escalated=line.escalate, transfer=transfer)
