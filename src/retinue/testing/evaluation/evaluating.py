"""An evaluation: each case tried several times, and scored."""

from __future__ import annotations

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, Unpack

from retinue._util.checks import check_count
from retinue._util.portal import wait_for
from retinue.kernel import (
    BaseAgent,
    BaseFilter,
    LimitExceeded,
    Limits,
    ModelChoice,
    StepLog,
    ToolCall,
    UsageError,
    agents_in,
    check_model,
    collect,
    digest,
    now,
    system,
    to_jsonable,
)
from retinue.runner import Runner
from retinue.runner.derived import agent_of, runner_for
from retinue.sessions.names import new_id
from retinue.testing.clock import virtual_time
from retinue.testing.evaluation.fingerprint import fingerprint
from retinue.testing.evaluation.reports import Case, EvalReport, Trial, save_report
from retinue.testing.evaluation.trials import (
    Conversation,
    NeedsTime,
    Setup,
    Unscored,
    is_outage,
    no_stand_in,
)
from retinue.testing.evaluation.work import (
    CONCURRENCY,
    Db,
    OnProgress,
    Workbench,
    current_work,
    working,
)
from retinue.testing.replay.effects import StandIns, checked_stand_ins, is_own_code
from retinue.testing.system.matching import has_arguments, missing
from retinue.testing.system.report import ToolUse, spelled

Scorer = Callable[[Trial], bool | Awaitable[bool]]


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


def evaluate(
    agent: BaseAgent | Runner, cases: Iterable[Case], **options: Unpack[EvalOptions]
) -> EvalReport:
    """`evaluate_async`, from sync code."""
    return wait_for(lambda: evaluate_async(agent, cases, **options))


async def evaluate_async(
    agent: BaseAgent | Runner,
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
        agent: Or its `Runner`, whose filters, limits, model and `deps_factory` then apply.
        scorers: Functions of a `Trial`, sync or async, that return True or False.
        tools: Stand-ins for tools and steps, by name. An effect needs one, or `live_tools`.
        live_tools: Let the others really run. One that needs approval fails its trial.
        model: Answers in place of every agent's own.
        user_model: Plays the simulated users. By default `model`, or else the agent's.
        db: Keeps the trials and the report, and the answers, so that none is paid for twice.
        filters: Those that the agent's `Runner` has.
        limits: Those that are named bind the whole evaluation.
    """
    given, (agent,) = agent, agents_in([agent_of(agent)], "things that are evaluated")
    check_model(model)
    check_model(user_model)
    check_count("trials", trials)
    cases, scorers, tools = _checked(cases), list(scorers), checked_stand_ins(tools)
    if not all(map(callable, scorers)):
        raise UsageError("A scorer is a function of the trial that returns True or False.")
    own = [tool for each in system([agent]).values() for tool in each.tools]
    bare = [t.name for t in own if not (t.read_only or is_own_code(t) or t.name in tools)]
    if bare and not live_tools:
        raise no_stand_in(bare)
    new_runner = partial(runner_for, given, model=model, filters=collect(filters), deps=deps)
    own_runner = new_runner()
    settings = own_runner.settings
    user_model = user_model or model or agent.model or settings.model
    parts = settings.model, settings.limits, own_runner.filters, own_runner.deps_factory
    version = fingerprint(agent, model, tools, live_tools, deps, parts)
    users = fingerprint(user_model)
    rows = [
        Trial(case=case, index=index, session_id=_session_id(version, users, case, index))
        for case in cases
        for index in range(trials)
    ]
    async with working(db, limits, progress) as work:
        runner = new_runner(session_service=work.service, limits=limits)
        setup = Setup(work, runner, tools, live_tools, model, user_model, deps)
        await _try_all([Conversation(setup, row) for row in rows], scorers, work, concurrency)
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


async def _try_all(
    talks: list[Conversation], scorers: Sequence[Scorer], work: Workbench, concurrency: int
) -> None:
    waiting: list[Conversation] = []

    async def beside_others(talk: Conversation) -> None:
        try:
            await _try(talk, scorers, alone=False)
        except NeedsTime:
            waiting.append(talk)

    async def alone(talk: Conversation) -> None:
        with virtual_time():
            await _try(talk, scorers, alone=True)

    await work.each(talks, beside_others, concurrency, "trials")
    await work.each(waiting, alone, 1, "waiting trials")


async def _try(talk: Conversation, scorers: Sequence[Scorer], *, alone: bool) -> None:
    trial = talk.trial
    try:
        trial.reason = await talk.hold(alone=alone)
    except Unscored as error:
        trial.error, trial.reason = error.cause, error.reason
    trial.replies = [run.reply.text for run in talk.runs if run.over]
    used = list(talk.tool_calls())
    trial.tool_calls = [use for use, _ in used]
    if not trial.reason:
        outputs = [trial.replies, [run.reply.output for run in talk.runs]]
        trial.reason = _unmet(trial.case, outputs, used) or await _score(trial, scorers)
    trial.passed = not trial.reason
    if trial.reason and not trial.error and any(map(is_outage, talk.steps.values())):
        trial.error = "provider"


async def _score(trial: Trial, scorers: Sequence[Scorer]) -> str:
    """Why the trial does not pass its scorers, if it does not."""
    if not (scorers or trial.case.expect or trial.case.effects is not None):
        trial.error = "unscored"
        return "nothing scores it: give the case expect= or effects=, or give a scorer"
    for scorer in scorers:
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


def _checked(cases: Iterable[Case]) -> list[Case]:
    found = list(cases) if isinstance(cases, Iterable) else []
    if not (found and all(isinstance(case, Case) for case in found)):
        raise UsageError("Give a list of one or more cases: [Case(id='c1', input='Hello')].")
    id, count = Counter(case.id for case in found).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{count} cases have the id {id!r}. Reports go by id, so rename them.")
    return found


def _session_id(version: str, users: str, case: Case, index: int) -> str:
    """What a case expects is left out, since each evaluation scores its trials anew."""
    task = fingerprint(case.id, case.input, case.user, case.state, case.signals)
    return f"trial-{digest([version, case.user and users, task], 10)}-{index}"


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
    if step.kind == "step" and not use.arguments:  # A journal has only a digest of a step's.
        return step.operation.digest == digest(list(arguments.values()))
    given = use.arguments | (step.attempts[-1].arguments or {})
    return any(has_arguments(each, wanted.arguments) for each in (given, use.arguments))
