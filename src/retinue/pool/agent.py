"""One agent of a pool: a runner and one session."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from retinue.kernel import (
    Decision,
    Event,
    Limits,
    ModelChoice,
    Pending,
    SessionError,
    SessionLog,
    SessionPaused,
    UsageError,
    Value,
    check_model,
    choices,
    fix_surrogates,
    get_logger,
)
from retinue.pool.root import IN_ROOM, SAID, TASK, Root
from retinue.runner import Runner, RunResult, RunStream
from retinue.sessions import Session, SessionService

BEGINNING = "beginning"  # The snapshot of an agent that has finished no run.
EVENT_KINDS = [event.kind for event in get_args(Event)]

logger = get_logger("retinue")
_in_a_run: ContextVar[bool] = ContextVar("in_a_run", default=False)


class AgentStatus(Value, frozen=True):
    """What a pooled agent is doing, and what it waits for."""

    id: str
    template_id: str
    state: Literal["READY", "WORKING", "PAUSED"]
    pending: list[Pending]


@dataclass(repr=False, kw_only=True)
class TaskResult(RunResult):
    """The result of `delegate_task`. `template` is the child's."""

    template: str


class PooledAgent:
    """Made by `AgentPool.create`. Overlapping calls are done one at a time, in order."""

    def __init__(
        self, id: str, root: Root, runner: Runner, deps: Any, handler_tasks: set[asyncio.Task[None]]
    ) -> None:
        self.id = id
        self.template_id = root.name
        self.runner = runner
        self._deps = deps
        self._root = root
        self._handlers: dict[object, tuple[str, Callable[[Any], Any]]] = {}
        self._handler_tasks = handler_tasks
        self._turn = asyncio.Lock()
        self._streams: set[RunStream] = set()
        self._queued = 0  # Runs under way or in the queue.
        self._last_run_ok = False  # Whether the agent's last run is known to have finished.
        self._unloaded = False
        self._stopped = False

    def __repr__(self) -> str:
        return f"<PooledAgent {self.id!r} of {self.template_id!r}>"

    async def send(self, message: str) -> RunResult:
        """Answer `message`, as `Runner.run` does."""
        return await self._run(self._stream(message), self._refuse_if_paused)

    async def decide(
        self, pending_id: str, decision: Decision, *, by: str | None = None
    ) -> RunResult:
        """Decide one pending item, the agent's own or a descendant's, and go on."""
        return await self.resume({pending_id: decision}, by=by)

    async def resume(
        self,
        decisions: Mapping[str, Decision] | None = None,
        *,
        limits: Limits | None = None,
        by: str | None = None,
    ) -> RunResult:
        """Go on with a paused, failed or crashed run, as `Runner.resume` does."""
        stream = self.runner.resume_stream(
            self.id, decisions, deps=self._deps, limits=limits, by=by
        )
        return await self._run(stream)

    async def delegate_task(
        self,
        description: str,
        prompt: str,
        agent_template_id: str,
        context: str | None = None,
        model: ModelChoice | Mapping[str, str] | None = None,
    ) -> TaskResult:
        """Do what this agent's `task_run` would, under the same limits, as a turn of its own.

        `model` is a name at this agent's provider, "provider:name", `{"provider": ..., "model":
        ...}` or a model. A model object is not stored, so after a restart the child does without.
        """
        assert self._root.tasks is not None
        named = model if isinstance(model, str | Mapping) else None
        arguments = {"description": description, "prompt": prompt, "context": context}
        task = self._root.tasks.task(
            {**arguments, "agent_template_id": agent_template_id, "model": named}
        )
        task = task.replace(message=fix_surrogates(task.message))
        live = None if isinstance(model, str | Mapping) else model
        check_model(live)

        async def choose_model() -> None:
            await self._refuse_if_paused()
            self._root.task_models = {} if live is None else {task.message: live}

        result = await self._run(self._stream(task.message, {TASK: task}), choose_model)
        shown = {field.name: getattr(result, field.name) for field in fields(result)}
        done = TaskResult(**shown, template=task.template_id)
        vars(done).update(vars(result))  # The state, messages and events are not fields.
        return done

    def on(self, kind: str, fn: Callable[[Any], Any]) -> Callable[[], None]:
        """Call `fn(event)` for each event of that kind, a child's too. Returns its unsubscribe.

        An async `fn` runs in a task of its own, and may use this agent. A failure is logged.
        """
        if kind not in EVENT_KINDS:
            raise UsageError(f"There is no event {kind!r}. {choices(kind, EVENT_KINDS)}")
        if not callable(fn):
            raise UsageError(f"A handler is a function of the event, and {fn!r} is not.")
        token = object()
        self._handlers[token] = kind, fn

        def unsubscribe() -> None:
            self._handlers.pop(token, None)

        return unsubscribe

    async def snapshot(self) -> str:
        """Name the end of its latest finished run, for `AgentPool.fork`. Files are not covered."""
        log = await read_log(self.runner.session_service, self.runner.app_name, self.id)
        latest_first = map(log.run, reversed(range(len(log))))
        return next((run.id for run in latest_first if run.over), BEGINNING)

    async def status(self) -> AgentStatus:
        session = await self.session()
        if self._queued or session.status == "running":
            return AgentStatus(self.id, self.template_id, "WORKING", session.pending)
        state: Literal["PAUSED", "READY"] = "PAUSED" if session.pending else "READY"
        return AgentStatus(self.id, self.template_id, state, session.pending)

    async def session(self) -> Session:
        """The agent's conversation and state, as they are stored now."""
        service = self.runner.session_service
        session = await service.get_session(app_name=self.runner.app_name, session_id=self.id)
        if session is None:
            raise SessionError(f"The agent {self.id!r} has been deleted from its store.")
        return session

    async def _refuse_if_paused(self) -> None:
        """A runner would close an interrupted run and its doubts. Here they must be decided."""
        if self._last_run_ok:
            return
        if pending := (await self.session()).pending:
            raise SessionPaused(
                f"The agent {self.id!r} awaits a decision, so it takes no new message. Use "
                f"agent.decide. Pending: {', '.join(f'{p.id} ({p.prompt})' for p in pending)}",
                pending=pending,
            )

    async def _hear(self, message: str, speaker: str) -> RunResult:
        """As `send`, for what was said in a room."""
        return await self._run(self._stream(message, {IN_ROOM: speaker}), self._refuse_if_paused)

    async def _remember(self, cue: str, text: str) -> None:
        """Add `text` to the conversation as its own answer to `cue`, with no model call."""
        await self._run(self._stream(cue, {SAID: text}))

    async def _unload(self, timeout: float | None) -> None:
        """Take no more work, and give what it has `timeout` seconds. What is stopped can resume."""
        self._unloaded = True
        if _in_a_run.get():
            return  # The caller's run may be this agent's own, and would wait for itself.
        try:
            async with asyncio.timeout(timeout), self._turn:
                pass
        except TimeoutError:
            pass
        except asyncio.CancelledError:
            self._unloaded = False
            raise
        self._stopped = True
        for stream in list(self._streams):
            await stream.stop()

    def _stream(self, message: str, state: Mapping[str, Any] | None = None) -> RunStream:
        return self.runner.stream(message, session_id=self.id, state=state, deps=self._deps)

    async def _run(
        self, stream: RunStream, prepare: Callable[[], Awaitable[None]] | None = None
    ) -> RunResult:
        if self._unloaded:
            raise self._gone()
        self._queued += 1
        try:
            # Agents that call each other could wait for ever in this queue. The session's own
            # lock refuses that at once, or after a while.
            async with nullcontext() if _in_a_run.get() else self._turn:
                if self._stopped:
                    raise self._gone()
                if prepare is not None:
                    await prepare()
                return await self._follow(stream)
        finally:
            self._queued -= 1

    async def _follow(self, stream: RunStream) -> RunResult:
        outside, self._last_run_ok = _in_a_run.get(), False
        _in_a_run.set(True)  # The run's task copies this, and the handlers do not.
        async with stream:
            _in_a_run.set(outside)
            self._streams.add(stream)
            try:
                async for event in stream:
                    self._notify(event)
            finally:
                self._streams.discard(stream)
        self._last_run_ok = stream.result.status == "ok"
        await asyncio.sleep(0)  # The handlers of the last events get to start.
        return stream.result

    def _notify(self, event: Event) -> None:
        for kind, fn in list(self._handlers.values()):
            if kind == event.kind:
                try:
                    result = fn(event)
                except Exception:
                    logger.exception("A handler of %s failed.", kind)
                    continue
                if inspect.isawaitable(result):
                    task = asyncio.create_task(_await_handler(kind, result))
                    self._handler_tasks.add(task)
                    task.add_done_callback(self._handler_tasks.discard)

    def _gone(self) -> UsageError:
        return UsageError(
            f"The agent {self.id!r} is no longer in its pool, so this was not done. "
            f"Load it again with pool.resume({self.id!r})."
        )


async def read_log(service: SessionService, app_name: str, id: str) -> SessionLog:
    return await service.read(await service.require(app_name, "user", id))


async def _await_handler(kind: str, work: Awaitable[Any]) -> None:
    try:
        await work
    except Exception:
        logger.exception("A handler of %s failed.", kind)
