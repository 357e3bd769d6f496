"""Chaos: a system test again and again, each time with one crash or fault."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from random import Random
from typing import Unpack

from msgspec import Struct

from retinue._util.checks import check_count
from retinue._util.portal import wait_for
from retinue.kernel import ReplayMismatch, UsageError, as_text, choices
from retinue.testing.chaos.faults import (
    CRASHES,
    INJECTED,
    KINDS,
    FailingStore,
    Fault,
    FaultInjector,
)
from retinue.testing.system.driver import Paused
from retinue.testing.system.personas import Persona
from retinue.testing.system.repeated import Outcome, Rebuild, RepeatedTest, pick, unequal
from retinue.testing.system.report import SystemReport, summary
from retinue.testing.system.run import (
    Counterparties,
    Options,
    Orchestrator,
    TestRun,
    loaded,
)

MAX_FAULTS = 200
FINDINGS = ("swallowed", "changed", "repeated")


class FaultResult(Struct, kw_only=True):
    """What came of one fault. `before` and `after` hold the parts of the outcome that differ.

    `effect` is one of these, and `breaks` marks a mistake:

    - "survived": after a crash, the output and the state are as usual.
    - "in doubt": the run paused to ask whether an effect had happened.
    - "failed", "reported": the run ended in an error, or shows the fault's message.
    - "recovered": the output is as usual, after a call that the run does not usually make.
    - "swallowed": it is as usual with no such call. That breaks if the fault was an error, a cut
      reply, or a bad reply to a delegation.
    - "changed": the run ended well with another output. That breaks after a crash.
    - "repeated": an effect that is not `idempotent` was made twice, which breaks. `before` and
      `after` hold the counts.
    - "not judged": the fault led to a call that is not recorded or scripted, or to a persona.
    """

    fault: str
    what: str
    effect: str
    breaks: bool
    before: Outcome
    after: Outcome


class ChaosReport(Struct, kw_only=True):
    """A system is "broken" if its `baseline` run is or cannot be repeated, or a result breaks.

    `not_compared` names the parts of the outcome, such as "output", that differ with no fault.
    """

    verdict: str
    baseline: SystemReport
    results: list[FaultResult]
    not_compared: list[str]
    notes: list[str]

    @property
    def healthy(self) -> bool:
        return self.verdict == "healthy"

    @property
    def findings(self) -> list[FaultResult]:
        """The faults that were swallowed, changed the outcome or repeated an effect."""
        found = [result for result in self.results if result.effect in FINDINGS]
        return sorted(found, key=lambda result: not result.breaks)

    def __str__(self) -> str:
        lines = [
            f"{'BROKEN' if one.breaks else 'warning'}: {one.what}: {one.effect} ({one.fault})"
            for one in self.findings
        ]
        tally = f"{len(self.results)} fault(s) -> {self.verdict.upper()}"
        return summary("chaos", self.baseline, lines, self.notes, tally)


def run_chaos(
    orchestrator: Orchestrator | str,
    counterparties: Counterparties = None,
    *,
    rebuild: Rebuild = None,
    faults: Iterable[str] = (),
    max_faults: int = MAX_FAULTS,
    seed: int = 0,
    strict: bool = False,
    **options: Unpack[Options],
) -> ChaosReport:
    """Run a system test once for each crash and fault.

    Args:
        rebuild: Makes a new copy of the orchestrator, for each run and after each crash.
        faults: Try only these kinds, or the `fault` of a result. The kinds are "crash" (a write is
            lost, and a new copy resumes), "outage" (the same objects resume), "model-error",
            "cut-stream", "tool-error", "step-error", and "empty" and "garbage" for a sub-agent.
        max_faults: Beyond this many, crashes aside, `seed` picks a sample.
        strict: Every finding breaks, and so does an output that cannot be compared.

    Later runs get the first run's answers to equal requests, and a `read_only` tool that is not
    recorded runs. The other options are those of `run_multiagent`.
    """
    check_count("max_faults", max_faults, least=0)
    wanted = [faults] if isinstance(faults, str) else list(faults)
    if rebuild is None and "crash" in wanted:
        raise UsageError("A crash needs a new copy of the system. Give rebuild=, or try 'outage'.")
    with loaded(orchestrator, options) as root:
        repeated = RepeatedTest(root, counterparties, rebuild, options)
        return ChaosSearch(repeated, seed, strict).run(wanted, max_faults)


class ChaosSearch:
    def __init__(self, repeated: RepeatedTest, seed: int, strict: bool) -> None:
        self.repeated = repeated
        self.seed = seed
        self.strict = strict
        self.notes: list[str] = []
        self.usual = FaultInjector()  # The injector that watches the undisturbed run.

    def run(self, wanted: list[str], max_faults: int) -> ChaosReport:
        repeated, store, results = self.repeated, FailingStore(), []
        attempt = repeated.attempt(self.usual, store)
        baseline = wait_for(attempt.run)
        sound = baseline.healthy
        if sound:
            again = wait_for(repeated.attempt(FaultInjector()).run)
            if sound := again.healthy:
                self.notes += repeated.calibrate(baseline, again)
            else:
                self.notes.append(f"a second undisturbed run was broken:\n{again}")
        if sound:
            crashes, others = self._crashes(attempt, store), sorted(self.usual.faults)
            for fault in self._choose(crashes + others, wanted, max_faults):
                results.append(self._try(fault, repeated.outcome(baseline), _effects(attempt)))
        blind = self.strict and "output" in repeated.not_compared
        broken = not sound or blind or any(result.breaks for result in results)
        return ChaosReport(
            verdict="broken" if broken else "healthy",
            baseline=baseline,
            results=results,
            not_compared=repeated.not_compared,
            notes=self.notes,
        )

    def _crashes(self, attempt: TestRun, store: FailingStore) -> list[Fault]:
        if attempt.host and any(run.inner for run in attempt.watcher.runs):
            self.notes.append("no crashes: the function starts runs that a resume would repeat")
            return []
        kinds = {"crash": "the process dies", "outage": "the store fails, and the process lives,"}
        return [
            Fault(kind, position, f"{kinds[kind]} before {held} is stored")
            for kind in (CRASHES if self.repeated.rebuild else ["outage"])
            for position, held in store.writes.items()
        ]

    def _choose(self, faults: list[Fault], wanted: list[str], max_faults: int) -> list[Fault]:
        valid = [*KINDS, *(fault.id for fault in faults)]
        for name in wanted:
            if name not in valid:
                raise UsageError(f"This run has no fault {name!r}. {choices(name, valid)}")
        faults = [f for f in faults if not wanted or f.kind in wanted or f.id in wanted]
        others = [f for f in faults if f.kind not in CRASHES and f.id not in wanted]
        if len(others) <= max_faults:
            return faults
        self.notes.append(f"tried {max_faults} of {len(others)} faults, picked by seed {self.seed}")
        left_out = set(Random(self.seed).sample(others, len(others) - max_faults))
        return [fault for fault in faults if fault not in left_out]

    def _try(self, fault: Fault, before: Outcome, usual: Counter[str]) -> FaultResult:
        injector, store = FaultInjector(fault, self.seed), FailingStore(fault)
        attempt = self.repeated.attempt(injector, store)
        report = wait_for(attempt.run)
        if store.struck:
            if fault.kind == "crash" and self.repeated.rebuild:
                attempt.restart(self.repeated.rebuild())
            report = wait_for(attempt.run)
        after = self.repeated.outcome(report)
        differing = unequal(before, after)
        made = _effects(attempt)
        if twice := [name for name, count in made.items() if count > max(usual[name], 1)]:
            effect, differing = "repeated", twice
            before, after = ({name: counts[name] for name in twice} for counts in (usual, made))
        elif store.struck:  # A resume must ask what the run would have, so here a miss is a change.
            effect = _after_crash(attempt, differing)
        elif report.misses or injector.missed or not injector.struck:
            effect = "not judged"
        elif _is_in_doubt(attempt):
            effect = "in doubt"
        else:
            effect = self._after_fault(report, differing, injector)
        if effect == "swallowed":
            breaks = self.strict or fault.must_show
        else:
            breaks = effect == "repeated" or (effect == "changed" and (self.strict or store.struck))
        return FaultResult(
            fault=fault.id,
            what=fault.what,
            effect=effect,
            breaks=breaks,
            before=pick(before, differing),
            after=pick(after, differing),
        )

    def _after_fault(
        self, report: SystemReport, differing: list[str], injector: FaultInjector
    ) -> str:
        if report.error is not None:
            return "failed"
        if INJECTED in as_text([report.final_output, report.state]):
            return "reported"
        if "output" in self.repeated.not_compared:
            return "not judged"
        if "output" in differing:
            return "changed"
        # The same answer is earned if something was tried again, or something else was.
        if injector.calls - self.usual.calls:
            return "recovered"
        # The fault was passed on to a persona, which says its line whatever it is told.
        told = (self.repeated.test.crew.get(name) for name, _ in injector.heard - self.usual.heard)
        plays = any(isinstance(one, Persona) and one.plays for one in told)
        return "not judged" if plays else "swallowed"


def _effects(attempt: TestRun) -> Counter[str]:
    """How often each effect was made, but for those that may be made twice."""
    made = (effect for effect in attempt.replay.effects.made if not effect.idempotent)
    return Counter(f"times that {e.name}({as_text(e.arguments)}) is made" for e in made)


def _after_crash(attempt: TestRun, differing: list[str]) -> str:
    if not differing:
        return "survived"
    if _is_in_doubt(attempt):
        return "in doubt"
    # A function's threads may well make their calls in another order.
    return (
        "not judged" if attempt.host and isinstance(attempt.failure, ReplayMismatch) else "changed"
    )


def _is_in_doubt(attempt: TestRun) -> bool:
    pending = attempt.failure.pending if isinstance(attempt.failure, Paused) else ()
    return any(item.kind == "in_doubt" for item in pending)
