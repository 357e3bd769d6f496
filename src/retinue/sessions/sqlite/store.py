"""The `Store` interface, as jobs for the worker thread."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from sqlite3 import Connection
from time import monotonic

from retinue._util.backoff import backoff
from retinue.kernel import StoreError
from retinue.sessions.jobs import nothing_to_do
from retinue.sessions.sqlite import file, inbox, tables, writes
from retinue.sessions.sqlite.worker import SqliteThread
from retinue.sessions.store import EVERY, Batch, Header, Item, Lease, Selection, Store
from retinue.sessions.usage import UsageTotal


class SqliteStore(Store):
    """The sessions in the file at `path`, which is made at first use. Its folder must exist.

    Every commit survives the death of the process. Decisions and the start of each effect are also
    synced to disk, so a power cut can lose recent work but cannot repeat an effect.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            self.location = os.path.realpath(os.path.expanduser(path))
        except (OSError, ValueError) as error:
            raise StoreError(f"{path!r:.200} cannot be a file: {error}. Correct it.") from error
        self._worker = SqliteThread(self.location)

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
        return await self._worker.submit(
            lambda db: writes.create(db, header, rows, publish, runs, claim, items, terms),
            write=True,
            writer=header.uid,
        )

    async def header(self, app_name: str, session_id: str) -> Header | None:
        return await self._worker.submit(lambda db: tables.header(db, app_name, session_id))

    async def rows(self, header: Header, start: int = 0) -> Sequence[bytes] | None:
        return await self._worker.submit(lambda db: tables.rows(db, header, start))

    async def shared(self, app_name: str, user_id: str) -> Mapping[str, bytes]:
        return await self._worker.submit(lambda db: tables.shared(db, app_name, user_id))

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
        return await self._worker.submit(
            lambda db: tables.headers(db, app_name, user_id, statuses, after, limit, selection)
        )

    async def copies(self, run: str) -> list[Header]:
        return await self._worker.submit(lambda db: tables.copies(db, run))

    async def usage(self, app_name: str, since: float) -> list[UsageTotal]:
        found: list[UsageTotal] = []
        for page in count():
            read = partial(tables.usage, app_name=app_name, since=since, page=page)
            if (totals := await self._worker.submit(read)) is None:
                break
            found += totals
        return found

    async def acquire(self, header: Header, on_cancel: Callable[[], None]) -> Lease | None:
        kept, lease = writes.SqliteLease(on_cancel), None

        def keep(lease: Lease | None) -> None:
            if lease is not None:
                self._worker.leases.add(lease, kept)

        try:
            lease = await self._worker.submit(
                lambda db: writes.acquire(db, header, kept),
                write=True,
                writer=header.uid,
                committed=keep,
            )
        finally:
            if lease is None:  # If the caller was cancelled, a lease that it never saw expires.
                kept.end()
        return lease

    def append(self, lease: Lease, batch: Batch) -> Awaitable[bool]:
        def work(db: Connection) -> bool:
            return writes.append(db, lease, self._worker.leases.require(lease), batch)

        def forget(_: bool) -> None:
            if batch.last and (kept := self._worker.leases.pop(lease)):
                kept.end()

        async def purge() -> bool:
            missed = await stored
            with suppress(StoreError):  # The commit stands, and the next purge takes the old rows.
                await self._purge(2.0)
            return missed

        stored = self._worker.submit(
            work, write=True, writer=lease.header.uid, sync=batch.sync, committed=forget
        )
        return purge() if batch.rewrite else stored

    def release(self, lease: Lease) -> Awaitable[None]:
        async def release() -> None:
            if not (kept := self._worker.leases.pop(lease)):
                return
            try:
                with suppress(StoreError):  # No longer renewed, the lease expires.
                    await self._worker.submit(
                        lambda db: writes.release(db, kept), write=True, timeout=2.0
                    )
            finally:
                kept.end()

        return release() if lease in self._worker.leases else nothing_to_do()

    async def delete(self, lease: Lease, *, unless_sent_to: bool = False) -> bool:
        kept = self._worker.leases.require(lease)
        return await self._worker.submit(
            lambda db: writes.delete(db, lease, kept, unless_sent_to), write=True
        )

    async def delete_user(self, app_name: str, user_id: str) -> None:
        await self._worker.submit(lambda db: writes.delete_user(db, app_name, user_id), write=True)

    async def purge(self) -> None:
        await self._purge(file.PATIENCE)

    async def flag_cancel(self, header: Header) -> None:
        await self._worker.submit(lambda db: writes.flag_cancel(db, header), write=True)

    async def send(self, header: Header, item: Item, limit: int) -> Item | None:
        return await self._worker.submit(
            lambda db: inbox.send(db, header, item, limit), write=True, sync=True
        )

    async def items(self, header: Header, after: int = 0, *, closed: bool = False) -> list[Item]:
        return await self._worker.submit(lambda db: inbox.items(db, header, after, closed))

    async def item(self, header: Header, item_id: str) -> Item | None:
        return await self._worker.submit(lambda db: inbox.item(db, header, item_id))

    async def due(self, app_name: str, agents: Collection[str], limit: int) -> list[Header]:
        return await self._worker.submit(lambda db: inbox.due(db, app_name, agents, limit))

    async def close(self) -> None:
        await self._worker.close()

    async def _purge(self, seconds: float) -> None:
        # Each try takes the write lock, so the pauses let other writers in.
        deadline, pauses = monotonic() + seconds, backoff(0.005, 0.2)
        while not await self._worker.submit(self._worker.database.empty_log):
            if monotonic() > deadline:
                raise StoreError(
                    f"The data is deleted, but copies remain in the files of {self.location}. "
                    "Another process has kept a transaction open, perhaps a backup or a SQLite "
                    "shell. Once that has ended, delete again to remove them."
                )
            await asyncio.sleep(next(pauses))
