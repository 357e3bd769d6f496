"""A call that a recording does not hold, and how it differs from the nearest that it does."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from retinue.kernel import RetinueError
from retinue.testing.recording import CALL_MODEL, Question, Recording

MOST = 6  # Differences shown.
WIDTH = 100
_FIXES = {
    "model": "give the agent a persona or a scripted model",
    "tool": "let tools run with --live-tools (live_tools=True)",
    "agent": "give the agent a persona",
}


class ReplayMiss(RetinueError, LookupError):
    """A system test met a call that is not recorded, and live calls were not asked for."""


def missed(question: Question, recording: Recording) -> ReplayMiss:
    kind, name, content = question
    what = {"model": f"the model call of {name!r}", "agent": f"the remote agent {name!r}"}
    subject = "a model call" if name == CALL_MODEL else what.get(kind, f"the tool {name!r}")
    other = "" if name == CALL_MODEL else f", or {_FIXES[kind]}"
    lines = [f"No answer is recorded for {subject}. Record one with --record (record=){other}."]
    peers = [q for q in recording.questions.values() if q.kind == kind]
    peers = [q for q in peers if q.name == name] or (peers if kind != "agent" else [])
    if question.key in recording.answers:
        count = len(recording.answers[question.key])
        lines.append(f"It was recorded {count} time(s), and is now made once more: {_cut(content)}")
    elif peers:
        changes = min((_changes(peer, question) for peer in peers), key=_size)
        lines.append("It differs from the nearest recorded one:")
        for place, old, new in changes[:MOST]:
            start = max(0, _alike(old, new) - WIDTH // 3)
            lines += [f"  {place}", f"    - {_part(old, start)}", f"    + {_part(new, start)}"]
        if changes[MOST:]:
            lines.append(f"  and in {len(changes) - MOST} more places")
    else:
        asked = content["messages"][-1].get("text", "") if kind == "model" else content
        lines.append(f"It was asked: {_cut(asked)}")
    return ReplayMiss("\n".join(lines))


def _changes(recorded: Question, asked: Question) -> list[tuple[str, str, str]]:
    old, new = (dict(_leaves(q.content, "")) | {"(name)": q.name} for q in (recorded, asked))

    def at(side: dict[str, Any], place: str) -> str:
        return repr(side[place]) if place in side else "(absent)"

    places = [place for place in new | old if old.get(place, ...) != new.get(place, ...)]
    return [(place or "message", at(old, place), at(new, place)) for place in places]


def _size(changes: list[tuple[str, str, str]]) -> tuple[int, int]:
    return len(changes), -sum(_alike(old, new) for _, old, new in changes)


def _alike(old: str, new: str) -> int:
    """How many characters the two start with in common."""
    pairs = enumerate(zip(old, new, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(old), len(new)))


def _leaves(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            name = key if key.isidentifier() else repr(key)
            yield from _leaves(item, f"{place}.{name}" if place else name)
    elif isinstance(value, list) and value:
        for number, item in enumerate(value):
            yield from _leaves(item, f"{place}[{number}]")
    else:
        yield place, value


def _part(text: str, start: int) -> str:
    return "…" * bool(start) + text[start : start + WIDTH] + "…" * (len(text) > start + WIDTH)


def _cut(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text[: 3 * WIDTH] + "…" * (len(text) > 3 * WIDTH)
