"""What the journal says about one run."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from retinue.kernel.journal.effects import Effects
from retinue.kernel.journal.records import (
    TEMP,
    Admitted,
    Amended,
    Asked,
    Attempt,
    Awaited,
    Called,
    Change,
    Checking,
    Decided,
    Discarded,
    Done,
    Exited,
    Forked,
    Invoked,
    MadeByOriginal,
    Operation,
    Patched,
    Record,
    Requested,
    Resumed,
    RunStart,
    RunStop,
    Settled,
    Steered,
    Transferred,
    WarningRecord,
    Withdrawn,
    Write,
    Wrote,
    ancestors,
    child_key,
    holds_temp,
    key_order,
)
from retinue.kernel.journal.results import last_message, media_in, stored_reply, stored_result
from retinue.kernel.journal.steps import StepLog, steps_of
from retinue.kernel.types.events import Status
from retinue.kernel.types.failure import Failure
from retinue.kernel.types.frozen import same
from retinue.kernel.types.jsonable import as_text, copy_json
from retinue.kernel.types.media import Media
from retinue.kernel.types.messages import UNUSED, Message, Reply, ToolCall, Usage, total
from retinue.kernel.types.pending import Allow, Decision, Pending, Wait

SHUTDOWN = "shutdown"  # The code of a run that was stopped because its process is closing.
WITHHELD = "[This message was withheld.]"


class RunLog(Struct, eq=False, kw_only=True):
    """The records of one run, over all its resumes. Readers use `steps`, and replay the indexes."""

    id: str
    start: RunStart
    status: Status = "running"  # How the run stopped. It stays so if its process died.
    records: list[Record]
    stop: RunStop | None = None
    resumes: list[Resumed] = []
    seconds: float = 0.0
    called: dict[str, Called] = {}
    invoked: dict[str, Invoked] = {}
    done: dict[str, Done]
    requests: list[Requested] = []
    transfers: dict[str, Transferred] = {}
    warnings: list[str] = []
    asked: dict[str, Asked] = {}  # By pending id, as are `decided` and `decisions`.
    decided: dict[str, Decided] = {}
    decisions: dict[str, Decision]
    edits: dict[str, ToolCall] = {}  # By key, the calls as people changed them.
    awaited: dict[str, Awaited] = {}  # The waits with no result, oldest first.
    steered: dict[str, tuple[str, ...]] = {}
    patches: dict[str, dict[str, bool]] = {}  # By name, and by the position that follows.
    effects: Effects
    # By agent, the state keys that work under it wrote in the session's earlier runs.
    earlier_writes: dict[str, set[str]] = {}
    wrote: dict[str, tuple[Write, ...]] = {}  # By the key of the verb that follows them.
    forks: dict[str, list[Forked]] = {}  # By the key of the first branch.
    settled: Settled | None = None
    clashed: set[str] = set()  # Keys whose branches' changes `apply_run` could not merge.
    partial_writes: dict[str, Write] = {}  # Those of unfinished agents, in format 1.
    admitted: bool
    checks: set[str] = set()  # The keys of guards' checks.
    amended: dict[int, Record] = {}  # By the index in `records` of what each replaces.
    owes_erasure: bool = False  # Whether stored rows may hold what has been amended.
    holds_temp: bool  # Whether stored rows may hold `temp:` values.
    counted: tuple[int, int] = (0, 0)  # The `LiveEvents.counted` of its last stop in this process.
    _cut_results: dict[str, Any] = {}
    _searched: int = 0  # How many of `records` have been searched for cut results.
    _stopped_at: set[str] = set()  # The waits at which it stopped since it last began.
    _cancelled_live: bool = False
    _usage: Usage = UNUSED
    _summed: int = 0

    @classmethod
    def of(cls, start: RunStart) -> RunLog:
        """The log of a run that has only its first record."""
        effects = Effects(start.salt + start.run_id)
        return cls(
            id=start.run_id,
            start=start,
            records=[start],
            done=effects.done,
            decisions=effects.decisions,
            effects=effects,
            admitted=not start.held,
            holds_temp=holds_temp(start),
        )

    def __repr__(self) -> str:
        return f"RunLog({self.id!r})"

    def add(self, record: Record) -> None:
        self.records.append(record)
        if type(record) is Done:
            self.done[record.key] = record
            for change in record.changes:
                if type(change) is Write and change.key.startswith(TEMP):
                    self.holds_temp = True
            if self.awaited:
                self.awaited.pop(record.key, None)
            if self.partial_writes:
                self._forget_partial(record.changes)
            if record.failure or record.unseen:
                self.effects.add(record)
        elif type(record) is Called:
            self.called[record.key] = record
        elif type(record) is Requested:
            self.requests.append(record)
        else:
            self._add_less_common(record)

    def _add_less_common(self, record: Record) -> None:
        self.holds_temp |= holds_temp(record)
        match record:
            case Invoked():
                self.invoked[record.key] = record
            case RunStop():
                self._cancelled_live = record.status == "cancelled" and self.stop is None
                self.stop, self.status, self.seconds = record, record.status, record.seconds
                if record.status == "ok":
                    self.admitted = True
                else:
                    self.partial_writes |= {c.key: c for c in record.changes if type(c) is Write}
            case Exited(status="paused") if record.key in self.awaited:
                self._stopped_at.add(record.key)
            case Attempt() | Exited() | Discarded():
                self.effects.add(record)
            case MadeByOriginal():
                self.effects.add_original(record.attempt)
            case Asked():
                self.asked[record.pending.id] = record
            case Decided():
                self.decided[record.id], self.decisions[record.id] = record, record.decision
                if isinstance(record.decision, Allow) and record.decision.arguments is not None:
                    self._note_edit(self.asked[record.id], record.decision.arguments)
            case Withdrawn():
                self._stopped_at.update(self.awaited)  # Replay was cut short before some of them.
                for id in record.ids:
                    del self.decided[id], self.decisions[id]
                    if id in self.asked:
                        self.edits.pop(self.asked[id].key, None)
            case Awaited():
                self.awaited[record.key] = record
            case Steered():
                self.steered[record.key] = record.items
            case Patched():
                self.patches.setdefault(record.name, {})[record.before] = record.is_new
            case Transferred():
                self.transfers[record.key] = record
            case WarningRecord():
                self.warnings.append(f"{record.agent}: {record.text}")
            case Wrote():
                self.wrote[record.before] = record.writes
                self._forget_partial(record.writes)
            case Forked():
                self.forks.setdefault(record.first, []).append(record)
                self._forget_partial(record.writes)
            case Settled():
                self.settled = record
            case Checking():
                self.checks.add(record.key)
            case Admitted():
                self.admitted = True
            case Amended():
                self._amend(record)
            case Resumed():
                self.owes_erasure &= self.stop is None
                self.stop, self.status, self._stopped_at = None, "running", set()
                self.resumes.append(record)

    def _amend(self, amendment: Amended) -> None:
        index, new = amendment.index, amendment.record
        old, self.amended[index] = self.amended.get(index, self.records[index]), new
        if amendment.erases:
            self.records[index], self.owes_erasure = new, True
        indexes: list[dict[str, Any]] = [self.done, self.called, self.invoked]
        for by_key in indexes if hasattr(new, "key") else ():
            if by_key.get(new.key) is old:
                by_key[new.key] = new
        match old:
            case RunStart():
                self.start = new
            case Asked():
                self.asked[new.pending.id] = new
            case Decided():
                self.decided[old.id], self.decisions[old.id] = new, new.decision
            case Wrote() if self.wrote[old.before] is old.writes:
                self.wrote[old.before] = new.writes
            case Forked():
                self.forks[old.first] = [new if f is old else f for f in self.forks[old.first]]

    def erased_records(self) -> list[Record]:
        """The records before the last amendment, as the store is to keep them."""
        last = max(index for index, record in enumerate(self.records) if type(record) is Amended)
        return [
            record.replace(record=self.amended[record.index]) if type(record) is Amended else record
            for record in self.records[:last]
        ]

    @property
    def withholds(self) -> bool:
        """Whether a filter has taken back some of what was said, or has yet to judge it."""
        unjudged = (key for key, called in self.called.items() if called.held)
        is_judged = self.admitted and all(map(self.is_closed, unjudged))
        is_checked = self.checks <= self.done.keys()
        return not (is_judged and is_checked) or self.has_erased

    @property
    def has_erased(self) -> bool:
        return bool(self.amended) and any(type(r) is Amended and r.erases for r in self.records)

    def has_begun_on(self, item_id: str) -> bool:
        """Whether a guard or filter has worked on a steering message, so that replay needs it."""
        firsts = {child_key(key, 0) for key, ids in self.steered.items() if item_id in ids}
        return not (self.over or firsts.isdisjoint([*self.checks, *self.operations()]))

    def is_checking(self, key: str) -> bool:
        """Whether `key` is a guard's check, or lies below one."""
        return bool(self.checks) and not self.checks.isdisjoint([key, *ancestors(key)])

    def _note_edit(self, asked: Asked, arguments: dict[str, Any]) -> None:
        """The person saw values that validators and filters had made. One that they left alone
        goes back to the model's own, or it would be converted twice.
        """
        call = next(r.call for r in self.records if type(r) is Invoked and r.key == asked.key)
        shown = asked.pending.arguments or {}
        kept = {
            k: v
            for k, v in call.arguments.items()
            if k in arguments and same(arguments[k], shown.get(k, ...))
        }
        self.edits[asked.key] = call.replace(arguments=arguments | kept)

    @property
    def cut_results(self) -> dict[str, Any]:
        """By call id, the session's tool results of which the conversation has only the start."""
        for done in self.records[self._searched :]:
            if type(done) is Done and done.operation.kind == "tool" and not done.failure:
                whole = stored_result(done).output
                if whole is not None and as_text(whole) != (said := last_message(done)).text:
                    self._cut_results[said.call_id] = whole
        self._searched = len(self.records)
        return self._cut_results

    def media(self, key: str) -> tuple[Media, ...]:
        """The files that the finished verb at `key` made, itself or through others."""
        found = [self.done[key]] if key in self.done else []
        for done in found:
            keys = [child_key(done.key, change) for change in done.changes if type(change) is int]
            found += [self.done[child] for child in keys if child in self.done]
        return media_in(found)

    @property
    def message(self) -> str:
        """The user's message as it may be shown."""
        return self.start.message if self.admitted else WITHHELD

    @property
    def cut_short(self) -> dict[str, Message]:
        return self.stop.cut_short if self.stop else {}

    @property
    def over(self) -> bool:
        """Whether the run has ended for good, so that no resume continues it."""
        return self.status in ("ok", "cancelled", "blocked")

    @property
    def is_suspended(self) -> bool:
        """Whether it stopped for a decision, a signal or a time."""
        return self.status in ("paused", "waiting")

    @property
    def was_cut_short(self) -> bool:
        """Whether its process died or closed, given that the run is not live."""
        stop = self.stop
        # A stop with no error is that of a closed event loop. Any other, someone meant.
        return stop is None or (stop.status == "interrupted" and not _is_meant(stop))

    def refusal_of(self, request_id: str) -> Failure | None:
        """Why replay refused the edited arguments that a request brought, if it did."""
        is_own = False
        for record in self.records:
            if isinstance(record, Decided | Resumed):
                is_own |= record.request_id == request_id
            elif is_own and isinstance(record, Withdrawn | RunStop):
                return record.failure if isinstance(record, Withdrawn) else None
        return None

    @property
    def limits(self) -> dict[str, Any]:
        """The limits that its resumes changed."""
        return {name: value for resume in self.resumes for name, value in resume.limits.items()}

    @property
    def usage(self) -> Usage:
        if self._summed < len(self.requests):
            self._usage += total(request.usage for request in self.requests[self._summed :])
            self._summed = len(self.requests)
        return self._usage

    @property
    def last_call(self) -> Done | None:
        """The record of the agent that gave the run's reply, if the run is "ok" and has one."""
        if self.stop is None or self.stop.status != "ok":
            return None
        calls = [change for change in self.stop.changes if type(change) is int]
        return self.done[str(max(calls))] if calls else None

    @property
    def reply(self) -> Reply:
        """The run's reply as it is stored, with its output as plain data."""
        if self.stop and self.stop.status == "blocked":
            return Reply(self.stop.reply, agent=self.start.agent)
        return stored_reply(done) if (done := self.last_call) else Reply()

    def steps(self) -> dict[str, StepLog]:
        """The call tree by key, in declared order, which timing does not change."""
        return steps_of(self.records, self.decisions)

    def pending(self) -> list[Pending]:
        """What awaits a decision, in declared order. While a run is live, effects under way do.

        Cancelling voids them all, but for the effects that were under way at that moment.
        """
        if self.over and not self._cancelled_live:
            return []
        found = [] if self.over else [(asked.key, asked.pending) for asked in self.asked.values()]
        for key in self.effects.attempts.keys() - self.done.keys():
            if doubt := self.effects.doubt(key):
                found.append((key, doubt))
        return [
            pending.replace(arguments=copy_json(pending.arguments))
            for key, pending in sorted(found, key=lambda pair: key_order(pair[0]))
            if pending.id not in self.decisions and not self.is_closed(key)
        ]

    def unused_decisions(self) -> dict[str, str]:
        """People's decisions that nothing has come of yet: the key of each, by its pending id."""
        keys = {id: asked.key for id, asked in self.asked.items()}
        keys |= {item.id: k for k in self.effects.attempts if (item := self.effects.doubt(k))}
        unused: dict[str, str] = {}
        for record in self.records if self.decided else ():
            if type(record) is Decided and record.source == "person" and record.id in keys:
                unused[keys[record.id]] = record.id
            elif unused and isinstance(record, Attempt | Called | Asked | Done):
                for key in (record.key, *ancestors(record.key)):
                    unused.pop(key, None)
        return {id: k for k, id in unused.items() if id in self.decided and not self.is_closed(k)}

    def open_waits(self) -> dict[str, Wait]:
        """What the run waits for, by key, oldest first. A failure or a stop ends the waiting."""
        if not (self.awaited and (self.is_suspended or self.was_cut_short)):
            return {}
        # Changed code may stop above a wait, which would then be due for ever.
        keys = [key for key in self.awaited if key in self._stopped_at or not self.is_suspended]
        return {key: self.awaited[key].wait for key in keys if not self.is_closed(key)}

    def waits(self) -> list[Wait]:
        """The open waits, in declared order."""
        found = self.open_waits()
        return [found[key] for key in sorted(found, key=key_order)] if found else []

    def is_closed(self, key: str) -> bool:
        """Whether `key`, or a position above it, has finished. Replay then never gets there."""
        return key in self.done or any(above in self.done for above in ancestors(key))

    def operations(self) -> dict[str, Operation]:
        """What a resume must ask for at each key, as it has a result, an effect or a wait."""
        records: list[Called | Attempt | Asked | Awaited | Done] = [*self.called.values()]
        records += [
            a for tries in self.effects.attempts.values() for a in tries if not a.idempotent
        ]
        records += [*self.asked.values(), *self.awaited.values(), *self.done.values()]
        return {record.key: record.operation for record in records}

    def copy(self) -> RunLog:
        """The same records, with its own copy of what `hand_over` lets a later run change."""
        other = copy.copy(self)
        other.earlier_writes = {name: keys.copy() for name, keys in self.earlier_writes.items()}
        other._cut_results = self._cut_results.copy()
        return other

    def hand_over(self, later: RunLog) -> None:
        """Tell the next run of earlier writes, cut results, and effects that nobody saw end."""
        later.earlier_writes, later._cut_results = self.earlier_writes, self.cut_results
        made = [(key, done.changes) for key, done in self.done.items()]
        made += [(before.rpartition(".")[0], writes) for before, writes in self.wrote.items()]
        for key, changes in made:
            if keys := {change.key for change in changes if isinstance(change, Write)}:
                for called in filter(None, map(self.called.get, [key, *ancestors(key)])):
                    later.earlier_writes.setdefault(called.operation.name, set()).update(keys)
        if self.effects.attempts or self.effects.unseen:
            private = {key for key, called in self.called.items() if called.private}
            self.effects.hand_over(
                later.effects, (private | self.invoked.keys()) - self.done.keys()
            )

    def as_run(self, message: Message) -> Message:
        """`message` with the arguments that people gave in place of a model's."""
        edited = {call.id: call for call in self.edits.values() if call.id}
        return message.replace(tool_calls=tuple(edited.get(c.id, c) for c in message.tool_calls))

    def _forget_partial(self, changes: Iterable[Change]) -> None:
        """A key that finished work has written no longer has a partial write."""
        for change in changes:
            if isinstance(change, Write) and change.how != "update":
                self.partial_writes.pop(change.key, None)


def _is_meant(stop: RunStop) -> bool:
    return bool(stop.error) and not (stop.failure and stop.failure.code == SHUTDOWN)
