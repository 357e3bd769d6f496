"""One trial of an evaluation: the agent's conversation with the user of a case."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import msgspec

from retinue.kernel import (
    AgentError,
    Allow,
    Answer,
    ContextOverflow,
    Decision,
    Hooks,
    InvocationContext,
    Journal,
    LimitExceeded,
    Message,
    ModelChoice,
    ModelError,
    ModelRequest,
    ModelResponse,
    Pending,
    Record,
    RetinueError,
    Retry,
    RunLog,
    SessionError,
    StepLog,
    StoreError,
    UsageError,
    as_text,
    clock,
    render,
    to_jsonable,
)
from retinue.runner import Runner
from retinue.runner.override import Override
from retinue.sessions import Batch, Lease, Store
from retinue.sessions.tasks import parent_of
from retinue.sessions.writer import SessionWriter
from retinue.testing.evaluation.reports import Trial
from retinue.testing.evaluation.work import Workbench, overriding
from retinue.testing.models import FunctionModel
from retinue.testing.replay.effects import EffectGuard, StandIns
from retinue.testing.replay.filter import NextModel, ask_instead
from retinue.testing.replay.playback import Playback
from retinue.testing.replay.recording import MessageChains, Recording
from retinue.testing.system.driver import SessionDriver, load_signals
from retinue.testing.system.report import ToolUse, tool_use
from retinue.tools.toolset import LISTING_STEPS

ANSWERS = "retinue.answers"  # The app whose sessions each hold one answer of a trial's model.
MAX_RESUMES = 1000  # After an approval or a deadline, in one trial.
MAX_TURNS = 30
PLAYER = "simulated user"
STOP = "###STOP###"
USER = (
    "You play a person who is writing to an assistant. Your part:\n\n{part}\n\n"
    "Write only that person's next message, briefly. Make up no facts that your part lacks. After "
    "you confirm an action, wait for the assistant to report it done. Once you have what you came "
    f"for, or it is clear that you cannot get it, write only {STOP}"
)


class Unscored(Exception):
    """The simulated user failed, or reached a limit."""

    def __init__(self, cause: Literal["user", "limit"], reason: str) -> None:
        self.cause, self.reason = cause, reason


class NeedsTime(Exception):
    """The trial can only wait for a deadline, and the clock is that of every other trial too."""


@dataclass
class Setup:
    """What the trials of an evaluation share."""

    work: Workbench
    runner: Runner
    tools: StandIns
    live_tools: bool
    model: ModelChoice | None
    user_model: ModelChoice | None
    deps: Any


class Conversation:
    """Runs a trial afresh, since a file or a service that the agent reads may have changed.

    Only its models' answers are used again, for equal requests. But a trial that has made a real
    effect must not make it twice, so that one goes on from where it was stored.
    """

    observes_only = True  # The kernel reads this of a hook's owner, and then copies no history.

    def __init__(self, setup: Setup, trial: Trial) -> None:
        self.setup, self.trial, self.id = setup, trial, trial.session_id
        self.service = setup.work.service
        self.runs: list[RunLog] = []
        self.steps: dict[tuple[str, str, str], StepLog] = {}  # By session, run and key.
        self._guard = EffectGuard(
            Playback(Recording(), live=True), setup.tools, live_tools=setup.live_tools
        )
        self._driver: SessionDriver | None = None
        self._inner: dict[tuple[str, str], RunLog] = {}  # Runs of the agent's own `Runner`s.
        self._chains, self._asked = MessageChains(), Counter[str]()
        self._uid, self._resumes, self._questions = "", 0, 0

    async def hold(self, *, alone: bool) -> str:
        """Bring the trial to its end, or return why it did not get there.

        Time moves only for a trial that runs `alone`. Any other raises `NeedsTime`.
        """
        driver = self._driver = self._driver or await self._begin()
        driver.pass_time = self._pass_time if alone else _needs_time
        try:
            with overriding(self._override):
                await self._converse(driver)
        except RetinueError as error:
            if misses := self._guard.playback.misses:
                raise no_stand_in(miss.details["name"] for miss in misses) from None
            if isinstance(error, UsageError | StoreError | SessionError):
                raise
            driver.note(error.result)
            if isinstance(error, LimitExceeded) and self.setup.work.stopped:
                raise Unscored("limit", error.message) from None
            return f"the run did not end: {error}"
        finally:
            await self._read()
            self.trial.result = driver.result or self.trial.result
        if not self.runs[-1].over:
            return f"the run did not end: {self.trial.result}"
        return "; ".join(f"nothing waited for the signal {name!r}" for name in driver.unsent)

    async def _begin(self) -> SessionDriver:
        setup = self.setup
        if await self.service.store.header("app", self.id):
            await self._read()
            effects = {step.name for step in self.steps.values() if _is_effect(step)}
            if not (setup.live_tools and effects - setup.tools.keys()):
                await self.service.delete_session(session_id=self.id)
        await self._read()
        taken = {step.name for step in self.steps.values() if step.kind == "wait" and step.result}
        signals = {
            name: each for name, each in self.trial.case.signals.items() if name not in taken
        }
        return SessionDriver(self.id, load_signals(signals, {}), self._decide, setup.deps)

    async def _read(self) -> None:
        header = await self.service.require("app", "user", self.id, create=True)
        tasks = await self.service.list_tasks(session_id=self.id)
        runs = {each.id: (await self.service.read(each)).runs() for each in (header, *tasks)}
        self._uid, self.runs = header.uid, runs[self.id]
        logs = {(id, run.id): run for id in runs for run in runs[id]} | self._inner
        self.steps = {
            (*ids, key): step for ids, run in logs.items() for key, step in run.steps().items()
        }

    def tool_calls(self) -> Iterator[tuple[ToolUse, StepLog]]:
        arguments = {effect.call: effect.arguments for effect in self._guard.made}
        for call, step in self.steps.items():
            if _is_effect(step) or (step.call and not step.task_id):
                use = tool_use(step, effect=_is_effect(step), arguments=arguments.get(call, {}))
                use.effect &= use.error is None
                yield use, step

    async def _converse(self, driver: SessionDriver) -> None:
        case, runner, deps = self.trial.case, self.setup.runner, self.setup.deps
        stored = [n for n, run in enumerate(self.runs) if not run.start.task_id]
        for turn in range(max(len(stored) - 1, 0), MAX_TURNS if case.user else 1):
            is_given, is_stored = turn == 0 and case.input is not None, turn < len(stored)
            before = self.runs[: stored[turn]] if is_stored else self.runs
            text = str(case.input) if is_given else await self._user_says(before)
            # A last "yes" often comes with the mark, and the agent must still get to act on it.
            message = text if is_given else text.replace(STOP, "").strip()
            if not (message or is_given):
                break
            if not is_stored:
                state = None if turn else case.state
                result = await runner.run(message, session_id=self.id, state=state, deps=deps)
            elif _is_own_failure(self.runs[-1]):  # To resume it would be to try until it passes.
                result = await runner.result(self.id)
            else:
                result = await runner.resume(self.id, deps=deps)
            await driver.finish(runner, result)
            await self._read()
            if not self.runs[-1].over or (STOP in text and not is_given):
                break
        if not self.runs:
            raise Unscored("user", "The simulated user ended the conversation before it began.")

    def _pass_time(self, seconds: float) -> None:
        self._count_resume()
        clock.skip(seconds)

    def _count_resume(self) -> None:
        self._resumes += 1
        if self._resumes > MAX_RESUMES:
            raise RetinueError(f"It still waited after {MAX_RESUMES:,} approvals and deadlines.")

    def _override(self, writer: SessionWriter) -> Override:
        if is_own := self.id in (writer.session_id, parent_of(writer.session_id)):
            own: Any = OwnSharedKeys(writer.store, f"@{self._uid}")
            writer.store, writer.lease = own, writer.lease.replace(shared=None)
        hooks = Hooks(model=(self._ask,), tool=(self._guard.swap_tool,))
        watch = None if is_own else self._note_inner
        return Override(innermost=hooks, step_swaps=(self._guard.swap_step,), watch=watch)

    def _note_inner(self, journal: Journal, _: Record) -> None:
        if journal.run:
            self._inner[journal.session_id, journal.run.id] = journal.run

    async def _ask(
        self, ctx: InvocationContext, request: ModelRequest, call_next: NextModel
    ) -> ModelResponse:
        work = self.setup.work
        model = await work.model_of(ctx, self.setup.model)
        question = work.session_for(model, request, [self.id, ctx.key], self._chains)
        self._asked[question] += 1
        id = f"{question}-{self._asked[question]}"
        if header := await self.service.store.header(ANSWERS, id):
            text = (await self.service.read(header)).first_state()["answer"]
            answer = msgspec.json.decode(text, type=ModelResponse)
            return await ask_instead(ctx, FunctionModel(lambda _: answer), request, call_next)
        answer = await work.pay(ctx, request, lambda r: ask_instead(ctx, model, r, call_next))
        state = {"answer": as_text(to_jsonable(answer.replace(details={})))}
        await self.service.create_session(app_name=ANSWERS, session_id=id, state=state)
        return answer

    async def _decide(self, run: RunLog, pending: Pending) -> Decision | None:
        setup = self.setup
        if pending.kind == "question" and self.trial.case.user and self._questions < MAX_TURNS:
            self._questions += 1
            await self._read()
            return Answer((await self._user_says(self.runs, pending)).replace(STOP, "").strip())
        if pending.kind == "question" or (setup.live_tools and pending.tool not in setup.tools):
            return None  # Only a person may allow a real effect.
        self._count_resume()
        return Allow() if pending.kind == "approval" else Retry()

    async def _user_says(self, runs: Sequence[RunLog], question: Pending | None = None) -> str:
        """The simulated user's next message. The agent's turns are the user's in this request."""
        said = [Message("user", "Hello. How can I help?")]
        for run in runs:
            if not run.start.task_id:
                said.append(Message("assistant", run.start.message, PLAYER))
            for asked, decision in (pair for s in run.steps().values() for pair in s.asked):
                if isinstance(decision, Answer):
                    said.append(Message("user", asked.prompt))
                    said.append(Message("assistant", as_text(decision.value), PLAYER))
            said.append(Message("user", run.reply.text if run.over else ""))
        said += [Message("user", question.prompt)] if question else []
        instruction = USER.format(part=self.trial.case.user)
        request = ModelRequest(instruction=instruction, messages=render(PLAYER, said))
        try:
            answer = await self.setup.work.ask(PLAYER, self.setup.user_model, request, self.id)
        except (AgentError, LimitExceeded, ModelError) as error:
            cause: Any = "limit" if isinstance(error, LimitExceeded) else "user"
            raise Unscored(cause, error.message) from None
        if not answer.text.strip():
            raise Unscored("user", "The simulated user wrote nothing.")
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


def _is_effect(step: StepLog) -> bool:
    return bool(step.attempts) and step.name not in LISTING_STEPS and not step.task_id


def _needs_time(_: float) -> NoReturn:
    raise NeedsTime


def no_stand_in(names: Iterable[str]) -> UsageError:
    return UsageError(
        f"These may have effects, and have no stand-in: {', '.join(dict.fromkeys(names))}. Give "
        "tools={NAME: function} (--stand-in), mark a tool read_only, or let them really run with "
        "live_tools=True (--live-tools)."
    )


def is_outage(step: StepLog) -> bool:
    """Whether a model was asked and gave no answer, through no fault of the request's size."""
    failure = step.failure if step.model and not step.usage.requests else None
    return failure is not None and failure.code != ContextOverflow.code


def _is_own_failure(run: RunLog) -> bool:
    failure = run.stop and run.stop.failure
    is_stopped = failure and (not failure.aborted or run.status == "cancelled")
    return bool(is_stopped) and not any(map(is_outage, run.steps().values()))
