"""What the journal says about one run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from retinue.kernel.journal.records import (
    Asked,
    Attempt,
    Called,
    Decided,
    Done,
    Effect,
    Record,
    Requested,
    Resumed,
    RunStart,
    RunStop,
    Status,
    Transferred,
    Write,
    child_key,
    key_order,
)
from retinue.kernel.journal.requests import Requests
from retinue.kernel.journal.state import BranchState
from retinue.kernel.types.jsonable import digest
from retinue.kernel.types.messages import UNUSED, Message, Usage, total
from retinue.kernel.types.pending import Decision, Pending


def unstored(record: Record) -> None:
    """The store of a turn that is only read."""


class RunLog(Struct, eq=False):
    """The records of one run, over all its resumes, indexed for replay."""

    start: RunStart
    requests: Requests
    store: Callable[[Record], None] = unstored  # Its writer's, if any.
    stop: RunStop | None = None
    limits: dict[str, Any] = {}  # Those that a resume changed.
    seconds: float = 0.0
    spent: list[Any] = []  # Each model call as three items: agent, model, usage.
    done: dict[str, Done] = {}
    called: dict[str, Called] = {}
    attempts: dict[str, list[Attempt]] = {}
    asked: dict[str, Asked] = {}  # By pending id.
    decisions: dict[str, Decision] = {}
    transfers: dict[str, Transferred] = {}
    loose: dict[str, Write] = {}  # What unfinished agents had written at past stops.
    _usage: Usage = UNUSED
    _summed: int = 0  # How much of `spent` that covers.

    def add(self, record: Record) -> None:
        """Store and index `record`. For the three that every agent makes, the kernel does so."""
        self.store(record)
        if type(record) is Done:
            self.done[record.key] = record
            if self.loose:
                self.tie(record.effects)
        elif type(record) is Called:
            self.called[record.key] = record
        elif type(record) is Requested:
            self.spent += record.agent, self.requests.latest.model, record.usage
        elif type(record) is RunStop:
            self.stop, self.seconds = record, record.seconds
            if record.status != "ok":
                self.loose.update((e.key, e) for e in record.effects if isinstance(e, Write))
        elif type(record) is Attempt:
            self.attempts.setdefault(record.key, []).append(record)
        elif type(record) is Asked:
            self.asked[record.pending.id] = record
        elif type(record) is Decided:
            self.decisions[record.id] = record.decision
        elif type(record) is Transferred:
            self.transfers[record.key] = record
        elif type(record) is Resumed:
            self.stop, self.limits = None, self.limits | record.limits

    def tie(self, effects: Iterable[Effect]) -> None:
        """Those of `loose` that `effects` write are in a record now."""
        for effect in effects:
            if isinstance(effect, Write) and effect.how != "update":
                self.loose.pop(effect.key, None)

    @property
    def seen(self) -> dict[str, str]:
        """`what` stands at each key that has a record."""
        records: list[Called | Attempt | Asked | Done] = [*self.called.values()]
        records += [attempts[0] for attempts in self.attempts.values()]
        records += [*self.asked.values(), *self.done.values()]
        return {record.key: record.what for record in records}

    @property
    def usage(self) -> Usage:
        if self._summed < len(self.spent):
            self._usage = total([self._usage, *self.spent[self._summed + 2 :: 3]])
            self._summed = len(self.spent)
        return self._usage

    @property
    def trail(self) -> list[str]:
        """Who asked a model last, to show a loop."""
        return self.spent[-3 * 64 :: 3]

    @property
    def status(self) -> Status:
        """How the run stopped. It stays "running" if its process died."""
        return self.stop.status if self.stop else "running"

    @property
    def over(self) -> bool:
        return self.stop is not None and self.stop.status in ("ok", "cancelled")

    def pending_id(self, key: str, slot: str) -> str:
        return digest([self.start.salt + self.start.run_id, key, slot])

    def doubt(self, key: str) -> Pending | None:
        """The question about the last attempt at `key`, if there was one."""
        attempts = self.attempts.get(key)
        if not attempts:
            return None
        last = attempts[-1]
        prompt = f"{last.tool} was started and has no recorded result. Did it take effect?"
        pending_id = self.pending_id(key, f"attempt {len(attempts)}")
        about = last.tool, last.arguments, last.idempotency_key
        return Pending(pending_id, "in_doubt", last.path[-1], last.path, prompt, *about)

    def pending(self) -> list[Pending]:
        """What awaits a decision, in declared order. While a run is live, steps under way do."""
        if self.over:
            return []
        found = [(asked.key, asked.pending) for asked in self.asked.values()]
        found += [(key, doubt) for key in self.attempts if (doubt := self.doubt(key))]
        found.sort(key=lambda pair: key_order(pair[0]))
        return [p for key, p in found if p.id not in self.decisions and not self._closed(key)]

    def _closed(self, key: str) -> bool:
        """Whether `key`, or a place above it, has its record. Replay then never gets there."""
        while key and key not in self.done:
            key = key.rpartition(".")[0]
        return bool(key)

    def apply(
        self, key: str, effects: Iterable[Effect], scope: BranchState, said: list[Message] | None
    ) -> None:
        """Repeat the effects of the record at `key`. With no `said`, its messages are private."""
        for effect in effects:
            if isinstance(effect, int):
                child = self.done.get(child_key(key, effect))
                if child is not None:
                    self.apply(child.key, child.effects, scope, None if child.private else said)
            elif isinstance(effect, Write):
                scope.apply(effect)
            elif said is not None:
                said.append(effect)

    def salvage(self, scope: BranchState, said: list[Message]) -> None:
        """Apply all the finished work of a run that did not finish, then its loose writes."""
        covered = hidden = "-"
        for key in sorted(self.seen, key=key_order):
            if key.startswith(covered):
                continue
            private = key.startswith(hidden)
            if done := self.done.get(key):
                self.apply(key, done.effects, scope, None if private or done.private else said)
                covered = key + "."
            elif not private and key in self.called and self.called[key].private:
                hidden = key + "."
        self.apply("", self.loose.values(), scope, said)
