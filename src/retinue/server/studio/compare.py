"""Two runs side by side, and stored reports, whose rows have two sides too."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from retinue.server.studio.runs import TreeRow

if TYPE_CHECKING:
    from retinue.testing import BacktestReport, EvalReport

AROUND = 300  # Characters that are shown on each side of a difference.
MAX_PLACES = 8
MAX_ROWS = 1000  # Of a report.
ABSENT = object()


def parting(difference: Any) -> dict[str, Any]:
    """What `analysis.diff` found, with the words that differ marked."""
    if difference is None:
        return {"title": "They took the same steps, with the same results"}
    found = msgspec.to_builtins(difference)
    shared, sides = found.get("shared", 0), [found.get(side) or {} for side in "ab"]
    places = [*_contrast(sides[0].get("facts", {}), sides[1].get("facts", {}), "")]
    where = [
        " · ".join(filter(None, [" › ".join(side.get("path", ())), side.get("what")]))  # noqa: RUF001
        for side in sides
    ]
    after = f"after {shared:,} equal step{'s' * (shared > 1)}" if shared else "at the start"
    return {
        "title": f"They part {after}",
        "where": [each or "There is no more." for each in dict.fromkeys(where)],
        "places": [{"name": name, "sides": marked(a, b)} for name, a, b in places[:MAX_PLACES]],
        "more": max(len(places) - MAX_PLACES, 0),
    }


def marked(a: str, b: str) -> list[list[str]]:
    """Each text in three parts: what both start with, its own words, and what both end with."""
    words = [re.split(r"\b", text) for text in (a, b)]
    start = _common(*words)
    end = _common(*(each[start:][::-1] for each in words))
    sides = []
    for each in words:
        cut = len(each) - end
        before, own, after = map("".join, (each[:start], each[start:cut], each[cut:]))
        before = f"…{before[-AROUND:]}" if len(before) > AROUND else before
        sides.append([before, _cut(own, 10 * AROUND), _cut(after, AROUND)])
    return sides


def paired(a: list[TreeRow], b: list[TreeRow]) -> list[dict[str, Any]]:
    """Two call trees, matched by place."""
    left, right = ({row.key: row for row in rows} for rows in (a, b))
    pairs = []
    for key in sorted(left | right, key=lambda key: [*map(int, key.split("."))]):
        one, other = left.get(key), right.get(key)
        pairs.append({"sides": [one, other], "same": one and other and one.mark == other.mark})
    return pairs


def backtest_rows(report: BacktestReport) -> dict[str, Any]:
    rows: list[dict[str, Any]] = [
        {
            "title": f"{change.agent}: {change.now!s:.120}",
            "status": status,
            "about": f"{change.kept} of {change.asked} answers were as recorded at {change.step}.",
            "sides": marked(str(change.was), str(change.now)),
            "sessions": [change.session_id, change.trial_session_id],
        }
        for status, changes in (("changed", report.changes), ("unstable", report.unstable))
        for change in changes[:MAX_ROWS]
    ]
    rows += [
        {"title": f"{gap.session_id} {gap.step}", "status": status, "about": gap.reason}
        for status, gaps in (("not followed", report.unfollowed), ("not compared", report.errors))
        for gap in gaps[:MAX_ROWS]
    ]
    return {"summary": _headlines(str(report)), "heads": ["Recorded", "Today"], "rows": rows}


def eval_rows(report: EvalReport, baseline: EvalReport | None) -> dict[str, Any]:
    """The trials, each beside that of the `baseline`. Flipped cases come first, then failures."""
    earlier = {(t.case.id, t.index): t for t in baseline.trials} if baseline else {}
    summary, flipped, rows = _headlines(str(report)), [], []
    if baseline and any((t.case.id, t.index) in earlier for t in report.trials):
        comparison = report.compare(baseline)
        summary, flipped = [*summary, str(comparison)], comparison.flipped
    for trial in sorted(report.trials, key=lambda t: (t.case.id not in flipped, t.passed)):
        both = [earlier.get((trial.case.id, trial.index)), trial]
        texts = [
            "\n".join(
                [
                    *(f"{use.name}({_json(use.arguments)})" for use in each.tool_calls),
                    *each.replies,
                    "Passed." if each.passed else f"Not passed: {each.reason}",
                ]
            )
            if each
            else "(no such trial)"
            for each in both
        ]
        rows.append(
            {
                "title": f"{trial.case.id} #{trial.index}",
                "status": "passed" if trial.passed else "not scored" if trial.error else "failed",
                "about": trial.case.input or trial.case.user,
                "sides": marked(*texts) if both[0] else [[text, "", ""] for text in texts],
                "sessions": [each and each.session_id for each in both],
            }
        )
    return {"summary": summary, "heads": ["Baseline", "This report"], "rows": rows[:MAX_ROWS]}


def _common(a: list[str], b: list[str]) -> int:
    """How many words both start with."""
    shorter = min(len(a), len(b))
    return next((at for at in range(shorter) if a[at] != b[at]), shorter)


def _headlines(text: str) -> list[str]:
    return [line for line in text.splitlines() if not line.startswith(" ")]


def _contrast(a: Any, b: Any, place: str) -> Iterator[tuple[str, str, str]]:
    """Each place inside two values at which they differ, with both sides as text."""
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            inner = f"{place}.{key}" if place else key
            yield from _contrast(a.get(key, ABSENT), b.get(key, ABSENT), inner)
    elif isinstance(a, list | tuple) and isinstance(b, list | tuple):
        for at in range(max(len(a), len(b))):
            one, other = (each[at] if at < len(each) else ABSENT for each in (a, b))
            yield from _contrast(one, other, f"{place}[{at}]")
    elif isinstance(a, str) and isinstance(b, str):
        yield from [(place, a, b)] * (a != b)
    elif _json(a) != _json(b):
        yield place, _json(a), _json(b)


def _json(value: Any) -> str:
    return "(none)" if value is ABSENT else msgspec.json.encode(value).decode()


def _cut(text: str, most: int) -> str:
    return f"{text[: most - 1]}…" if len(text) > most else text
