"""Blocking work on a portal's thread, which an event loop can await, hear from and stop."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from retinue._util.portal import Portal
from retinue.kernel import Event, Progress

T = TypeVar("T")

exiting = threading.Event()

EXITING = (
    "The local model was stopped, because the process is ending. "
    "Wait for the run before you exit, or resume it later."
)


class Abandoned(BaseException):
    """Unwinds work that nobody waits for any more, or whose process is ending.

    This is no `Exception`, so that a run that meets it is left to be resumed, and has not failed.
    """


class BlockingTask:
    """The handle through which blocking work reports, and learns that it should stop."""

    def __init__(self, emit: Callable[[Event], object]) -> None:
        self.cancelled = False
        self._emit = emit
        self._reported = ("", 0.0)

    async def run(self, portal: Portal, work: Callable[[], T]) -> T:
        """Await `work()`, which blocks the portal's loop, so that tasks take turns there.

        If cancelled, return at once. The work ends at its next `check`.
        """

        async def blocking() -> T:
            self.check()
            return work()

        self.check()
        try:
            return await asyncio.wrap_future(portal.start(blocking))
        except asyncio.CancelledError:
            self.cancelled = True
            raise

    def check(self) -> None:
        if exiting.is_set():
            raise Abandoned(EXITING)
        if self.cancelled:
            raise Abandoned

    def emit(self, event: Event) -> None:
        self.check()
        self._emit(event)

    def progress(self, text: str, done: int = 0, total: int = 0) -> None:
        """Report the start and end of a stage, and between them four times a second at most."""
        self.check()
        stage, since = self._reported
        if text != stage or 0 < total <= done or time.monotonic() - since > 0.25:
            self._reported = (text, time.monotonic())
            self._emit(Progress(text=text, done=done, total=total))
