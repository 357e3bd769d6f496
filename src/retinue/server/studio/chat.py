"""A session's chat as keyed rows. The page draws each row, and replaces it when it changes."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from time import monotonic, time
from typing import Any

from retinue.kernel import Event, events, system
from retinue.server.errors import NotFound
from retinue.server.service import RunService
from retinue.server.sse import frame
from retinue.server.studio.markdown import markdown
from retinue.server.studio.turn import ChatTurn
from retinue.server.users import UserView
from retinue.sessions import Header
from retinue.sessions.items import MessageItem, content_of

PACE = 0.04  # The least seconds between two batches of rows.
LOOK = 0.25  # Seconds between looks at the session's header.
PATIENCE = 10.0  # Seconds for which a run that is due, or expected, is awaited.
BATCH = 200  # Rows in one event, so that a long chat leaves the page room for frames and keys.


class ChatFeed:
    """The rows from turn number `first` on, for as long as a run is live.

    A page opens a feed that `expects` a run before it sends a message, to miss none of the reply.
    """

    def __init__(
        self, service: RunService, view: UserView, session_id: str, first: int, expects: bool
    ) -> None:
        self._service = service
        self._view = view
        self._id = session_id
        self._first = first
        self._expects = expects
        self._header: Header | None = None
        self._turns: dict[str, ChatTurn] = {}
        self._turn: ChatTurn | None = None
        self._stale = True  # Whether the journal may tell more than it did when last read.
        self._queued: list[str] = []
        self._was_sent_to = False

    async def frames(self, uid: str) -> AsyncGenerator[bytes]:
        """`uid` is that of the session which the page shows, if it shows one."""
        header = self._header = await self._service.find(self._view, self._id)
        if uid and (header is None or header.uid != uid):
            raise NotFound("This session was deleted.")
        after = 0
        if header is None and not self._expects:
            await self._service.header(self._view, self._id)
        elif header and self._first:
            log = await self._service.sessions.read(header)
            self._first = min(self._first, max(len(log) - 1, 0))
            after = log.start_of(self._first).seq if self._first else 0
        async with self._service.follow(self._view, self._id) as feed:
            yield b""
            live = asyncio.create_task(self._live())
            reading = asyncio.create_task(self._read(feed.events(after=after, until=live)))
            try:
                pause, is_last = PACE, False
                while not is_last:
                    is_last = bool((await asyncio.wait([reading], timeout=pause))[0])
                    if is_last:
                        reading.result()
                        live.result()
                    began = monotonic()
                    for each in await self._flush(is_last):
                        yield each
                    pause = min(max(PACE, 3 * (monotonic() - began)), 1)
            finally:
                reading.cancel()
                live.cancel()
                await asyncio.gather(reading, live, return_exceptions=True)

    async def _live(self) -> None:
        """Return once no run is live, due or expected."""
        expects, since = self._expects, monotonic()
        while True:
            before, header = self._header, await self._service.find(self._view, self._id)
            self._header = header
            await self._read_queue(header)
            if header != before:
                expects, since = False, monotonic()
            status = header.status if header else "new"
            due = header.due if header and status != "crashed" else None
            is_coming = expects or (due is not None and due <= time())
            if status != "running" and not (is_coming and monotonic() - since < PATIENCE):
                return
            await asyncio.sleep(LOOK)

    async def _read_queue(self, header: Header | None) -> None:
        is_own = header and header.user_id == self._view.id
        items = await self._service.sessions.store.items(header) if header and is_own else []
        begun = MessageItem.prefix + header.run_id if header else ""
        sent = [content_of(item) for item in items if item.id != begun]
        # A message with `data` is no person's: it may be a task's result, which is private.
        queued = [one.text for one in sent if isinstance(one, MessageItem) and not one.data]
        self._was_sent_to |= bool(queued)
        # A message that steers has no event, so only the journal tells where it was read.
        self._stale |= self._was_sent_to
        self._queued = queued

    async def _read(self, source: AsyncGenerator[Event]) -> None:
        names = (name for root in self._service.roots.outlines for name in system([root]))
        handoffs = {f"transfer_to_{name}" for name in ("agent", *names)}
        async with aclosing(source):
            async for event in source:
                if isinstance(event, events.RunStarted) and event.run_id not in self._turns:
                    if self._turn:
                        self._turn.supersede()
                    self._turn = ChatTurn(event, self._first + len(self._turns) + 1, handoffs)
                    self._turns[event.run_id] = self._turn
                if self._turn:
                    self._turn.add(event)
                self._stale |= isinstance(
                    event, events.RunStarted | events.RunEnded | events.Waiting
                )

    async def _flush(self, is_last: bool) -> list[bytes]:
        about = None
        if (self._stale or is_last) and (header := await self._service.find(self._view, self._id)):
            self._stale = False
            log, runs = await self._service.runs(header, first=self._first)
            for run in runs:
                if turn := self._turns.get(run.log.id):
                    is_live = run.status == "running"
                    files = (
                        [] if is_live else await self._service.files(self._view, self._id, run.log)
                    )
                    names = [file.name or f"file-{number}" for number, file in enumerate(files)]
                    turn.take(run, self._view, header.user_id, names, is_last)
            status = runs[-1].status if runs else "new"
            title = (log.run(0) if self._first else runs[0].log).message if runs else ""
            about = {"uid": header.uid, "status": status, "title": title, "queued": self._queued}
        rows = [row for turn in self._turns.values() for row in turn.changes()]
        if not (rows or about):
            return []
        return await asyncio.to_thread(_encoded, rows, about)


def room_rows(
    lines: Sequence[tuple[str, str, tuple[str, ...]]], after: int, user: str
) -> list[dict[str, Any]]:
    """A room's lines that follow number `after`, each a sender, a text and its recipients."""
    rows: list[dict[str, Any]] = [{"key": "room", "kind": "lane"}]
    for number, (sender, text, _) in enumerate(lines[after:], after):
        place = {"key": f"line {number}", "parent": "room"}
        if sender == user:
            rows.append(place | {"kind": "said", "text": text})
        else:
            rows.append(place | {"key": f"speaker {number}", "kind": "speaker", "agent": sender})
            rows.append(place | {"kind": "speech", "blocks": markdown(text)})
    return rows


def _encoded(rows: list[dict[str, Any]], about: dict[str, Any] | None) -> list[bytes]:
    for row in rows:
        if row["kind"] == "speech":
            row["blocks"] = markdown(row.pop("text"))
    batches = [frame({"rows": rows[at : at + BATCH]}) for at in range(0, len(rows), BATCH)]
    return [*batches, frame({"session": about})] if about else batches
