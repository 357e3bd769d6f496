"""A system test: an orchestrator run against personas and a recording, and judged."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from typing import Any, TypedDict, Unpack

from retinue._util.files import write_atomically
from retinue._util.portal import Portal
from retinue.kernel import (
    BaseAgent,
    BaseFilter,
    Decision,
    Limits,
    ModelChoice,
    Pending,
    RetinueError,
    UsageError,
    as_text,
    choices,
    collect,
    fix_surrogates,
    to_jsonable,
)
from retinue.runner import Runner, RunResult
from retinue.sessions import SessionService, Store
from retinue.sessions.service import new_id
from retinue.testing import verdict
from retinue.testing.crew import load_crew
from retinue.testing.files import File
from retinue.testing.host import Host
from retinue.testing.personas import Persona, Personas
from retinue.testing.recording import Opening, Recording, load_recording
from retinue.testing.replay import Replay
from retinue.testing.report import SystemReport
from retinue.testing.watch import Watch

Orchestrator = BaseAgent | Callable[..., Any]
Counterparties = Mapping[str, Any] | File | None
TIMEOUT = 60.0
PATIENCE = 5.0  # Seconds after the timeout for a run to stop in order.


class Options(TypedDict, total=False):
    input: Any
    expect: str | Iterable[str]
    recording: Recording | File | None
    live: bool
    live_tools: bool
    model: ModelChoice | None
    state: Mapping[str, Any] | None
    deps: Any
    decide: Callable[[Pending], Decision | None] | None
    limits: Limits | None
    timeout: float | None
    name: str


def run_multiagent(
    orchestrator: Orchestrator,
    counterparties: Counterparties = None,
    *,
    record: File | None = None,
    filters: Iterable[BaseFilter] | None = (),
    **options: Unpack[Options],
) -> SystemReport:
    """Run an agent or a plain function, with personas in place of its `counterparties`.

    Whatever the system does comes back as a report. Bad input raises `UsageError`.

    Args:
        input: A function's one argument. For an agent the message, or a list of them for as many
            turns; by default, those in the recording.
        expect: Text that a value in the final output must contain, in any case.
        recording: The file that answers all other model and tool calls.
        live: Make calls for real, from the first one that is not recorded.
        live_tools: Let tools really run, while models stay recorded or scripted.
        record: Go live as `live` does, and save the run in this file.
        decide: Answers what is pending. A run that stays paused is broken.
        timeout: Seconds for the whole test. By default 60, or no limit if it is live.
        name: What the report calls the orchestrator.

    `model`, `state`, `deps`, `limits` and `filters` are as for a `Runner`.
    """
    if record is not None:
        options["live"] = True
    return SystemTest(orchestrator, counterparties, **options).run(filters=filters, record=record)


def _save(trial: Trial, path: Path, *, failed: bool) -> list[str]:
    """Write the recording, unless that would only do harm. Returns what there is to point out."""
    if path.is_file():
        if failed:  # A missing key must not cost a good recording.
            return [f"the run failed, so {path} was left as it was"]
        replayed = trial.test.options.get("recording")
        same = isinstance(replayed, str | os.PathLike) and path.samefile(replayed)
        if same and not trial.replay.went_live:
            return []
    with _recording_to(path):
        write_atomically(path, trial.export().encode())
    return []


def _check_writable(path: Path) -> None:
    """Fail now, and not after the live calls have been paid for."""
    with _recording_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = os.path.lexists(path)
        path.open("ab").close()
        if not existed:
            path.unlink()


@contextmanager
def _recording_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot record to {str(path)!r}: {error.strerror}.") from None


class SystemTest:
    """What `run_multiagent` takes, read and checked once. It can be tried any number of times."""

    def __init__(
        self,
        orchestrator: Orchestrator,
        counterparties: Counterparties = None,
        **options: Unpack[Options],
    ) -> None:
        for option in options.keys() - Options.__optional_keys__:
            valid = sorted(Options.__optional_keys__)
            raise UsageError(f"A system test has no option {option!r}. {choices(option, valid)}")
        if not (isinstance(orchestrator, BaseAgent) or callable(orchestrator)):
            raise UsageError(
                f"An orchestrator is an agent or a function, not {orchestrator!r:.60}."
            )
        self.orchestrator = orchestrator
        self.options = options
        self.name = options.get("name") or _name(orchestrator)
        self.crew = load_crew(counterparties)
        self.recording = load_recording(options.get("recording"))
        expect = options.get("expect") or ()
        self.expect = [
            fix_surrogates(str(m)) for m in ([expect] if isinstance(expect, str) else expect)
        ]
        self.timeout = options.get("timeout", None if options.get("live") else TIMEOUT)
        if not (
            self.timeout is None or (isinstance(self.timeout, int | float) and self.timeout > 0)
        ):
            raise UsageError(f"The timeout is {self.timeout!r}. Give seconds above 0.")
        self.openings = self._openings()

    def run(
        self, *, filters: Iterable[BaseFilter] | None = (), record: File | None = None
    ) -> SystemReport:
        """Make one trial, from sync code, and save it as a recording in `record`."""
        trial = self.trial(filters=filters)
        if record is not None:
            _check_writable(Path(record))
        report = trial.run_sync()
        if record is not None:
            report.notes += _save(trial, Path(record), failed=report.error is not None)
        return report

    def trial(
        self,
        *,
        filters: Iterable[BaseFilter] | None = (),
        store: Store | SessionService | None = None,
    ) -> Trial:
        """A fresh attempt in `store`. `filters` wrap the personas and the replay."""
        return Trial(self, list(collect(filters)), store)

    def _openings(self) -> list[Opening]:
        given, state = self.options.get("input"), self.options.get("state")
        recorded = self.recording.openings
        if given is None and recorded and isinstance(self.orchestrator, BaseAgent):
            openings = list(recorded)
        else:
            texts = isinstance(given, list) and given and all(isinstance(m, str) for m in given)
            turns = given if texts and isinstance(self.orchestrator, BaseAgent) else [given]
            openings = [
                Opening("" if m is None else as_text(to_jsonable(m, lenient=True)), {})
                for m in turns or ()
            ]
        first = recorded[0].state if state is None and recorded else dict(state or {})
        return [openings[0]._replace(state=first), *openings[1:]]


def _name(orchestrator: Orchestrator) -> str:
    if isinstance(orchestrator, BaseAgent):
        return orchestrator.name
    name = getattr(orchestrator, "__name__", type(orchestrator).__name__)
    return f"{orchestrator.__module__}:{name}"


class Trial:
    """One attempt at a test, with its own place in each script and in the recording.

    `result` is the latest that the runner gave, and `failure` what stopped the latest `run`.
    """

    def __init__(
        self, test: SystemTest, filters: list[BaseFilter], store: Store | SessionService | None
    ) -> None:
        self.test, options, root = test, test.options, test.orchestrator
        self.host = None
        if not isinstance(root, BaseAgent):
            root = self.host = Host(root, options.get("input"), test.crew)
        live, live_tools = options.get("live", False), options.get("live_tools", False)
        self.replay = Replay(test.recording, live=live, live_tools=live_tools)
        personas = {name: p for name, p in test.crew.items() if isinstance(p, Persona)}
        filters = [*filters, Personas(personas), self.replay]
        model, limits = options.get("model"), options.get("limits")
        self.runner = Runner(
            root, session_service=store, model=model, limits=limits, filters=filters
        )
        self.watch = Watch(self.runner.setup, filters, self.host)
        self.session_id = new_id()
        self.result: RunResult | None = None
        self.failure: BaseException | None = None

    async def run(self) -> SystemReport:
        """Run every turn and judge. Called again after a crash, it resumes where that left off."""
        self.failure, clock = None, asyncio.timeout(self.test.timeout)
        try:
            with self.watch.watching():
                async with clock:
                    await self._converse()
        except (Exception, SystemExit) as error:
            self.failure = error
            if clock.expired():
                self.failure = TimeoutError(f"it had not finished after {self.test.timeout:g} s")
            elif isinstance(error, RetinueError):
                self.result = error.result or self.result
        return verdict.judge(self)

    def run_sync(self) -> SystemReport:
        """`run` on a loop of its own, so that code which blocks that loop still times out."""
        portal, context = Portal("retinue-test", closing=_cancel_tasks), copy_context()
        outcome = portal.start(lambda: asyncio.create_task(self.run(), context=context))
        timeout = self.test.timeout
        try:
            return outcome.result(timeout and min(timeout + PATIENCE, threading.TIMEOUT_MAX))
        except TimeoutError:
            self.failure = TimeoutError(
                f"after {timeout:g} s its code still blocked the event loop"
            )
            return verdict.judge(self)
        finally:
            portal.close()

    def export(self) -> str:
        """The run so far as a recording."""
        return self.watch.export()

    async def _converse(self) -> None:
        runner, session_id, deps = self.runner, self.session_id, self.test.options.get("deps")
        session = await runner.session_service.get_session(session_id=session_id)
        begun = len(session.runs) if session else 0
        for number, (message, state, media) in enumerate(self.test.openings, 1):
            if number < begun:
                continue
            if number == begun:
                self.result = await runner.resume(session_id, deps=deps)
            else:
                self.result = await runner.run(
                    message, session_id=session_id, state=state, deps=deps, media=media
                )
            while self.result.pending:
                decisions = {p.id: d for p in self.result.pending if (d := self._decide(p))}
                if not decisions:
                    raise Paused(self.result.pending)
                self.result = await runner.resume(session_id, decisions, deps=deps)

    def _decide(self, pending: Pending) -> Decision | None:
        decide = self.test.options.get("decide")
        return (decide and decide(pending)) or self.replay.decision(pending)


async def _cancel_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Paused(RetinueError):
    def __init__(self, pending: Sequence[Pending]) -> None:
        waits = "; ".join(f"{item.agent} asks {item.prompt!r}" for item in pending)
        super().__init__(f"The run waits for a person: {waits}. Use --approve, or decide=.")
