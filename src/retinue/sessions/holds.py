"""Taking a session: waiting for it, reading it up to date, and giving it back."""

from __future__ import annotations

import asyncio
import os
import random
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial
from time import monotonic

from retinue.kernel.errors import SessionBusy, SessionError, StoreError
from retinue.sessions.hold import Hold, Queues, finish
from retinue.sessions.reading import Reading
from retinue.sessions.store import Header, Lease, Store

CACHED = 256  # Sessions kept folded, so that a turn reads only the rows that it has not seen.

_queues = Queues()
_enclosing: ContextVar[tuple[Hold, ...]] = ContextVar("holds", default=())


class Holds:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._cache: dict[str, tuple[Reading, int]] = {}  # uid: (reading, its last fence)
        self._lock = threading.Lock()

    def is_mine(self, header: Header) -> bool:
        """Whether the calling code runs inside a run that holds this session."""
        return any(
            hold.error is None
            and (hold.store.location, hold.reading.uid) == (self.store.location, header.uid)
            for hold in _enclosing.get()
        )

    @asynccontextmanager
    async def take(
        self, header: Header, wait: float, on_cancel: Callable[[], None] = lambda: None
    ) -> AsyncIterator[Hold]:
        async with self.lease(header, wait, on_cancel) as lease:
            reading = await self._read(lease)
            hold = Hold(self.store, lease, reading)
            token = _enclosing.set((*_enclosing.get(), hold))
            try:
                yield hold
            finally:
                _enclosing.reset(token)
                intact = hold.error is None and hold.stored == reading.count
                hold.error = hold.error or StoreError("The run that held this session has ended.")
                if intact:
                    self._keep(reading, lease.fence)
                elif hold.flushing:
                    await finish(partial(asyncio.wait, [hold.flushing]))

    @asynccontextmanager
    async def lease(
        self, header: Header, wait: float, on_cancel: Callable[[], None] = lambda: None
    ) -> AsyncIterator[Lease]:
        if self.is_mine(header):
            raise SessionBusy(
                f"Session {header.id!r} is held by the run that is asking for it, so it would wait "
                "for ever. Use ctx.call to run another agent, or give it a session of its own."
            )
        # A forked child must not queue behind its copy of the parent's writers.
        store, key = self.store, (os.getpid(), self.store.location, header.uid)
        leases: list[Lease] = []

        async def acquire() -> None:
            if lease := await store.acquire(header, on_cancel):
                leases.append(lease)

        deadline, pause = monotonic() + wait, 0.002
        ticket = _queues.join(key)
        try:
            if not ticket.done():
                await asyncio.wait([ticket], timeout=wait)
            while ticket.done():
                await (acquire() if store.in_process else finish(acquire))
                if leases or monotonic() >= deadline:
                    break
                current = await store.header(header.app_name, header.id)
                if current is None or current.uid != header.uid:
                    raise SessionError(f"Session {header.id!r} was deleted meanwhile.")
                await asyncio.sleep(pause * random.uniform(0.5, 1.5))
                pause = min(pause * 1.5, 0.05)
            if not leases:
                raise SessionBusy(
                    f"Session {header.id!r} is still held by another run after {wait:g} s. "
                    "Try again when that run has ended, or cancel it."
                )
            yield leases[0]
        finally:
            try:
                for lease in leases:
                    release = partial(store.release, lease)
                    await (release() if store.in_process else finish(release))
            finally:
                _queues.leave(key, ticket)

    def forget(self, header: Header) -> None:
        with self._lock:
            self._cache.pop(header.uid, None)

    async def _read(self, lease: Lease) -> Reading:
        header = lease.header
        with self._lock:
            reading, fence = self._cache.pop(header.uid, (None, 0))
        if reading and lease.fence == fence + 1 and reading.agrees_with(header):
            return reading  # Nobody else has held it since.
        if reading is None or lease.fence <= fence + 1:  # Or a backup has been restored.
            reading = Reading(header.uid, encoded=not self.store.in_process)
        await reading.read(await self.store.rows(header, reading.count) or (), header.id)
        return reading

    def _keep(self, reading: Reading, fence: int) -> None:
        with self._lock:
            self._cache[reading.uid] = reading, fence
            if len(self._cache) > CACHED:
                del self._cache[next(iter(self._cache))]
