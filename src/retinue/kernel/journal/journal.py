"""A session's records, folded into its state, its conversation and its latest run."""

from __future__ import annotations

from typing import Any

from msgspec import Struct, field

from retinue.kernel.journal.history import Views
from retinue.kernel.journal.records import Record, Requested, RunStart, Seed, Write
from retinue.kernel.journal.requests import Requests
from retinue.kernel.journal.run_log import RunLog
from retinue.kernel.journal.state import BranchState, difference
from retinue.kernel.types.messages import Message


class Journal(Struct, eq=False):
    """`values` and `messages` are as at the start of `turn`, which is where replay begins."""

    values: dict[str, Any] = {}
    messages: list[Message] = []
    turn: RunLog | None = None
    turns: int = 0
    requests: Requests = field(default_factory=Requests)
    views: Views = field(default_factory=Views)

    def add(self, record: Record) -> None:
        if type(record) is Requested:
            self.requests.add(record)
        if type(record) is RunStart:
            if self.turn is not None or self.values:
                scope, self.messages = self.outcome()
                self.values = {k: v for k, v in scope.values.items() if not k.startswith("temp:")}
            self.messages.append(Message("user", record.message, media=record.media))
            self.turn = RunLog(record, self.requests)
            self.turns += 1
            self.requests.by_call.clear()
            if record.shared or record.writes:
                self._write(record.shared + record.writes)
        elif type(record) is Seed:
            self._write(record.writes)
        elif self.turn is not None:
            self.turn.add(record)

    def _write(self, writes: list[Write]) -> None:
        scope = BranchState(self.values)
        for write in writes:
            scope.apply(write)

    def outcome(self) -> tuple[BranchState, list[Message]]:
        """The state and conversation after the latest run, as far as it got."""
        scope, said = BranchState(self.values.copy()), self.messages.copy()
        if turn := self.turn:
            if turn.stop and turn.status == "ok":
                turn.apply("", turn.stop.effects, scope, said)
            else:
                turn.salvage(scope, said)
        return scope, said

    def unrecorded(self, live: BranchState) -> list[Write]:
        """The writes of unfinished agents in `live`, the state of a run that is stopping.

        It may stop before replay has caught up. A key that replay has yet to reach is left alone.
        """
        assert self.turn is not None
        stored, _ = self.outcome()
        known = {id(write) for write in (*live.changes, *self.turn.loose.values())}
        behind = {write.key for write in stored.changes if id(write) not in known}
        fresh = {write.key for write in live.changes} - behind
        return [write for write in difference(stored.values, live.values) if write.key in fresh]
