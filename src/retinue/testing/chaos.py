"""Chaos: a system test again and again, each time with one crash or fault."""

from __future__ import annotations

from collections.abc import Iterable
from random import Random
from typing import Unpack

from msgspec import Struct

from retinue._util.portal import wait_for
from retinue.kernel import ReplayMismatch, UsageError, as_text, choices
from retinue.testing.bench import Bench, Outcome, Rebuild, check_counts, pick, unequal
from retinue.testing.chaos_faults import (
    CRASHES,
    INJECTED,
    KINDS,
    RAISED,
    FailingStore,
    Fault,
    Saboteur,
)
from retinue.testing.personas import Persona
from retinue.testing.report import SystemReport, summary
from retinue.testing.system import Counterparties, Options, Orchestrator, Trial

MAX_FAULTS = 200


class FaultResult(Struct, kw_only=True):
    """What came of one fault. `before` and `after` hold the parts of the outcome that differ.

    `effect` is "survived" or "in doubt" after a crash, "failed", "reported" or "recovered" after
    another fault, or else "swallowed", "changed" or "not judged". `breaks` marks a mistake.
    """

    fault: str
    what: str
    effect: str
    breaks: bool
    before: Outcome
    after: Outcome


class ChaosReport(Struct, kw_only=True):
    """It is "broken" if the undisturbed `baseline` is or cannot be repeated, or a result breaks.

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
        """The faults that were swallowed or changed the outcome, those that break first."""
        found = [result for result in self.results if result.effect in ("swallowed", "changed")]
        return sorted(found, key=lambda result: not result.breaks)

    def __str__(self) -> str:
        lines = [
            f"{'BROKEN' if one.breaks else 'warning'}: {one.what}: {one.effect} ({one.fault})"
            for one in self.findings
        ]
        tally = f"{len(self.results)} fault(s) -> {self.verdict.upper()}"
        return summary("chaos", self.baseline, lines, self.notes, tally)


def run_chaos(
    orchestrator: Orchestrator,
    counterparties: Counterparties = None,
    *,
    rebuild: Rebuild = None,
    faults: Iterable[str] = (),
    max_faults: int = MAX_FAULTS,
    seed: int = 0,
    strict: bool = False,
    **options: Unpack[Options],
) -> ChaosReport:
    """Run a system test once for each crash and fault. Tools really run, every time.

    Args:
        rebuild: Makes a new copy of the orchestrator, for each run and after each crash.
        faults: Try only these: kinds such as "tool-error", or the `fault` of a result.
        max_faults: Beyond this many, crashes aside, `seed` picks a sample.
        strict: Every finding breaks, and so does an output that cannot be compared.

    The other options are those of `run_multiagent`.
    """
    check_counts(max_faults=max_faults)
    chaos = Chaos(Bench(orchestrator, counterparties, rebuild, options), seed, strict)
    wanted = [faults] if isinstance(faults, str) else list(faults)
    if rebuild is None and "crash" in wanted:
        raise UsageError("A crash needs a new copy of the system. Give rebuild=, or try 'outage'.")
    return chaos.run(wanted, max_faults)


class Chaos:
    def __init__(self, bench: Bench, seed: int, strict: bool) -> None:
        self.bench = bench
        self.seed = seed
        self.strict = strict
        self.notes: list[str] = []
        self.usual = Saboteur()  # It watches the undisturbed run.

    def run(self, wanted: list[str], max_faults: int) -> ChaosReport:
        bench, store, results = self.bench, FailingStore(), []
        trial = bench.trial(self.usual, store)
        baseline = wait_for(trial.run)
        sound = baseline.healthy
        if sound:
            again = wait_for(bench.trial(Saboteur()).run)
            if sound := again.healthy:
                self.notes += bench.calibrate(baseline, again)
            else:
                self.notes.append(f"a second undisturbed run was broken:\n{again}")
        if sound:
            crashes, others = self._crashes(trial, store), sorted(self.usual.faults)
            for fault in self._choose(crashes + others, wanted, max_faults):
                results.append(self._try(fault, bench.outcome(baseline)))
        blind = self.strict and "output" in bench.unsteady
        broken = not sound or blind or any(result.breaks for result in results)
        return ChaosReport(
            verdict="broken" if broken else "healthy",
            baseline=baseline,
            results=results,
            not_compared=bench.unsteady,
            notes=self.notes,
        )

    def _crashes(self, trial: Trial, store: FailingStore) -> list[Fault]:
        if trial.host and any(seen.inner for seen in trial.watch.runs.values()):
            self.notes.append("no crashes: the function starts runs that a resume would repeat")
            return []
        kinds = {"crash": "the process dies", "outage": "the store fails, and the process lives,"}
        return [
            Fault(kind, place, f"{kinds[kind]} before {held} is stored")
            for kind in (CRASHES if self.bench.rebuild else ["outage"])
            for place, held in store.writes.items()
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

    def _try(self, fault: Fault, before: Outcome) -> FaultResult:
        saboteur, store = Saboteur(fault, self.seed), FailingStore(fault)
        trial = self.bench.trial(saboteur, store)
        report = wait_for(trial.run)
        if store.struck:
            if fault.kind == "crash":
                self.bench.restart(trial)
            report = wait_for(trial.run)
        after = self.bench.outcome(report)
        differing = unequal(before, after)
        if store.struck:  # A resume must ask what the run would have, so here a miss is a change.
            effect = _after_crash(trial, differing)
        elif report.misses or saboteur.missed or not saboteur.struck:
            effect = "not judged"
        else:
            effect = self._after_fault(report, differing, saboteur)
        if effect == "swallowed":
            breaks = self.strict or fault.kind in RAISED or fault.delegated
        else:
            breaks = effect == "changed" and (self.strict or store.struck)
        return FaultResult(
            fault=fault.id,
            what=fault.what,
            effect=effect,
            breaks=breaks,
            before=pick(before, differing),
            after=pick(after, differing),
        )

    def _after_fault(self, report: SystemReport, differing: list[str], saboteur: Saboteur) -> str:
        if report.error is not None:
            return "failed"
        if INJECTED in as_text([report.final_output, report.state]):
            return "reported"
        if "output" in self.bench.unsteady:
            return "not judged"
        if "output" in differing:
            return "changed"
        # The same answer is earned if something was tried again, or something else was.
        if saboteur.calls - self.usual.calls:
            return "recovered"
        # The fault was passed on to a persona, which says its line whatever it is told.
        told = (self.bench.test.crew.get(name) for name, _ in saboteur.heard - self.usual.heard)
        return "not judged" if any(isinstance(one, Persona) for one in told) else "swallowed"


def _after_crash(trial: Trial, differing: list[str]) -> str:
    if not differing:
        return "survived"
    if trial.result and any(item.kind == "in_doubt" for item in trial.result.pending):
        return "in doubt"
    # A function's threads may well make their calls in another order.
    return "not judged" if trial.host and isinstance(trial.failure, ReplayMismatch) else "changed"
