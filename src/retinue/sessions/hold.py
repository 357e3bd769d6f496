"""The one writer of a session."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Hashable
from contextlib import suppress
from typing import Any, TypeVar

from retinue.kernel.errors import StoreError
from retinue.kernel.records import Record
from retinue.sessions.reading import Reading
from retinue.sessions.store import Batch, Lease, Store

T = TypeVar("T")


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
        self._buffer: list[Record] = []
        self._sync = False

    def append(self, record: Record) -> None:
        if self.error is None:
            self.reading.add(record)
            self._buffer.append(record)

    async def commit(self, *, sync: bool = False) -> None:
        self._sync |= sync
        target = self.reading.count
        while self.stored < target and self.error is None:
            if self.store.in_process:
                await self._flush()
            else:
                # A task of its own, so that cancelling a caller leaves no write half known.
                if self.flushing is None or self.flushing.done():
                    self.flushing = asyncio.create_task(self._flush())
                await asyncio.wait([self.flushing])
        if self.error is not None:
            raise self.error

    async def _flush(self) -> None:
        records, publish, sync = self._buffer, self.publish, self._sync
        self._buffer, self.publish, self._sync = [], {}, False
        codec, turn = self.reading.codec, self.journal.turn
        assert turn is not None
        try:
            rows = [codec.encode(record) for record in records] if codec else records
            batch = Batch(rows, turn.status, turn.start.run_id, time.time(), publish, sync)
            await self.store.append(self.lease, batch)
            self.stored += len(records)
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
        self._queues: dict[Hashable, deque[asyncio.Future[None]]] = {}
        self._lock = threading.Lock()

    def join(self, key: Hashable) -> asyncio.Future[None]:
        """A ticket, which is done once it is first."""
        ticket = asyncio.get_running_loop().create_future()
        with self._lock:
            queue = self._queues.setdefault(key, deque())
            queue.append(ticket)
            if len(queue) == 1:
                ticket.set_result(None)
        return ticket

    def leave(self, key: Hashable, ticket: asyncio.Future[None]) -> None:
        with self._lock:
            queue = self._queues[key]
            was_first = queue[0] is ticket
            queue.remove(ticket)
            if not queue:
                del self._queues[key]
            elif was_first:
                with suppress(RuntimeError):  # Its loop has closed.
                    queue[0].get_loop().call_soon_threadsafe(queue[0].set_result, None)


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
