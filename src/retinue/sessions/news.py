"""What a live run tells those who follow it, beyond what its journal holds."""

from __future__ import annotations

import asyncio
from contextlib import suppress

import msgspec

from retinue.kernel import Event, RetinueError, events, to_jsonable
from retinue.sessions.hold import Hold

PASSING = (
    events.ModelStart,
    events.TextDelta,
    events.ReasoningDelta,
    events.ModelRetry,
    events.CycleEnd,
    events.Progress,
    events.Warned,
)


class News(msgspec.Struct, array_like=True):
    """`rows` are committed. Each of `passing` is given with the number of rows before it."""

    uid: str  # The session's, since a deleted one's id may be taken again.
    run_id: str
    rows: int
    passing: list[tuple[int, Event]]


class Announcer:
    """Listens to a run, and announces its progress. The run never waits for it."""

    def __init__(self, hold: Hold) -> None:
        assert hold.journal.turn is not None
        self._hold = hold
        self.run_id = hold.journal.turn.start.run_id
        self._passing: list[tuple[int, Event]] = []
        self._announced = 0
        self._task: asyncio.Task[None] | None = None

    def hear(self, event: Event | None) -> None:
        if self._hold.ended:  # From a thread that outlived the run.
            return
        if isinstance(event, PASSING):
            self._passing.append((self._hold.count, event))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._announce())

    async def close(self) -> None:
        self.hear(None)
        assert self._task is not None
        await self._task

    async def _announce(self) -> None:
        hold, header = self._hold, self._hold.lease.header
        with suppress(RetinueError):  # The run meets a store's failure by itself.
            while self._passing or self._announced < hold.count:
                news, self._passing = News(header.uid, self.run_id, hold.count, self._passing), []
                self._announced = news.rows
                await hold.commit()
                await hold.store.announce(header.app_name, header.id, _encode(news))


def _encode(news: News) -> bytes:
    try:
        return msgspec.json.encode(news)
    except (TypeError, ValueError):  # Such as half of a surrogate pair in a delta.
        return msgspec.json.encode(
            to_jsonable(msgspec.to_builtins(news, enc_hook=str), lenient=True)
        )
