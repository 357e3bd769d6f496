"""Taking a session: waiting for its lease, reading it up to date, and giving it back."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import Any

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
        self._cache: dict[str, tuple[Journal, int]] = {}  # By uid, each with its last fence.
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

    @asynccontextmanager
    async def writer(
        self,
        header: Header,
        wait: float,
        on_cancel: OnCancel = lambda: None,
        find: Find | None = None,
    ) -> AsyncIterator[SessionWriter]:
        """The session's one writer, read up to date."""
        async with self.lease(header, wait, on_cancel, find) as lease:
            writer = SessionWriter(self.store, lease, await self._read(lease))
            token = _enclosing.set((*_enclosing.get(), writer))
            try:
                if lease.unclosed:
                    await writer.inbox.read()
                yield writer
            finally:
                _enclosing.reset(token)
                writer.closed = True
                if writer.writing:
                    await uninterrupted(partial(asyncio.wait, [writer.writing]))
                elif writer.is_intact and lease.fence > 1:  # Many sessions have only the one run.
                    self._keep(writer.journal, lease)

    @asynccontextmanager
    async def lease(
        self,
        header: Header,
        wait: float,
        on_cancel: OnCancel = lambda: None,
        find: Find | None = None,
    ) -> AsyncIterator[Lease]:
        """The session's lease, for up to `wait` seconds of waiting. The session is not read.

        A header from `recall` comes with `find`, which looks the session up if that one fails.
        """
        self.refuse_if_mine(header)
        store, deadline, lease = self.store, monotonic() + wait, None

        async def acquire() -> None:
            nonlocal lease
            lease = await store.acquire(header, on_cancel)

        # A forked child must not queue behind its copy of the parent's writers.
        queue = os.getpid(), store.location, header.uid
        try:
            await _queues.acquire(queue, wait)
        except TimeoutError:
            raise busy(header.id, wait) from None
        try:
            await self._to_the_end(acquire)
            if lease is None and find and (found := await find()).uid != header.uid:
                self.forget(header)
                async with self.lease(found, wait, on_cancel) as other:
                    yield other
                return
            for pause in backoff(0.002, 0.05) if lease is None else ():
                await self._check_worth_waiting(header, deadline, wait)
                await asyncio.sleep(pause)
                await self._to_the_end(acquire)
                if lease is not None:
                    break
            assert lease is not None
            yield lease
        finally:
            try:
                if lease is not None:
                    await self._to_the_end(partial(store.release, lease))
            finally:
                _queues.release(queue)

    def forget(self, header: Header) -> None:
        with self._lock:
            self._cache.pop(header.uid, None)
            self._headers.pop((header.app_name, header.user_id, header.id), None)

    async def _check_worth_waiting(self, header: Header, deadline: float, wait: float) -> None:
        if monotonic() >= deadline:
            raise busy(header.id, wait)
        await current(self.store, header)

    def _to_the_end(self, work: Callable[[], Awaitable[None]]) -> Awaitable[None]:
        """A lease that is half taken or half released would block the session until it expired."""
        return work() if self.store.in_process else uninterrupted(work)

    async def _read(self, lease: Lease) -> Journal:
        header = lease.header
        with self._lock:
            journal, fence = self._cache.pop(header.uid, (None, 0))
        if journal and lease.fence == fence + 1 and agrees(journal, header):
            return journal  # Nobody else has held the session since.
        if journal is None or lease.fence <= fence + 1:  # Or else a backup has been restored.
            journal = Journal(header.id)
        if lease.count != journal.rows:
            await journal.read(await self.store.rows(header, journal.rows) or ())
        return journal

    def _keep(self, journal: Journal, lease: Lease) -> None:
        journal.shared.stored, header = {}, lease.header
        with self._lock:
            self._cache[header.uid] = journal, lease.fence
            self._headers[header.app_name, header.user_id, header.id] = header
            if len(self._cache) > CACHED:
                del self._cache[next(iter(self._cache))]
            if len(self._headers) > CACHED:
                del self._headers[next(iter(self._headers))]


def agrees(journal: Journal, header: Header) -> bool:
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
