"""The one function from records to events, for a live run and a stored one alike."""

from __future__ import annotations

from collections.abc import Iterator

from retinue.kernel.journal.history import copies
from retinue.kernel.journal.records import (
    Asked,
    Called,
    Checking,
    Done,
    Exited,
    Invoked,
    Record,
    Reentered,
    Requested,
    Resumed,
    RunStart,
    RunStop,
    Transferred,
    WarningRecord,
    is_within,
)
from retinue.kernel.journal.results import last_message, stored_reply, tool_result
from retinue.kernel.journal.run_log import RunLog
from retinue.kernel.journal.steps import status_of
from retinue.kernel.journal.withheld import Withheld
from retinue.kernel.types import events
from retinue.kernel.types.events import Event, Status, StepStatus
from retinue.kernel.types.jsonable import copy_json
from retinue.kernel.types.messages import UNUSED, Usage
from retinue.kernel.types.pending import Pending

NO_RUN = RunStart("", "", 0)


class EventProjector:
    """Give it a session's records in order, from the start of any run.

    Every reader gets the same events, and the same `seq`, which counts from 1 over the session.
    """

    def __init__(self) -> None:
        self.seq = 0
        self._withheld: Withheld | None = None
        self._begin(NO_RUN)
        self._is_live = False

    def add(self, record: Record) -> list[tuple[str, Event]]:
        """The events that `record` stands for, each with the id of its run."""
        ended = self.close() if type(record) in (RunStart, Resumed) else []
        if type(record) is RunStart:
            self._begin(record)
        else:
            self._run.add(record)
            if type(record) is Checking or (type(record) is Called and record.held):
                self._withheld = self._withheld or Withheld(self._run)
        return ended + self._numbered(self._events(record))

    def close(self) -> list[tuple[str, Event]]:
        """The events that end a run whose process died, once something else follows it."""
        return self._numbered(self._end("interrupted")) if self._is_live else []

    def _begin(self, start: RunStart) -> None:
        self.seq = max(self.seq, start.seq)
        self._run = RunLog.of(start)
        self._withheld = Withheld(self._run) if start.held else None
        self._paths: dict[str, tuple[str, ...]] = {"": ()}
        self._running: dict[str, None] = {}  # The agents that have started and not ended.
        self._answers: dict[str, tuple[str, Usage]] = {}  # By the key of the model call.
        self._announced: set[str] = set()  # The pending ids since the run last began.

    def _numbered(self, made: Iterator[Event]) -> list[tuple[str, Event]]:
        numbered = []
        for event in self._withheld.sift(made) if self._withheld else made:
            event.seq = self.seq = self.seq + 1
            numbered.append((self._run.id, event))
        return numbered

    def _events(self, record: Record) -> Iterator[Event]:
        run = self._run
        match record:
            case Done():
                yield from self._finished(record)
            case Called():
                above = self._path(record.key)
                self._paths[record.key] = (*above, *record.above, record.operation.name)
                yield self._start(record)
            case Requested():
                _, usage = self._answers.get(record.key, ("", None))
                self._answers[record.key] = (
                    record.model,
                    usage + record.usage if usage else record.usage,
                )
            case Invoked(call=call):
                called = events.ToolCalled(call.name, copy_json(call.arguments), call.id)
                yield self._at(record.key, called)
            case RunStart() | Resumed():
                self._is_live, self._announced = True, set()
                start, resumed = run.start, isinstance(record, Resumed)
                yield events.RunStarted(
                    start.run_id, run.message, resumed, start.task_id, agent=start.agent
                )
                yield from (self._start(c) for c in run.called.values() if not run.is_closed(c.key))
            case Reentered(key=branch):
                for key, began in run.called.items():
                    if is_within(key, branch) and not run.is_closed(key):
                        yield self._start(began)
            case RunStop():
                yield from self._end(record.status)
            case Exited():
                yield from self._exited(record)
            case Transferred():
                yield self._at(record.key, events.Transfer(record.target))
            case Asked():
                yield from self._waiting(record.key, record.pending)
            case WarningRecord():
                yield self._at(record.key, events.Warned(record.text))

    def _start(self, called: Called) -> Event:
        self._running[called.key] = None
        return self._at(called.key, events.AgentStart(called.message, called.parallel))

    def _finished(self, done: Done) -> Iterator[Event]:
        kind = done.operation.kind
        if done.failure or kind == "call":
            yield from self._end_below(done.key, "cancelled")
        if done.key in self._running:
            del self._running[done.key]
            end = events.AgentEnd(status=status_of(done))
            if not done.failure:
                reply = stored_reply(done)
                end.text, end.gathered = reply.text, reply.said
            yield self._at(done.key, end)
        elif kind == "model" and not done.failure:
            answer, (model, usage) = last_message(done), self._answers.pop(done.key, ("", UNUSED))
            calls = copies(answer.tool_calls)
            ended = events.ModelEnd(answer.text, calls, usage, model, done.private)
            yield self._at(done.key, ended)
        elif kind == "tool" and not done.failure:
            result, call_id = tool_result(done), last_message(done).call_id
            executed = events.ToolExecuted(
                done.operation.name, result.text, result.output, result.is_error, call_id
            )
            yield self._at(done.key, executed)

    def _exited(self, exited: Exited) -> Iterator[Event]:
        run, key = self._run, exited.key
        self._answers.pop(key, None)
        if exited.status == "paused":
            for asked in run.asked.values():
                if asked.key == key:
                    yield from self._waiting(key, asked.pending)
            if doubt := run.effects.doubt(key):
                yield from self._waiting(key, doubt)
        if key in self._running:
            yield from self._end_below(key, "cancelled")
            del self._running[key]
            yield self._at(key, events.AgentEnd(status=exited.status))

    def _waiting(self, key: str, pending: Pending) -> Iterator[Event]:
        if pending.id not in self._announced and pending.id not in self._run.decisions:
            self._announced.add(pending.id)
            own = pending.replace(arguments=copy_json(pending.arguments))
            yield events.Waiting(own, agent=pending.agent, path=pending.path, key=key)

    def _end_below(self, key: str, status: StepStatus) -> Iterator[Event]:
        """End the agents below `key` that began before a resume, and were not reached again."""
        while self._running and (last := next(reversed(self._running))).startswith(f"{key}."):
            del self._running[last]
            yield self._at(last, events.AgentEnd(status=status))

    def _end(self, status: Status) -> Iterator[Event]:
        run, stop = self._run, self._run.stop
        for pending in run.pending() if stop else ():
            yield from self._waiting("", pending)
        ending: StepStatus = "failed" if status == "failed" else "cancelled"
        ending = "paused" if run.is_suspended else ending
        while self._running:
            yield self._at(self._running.popitem()[0], events.AgentEnd(status=ending))
        self._is_live = False
        error, code = (stop.error, stop.failure.code) if stop and stop.failure else ("", "")
        yield events.RunEnded(run.id, status, run.reply.text, error, code, agent=run.start.agent)

    def _at(self, key: str, event: Event) -> Event:
        event.key, event.path = key, self._path(key)
        event.agent = event.path[-1] if event.path else ""
        return event

    def _path(self, key: str) -> tuple[str, ...]:
        while key not in self._paths:
            key = key.rpartition(".")[0]
        return self._paths[key]


def count_events(run: RunLog) -> int:
    """How many events the session has had, if nothing more is added to `run`."""
    if run.counted[0] == len(run.records) and not run.amended:
        return run.counted[1]
    projector = EventProjector()
    for record in run.records:
        projector.add(record)
    projector.close()
    return projector.seq
