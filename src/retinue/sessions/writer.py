"""The one writer of a session."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from retinue.kernel import (
    Codec,
    Journal,
    Message,
    Record,
    RunStart,
    RunStop,
    Settled,
    SharedChanges,
    StoreError,
    clock,
)
from retinue.sessions.ending import Ending
from retinue.sessions.inbox import SessionInbox
from retinue.sessions.recall import recall
from retinue.sessions.store import AT_ONCE, Batch, Lease, Store, run_key
from retinue.sessions.tasks import parent_of
from retinue.sessions.terms import LazyTerms, terms_in
from retinue.sessions.usage import usage_in

MAX_REMEMBERED = 1000  # Terms.


class SessionWriter:
    """A leased session, read up to date. Concurrent commits share one write to the store."""

    def __init__(self, store: Store, lease: Lease, journal: Journal, indexed: set[str]) -> None:
        self.store = store
        self.lease = lease
        self.journal = journal
        self.indexed = indexed  # Terms that the store is known to have for the session.
        self.session_id = lease.header.id
        self.user_id = lease.header.user_id
        self.durable = store.durable
        self.loop = asyncio.get_running_loop()
        self.inbox = SessionInbox(store, lease, journal)
        self.watchers: list[Callable[[Journal, Record], None]] = []
        self.last = False  # Whether the next commit ends the lease.
        self.conversation: list[Message] | None = None  # After the stop, if the caller knows it.
        self.closed = False
        self.error: StoreError | None = None
        self.writing: asyncio.Future[bool] | None = None
        self._read = self._stored = self._sent = self._owed = journal.rows  # Numbers of rows.
        self._unsent: list[Record] = []
        self._started: list[str] = []  # The keys of the runs that the unsent records start.
        self._ending: Ending | None = None  # It goes with the next commit.
        self._unindexed: int | None = None  # The first message whose terms the store may lack.
        self.unannounced: dict[int, tuple[Any, Record]] | None = None  # For a `Publisher`.
        self._reindex = False
        self._sync = False
        self._is_scheduled = False
        self._waiting: list[asyncio.Future[None]] = []

    @property
    def is_intact(self) -> bool:
        """Whether the store has all that the journal has."""
        return self.error is None and self._stored == self.journal.rows

    @property
    def owes_commit(self) -> bool:
        """Whether what `commit_soon` was asked to store is not stored yet."""
        return self.durable and self._stored < self._owed

    def append(self, record: Record) -> None:
        if type(record) is RunStop:
            self._note_unindexed(record)
        elif type(record) is RunStart:
            self._note_unindexed(record)
            self._started.append(run_key(record))
        self.journal.add(record)
        self.journal.rows += 1
        self._unsent.append(record)
        for watch in self.watchers:
            watch(self.journal, record)

    def _note_unindexed(self, record: RunStart | RunStop) -> None:
        """A run is indexed when it stops, or if it crashed, when the next one closes it."""
        run, self.conversation = self.journal.run, None
        if run is None or (run.stop and type(record) is RunStart):
            return
        if parent_of(self.session_id):  # A background task is a tool call, and no conversation.
            return
        if type(record) is RunStart and _changes_history(record):
            return  # The new run's stop indexes the whole conversation.
        # An earlier stop may have indexed what a filter has since replaced.
        if (run.amended and run.resumes) or _changes_history(run.start):
            self._unindexed, self._reindex = 0, True
        elif self._unindexed is None:
            self._unindexed = len(self.journal.messages) - 1

    def _take_terms(self) -> Collection[str]:
        journal, first, self._unindexed = self.journal, self._unindexed, None
        assert journal.run is not None
        if journal.run.stop is None:  # A filter may yet replace what a live run has said.
            messages = journal.messages[first:-1]
        else:
            messages = (self.conversation or journal.outcome()[1])[first:]
        if self.store.in_process:
            return LazyTerms(tuple(messages))
        if self._reindex or len(self.indexed) > MAX_REMEMBERED:
            self.indexed = set()
        self.indexed |= (new := terms_in(messages) - self.indexed)
        return new

    async def recall(self, query: str) -> list[dict[str, Any]]:
        return await recall(self.store, self.lease.header, query)

    async def commit(self, *, sync: bool = False) -> None:
        """Store all that was appended. With `sync` it survives a power cut as well."""
        self._sync |= sync
        target = self.journal.rows
        while self._stored < target and self.error is None:
            if self._writes_at_once:
                await self._write_in_process()
                continue
            # The write goes on by itself, so that cancelling a caller leaves it not half known.
            await self._next_write()
        if self.error is not None:
            raise self.error

    async def commit_inbox(self) -> None:
        """Store the outcomes of items and what is due next, even if nothing was appended."""
        for _ in range(2 if self.writing else 1):  # A write under way may not have them.
            if self.error is None:
                await self._next_write()
        await self.commit()

    def _next_write(self) -> asyncio.Future[None]:
        """The end of the write that is under way, or else of a new one."""
        self._start_write()
        self._waiting.append(woken := self.loop.create_future())
        return woken

    async def read_shared(self) -> None:
        """Give the journal the shared keys, for a run that is about to begin or resume."""
        header, stored = self.lease.header, self.lease.shared
        if stored is None:
            stored = await self.store.shared(header.app_name, header.user_id)
        self.journal.shared.stored = stored

    def end_run(self, changes: SharedChanges) -> Ending:
        """Have the next commit end the latest run, and publish those `changes` that can be."""
        journal = self.journal
        assert journal.run is not None
        has_temp = journal.run.holds_temp
        ending = Ending(changes, range(journal.run_row, journal.rows if has_temp else 0))
        if changes or has_temp:
            self._ending = ending
        self.erase_amended()
        return ending

    def erase_amended(self) -> None:
        """Have the next commit rewrite the latest run's rows, if a filter has erased a text."""
        run, first = self.journal.run, self.journal.run_row
        if run and run.owes_erasure and run.start.shared is None:  # Format 1's rows are kept.
            self._ending = self._ending or Ending({})
            self._ending.rewrite = {
                number: record if self.store.in_process else Codec().encode(record, number)
                for number, record in enumerate(run.erased_records(), first)
            }

    async def settle(self, changes: SharedChanges) -> None:
        """Publish all of `changes` or none, and in the same commit record which, as `Settled`."""
        number, journal = self.journal.rows, self.journal
        index = len(self._unsent)
        self._unsent.append(Settled())
        journal.rows += 1

        def outcome(batch: Batch, conflicts: list[str]) -> Batch:
            record, rows = Settled(tuple(conflicts)), list(batch.rows)
            rows[index] = record if self.store.in_process else journal.codec.encode(record, number)
            return batch.replace(rows=rows)

        self._ending = ending = Ending(changes)
        ending.outcome = outcome
        await self.commit()
        journal.add(record := Settled(tuple(ending.conflicts)))
        for watch in self.watchers:
            watch(journal, record)

    def commit_soon(self) -> None:
        """Begin a commit once the calling task waits, unless one has begun by then."""
        self._owed = self.journal.rows
        if not self._is_scheduled:
            self._is_scheduled = True
            if self.durable:  # A task that the caller is about to start may add to the commit.
                self.loop.call_soon(self.loop.call_soon, self._commit_if_due)
            else:
                self.loop.call_soon(self._commit_if_due)

    def _commit_if_due(self) -> None:
        self._is_scheduled = False
        if self._sent >= self._owed or self.closed or self.error:
            return
        if self._writes_at_once and not self.durable:
            next(self._write_in_process().__await__(), None)  # It never waits, so it needs no task.
        else:
            self._start_write()

    @property
    def _writes_at_once(self) -> bool:
        return self.store.in_process and self.writing is None and self._ending is None

    def _batch(self) -> Batch:
        run, codec, records = self.journal.run, self.journal.codec, self._unsent
        inbox, has_written = self.inbox, self.journal.rows > self._read
        rows: list[Record] | list[bytes] = records
        if not self.store.in_process:
            rows = [codec.encode(record, n) for n, record in enumerate(records, self._sent)]
        due: float | None
        if run and run.stop is None and has_written:
            due, due_for = AT_ONCE, run.start.agent
        else:
            due, due_for, _ = inbox.next_work()
        batch = Batch(
            rows,
            run.status if run else "new",
            run.id if run else "",
            clock.time() if has_written else self.lease.header.last_update_time,
            sync=self._sync,
            last=self.last,
            runs=self._started,
            usage=() if self.store.in_process else usage_in(self.user_id, records),
            pending=bool(run and run.stop and run.status != "ok" and run.pending()),
            close=inbox.closed,
            seen=inbox.seen,
            due=due,
            due_for=due_for,
            terms=() if self._unindexed is None else self._take_terms(),
            reindex=self._reindex,
        )
        self._reindex = False
        self._sent += len(records)
        self._unsent, self._started, self._sync, inbox.closed = [], [], False, {}
        return batch

    def _write(self) -> Awaitable[bool]:
        first_row, ending, self._ending = self._sent, self._ending, None
        if ending is None:
            records, batch = self._unsent, self._batch()
            if self.unannounced is not None:
                self.unannounced.update(enumerate(zip(batch.rows, records, strict=True), first_row))
            return self.store.append(self.lease, batch)
        return self._write_ending(ending, self._batch(), first_row)

    async def _write_ending(self, ending: Ending, batch: Batch, first_row: int) -> bool:
        shared = self.journal.shared
        shared.stored = await ending.commit(self.store, self.lease, batch, first_row, shared.stored)
        return ending.missed_items

    async def _write_in_process(self) -> None:
        try:
            if await self._write():
                self.inbox.note_missed()
            self._stored = self._sent
        except Exception as error:
            self._fail(error)

    def _start_write(self) -> None:
        if self.writing is None:
            try:
                self.writing = asyncio.ensure_future(self._write())
            except Exception as error:
                self.writing = self.loop.create_future()
                self.writing.set_exception(error)
            self.writing.add_done_callback(self._written)

    def _written(self, write: asyncio.Future[bool]) -> None:
        if error := asyncio.CancelledError() if write.cancelled() else write.exception():
            self._fail(error)
        else:
            self._stored = self._sent
            if write.result():
                self.inbox.note_missed()
        waiting, self._waiting, self.writing = self._waiting, [], None
        for woken in waiting:
            if not woken.done():
                woken.set_result(None)
        if self._sent < self._owed:
            self.loop.call_soon(self._commit_if_due)

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, StoreError):
            self.error = error
        else:
            self.error = StoreError(f"Session {self.session_id!r} was not stored: {error!r}")
            self.error.__cause__ = error


def _changes_history(start: RunStart) -> bool:
    return bool(start.caller and (start.caller.keep is not None or start.caller.history))
