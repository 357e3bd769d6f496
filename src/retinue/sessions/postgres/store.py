"""The `Store` interface, as work for the store's thread."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import TypeVar

from retinue.sessions.postgres import tables
from retinue.sessions.postgres.leases import Held
from retinue.sessions.postgres.pool import Server
from retinue.sessions.postgres.relay import channel_of
from retinue.sessions.postgres.schema import Connection
from retinue.sessions.postgres.url import parse
from retinue.sessions.postgres.worker import Worker, close, submit
from retinue.sessions.sqlite.leases import EXPIRE, drop_token, new_token
from retinue.sessions.store import Batch, Header, Lease, Store, changed, check_rewrite, lost

T = TypeVar("T")


class PostgresStore(Store):
    """The sessions in the database at `url`, whose tables are made at first use.

    The URL is libpq's, with one more parameter: `pool_size`, the most connections to open.
    """

    def __init__(self, url: str) -> None:
        self._server = Server(parse(url))
        self.location = self._server.address.location

    async def create(
        self, header: Header, rows: Sequence[bytes], publish: Mapping[str, bytes | None]
    ) -> bool:
        tries = count()

        async def create(db: Connection) -> bool:
            again = next(tries) > 0
            made = await tables.create(db, header, rows, publish)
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
    ) -> list[Header]:
        return await self._run(
            lambda db: tables.headers(db, app_name, user_id, statuses, after, limit)
        )

    async def acquire(self, header: Header, on_cancel: Callable[[], None]) -> Lease | None:
        held, lease = Held(new_token(), on_cancel), None

        async def acquire(worker: Worker) -> Lease | None:
            if taken := await worker.pool.run(lambda db: tables.acquire(db, header, held)):
                worker.leases.held[header.uid, taken.fence] = held
            return taken

        try:
            lease = await submit(self._server, acquire)
        finally:
            if lease is None:  # If the caller was cancelled, a lease that it never saw expires.
                held.given_up = True
                drop_token(held.token)
        return lease

    async def append(self, lease: Lease, batch: Batch) -> None:
        async def append(worker: Worker) -> None:
            held = _held(worker, lease)
            async with held.writing:
                if held.in_doubt:
                    raise lost(lease)
                check_rewrite(lease, batch, held.records)
                held.in_doubt = True
                stored = await worker.pool.run(lambda db: tables.append(db, lease, held, batch))
                held.in_doubt = False
                if not stored:
                    raise changed(lease)

        await submit(self._server, append)

    async def release(self, lease: Lease) -> None:
        async def release(worker: Worker) -> None:
            held = worker.leases.held.pop((lease.header.uid, lease.fence), None)
            if held is not None:
                held.given_up = True
                try:
                    await worker.pool.run(lambda db: tables.release(db, held), patience=EXPIRE)
                finally:
                    drop_token(held.token)

        with suppress(Exception):  # No longer renewed, it expires.
            await asyncio.wait_for(submit(self._server, release), EXPIRE)

    async def delete(self, lease: Lease) -> None:
        async def delete(worker: Worker) -> None:
            held, tries = _held(worker, lease), count()

            async def erase(db: Connection) -> bool:
                again = next(tries) > 0
                erased = await tables.delete(db, held)
                return erased or (again and not await tables.exists(db, lease.header))

            if not await worker.pool.run(erase):
                raise lost(lease)

        await submit(self._server, delete)

    async def flag_cancel(self, header: Header) -> None:
        await self._run(lambda db: tables.flag_cancel(db, header))

    async def announce(self, app_name: str, session_id: str, news: bytes) -> None:
        channel = channel_of(app_name, session_id)
        await submit(self._server, lambda worker: worker.relay.announce(channel, news))

    @asynccontextmanager
    async def listen(
        self, app_name: str, session_id: str, receive: Callable[[bytes], None]
    ) -> AsyncIterator[None]:
        channel = channel_of(app_name, session_id)
        try:
            await submit(self._server, lambda worker: worker.relay.add(channel, receive))
            yield
        finally:
            await submit(self._server, lambda worker: worker.relay.remove(channel, receive))

    async def close(self) -> None:
        await close(self._server)

    def _run(self, work: Callable[[Connection], Awaitable[T]]) -> Awaitable[T]:
        return submit(self._server, lambda worker: worker.pool.run(work))


def _held(worker: Worker, lease: Lease) -> Held:
    held = worker.leases.held.get((lease.header.uid, lease.fence))
    if held is None:
        raise lost(lease)
    return held
