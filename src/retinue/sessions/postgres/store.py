"""The `Store` interface, as jobs for the store's link to its server."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count
from time import monotonic
from typing import TypeVar

from retinue.sessions.jobs import nothing_to_do
from retinue.sessions.leases import EXPIRE
from retinue.sessions.postgres import inbox, tables, writes
from retinue.sessions.postgres.link import LinkClient, ServerLink
from retinue.sessions.postgres.pool import Connector
from retinue.sessions.postgres.relay import channel_of
from retinue.sessions.postgres.schema import Connection
from retinue.sessions.postgres.url import parse
from retinue.sessions.postgres.writes import PostgresLease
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


class PostgresStore(Store):
    """The sessions in the database at `url`, whose tables are made at first use.

    The URL is libpq's, with one more parameter: `pool_size`, the most connections to open. One
    renews leases, one carries transient events, and all close after an idle minute.
    Without `upgrade`, tables that are missing or of an earlier format are an error.
    """

    def __init__(self, url: str, *, upgrade: bool = True) -> None:
        self._server = Connector(parse(url), upgrade)
        self.location = self._server.address.location
        self._own_client = LinkClient(self._server)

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
            made = await writes.create(db, header, rows, publish, runs, claim, items, terms)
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
            if taken := await writes.acquire(link.committer, header, kept):
                link.leases.add(taken, kept)
            return taken

        try:
            lease = await self._client.submit(acquire, header.uid)
        finally:
            if lease is None:  # If the caller was cancelled, a lease that it never saw expires.
                kept.end()
            else:
                self._client.held.add((header.uid, lease.fence))
        return lease

    def append(self, lease: Lease, batch: Batch) -> Awaitable[bool]:
        async def append(link: ServerLink) -> bool:
            kept = link.leases.require(lease)
            async with kept.writing:
                if kept.in_doubt:
                    raise lost(lease)
                check_rewrite(lease, batch, kept.records)
                kept.in_doubt = True
                stored = await writes.append(link.committer, lease, kept, batch)
                kept.in_doubt = False
                if kept.leaving:
                    self._client.held.discard((lease.header.uid, lease.fence))
                    link.leases.pop(lease)
                    kept.end()
            if not stored:
                raise changed(lease)
            return kept.missed

        return self._client.submit(append, lease.header.uid)

    def release(self, lease: Lease) -> Awaitable[None]:
        key, client = (lease.header.uid, lease.fence), self._client

        async def release(link: ServerLink) -> None:
            if kept := link.leases.pop(lease):
                kept.mute()
                try:
                    await link.pool.run(lambda db: writes.release(db, kept), monotonic() + EXPIRE)
                finally:
                    kept.end()

        async def wait() -> None:
            with suppress(Exception):  # No longer renewed, the lease expires.
                await asyncio.wait_for(client.submit(release), EXPIRE)
            client.held.discard(key)

        return wait() if key in client.held else nothing_to_do()

    async def delete(self, lease: Lease, *, unless_sent_to: bool = False) -> bool:
        async def delete(link: ServerLink) -> bool:
            kept, tries = link.leases.require(lease), count()

            async def erase(db: Connection) -> bool:
                again = next(tries) > 0
                erased = await writes.delete(db, kept, lease.sent if unless_sent_to else None)
                return erased or (again and not await tables.exists(db, lease.header))

            erased = await link.pool.run(erase)
            if not (erased or await link.pool.run(lambda db: writes.is_held(db, kept))):
                raise lost(lease)
            return erased

        return await self._client.submit(delete)

    async def delete_user(self, app_name: str, user_id: str) -> None:
        await self._run(lambda db: writes.delete_user(db, app_name, user_id))

    async def flag_cancel(self, header: Header) -> None:
        await self._run(lambda db: writes.flag_cancel(db, header))

    async def send(self, header: Header, item: Item, limit: int) -> Item | None:
        return await self._run(lambda db: inbox.send(db, header, item, limit))

    async def items(self, header: Header, after: int = 0, *, closed: bool = False) -> list[Item]:
        return await self._run(lambda db: inbox.items(db, header, after, closed))

    async def item(self, header: Header, item_id: str) -> Item | None:
        return await self._run(lambda db: inbox.item(db, header, item_id))

    async def due(self, app_name: str, agents: Collection[str], limit: int) -> list[Header]:
        return await self._run(lambda db: inbox.due(db, app_name, agents, limit))

    async def now(self) -> float:
        return await self._run(inbox.now)

    async def announce(self, app_name: str, session_id: str, news: bytes) -> None:
        await self._client.submit(
            lambda link: link.announce(channel_of(app_name, session_id), news)
        )

    @asynccontextmanager
    async def listen(
        self, app_name: str, session_id: str, receive: Callable[[bytes], None]
    ) -> AsyncIterator[None]:
        channel = channel_of(app_name, session_id)
        try:
            await self._client.submit(lambda link: link.relay.add(channel, receive))
            yield
        finally:
            await self._client.submit(lambda link: link.relay.remove(channel, receive))

    async def close(self) -> None:
        await self._client.close()

    @property
    def _client(self) -> LinkClient:
        if self._own_client.pid != os.getpid():  # A forked child has none of its parent's jobs.
            self._own_client = LinkClient(self._server)
        return self._own_client

    def _run(self, work: Callable[[Connection], Awaitable[T]]) -> Awaitable[T]:
        return self._client.submit(lambda link: link.pool.run(work))
