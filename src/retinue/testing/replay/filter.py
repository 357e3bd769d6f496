"""Replay: the filter that answers for models, tools, steps and remote agents in a test."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any, cast

from retinue.agents import RemoteA2aAgent
from retinue.kernel import (
    WITHHELD,
    AgentError,
    AgentRequest,
    BaseFilter,
    Blocked,
    ContextOverflow,
    Decision,
    Denied,
    Failure,
    Hooks,
    InvocationContext,
    Model,
    ModelRequest,
    ModelResponse,
    Pending,
    Reply,
    RunLog,
    ToolError,
    ToolRequest,
    UsageError,
    as_agent_error,
    chosen_model,
    resolve_model,
)
from retinue.models.wrappers import Wrapper
from retinue.runner.override import Override
from retinue.testing.models import FunctionModel
from retinue.testing.replay.effects import EffectGuard, NextTool, StandIns
from retinue.testing.replay.guarded import GuardedRun
from retinue.testing.replay.playback import Playback, call_id
from retinue.testing.replay.recording import (
    Crash,
    Question,
    Recording,
    imported_question,
    model_question,
    person_question,
)
from retinue.tools.toolset import given_listings

NextAgent = Callable[[AgentRequest], Awaitable[Reply]]
NextModel = Callable[[ModelRequest], Awaitable[ModelResponse]]


class ToolCrash(ToolError):
    """Tells a plain function that its tool raised something other than a `ToolError`."""


class Replay(BaseFilter):
    """Under its `override`, no live model is asked unless `live`, and no effect is made unless
    `live_tools`. Calls are answered by the stand-ins in `tools`, or else from `recording`.

    The innermost hooks swap the model or tool, so that the system's own filters, permissions and
    checks of arguments all still run. A recorded answer has been through those filters already,
    so the outer hooks give it to the agent as it is.
    """

    observes_only = True

    def __init__(
        self,
        recording: Recording | None = None,
        *,
        live: bool = False,
        live_tools: bool = False,
        tools: StandIns | None = None,
    ) -> None:
        self.playback = Playback(recording or Recording(), live=live)
        self.effects = EffectGuard(self.playback, tools or {}, live_tools=live_tools)
        self.crashes: list[Crash] = []  # Those of tools, which the journal stores as any error.
        self.remote: set[str] = set()  # The remote agents that were called.
        self.repeats_verdicts = False  # Whether the recording has decided for a guard.
        self._responses: dict[Hashable, ModelResponse] = {}  # For the outer hook to give.

    @property
    def override(self) -> Override:
        return Override(
            filters=[self],
            innermost=Hooks(model=(self._swap_model,), tool=(self.effects.swap_tool,)),
            step_swaps=(self.effects.swap_step,),
            check_swaps=(self._swap_check,),
        )

    def decision(self, run: RunLog, pending: Pending) -> Decision | None:
        """What a person decided in the recording, unless that would permit a live call."""
        if pending.kind != "question" and (self.playback.live or self.effects.live_tools):
            return None
        for step in run.steps().values():
            waiting = [run.effects.doubt(step.key), *(item for item, _ in step.asked)]
            if any(item and item.id == pending.id for item in waiting):
                found = self.playback.take(pending.id, person_question(step, pending))
                return cast("Decision | None", found)
        return None

    async def agent(
        self, ctx: InvocationContext, request: AgentRequest, call_next: NextAgent
    ) -> Reply | str:
        playback, live_tools, name = self.playback, self.effects.live_tools, request.agent.name
        playback.guarded(ctx)  # Runs are matched in the order in which they begin.
        if not (playback.live or live_tools):
            given_listings.set(playback.recording.listings)
        if isinstance(request.agent, RemoteA2aAgent):
            # A remote agent has a model and tools of its own, so both must be live.
            question, may_run = (
                Question("agent", name, request.message),
                playback.live and live_tools,
            )
            self.remote.add(name)
            if not (may_run and playback.went_live):
                if isinstance(reply := playback.take(call_id(ctx), question), Reply):
                    return reply
                if not may_run:
                    playback.miss(ctx, question)
                playback.go_live(ctx, question)
            self.effects.remote.add(name)
        return await call_next(request)

    async def model(
        self, ctx: InvocationContext, request: ModelRequest, call_next: NextModel
    ) -> ModelResponse:
        response = await call_next(request)
        return self._responses.pop(call_id(ctx), response)

    async def tool(self, ctx: InvocationContext, request: ToolRequest, call_next: NextTool) -> Any:
        try:
            output = await call_next(request)
        except Exception as error:
            # The failure of a delegate that a tool passes on is that delegate's.
            passed_on = isinstance(error, AgentError) and error.path != ctx.path
            if isinstance(error, ToolCrash):
                self.crashes.append(Crash("tool", request.name, error.message))
            elif not (passed_on or isinstance(error, ToolError | Denied)):
                reason = as_agent_error(error, ctx.path).reason
                if getattr(error, "code", None) != ToolError.code:
                    self.crashes.append(Crash("tool", request.name, reason))
            raise
        return self.effects.replayed.pop(call_id(ctx), output)

    def _swap_check(
        self, ctx: InvocationContext, text: str, check: Callable[..., Any]
    ) -> Callable[..., Any]:
        guarded = self.playback.guarded(ctx)
        if guarded and guarded.needs_verdict(ctx.key, text, live=self.playback.live):
            self.repeats_verdicts = True
            return guarded.verdict(ctx.key)
        return check

    async def _swap_model(
        self, ctx: InvocationContext, request: ModelRequest, call_next: NextModel
    ) -> ModelResponse:
        choice = await chosen_model(ctx)
        if is_live(choice) and not self.playback.went_live:
            choice = self._recorded_model(ctx, choice, request) or choice
        return await ask_instead(ctx, choice, request, call_next)

    def _recorded_model(
        self, ctx: InvocationContext, choice: Model | str | None, request: ModelRequest
    ) -> Model | None:
        """A model that gives the recorded answer, or None if `choice` is to be asked."""
        playback = self.playback
        question = model_question(ctx.agent.name, request, ctx.run_id, playback.chains)
        if playback.recording.is_imported and question.key not in playback.recording.answers:
            question = imported_question(request, playback.chains)
        found = playback.take(call_id(ctx), question) or playback.recording.failures.get(
            (ctx.run_log.start.message, ctx.key, question.name)
        )
        if guarded := playback.guarded(ctx):
            found = _under_guard(ctx, guarded, found or guarded.answer(ctx.key, request))
        name, why = playback.recording.models.get(question.key), ""
        if found and playback.live:
            asked = list(_names(ctx, choice))
            if name and asked and name not in asked:
                found, why = None, f"It was recorded with {name!r}, and is asked of {asked[0]!r}."
            # A provider that was down may be up again, but a request that was too long still is.
            elif isinstance(found, Failure) and found.code != ContextOverflow.code:
                found = None
        if found is None:
            playback.go_live(ctx, question, why)
            return None
        if isinstance(found, Failure):
            found = found.replace(path=()).error()
        else:
            self._responses[call_id(ctx)] = found
        return FunctionModel(lambda _: found, name=name or "recording")


def _under_guard(ctx: InvocationContext, guarded: GuardedRun, found: Any) -> Any:
    """Block the run sooner if a stand-in cannot fit a schema, or has led it another way."""
    is_erased = isinstance(found, ModelResponse) and found.text == WITHHELD
    is_typed = getattr(ctx.agent, "output_schema", None) is not None
    is_astray = not found and any(m.text == WITHHELD for m in ctx.messages if m.role == "assistant")
    has_guard = any(called.guarded for called in ctx.run_log.called.values())
    if (is_astray or (is_erased and is_typed)) and has_guard and guarded.block is not None:
        ctx.abort(Blocked(guarded.block))
    return found


def _names(ctx: InvocationContext, choice: Model | str | None) -> Iterator[str]:
    """The names of the models that may answer for `choice`, as a journal would have them."""
    with suppress(UsageError):  # No model is chosen, which matters only once one is asked.
        model = resolve_model(ctx, choice)
        yield model.name or type(model).__name__
        if isinstance(model, Wrapper):
            for inner in model.model, *getattr(model, "others", ()):
                yield from _names(ctx, inner)


async def ask_instead(
    ctx: InvocationContext, model: Model | str | None, request: ModelRequest, call_next: NextModel
) -> ModelResponse:
    """Have `model` answer this one request. A filter that asks again starts from the usual one."""
    usual, ctx.model = ctx.model, model
    try:
        return await call_next(request)
    finally:
        ctx.model = usual


def is_live(choice: object) -> bool:
    """Whether to ask `choice` may reach a real model, directly or through those that it wraps."""
    if isinstance(choice, Wrapper):
        return any(map(is_live, [choice.model, *getattr(choice, "others", ())]))
    return not isinstance(choice, FunctionModel)
