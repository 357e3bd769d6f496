"""The one way to read a session: its runs, their steps and their events."""

from __future__ import annotations

import asyncio
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from msgspec import Struct

from retinue.kernel.journal.changes import apply_run
from retinue.kernel.journal.codec import Codec, Row, reading, starts_run
from retinue.kernel.journal.journal import Journal
from retinue.kernel.journal.patches import MISSING
from retinue.kernel.journal.projection import EventProjector
from retinue.kernel.journal.records import Record, Requested, RunStart, Seed, Write
from retinue.kernel.journal.run_log import RunLog
from retinue.kernel.journal.state import BranchState
from retinue.kernel.journal.steps import StepLog
from retinue.kernel.types.events import Event
from retinue.kernel.types.frozen import thaw
from retinue.kernel.types.messages import Message, ModelRequest

# The fewest runs between two checkpoints, and the most checkpoints that a session keeps.
MIN_STRIDE, MAX_CHECKPOINTS = 16, 64
MAX_DECODED = 256  # Rows.


class RunInContext(Struct, kw_only=True):
    """A run, with what only the runs before it can tell.

    `state` and `messages` are as it began, with the caller's state and message, and the shared
    keys that it read. `requests` are
    what its models were sent, by key: usually one, but a filter or a resume may ask again.
    """

    run: RunLog
    state: dict[str, Any]
    messages: list[Message]
    requests: dict[str, list[ModelRequest]] = {}

    def whole_steps(self) -> dict[str, StepLog]:
        """The run's steps, with each patch or addition among their writes as the value it left."""
        whole: dict[int, Write] = {}

        class NotingState(BranchState):
            def apply(self, write: Write) -> None:
                super().apply(write)
                if write.how in ("patch", "replace", "add"):
                    gone = (value := self.get(write.key)) is MISSING
                    whole[id(write)] = (
                        Write(write.key, None, "delete") if gone else Write(write.key, value)
                    )

        apply_run(self.run, NotingState(self.state, borrowed=True), [])
        steps = self.run.steps()
        for step in steps.values():
            step.writes = [whole.get(id(write), write) for write in step.writes]
        return steps


class RememberingCodec(Codec):
    """One request reads a session's latest rows several times, and needs them decoded once."""

    def __init__(self, rows: Sequence[Row], known: dict[int, tuple[Row, Sequence[Record]]]) -> None:
        super().__init__(rows)
        self.known = known

    def decode(self, row: Row, number: int) -> Sequence[Record]:
        seen, records = self.known.get(number, (None, ()))
        if seen != row:  # A row of the latest run may have been rewritten.
            self.remember(row, number, records := super().decode(row, number))
        return records

    def remember(self, row: Row, number: int, records: Sequence[Record]) -> None:
        if len(self.known) >= MAX_DECODED:
            self.known.clear()
        self.known[number] = row, records


class SessionLog:
    """A session's rows, each decoded only when it is asked for. More can be added.

    Runs are numbered from 0, or from the end if negative.
    """

    def __init__(self, rows: Sequence[Row] = (), session_id: str = "") -> None:
        self.rows: list[Row] = []
        self.session_id = session_id
        self._codec = RememberingCodec(self.rows, {})
        self._starts: list[int] = []  # The first row of each run.
        # Copies share these two, which hold only what no later commit can change.
        self._ids: dict[int, str] = {}
        self._checkpoints: dict[int, Journal] = {}  # By how many runs each has folded.
        self.extend(rows)

    def copy(self) -> SessionLog:
        """A log that can grow apart from this one."""
        log = SessionLog(session_id=self.session_id)
        log.rows += self.rows
        log._codec.known = self._codec.known
        log._starts, log._ids, log._checkpoints = self._starts.copy(), self._ids, self._checkpoints
        return log

    def updated(self, start: int, rows: Sequence[Row]) -> SessionLog | None:
        """A copy with `rows` from `start` on, or None if they differ before the latest run."""
        latest = self._starts[-1]
        same, new = rows[: latest - start], rows[latest - start :]
        if list(same) != self.rows[start:latest] or not (new and starts_run(new[0])):
            return None
        log = self.copy()
        del log.rows[latest:], log._starts[-1]
        log.extend(new)
        return log

    def extend(self, rows: Sequence[Row]) -> None:
        self._starts += [n for n, row in enumerate(rows, len(self.rows)) if starts_run(row)]
        self.rows += rows

    def append(self, row: Row, record: Record) -> None:
        """Add a row whose record is at hand."""
        self._codec.remember(row, len(self.rows), (record,))
        self.extend([row])

    def __len__(self) -> int:
        """The number of runs."""
        return len(self._starts)

    def run(self, number: int = -1) -> RunLog:
        """One run. No other is decoded."""
        span = self.span(number)
        start, *records = self.records(span.start, span.stop)
        with reading(self.session_id, lambda: span.start + len(run.records) - 1):
            assert isinstance(start, RunStart)
            run = RunLog.of(start)
            for record in records:
                run.add(record)
        return run

    def runs(self, start: int = 0, stop: int | None = None) -> list[RunLog]:
        """A range of runs, as a slice would give it."""
        return [self.run(number) for number in range(len(self))[start:stop]]

    def start_of(self, number: int) -> RunStart:
        """The first record of a run, with its id and its message."""
        start = next(self.records(self._starts[number]))
        assert isinstance(start, RunStart)
        return start

    def find(self, run_id: str) -> int | None:
        """The number of the run with that id, looked for from the latest."""
        numbers, spelt = range(len(self))[::-1], f'"{run_id}"'.encode(errors="replace")
        # Most ids are spelt out in their run's first row, which spares decoding the others.
        rows = ((number, self.rows[self._starts[number]]) for number in numbers)
        likely = (number for number, row in rows if isinstance(row, bytes) and spelt in row)
        for number in chain(() if len(self._ids) >= len(self) - 1 else likely, numbers):
            if (self._ids.get(number) or self._id_of(number)) == run_id:
                return number
        return None

    def run_ids(self) -> list[str]:
        return [self._ids.get(number) or self._id_of(number) for number in range(len(self))]

    def _id_of(self, number: int) -> str:
        run_id = self.start_of(number).run_id
        if number < len(self) - 1:
            self._ids[number] = run_id
        return run_id

    def span(self, number: int) -> range:
        """The numbers of a run's rows."""
        number = range(len(self))[number]
        return range(self._starts[number], self.end_of(number))

    def end_of(self, number: int) -> int:
        """How many rows the session had before the run after `number`, which may be -1 for none."""
        return self._starts[number + 1] if number + 1 < len(self) else len(self.rows)

    def records(self, start: int = 0, stop: int | None = None) -> Iterator[Record]:
        """The records in a range of rows."""
        for number in range(len(self.rows))[start:stop]:
            with reading(self.session_id, lambda: number):  # noqa: B023
                records = self._codec.decode(self.rows[number], number)
            yield from records

    def first_state(self) -> dict[str, Any]:
        """The state that the session was created with."""
        seeds = [record for record in self.records(0, 1) if isinstance(record, Seed)]
        return {write.key: thaw(write.value) for seed in seeds for write in seed.writes}

    def first_row(self, after: int) -> int:
        """Where an `EventProjector` must start, to give the events that follow number `after`."""
        number = bisect_right(range(len(self)), after, key=lambda n: self.start_of(n).seq)
        return self._starts[number - 1] if number else 0

    def events(self, after: int = 0) -> Iterator[tuple[str, Event]]:
        """The events that follow number `after`, each with the id of its run."""
        projector = EventProjector()
        for row in range(self.first_row(after), len(self.rows)):
            yield from (pair for pair in self.project(projector, row) if pair[1].seq > after)

    def last_seq(self) -> int:
        """The number of the session's latest event."""
        projector = EventProjector()
        for row in self.span(-1) if len(self) else ():
            self.project(projector, row)
        return projector.seq

    def project(self, projector: EventProjector, row: int) -> list[tuple[str, Event]]:
        """The events of one row, from a projector that has had the rows before it in its run."""
        with reading(self.session_id, lambda: row):
            records = self._codec.decode(self.rows[row], row)
            return [pair for record in records for pair in projector.add(record)]

    async def journal(self, number: int | None = None) -> Journal:
        """The session folded up to the end of a run, by default the latest."""
        number = len(self) - 1 if number is None else range(len(self))[number]
        saved = self._checkpoints.copy()  # Another thread may add one.
        begun = max((runs for runs in saved if runs <= number), default=0)
        journal = saved[begun].copy() if begun else Journal(self.session_id)
        journal.codec = RememberingCodec(self.rows, self._codec.known)
        stride = MIN_STRIDE << (len(self) // (MIN_STRIDE * MAX_CHECKPOINTS)).bit_length()
        for runs in range(begun + 1, number + 1):
            if runs % stride == 0 or runs == len(self) - 1:
                await journal.read(self.rows[journal.rows : self._starts[runs]])
                self._checkpoints[runs] = journal.copy()
                await asyncio.sleep(0)
        for runs in saved:
            if runs % stride and runs < len(self) - 1 == number:
                self._checkpoints.pop(runs, None)
        await journal.read(self.rows[journal.rows : self.end_of(number)])
        return journal

    def in_context(self, start: int = 0, stop: int | None = None) -> Iterator[RunInContext]:
        """A range of runs with their state and requests. The runs before them are decoded too."""
        wanted, journal = range(len(self))[start:stop], Journal(self.session_id)
        for record in self.records(0, self._starts[0] if wanted else 0):
            journal.add(record)
        for number in range(wanted.stop if wanted else 0):
            span, found = self.span(number), None
            for record in self.records(span.start, span.stop):
                with reading(self.session_id, lambda: span.start):  # noqa: B023
                    journal.add(record)
                if number in wanted and journal.run and isinstance(record, RunStart):
                    state, messages = journal.values, journal.messages
                    found = RunInContext(run=journal.run, state=state, messages=messages)
                elif found and isinstance(record, Requested):
                    request = journal.requests.rebuild(record, as_sent=False)
                    if not record.rendered:
                        turns = journal.views.render(record.agent, request.messages)
                        request = request.replace(messages=turns)
                    found.requests.setdefault(record.key, []).append(request)
            if found:
                read = {k: v for k, v in journal.shared.values.items() if v is not MISSING}
                found.state = read | found.state
                yield found
