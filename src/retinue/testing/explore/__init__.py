"""Explore: a system test in each order in which its parallel work can go."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from random import Random
from typing import NamedTuple, Unpack

from msgspec import Struct

from retinue._util.checks import check_count, check_seconds
from retinue._util.portal import wait_for
from retinue.analysis.runs import Difference, diff
from retinue.kernel import UsageError
from retinue.testing.explore.gates import Choose, Gates
from retinue.testing.system.repeated import Outcome, Rebuild, RepeatedTest, pick, unequal
from retinue.testing.system.report import SystemReport, summary
from retinue.testing.system.run import Counterparties, Options, Orchestrator, TestRun, loaded

MAX_ORDERS = 200
SAMPLES = 100
PATIENCE = 0.5
FREE = "free"  # The order of a run in which nothing is held.


class Order(Struct):
    """One order: its `id`, the `calls` of its branches, and what is special in its `outcome`."""

    id: str
    calls: list[str]
    outcome: Outcome


class Disagreement(Struct):
    """Two orders with different outcomes, and the first step at which their runs part."""

    a: Order
    b: Order
    difference: Difference | None


class ExploreReport(Struct, kw_only=True):
    """A system is "broken" if two orders disagree, or if its `baseline`, with nothing held, is.

    `orders` counts those that were tried, and `complete` says whether that was all of them.
    `not_compared` names the parts of the outcome, such as "output", that differ in one order.
    """

    verdict: str
    baseline: SystemReport
    orders: int
    complete: bool
    disagreement: Disagreement | None
    not_compared: list[str]
    notes: list[str]

    @property
    def healthy(self) -> bool:
        return self.verdict == "healthy"

    def __str__(self) -> str:
        orders = (self.disagreement.a, self.disagreement.b) if self.disagreement else ()
        lines = [f"order {o.id} ({', '.join(o.calls)}) gives {o.outcome}" for o in orders]
        tally = f"{self.orders} order(s) tried -> {self.verdict.upper()}"
        return summary("explore", self.baseline, lines, self.notes, tally)


def run_explore(
    orchestrator: Orchestrator | str,
    counterparties: Counterparties = None,
    *,
    rebuild: Rebuild = None,
    orders: Iterable[str] = (),
    max_orders: int = MAX_ORDERS,
    samples: int = SAMPLES,
    seed: int = 0,
    patience: float = PATIENCE,
    **options: Unpack[Options],
) -> ExploreReport:
    """Run a system test in each order, until two disagree.

    Args:
        rebuild: Makes a new copy of the orchestrator for each run.
        orders: Try only the orders with these ids.
        max_orders: If there are more orders than this, `samples` more are drawn by `seed`.
        patience: Seconds to wait for a branch to reach its next call.

    The other options are those of `run_multiagent`.
    """
    check_count("max_orders", max_orders, least=0)
    check_count("samples", samples, least=0)
    check_seconds("patience", patience)
    plans = [_plan(id) for id in ([orders] if isinstance(orders, str) else orders) if id != FREE]
    with loaded(orchestrator, options) as root:
        search = OrderSearch(RepeatedTest(root, counterparties, rebuild, options), patience)
        tried = search.these(plans) if plans else search.all(max_orders, samples, Random(seed))
        return search.run(tried)


class TriedOrder(NamedTuple):
    gates: Gates
    attempt: TestRun
    report: SystemReport

    @property
    def plan(self) -> list[int]:
        return [chosen for chosen, _ in self.gates.choices]

    @property
    def id(self) -> str:
        return FREE if self.gates.choose is None else ",".join(map(str, self.plan)) or "0"


class OrderSearch:
    def __init__(self, repeated: RepeatedTest, patience: float) -> None:
        self.repeated = repeated
        self.patience = patience
        self.complete = False
        self.notes: list[str] = []

    def run(self, orders: Iterator[TriedOrder]) -> ExploreReport:
        free = self._try(None)
        first = next(orders)
        again = self._try(_following(first.plan))
        self.notes += self.repeated.calibrate(first.report, again.report)
        ids, found = {first.id}, None
        for other in orders:
            ids.add(other.id)
            if found := self._compare(first, other):
                break
        # The free run can show a race between two gates. It comes last, as it may not come again.
        found = found or self._compare(first, free)
        if free.attempt.host:
            self.notes.append("the order of a plain function's own threads and tasks is not varied")
        sound = all(tried.report.healthy for tried in (free, first, again))
        if free.report.healthy and first.report.healthy and not sound:
            self.notes.append(f"a second run in the same order was broken:\n{again.report}")
        return ExploreReport(
            verdict="healthy" if sound and not found else "broken",
            baseline=free.report,
            orders=len(ids),
            complete=self.complete,
            disagreement=found,
            not_compared=self.repeated.not_compared,
            notes=list(dict.fromkeys(self.notes)),
        )

    def these(self, plans: list[list[int]]) -> Iterator[TriedOrder]:
        for plan in plans:
            yield self._try(_following(plan))

    def all(self, most: int, samples: int, random: Random) -> Iterator[TriedOrder]:
        """The orders one by one, as an odometer counts; if there are too many, then samples."""
        plan: list[int] = []
        for _ in range(max(most, 1)):
            yield (tried := self._try(_following(plan)))
            choices = tried.gates.choices.copy()
            while choices and choices[-1][0] + 1 == choices[-1][1]:
                choices.pop()
            if not choices:
                self.complete = True
                return
            plan = [*tried.plan[: len(choices) - 1], choices[-1][0] + 1]
        for _ in range(samples):
            yield self._try(lambda _, count: random.randrange(count))

    def _try(self, choose: Choose | None) -> TriedOrder:
        gates = Gates(choose, self.patience)
        # A persona's script goes by order of arrival, which is the test's doing and no race. But
        # a function's calls have no fixed positions, since its threads decide their order.
        attempt = self.repeated.attempt(
            gates, same_lines=not callable(self.repeated.test.orchestrator)
        )
        attempt.watcher.exports = True
        report = wait_for(attempt.run)
        if gates.timed_out:
            self.notes.append(
                f"a branch reached no call within {self.patience:g} s and the next was let go, "
                "so some orders may not have been tried"
            )
        return TriedOrder(gates, attempt, report)

    def _compare(self, one: TriedOrder, other: TriedOrder) -> Disagreement | None:
        a, b = (
            {**self.repeated.outcome(tried.report), "problems": sorted(tried.report.problems)}
            for tried in (one, other)
        )
        if not (differing := unequal(a, b)):
            return None
        return Disagreement(
            Order(one.id, one.gates.calls, pick(a, differing)),
            Order(other.id, other.gates.calls, pick(b, differing)),
            diff(one.attempt.watcher.export(), other.attempt.watcher.export()),
        )


def _following(plan: Sequence[int]) -> Choose:
    return lambda number, _: plan[number] if number < len(plan) else 0


def _plan(id: str) -> list[int]:
    if not (isinstance(id, str) and re.fullmatch(r"\d{1,6}(,\d{1,6})*", id)):
        raise UsageError(f"{id!r:.60} is no order. Give one as explore prints it, such as 0,1,0.")
    return [int(part) for part in id.split(",")]
