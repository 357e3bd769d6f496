"""Carrying a room's messages to its members' inboxes, and their replies back to the room's.

Every item has an id that follows from the room's entries. So any process may do any of this again.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from weakref import WeakValueDictionary

import msgspec

from retinue.agents.mentions import mentions
from retinue.kernel import (
    RetinueError,
    RunLog,
    SessionBusy,
    SessionError,
    SessionLog,
    StoreError,
    get_logger,
)
from retinue.pool.budget import SharedBudget
from retinue.pool.room_log import LOST, Answered, Delivery, RoomEntry, RoomLog
from retinue.pool.root import IN_ROOM, SAID
from retinue.pool.scheduler import PoolScheduler, is_running_here
from retinue.pool.stored import ROOM, is_unfinished
from retinue.runner.advance import DueStep, NothingRun
from retinue.runner.budget import Spent
from retinue.sessions import Header, items
from retinue.sessions.items import MessageItem
from retinue.sessions.unfinished import goes_on

NO_AGENT = "(room)"  # The root to which a room's entries are addressed.
CUE = "You have the floor."  # In a member's own conversation, what it says answers this message.

StoredEntry = tuple[str, object, str]  # Its id, data and text.

logger = get_logger("retinue")


class RoomRelay:
    """One room, as this process knows it."""

    def __init__(self, id: str, scheduler: PoolScheduler, budget: SharedBudget) -> None:
        self.id = id
        self.log = RoomLog(id)
        self.header: Header | None = None
        self.is_deleted = False
        self.begun: set[str] = set()  # The open deliveries whose runs are known to have begun.
        self.task: asyncio.Task[None] | None = None
        self.posting = asyncio.Lock()  # Calls of `say` that overlap are stored in their own order.
        self._scheduler = scheduler
        self._service = scheduler.service
        self._stored = scheduler.stored
        self._budget = budget
        self._journal = SessionLog(session_id=ROOM + id)
        self._taken = 0  # How many of the journal's entries `log` has.
        self._retried: dict[str, Delivery] = {}  # They had failed, and run again.
        self._looked_at: dict[str, Header | None] = {}  # By delivery, once it has been sent.
        self._has_advanced = False
        self._advancing = asyncio.Lock()  # So that a member's messages are sent in order.

    async def append(self, user_id: str, id: str, entry: RoomEntry, text: str = "") -> None:
        """Store an entry. It changes nothing here, so another thread may run it, as `fetch`."""
        app_name, store = self._scheduler.app_name, self._service.store
        header = self.header or await self._service.require(
            app_name, user_id, ROOM + self.id, create=True
        )
        content = MessageItem(NO_AGENT, text, reply=False, data=msgspec.to_builtins(entry))
        await items.send(store, header, content, id)
        await self._empty_inbox(header)

    async def fetch(self) -> tuple[Header | None, int, list[object], list[StoredEntry]]:
        """The room's header, the rows that follow those that were read, and its inbox."""
        store, start = self._service.store, len(self._journal.rows)
        header = await self._stored.find(ROOM + self.id)
        if header is None:
            return None, start, [], []
        # The inbox comes first, so that an entry that leaves it meanwhile is among the rows.
        waiting: list[StoredEntry] = []
        for item in await store.items(header):
            if isinstance(content := items.content_of(item), MessageItem):
                waiting.append((item.id.removeprefix(content.prefix), content.data, content.text))
        return header, start, list(await store.rows(header, start) or ()), waiting

    def take(
        self, header: Header | None, start: int, rows: list[object], waiting: list[StoredEntry]
    ) -> None:
        """Add what `fetch` gave."""
        if self.is_deleted or (self.header and header and header.uid != self.header.uid):
            header = None
        if header is None and (start or self.is_deleted):
            self.is_deleted = True
            raise SessionError(
                f"The room {self.id!r} was pruned or deleted from its store, with its members. "
                "Make a new Room, and have them join it."
            )
        self.header = header or self.header
        self._journal.extend(rows[len(self._journal.rows) - start :])  # type: ignore[arg-type]
        starts = map(self._journal.start_of, range(self._taken, len(self._journal)))
        for id, data, text in [*((s.run_id, s.data, s.message) for s in starts), *waiting]:
            if isinstance(data, dict) and "room" in data:
                self.log.add(id, msgspec.convert(data, RoomEntry), text)
        self._taken = len(self._journal)

    async def read(self) -> None:
        self.take(*await self.fetch())

    @property
    def open(self) -> list[Delivery]:
        return list((self.log.open | self._retried).values())

    def carry_on(self) -> None:
        """Advance in the background for as long as a delivery is open."""
        if self.open and not self._scheduler.is_closed and not is_running_here(self.task):
            self.task = asyncio.create_task(self._keep_advancing())

    async def catch_up(self, delivery_id: str) -> None:
        """Follow a delivery whose run is under way or has been, in this process or an earlier."""
        if not (self._has_advanced and delivery_id in self._looked_at):
            await self.read()
            if (delivery := self.log.deliveries.get(delivery_id)) and not delivery.is_open:
                self._retried[delivery_id] = delivery
            await self.advance()

    async def advance(self) -> None:
        """Send what has not been sent, and store what has come of it, until nothing is new."""
        async with self._advancing:
            has_news = True
            while has_news:
                await self.read()
                by_agent: dict[str, list[Delivery]] = {}
                for delivery in self.open:
                    by_agent.setdefault(delivery.member.agent_id, []).append(delivery)
                self._note_spending()
                each_agent = map(self._follow_all, by_agent.values())
                outcomes = await asyncio.gather(*each_agent, return_exceptions=True)
                for outcome in outcomes:
                    if isinstance(outcome, BaseException):
                        raise outcome
                has_news = any(outcomes)
            if self.header and self.header.due is not None:
                # An entry stays in the inbox if its sender found the room held, or crashed.
                await self._empty_inbox(self.header)
            self._has_advanced = True
        self.carry_on()

    async def _keep_advancing(self) -> None:
        has_failed = False
        while self.open and not (self._scheduler.is_closed or self.is_deleted):
            if self.task is not asyncio.current_task():
                return  # The pool has moved to another loop.
            change = self._scheduler.change
            try:
                await self.advance()
                has_failed = False
            except RetinueError as error:
                if not has_failed:
                    logger.error("The room %r cannot go on for now: %s", self.id, error)
                has_failed = True
            if self.open:
                await self._scheduler.pause(change)

    def _note_spending(self) -> None:
        for id in {delivery.exchange.exchange for delivery in self.open}:
            deliveries = self.log.discussions[id].deliveries
            self._budget.note(
                id, {each.id: each.answer.spent for each in deliveries if each.answer}
            )

    async def _follow_all(self, deliveries: list[Delivery]) -> bool:
        return any([await self._follow(delivery) for delivery in deliveries])

    async def _follow(self, delivery: Delivery) -> bool:
        """Returns whether the room has a new entry about `delivery`."""
        agent = self._scheduler.loaded.get(delivery.member.agent_id)
        if agent and agent.task and agent.task.item_id == MessageItem.prefix + delivery.id:
            self.begun.add(delivery.id)
            self._looked_at[delivery.id] = None
            return False
        header = await self._stored.find(delivery.member.agent_id)
        if header and header == self._looked_at.get(delivery.id):
            return False
        try:
            if header is None:
                raise SessionError(f"The agent {delivery.member.agent_id!r} has been deleted.")
            answer, run = await self._outcome(delivery, header)
        except SessionError as error:
            answer, run = Answered(delivery.id, LOST, error=error.message), None
        is_news = answer is not None and answer != delivery.answer
        if answer and is_news:
            await self._record(answer, run)
        self._looked_at[delivery.id] = header
        if answer and answer.status not in ("paused", "waiting"):
            self._retried.pop(delivery.id, None)
            self.begun.discard(delivery.id)
            del self._looked_at[delivery.id]
        return is_news

    async def _record(self, answer: Answered, run: RunLog | None) -> None:
        assert self.header is not None
        id = f"{answer.delivery}-{answer.status}-{len(run.resumes) if run else answer.behind}"
        try:
            await self.append(self.header.user_id, id, answer, run.reply.text if run else "")
        except SessionError:  # Another process may have stored it, as it saw the members.
            if await self._service.store.item(self.header, MessageItem.prefix + id) is None:
                raise

    async def _outcome(
        self, delivery: Delivery, header: Header
    ) -> tuple[Answered | None, RunLog | None]:
        """Where `delivery` stands, once it is sent. There is no answer while it is under way."""
        store, id = self._service.store, delivery.id
        item = await store.item(header, MessageItem.prefix + id)
        if item is None:
            if delivery.answer:
                raise SessionError(f"The agent {header.id!r} has been replaced by a new one.")
            await self._send(delivery, header)
        if item is None or (outcome := items.outcome_of(item)) is None:
            return await self._obstacle(delivery, header), None
        if outcome.failure:
            raise SessionError(outcome.failure.message)
        self.begun.add(id)
        log = await self._service.read(header)
        number = log.find(id)
        assert number is not None
        run = log.run(number)
        self._budget.note(delivery.exchange.exchange, {id: Spent.by(run)})
        error = run.stop.error if run.stop else "Its process crashed again and again."
        if number < len(log) - 1 and not run.over:
            status = LOST
        elif goes_on(run) or (run.stop is None and header.status != "crashed"):
            return None, run
        else:
            status = run.status if run.stop else "failed"
        known, _ = mentions(run.reply.text, (each.name for each in self.log.members.values()))
        to = tuple(name for name in known if name != delivery.member.name)
        return Answered(id, status, to, error, Spent.by(run), run.limits), run

    async def _send(self, delivery: Delivery, header: Header) -> None:
        if agent := self._scheduler.agent_of(header):
            template_id, agent.is_held = agent.runner.agent.name, False
        else:
            template_id = (await self._stored.require_origin(header))["template"]
        data = msgspec.to_builtins(delivery.exchange)
        if delivery.is_note:
            content = MessageItem(template_id, CUE, {SAID: delivery.text}, data=data)
        else:
            content = MessageItem(
                template_id, delivery.text, {IN_ROOM: delivery.speaker}, data=data
            )
        await items.send(self._service.store, header, content, delivery.id)

    async def _obstacle(self, delivery: Delivery, header: Header) -> Answered | None:
        """What keeps a message in its inbox, if it is more than the member's other work."""
        if header.id not in self._scheduler.loaded and await self._stored.is_destroyed(header):
            error = (
                f"The agent {header.id!r} has left the pool. The message waits for pool.resume. "
                f"To do without the agent, call room.leave({delivery.member.name!r})."
            )
            return Answered(delivery.id, "failed", error=error)
        if not is_unfinished(header):  # If that has changed, the next look sees a new header.
            return None
        header = await items.current(self._service.store, header)
        is_due = header.due is not None and header.due <= await self._service.store.now()
        if header.status in ("paused", "waiting") and header.run_id != delivery.id and not is_due:
            return Answered(delivery.id, header.status, behind=header.run_id)
        return None

    async def _empty_inbox(self, header: Header) -> None:
        """Move the entries to the journal, unless someone else holds the room."""
        with suppress(SessionBusy, NothingRun, StoreError):  # They count in the inbox too.
            async with self._service.locks.writer(header, 0) as writer:
                while writer.inbox.open:
                    step = DueStep(NO_AGENT, {}, guards_input=False)
                    await step.admit(writer)
                    await step.prepare(writer)


class Relays:
    """The relay of each room that is in use or has a delivery under way."""

    def __init__(self, scheduler: PoolScheduler, budget: SharedBudget) -> None:
        self._scheduler = scheduler
        self._budget = budget
        self._relays: WeakValueDictionary[str, RoomRelay] = WeakValueDictionary()

    def of(self, room_id: str) -> RoomRelay:
        relay = self._relays.get(room_id)
        if relay is None or relay.is_deleted:
            relay = self._relays[room_id] = RoomRelay(room_id, self._scheduler, self._budget)
        return relay

    async def catch_up(self, room_id: str, run_id: str) -> None:
        with suppress(SessionError):  # A member still answers if its room was deleted.
            await self.of(room_id).catch_up(run_id)

    async def advance(self) -> None:
        for relay in [*self._relays.values()]:
            if relay.open and not relay.is_deleted:
                await relay.advance()

    async def ended(self) -> None:
        """Wait for the relays of a scheduler that has closed."""
        if tasks := [r.task for r in self._relays.values() if r.task and is_running_here(r.task)]:
            await asyncio.wait(tasks)
