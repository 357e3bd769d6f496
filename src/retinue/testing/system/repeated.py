"""What `chaos` and `explore` share: one system test, tried many times from the same start."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from retinue.analysis.changes import changes
from retinue.kernel import (
    BaseFilter,
    Hooks,
    InvocationContext,
    ModelRequest,
    ModelResponse,
    StepSwap,
    chosen_model,
)
from retinue.models.wrappers import Wrapper
from retinue.sessions import Store
from retinue.testing.models import FunctionModel, ScriptedModel
from retinue.testing.replay.filter import NextModel, ask_instead
from retinue.testing.replay.playback import ReplayMiss
from retinue.testing.replay.recording import AnswerCache, model_question
from retinue.testing.system.report import SystemReport
from retinue.testing.system.run import Counterparties, Options, Orchestrator, SystemTest, TestRun
from retinue.testing.system.watch import RunWatcher

Rebuild = Callable[[], Orchestrator] | None
Outcome = dict[str, Any]


class ResponseCache(BaseFilter):
    """Has each model answer a request as it did in the first try, at the same position.

    A script or a recording goes by order of arrival, which a crash or a schedule would upset.
    `RepeatedTest.attempt` gives each try's cache its `responses`, `watcher` and `is_first`.
    """

    observes_only = True

    responses: dict[object, ModelResponse]
    watcher: RunWatcher
    is_first: bool
    innermost = Hooks()
    step_swaps: tuple[StepSwap, ...] = ()
    missed = False  # Whether a script was asked something that it was not written for.

    async def model(
        self, ctx: InvocationContext, request: ModelRequest, call_next: NextModel
    ) -> ModelResponse:
        if self.is_first:
            keys, response = self._keys(ctx, request), await call_next(request)
            self.responses.update(dict.fromkeys(keys, response))
            return response
        if (known := await self.recall(ctx, request)) is not None:
            # The system's own filters still run, but the answer has been through them already.
            await ask_instead(ctx, FunctionModel(lambda _: known), request, call_next)
            return known
        if await _is_scripted(ctx):
            self.missed = True
            text = f"The script has no answer to this request of {ctx.agent.name!r}."
            ctx.abort(ReplayMiss(f"{text} It was not made in the first run."))
        return await call_next(request)

    async def recall(self, ctx: InvocationContext, request: ModelRequest) -> ModelResponse | None:
        here, anywhere = map(self.responses.get, self._keys(ctx, request))
        return here or (anywhere if await _is_scripted(ctx) else None)

    def _keys(self, ctx: InvocationContext, request: ModelRequest) -> tuple[object, object]:
        question = model_question(ctx.agent.name, request, ctx.run_id).key
        return (self.watcher.position(ctx), question), question


class RepeatedTest:
    """Makes the tries. `rebuild` gives each a new copy of the system."""

    def __init__(
        self,
        orchestrator: Orchestrator,
        counterparties: Counterparties,
        rebuild: Rebuild,
        options: Options,
    ) -> None:
        self.test = SystemTest(orchestrator, counterparties, **options)
        self.rebuild = rebuild
        self.not_compared: list[str] = []
        self.first: TestRun | None = None
        self._responses: dict[object, ModelResponse] = {}

    def attempt(
        self, cache: ResponseCache, store: Store | None = None, *, same_lines: bool = False
    ) -> TestRun:
        """The first try is the undisturbed one, whose models' answers the later ones get.

        With `same_lines`, a persona says at each position what it said there in the first try.
        """
        first = self.first
        attempt = TestRun(
            self.test,
            self.rebuild() if first and self.rebuild else None,
            filters=[cache],
            innermost=cache.innermost,
            step_swaps=cache.step_swaps,
            store=store,
            lines=AnswerCache(first.lines if first and same_lines else None),
        )
        attempt.replay.effects.live_reads, attempt.replay.effects.repeats = True, bool(first)
        cache.responses, cache.watcher, cache.is_first = self._responses, attempt.watcher, not first
        self.first = first or attempt
        return attempt

    def calibrate(self, one: SystemReport, other: SystemReport) -> list[str]:
        """Leave out of later outcomes what differs between two like tries. Returns notes on it."""
        self.not_compared = unequal(self.outcome(one), self.outcome(other))
        why = "as it differs between two like runs"
        return [f"{name} not compared, {why}" for name in self.not_compared]

    def outcome(self, report: SystemReport) -> Outcome:
        """How a try ended, as far as that is the same each time."""
        parts = {
            "error": report.error,
            "output": report.final_output,
            "missed": report.missed,
            "unknown agents": report.unknown_agents,
            **{f"state {key!r}": value for key, value in report.state.items()},
        }
        return {name: value for name, value in parts.items() if name not in self.not_compared}


def unequal(a: Outcome, b: Outcome) -> list[str]:
    """The names of the parts in which two outcomes differ."""
    return list(dict.fromkeys(change.keys[0] for change in changes(a, b)))


def pick(outcome: Outcome, names: Collection[str]) -> Outcome:
    return {name: outcome[name] for name in names if name in outcome}


async def _is_scripted(ctx: InvocationContext) -> bool:
    choice = await chosen_model(ctx)
    while isinstance(choice, Wrapper):
        choice = choice.model
    return isinstance(choice, ScriptedModel)
