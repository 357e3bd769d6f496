"""A session's runs as the Studio shows them, read from the journal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from retinue.kernel import (
    HIDDEN,
    BranchState,
    Done,
    Journal,
    Message,
    Record,
    Reply,
    Requested,
    RunLog,
    RunStart,
    ToolCall,
    Usage,
    as_text,
    difference,
    digest,
    key_order,
    visible,
)

PREVIEW = 120  # Characters of a result that a row holds. Its step has all of it.
KINDS = {"call": "agent", "ask": "question"}


class TreeRow(Struct, omit_defaults=True):
    """A call or step in a run's tree. Times are ms of running time, and usage includes what is
    below it. Two rows with the same `mark` did the same thing with the same outcome.
    """

    key: str
    kind: str
    name: str
    status: str
    depth: int
    text: str = ""
    mark: str = ""
    parallel: bool = False
    began: int | None = None
    ended: int | None = None
    usage: Usage = Usage()


@dataclass
class RunView:
    """One run: `records[start:end]` of its session. `state` is as it found it."""

    records: Sequence[Record]
    turn: RunLog
    start: int
    state: dict[str, Any]
    end: int = 0
    status: str = ""
    models: dict[str, tuple[str, Usage]] = field(default_factory=dict)  # By key.

    @property
    def reply(self) -> Reply:
        stop = self.turn.stop
        if stop is None or stop.status != "ok":
            return Reply()
        return _reply(self.turn.done[str(max(e for e in stop.effects if isinstance(e, int)))])

    def summary(self) -> dict[str, Any]:
        turn = self.turn
        return {
            "id": turn.start.run_id,
            "agent": turn.start.agent,
            "message": turn.start.message,
            "status": self.status,
            "ms": max([round(turn.seconds * 1000), *(done.ended for done in turn.done.values())]),
            "usage": turn.usage,
            "reply": self.reply.text,
            "error": turn.stop.error if turn.stop else "",
            "decisions": turn.decisions,
        }

    def rows(self) -> list[TreeRow]:
        """The call tree, in declared order. A branch is no row: its agent is marked instead."""
        whats = self.turn.seen | dict.fromkeys(self.models, "model")
        keys = [key for key, what in whats.items() if _kind(what) not in ("branch", "timeout")]
        rows: dict[str, TreeRow] = {}
        parents: list[tuple[TreeRow, TreeRow]] = []
        for key in sorted(keys, key=key_order):
            parent = next((rows[above] for above in _above(key) if above in rows), None)
            rows[key] = self._row(key, whats[key], parent.depth + 1 if parent else 0)
            if parent:
                parents.append((parent, rows[key]))
        # An agent that was resumed knows only when it began again, and an unfinished one nothing.
        for parent, row in reversed(parents):
            parent.usage += row.usage
            parent.began = min(
                (t for t in (parent.began, row.began) if t is not None), default=None
            )
            parent.ended = max(
                (t for t in (parent.ended, row.ended) if t is not None), default=None
            )
        return list(rows.values())

    def step(self, key: str) -> dict[str, Any] | None:
        """All that is known of one row, or with no `key` of the run as a whole."""
        if not key:
            return self._whole()
        row = next((row for row in self.rows() if row.key == key), None)
        if row is None:
            return None
        turn, done = self.turn, self.turn.done.get(key)
        called = [turn.called[place] for place in [key, *_above(key)] if place in turn.called]
        said, scope = _said(done), BranchState({})
        turn.apply(key, done.effects if done else (), scope, None)
        facts: dict[str, Any] = {
            "row": row,
            "path": [name for call in reversed(called) for name in (*call.above, call.name)],
            "requests": list(self._requests(key)) if key in self.models else [],
            "writes": [write for write in scope.changes if not write.key.startswith(HIDDEN)],
            "asked": [
                {"pending": asked.pending, "decision": turn.decisions.get(pending_id)}
                for pending_id, asked in turn.asked.items()
                if asked.key == key
            ],
        }
        if row.kind == "agent":
            facts["message"] = called[0].message
        elif row.kind == "tool":
            facts["arguments"] = self._arguments(key, said)
        if done and done.failure:
            facts["error"] = f"{done.failure.type_name}: {done.failure.message}"
        elif done and row.kind == "agent":
            facts["reply"] = _reply(done).text
        elif said and row.kind in ("model", "tool"):
            facts["response"] = _shown(said)
        elif done:
            facts["result"] = done.result
        elif turn.stop and row.status == "failed":
            facts["error"] = turn.stop.error
        return facts

    def _whole(self) -> dict[str, Any]:
        scope = BranchState(self.state.copy())
        if self.turn.stop and self.status == "ok":
            self.turn.apply("", self.turn.stop.effects, scope, None)
        else:
            self.turn.salvage(scope, [])
        after = visible(scope.values)
        return {"writes": difference(visible(self.state), after), "state": after}

    def _row(self, key: str, what: str, depth: int) -> TreeRow:
        turn, done = self.turn, self.turn.done.get(key)
        row = TreeRow(key, _kind(what), _name(what), self.status, depth)
        if key in turn.called:
            row.name, row.parallel = turn.called[key].name, turn.called[key].parallel
        elif key in self.models:
            row.name, row.usage = self.models[key]
        outcome = ""
        if done:
            row.began, row.ended = done.began, done.ended
            row.status, outcome = _outcome(row.kind, done)
        elif any(above in turn.done for above in _above(key)):
            row.status = "cancelled"  # A timeout cut it short.
        row.text, row.mark = outcome[:PREVIEW], digest([what, row.status, outcome])
        return row

    def _requests(self, key: str) -> Iterator[dict[str, Any]]:
        """Usually one, but a filter may ask again. Each is built on those before it."""
        journal = Journal()
        for number, record in enumerate(self.records[: self.end]):
            journal.add(record)
            if number > self.start and isinstance(record, Requested) and record.key == key:
                request = journal.requests.rebuild(record)
                yield msgspec.to_builtins(request) | {"messages": [*map(_shown, request.messages)]}

    def _arguments(self, key: str, answer: Message | None) -> Any:
        """Those that the tool ran with, if they are stored, else those that the model gave."""
        if attempts := self.turn.attempts.get(key):
            return attempts[-1].arguments
        for message in filter(None, map(_said, self.turn.done.values() if answer else ())):
            for call in message.tool_calls:
                if answer and call.id == answer.call_id:
                    return call.arguments if call.raw is None else call.raw
        return None


def read_runs(records: Sequence[Record], *, live: bool) -> list[RunView]:
    """The runs in `records`. Unless the session is `live`, one that never stopped has crashed."""
    journal = Journal()
    runs: list[RunView] = []
    for number, record in enumerate(records):
        journal.add(record)
        if isinstance(record, RunStart) and journal.turn:
            runs.append(RunView(records, journal.turn, number, journal.values))
        elif isinstance(record, Requested):
            usage = runs[-1].models.get(record.key, ("", Usage()))[1] + record.usage
            runs[-1].models[record.key] = journal.requests.latest.model, usage
        if runs:
            runs[-1].end = number + 1
    for run in runs:
        unstopped = "interrupted" if run is not runs[-1] else "running" if live else "crashed"
        run.status = run.turn.status if run.turn.stop else unstopped
    return runs


def _outcome(kind: str, done: Done) -> tuple[str, str]:
    """How a call or step ended, and with what, as text."""
    if done.failure:
        return "failed", f"{done.failure.type_name}: {done.failure.message}"
    if kind == "agent":
        reply = _reply(done)
        return "ok", f"→ {reply.transfer}" if reply.transfer else reply.text
    if kind in ("model", "tool") and (said := _said(done)):
        text = " ".join(filter(None, [said.text, *map(_signature, said.tool_calls)]))
        return "failed" if said.is_error else "ok", text
    return "ok", "" if done.result is None else as_text(done.result)


def _signature(call: ToolCall) -> str:
    arguments = (f"{name}={msgspec.json.encode(v).decode()}" for name, v in call.arguments.items())
    return f"{call.name}({', '.join(arguments)})"


def _shown(message: Message) -> dict[str, Any]:
    """`message`, with each image or PDF by its label and not its megabytes."""
    shown: dict[str, Any] = msgspec.to_builtins(message.replace(media=()))
    return shown | {"media": [item.label for item in message.media]} if message.media else shown


def _said(done: Done | None) -> Message | None:
    last = done.effects[-1] if done and done.effects else None
    return last if isinstance(last, Message) else None


def _reply(done: Done) -> Reply:
    return msgspec.convert(done.result, Reply)


def _above(key: str) -> Iterator[str]:
    while key := key.rpartition(".")[0]:
        yield key


def _kind(what: str) -> str:
    verb = what.partition(" ")[0]
    return KINDS.get(verb, verb)


def _name(what: str) -> str:
    """What stands between a record's verb and the digest of its arguments."""
    verb, _, name = what.rsplit(" #", 1)[0].partition(" ")
    return name or _kind(verb)
