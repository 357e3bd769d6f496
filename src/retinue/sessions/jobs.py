"""Handing work to a store's thread, and its results back, with as few wake-ups as possible."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from typing import Any, Generic, TypeVar

from msgspec import Struct

PACE = 0.01  # The most seconds for which a write waits to share a commit.
MANY = 8  # A store that holds fewer sessions lets no write wait.
MAX_GATHERED = 100


class StoreJob(Struct, kw_only=True):
    """A job that makes, takes or appends to a session has that session's uid as its `writer`."""

    future: asyncio.Future[Any]
    writer: str | None = None
    result: Any = None
    error: BaseException | None = None


Queued = TypeVar("Queued", bound=StoreJob)


class JobQueue(Generic[Queued]):
    """Any thread may `put`. The store's thread calls `take` when it is woken, or after a `pause`.

    A commit costs far more than a job in it. So while many of the sessions that are `held` take
    turns to write, their jobs wake nobody, and go together. A quiet store adds no delay.
    """

    def __init__(self, held: Sized, wake: Callable[[], object]) -> None:
        self.pause: float | None = None
        self._held = held
        self._wake = wake
        self._jobs: deque[Queued] = deque()
        self._writers: set[str] = set()  # Of the jobs that were last taken.
        self._is_woken = False

    def __len__(self) -> int:
        return len(self._jobs)

    def put(self, job: Queued) -> None:
        self._jobs.append(job)
        if not (self._is_woken or self._may_wait(job)):
            self._is_woken = True
            self._wake()

    def take(self) -> list[Queued]:
        # Cleared first, so that a job which comes meanwhile is either taken or wakes the thread.
        self.pause, self._is_woken = None, False
        jobs = [self._jobs.popleft() for _ in range(len(self._jobs))]
        self._writers = {job.writer for job in jobs if job.writer}
        if self._writers and len(self._held) >= MANY:
            self.pause = PACE
        return jobs

    def _may_wait(self, job: Queued) -> bool:
        if self.pause is None or job.writer is None or self._writers == {job.writer}:
            return False
        return len(self._jobs) < min(len(self._held), MAX_GATHERED)


def nothing_to_do() -> asyncio.Future[None]:
    """Unlike a coroutine, this costs a caller who must not be interrupted no task."""
    done = asyncio.get_running_loop().create_future()
    done.set_result(None)
    return done


def report(jobs: Iterable[StoreJob]) -> None:
    """Give the callers their results. Each loop is woken once, however many of its jobs ended."""
    by_loop: dict[asyncio.AbstractEventLoop, list[StoreJob]] = {}
    for job in jobs:
        by_loop.setdefault(job.future.get_loop(), []).append(job)
    for loop, ended in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_settle, ended)


def _settle(jobs: list[StoreJob]) -> None:
    for job in jobs:
        if job.future.cancelled():
            continue
        if job.error is None:
            job.future.set_result(job.result)
        else:
            job.future.set_exception(job.error)
