"""Following a session from any process: its stored events, with transient ones in between."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import msgspec

from retinue.kernel import Event, EventProjector, SessionLog, events
from retinue.sessions.logs import LogCache
from retinue.sessions.notifications import LocalNews, Notification
from retinue.sessions.store import Header

POLL = 0.5  # Seconds between looks at a session that announces nothing.
MAX_BEHIND = 1 << 20  # Bytes of notifications kept for a slow reader, who then misses deltas.
ROWS_AT_ONCE = 1000  # Then other tasks get a turn.

_decode = msgspec.json.Decoder(Notification).decode


class Feed:
    """The events of one session. `last` is the `seq` that the session had reached on entry.

    A stored event comes from the journal, and its `seq` counts from 1 over the whole session.
    A transient one, such as a text delta, has `seq` 0 and reaches only those who follow then.
    `select` may replace or drop an event. It gets those of a run that precede `after` too.
    `log` has the rows that have been read so far, and `header` is as the session was first found.
    """

    def __init__(self, logs: LogCache, app_name: str, user_id: str, session_id: str) -> None:
        self.last = 0
        self.select: Callable[[Event], Event | None] = lambda event: event
        self._logs, self._store = logs, logs.store
        self._names = app_name, session_id
        self._user_id = user_id
        self.header: Header | None = None
        self.log = SessionLog(session_id=session_id)
        self._projector = EventProjector()
        self._next_row = 0  # The first row whose events have not been given.
        self._due = 0  # The events of this many rows need not wait for transient ones.
        self._notifications: deque[bytes] = deque()
        self._behind = 0
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        async with self._store.listen(*self._names, self._receive):
            await self._read()
            self._due, self.last = len(self.log.rows), self.log.last_seq()
            yield self

    async def events(
        self, *, after: int = 0, run_id: str | None = None, until: Awaitable[Any] | None = None
    ) -> AsyncGenerator[Event]:
        """The events that follow number `after`, of every run or of one. Read them once.

        They end when `until` has, whatever its outcome, or with none when no run is live.
        """
        ended = None if until is None else asyncio.ensure_future(until)
        if ended is not None:
            ended.add_done_callback(self._ended)
        try:
            self._next_row = self._next_row or self._first_row(after, run_id)
            async for run, event in self._all(ended):
                shown = self.select(event)
                if run_id in (None, run) and not 0 < event.seq <= after:
                    if shown is not None:
                        yield shown
                    if event.seq and not event.seq % ROWS_AT_ONCE:
                        await asyncio.sleep(0)
        finally:
            if ended is not None and ended is not until:
                ended.cancel()

    def _first_row(self, after: int, run_id: str | None) -> int:
        """The start of the first run that may have an event to give. No earlier one is decoded."""
        log, header = self.log, self.header
        first = log.first_row(after) if after else 0
        if run_id is None or not len(log) or after >= self.last:
            return first
        if (number := log.find(run_id)) is not None:
            return max(first, log.span(number).start)
        # The run is yet to begin, and rows of the one before it may still come.
        is_over = header and header.status == "ok" and header.run_id == log.start_of(-1).run_id
        return len(log.rows) if is_over else log.span(-1).start

    async def _all(self, ended: asyncio.Future[Any] | None) -> AsyncGenerator[tuple[str, Event]]:
        may_be_over, quiet = True, False
        while True:
            self._woken.clear()
            over = ended.done() if ended else may_be_over and not await self._is_live()
            known = len(self.log.rows)
            if over or quiet:
                await self._read()
            may_be_over = False
            for _ in range(len(self._notifications)):
                async for run, event in self._announced():
                    may_be_over |= isinstance(event, events.RunEnded)
                    yield run, event
            # Rows that nobody announced wait for one round, in case a notification is on its way.
            for run, event in self._stored(len(self.log.rows) if over else known if quiet else 0):
                may_be_over |= isinstance(event, events.RunEnded)
                yield run, event
            if over:
                return
            quiet = not (may_be_over and ended is None) and not await self._wait()
            may_be_over |= quiet

    async def _announced(self) -> AsyncGenerator[tuple[str, Event]]:
        if not self._notifications:
            return
        self._behind -= len(raw := self._notifications.popleft())
        try:
            notification = _decode(raw)
        except msgspec.DecodeError:  # From a later version. Its rows are found all the same.
            return
        if isinstance(raw, LocalNews) and self.header and self.header.uid == notification.uid:
            while row := raw.rows.get(len(self.log.rows)):
                self.log.append(*row)
        if notification.rows > len(self.log.rows):
            await self._read()
        if self.header is None or self.header.uid != notification.uid:  # Another user's session.
            return
        for rows, event in notification.transient:
            if rows >= self._due:
                for pair in self._stored(rows):
                    yield pair
                event.seq = 0
                yield notification.run_id, event
        for pair in self._stored(notification.rows):
            yield pair

    def _stored(self, rows: int) -> Iterator[tuple[str, Event]]:
        self._due = max(self._due, rows)
        while self._next_row < min(self._due, len(self.log.rows)):
            self._next_row += 1
            yield from self.log.project(self._projector, self._next_row - 1)

    def _receive(self, notification: bytes) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._keep, notification)

    def _keep(self, notification: bytes) -> None:
        while self._behind > MAX_BEHIND:
            self._behind -= len(self._notifications.popleft())
        self._notifications.append(notification)
        self._behind += len(notification)
        self._woken.set()

    def _ended(self, ended: asyncio.Future[Any]) -> None:
        if not ended.cancelled():
            ended.exception()  # Retrieved, so that asyncio does not log it.
        self._woken.set()

    async def _wait(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL):
                await self._woken.wait()
        return self._woken.is_set()

    async def _own_header(self) -> Header | None:
        header = await self._store.header(*self._names)
        return header if header and header.user_id == self._user_id else None

    async def _is_live(self) -> bool:
        header = await self._own_header()
        same = header and (self.header is None or self.header.uid == header.uid)
        return bool(same and header and header.status == "running")

    async def _read(self) -> None:
        if self.header:
            self.log.extend(await self._store.rows(self.header, len(self.log.rows)) or ())
        elif header := await self._own_header():
            log = await self._logs.read(header)
            self.header, self.log = header, self.log if log is None else log
