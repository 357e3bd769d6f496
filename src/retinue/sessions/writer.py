"""The one writer of a session."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from retinue.kernel import Journal, Record, RunStart, StoreError
from retinue.sessions.store import Batch, Lease, Store, run_key
from retinue.sessions.usage import usage_in


class SessionWriter:
    """A leased session, read up to date. Concurrent commits share one write to the store."""

    def __init__(self, store: Store, lease: Lease, journal: Journal) -> None:
        self.store = store
        self.lease = lease
        self.journal = journal
        self.session_id = lease.header.id
        self.user_id = lease.header.user_id
        self.watchers: list[Callable[[Journal, Record], None]] = []
        self.publish: dict[str, bytes | None] = {}  # Shared keys to send with the next commit.
        self.last = False  # Whether the next commit ends the lease.
        self.closed = False
        self.error: StoreError | None = None
        self.writing: asyncio.Future[None] | None = None
        self._stored = self._sent = self._owed = journal.rows  # Numbers of rows.
        self._unsent: list[Record] = []
        self._sync = False
        self._is_scheduled = False
        self._waiting: list[asyncio.Future[None]] = []

    @property
    def is_intact(self) -> bool:
        """Whether the store has all that the journal has."""
        return self.error is None and self._stored == self.journal.rows

    @property
    def owes_commit(self) -> bool:
        """Whether what `commit_soon` was asked to store is not stored yet."""
        return self._stored < self._owed

    def append(self, record: Record) -> None:
        self.journal.add(record)
        self.journal.rows += 1
        self._unsent.append(record)
        for watch in self.watchers:
            watch(self.journal, record)

    async def commit(self, *, sync: bool = False) -> None:
        """Store all that was appended. With `sync` it survives a power cut as well."""
        self._sync |= sync
        target = self.journal.rows
        while self._stored < target and self.error is None:
            if self.store.in_process and self.writing is None:
                await self._write_in_process()
                continue
            # The write goes on by itself, so that cancelling a caller leaves it not half known.
            self._start_write()
            self._waiting.append(woken := asyncio.get_running_loop().create_future())
            await woken
        if self.error is not None:
            raise self.error

    def commit_soon(self) -> None:
        """Begin a commit once the calling task waits, unless one has begun by then."""
        self._owed = self.journal.rows
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._commit_if_due)

    def _commit_if_due(self) -> None:
        self._is_scheduled = False
        if self._sent < self._owed and not (self.closed or self.error):
            self._start_write()

    def _batch(self) -> Batch:
        run, codec, records = self.journal.run, self.journal.codec, self._unsent
        assert run is not None
        rows: list[Record] | list[bytes] = records
        if not self.store.in_process:
            rows = [codec.encode(record, n) for n, record in enumerate(records, self._sent)]
        batch = Batch(
            rows,
            run.status,
            run.id,
            time.time(),
            self.publish,
            self._sync,
            self.last,
            runs=[run_key(record) for record in records if type(record) is RunStart],
            usage=usage_in(self.user_id, records),
            pending=run.stop is not None and run.status != "ok" and bool(run.pending()),
        )
        self._sent += len(records)
        self._unsent, self.publish, self._sync = [], {}, False
        return batch

    async def _write_in_process(self) -> None:
        try:
            await self.store.append(self.lease, self._batch())
            self._stored = self._sent
        except Exception as error:
            self._fail(error)

    def _start_write(self) -> None:
        if self.writing is None:
            try:
                self.writing = asyncio.ensure_future(self.store.append(self.lease, self._batch()))
            except Exception as error:
                self.writing = asyncio.get_running_loop().create_future()
                self.writing.set_exception(error)
            self.writing.add_done_callback(self._written)

    def _written(self, write: asyncio.Future[None]) -> None:
        if error := asyncio.CancelledError() if write.cancelled() else write.exception():
            self._fail(error)
        else:
            self._stored = self._sent
        waiting, self._waiting, self.writing = self._waiting, [], None
        for woken in waiting:
            if not woken.done():
                woken.set_result(None)
        if self._sent < self._owed:
            asyncio.get_running_loop().call_soon(self._commit_if_due)

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, StoreError):
            self.error = error
        else:
            self.error = StoreError(f"Session {self.session_id!r} was not stored: {error!r}")
            self.error.__cause__ = error
