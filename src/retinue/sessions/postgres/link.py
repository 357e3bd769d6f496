"""The thread on which every PostgreSQL store works, and what each store keeps there.

So callers may be on any loop, even Windows' default one, which psycopg refuses, and leases are
renewed while a caller's loop is blocked.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import psycopg

from retinue._util.portal import Portal
from retinue.kernel import StoreError
from retinue.sessions.jobs import JobQueue, StoreJob, report
from retinue.sessions.leases import LeaseKeeper
from retinue.sessions.postgres import writes
from retinue.sessions.postgres.committer import Committer
from retinue.sessions.postgres.pool import FULL, ConnectionPool, Connector
from retinue.sessions.postgres.relay import Relay
from retinue.sessions.postgres.schema import Connection
from retinue.sessions.postgres.writes import PostgresLease

T = TypeVar("T")

TICK = 0.4  # How often the leases are checked for a cancel.
RENEWAL_TIMEOUT = 3.0  # Short enough to renew through a new connection in time.
IDLE = 60.0  # With nothing to do for this long, a store disconnects.

_portal = Portal(
    "retinue-postgres", new_loop=asyncio.SelectorEventLoop, closing=lambda: _close_all()
)


class LinkJob(StoreJob):
    work: Callable[[ServerLink], Awaitable[Any]]


class LinkClient:
    """The way from any loop of one process to a store's link."""

    def __init__(self, server: Connector) -> None:
        self.pid = os.getpid()
        self.held: set[tuple[str, int]] = set()  # Each lease's uid and fence.
        self._server = server
        self._queue: JobQueue[LinkJob] = JobQueue(self.held, lambda: _portal.start(self._woken))
        self._timer: asyncio.Handle | None = None
        self._ended: list[LinkJob] = []

    def submit(
        self, work: Callable[[ServerLink], Awaitable[T]], writer: str | None = None
    ) -> asyncio.Future[T]:
        """Queue `work`, which is done even if the future is cancelled."""
        job = LinkJob(work, future=asyncio.get_running_loop().create_future(), writer=writer)
        try:
            self._queue.put(job)
        except (OSError, RuntimeError) as error:
            for each in (refused := self._queue.take()):
                each.error = StoreError(
                    f"{self._server.address.location} cannot be used: {error}. This process is "
                    "probably out of files or threads. Raise its limits."
                )
            report(refused)
        return job.future

    async def close(self) -> None:
        async def close() -> None:
            if link := _links().get(self._server):
                await link.close()

        if _portal.started:
            await _portal.run(close)

    async def _woken(self) -> None:
        self._start_jobs()

    def _start_jobs(self) -> None:
        loop = asyncio.get_running_loop()
        if self._timer is not None:
            self._timer.cancel()
        for job in self._queue.take():
            link = _links().get(self._server) or ServerLink(self._server)
            link.jobs[job.future] = loop.create_task(self._perform(job, link))
        pause = self._queue.pause
        self._timer = loop.call_later(pause, self._start_jobs) if pause else None

    async def _perform(self, job: LinkJob, link: ServerLink) -> None:
        try:
            job.result = await job.work(link)
        except (Exception, asyncio.CancelledError) as error:
            job.error = error
        del link.jobs[job.future]
        link.idle_until = monotonic() + IDLE
        if not self._ended:  # The jobs of one commit end in one turn of the loop.
            asyncio.get_running_loop().call_soon(self._report)
        self._ended.append(job)

    def _report(self) -> None:
        ended, self._ended = self._ended, []
        report(ended)


class ServerLink:
    """A store's connections and leases. A link ends when idle, so a store needs no closing."""

    def __init__(self, server: Connector) -> None:
        self.pool = ConnectionPool(server, server.address.pool_size - 2)
        self.leases = LeaseKeeper[PostgresLease]()
        self.committer = Committer(self.pool, self.leases)
        self.relay = Relay(server, self.pool)
        self.jobs: dict[object, asyncio.Task[None]] = {}  # A loop holds its tasks only weakly.
        self.idle_until = monotonic() + IDLE
        self._server = server
        self._renewals = ConnectionPool(server, 1)  # So that a queue of commits delays none.
        self._stop = asyncio.Event()
        self._chores = [*map(asyncio.create_task, [self._keep(), self.relay.serve(self._stop)])]
        _links()[server] = self

    async def announce(self, channel: str, news: bytes) -> None:
        for server, other in _links().items():  # A pooler keeps NOTIFY from these stores.
            is_neighbour = server.address.location == self._server.address.location
            if other is not self and is_neighbour and other.relay.hears is False:
                other.relay.deliver(channel, news)
        await self.relay.announce(channel, news)

    async def close(self) -> None:
        """Disconnect now if the store is not in use, or else as soon as it is not."""
        self.idle_until = 0
        if self._retire():
            await asyncio.gather(*self._chores)

    def _retire(self) -> bool:
        in_use = self.jobs or self.leases or self.relay.listeners
        if not (in_use or self._stop.is_set()) and monotonic() > self.idle_until:
            del _links()[self._server]
            self._stop.set()
            self.relay.wake.set()
        return self._stop.is_set()

    async def _keep(self) -> None:
        while not self._retire():
            if leases := self.leases.live():
                with suppress(Exception):  # The next tick tries again.
                    await self._renew(partial(writes.keep, leases=leases))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), TICK)
        await self._renewals.close()
        await self.pool.close()

    async def _renew(self, keep: Callable[[Connection], Awaitable[None]]) -> None:
        try:
            await self._renewals.attempt(keep, RENEWAL_TIMEOUT)
        except psycopg.Error as error:
            if not FULL.search(str(error)):
                raise
            await self.pool.attempt(keep, RENEWAL_TIMEOUT)


def _links() -> dict[Connector, ServerLink]:
    return _portal.local(dict)


async def _close_all() -> None:
    for link in list(_links().values()):
        await link.close()
    # A store that is still in use at exit leaves tasks, of which asyncio would warn.
    for task in (left := asyncio.all_tasks() - {asyncio.current_task()}):
        task.cancel()
    await asyncio.gather(*left, return_exceptions=True)
