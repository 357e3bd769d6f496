"""A system test: an orchestrator run against personas and a recording, and judged."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack

from msgspec import structs

from retinue._util.checks import check_seconds
from retinue._util.files import write_atomically
from retinue._util.portal import Portal
from retinue.kernel import (
    BaseAgent,
    BaseFilter,
    Decision,
    Hooks,
    Limits,
    ModelChoice,
    Pending,
    RetinueError,
    RunLog,
    StepSwap,
    UsageError,
    as_text,
    choices,
    collect,
    fix_surrogates,
    to_jsonable,
)
from retinue.runner import Runner
from retinue.runner.derived import agent_of, runner_for
from retinue.sessions import Store
from retinue.sessions.names import new_id
from retinue.testing.clock import virtual_time
from retinue.testing.files import File
from retinue.testing.foreign import endpoint, functions
from retinue.testing.foreign.crew import ForeignCrew
from retinue.testing.function.host import FunctionHost
from retinue.testing.replay.filter import Replay
from retinue.testing.replay.recording import AnswerCache, Recording, TurnInput
from retinue.testing.system.driver import SessionDriver, Signals, load_signals
from retinue.testing.system.inputs import load_crew, load_recording, load_tools
from retinue.testing.system.personas import Persona, Personas
from retinue.testing.system.report import SystemReport
from retinue.testing.system.verdict import Evidence
from retinue.testing.system.watch import RunWatcher

Orchestrator = BaseAgent | Runner | Callable[..., Any]
Counterparties = Mapping[str, Any] | File | None
TIMEOUT = 60.0
GRACE = 5.0  # Seconds after the timeout for a run to stop in order.


class Options(TypedDict, total=False):
    input: Any
    expect: str | Iterable[str]
    recording: Recording | File | None
    live: bool
    live_tools: bool
    tools: Mapping[str, Callable[..., Any] | None] | Sequence[str] | None
    allow_tools: Iterable[str]
    model: ModelChoice | None
    state: Mapping[str, Any] | None
    deps: Any
    decide: Callable[[Pending], Decision | None] | None
    signals: Signals | None
    limits: Limits | None
    timeout: float | None
    name: str


def run_multiagent(
    orchestrator: Orchestrator | str,
    counterparties: Counterparties = None,
    *,
    record: File | None = None,
    filters: Iterable[BaseFilter] | None = (),
    **options: Unpack[Options],
) -> SystemReport:
    """Run an agent or a plain function, with personas in place of its `counterparties`.

    Give a crew of another framework as "module:name", so that its models can be replayed too.
    Whatever the system does comes back as a report. Bad input raises `UsageError`.

    Args:
        input: A function's one argument. For an agent the message, or a list of them for as many
            turns; by default, those in the recording.
        expect: Text that a value in the final output must hold from the start of a word, in any
            case: "refund" is in "Refunded", but "approved" is not in "unapproved". Numbers match
            whole, and scripts without spaces anywhere.
        recording: The file that answers all other model calls, tool calls and steps.
        tools: Functions that stand in for tools and steps, by name, even where tools are live. Each
            takes a tool's arguments by name, or a step's in order, and may be async or take the
            context. A plain function's own tools are recorded if named as "module:function".
        allow_tools: The tools that a crew of another framework may run unseen.
        live: Ask models for real, from the first call that is not recorded.
        live_tools: Let tools and steps really run. Without it, only a `read_only` tool may,
            where models are live. A remote agent needs both options.
        record: Go live as `live` does, and save the run here. A failed run replaces no file.
        decide: Answers what is pending. A run that stays paused is broken.
        signals: Payloads by name, each sent when the run waits for it; by default, those recorded.
            A list of pairs may repeat a name. With none to send, time jumps to the next deadline.
        timeout: Seconds for the whole test. By default 60, or no limit if it is live.
        name: What the report calls the orchestrator.

    `model`, `state`, `deps`, `limits` and `filters` are as for a `Runner`. A `Runner` in place of
    the agent brings its own, and its `deps_factory`.
    """
    if record is not None:
        options["live"] = True
    with loaded(orchestrator, options) as root:
        return SystemTest(root, counterparties, **options).run(filters=filters, record=record)


@contextmanager
def loaded(
    orchestrator: Orchestrator | str,
    options: Options,
    load: Callable[[str], Orchestrator] = functions.load,
) -> Iterator[Orchestrator]:
    """The orchestrator. One that is given by name is imported, and then tested, in isolation."""
    if not isinstance(orchestrator, str):
        yield orchestrator
        return
    options.setdefault("name", orchestrator)
    with endpoint.isolated(
        live=options.get("live", False),
        live_tools=options.get("live_tools", False),
        has_model=options.get("model") is not None,
    ) as isolation:
        root = load(orchestrator)
        for error in isolation.errors:
            if isinstance(error, UsageError):  # The import asked a model, and caught the refusal.
                raise error
        if isinstance(root, BaseAgent | Runner):
            isolation.step_aside()
        yield root


class SystemTest:
    """What `run_multiagent` takes, read and checked once, to be tried any number of times."""

    def __init__(
        self,
        orchestrator: Orchestrator,
        counterparties: Counterparties = None,
        **options: Unpack[Options],
    ) -> None:
        for option in options.keys() - Options.__optional_keys__:
            valid = sorted(Options.__optional_keys__)
            raise UsageError(f"A system test has no option {option!r}. {choices(option, valid)}")
        self.given, orchestrator = orchestrator, agent_of(orchestrator)
        if not (isinstance(orchestrator, BaseAgent) or callable(orchestrator)):
            raise UsageError(
                f"An orchestrator is an agent or a function, not {orchestrator!r:.60}."
            )
        self.orchestrator = orchestrator
        self.options = options
        self.name = options.get("name") or _name(orchestrator)
        self.crew = load_crew(counterparties)
        for_agent = isinstance(orchestrator, BaseAgent)
        self.functions, self.stand_ins = load_tools(options.get("tools"), for_agent=for_agent)
        allowed = options.get("allow_tools") or ()
        self.allowed = [allowed] if isinstance(allowed, str) else list(allowed)
        if self.allowed and for_agent:
            raise UsageError(
                "--allow-tool (allow_tools=) is for a crew of another framework. To let an "
                "agent's tool run, make it its own stand-in: tools={'search': search}."
            )
        self.recording = load_recording(options.get("recording"))
        self.signals = load_signals(options.get("signals"), self.recording.signals)
        expect = options.get("expect") or ()
        self.expect = [
            fix_surrogates(str(m)) for m in ([expect] if isinstance(expect, str) else expect)
        ]
        self.timeout = options.get("timeout", None if options.get("live") else TIMEOUT)
        check_seconds("timeout", self.timeout, optional=True)
        self.turns = self._turns()

    def run(
        self, *, filters: Iterable[BaseFilter] | None = (), record: File | None = None
    ) -> SystemReport:
        """Try the test once, from sync code, and save that as a recording in `record`."""
        attempt = TestRun(self, filters=collect(filters), records=record is not None)
        if record is None:
            return attempt.run_sync()
        path = Path(record)
        with _recording_to(path):  # Fail now, and not after the live calls have been paid for.
            path.parent.mkdir(parents=True, exist_ok=True)
            existed = os.path.lexists(path)
            path.open("ab").close()
            if not existed:
                path.unlink()
        report, replayed = attempt.run_sync(), self.options.get("recording")
        if path.is_file() and report.error is not None:  # A missing key must not cost a recording.
            report.notes.append(f"the run failed, so {path} was left as it was")
        elif attempt.departed or not _is_same_file(path, replayed):
            with _recording_to(path):
                write_atomically(path, attempt.watcher.export().encode())
        return report

    def _turns(self) -> list[TurnInput]:
        given, state = self.options.get("input"), self.options.get("state")
        recorded = self.recording.turns
        if given is None and recorded and isinstance(self.orchestrator, BaseAgent):
            inputs = list(recorded)
        else:
            texts = isinstance(given, list) and given and all(isinstance(m, str) for m in given)
            turns = given if texts and isinstance(self.orchestrator, BaseAgent) else [given]
            inputs = [
                TurnInput("" if m is None else as_text(to_jsonable(m, lenient=True)), {})
                for m in turns or ()
            ]
        first = recorded[0].state if state is None and recorded else dict(state or {})
        return [inputs[0]._replace(state=first), *inputs[1:]]


def _name(orchestrator: BaseAgent | Callable[..., Any]) -> str:
    if isinstance(orchestrator, BaseAgent):
        return orchestrator.name
    name = getattr(orchestrator, "__name__", type(orchestrator).__name__)
    return f"{orchestrator.__module__}:{name}"


def _is_same_file(path: Path, other: object) -> bool:
    return isinstance(other, str | os.PathLike) and path.is_file() and path.samefile(other)


@contextmanager
def _recording_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot record to {str(path)!r}: {error.strerror}.") from None


class TestRun:
    """One try of `test`, perhaps on another copy of its `orchestrator`.

    `filters` go outside the personas and the replay. `innermost` and `step_swaps` get the tools
    and steps that the replay has chosen. `lines` hands out the personas' scripts. `records` says
    that the try will replace its recording. `failure` is what stopped the latest `run`, and
    `departed` whether that did anything other than repeat the recording.
    """

    __test__ = False

    def __init__(
        self,
        test: SystemTest,
        orchestrator: Orchestrator | None = None,
        *,
        filters: Sequence[BaseFilter] = (),
        innermost: Hooks | None = None,
        step_swaps: tuple[StepSwap, ...] = (),
        records: bool = False,
        store: Store | None = None,
        lines: AnswerCache | None = None,
    ) -> None:
        self.test, options, root = test, test.options, orchestrator or test.given
        self.host = None
        if not isinstance(root, BaseAgent | Runner):
            root = self.host = FunctionHost(root, options.get("input"), test.crew)
        live, live_tools = options.get("live", False), options.get("live_tools", False)
        self.replay = Replay(test.recording, live=live, live_tools=live_tools, tools=test.stand_ins)
        self.records, self.departed = records, False
        self.lines = lines or AnswerCache()
        crew = {name: p for name, p in test.crew.items() if isinstance(p, Persona)}
        playing = {name: persona for name, persona in crew.items() if persona.plays}
        self.personas = Personas(playing, self.lines, lambda ctx: self.watcher.position(ctx))
        replaying = self.replay.override
        override = structs.replace(
            replaying,
            filters=[*filters, self.personas, *replaying.filters],
            innermost=replaying.innermost.around(innermost or Hooks()),
            step_swaps=replaying.step_swaps + step_swaps,
            model=options.get("model"),
        )
        self.watcher: RunWatcher = RunWatcher(new_id(), self.host, override)
        self.watcher.exports = records
        if self.host:
            self.watcher.foreign = ForeignCrew(
                self.watcher,
                self.replay,
                names=test.crew,
                prompts={name: p.prompt_has for name, p in crew.items() if p.prompt_has},
                functions=[functions.intercept(spec) for spec in test.functions],
                allowed=test.allowed,
                model=override.model,
                limits=options.get("limits"),
            )
        deps = options.get("deps")
        self.driver = SessionDriver(self.watcher.session_id, test.signals, self._decide, deps)
        self._new_runner = partial(
            runner_for,
            model=override.model,
            limits=options.get("limits"),
            filters=override.filters,
            deps=deps,  # For the runs that answer a background task.
        )
        self._runner = self._new_runner(root, session_service=store)
        self.outputs: dict[int, Any] = {}  # By the number of the turn.
        self.failure: BaseException | None = None

    def restart(self, orchestrator: Orchestrator) -> None:
        """Go on with a new copy of the system, as a new process would."""
        if isinstance(orchestrator, BaseAgent | Runner):
            service = self._runner.session_service
            self._runner = self._new_runner(orchestrator, session_service=service)
        elif self.host:
            self.host.fn = orchestrator
            for spec in self.test.functions:
                functions.intercept(spec)

    async def run(self) -> SystemReport:
        """Run every turn and judge. Called again after a crash, it resumes where that left off."""
        self.failure, clock = None, asyncio.timeout(self.test.timeout)
        try:
            with self.watcher.watching(), virtual_time():
                async with clock:
                    await self._converse()
        except (Exception, SystemExit) as error:
            self.failure = error
            if clock.expired():
                self.failure = TimeoutError(f"it had not finished after {self.test.timeout:g} s")
            elif isinstance(error, RetinueError):
                self.driver.note(error.result)
        return self._report()

    def run_sync(self) -> SystemReport:
        """`run` on a loop of its own, so that code which blocks that loop still times out."""
        portal, context = Portal("retinue-test", closing=_cancel_tasks, grace=GRACE), copy_context()
        outcome = portal.start(lambda: asyncio.create_task(self.run(), context=context))
        timeout = self.test.timeout
        try:
            return outcome.result(timeout and min(timeout + GRACE, threading.TIMEOUT_MAX))
        except TimeoutError:
            self.failure = TimeoutError(f"after {timeout:g} s its code still blocked the loop")
            return self._report()
        finally:
            portal.close()

    async def _converse(self) -> None:
        runner, session_id = self._runner, self.watcher.session_id
        session = await runner.session_service.get_session(session_id=session_id)
        begun = len(session.runs) - sum(bool(m.task_id) for m in session.messages) if session else 0
        deps = self.driver.deps
        for number, (message, state, media, caller) in enumerate(self.test.turns, 1):
            if number < begun:
                continue
            if number == begun:
                result = await runner.resume(session_id, deps=deps)
            else:
                result = await runner.run(
                    message,
                    session_id=session_id,
                    state=state,
                    deps=deps,
                    media=media,
                    caller=caller,
                )
            await self.driver.finish(runner, result)
            result = self.driver.result or result
            self.outputs[number] = self.host.returned if self.host else result.output

    async def _decide(self, run: RunLog, pending: Pending) -> Decision | None:
        decide = self.test.options.get("decide")
        return (decide and decide(pending)) or self.replay.decision(run, pending)

    def _report(self) -> SystemReport:
        evidence = Evidence(
            orchestrator=self.test.name,
            root=self._runner.agent.name,
            crew=self.test.crew,
            expect=self.test.expect,
            runs=self.watcher.runs,
            driver=self.driver,
            replay=self.replay,
            personas=self.personas,
            records=self.records,
            has_input=self.test.options.get("input") is not None,
            has_signals=bool(self.test.options.get("signals")),
            foreign=self.watcher.foreign,
            outputs=to_jsonable(list(self.outputs.values()), lenient=True),
            failure=next(iter(endpoint.take_errors()), self.failure),
        )
        effects = self.replay.effects
        fresh = effects.live_tools or effects.stand_ins or evidence.has_signals
        self.departed = bool(fresh or self.replay.playback.went_live or evidence.unused())
        return evidence.judge()


async def _cancel_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
