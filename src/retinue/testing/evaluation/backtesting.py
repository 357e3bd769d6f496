"""A backtest: at each recorded model call, what would today's agent do?"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypedDict, Unpack

from retinue._util.checks import check_count
from retinue._util.portal import wait_for
from retinue.analysis.changes import common_start
from retinue.kernel import (
    IMPORTED,
    AgentError,
    BaseAgent,
    BaseFilter,
    InvocationContext,
    LimitExceeded,
    Limits,
    Message,
    Model,
    ModelChoice,
    ModelError,
    ModelRequest,
    ModelResponse,
    SessionError,
    StepLog,
    ToolCall,
    Usage,
    UsageError,
    agents_in,
    check_model,
    chosen_model,
    collect,
    estimate_usage,
    key_order,
    now,
    resolve_model,
    system,
)
from retinue.models import prices
from retinue.models.hosted import HostedModel
from retinue.models.wrappers import Wrapper
from retinue.runner import Runner
from retinue.runner.derived import agent_of, runner_for
from retinue.sessions import Header, SessionService
from retinue.sessions.names import new_id
from retinue.sessions.tasks import parent_of
from retinue.testing.evaluation.follow import RecordedCall, follow
from retinue.testing.evaluation.reports import (
    BacktestReport,
    EffectChange,
    Move,
    StepChange,
    StepGap,
    WorkProgress,
    save_report,
)
from retinue.testing.evaluation.sources import Source, opened
from retinue.testing.evaluation.work import CONCURRENCY, Db, OnProgress, Workbench, working
from retinue.testing.replay.recording import MessageChains, ask_alike

UNLIMITED = Limits(model_calls=None, tool_calls=None, transfers=None, calls=None)
SAME_MEANING = "Do the two replies tell the reader the same facts, decisions and requests?"
UNKNOWN_MODEL = (
    "no answer was as recorded, to the old prompt either. A new model may be the cause, and an "
    "import does not name the old model. Give the agent that, and today's as model= (--model)"
)


class BacktestOptions(TypedDict, total=False):
    model: ModelChoice | None
    limit: int | None
    trials: int
    judge: ModelChoice | None
    db: Db
    app_name: str
    deps: Any
    filters: Iterable[BaseFilter]
    limits: Limits | None
    concurrency: int
    progress: OnProgress


def backtest(
    agent: BaseAgent | Runner, source: Source, **options: Unpack[BacktestOptions]
) -> BacktestReport:
    """`backtest_async`, from sync code."""
    return wait_for(lambda: backtest_async(agent, source, **options))


async def backtest_async(
    agent: BaseAgent | Runner,
    source: Source,
    *,
    model: ModelChoice | None = None,
    limit: int | None = None,
    trials: int = 3,
    judge: ModelChoice | None = None,
    db: Db = None,
    app_name: str = "app",
    deps: Any = None,
    filters: Iterable[BaseFilter] = (),
    limits: Limits | None = None,
    concurrency: int = CONCURRENCY,
    progress: OnProgress = None,
) -> BacktestReport:
    """Ask `agent` at each model call in `source`, a store or JSON lines. No tool or step runs.

    Args:
        agent: Or its `Runner`, whose filters, model and `deps_factory` then apply.
        model: Answers in place of every agent's own.
        limit: Only so many conversations: a store's latest, or a file's first.
        trials: How often a step that differs is asked again, of the new system and of the old.
        judge: A model that compares wording. Without one, any two texts are the same.
        db: Keeps the answers and the report, so that no answer is paid for twice.
        app_name: The source's app.
        filters: Those that the agent's `Runner` has.
        limits: Those that are named bind the whole backtest.
        progress: Gets the count and the cost so far. By default a terminal shows them.

    The old system is the recorded request, sent to the recorded model's name at the agent's
    provider. Typed output is compared too, except for its strings of several words.
    """
    given, (agent,) = agent, agents_in([agent_of(agent)], "things that are backtested")
    check_model(model)
    check_model(judge)
    check_count("limit", limit, optional=True)
    check_count("trials", trials, least=0)
    # A runner's model stays, as an agent's own does, so that the old system can be asked.
    default = (given.settings.model if isinstance(given, Runner) else None) or model
    new_runner = partial(
        runner_for, given, model=default, filters=collect(filters), limits=UNLIMITED
    )
    if db is not None and _is_same(db, source):
        raise UsageError("db is the source, which a backtest only reads. Name another database.")
    async with (
        opened(source, app_name, limit) as (service, headers),
        working(db, limits, progress) as work,
    ):
        work.app_name = app_name
        count = sum(not parent_of(header.id) for header in headers)
        report = BacktestReport(id=new_id(), agent=agent.name, time=now(), conversations=count)
        test = Backtest(new_runner, service, work, report, model, judge, trials, deps)
        await work.each(headers, test.estimate, concurrency, "")
        work.progress(WorkProgress(0, len(headers), "conversations", test.planned))
        await work.each(headers, test.compare, concurrency, "conversations")
        test.conclude(agent)
        if isinstance(source, str | os.PathLike) and not service.store.durable:
            await test.keep_conversations(app_name)
        await save_report(work.service, report, app_name)
        return report


@dataclass
class Backtest:
    new_runner: Callable[[], Runner]
    source: SessionService
    work: Workbench
    report: BacktestReport
    model: ModelChoice | None
    judge: ModelChoice | None
    trials: int
    deps: Any
    planned: Usage = field(default_factory=Usage)
    turns: dict[tuple[str, str], int] = field(default_factory=dict)  # By session and run.

    async def estimate(self, header: Header) -> None:
        """Add the calls that `header` needs, and that are not stored, to `planned`."""
        chains = MessageChains()
        last: dict[str, tuple[Sequence[Message], int]] = {}  # Each agent's messages, and tokens.

        async def visit(call: RecordedCall) -> None:
            step = call.step

            async def count(ctx: InvocationContext, request: ModelRequest) -> ModelResponse:
                model = await self.work.model_of(ctx, self.model)
                before, tokens = last.get(ctx.agent.name, ([], 0))
                shared = common_start(before, request.messages)
                tokens -= _estimate(ModelRequest(messages=before[shared:]), step).input_tokens
                tokens += _estimate(
                    ModelRequest(messages=request.messages[shared:]), step
                ).input_tokens
                last[ctx.agent.name] = request.messages, tokens
                usage = _estimate(request.replace(messages=[]), step) + Usage(input_tokens=tokens)
                id = self.work.session_for(model, request, call.purpose, chains)
                stored = await self.work.service.store.header(self.work.app_name, id)
                if not (stored and stored.status == "ok"):
                    self.planned += usage.replace(cost=prices.price(model, usage, {}))
                response: ModelResponse = step.result.replace(usage=usage)
                return response

            with suppress(ModelError):  # The comparison reports it.
                await call.filtered(count)

        await follow(self.new_runner(), header, await self.source.read(header), visit, self.deps)

    async def compare(self, header: Header) -> None:
        chains = MessageChains()

        async def visit(call: RecordedCall) -> None:
            self.turns.setdefault((header.id, call.context.run.id), len(self.turns))
            try:
                await self._compare(call, chains)
                self.report.steps += 1
            except (AgentError, LimitExceeded, ModelError) as error:
                self.report.errors.append(call.gap(error.message))
            except UsageError as error:
                self.work.mistake = error
                raise

        log = await self.source.read(header)
        if gap := await follow(self.new_runner(), header, log, visit, self.deps):
            self.report.unfollowed.append(gap)

    async def _compare(self, call: RecordedCall, chains: MessageChains) -> None:
        work, step, user = self.work, call.step, call.header.user_id
        ask = partial(work.ask, purpose=call.purpose, user_id=user, deps=self.deps, chains=chains)
        asked: list[tuple[InvocationContext, Model, ModelRequest, ModelResponse]] = []

        async def first(ctx: InvocationContext, request: ModelRequest) -> ModelResponse:
            model = await work.model_of(ctx, self.model)
            asked.append((ctx, model, request, await ask(ctx.agent.name, model, request)))
            return asked[-1][-1]

        async def differing(*answers: ModelResponse) -> list[Move]:
            is_typed = bool(asked and asked[-1][2].output_schema)
            return [_move(a) for a in answers if not await self._is_kept(call, a, is_typed)]

        answers, old_kept, session = [await call.filtered(first)], None, ""
        if not await differing(*answers):
            return
        if asked:
            ctx, model, request, unfiltered = asked[-1]
            session = work.session_for(model, request, call.purpose, chains)
        # What today's filters made of an answer that was as recorded is no noise of the model's.
        if asked and self.trials and await differing(unfiltered):
            again = range(self.trials)
            answers += [await ask(ctx.agent.name, model, request, trial=n + 1) for n in again]
            old = await _old_system(ctx, call, model, request, unfiltered.model, bool(self.model))
            if old == (model, request):
                old_kept = self.trials - len(await differing(*answers[1:]))
            elif old:
                with suppress(AgentError):  # The old model may be retired.
                    old_answers = [await ask(step.path[-1], *old, trial=n) for n in again]
                    old_kept = self.trials - len(await differing(*old_answers))
        others = await differing(*answers)
        change = StepChange(
            session_id=call.header.id,
            user_id=user,
            step=call.place,
            agent=self.report.agent if step.path[-1] == IMPORTED else step.path[-1],
            was=_move(step.result),
            now=max(others, key=lambda move: sum(move.calls == m.calls for m in others)),
            trial_session_id=session,
            asked=len(answers),
            kept=len(answers) - len(others),
            old_kept=old_kept,
        )
        is_noise = change.kept or (old_kept is not None and old_kept * 2 <= self.trials)
        (self.report.unstable if is_noise else self.report.changes).append(change)
        if step.path[-1] == IMPORTED and change.kept == old_kept == 0 and not self.model:
            self.report.errors.append(call.gap(UNKNOWN_MODEL))

    async def _is_kept(self, call: RecordedCall, answer: ModelResponse, is_typed: bool) -> bool:
        was, user = call.step.result, call.header.user_id
        if not _acts_alike(was, answer, is_typed):
            return False
        if self.judge is None or answer.tool_calls or answer.text == was.text:
            return True
        replies = {"first": was.text, "second": answer.text}
        return await self.work.judge(self.judge, SAME_MEANING, replies, call.purpose, user)

    async def keep_conversations(self, app_name: str) -> None:
        """Store those of a file that the report names, so that the Studio can open them."""
        report = self.report
        rows: list[Any] = [*report.changes, *report.unstable, *report.unfollowed, *report.errors]
        for id, user in {row.session_id: row.user_id for row in rows}.items():
            text = await self.source.export_session(app_name=app_name, user_id=user, session_id=id)
            with suppress(SessionError):  # An earlier backtest stored it.
                await self.work.service.import_session(text)

    def conclude(self, agent: BaseAgent) -> None:
        def place(row: StepChange | StepGap) -> tuple[str, int, list[int]]:
            run_id, _, key = row.step.rpartition("/")
            return row.session_id, self.turns.get((row.session_id, run_id), 0), key_order(key)

        report = self.report
        for rows in report.changes, report.unstable, report.unfollowed, report.errors:
            rows.sort(key=place)
        report.effects = _effects(agent, report.changes)
        report.usage, report.stopped = self.work.usage, self.work.stopped


async def _old_system(
    ctx: InvocationContext,
    call: RecordedCall,
    model: Model,
    request: ModelRequest,
    answered_as: str,
    is_replaced: bool,
) -> tuple[Model, ModelRequest] | None:
    """The model and the request of the recorded call, if both can be had again."""
    step = call.step
    if not (requests := call.context.requests.get(step.key)):
        return None  # A filter gave the recorded answer.
    old, own = requests[-1], model
    if is_replaced:
        with suppress(UsageError):  # The agent names no model of its own.
            own = resolve_model(ctx, await chosen_model(ctx))
    if step.path[-1] == IMPORTED:
        # An import names no model and has no tools, so today's are the best guess at both.
        old = request.replace(instruction=old.instruction, messages=old.messages)
        offered = {tool.name for tool in request.tools}
        is_new = own is not model or not ask_alike(old, request)
        has_tools = offered.issuperset(call.name for call in step.result.tool_calls)
        return (own, old) if is_new and has_tools else None
    if ask_alike(old, request):
        old = request
    if own is not model and step.model == own.name:
        return own, old
    if step.model in (model.name, answered_as):
        return model, old
    while isinstance(own, Wrapper):
        own = resolve_model(ctx, own.model)
    return (own.with_name(step.model), old) if isinstance(own, HostedModel) else None


def _estimate(request: ModelRequest, step: StepLog) -> Usage:
    return estimate_usage(request, step.result.replace(usage=Usage()))


def _acts_alike(was: ModelResponse, answer: ModelResponse, is_typed: bool) -> bool:
    if was.tool_calls or answer.tool_calls:
        return not any(_difference(_move(was).calls, _move(answer).calls))
    if is_typed:
        with suppress(ValueError, RecursionError):
            return bool(_decided(json.loads(was.text)) == _decided(json.loads(answer.text)))
    return bool(was.text.strip()) == bool(answer.text.strip())


def _decided(output: Any) -> Any:
    """Typed output without its wording, which is any text of several words."""
    if isinstance(output, dict):
        return {key: _decided(value) for key, value in output.items()}
    if isinstance(output, list):
        return [_decided(item) for item in output]
    return "" if isinstance(output, str) and len(output.split()) > 1 else output


def _difference(was: Sequence[ToolCall], now: Sequence[ToolCall]) -> tuple[set[str], set[str]]:
    """The names of the calls that only the first has, and of those that only the second has."""
    gone, new = set(), list(now)
    for call in was:
        if call in new:
            new.remove(call)
        else:
            gone.add(call.name)
    return gone, {call.name for call in new}


def _effects(agent: BaseAgent, changes: Sequence[StepChange]) -> list[EffectChange]:
    tools = [tool for each in system([agent]).values() for tool in each.tools]
    harmless = {t.name for t in tools if t.read_only or t.is_control_flow or t.delegates}
    harmless |= {"transfer_to_agent", "final_answer"}
    found: dict[tuple[str, Any], dict[str, None]] = {}
    for change in changes:
        gone, new = _difference(change.was.calls, change.now.calls)
        for name in sorted((gone | new) - harmless):
            how = "no longer called" if name not in new else "newly called"
            how = "called with other arguments" if name in gone & new else how
            found.setdefault((name, how), {})[change.session_id] = None
    effects = [EffectChange(name, how, list(ids)) for (name, how), ids in found.items()]
    return sorted(effects, key=lambda effect: -len(effect.sessions))


def _move(response: ModelResponse) -> Move:
    return Move(response.text, tuple(call.replace(id="") for call in response.tool_calls))


def _is_same(db: Db, source: Source) -> bool:
    if isinstance(db, str | os.PathLike) and isinstance(source, str | os.PathLike):
        with suppress(OSError):
            return os.path.samefile(db, source)
    return db == source
