"""The text of `sessions diff`, `chaos` and `explore`: where two runs part."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, zip_longest
from typing import TYPE_CHECKING, Any

from msgspec import UNSET

from retinue.cli.render.text import count, literal, preview

if TYPE_CHECKING:
    from retinue.analysis import Difference, Step
    from retinue.testing.chaos import ChaosReport
    from retinue.testing.explore import ExploreReport

WIDTH = 200  # Characters of a value that are shown. --json has all of it.


def chaos_lines(report: ChaosReport, commands: Mapping[str, str]) -> Iterator[str]:
    for found in report.findings:
        yield preview(f"{'BROKEN' if found.breaks else 'warning'}: {found.what}: {found.effect}")
        if found.effect == "swallowed":
            yield "  The run gave its usual answer, and tried nothing again."
        yield from contrast(found.before, found.after, ("usually", "now    "))
        yield f"  reproduce: {commands[found.fault]}"
    effects = Counter(result.effect for result in report.results)
    if effects["not judged"]:
        yield "note: not judged are faults that led where the recording or the personas do not go"
    tally = ", ".join(f"{number} {effect}" for effect, number in effects.most_common())
    yield count(len(report.results), "fault") + (f": {tally}" if tally else "")


def explore_lines(report: ExploreReport, again: str) -> Iterator[str]:
    if found := report.disagreement:
        yield "BROKEN: two orders disagree"
        for side, order in ("A", found.a), ("B", found.b):
            calls = ", ".join(order.calls) or "all branches at once, as they come"
            yield f"  {side} is order {order.id}: {preview(calls)}"
        yield from contrast(found.a.outcome, found.b.outcome)
        yield from (f"  {line}" for line in (parting(found.difference) if found.difference else ()))
        yield f"  reproduce: {again}"
    rest = "" if found else ", which is all" if report.complete else ", and there may be more"
    yield f"{count(report.orders, 'order')} tried{rest}"


def with_verdict(
    report: ChaosReport | ExploreReport, lines: Iterable[str], again: str
) -> Iterator[str]:
    """`lines`, of which the last is a tally, with what every report of many runs has."""
    *findings, tally = lines
    if not report.baseline.healthy:
        yield "BROKEN: the run is broken even when it is left alone"
        for name in "error", "unknown_agents", "missed", "problems":
            if value := getattr(report.baseline, name):
                yield f"  {name.replace('_', ' ')}: {preview(str(value))}"
        yield f"  reproduce: {again}"
    yield from findings
    for note in report.notes:
        yield from f"note: {note}".splitlines()
    caveat = "; output not compared" if "output" in report.not_compared else ""
    yield f"{tally}{caveat} -> {report.verdict.upper()}"


def parting(found: Difference) -> Iterator[str]:
    """The lines that show where A and B part."""
    a, b = found.a, found.b
    yield f"They part after {count(found.shared, 'equal step')}."
    if a and b and (a.key, a.what) == (b.key, b.what):
        yield _heading(a)
        yield from contrast(a.facts, b.facts)
        return
    for side, step in ("A", a), ("B", b):
        yield f"{side}: {_heading(step) if step else 'There is no more.'}"
        for name, value in step.facts.items() if step else ():
            yield f"  {name}: {_cut(literal(value))}"


def contrast(a: dict[str, Any], b: dict[str, Any], sides: Sequence[str] = "AB") -> Iterator[str]:
    """For each entry in which `a` and `b` differ, the first place inside it where they do."""
    from retinue.analysis.changes import changes

    for _, (first, *_) in groupby(changes(a, b), lambda change: change.keys[0]):
        texts = ["(none)" if value is UNSET else literal(value) for value in (first.a, first.b)]
        alike = next((n for n, (x, y) in enumerate(zip_longest(*texts)) if x != y), 0)
        start = max(alike - WIDTH // 2, 0)
        yield f"  {first.path}:"
        for side, text in zip(sides, texts, strict=True):
            yield f"    {side} {'…' * bool(start)}{_cut(text[start:])}"


def _heading(step: Step) -> str:
    place = f", at {step.key} in {' > '.join(step.path)}" if step.key else ""
    return preview(f"Turn {step.turn}{place}: {step.what}.")


def _cut(text: str) -> str:
    return text if len(text) <= WIDTH else f"{text[:WIDTH]}…"
