"""Every run that begins during a system test, those of the orchestrator's own pools included."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec import structs

from retinue.kernel import (
    Amended,
    BaseAgent,
    InvocationContext,
    Journal,
    Record,
    Requested,
    Requests,
    RunLog,
    RunStart,
    UsageError,
    count_events,
)
from retinue.runner.override import Override, intercepting
from retinue.sessions import Header, export
from retinue.sessions.tasks import parent_of
from retinue.sessions.writer import SessionWriter
from retinue.testing.function.host import FunctionHost
from retinue.testing.replay.filter import Replay
from retinue.testing.replay.guarded import guard_removed_text
from retinue.testing.replay.playback import ReplayMiss
from retinue.testing.replay.recording import INNER

# Names a run alike in every try of a test: a turn by its number, and an inner run by its message
# and the count of earlier runs with that message.
RunLabel = tuple[str | None, int]
Position = tuple[RunLabel, str]


@dataclass
class WatchedRun:
    """One run, over all its resumes. An `inner` one began after `calls_before` of the test's."""

    root: BaseAgent
    session_id: str
    start: RunStart
    log: RunLog
    inner: bool
    calls_before: int
    records: dict[int, Record] = field(default_factory=dict)  # As first added, by index in `log`.
    earlier_requests: Requests | None = None  # Those of its session, as it began.


class RunWatcher:
    """Notes each run in the test's session, and gives `override` to those of other runners too.

    Only a watcher that `exports` keeps the runs' records.
    """

    def __init__(self, session_id: str, host: FunctionHost | None, override: Override) -> None:
        self.exports = False
        self.session_id = session_id
        self.host = host
        self.override = override
        self.foreign: Any = None  # The `ForeignCrew` of a plain function.
        self._runs: dict[RunLabel, WatchedRun] = {}
        self._labels: dict[tuple[str, str], RunLabel] = {}  # By the ids of session and run.
        self._messages: Counter[str] = Counter()  # Those of inner runs.
        self._lock = threading.Lock()  # Inner runs may begin in several threads at once.

    @property
    def runs(self) -> Sequence[WatchedRun]:
        return list(self._runs.values())  # A copy, since other threads may add more.

    def position(self, ctx: InvocationContext) -> Position:
        """Where a call is made, named alike in every try of the test."""
        return self._labels[ctx.session_id, ctx.run_id], ctx.key

    @contextmanager
    def watching(self) -> Iterator[None]:
        _active.append(self)
        try:
            with self.joined():
                yield
        finally:
            _active.remove(self)

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Meanwhile, the calling task's runs are this test's, even once the test has ended."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def intercept(self, root: BaseAgent, writer: SessionWriter) -> Override:
        # The test's own runner was given the filters, since a permission binds only that way.
        is_own = self.session_id in (writer.session_id, parent_of(writer.session_id))
        filters = () if is_own else self.override.filters
        return structs.replace(self.override, filters=filters, watch=partial(self._note, root))

    def _note(self, root: BaseAgent, journal: Journal, record: Record) -> None:
        assert journal.run is not None
        log, ids = journal.run, (journal.session_id, journal.run.id)
        if ids not in self._labels:
            with self._lock:
                inner, message = journal.session_id != self.session_id, log.start.message
                label: RunLabel = (None, len(journal.run_ids))
                calls = 0
                if inner:
                    label = (message, self._messages[message])
                    self._messages[message] += 1
                    calls = sum(len(run.log.called) for run in self.runs if not run.inner)
                self._runs[label] = WatchedRun(root, ids[0], log.start, log, inner, calls)
                self._labels[ids] = label
        run = self._runs[self._labels[ids]]
        run.log = log  # After a crash, the session has been read anew.
        if self.exports:
            run.records[len(log.records) - 1] = record
            run.earlier_requests = run.earlier_requests or journal.requests.copy()

    def export(self) -> str:
        """All that was seen as one exported session, with each inner run as a further turn."""
        records: list[Record] = []
        requests, events = Requests(), 0
        for run in self.runs:
            records += _exported(run, requests, events)
            events += count_events(run.log) - run.start.seq
        header = Header(
            app_name="app", user_id="user", id="recording", uid="", last_update_time=time.time()
        )
        return export.dump(header, records, {})


def _exported(run: WatchedRun, requests: Requests, events: int) -> list[Record]:
    """The records of `run`, to follow those that made `requests` and that many `events`.

    What a guard removed stays out. What only a hook replaced stays in, for a replay of that hook.
    """
    seen = {0: run.start} | run.records
    if guard_removed_text(run.log):
        seen = {index: run.log.records[index] for index in seen}
    else:
        seen = {index: record for index, record in seen.items() if not isinstance(record, Amended)}
    places, records = {index: place for place, index in enumerate(seen)}, list[Record]()
    own = (run.earlier_requests or Requests()).copy()
    requests.by_call.clear()
    for record in seen.values():
        if isinstance(record, RunStart):
            record = record.replace(run_id=INNER * run.inner + record.run_id, seq=events)
        elif isinstance(record, Requested):
            # A stored request builds on earlier ones of its own session only.
            own.add(record)
            asked = record.key, record.agent, record.model, own.rebuild(record, as_sent=False)
            record = requests.shorten(*asked, record.usage, record.rendered)
            requests.add(record)
        elif isinstance(record, Amended):
            place = places.get(record.index, 0)
            record = record.replace(index=place, record=records[place])
        records.append(record)
    return records


@contextmanager
def offline() -> Iterator[list[ReplayMiss]]:
    """Meanwhile, no run reaches a live model or a remote agent. Gives the calls that tried to."""
    replay = Replay(live_tools=True)
    with intercepting(lambda *_: replay.override):
        yield replay.playback.misses


def current() -> RunWatcher | None:
    """The test that this code runs in. A worker thread has no context, so it joins the only one."""
    if watcher := _current.get():
        return watcher
    with_function = [watcher for watcher in _active if watcher.host]
    if len(with_function) > 1:
        raise UsageError(
            "Several system tests are running, and this thread belongs to none. Run them one at "
            "a time, or start the thread's work with contextvars.copy_context().run."
        )
    candidates = with_function or _active.copy()
    return candidates[0] if len(candidates) == 1 else None


def _intercept(root: BaseAgent, writer: SessionWriter) -> Override | None:
    watcher = current()
    return watcher.intercept(root, writer) if watcher else None


_current: ContextVar[RunWatcher | None] = ContextVar("system_test", default=None)
_active: list[RunWatcher] = []
# Never closed, since a function's thread may outlive its test and must reach no live model then.
_for_good = ExitStack()
_for_good.enter_context(intercepting(_intercept))
