"""The one writer of a session."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Hashable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from retinue.kernel import Record, RunStart, StoreError
from retinue.sessions.reading import Reading
from retinue.sessions.store import Batch, Header, Lease, Store

T = TypeVar("T")
Ticket = asyncio.Future[None] | None


class Hold:
    """A leased session, read up to date. Concurrent commits share one write to the store."""

    def __init__(self, store: Store, lease: Lease, reading: Reading) -> None:
        self.store = store
        self.lease = lease
        self.reading = reading
        self.journal = reading.journal
        self.session_id = lease.header.id
        self.user_id = lease.header.user_id
        self.publish: dict[str, bytes | None] = {}  # It goes with the next commit.
        self.stored = reading.count
        self.ended = False
        self.error: StoreError | None = None
        self.flushing: asyncio.Future[None] | None = None
        self._lent = lent = store._lend(lease)
        self.durable = lent is None
        self._rows: list[Record] = [] if lent is None else lent.rows
        self._before = reading.count - len(self._rows)  # How many records came before those.
        self._sync = False
        self.last = False  # Whether no record will follow those that it has.
        self._waiting: list[asyncio.Future[None]] = []
        if self.journal.turn:
            self.journal.turn.store = self._rows.append

    @property
    def count(self) -> int:
        """How many records the session has, committed or not."""
        return self._before + len(self._rows)

    def append(self, record: Record) -> None:
        """Add a record that begins, stops or resumes a turn. The kernel adds to the turn itself."""
        self.reading.count = self._before + len(self._rows)
        self.reading.add(record)
        if type(record) is RunStart:
            assert self.journal.turn is not None
            self.journal.turn.store = self._rows.append
            self._rows.append(record)

    def end(self) -> bool:
        """Take no more records. Returns whether the store has all that the journal has."""
        self.reading.count, self.ended = self.count, True
        if self.journal.turn:
            self.journal.turn.store = _too_late
        return self.error is None and self.stored == self.reading.count

    async def commit(self, *, sync: bool = False) -> None:
        self._sync |= sync
        target = self._before + len(self._rows)
        while self.stored < target and self.error is None:
            if self._lent is not None:
                if self.publish:
                    await self.store.append(self.lease, self._batch(()))
                self._lent.header, self.stored = self._stamped(self._lent.header), target
                break
            # The write goes on by itself, so that cancelling a caller leaves it not half known.
            if self.flushing is None:
                self._flush()
            self._waiting.append(woken := asyncio.get_running_loop().create_future())
            await woken
        if self.error is not None:
            raise self.error

    def _stamped(self, header: Header) -> Header:
        turn = self.journal.turn
        assert turn is not None
        run_id = turn.start.run_id
        return replace(header, status=turn.status, run_id=run_id, last_update_time=time.time())

    def _batch(self, rows: Sequence[Any]) -> Batch:
        turn, publish, sync = self.journal.turn, self.publish, self._sync
        assert turn is not None
        self.publish, self._sync = {}, False
        return Batch(rows, turn.status, turn.start.run_id, time.time(), publish, sync, self.last)

    def _flush(self) -> None:
        codec = self.reading.codec
        try:
            batch = self._batch([*map(codec.encode, self._rows)] if codec else self._rows.copy())
            self._before = self.count
            self._rows.clear()
            self.flushing = asyncio.ensure_future(self.store.append(self.lease, batch))
        except Exception as error:
            self.flushing = asyncio.get_running_loop().create_future()
            self.flushing.set_exception(error)
        self.flushing.add_done_callback(self._flushed)

    def _flushed(self, write: asyncio.Future[None]) -> None:
        error = asyncio.CancelledError() if write.cancelled() else write.exception()
        if error is None:
            self.stored = self._before
        elif isinstance(error, StoreError):
            self.error = error
        else:
            self.error = StoreError(f"Session {self.session_id!r} was not stored: {error!r}")
            self.error.__cause__ = error
        waiting, self._waiting, self.flushing = self._waiting, [], None
        for woken in waiting:
            if not woken.done():
                woken.set_result(None)


def _too_late(record: Record) -> None:
    raise StoreError("The run that held this session has ended.")


class Queues:
    """First come, first served among the writers in one process, whatever their loop."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, list[Ticket]] = {}
        self._lock = threading.Lock()

    def join(self, key: Hashable) -> Ticket:
        """None if nobody is ahead. Else a future, which is done once that is so."""
        with self._lock:
            queue = self._queues.setdefault(key, [])
            ticket = asyncio.get_running_loop().create_future() if queue else None
            queue.append(ticket)
        return ticket

    def leave(self, key: Hashable, ticket: Ticket) -> None:
        with self._lock:
            queue = self._queues[key]
            was_first = queue[0] is ticket
            queue.remove(ticket)
            if not queue:
                del self._queues[key]
            elif was_first and (first := queue[0]):
                with suppress(RuntimeError):  # Its loop has closed.
                    first.get_loop().call_soon_threadsafe(first.set_result, None)


async def finish(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Await `work()` to its end. A cancellation that comes meanwhile is raised afterwards."""
    cancelled: asyncio.CancelledError | None = None
    for _ in range(2):  # A loop that shuts down cancels every task once, this one included.
        task = asyncio.create_task(work())
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
        if not task.cancelled():
            break
    if cancelled is not None:
        if not task.cancelled():
            task.exception()  # Seen, so asyncio does not log it.
        raise cancelled
    return task.result()
