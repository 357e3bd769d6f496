"""One test's way through a recording, and what it says of a call that the recording lacks."""

from __future__ import annotations

import json
import os
from collections.abc import Hashable
from typing import Any, NoReturn

from msgspec import UNSET

from retinue.analysis.changes import changes
from retinue.kernel import InvocationContext, RetinueError
from retinue.testing.replay.guarded import GuardedRun
from retinue.testing.replay.recording import (
    CALL_MODEL,
    AnswerCache,
    MessageChains,
    Question,
    Recording,
    is_foreign,
)

MOST = 6  # Differences shown.
WIDTH = 100
_SUBJECTS = {
    "model": "the model call of",
    "tool": "the tool",
    "step": "the step",
    "agent": "the remote agent",
}


class ReplayMiss(RetinueError, LookupError):
    """A system test met a call that is not recorded, and live calls were not asked for."""


class Playback:
    """Equal calls take their recorded answers in order, once each.

    A miss ends the run and is kept in `misses`. With `live`, the first call without an effect that
    is not recorded is made for real, as are all such after it, and `went_live` says what was new.
    """

    def __init__(self, recording: Recording, *, live: bool) -> None:
        self.recording = recording
        self.live = live
        self.misses: list[ReplayMiss] = []
        self.went_live: str | None = None
        self.chains = MessageChains()
        self._answers = AnswerCache()
        self._guarded: dict[tuple[str, str], GuardedRun | None] = {}  # By session and run.
        self._unmatched = iter(recording.guarded)

    def guarded(self, ctx: InvocationContext) -> GuardedRun | None:
        """The recorded run in the place of this one, if a guard removed text from that."""
        ids = ctx.session_id, ctx.run_id
        if ids not in self._guarded:
            self._guarded[ids] = None if is_foreign(ctx.run_id) else next(self._unmatched, None)
        return self._guarded[ids]

    def take(self, position: Hashable, question: Question) -> Any:
        """The recorded answer, or None."""
        key = question.key
        return self._answers.take(position, key, self.recording.answers.get(key, ()))

    def go_live(self, ctx: InvocationContext, question: Question, why: str = "") -> None:
        """Let the caller make a call for real, or end the run with a miss if it may not."""
        if not self.live:
            self.miss(ctx, question)
        self.went_live = self.went_live or why or _what_changed(question, self.recording)

    def miss(self, ctx: InvocationContext, question: Question) -> NoReturn:
        self.misses.append(miss := _missed(question, self.recording))
        ctx.abort(miss)


def call_id(ctx: InvocationContext) -> tuple[str, str, str]:
    return ctx.session_id, ctx.run_id, ctx.key


def _missed(question: Question, recording: Recording) -> ReplayMiss:
    kind, name = question.kind, question.name
    subject = "a model call" if name == CALL_MODEL else f"{_SUBJECTS[kind]} {name!r}"
    if name == CALL_MODEL:
        fix = "Record one with --record (record=)."
    elif kind == "model":
        fix = "Record one with --record (record=), or give the agent a persona or a scripted model."
    elif kind == "agent":
        fix = (
            "Record one with --record and --live-tools (record=, live_tools=True), "
            "or give the agent a persona."
        )
    else:
        fix = (
            f"Give it a stand-in, as in tools={{{name!r}: fn}}, or let tools and steps really run "
            "with --live-tools (live_tools=True). --record saves what either gives in a recording."
        )
    change = _what_changed(question, recording)
    return ReplayMiss(f"No answer is recorded for {subject}. {fix}\n{change}".rstrip(), name=name)


def _what_changed(question: Question, recording: Recording) -> str:
    kind, name, content = question.kind, question.name, question.whole
    if count := len(recording.answers.get(question.key, ())):
        shown = "." if kind == "step" else f": {_cut(content)}"
        return f"It was recorded {count} time(s), and is now made once more{shown}"
    peers = [q for q in recording.questions.values() if q.kind == kind]
    if kind == "step":
        return "It was recorded with other arguments." * any(q.name == name for q in peers)
    peers = [q for q in peers if q.name == name] or (peers if kind != "agent" else [])
    if not peers:
        asked = content["messages"][-1].get("text", "") if kind == "model" else content
        return f"It was asked: {_cut(asked)}"
    found = min((_differences(peer, question) for peer in peers), key=_size)
    lines = ["It differs from the nearest recorded one:"]
    for path, old, new in found[:MOST]:
        start = max(0, _alike(old, new) - WIDTH // 3)
        lines += [f"  {path}", f"    - {_excerpt(old, start)}", f"    + {_excerpt(new, start)}"]
    if found[MOST:]:
        lines.append(f"  and in {len(found) - MOST} more places")
    return "\n".join(lines)


def _differences(recorded: Question, asked: Question) -> list[tuple[str, str, str]]:
    def text(value: Any) -> str:
        return "(absent)" if value is UNSET else repr(value)

    renamed = () if asked.by_content else changes(recorded.name, asked.name, ("(name)",))
    found = [*changes(recorded.whole, asked.whole), *renamed]
    return [(change.path or "message", text(change.a), text(change.b)) for change in found]


def _size(found: list[tuple[str, str, str]]) -> tuple[int, int]:
    return len(found), -sum(_alike(old, new) for _, old, new in found)


def _alike(old: str, new: str) -> int:
    """How many characters the two start with in common."""
    return len(os.path.commonprefix([old, new]))  # noqa: RUF071


def _excerpt(text: str, start: int, width: int = WIDTH) -> str:
    return "…" * bool(start) + text[start : start + width] + "…" * (len(text) > start + width)


def _cut(value: Any) -> str:
    return _excerpt(json.dumps(value, ensure_ascii=False), 0, 3 * WIDTH)
