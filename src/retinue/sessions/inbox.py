"""A session's inbox as the holder of its lease sees it, and what is due next."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import msgspec

from retinue.kernel import Failure, Journal, Message, RunCancelled, RunLog, Write, checked, clock
from retinue.sessions.items import (
    Content,
    ItemOutcome,
    MessageItem,
    ResumeItem,
    Sendings,
    SignalItem,
    StopItem,
    content_of,
)
from retinue.sessions.store import AT_ONCE, Lease, Store
from retinue.sessions.unfinished import awaits_old_code, awaits_person, goes_on, is_owed, retry_at

Kind = TypeVar("Kind", MessageItem, SignalItem, ResumeItem, StopItem)

WITHDRAWN = Failure.of(RunCancelled("The request was withdrawn before a run took it."))


class OpenItem(NamedTuple):
    content: Content
    due: float


class DueWork(NamedTuple):
    """From `time` on, `agent` (or with "", anyone) has an item to take, or else a run to resume."""

    time: float | None = None
    agent: str = ""
    item_id: str | None = None


class SessionInbox:
    """`open` has the items that were read, oldest first. `closed` goes with the next commit."""

    def __init__(self, store: Store, lease: Lease, journal: Journal) -> None:
        self.open: dict[str, OpenItem] = {}
        self.closed: dict[str, str] = {}  # Outcomes, by id.
        self.seen = 0 if lease.unclosed else lease.sent  # How many items the session is known for.
        self._store = store
        self._lease = lease
        self._journal = journal
        self._missed = bool(lease.unclosed)
        self._sendings = Sendings.count
        self._skew: float | None = None  # How far the store's clock is ahead of ours.
        self._latest = 0.0  # When the last item that was read was sent.
        self._reads = 0
        self._reading: asyncio.Lock | None = None

    @property
    def is_behind(self) -> bool:
        return self._missed or (self._sendings != Sendings.count and not self._store.durable)

    @property
    def may_have_items(self) -> bool:
        return bool(self.open) or self.is_behind

    def note_missed(self) -> None:
        """A commit has found that more items were sent than were seen."""
        self._missed = True

    async def read(self) -> None:
        """Read what has come. Callers return in the order in which they called."""
        self._reading = self._reading or asyncio.Lock()
        begun = self._reads
        async with self._reading:
            if self._reads > begun:
                return  # A read that began after this call has ended.
            self._reads += 1
            self._missed, self._sendings = False, Sendings.count
            try:
                await self._read()
            except BaseException:
                self._missed, self._reads = True, begun
                raise

    async def _read(self) -> None:
        if self._skew is None:
            self._skew = await self._store.now() - clock.time()
        for item in await self._store.items(self._lease.header, self.seen):
            self._latest = max(self._latest, item.time)  # A clock set back reorders nothing.
            self.open[item.id] = OpenItem(content_of(item), max(self._latest, item.not_before))
            self.seen = item.number
            if isinstance(stop := self.open[item.id].content, StopItem):
                for resume_id, resume in self.of(ResumeItem):
                    if resume.run_id == stop.run_id:
                        self.close(resume_id, ItemOutcome(failure=WITHDRAWN))
        self.seen = max(self.seen, self._lease.sent)
        run = self._journal.run
        for stop_id, stop in self.of(StopItem):
            if (message_id := MessageItem.prefix + stop.run_id) in self.open:
                if not (run and run.has_begun_on(message_id)):
                    self.close(message_id, ItemOutcome(failure=WITHDRAWN))
                self.close(stop_id, ItemOutcome(stop.run_id))

    def now(self) -> float:
        return max(clock.time() + (self._skew or 0), self._latest)

    def of(self, kind: type[Kind]) -> list[tuple[str, Kind]]:
        return [(id, each) for id, (each, _) in self.open.items() if isinstance(each, kind)]

    def close(self, item_id: str, outcome: ItemOutcome) -> None:
        """Until the next commit, a later outcome replaces this one."""
        if self.open.pop(item_id, None) or item_id in self.closed:
            self.closed[item_id] = msgspec.json.encode(outcome).decode()

    def take(self, item_id: str) -> None:
        assert self._journal.run is not None
        self.close(item_id, ItemOutcome(self._journal.run.id))

    def signals(self) -> dict[str, tuple[str, Any]]:
        """The oldest wait gets the oldest signal of its name, if that came before its timeout."""
        queues: dict[str | None, deque[tuple[str, Any]]] = {}
        for id, signal in self.of(SignalItem):
            queues.setdefault(signal.name, deque()).append((id, signal.payload))
        run, matched = self._journal.run, {}
        for key, wait in run.open_waits().items() if run and queues else ():
            if queue := queues.get(wait.name):
                # A wait that begins with its timeout behind it still takes what is there.
                end = None if wait.until is None else max(wait.until, wait.created_at)
                if end is None or self.open[queue[0][0]].due <= end:
                    matched[key] = queue.popleft()
        return matched

    def steering(self) -> dict[str, tuple[Message, list[Write]]]:
        assert self._journal.run is not None
        agent, now = self._journal.run.start.agent, self.now()
        return {
            id: (
                Message("user", item.text, media=item.media, steers=True),
                checked(item.state.items()),
            )
            for id, item in self.of(MessageItem)
            if item.steer and item.agent == agent and self.open[id].due <= now
            # Only a run's start has room for these, so such a message waits for its own turn.
            if item.data is None and item.caller is None
        }

    def next_work(self) -> DueWork:
        """What is due first, given that no run is live. A message waits for an unfinished run."""
        run = self._journal.run
        agent = run.start.agent if run else ""
        if not self.open and (run is None or run.over):
            return DueWork(None, agent)
        for id, _ in self.of(StopItem):
            return DueWork(self.open[id].due, "", id)
        for id, _ in self.of(ResumeItem):
            return DueWork(self.open[id].due, agent, id)
        if run and goes_on(run):
            return DueWork(AT_ONCE, agent)
        if run and (awaits_person(run) or is_owed(run) or awaits_old_code(run)):
            return DueWork(min(self._wake_times(run), default=None), agent)
        queue = [DueWork(self.open[id].due, item.agent, id) for id, item in self.of(MessageItem)]
        return min(queue, key=lambda work: work.time or 0, default=DueWork(None, agent))

    def _wake_times(self, run: RunLog) -> Iterator[float]:
        if (time := retry_at(run)) is not None:
            yield time
        elif run.is_suspended:
            yield from (wait.until for wait in run.waits() if wait.until is not None)
            yield from (item.expires_at for item in run.pending() if item.expires_at)
            yield from (self.open[id].due for id, _ in self.signals().values())
