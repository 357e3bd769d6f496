"""The `Store` interface, as work for an event loop on a thread of its own.

So callers may be on any loop, even Windows' default one, which psycopg refuses, and leases are
renewed while a caller's loop is blocked.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from time import monotonic
from typing import TypeVar

import psycopg

from retinue._util.portal import Portal
from retinue.kernel import StoreError
from retinue.sessions.leases import EXPIRE, LeaseKeeper
from retinue.sessions.postgres import tables
from retinue.sessions.postgres.committer import Committer
from retinue.sessions.postgres.pool import FULL, ConnectionPool, Connector
from retinue.sessions.postgres.relay import Relay, channel_of
from retinue.sessions.postgres.schema import Connection
from retinue.sessions.postgres.tables import PostgresLease
from retinue.sessions.postgres.url import parse
from retinue.sessions.store import (
    EVERY,
    Batch,
    Header,
    Item,
    Lease,
    Selection,
    Store,
    changed,
    check_rewrite,
    lost,
)
from retinue.sessions.usage import UsageTotal

T = TypeVar("T")

TICK = 0.4  # How often the leases are checked for a cancel.
RENEWAL_TIMEOUT = 3.0  # Short enough to renew through a new connection in time.
IDLE = 60.0  # With nothing to do for this long, a store disconnects.

_portal = Portal(
    "retinue-postgres", new_loop=asyncio.SelectorEventLoop, closing=lambda: _close_all()
)


class PostgresStore(Store):
    """The sessions in the database at `url`, whose tables are made at first use.

    The URL is libpq's, with one more parameter: `pool_size`, the most connections to open.
    Without `upgrade`, tables that are missing or of an earlier format are an error.
    """

    def __init__(self, url: str, *, upgrade: bool = True) -> None:
        self._server = Connector(parse(url), upgrade)
        self.location = self._server.address.location
        self._held: set[tuple[str, int]] = set()  # Spares a release that has nothing to do.

    async def create(
        self,
        header: Header,
        rows: Sequence[bytes],
        publish: Mapping[str, bytes | None],
        runs: Sequence[str] = (),
        claim: str | None = None,
        items: Sequence[Item] = (),
        terms: Collection[str] = (),
    ) -> bool:
        tries = count()

        async def create(db: Connection) -> bool:
            again = next(tries) > 0
            made = await tables.create(db, header, rows, publish, runs, claim, items, terms)
            return made or (again and await tables.exists(db, header))

        return await self._run(create)

    async def header(self, app_name: str, session_id: str) -> Header | None:
        return await self._run(lambda db: tables.header(db, app_name, session_id))

    async def rows(self, header: Header, start: int = 0) -> Sequence[bytes] | None:
        return await self._run(lambda db: tables.rows(db, header, start))

    async def shared(self, app_name: str, user_id: str) -> Mapping[str, bytes]:
        return await self._run(lambda db: tables.shared(db, app_name, user_id))

    async def headers(
        self,
        app_name: str,
        *,
        user_id: str | None = None,
        statuses: Collection[str] | None = None,
        after: str = "",
        limit: int | None = None,
        selection: Selection = EVERY,
    ) -> list[Header]:
        return await self._run(
            lambda db: tables.headers(db, app_name, user_id, statuses, after, limit, selection)
        )

    async def copies(self, run: str) -> list[Header]:
        return await self._run(lambda db: tables.copies(db, run))

    async def usage(self, app_name: str, since: float) -> list[UsageTotal]:
        return await self._run(lambda db: tables.usage(db, app_name, since))

    async def acquire(self, header: Header, on_cancel: Callable[[], None]) -> Lease | None:
        kept, lease = PostgresLease(on_cancel), None

        async def acquire(link: ServerLink) -> Lease | None:
            if taken := await tables.acquire(link.committer, header, kept):
                link.leases.add(taken, kept)
            return taken

        try:
            lease = await self._submit(acquire)
        finally:
            if lease is None:  # If the caller was cancelled, a lease that it never saw expires.
                kept.end()
            else:
                self._held.add((header.uid, lease.fence))
        return lease

    async def append(self, lease: Lease, batch: Batch) -> bool:
        async def append(link: ServerLink) -> bool:
            kept = link.leases.require(lease)
            async with kept.writing:
                if kept.in_doubt:
                    raise lost(lease)
                check_rewrite(lease, batch, kept.records)
                kept.in_doubt = True
                stored = await tables.append(link.committer, lease, kept, batch)
                kept.in_doubt = False
                if kept.leaving:
                    self._held.discard((lease.header.uid, lease.fence))
                    link.leases.pop(lease)
                    kept.end()
            if not stored:
                raise changed(lease)
            return kept.missed

        return await self._submit(append)

    async def release(self, lease: Lease) -> None:
        async def release(link: ServerLink) -> None:
            if kept := link.leases.pop(lease):
                kept.mute()
                try:
                    await link.pool.run(lambda db: tables.release(db, kept), monotonic() + EXPIRE)
                finally:
                    kept.end()

        if (key := (lease.header.uid, lease.fence)) in self._held:
            with suppress(Exception):  # No longer renewed, the lease expires.
                await asyncio.wait_for(self._submit(release), EXPIRE)
            self._held.discard(key)

    async def delete(self, lease: Lease, *, unless_sent_to: bool = False) -> bool:
        async def delete(link: ServerLink) -> bool:
            kept, tries = link.leases.require(lease), count()

            async def erase(db: Connection) -> bool:
                again = next(tries) > 0
                erased = await tables.delete(db, kept, lease.sent if unless_sent_to else None)
                return erased or (again and not await tables.exists(db, lease.header))

            erased = await link.pool.run(erase)
            if not (erased or await link.pool.run(lambda db: tables.is_held(db, kept))):
                raise lost(lease)
            return erased

        return await self._submit(delete)

    async def delete_user(self, app_name: str, user_id: str) -> None:
        await self._run(lambda db: tables.delete_user(db, app_name, user_id))

    async def flag_cancel(self, header: Header) -> None:
        await self._run(lambda db: tables.flag_cancel(db, header))

    async def send(self, header: Header, item: Item, limit: int) -> Item | None:
        return await self._run(lambda db: tables.send(db, header, item, limit))

    async def items(self, header: Header, after: int = 0, *, closed: bool = False) -> list[Item]:
        return await self._run(lambda db: tables.items(db, header, after, closed))

    async def item(self, header: Header, item_id: str) -> Item | None:
        return await self._run(lambda db: tables.item(db, header, item_id))

    async def due(self, app_name: str, agents: Collection[str], limit: int) -> list[Header]:
        return await self._run(lambda db: tables.due(db, app_name, agents, limit))

    async def now(self) -> float:
        return await self._run(tables.now)

    async def announce(self, app_name: str, session_id: str, news: bytes) -> None:
        channel = channel_of(app_name, session_id)

        async def announce(link: ServerLink) -> None:
            for server, other in _links().items():  # A pooler keeps NOTIFY from these stores.
                is_neighbour = other is not link and server.address.location == self.location
                if is_neighbour and other.relay.hears is False:
                    other.relay.deliver(channel, news)
            await link.relay.announce(channel, news)

        await self._submit(announce)

    @asynccontextmanager
    async def listen(
        self, app_name: str, session_id: str, receive: Callable[[bytes], None]
    ) -> AsyncIterator[None]:
        channel = channel_of(app_name, session_id)
        try:
            await self._submit(lambda link: link.relay.add(channel, receive))
            yield
        finally:
            await self._submit(lambda link: link.relay.remove(channel, receive))

    async def close(self) -> None:
        async def close() -> None:
            if link := _links().get(self._server):
                await link.close()

        if _portal.started:
            await _portal.run(close)

    def _run(self, work: Callable[[Connection], Awaitable[T]]) -> Awaitable[T]:
        return self._submit(lambda link: link.pool.run(work))

    def _submit(self, work: Callable[[ServerLink], Awaitable[T]]) -> Awaitable[T]:
        """Start `work`, which is done even if its caller is cancelled."""

        async def linked() -> T:
            link = _links().get(self._server) or ServerLink(self._server)
            link.jobs += 1
            try:
                return await work(link)
            finally:
                link.jobs -= 1
                link.idle_until = monotonic() + IDLE

        try:
            return asyncio.wrap_future(_portal.start(linked))
        except (OSError, RuntimeError) as error:
            raise StoreError(
                f"{self.location} cannot be used: {error}. This process is probably out of "
                "files or threads. Raise its limits."
            ) from error


class ServerLink:
    """A store's connections and leases. A link ends when idle, so a store needs no closing."""

    def __init__(self, server: Connector) -> None:
        self.pool = ConnectionPool(server, server.address.pool_size - 2)
        self.leases = LeaseKeeper[PostgresLease]()
        self.committer = Committer(self.pool, self.leases)
        self.relay = Relay(server, self.pool)
        self.jobs = 0
        self.idle_until = monotonic() + IDLE
        self._server = server
        self._renewals = ConnectionPool(server, 1)  # So that a queue of commits delays none.
        self._stop = asyncio.Event()
        self._chores = asyncio.gather(self._keep(), self.relay.serve(self._stop))
        _links()[server] = self

    async def close(self) -> None:
        """Disconnect now if the store is not in use, or else as soon as it is not."""
        self.idle_until = 0
        if self._retire():
            await self._chores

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
                    await self._renew(partial(tables.keep, leases=leases))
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
