"""Every run that begins during a system test, those of the orchestrator's own pools included."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from retinue.kernel import (
    BaseFilter,
    Codec,
    Decided,
    Hooks,
    Record,
    Requested,
    Requests,
    RunContext,
    RunStart,
    RunStop,
    UsageError,
)
from retinue.sessions import export
from retinue.testing.recording import INNER

_current: ContextVar[Watch | None] = ContextVar("system_test", default=None)
_active: list[Watch] = []


class Seen:
    """One run, over all its resumes. An `inner` one began after `position` calls of the outer."""

    def __init__(self, *, inner: bool, position: int) -> None:
        self.inner = inner
        self.position = position
        self.parts: list[RunContext] = []
        self.records: list[tuple[Record, Sent]] = []

    def follow(self, run: RunContext) -> None:
        self.parts.append(run)
        store, requests = run.turn.store, run.journal.requests

        def tap(record: Record) -> None:
            store(record)
            if not isinstance(record, RunStop):
                self.records.append((record, requests.latest))

        run.turn.store = tap


class Watch:
    """Notes each run, and gives `filters` and the test's model to those of other runners."""

    def __init__(self, setup: Setup, filters: Sequence[BaseFilter], host: Any = None) -> None:
        self.setup = setup
        self.hooks = Hooks.of(filters)
        self.host = host  # What serves a plain function's calls.
        self.runs: dict[str, Seen] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        # The orchestrator makes its own runners and pools, so nothing can be passed to them.
        token = _current.set(self)
        _active.append(self)
        try:
            yield
        finally:
            _current.reset(token)
            _active.remove(self)

    def add(self, run: RunContext) -> None:
        inner = run.setup is not self.setup
        if inner:
            if run.setup.model is None:
                run.setup = copy.copy(run.setup)
                run.setup.model = self.setup.model
            pairs = zip(self.hooks, run.hooks, strict=True)
            run.hooks = Hooks(*(ours + theirs for ours, theirs in pairs))
        outer = [seen.parts[-1].turn for seen in list(self.runs.values()) if not seen.inner]
        seen = Seen(inner=inner, position=sum(len(turn.called) for turn in outer))
        self.runs.setdefault(run.turn.start.run_id, seen).follow(run)

    def export(self) -> str:
        """All that was seen as one exported session, with each inner run as a further turn."""
        records = [record for seen in self.runs.values() for record in _whole(seen)]
        rows, requests, codec = [], Requests(), Codec()
        for record, sent in records:
            if isinstance(record, Requested) and sent:
                # It was stored as a change to earlier requests of its own session.
                key, agent, usage = record.key, record.agent, record.usage
                record = requests.record(
                    key, agent, sent.model, sent.request, usage, record.rendered
                )
            elif isinstance(record, RunStart):
                requests.by_call.clear()
            rows.append(codec.encode(record))
        cover = export.Cover(
            app_name="app",
            user_id="user",
            id="recording",
            last_update_time=time.time(),
            shared={},
            records=len(rows),
            checksum=export.checksum({}, rows),
        )
        return export.dump(cover, rows)


def _whole(seen: Seen) -> Iterator[tuple[Record, Sent | None]]:
    """A run's records, with those that its runner wrote around them."""
    turn = seen.parts[-1].turn
    yield turn.start.replace(run_id=INNER * seen.inner + turn.start.run_id), None
    yield from seen.records
    for pending_id, decision in turn.decisions.items():
        yield Decided(pending_id, decision, turn.start.time), None
    if turn.stop:
        yield turn.stop, None


def current() -> Watch | None:
    """The test that this code runs in. A function's worker threads have lost their context."""
    if watch := _current.get():
        return watch
    hosts = [watch for watch in _active if watch.host]
    hosts = hosts or (_active[:] if len(_active) == 1 else [])  # An agent's code has threads too.
    if len(hosts) > 1:
        raise UsageError(
            "Several system tests are running, and this thread belongs to none. Run them one at "
            "a time, or start the thread's work with contextvars.copy_context().run."
        )
    return hosts[0] if hosts else None


def _observe(run: RunContext) -> None:
    if watch := current():  # Even one that has ended: its function's thread may run on.
        watch.add(run)
