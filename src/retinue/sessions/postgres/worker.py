"""The thread that does all of a store's waiting, on an event loop of its own.

So callers may be on any loop, even Windows' default one, which psycopg refuses, and leases are
renewed while a caller's loop is blocked.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from time import monotonic
from typing import Any, TypeVar

from retinue.kernel import StoreError
from retinue.sessions.postgres.leases import Leases
from retinue.sessions.postgres.pool import Pool, Server
from retinue.sessions.postgres.relay import Relay

T = TypeVar("T")

IDLE = 60.0  # With nothing to do for this long, the thread disconnects and ends.

_roster = threading.Lock()  # Guards the starting and ending of threads.
_workers: dict[Server, Worker] = {}
_inherited: list[Worker] = []


class Worker:
    """It starts when there is work and ends when there is none, so a store needs no closing."""

    def __init__(self, server: Server) -> None:
        self.pool = Pool(server, server.address.pool_size - 2)
        self.leases = Leases(server, self.pool)
        self.relay = Relay(server)
        self.loop = asyncio.SelectorEventLoop()
        self.thread = threading.Thread(target=self._run, name="retinue-postgres", daemon=True)
        self.jobs: set[asyncio.Future[Any]] = set()
        self.closing = False
        self.nudge = asyncio.Event()
        self._server = server
        self._tasks: set[asyncio.Task[None]] = set()
        self._active = monotonic()

    @property
    def in_use(self) -> bool:
        return bool(self.jobs or self.leases.held or self.relay.listeners)

    def begin(self, work: Callable[[Worker], Awaitable[T]], future: asyncio.Future[T]) -> None:
        task = self.loop.create_task(self._do(work, future))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _do(self, work: Callable[[Worker], Awaitable[T]], future: asyncio.Future[T]) -> None:
        result, failure = None, None
        try:
            result = await work(self)
        except Exception as error:
            failure = error
        self._active = monotonic()
        self.jobs.discard(future)
        with suppress(RuntimeError):  # Its loop has closed.
            future.get_loop().call_soon_threadsafe(_settle, future, result, failure)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        stop = asyncio.Event()
        chores = asyncio.gather(self.leases.keep(stop), self.relay.serve(stop))
        while not self._retire():
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self.nudge.wait()
            self.nudge.clear()
        stop.set()
        self.relay.wake.set()
        await chores
        await self.pool.close()

    def _retire(self) -> bool:
        with _roster:
            if self.in_use or not (self.closing or monotonic() - self._active > IDLE):
                return False
            del _workers[self._server]
            return True


def submit(server: Server, work: Callable[[Worker], Awaitable[T]]) -> asyncio.Future[T]:
    """Start `work` in the store's thread. It is done even if the future is cancelled."""
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    with _roster:
        if (worker := _workers.get(server)) is None:
            worker = _workers[server] = _start(server)
        worker.closing = False
        worker.jobs.add(future)
    worker.loop.call_soon_threadsafe(worker.begin, work, future, context=Context())
    return future


async def close(server: Server) -> None:
    """Wait for the thread to end, unless the store is still in use."""
    with _roster:
        if (worker := _workers.get(server)) is None:
            return
        worker.closing = True
        worker.loop.call_soon_threadsafe(worker.nudge.set)
    while worker.thread.is_alive() and worker.closing and not worker.in_use:  # noqa: ASYNC110
        await asyncio.sleep(0.001)


def _start(server: Server) -> Worker:
    try:
        worker = Worker(server)
        worker.thread.start()
    except (OSError, RuntimeError) as error:
        raise StoreError(
            f"{server.address.location} cannot be used: {error}. This process is probably out of "
            "files or threads. Raise its limits."
        ) from error
    return worker


def _settle(future: asyncio.Future[Any], result: Any, failure: Exception | None) -> None:
    if future.cancelled():
        return
    if failure is None:
        future.set_result(result)
    else:
        future.set_exception(failure)


def _after_fork_in_child() -> None:
    # Kept, because collecting them would disturb the sockets that the parent still uses.
    _inherited.extend(_workers.values())
    _workers.clear()
    _roster.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_roster.acquire, after_in_parent=_roster.release, after_in_child=_after_fork_in_child
    )
