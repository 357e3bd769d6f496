"""One test's way through a recording."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NoReturn

from retinue.kernel import InvocationContext
from retinue.testing.replay.misses import ReplayMiss, missed, what_changed
from retinue.testing.replay.recording import AnswerCache, MessageChains, Question, Recording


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

    def take(self, position: Hashable, question: Question) -> Any:
        """The recorded answer, or None."""
        key = question.key
        return self._answers.take(position, key, self.recording.answers.get(key, ()))

    def go_live(self, ctx: InvocationContext, question: Question, why: str = "") -> None:
        """Let the caller make a call for real, or end the run with a miss if it may not."""
        if not self.live:
            self.miss(ctx, question)
        self.went_live = self.went_live or why or what_changed(question, self.recording)

    def miss(self, ctx: InvocationContext, question: Question) -> NoReturn:
        self.misses.append(miss := missed(question, self.recording))
        ctx.abort(miss)


def call_id(ctx: InvocationContext) -> tuple[str, str, str]:
    return ctx.session_id, ctx.run_id, ctx.key
