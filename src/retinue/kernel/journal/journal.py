"""A session's records, folded into its state, its conversation and its latest run."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Iterable, Sequence
from typing import Any

from retinue.kernel.journal.changes import apply_run
from retinue.kernel.journal.codec import Codec, Row, reading
from retinue.kernel.journal.history import Views
from retinue.kernel.journal.patches import MISSING
from retinue.kernel.journal.publishing import SharedChanges, shared_changes
from retinue.kernel.journal.records import (
    TEMP,
    Amended,
    Decided,
    Record,
    Requested,
    Resumed,
    RunStart,
    Seed,
    SharedListed,
    SharedRead,
    Stamped,
    Write,
)
from retinue.kernel.journal.refusals import notes_for, refusal_in
from retinue.kernel.journal.requests import Requests
from retinue.kernel.journal.retraction import unjudged
from retinue.kernel.journal.run_log import RunLog
from retinue.kernel.journal.shared import SHARED, SharedKeys
from retinue.kernel.journal.state import BranchState
from retinue.kernel.types.messages import Message

ROWS_AT_ONCE = 1000  # Then other tasks get a turn.
# The records that bear on more than their own run.
SESSION_RECORDS = {RunStart, Resumed, Decided, Amended, SharedRead, SharedListed, Stamped}


class Journal:
    """All that a run needs to go on from the first `rows` rows of a session.

    `values` and `messages` are as at the start of the latest `run`, which is where replay begins.
    """

    def __init__(self, session_id: str = "") -> None:
        self.session_id = session_id
        self.rows = 0
        self.codec = Codec()
        self.values: dict[str, Any] = {}
        self.shared = SharedKeys()
        self.messages: list[Message] = []
        self.starts: dict[int, RunStart] = {}  # By the index of each run's message.
        self.run: RunLog | None = None
        self.run_row = 0  # The number of the row that starts `run`.
        self.run_ids: dict[str, None] = {}  # In order.
        self.request_ids: set[str] = set()
        self.requests = Requests()
        self.views = Views()
        self._notes: dict[int, Message] = {}  # For the messages that a provider refused.
        self._refused_from: int | None = None  # Where the latest runs that were all refused begin.

    def copy(self) -> Journal:
        """A journal to which later runs can be added, but no more of the latest run."""
        other = copy.copy(self)
        other.codec, other.views = Codec(), Views()
        other.run = self.run and self.run.copy()
        other.shared = copy.copy(self.shared)
        other.shared.known = self.shared.known.copy()
        other.requests = self.requests.copy()
        other.messages, other.starts = self.messages.copy(), self.starts.copy()
        other.run_ids, other.request_ids = self.run_ids.copy(), self.request_ids.copy()
        other._notes = self._notes.copy()
        return other

    async def read(self, rows: Sequence[Row]) -> None:
        """Add the rows that follow those that it has."""
        for start in range(0, len(rows), ROWS_AT_ONCE):
            if start:
                await asyncio.sleep(0)
            with reading(self.session_id, lambda: self.rows):
                for row in rows[start : start + ROWS_AT_ONCE]:
                    for record in self.codec.decode(row, self.rows):
                        self.add(record)
                    self.rows += 1

    def add(self, record: Record) -> None:
        if type(record) in SESSION_RECORDS or self.run is None:
            self._add_to_session(record)
        else:
            self.run.add(record)
            if type(record) is Requested:
                self.requests.add(record)

    def _add_to_session(self, record: Record) -> None:
        if type(record) is RunStart:
            self._begin(record)
        elif self.run is not None:
            self.run.add(record)
            if isinstance(record, Resumed | Decided) and record.request_id:
                self.request_ids.add(record.request_id)
            elif isinstance(record, SharedRead | SharedListed | Stamped):
                self.shared.add(record)
            elif type(record) is Amended and not record.index:
                self.messages[-1] = _message_of(self.run.start)
        elif type(record) is Seed:
            self._write(record.writes)
            self.shared.known = dict.fromkeys(record.shared, MISSING)

    def _begin(self, start: RunStart) -> None:
        run = RunLog.of(start)
        if self.run is not None:
            first = len(self.messages) - 1
            state, self.messages = self.outcome()
            self._end_state(state.values)
            self.run.hand_over(run)
            self._note_refusal(self.run, first)
        if start.caller:
            self._rewind(start.caller.keep)
            self.messages += start.caller.history
        self.starts[len(self.messages)] = start
        self.messages.append(_message_of(start))
        self.run, self.run_row = run, self.rows
        self.run_ids[start.run_id] = None
        self.requests.by_call.clear()
        if start.shared is not None:  # In format 1 a run read every shared key as it began.
            known = BranchState(self.shared.known.copy())
            for write in start.shared:
                known.apply(write)
            self.shared.values, self.shared.listed = known.values, tuple(sorted(known.values))
        if start.writes:
            self._write(start.writes)

    def _rewind(self, keep: int | None) -> None:
        if keep is not None:
            del self.messages[keep:]
            self.starts = {at: start for at, start in self.starts.items() if at < keep}
            self._notes = {at: note for at, note in self._notes.items() if at < keep}
            self._refused_from = None

    def _end_state(self, values: dict[str, Any]) -> None:
        """Keep what outlasts the latest run."""
        known = self.shared.known
        known |= self.shared.values
        known |= {key: value for key, value in values.items() if key.startswith(SHARED)}
        self.shared = self.shared.for_next_run()
        self.values = {k: v for k, v in values.items() if not k.startswith((*SHARED, TEMP))}

    def _note_refusal(self, run: RunLog, first: int) -> None:
        refusal, earlier = refusal_in(run), self._refused_from
        self._refused_from = None
        if refusal:
            self._refused_from = first if earlier is None else earlier
            again = earlier is not None
            self._notes |= notes_for(self.messages, self._refused_from, refusal, again)

    def _write(self, writes: list[Write]) -> None:
        state = BranchState(self.values)
        for write in writes:
            state.apply(write)

    def conversation(self) -> list[Message]:
        """`messages` as agents read them: with a note in place of what a provider refused."""
        messages = self.messages.copy()
        for index, note in self._notes.items():
            messages[index] = note
        return messages

    def unpublished(self, state: BranchState) -> SharedChanges:
        """What the latest run, which left `state`, has yet to make of the shared keys."""
        return shared_changes(self.run, state) if self.run else {}

    def unjudged(self) -> Iterable[Amended]:
        """The amendments that erase what no guard has passed, once the latest run is closed."""
        return unjudged(self.run) if self.run else ()

    def start_state(self) -> BranchState:
        return BranchState(self.values, self.shared, borrowed=True)

    def outcome(self) -> tuple[BranchState, list[Message]]:
        """The state and conversation after the latest run, as far as it got."""
        state, messages = self.start_state(), self.messages.copy()
        if self.run is not None:
            if not self.run.admitted:
                messages[-1] = Message("user", self.run.message)
            apply_run(self.run, state, messages)
        return state, messages


def _message_of(start: RunStart) -> Message:
    return Message("user", start.message, media=start.media, task_id=start.task_id)
