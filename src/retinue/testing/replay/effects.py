"""Tools and steps under test: each is answered by a stand-in or a recording, unless it may run."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from retinue.kernel import (
    Actions,
    BaseTool,
    InvocationContext,
    Media,
    OutcomeUnknown,
    StepRequest,
    ToolError,
    ToolRequest,
    UsageError,
    as_text,
    call_stack,
    invoke,
    read_result,
    thaw,
    to_jsonable,
)
from retinue.testing.replay.playback import Playback, call_id
from retinue.testing.replay.recording import (
    CALL_MODEL,
    Question,
    StepAnswer,
    ToolAnswer,
    step_question,
)
from retinue.tools.signature import Signature
from retinue.tools.toolset import LISTING_STEPS

NextTool = Callable[[ToolRequest], Awaitable[Any]]
StandIns = Mapping[str, Callable[..., Any]]


class MadeEffect(NamedTuple):
    """A tool or step with an effect that ran, or that would have outside a test."""

    call: tuple[str, str, str]  # The ids of its session and run, and its key.
    name: str
    arguments: dict[str, Any]
    idempotent: bool


class EffectGuard:
    """Puts a stand-in or a recorded answer in the place of each tool's and step's function.

    With `live_tools`, those that have no stand-in run. Otherwise only a `read_only` tool may: where
    models are live, or with `live_reads` if it is not recorded. With `repeats`, an effect that is
    made more often than it was recorded gets its last answer again, so that it can be counted.
    """

    def __init__(self, playback: Playback, stand_ins: StandIns, *, live_tools: bool) -> None:
        self.playback = playback
        self.stand_ins = stand_ins
        self.live_tools = live_tools
        self.live_reads = self.repeats = False
        self.made: list[MadeEffect] = []
        self.ran: set[str] = set()  # The names of the effects that really ran.
        self.called: dict[str, BaseTool] = {}  # By name.
        self.replayed: dict[Hashable, Any] = {}  # Recorded outputs, by call.
        self.remote: set[str] = set()  # The remote agents that are live, and so their steps too.

    async def swap_tool(
        self, ctx: InvocationContext, request: ToolRequest, call_next: NextTool
    ) -> Any:
        tool, call = request.tool, ctx.run_log.invoked[ctx.key].call
        fn = self.stand_ins.get(tool.name)
        if fn is None and is_own_code(tool):
            return await call_next(request)
        self.called[tool.name] = tool
        has_effect = not (tool.read_only or tool.delegates or tool.name == CALL_MODEL)
        question = Question("tool", call.name, call.arguments)

        async def answer(ctx: InvocationContext, arguments: Any) -> Any:
            if fn is not None:
                return await _stand_in(ctx, tool.name, fn, (), _named(ctx, fn, arguments, request))
            recorded = self._effect(ctx, question) if has_effect else self._read(ctx, question)
            if recorded is None:
                return await tool.run(ctx, arguments)
            # A result that is stored only as the model read it may have been cut already.
            result = recorded.result
            if result.output is None or as_text(result.output) == result.text:
                swapped.max_result = None
            output = self.replayed[call_id(ctx)] = repeat_tool(ctx, recorded)
            return output

        async def run(ctx: InvocationContext, arguments: Any) -> Any:
            effect = MadeEffect(call_id(ctx), call.name, request.arguments, tool.idempotent)
            work = answer(ctx, arguments)
            return await (self._make(effect, work) if has_effect else work)

        swapped: Any = StandInTool(tool, run)
        if fn or not self.live_tools:  # The check would ask the world about a call that never ran.
            swapped.reconcile = None
        return await call_next(request.replace(tool=swapped))

    def swap_step(self, ctx: InvocationContext, step: StepRequest) -> StepRequest:
        if step.name in LISTING_STEPS or ctx.agent.name in self.remote:
            return step
        fn = self.stand_ins.get(step.name)
        question = step_question(next(call_stack(ctx)).operation)
        effect = MadeEffect(call_id(ctx), step.name, _step_arguments(step), step.idempotent)
        guarded = self.playback.guarded(ctx)
        if guarded and (same := guarded.step(ctx.key, step.name, effect.arguments)):
            question = step_question(same.operation)

        async def answer(*args: Any) -> Any:
            if fn is not None:
                return await _stand_in(ctx, step.name, fn, args, {})
            recorded = self._effect(ctx, question)
            if recorded is None:
                return await invoke(ctx, step.fn, *args)
            # Branches may make equal steps in another order, so one at the same key comes first.
            here = self.playback.take(call_id(ctx), question._replace(place=ctx.key))
            return await repeat_step(ctx, here or recorded)

        async def run(*args: Any) -> Any:
            return await self._make(effect, answer(*args))

        return step.replace(
            fn=run, reconcile=step.reconcile if self.live_tools and not fn else None
        )

    async def _make(self, effect: MadeEffect, work: Awaitable[Any]) -> Any:
        self.made.append(effect)
        try:
            return await work
        except BaseException as error:
            refused = getattr(error, "code", None) == ToolError.code
            if refused or getattr(error, "error", None) in self.playback.misses:
                self.made.remove(effect)
            raise

    def _effect(self, ctx: InvocationContext, question: Question) -> Any:
        """The recorded answer to a call with an effect, or None if it is to run."""
        if self.live_tools:
            self.ran.add(question.name)
            return None
        found = self.playback.take(call_id(ctx), question)
        if found is None and self.repeats:
            found = self.playback.recording.answers.get(question.key, [None])[-1]
        return found or self.playback.miss(ctx, question)

    def _read(self, ctx: InvocationContext, question: Question) -> Any:
        """The recorded answer to a call with no effect, or None if it is to run."""
        is_tool = question.name != CALL_MODEL
        if self.playback.went_live or (is_tool and self.live_tools):
            return None
        found = self.playback.take(call_id(ctx), question)
        if found is None and (self.playback.live or not (is_tool and self.live_reads)):
            self.playback.go_live(ctx, question)
        return found


class StandInTool:
    """Is `tool` in every way, but for `run`."""

    def __init__(self, tool: BaseTool, run: Callable[..., Awaitable[Any]]) -> None:
        self._tool = tool
        self.run = run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tool, name)


def is_own_code(tool: BaseTool) -> bool:
    """Whether `tool` acts only through verbs, each of which a test sees."""
    return tool.is_control_flow or tool.delegates or tool.reentrant


def checked_stand_ins(given: object) -> StandIns:
    if given is None:
        return {}
    if not (isinstance(given, Mapping) and all(map(callable, given.values()))):
        raise UsageError(
            f"tools= is {given!r:.80}. Map the name of each tool or step to a function that "
            'stands in for it, as in {"refund": lambda order: "Refunded"}. '
            "Only a plain function's test takes a module:function, as --tool does."
        )
    return given


async def _stand_in(
    ctx: InvocationContext,
    name: str,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(fn).bind(*args, **kwargs)
    except TypeError as error:
        fix = "Give it the parameters of the function that it stands in for."
        ctx.abort(UsageError(f"The stand-in for {name!r} cannot take this call: {error}. {fix}"))
    return await invoke(ctx, fn, *args, **kwargs)


def _named(
    ctx: InvocationContext, fn: Callable[..., Any], validated: Any, request: ToolRequest
) -> dict[str, Any]:
    """A stand-in's arguments: the tool's, and the context if it asks for that as a tool would."""
    arguments = dict(validated if isinstance(validated, dict) else request.arguments)
    with suppress(UsageError):
        signature = Signature(fn, None)
        if not signature.open:  # It need not take the defaults that the model left out.
            taken = {*request.arguments, *(field.name for field in signature.fields)}
            arguments = {name: value for name, value in arguments.items() if name in taken}
        arguments |= dict.fromkeys(signature.contexts, ctx)
    return arguments


def _step_arguments(step: StepRequest) -> dict[str, Any]:
    try:
        named = inspect.signature(step.fn).bind(*step.args).arguments
    except (TypeError, ValueError):
        named = {"args": step.args}
    return dict(to_jsonable(named, lenient=True))


async def repeat_step(ctx: InvocationContext, answer: StepAnswer) -> Any:
    """Do to the run what the step did, and return its result."""
    step = answer.step
    ctx.state.repeat(step.writes)
    for message in step.messages:
        ctx.say(message)
    _repeat_actions(ctx, answer.actions)
    if step.failure and step.failure.timed_out:
        await asyncio.Future()  # The caller's own timeout ended the step, and will again.
    if step.failure:
        raise step.failure.replace(path=()).error()
    return thaw(step.result)


def repeat_tool(ctx: InvocationContext, answer: ToolAnswer) -> Any:
    """Do to the run what the tool did, and return its output."""
    result = answer.result
    ctx.state.repeat(answer.writes)
    if result.is_error:
        kind = OutcomeUnknown if answer.unseen else ToolError
        raise kind(result.output or result.text, **result.details)
    _repeat_actions(ctx, result.actions)
    output = result.output
    if answer.media and isinstance(output, str):
        with suppress(msgspec.DecodeError):  # Format 1 stored a list of media only as text.
            output = msgspec.json.decode(output)
    return _with_media(output, list(answer.media))


def _repeat_actions(ctx: InvocationContext, actions: Actions | None) -> None:
    for name, value in msgspec.structs.asdict(actions).items() if actions else ():
        setattr(ctx.actions, name, value)


def _with_media(value: Any, media: list[Media]) -> Any:
    """A copy of `value` in which each of `media`, in order, is back in place of its label."""
    if isinstance(value, list):
        return [_with_media(item, media) for item in value]
    if isinstance(value, dict):
        return {key: _with_media(item, media) for key, item in value.items()}
    return media.pop(0) if media and value == read_result(media[0])[0] else value
