"""Following a session, from any process: its stored events, with the passing ones in between."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from retinue.kernel import Event, RunEnded
from retinue.sessions.codec import Codec
from retinue.sessions.news import News
from retinue.sessions.reading import DAMAGE, damaged
from retinue.sessions.store import Header, Store
from retinue.sessions.story import Story

POLL = 0.5  # Seconds between looks at a session that announces nothing.
MAX_BEHIND = 1 << 20  # Bytes of news kept for a slow reader. It then misses passing events.

_news = msgspec.json.Decoder(News)


class Feed:
    """The events of one session. `last` is the `seq` that the session had reached on entry.

    A stored event is retold from the journal, and its `seq` counts from 1 over the whole session.
    A passing one, such as a text delta, has `seq` 0 and reaches only those who follow at the time.
    """

    def __init__(self, store: Store, app_name: str, user_id: str, session_id: str) -> None:
        self.last = 0
        self._store = store
        self._names = app_name, session_id
        self._user_id = user_id
        self._header: Header | None = None
        self._codec = None if store.in_process else Codec()
        self._story = Story()
        self._rows = 0
        self._due = 0  # The events of this many rows need not wait for passing ones.
        self._unread: deque[tuple[int, str, Event]] = deque()  # row, run id, event
        self._news: deque[bytes] = deque()
        self._behind = 0
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()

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
            async for run, event in self._all(ended):
                if run_id in (None, run) and not 0 < event.seq <= after:
                    yield event
        finally:
            if ended is not None and ended is not until:
                ended.cancel()

    async def _all(self, ended: asyncio.Future[Any] | None) -> AsyncGenerator[tuple[str, Event]]:
        doubt, quiet = True, False
        while True:
            self._woken.clear()
            over = ended.done() if ended else doubt and not await self._is_live()
            known = self._rows
            if over or quiet:
                await self._read()
            doubt = False
            for _ in range(len(self._news)):
                async for run, event in self._announced():
                    doubt = doubt or isinstance(event, RunEnded)
                    yield run, event
            # Rows that nobody announced wait for one round, in case their news is on its way.
            for told in self._stored(self._rows if over else known if quiet else 0):
                doubt = doubt or isinstance(told[1], RunEnded)
                yield told
            if over:
                return
            quiet = not (doubt and ended is None) and not await self._wait()
            doubt = doubt or quiet

    async def _announced(self) -> AsyncGenerator[tuple[str, Event]]:
        if not self._news:
            return
        self._behind -= len(raw := self._news.popleft())
        try:
            news = _news.decode(raw)
        except msgspec.DecodeError:  # From a later version. Its rows are found all the same.
            return
        if news.rows > self._rows:
            await self._read()
        if self._header is None or self._header.uid != news.uid:  # It is another's session.
            return
        for rows, event in news.passing:
            if rows >= self._due:
                for told in self._stored(rows):
                    yield told
                event.seq = 0
                yield news.run_id, event
        for told in self._stored(news.rows):
            yield told

    def _stored(self, rows: int) -> Iterator[tuple[str, Event]]:
        self._due = max(self._due, rows)
        while self._unread and self._unread[0][0] <= self._due:
            yield self._unread.popleft()[1:]

    async def _open(self) -> None:
        await self._read()
        self._due, self.last = self._rows, self._story.seq

    def _receive(self, news: bytes) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._keep, news)

    def _keep(self, news: bytes) -> None:
        while self._behind > MAX_BEHIND:
            self._behind -= len(self._news.popleft())
        self._news.append(news)
        self._behind += len(news)
        self._woken.set()

    def _ended(self, ended: asyncio.Future[Any]) -> None:
        if not ended.cancelled():
            ended.exception()  # Seen, so asyncio does not log it.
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
        same = header and (self._header is None or self._header.uid == header.uid)
        return bool(same and header and header.status == "running")

    async def _read(self) -> None:
        header = self._header = self._header or await self._own_header()
        for row in await self._store.rows(header, self._rows) or () if header else ():
            try:
                told = self._story.tell(self._codec.decode(row) if self._codec else row)
            except DAMAGE as error:
                raise damaged(self._rows, self._names[1], error) from error
            self._rows += 1
            self._unread += [(self._rows, *pair) for pair in told]
            if not self._rows % 1000:
                await asyncio.sleep(0)
