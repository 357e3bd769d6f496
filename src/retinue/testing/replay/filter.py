"""Replay: the filter that answers for models, tools and remote agents from a recording."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from typing import Any, cast

import msgspec

from retinue.agents import RemoteA2aAgent
from retinue.kernel import (
    AgentRequest,
    BaseFilter,
    BaseTool,
    ContextOverflow,
    Decision,
    Failure,
    ForeignModel,
    Hooks,
    InvocationContext,
    Media,
    Model,
    ModelRequest,
    ModelResponse,
    OutcomeUnknown,
    Pending,
    Reply,
    RunLog,
    ToolError,
    ToolRequest,
    as_text,
    read_result,
    resolve_model,
)
from retinue.models.wrappers import Wrapper
from retinue.testing.models import FunctionModel
from retinue.testing.replay.misses import ReplayMiss, missed, what_changed
from retinue.testing.replay.recording import (
    CALL_MODEL,
    AnswerCache,
    Question,
    Recording,
    ToolAnswer,
    model_question,
    person_question,
)
from retinue.tools.toolset import given_listings

NextAgent = Callable[[AgentRequest], Awaitable[Reply]]
NextModel = Callable[[ModelRequest], Awaitable[ModelResponse]]
NextTool = Callable[[ToolRequest], Awaitable[Any]]


class Replay(BaseFilter):
    """Equal calls take their recorded answers in order, once each.

    A miss ends the run and is kept in `misses`. With `live`, that call and all after it are made
    for real instead, and `went_live` says what was new in it. With `live_tools`, tools always are.

    The `innermost` hooks swap the model or tool, so that the system's own filters, permissions and
    checks of arguments all still run. A recorded answer has been through those filters already,
    so the outer hooks give it to the agent as it is.
    """

    def __init__(self, recording: Recording, *, live: bool, live_tools: bool) -> None:
        self.recording = recording
        self.live = live
        self.live_tools = live_tools
        self.misses: list[ReplayMiss] = []
        self.went_live: str | None = None
        self.innermost = Hooks(model=(self._swap_model,), tool=(self._swap_tool,))
        self._answers = AnswerCache()
        self._replayed: dict[Hashable, Any] = {}  # The answers that the outer hooks are to give.

    def decision(self, run: RunLog, pending: Pending) -> Decision | None:
        """What a person decided in the recording, unless that would permit a live call."""
        if pending.kind != "question" and (self.live or self.live_tools):
            return None
        for step in run.steps().values():
            waiting = [run.effects.doubt(step.key), *(item for item, _ in step.asked)]
            if any(item and item.id == pending.id for item in waiting):
                return cast(
                    "Decision | None", self._take(pending.id, person_question(step, pending))
                )
        return None

    async def agent(
        self, ctx: InvocationContext, request: AgentRequest, call_next: NextAgent
    ) -> Reply | str:
        if not (self.live or self.live_tools):
            given_listings.set(self.recording.listings)
        if isinstance(request.agent, RemoteA2aAgent):
            text = self._answer(ctx, Question("agent", request.agent.name, request.message))
            if text is not None:
                return str(text)
        return await call_next(request)

    async def model(
        self, ctx: InvocationContext, request: ModelRequest, call_next: NextModel
    ) -> Any:
        response = await call_next(request)
        return self._replayed.pop(_call_id(ctx), response)

    async def tool(self, ctx: InvocationContext, request: ToolRequest, call_next: NextTool) -> Any:
        output = await call_next(request)
        return self._replayed.pop(_call_id(ctx), output)

    async def _swap_model(
        self, ctx: InvocationContext, request: ModelRequest, call_next: NextModel
    ) -> ModelResponse:
        choice = chosen_model(ctx)
        answer = is_live(choice) and self._answer(ctx, model_question(ctx.agent.name, request))
        if isinstance(answer, Failure):
            choice = FunctionModel(lambda _: answer.replace(path=()).error(), name="recording")
        elif answer:
            choice = FunctionModel(lambda _: answer, name="recording")
            self._replayed[_call_id(ctx)] = answer
        return await ask_instead(ctx, choice, request, call_next)

    async def _swap_tool(
        self, ctx: InvocationContext, request: ToolRequest, call_next: NextTool
    ) -> Any:
        tool, call = request.tool, ctx.run_log.invoked[ctx.key].call
        is_own_code = tool.is_control_flow or tool.delegates or tool.reentrant
        if is_own_code or (self.live_tools and tool.name != CALL_MODEL):
            return await call_next(request)

        async def run(ctx: InvocationContext, arguments: Any) -> Any:
            answer = self._answer(ctx, Question("tool", call.name, call.arguments))
            if answer is None:
                return await tool.run(ctx, arguments)
            # A result that is stored only as the model read it may have been cut already.
            if answer.result.output is None or as_text(answer.result.output) == answer.result.text:
                stand_in.max_result = None
            output = self._replayed[_call_id(ctx)] = _repeat(ctx, answer)
            return output

        stand_in: Any = StandInTool(tool, run)
        if not self.went_live:  # The check would ask the real world about a call that never ran.
            stand_in.reconcile = None
        return await call_next(request.replace(tool=stand_in))

    def _answer(self, ctx: InvocationContext, question: Question) -> Any:
        """The recorded answer, or None if the call is to be made for real."""
        if self.went_live:
            return None
        found = self._take(_call_id(ctx), question)
        if found is None and question.kind == "model":
            found = self.recording.failures.get((ctx.run_log.start.message, ctx.key, question.name))
        # A provider that was down may be up again, but a request that was too long still is.
        if self.live and isinstance(found, Failure) and found.code != ContextOverflow.code:
            found = None
        if found is None and self.live:
            self.went_live = what_changed(question, self.recording)
        elif found is None:
            self.misses.append(missed(question, self.recording))
            ctx.abort(self.misses[-1])
        return found

    def _take(self, position: Hashable, question: Question) -> Any:
        key = question.key
        return self._answers.take(position, key, self.recording.answers.get(key, ()))


class StandInTool:
    """Is `tool` in every way, but for `run`."""

    def __init__(self, tool: BaseTool, run: Callable[..., Awaitable[Any]]) -> None:
        self._tool = tool
        self.run = run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tool, name)


async def ask_instead(
    ctx: InvocationContext, model: Model | str | None, request: ModelRequest, call_next: NextModel
) -> ModelResponse:
    """Have `model` answer this one request. A filter that asks again starts from the usual one."""
    usual, ctx.model = ctx.model, model
    try:
        return await call_next(request)
    finally:
        ctx.model = usual


def chosen_model(ctx: InvocationContext) -> Model | str | None:
    """The model for this call. A string is left unresolved, as resolving one may need a key."""
    choice = ctx.model
    choice = choice if isinstance(choice, Model | ForeignModel | str | None) else choice(ctx)
    return choice if isinstance(choice, Model | str | None) else resolve_model(ctx, choice)


def is_live(choice: object) -> bool:
    """Whether to ask `choice` may reach a real model, directly or through those that it wraps."""
    if isinstance(choice, Wrapper):
        return any(map(is_live, [choice.model, *getattr(choice, "others", ())]))
    return not isinstance(choice, FunctionModel)


def _call_id(ctx: InvocationContext) -> Hashable:
    return ctx.session_id, ctx.run_id, ctx.key


def _repeat(ctx: InvocationContext, answer: ToolAnswer) -> Any:
    """Do to the run what the tool did, and return its output."""
    result = answer.result
    ctx.state.repeat(answer.writes)
    if result.is_error:
        kind = OutcomeUnknown if answer.unseen else ToolError
        raise kind(result.output or result.text, **result.details)
    for name, value in msgspec.structs.asdict(result.actions).items() if result.actions else ():
        setattr(ctx.actions, name, value)
    output = result.output
    if answer.media and isinstance(output, str):
        with suppress(msgspec.DecodeError):  # Format 1 stored a list of media only as text.
            output = msgspec.json.decode(output)
    return _with_media(output, list(answer.media))


def _with_media(value: Any, media: list[Media]) -> Any:
    """A copy of `value` in which each of `media`, in order, is back in place of its label."""
    if isinstance(value, list):
        return [_with_media(item, media) for item in value]
    if isinstance(value, dict):
        return {key: _with_media(item, media) for key, item in value.items()}
    return media.pop(0) if media and value == read_result(media[0])[0] else value
