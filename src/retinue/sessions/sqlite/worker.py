"""The thread that does all of a store's waiting, so that no event loop has to."""

from __future__ import annotations

import asyncio
import atexit
import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any, TypeVar

from retinue.sessions import leases
from retinue.sessions.jobs import JobQueue, StoreJob, report
from retinue.sessions.sqlite import file, writes
from retinue.sessions.store import SharedChanged

T = TypeVar("T")

SLICE = 0.05  # After this long a transaction takes on no more jobs, so others get their turn.
TICK = 0.25  # How often the leases are checked for a cancel.
IDLE = 5.0  # With nothing to do for this long, the thread closes the file and ends.


class SqliteJob(StoreJob):
    work: Callable[[sqlite3.Connection], Any]
    deadline: float
    write: bool
    sync: bool
    committed: Callable[[Any], None] | None
    done: bool = False


class SqliteThread:
    """Runs jobs on one connection. The writes that are queued together share a commit.

    The thread starts when there is work and ends when there is none, so a store needs no closing.
    """

    def __init__(self, path: str) -> None:
        self.database = file.Database(path)
        self.reset()

    def reset(self) -> None:
        self.leases = leases.LeaseKeeper[writes.SqliteLease]()
        self.using = threading.Lock()  # Held by whoever touches the connection.
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._queue: JobQueue[SqliteJob] = JobQueue(self.leases, partial(self._wakes.put, None))
        self._thread: threading.Thread | None = None
        self._closing = False

    def submit(
        self,
        work: Callable[[sqlite3.Connection], T],
        *,
        write: bool = False,
        writer: str | None = None,
        sync: bool = False,
        timeout: float | None = None,
        committed: Callable[[T], None] | None = None,
    ) -> asyncio.Future[T]:
        """Queue `work`, which is done even if the future is cancelled.

        `work` may be rolled back and run again. `committed` gets the final result, in the thread.
        """
        future = asyncio.get_running_loop().create_future()
        deadline = monotonic() + (timeout or file.PATIENCE)
        job = SqliteJob(work, deadline, write, sync, committed, future=future, writer=writer)
        with _threads_lock:
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="retinue-sqlite", daemon=True)
                thread.start()
                self._thread = thread
                _running.add(self)
            self._closing = False
            self._queue.put(job)
        return future

    async def close(self) -> None:
        """Wait for the thread to end, unless the store is still in use."""
        with _threads_lock:
            thread, self._closing = self._thread, True
            if thread is not None:
                self._wakes.put(None)
        while thread and thread.is_alive() and self._closing and not self.leases:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        if self._thread is None:
            self.database.reset()

    def _serve(self) -> None:
        jobs: list[SqliteJob] = []
        active = checked = renewed = taken = monotonic()
        while True:
            pause = self._queue.pause
            with suppress(Empty):
                self._wakes.get(not jobs, max(taken + pause - monotonic(), 0) if pause else TICK)
            jobs += self._queue.take()
            now = taken = monotonic()
            if jobs or self.leases:
                active = now
            elif (self._closing or now - active > IDLE) and self._retire():
                return
            with self.using:
                self._perform(jobs)
                if self.leases and now - checked >= TICK:
                    checked = now
                    with suppress(Exception):  # The next tick tries again.
                        due = now - renewed >= leases.RENEW
                        db = self.database.connect(sync=False)
                        writes.keep(db, self.leases.live(), renew=due)
                        if due:
                            renewed = now
                            self.database.commit(db)  # Renewals alone can fill the log.
                report([job for job in jobs if job.done])
                self.database.fold_long_log()
            if jobs := [job for job in jobs if not job.done]:
                sleep(0.001)

    def _retire(self) -> bool:
        with self.using:
            self.database.disconnect()
        with _threads_lock:
            if self._queue:
                return False
            self._thread = None
            _running.discard(self)
            return True

    def _perform(self, jobs: list[SqliteJob]) -> None:
        """Do what can be done now. A write that must wait holds up no read and no lease."""
        end = monotonic() + SLICE
        for job in jobs:
            if not job.write and monotonic() < end:
                self._attempt([job])
        if writing := [job for job in jobs if job.write]:
            self._attempt(writing)

    def _attempt(self, jobs: list[SqliteJob]) -> None:
        try:
            results = (
                self._transact(jobs) if jobs[0].write else [jobs[0].work(self.database.connect())]
            )
        except Exception as error:
            busy = file.is_busy(error)
            for job in jobs:
                if len(jobs) > 1 and not busy:
                    self._attempt([job])  # One job's failure is not its neighbours'.
                    if not job.done:
                        break
                elif not busy or monotonic() > job.deadline:
                    job.done, job.error = True, file.explain(error, self.database.path)
        else:
            for job, result in zip(jobs, results, strict=False):
                job.done, job.result = True, result
                if isinstance(result, SharedChanged):
                    job.error = result
                elif job.committed is not None:
                    job.committed(result)

    def _transact(self, jobs: list[SqliteJob]) -> list[Any]:
        """Commit the first job, and as many more as there is time for."""
        db = self.database.connect(sync=any(job.sync for job in jobs))
        db.execute("BEGIN IMMEDIATE")
        results, end = [], monotonic() + SLICE
        with db:
            for job in jobs:
                try:
                    results.append(job.work(db))
                except SharedChanged as refusal:  # Raised before any write, so nothing to undo.
                    results.append(refusal)
                if monotonic() > end:
                    break
            self.database.commit(db)
        return results


_threads_lock = threading.Lock()  # Guards the starting and ending of threads.
_running: set[SqliteThread] = set()


def _before_fork() -> None:
    # SQLite notes its locks per process. A child that inherited the notes without the locks could
    # write to a log that the parent then deletes, even through a new connection.
    _threads_lock.acquire()
    for worker in _running:
        worker.using.acquire()
        worker.database.disconnect()


def _after_fork_in_parent() -> None:
    for worker in _running:
        worker.using.release()
    _threads_lock.release()


def _after_fork_in_child() -> None:
    while _running:
        _running.pop().reset()
    _threads_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )


@atexit.register
def _close_all() -> None:
    """Fold each log into its file, so that a store that was never closed is one file too."""
    for worker in list(_running):
        if worker.using.acquire(timeout=2):
            worker.database.disconnect()
            worker.using.release()
