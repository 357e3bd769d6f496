"""An evaluation: each case tried several times, in sessions that a later one goes on with."""

from __future__ import annotations

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from retinue._util.checks import check_count
from retinue._util.portal import wait_for
from retinue.kernel import (
    AgentError,
    Allow,
    Answer,
    BaseAgent,
    BaseFilter,
    ContextOverflow,
    Decision,
    Hooks,
    InvocationContext,
    LimitExceeded,
    Limits,
    Message,
    ModelChoice,
    ModelError,
    ModelRequest,
    ModelResponse,
    Pending,
    RetinueError,
    Retry,
    RunLog,
    StepLog,
    StoreError,
    ToolCall,
    ToolResult,
    UsageError,
    agents_in,
    as_text,
    check_model,
    collect,
    digest,
    now,
    system,
    to_jsonable,
)
from retinue.runner import Runner, RunResult
from retinue.runner.override import Override
from retinue.sessions import Batch, Lease, Store
from retinue.sessions.names import new_id
from retinue.sessions.writer import SessionWriter
from retinue.testing.evaluation.fingerprint import fingerprint
from retinue.testing.evaluation.reports import Case, EvalReport, Trial, save_report, spelled
from retinue.testing.evaluation.work import (
    CONCURRENCY,
    Db,
    OnProgress,
    Workbench,
    current_work,
    overriding,
    working,
)
from retinue.testing.replay.effects import EffectGuard, StandIns, checked_stand_ins, is_own_code
from retinue.testing.replay.filter import NextModel, ask_instead
from retinue.testing.replay.playback import Playback
from retinue.testing.replay.recording import Recording
from retinue.testing.system.matching import has_arguments, missing
from retinue.testing.system.report import ToolUse
from retinue.tools.toolset import LISTING_STEPS

Scorer = Callable[[Trial], bool | Awaitable[bool]]

MAX_TURNS = 30
STOP = "###STOP###"
USER = (
    "You play a person who is writing to an assistant. Your part:\n\n{part}\n\n"
    "Write only that person's next message, briefly. Make up no facts that your part lacks. After "
    "you confirm an action, wait for the assistant to report it done. Once you have what you came "
    f"for, or it is clear that you cannot get it, write only {STOP}"
)


class EvalOptions(TypedDict, total=False):
    trials: int
    scorers: Iterable[Scorer]
    tools: StandIns | None
    live_tools: bool
    model: ModelChoice | None
    user_model: ModelChoice | None
    db: Db
    deps: Any
    filters: Iterable[BaseFilter]
    limits: Limits | None
    concurrency: int
    progress: OnProgress


def evaluate(agent: BaseAgent, cases: Iterable[Case], **options: Unpack[EvalOptions]) -> EvalReport:
    """`evaluate_async`, from sync code."""
    return wait_for(lambda: evaluate_async(agent, cases, **options))


async def evaluate_async(
    agent: BaseAgent,
    cases: Iterable[Case],
    *,
    trials: int = 1,
    scorers: Iterable[Scorer] = (),
    tools: StandIns | None = None,
    live_tools: bool = False,
    model: ModelChoice | None = None,
    user_model: ModelChoice | None = None,
    db: Db = None,
    deps: Any = None,
    filters: Iterable[BaseFilter] = (),
    limits: Limits | None = None,
    concurrency: int = CONCURRENCY,
    progress: OnProgress = None,
) -> EvalReport:
    """Try each case `trials` times. A trial passes if its case's checks and all `scorers` do.

    Args:
        tools: Stand-ins for tools and steps, by name. An effect needs one, or `live_tools`.
        model: Answers in place of every agent's own.
        user_model: Plays the simulated users. By default `model`, or else the agent's.
        db: Keeps the trials and the report. Those of an unchanged agent and case are used again.
        filters: Those that the agent's `Runner` has.
        limits: Those that are named bind the whole evaluation.
    """
    agents_in([agent], "things that are evaluated")
    check_model(model)
    check_model(user_model)
    check_count("trials", trials)
    cases, scorers, tools = _checked(cases), list(scorers), checked_stand_ins(tools)
    if not all(map(callable, scorers)):
        raise UsageError("A scorer is a function of the trial that returns True or False.")
    own = [tool for each in system([agent]).values() for tool in each.tools]
    bare = [t.name for t in own if not (t.read_only or is_own_code(t) or t.name in tools)]
    if bare and not live_tools:
        raise _no_stand_in(bare)
    user_model = user_model or model or agent.model
    filters = collect(filters)
    setup = fingerprint(agent, model, tools, live_tools, deps, filters)
    users = fingerprint(user_model)
    rows = [
        Trial(case=case, index=index, session_id=_session_id(setup, users, case, index))
        for case in cases
        for index in range(trials)
    ]
    async with working(db, limits, progress) as work:
        runner = Runner(
            agent, session_service=work.service, model=model, limits=limits, filters=filters
        )
        test = Evaluation(work, runner, scorers, tools, live_tools, model, user_model, deps)
        await work.each(rows, test.try_once, concurrency, "trials")
        report = EvalReport(
            id=new_id(),
            agent=agent.name,
            time=now(),
            trials=rows,
            usage=work.usage,
            stopped=work.stopped,
        )
        await save_report(work.service, report)
        return report


@dataclass(frozen=True)
class ModelJudge:
    """A scorer that asks `model` whether a trial's conversation and tool calls meet `criterion`."""

    criterion: str
    model: ModelChoice | None = None

    async def __call__(self, trial: Trial) -> bool:
        if not (work := current_work.get(None)):
            raise UsageError("A ModelJudge runs only as one of the scorers of evaluate.")
        said = [m for m in trial.result.messages if m.role != "tool" and m.text]
        facts = {"messages": [{m.role: m.text} for m in said], "tool_calls": trial.tool_calls}
        question = f"Does the assistant meet this criterion? {self.criterion}"
        return await work.judge(self.model, question, facts, trial.session_id, "user")


@dataclass
class Evaluation:
    work: Workbench
    runner: Runner
    scorers: Sequence[Scorer]
    tools: StandIns
    live_tools: bool
    model: ModelChoice | None
    user_model: ModelChoice | None
    deps: Any

    async def try_once(self, trial: Trial) -> None:
        runs: list[RunLog] = []
        try:
            await self._converse(trial, runs)
        except (AgentError, LimitExceeded, ModelError) as error:  # The agent's are in its result.
            trial.error = "limit" if isinstance(error, LimitExceeded) else "user"
            trial.reason = error.message
        steps = [step for run in runs for step in run.steps().values()]
        trial.replies = [run.reply.text for run in runs if run.over]
        used = [(use, step) for step in steps if (use := _tool_use(step))]
        trial.tool_calls = [use for use, _ in used]
        if trial.error:
            return
        if not runs[-1].over:
            trial.reason = f"the run did not end: {trial.result}"
            if self.work.stopped and trial.result.error_code == LimitExceeded.code:
                trial.error = "limit"
        else:
            outputs = [trial.replies, [run.reply.output for run in runs]]
            trial.reason = _unmet(trial.case, outputs, used) or await self._score(trial)
        trial.passed = not trial.reason
        if trial.reason and not trial.error and any(map(_is_outage, steps)):
            trial.error = "provider"

    async def _score(self, trial: Trial) -> str:
        """Why the trial does not pass its scorers, if it does not."""
        if not (self.scorers or trial.case.expect or trial.case.effects is not None):
            trial.error = "unscored"
            return "nothing scores it: give the case expect= or effects=, or give a scorer"
        for scorer in self.scorers:
            name = getattr(scorer, "criterion", None) or getattr(scorer, "__name__", "a scorer")
            try:
                # A sync scorer may block, as one that asks a model of its own does.
                verdict: Any = await asyncio.to_thread(scorer, trial)
                verdict = await verdict if inspect.isawaitable(verdict) else verdict
                if verdict not in (True, False):
                    raise TypeError(f"it must return True or False, not {verdict!r:.60}")
            except LimitExceeded as error:
                trial.error = "limit"
                return error.message
            except Exception as error:
                trial.error = "judge" if isinstance(scorer, ModelJudge) else "scorer"
                return f"{name} raised {type(error).__name__}: {error}"
            if not verdict:
                return f"it does not pass: {name}"
        return ""

    async def _converse(self, trial: Trial, runs: list[RunLog]) -> None:
        """Bring the trial's session to its end, and put its runs in `runs`."""
        case, service, id = trial.case, self.work.service, trial.session_id
        header = await service.require("app", "user", id, create=True)
        stored = (await service.read(header)).runs()
        for turn in range(MAX_TURNS if case.user else 1):
            is_given = turn == 0 and case.input is not None
            text = str(case.input) if is_given else await self._user_says(trial, runs)
            # A last "yes" often comes with the mark, and the agent must still get to act on it.
            message = text if is_given else text.replace(STOP, "").strip()
            if not (message or is_given):
                break
            if turn < len(stored) - 1:
                runs.append(stored[turn])
                continue
            if turn >= len(stored):
                state = None if turn else case.state
                work = self.runner.run(message, session_id=id, state=state, deps=self.deps)
            elif _is_own_failure(stored[turn]):  # To resume it would be to try until it passes.
                work = self.runner.result(id)
            else:
                work = self.runner.resume(id, deps=self.deps)
            trial.result = await self._drive(trial, work)
            runs.append((await service.read(header)).run())
            for _ in range(MAX_TURNS):
                pending = trial.result.pending if trial.result.status == "paused" else ()
                decided = {p.id: d for p in pending if (d := await self._decide(trial, runs, p))}
                if not decided:
                    break
                trial.result = await self._drive(
                    trial, self.runner.resume(id, decided, deps=self.deps)
                )
                runs[-1] = (await service.read(header)).run()
            if not runs[-1].over or (STOP in text and not is_given):
                break
        if not runs:
            raise ModelError("The simulated user ended the conversation before it began.")

    async def _drive(self, trial: Trial, run: Awaitable[RunResult]) -> RunResult:
        playback = Playback(Recording(), live=True)
        guard = EffectGuard(playback, self.tools, live_tools=self.live_tools)

        def override(writer: SessionWriter) -> Override:
            if writer.session_id == trial.session_id:
                own: Any = OwnSharedKeys(writer.store, f"@{trial.session_id}")
                writer.store, writer.lease = own, writer.lease.replace(shared=None)
            hooks = Hooks(model=(self._ask, self.work.pay), tool=(guard.swap_tool,))
            return Override(innermost=hooks, step_swaps=(guard.swap_step,))

        try:
            with overriding(override):
                return await run
        except RetinueError as error:
            if playback.misses:
                raise _no_stand_in([miss.details["name"] for miss in playback.misses]) from None
            if error.result is None or isinstance(error, UsageError | StoreError):
                raise
            result: RunResult = error.result
            return result

    async def _ask(
        self, ctx: InvocationContext, request: ModelRequest, call_next: NextModel
    ) -> ModelResponse:
        choice: Any = self.model or ctx.model
        return await ask_instead(ctx, choice, request, call_next)

    async def _decide(self, trial: Trial, runs: list[RunLog], pending: Pending) -> Decision | None:
        if pending.kind == "question" and trial.case.user:
            return Answer((await self._user_says(trial, runs, pending)).replace(STOP, "").strip())
        if pending.kind == "question" or (self.live_tools and pending.tool not in self.tools):
            return None  # Only a person may allow a real effect.
        return Allow() if pending.kind == "approval" else Retry()

    async def _user_says(
        self, trial: Trial, runs: Sequence[RunLog], question: Pending | None = None
    ) -> str:
        """The simulated user's next message. The agent's turns are the user's in this request."""
        said = ["Hello. How can I help?"]
        for run in runs:
            said.append(run.start.message)
            for asked, decision in (pair for s in run.steps().values() for pair in s.asked):
                if isinstance(decision, Answer):
                    said += [asked.prompt, as_text(decision.value)]
            said.append(question.prompt if question and run is runs[-1] else run.reply.text)
        messages = [
            Message("assistant", text, "simulated user") if n % 2 else Message("user", text)
            for n, text in enumerate(said)
        ]
        request = ModelRequest(instruction=USER.format(part=trial.case.user), messages=messages)
        answer = await self.work.ask("simulated user", self.user_model, request, trial.session_id)
        if not answer.text.strip():
            raise ModelError("The simulated user wrote nothing.")
        return answer.text


class OwnSharedKeys:
    """A store in which `user:` and `app:` keys end in `suffix`, so that no trial sees another's."""

    def __init__(self, store: Store, suffix: str) -> None:
        self._store = store
        self._suffix = suffix

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    async def shared(self, app_name: str, user_id: str) -> Mapping[str, bytes]:
        stored, suffix = await self._store.shared(app_name, user_id), self._suffix
        return {k.removesuffix(suffix): v for k, v in stored.items() if k.endswith(suffix)}

    async def append(self, lease: Lease, batch: Batch) -> Any:
        publish = {key + self._suffix: value for key, value in batch.publish.items()}
        expect = {key + self._suffix: value for key, value in batch.expect.items()}
        return await self._store.append(lease, batch.replace(publish=publish, expect=expect))


def _checked(cases: Iterable[Case]) -> list[Case]:
    found = list(cases) if isinstance(cases, Iterable) else []
    if not (found and all(isinstance(case, Case) for case in found)):
        raise UsageError("Give a list of one or more cases: [Case(id='c1', input='Hello')].")
    id, count = Counter(case.id for case in found).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{count} cases have the id {id!r}. Reports go by id, so rename them.")
    return found


def _session_id(setup: str, users: str, case: Case, index: int) -> str:
    """What a case expects is left out, since each evaluation scores its trials anew."""
    task = fingerprint(case.id, case.input, case.user, case.state)
    return f"trial-{digest([setup, case.user and users, task], 10)}-{index}"


def _no_stand_in(names: Iterable[str]) -> UsageError:
    return UsageError(
        f"These may have effects, and have no stand-in: {', '.join(dict.fromkeys(names))}. Give "
        "tools={NAME: function} (--stand-in), mark a tool read_only, or let them really run with "
        "live_tools=True (--live-tools)."
    )


def _is_outage(step: StepLog) -> bool:
    """Whether a model was asked and gave no answer, through no fault of the request's size."""
    failure = step.failure if step.model and not step.usage.requests else None
    return failure is not None and failure.code != ContextOverflow.code


def _is_own_failure(run: RunLog) -> bool:
    failure = run.stop and run.stop.failure
    is_stopped = failure and (not failure.aborted or run.status == "cancelled")
    return bool(is_stopped) and not any(map(_is_outage, run.steps().values()))


def _tool_use(step: StepLog) -> ToolUse | None:
    if step.call:
        result, arguments = step.result or ToolResult(), step.call.arguments
        output, error = result.output, result.text if result.is_error else None
    elif step.attempts and step.name not in LISTING_STEPS:
        output, arguments, error = step.result, {}, step.failure and step.failure.message
    else:
        return None
    return ToolUse(
        agent=step.path[-1],
        name=step.name,
        arguments=to_jsonable(arguments),
        result=to_jsonable(output) if error is None else None,
        error=error,
        effect=bool(step.attempts) and error is None,
    )


def _unmet(case: Case, outputs: Any, used: Sequence[tuple[ToolUse, StepLog]]) -> str:
    if absent := missing(case.expect, to_jsonable(outputs)):
        return f"no reply has {', '.join(map(repr, absent))}"
    made = [(use, step) for use, step in used if use.effect]
    if case.effects is None or (
        len(made) == len(case.effects) and all(map(_fits, made, case.effects))
    ):
        return ""
    return f"it made the effects [{spelled(use for use, _ in made)}], not [{spelled(case.effects)}]"


def _fits(made: tuple[ToolUse, StepLog], wanted: ToolCall) -> bool:
    (use, step), arguments = made, to_jsonable(wanted.arguments)
    if use.name != wanted.name or not arguments:
        return use.name == wanted.name
    if step.kind == "step":  # A journal has only a digest of a step's arguments.
        return step.operation.digest == digest(list(arguments.values()))
    given = use.arguments | (step.attempts[-1].arguments or {})
    return any(has_arguments(each, wanted.arguments) for each in (given, use.arguments))
