"""What a live run tells those who follow it, beyond what its journal holds."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

import msgspec

from retinue.kernel import Event, Record, RetinueError, events, to_jsonable
from retinue.sessions.writer import SessionWriter

TRANSIENT = (
    events.ModelStart,
    events.TextDelta,
    events.ReasoningDelta,
    events.ModelRetry,
    events.CycleEnd,
    events.HistoryShortened,
    events.Progress,
)


class Notification(msgspec.Struct, array_like=True):
    """`rows` are committed. Each `transient` event comes with the number of rows before it."""

    uid: str  # The session's uid, since a deleted session's id may be taken again.
    run_id: str
    rows: int
    transient: list[tuple[int, Event]]


class LocalNews(bytes):
    """An encoded notification. A follower in this process also gets its `rows`, by number.

    Each comes with the record that it holds.
    """

    rows: dict[int, tuple[Any, Record]]


class Publisher:
    """Listens to a run, and announces its progress. The run never waits for it."""

    def __init__(self, writer: SessionWriter) -> None:
        assert writer.journal.run is not None
        self._writer = writer
        self.run_id = writer.journal.run.id
        self._transient: list[tuple[int, Event]] = []
        self._announced = 0
        self._task: asyncio.Task[None] | None = None

    def hear(self, event: Event | None) -> None:
        if isinstance(event, TRANSIENT):
            self._transient.append((self._writer.journal.rows, event))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._announce())

    async def close(self) -> None:
        self.hear(None)
        assert self._task is not None
        await self._task

    async def _announce(self) -> None:
        writer, header = self._writer, self._writer.lease.header
        with suppress(RetinueError):  # The run meets a store's failure by itself.
            while self._transient or self._announced < writer.journal.rows:
                self._announced, transient, self._transient = (
                    writer.journal.rows,
                    self._transient,
                    [],
                )
                notification = Notification(header.uid, self.run_id, self._announced, transient)
                await writer.commit()
                news, sent = LocalNews(_encode(notification)), writer.unannounced or {}
                news.rows = {n: sent.pop(n) for n in [*sent] if n < notification.rows}
                await writer.store.announce(header.app_name, header.id, news)


def _encode(notification: Notification) -> bytes:
    try:
        return msgspec.json.encode(notification)
    except (TypeError, ValueError):  # Such as half of a surrogate pair in a delta.
        return msgspec.json.encode(to_jsonable(msgspec.to_builtins(notification, enc_hook=str)))
