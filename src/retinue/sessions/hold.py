"""The one writer of a session."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Hashable
from contextlib import suppress
from typing import Any, TypeVar

from retinue.kernel.errors import StoreError
from retinue.kernel.records import Record
from retinue.sessions.reading import Reading
from retinue.sessions.store import Batch, Lease, Store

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
        self.error: StoreError | None = None
        self.flushing: asyncio.Task[None] | None = None
        self.durable = not store.in_process
        self._buffer: list[Record] = [] if self.durable else store.lend(lease)
        self._sync = False

    def append(self, record: Record) -> None:
        """Add a record of any kind."""
        if self.error is None:
            self.reading.add(record)
            self._buffer.append(record)

    def record(self, record: Record) -> None:
        """Add what the running turn did. Its requests are in the journal already."""
        if self.error is None:
            self.journal.turn.add(record)  # type: ignore[union-attr]
            self.reading.count += 1
            self._buffer.append(record)

    async def commit(self, *, sync: bool = False) -> None:
        self._sync |= sync
        target = self.reading.count
        while self.stored < target and self.error is None:
            if not self.durable:
                await self._flush()
            else:
                # A task of its own, so that cancelling a caller leaves no write half known.
                if self.flushing is None or self.flushing.done():
                    self.flushing = asyncio.create_task(self._flush())
                await asyncio.wait([self.flushing])
        if self.error is not None:
            raise self.error

    async def _flush(self) -> None:
        count, publish, sync = self.reading.count, self.publish, self._sync
        self.publish, self._sync = {}, False
        codec, turn = self.reading.codec, self.journal.turn
        assert turn is not None
        try:
            rows = []
            if codec:
                rows, self._buffer = list(map(codec.encode, self._buffer)), []
            batch = Batch(rows, turn.status, turn.start.run_id, time.time(), publish, sync)
            await self.store.append(self.lease, batch)
            self.stored = count
        except StoreError as error:
            self.error = error
        except BaseException as error:
            self.error = StoreError(f"Session {self.session_id!r} was not stored: {error!r}")
            self.error.__cause__ = error
            if not isinstance(error, Exception):
                raise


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
