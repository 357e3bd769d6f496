"""What `chaos` and `explore` share: one system test, tried many times from the same start."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from retinue.kernel import (
    BaseAgent,
    BaseFilter,
    Frame,
    InvocationContext,
    ModelRequest,
    ModelResponse,
    UsageError,
    digest,
    system,
)
from retinue.models.wrappers import Wrapper
from retinue.sessions import Store
from retinue.testing.misses import ReplayMiss
from retinue.testing.models import FunctionModel, ScriptedModel
from retinue.testing.recording import model_question
from retinue.testing.replay import chosen, swap_model
from retinue.testing.report import SystemReport
from retinue.testing.system import Counterparties, Options, Orchestrator, SystemTest, Trial

Rebuild = Callable[[], Orchestrator] | None
Outcome = dict[str, Any]
Tape = dict[object, ModelResponse]
AskModel = Callable[[ModelRequest], Awaitable[ModelResponse]]


class Bench:
    """Makes trials in which tools really run. `rebuild` gives each a new copy of the system."""

    def __init__(
        self,
        orchestrator: Orchestrator,
        counterparties: Counterparties,
        rebuild: Rebuild,
        options: Options,
    ) -> None:
        options["live_tools"] = True
        self.test = SystemTest(orchestrator, counterparties, **options)
        self.rebuild = rebuild
        self.tape: Tape = {}
        self.unsteady: list[str] = []
        self.trials = 0

    def trial(self, steady: Steady, store: Store | None = None) -> Trial:
        """The first trial is the undisturbed one, whose model answers the later ones get."""
        test = copy.copy(self.test)
        if self.rebuild and self.trials:
            test.orchestrator = self.rebuild()
        trial = test.trial(filters=[steady], store=store)
        steady.tape, steady.first, steady.session_id = self.tape, not self.trials, trial.session_id
        self.trials += 1
        return trial

    def restart(self, trial: Trial) -> None:
        """Give `trial` a new copy of the system, as a new process would have."""
        if self.rebuild is None:
            return
        root = self.rebuild()
        if isinstance(root, BaseAgent):
            trial.runner.agent, trial.runner.setup.agents = root, system([root])
        elif trial.host:
            trial.host.fn = root

    def calibrate(self, one: SystemReport, other: SystemReport) -> list[str]:
        """Leave out from now on what differs between two like trials. Returns notes on that."""
        a, b = self.outcome(one), self.outcome(other)
        self.unsteady = unequal(a, b)
        why = "as it differs between two like runs"
        return [f"{name} not compared, {why}" for name in self.unsteady]

    def outcome(self, report: SystemReport) -> Outcome:
        """How a trial ended, as far as that is the same each time."""
        parts = {
            "error": report.error,
            "output": report.final_output,
            "missed": report.missed,
            "unknown agents": report.unknown_agents,
            **{f"state {key!r}": value for key, value in report.state.items()},
        }
        return {name: value for name, value in parts.items() if name not in self.unsteady}


class Steady(BaseFilter):
    """Has each model answer a request as it did in the first trial, at the same place.

    A script or a recording goes by order of arrival, which a crash or a schedule would upset.
    """

    tape: Tape
    first: bool
    session_id: str
    missed = False  # Whether a script was asked something that it was not written for.

    async def model(
        self, ctx: InvocationContext, request: ModelRequest, call_next: AskModel
    ) -> ModelResponse:
        if self.first:
            keys, response = _keys(ctx, request), await call_next(request)
            self.tape.update(dict.fromkeys(keys, response))
            return response
        if (known := self.recall(ctx, request)) is not None:
            # The system's own filters still run, but the answer has been through them already.
            swap_model(ctx, FunctionModel(lambda _: known))
            await call_next(request)
            return known
        if _is_scripted(ctx):
            self.missed = True
            text = f"The script has no answer to this request of {ctx.agent.name!r}."
            raise ctx._frame.run.halt(ReplayMiss(f"{text} It was not made in the first run."))
        return await call_next(request)

    def recall(self, ctx: InvocationContext, request: ModelRequest) -> ModelResponse | None:
        here, anywhere = _keys(ctx, request)
        return self.tape.get(here) or (self.tape.get(anywhere) if _is_scripted(ctx) else None)


def position(ctx: InvocationContext) -> tuple[int, str]:
    """The turn and the key of a call, which are the same in every trial."""
    return ctx._frame.run.writer.journal.turns, ctx._frame.key


def frames(ctx: InvocationContext) -> list[Frame]:
    """The frame of `ctx`, and those above it."""
    found = [ctx._frame]
    while found[-1].parent is not found[-1]:
        found.append(found[-1].parent)
    return found


def unequal(a: Outcome, b: Outcome) -> list[str]:
    """The names of the parts in which two outcomes differ. A digest tells 1 from True."""
    return [k for k in {**a, **b} if k not in a or k not in b or digest(a[k]) != digest(b[k])]


def pick(outcome: Outcome, names: Collection[str]) -> Outcome:
    return {name: outcome[name] for name in names if name in outcome}


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if type(count) is not int or count < 0:
            raise UsageError(f"{name} is {count!r}. Give a whole number from 0 up.")


def _keys(ctx: InvocationContext, request: ModelRequest) -> tuple[object, object]:
    question = model_question(ctx.agent.name, request).key
    return (position(ctx), question), question


def _is_scripted(ctx: InvocationContext) -> bool:
    choice = chosen(ctx, ctx._frame.model)
    while isinstance(choice, Wrapper):
        choice = choice.model
    return isinstance(choice, ScriptedModel)
