"""Taking a session: waiting for its lease, reading it up to date, and giving it back."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Hashable
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import Any

from msgspec import Struct

from retinue._util.backoff import backoff
from retinue._util.semaphore import SharedSemaphore
from retinue.kernel import Journal, SessionBusy
from retinue.sessions.items import current
from retinue.sessions.store import Header, Lease, Store
from retinue.sessions.writer import SessionWriter

CACHED = 256  # Sessions kept folded, so that a run reads only the rows that it has not seen.

OnCancel = Callable[[], None]
Find = Callable[[], Awaitable[Header]]

_queues = SharedSemaphore()  # The writers of one process take a session first come, first served.
_enclosing: ContextVar[tuple[SessionWriter, ...]] = ContextVar("writers", default=())


class SessionLocks:
    def __init__(self, store: Store) -> None:
        self.store = store
        # By uid: the journal, the last fence, and the terms that are indexed.
        self._cache: dict[str, tuple[Journal, int, set[str]]] = {}
        self._headers: dict[tuple[str, str, str], Header] = {}
        self._lock = threading.Lock()

    def recall(self, app_name: str, user_id: str, session_id: str) -> Header | None:
        """The header of a session that was written lately. It may since have been deleted."""
        return self._headers.get((app_name, user_id, session_id))

    def is_mine(self, header: Header) -> bool:
        """Whether the calling code runs inside a run that holds this session."""
        return any(
            (writer.store.location, writer.lease.header.uid) == (self.store.location, header.uid)
            for writer in _enclosing.get()
            if not (writer.closed or writer.error)
        )

    def refuse_if_mine(self, header: Header) -> None:
        if _enclosing.get() and self.is_mine(header):
            raise SessionBusy(
                f"Session {header.id!r} is held by the run that is asking for it, so it "
                "would wait for ever. Run another agent with ctx.call, or on a session of its own."
            )

    def writer(
        self,
        header: Header,
        wait: float,
        on_cancel: OnCancel = lambda: None,
        find: Find | None = None,
    ) -> HeldWriter:
        """For `async with`: the session's one writer, read up to date."""
        return HeldWriter(HeldLease(self, header, wait, on_cancel, find))

    def lease(self, header: Header, wait: float) -> HeldLease:
        """For `async with`: the session's lease, within `wait` seconds. The session is not read."""
        return HeldLease(self, header, wait, lambda: None, None)

    def forget(self, header: Header) -> None:
        with self._lock:
            self._cache.pop(header.uid, None)
            self._headers.pop((header.app_name, header.user_id, header.id), None)

    async def read(self, lease: Lease) -> SessionWriter:
        header = lease.header
        with self._lock:
            journal, fence, indexed = self._cache.pop(header.uid, (None, 0, set()))
        if journal and lease.fence == fence + 1 and _agrees(journal, header):
            # Nobody else has held the session since.
            return SessionWriter(self.store, lease, journal, indexed)
        if journal is None or lease.fence <= fence + 1:  # Or else a backup has been restored.
            journal = Journal(header.id)
        if lease.count != journal.rows:
            await journal.read(await self.store.rows(header, journal.rows) or ())
        return SessionWriter(self.store, lease, journal, set())

    def keep(self, writer: SessionWriter) -> None:
        journal, lease, header = writer.journal, writer.lease, writer.lease.header
        if lease.fence == 1 and (header.id == header.uid or self.store.in_process):
            return  # Many sessions have one run, unless their caller has named them.
        journal.shared.stored = {}
        with self._lock:
            self._cache[header.uid] = journal, lease.fence, writer.indexed
            self._headers[header.app_name, header.user_id, header.id] = header
            if len(self._cache) > CACHED:
                del self._cache[next(iter(self._cache))]
            if len(self._headers) > CACHED:
                del self._headers[next(iter(self._headers))]


class HeldLease(Struct):
    """A session's lease, from the wait for it until it is given back.

    A header from `recall` comes with `find`, which looks the session up if that one fails.
    """

    locks: SessionLocks
    header: Header
    wait: float
    on_cancel: OnCancel
    find: Find | None
    lease: Lease | None = None
    queue: Hashable = None

    async def __aenter__(self) -> Lease:
        locks, header, deadline = self.locks, self.header, monotonic() + self.wait
        locks.refuse_if_mine(header)
        # A forked child must not queue behind its copy of the parent's writers.
        self.queue = os.getpid(), locks.store.location, header.uid
        try:
            await _queues.acquire(self.queue, self.wait)
        except TimeoutError:
            raise busy(header.id, self.wait) from None
        try:
            await self._to_the_end(self._acquire)
            if self.lease is None and self.find:
                self.header, self.find = await self.find(), None
            if self.lease is None and self.header.uid == header.uid:
                await self._try_until(deadline)
        except BaseException:
            await self.__aexit__()
            raise
        if self.lease is not None:
            return self.lease
        # The recalled session was deleted, and another has its id.
        locks.forget(header)
        await self.__aexit__()
        return await self.__aenter__()

    async def __aexit__(self, *_: object) -> None:
        try:
            if self.lease is not None:
                await self._to_the_end(partial(self.locks.store.release, self.lease))
        finally:
            _queues.release(self.queue)

    async def _acquire(self) -> None:
        self.lease = await self.locks.store.acquire(self.header, self.on_cancel)

    async def _try_until(self, deadline: float) -> None:
        pauses = backoff(0.002, 0.05)
        while self.lease is None:
            if monotonic() >= deadline:
                raise busy(self.header.id, self.wait)
            await current(self.locks.store, self.header)
            await asyncio.sleep(next(pauses))
            await self._to_the_end(self._acquire)

    def _to_the_end(self, work: Callable[[], Awaitable[None]]) -> Awaitable[None]:
        """A lease that is half taken or half released would block the session until it expired."""
        return work() if self.locks.store.in_process else uninterrupted(work)


class HeldWriter:
    """A session's writer, for as long as its lease is held."""

    def __init__(self, held: HeldLease) -> None:
        self._held = held
        self._writer: SessionWriter | None = None

    async def __aenter__(self) -> SessionWriter:
        locks, lease = self._held.locks, await self._held.__aenter__()
        try:
            writer = self._writer = await locks.read(lease)
            self._token = _enclosing.set((*_enclosing.get(), writer))
            if lease.unclosed:
                await writer.inbox.read()
        except BaseException:
            await self.__aexit__()
            raise
        return writer

    async def __aexit__(self, *_: object) -> None:
        try:
            if writer := self._writer:
                _enclosing.reset(self._token)
                writer.closed = True
                if writer.writing:
                    await uninterrupted(partial(asyncio.wait, [writer.writing]))
                elif writer.is_intact:
                    self._held.locks.keep(writer)
        finally:
            await self._held.__aexit__()


def _agrees(journal: Journal, header: Header) -> bool:
    """Whether the two have the same latest run, with the same status."""
    latest = (journal.run.id, journal.run.status) if journal.run else ("", "new")
    return latest == (header.run_id, header.status)


def busy(session_id: str, wait: float) -> SessionBusy:
    return SessionBusy(
        f"Session {session_id!r} is still held by another run after {wait:g} s. "
        "Try again when that run has ended, or cancel it."
    )


async def uninterrupted(work: Callable[[], Awaitable[Any]]) -> None:
    """Await `work()` to its end. A cancellation that comes meanwhile is raised afterwards."""
    cancelled: asyncio.CancelledError | None = None
    for _ in range(2):  # A loop that shuts down cancels every task once, this one included.
        task = asyncio.ensure_future(work())
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
        if not task.cancelled():
            break
    if cancelled is not None:
        if not task.cancelled():
            task.exception()  # Retrieved, so that asyncio does not log it.
        raise cancelled
    task.result()
