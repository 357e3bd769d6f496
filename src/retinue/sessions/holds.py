"""Taking a session: waiting for it, reading it up to date, and giving it back."""

from __future__ import annotations

import asyncio
import os
import random
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import Any

from retinue.kernel import SessionBusy, SessionError, unstored
from retinue.sessions.hold import Hold, Queues, finish
from retinue.sessions.reading import Reading
from retinue.sessions.store import Header, Lease, Store

CACHED = 256  # Sessions kept folded, so that a turn reads only the rows that it has not seen.

OnCancel = Callable[[], None]

_queues = Queues()
_enclosing: ContextVar[tuple[Hold, ...]] = ContextVar("holds", default=())


class Holds:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._cache: dict[str, tuple[Reading, int]] = {}  # uid: (reading, its last fence)
        self._lock = threading.Lock()

    def is_mine(self, header: Header) -> bool:
        """Whether the calling code runs inside a run that holds this session."""
        for hold in _enclosing.get():
            same = (hold.store.location, hold.reading.uid) == (self.store.location, header.uid)
            if same and not (hold.ended or hold.error):
                return True
        return False

    def take(self, header: Header, wait: float, on_cancel: OnCancel = lambda: None) -> Taking:
        """Hold the session, read up to date, for an `async with` block."""
        return Taking(self, Leasing(self, header, wait, on_cancel))

    def lease(self, header: Header, wait: float, on_cancel: OnCancel = lambda: None) -> Leasing:
        """Lease the session, unread, for an `async with` block."""
        return Leasing(self, header, wait, on_cancel)

    def forget(self, header: Header) -> None:
        with self._lock:
            self._cache.pop(header.uid, None)

    async def read(self, lease: Lease) -> Reading:
        header = lease.header
        reading, fence = None, 0
        if lease.fence > 1:
            with self._lock:
                reading, fence = self._cache.pop(header.uid, (None, 0))
        if reading and lease.fence == fence + 1 and reading.agrees_with(header):
            return reading  # Nobody else has held it since.
        if reading is None or lease.fence <= fence + 1:  # Or a backup has been restored.
            reading = Reading(header.uid, encoded=not self.store.in_process)
        elif reading.journal.turn:  # The other writer may have gone on with that turn.
            reading.journal.turn.store = unstored
        if rows := await self.store.rows(header, reading.count):
            await reading.read(rows, header.id)
        return reading

    def keep(self, reading: Reading, fence: int) -> None:
        with self._lock:
            self._cache[reading.uid] = reading, fence
            if len(self._cache) > CACHED:
                del self._cache[next(iter(self._cache))]


class Leasing:
    def __init__(self, holds: Holds, header: Header, wait: float, on_cancel: OnCancel) -> None:
        self._holds = holds
        self._store = holds.store
        self._header = header
        self._wait = wait
        self._on_cancel = on_cancel
        self._lease: Lease | None = None
        # A forked child must not queue behind its copy of the parent's writers.
        self._key = os.getpid(), holds.store.location, header.uid

    async def __aenter__(self) -> Lease:
        if _enclosing.get() and self._holds.is_mine(self._header):
            raise SessionBusy(
                f"Session {self._header.id!r} is held by the run that is asking for it, so it "
                "would wait for ever. Run another agent with ctx.call, or on a session of its own."
            )
        self._ticket = _queues.join(self._key)
        try:
            if self._ticket is None:
                await self._to_the_end(self._acquire)
            return self._lease or await self._wait_in_line()
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        try:
            if self._lease is not None:
                await self._to_the_end(partial(self._store.release, self._lease))
        finally:
            _queues.leave(self._key, self._ticket)

    async def _wait_in_line(self) -> Lease:
        header, ticket = self._header, self._ticket
        deadline, pause = monotonic() + self._wait, 0.002
        if ticket is not None:
            await asyncio.wait([ticket], timeout=self._wait)
        while ticket is None or ticket.done():
            await self._to_the_end(self._acquire)
            if self._lease is not None:
                return self._lease
            if monotonic() >= deadline:
                break
            current = await self._store.header(header.app_name, header.id)
            if current is None or current.uid != header.uid:
                raise SessionError(f"Session {header.id!r} was deleted meanwhile.")
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(pause * 1.5, 0.05)
        raise SessionBusy(
            f"Session {header.id!r} is still held by another run after {self._wait:g} s. "
            "Try again when that run has ended, or cancel it."
        )

    async def _acquire(self) -> None:
        self._lease = await self._store.acquire(self._header, self._on_cancel)

    def _to_the_end(self, work: Callable[[], Coroutine[Any, Any, None]]) -> Awaitable[None]:
        return work() if self._store.in_process else finish(work)


class Taking:
    def __init__(self, holds: Holds, leasing: Leasing) -> None:
        self._holds = holds
        self._leasing = leasing

    async def __aenter__(self) -> Hold:
        lease = await self._leasing.__aenter__()
        try:
            self._hold = Hold(self._holds.store, lease, await self._holds.read(lease))
        except BaseException:
            await self._leasing.__aexit__()
            raise
        self._token = _enclosing.set((*_enclosing.get(), self._hold))
        return self._hold

    async def __aexit__(self, *_: object) -> None:
        hold = self._hold
        try:
            _enclosing.reset(self._token)
            intact = hold.end()
            if not intact and hold.flushing:
                await finish(partial(asyncio.wait, [hold.flushing]))
            elif intact and hold.lease.fence > 1:  # Many sessions have only the one run.
                self._holds.keep(hold.reading, hold.lease.fence)
        finally:
            await self._leasing.__aexit__()
