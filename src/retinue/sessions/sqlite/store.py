"""The `Store` interface, as jobs for the worker thread."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from sqlite3 import Connection

from retinue.kernel import StoreError
from retinue.sessions.sqlite import file, tables
from retinue.sessions.sqlite.leases import Held, drop_token, new_token
from retinue.sessions.sqlite.worker import Worker
from retinue.sessions.store import Batch, Header, Lease, Store, lost


class SqliteStore(Store):
    """The sessions in the file at `path`, which is made at first use. Its folder must exist."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            self.location = os.path.realpath(os.path.expanduser(path))
        except (OSError, ValueError) as error:
            raise StoreError(f"{path!r:.200} cannot be a file: {error}. Correct it.") from error
        self._worker = Worker(self.location)

    async def create(
        self, header: Header, rows: Sequence[bytes], publish: Mapping[str, bytes | None]
    ) -> bool:
        return await self._worker.submit(
            lambda db: tables.create(db, header, rows, publish), write=True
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
    ) -> list[Header]:
        return await self._worker.submit(
            lambda db: tables.headers(db, app_name, user_id, statuses, after, limit)
        )

    async def acquire(self, header: Header, on_cancel: Callable[[], None]) -> Lease | None:
        token, taken = new_token(), None

        def keep(taken: tuple[Lease, int] | None) -> None:
            if taken is not None:
                lease, number = taken
                self._worker.leases.held[header.uid, lease.fence] = Held(number, token, on_cancel)

        try:
            taken = await self._worker.submit(
                lambda db: tables.acquire(db, header, token), write=True, committed=keep
            )
        finally:
            if taken is None:  # If the caller was cancelled, a lease that it never saw expires.
                drop_token(token)
        return taken[0] if taken else None

    def append(self, lease: Lease, batch: Batch) -> Awaitable[None]:
        def work(db: Connection) -> None:
            self._require(lease)
            tables.append(db, lease, batch)
            if batch.last:
                tables.release(db, lease)

        def forget(_: None) -> None:
            if held := self._worker.leases.held.pop((lease.header.uid, lease.fence), None):
                drop_token(held.token)

        committed = forget if batch.last else None
        stored = self._worker.submit(work, write=True, sync=batch.sync, committed=committed)
        return self._purged(stored) if batch.rewrite else stored

    async def release(self, lease: Lease) -> None:
        held = self._worker.leases.held.pop((lease.header.uid, lease.fence), None)
        if held is None:
            return
        try:
            with suppress(StoreError):  # No longer renewed, it expires.
                await self._worker.submit(
                    lambda db: tables.release(db, lease), write=True, patience=2.0
                )
        finally:
            drop_token(held.token)

    async def delete(self, lease: Lease) -> None:
        self._require(lease)
        await self._worker.submit(lambda db: tables.delete(db, lease), write=True)

    async def flag_cancel(self, header: Header) -> None:
        await self._worker.submit(lambda db: tables.flag_cancel(db, header), write=True)

    async def close(self) -> None:
        await self._worker.close()

    async def _purged(self, stored: Awaitable[None]) -> None:
        await stored
        with suppress(StoreError):  # The commit stands, and the log goes at the next purge.
            await self._worker.submit(file.empty_log, patience=2.0)

    def _require(self, lease: Lease) -> None:
        if (lease.header.uid, lease.fence) not in self._worker.leases.held:
            raise lost(lease)
