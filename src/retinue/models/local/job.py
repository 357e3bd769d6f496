"""Blocking work on a thread of its own, which an event loop can await, hear from and stop."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from retinue.kernel import Event, Progress

T = TypeVar("T")

logger = logging.getLogger("retinue")
exiting = threading.Event()

EXITING = (
    "The local model was stopped, because the process is ending. "
    "Wait for the run before you exit, or resume it later."
)


class Stopped(BaseException):
    """Unwinds a job that nobody waits for any more, or whose process is ending.

    It is no `Exception`, so that a run that meets it is left to be resumed, and has not failed.
    """


class Job:
    """The handle through which blocking work reports, and learns that it should stop."""

    def __init__(self, emit: Callable[[Event], object]) -> None:
        self.stopped = threading.Event()
        self._emit = emit
        self._reported = ("", 0.0)

    async def run(self, work: Callable[[Job], T]) -> T:
        """Await `work(self)`. If cancelled, return at once; the work ends at its next check."""
        self.check()
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def main() -> None:
            try:
                future.set_result(work(self))
            except BaseException as error:
                future.set_exception(error)

        # Not the loop's executor: a queue of slow calls would starve the tools that share it.
        threading.Thread(target=main, name="retinue-local", daemon=True).start()
        try:
            return await asyncio.wrap_future(future)
        finally:
            self.stopped.set()

    def check(self) -> None:
        if exiting.is_set():
            raise Stopped(EXITING)
        if self.stopped.is_set():
            raise Stopped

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

    def announce(self, text: str) -> None:
        """Tell of a long wait. Only a warning reaches stderr where logging is not set up."""
        logger.warning(text)

    @contextmanager
    def holding(self, lock: threading.Lock) -> Iterator[None]:
        while not lock.acquire(timeout=0.1):
            self.check()
        try:
            self.check()
            yield
        finally:
            lock.release()
