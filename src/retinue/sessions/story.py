"""A session's records, retold as the events that a live run gave."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from retinue.kernel import (
    Asked,
    Called,
    Done,
    Event,
    Journal,
    Message,
    Record,
    Reply,
    Requested,
    Resumed,
    RunStart,
    RunStop,
    Transferred,
    Usage,
    events,
)


class Story:
    """Give it each record in order. Every reader of a session gets the same events and `seq`."""

    def __init__(self) -> None:
        self.journal = Journal()
        self.seq = 0
        self.run_id = ""
        self._live = False
        self._paths: dict[str, tuple[str, ...]] = {"": ()}
        self._open: dict[str, Called] = {}  # The agents that have begun and not finished.
        self._answers: dict[str, tuple[str, Usage]] = {}
        self._asked: set[str] = set()
        self._text = ""

    def tell(self, record: Record) -> list[tuple[str, Event]]:
        """The events that `record` stands for, each with the id of its run."""
        told = []
        if self._live and isinstance(record, RunStart | Resumed):  # Its process died.
            told += [(self.run_id, event) for event in self._end("interrupted", "")]
        self.journal.add(record)
        told += [(self.run_id, event) for event in self._events(record)]
        for _, event in told:
            event.seq = self.seq = self.seq + 1
        return told

    def _events(self, record: Record) -> Iterator[Event]:
        match record:
            case RunStart():
                self.run_id, self._paths, self._open = record.run_id, {"": ()}, {}
                self._live, self._asked, self._text = True, set(), ""
                yield events.RunStarted(record.run_id, record.message, agent=record.agent)
            case Resumed() if turn := self.journal.turn:
                self._live, self._asked = True, set()
                start = turn.start
                yield events.RunStarted(start.run_id, start.message, True, agent=start.agent)
                yield from map(self._started, self._open.values())
            case RunStop():
                yield from self._end(record.status, record.error)
            case Called():
                self._paths[record.key] = (*self._path(record.key), *record.above, record.name)
                self._open[record.key] = record
                yield self._started(record)
            case Requested():
                self._answers[record.key] = self.journal.requests.latest.model, record.usage
            case Done():
                yield from self._finished(record)
            case Transferred():
                yield self._at(record.key, events.Transfer(record.target))
            case Asked():
                self._asked.add(record.pending.id)
                yield self._at(record.key, events.Waiting(record.pending))

    def _finished(self, done: Done) -> Iterator[Event]:
        said = done.effects[-1] if done.effects and not done.failure else None
        if done.key in self._open:
            below = [key for key in self._open if key.startswith(done.key + ".")]
            for key in reversed(below):  # Begun before a resume, and not reached again.
                yield self._at(self._open.pop(key).key, events.AgentEnd(status="cancelled"))
            del self._open[done.key]
            self._text = "" if done.failure else _reply(done).text
            yield self._at(done.key, events.AgentEnd(self._text, _status(done)))
        elif done.what == "model" and isinstance(said, Message):
            model, usage = self._answers.pop(done.key, ("", Usage()))
            yield self._at(done.key, events.ModelEnd(said.text, said.tool_calls, usage, model))
            for call in () if done.private else said.tool_calls:
                yield self._at(done.key, events.ToolCalled(call.name, call.arguments, call.id))
        elif done.what.startswith("tool ") and isinstance(said, Message):
            tool = done.what.removeprefix("tool ").rpartition(" #")[0]
            executed = events.ToolExecuted(tool, said.text, said.text, said.is_error, said.call_id)
            yield self._at(done.key, executed)

    def _end(self, status: str, error: str) -> Iterator[Event]:
        turn = self.journal.turn
        assert turn is not None
        for item in turn.pending() if turn.stop else ():
            if item.id not in self._asked:
                yield events.Waiting(item, agent=item.agent, path=item.path)
        ending = status if status in ("paused", "failed") else "cancelled"
        for key in reversed(self._open) if self._live else ():
            yield self._at(key, events.AgentEnd(status=ending))
        self._live = False
        text = self._text if status == "ok" else ""
        yield events.RunEnded(self.run_id, status, text, error, agent=turn.start.agent)

    def _started(self, called: Called) -> Event:
        return self._at(called.key, events.AgentStart(called.message, called.parallel))

    def _at(self, key: str, event: Event) -> Event:
        event.key, event.path = key, self._path(key)
        event.agent = event.path[-1] if event.path else ""
        return event

    def _path(self, key: str) -> tuple[str, ...]:
        while key not in self._paths:
            key = key.rpartition(".")[0]
        return self._paths[key]


def _status(done: Done) -> str:
    if done.failure is None:
        return "ok"
    return "cancelled" if done.failure.timed_out else "failed"


def _reply(done: Done) -> Reply:
    return done.result if type(done.result) is Reply else msgspec.convert(done.result, Reply)
