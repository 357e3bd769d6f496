"""One agent of a pool: a runner and one session."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, fields
from time import monotonic
from typing import Any, Literal, get_args

from msgspec import structs

from retinue.kernel import (
    Decision,
    Event,
    Limits,
    ModelChoice,
    Pending,
    RetinueError,
    SessionError,
    SessionPaused,
    UsageError,
    Value,
    check_model,
    choices,
    fix_surrogates,
    freeze,
    get_logger,
)
from retinue.pool.root import TASK, Root
from retinue.pool.scheduler import LoadedAgent, PoolScheduler
from retinue.pool.stored import is_unfinished
from retinue.runner import RunResult
from retinue.runner.advance import NothingRun
from retinue.runner.arguments import as_limits, as_message
from retinue.runner.queued import InboxClient, QueuedJob, resume_item
from retinue.sessions import Header, Session, items
from retinue.sessions.items import APP, MessageItem, ResumeItem
from retinue.sessions.locks import busy
from retinue.sessions.names import check_name, new_id
from retinue.sessions.tasks import tasks_of

BEGINNING = "beginning"  # The snapshot of an agent that has finished no run.
EVENT_KINDS = [event.kind for event in get_args(Event)]

logger = get_logger("retinue")


class AgentStatus(Value, frozen=True):
    """What a pooled agent is doing, and what it waits for, its background tasks included."""

    id: str
    template_id: str
    state: Literal["READY", "WORKING", "PAUSED"]
    pending: list[Pending]


@dataclass(repr=False, kw_only=True)
class TaskResult(RunResult):
    """The result of `delegate_task`. `template` is the child's."""

    template: str


class PooledAgent:
    """Made by `AgentPool.create`. What it is sent is stored, and answered in order."""

    def __init__(
        self, loaded: LoadedAgent, scheduler: PoolScheduler, handler_tasks: set[asyncio.Task[None]]
    ) -> None:
        runner = loaded.runner
        assert isinstance(runner.agent, Root)
        self.id = loaded.header.id
        self.user_id = loaded.header.user_id
        self.template_id = runner.agent.name
        self.runner = runner
        self._loaded = loaded
        self._root = runner.agent
        self._scheduler = scheduler
        self._service = runner.session_service
        self._handlers: dict[object, tuple[str, Callable[[Any], Any], Context]] = {}
        self._handler_tasks = handler_tasks
        self._storing = asyncio.Lock()  # Calls that overlap reach the inbox in their own order.
        self._unloaded = False
        runner.settings = structs.replace(runner.settings, observer=self._notify)
        runner.inbox = InboxClient(self._service, runner.settings.agents, scheduler)

    def __repr__(self) -> str:
        return f"<PooledAgent {self.id!r} of {self.template_id!r}>"

    async def send(self, message: str) -> RunResult:
        """Answer `message`, as `Runner.run` does, after those that came before it.

        A message is withdrawn if its call is cancelled, or finds the agent paused.
        """
        return await self._ask(MessageItem(self.template_id, as_message(message)), new_id())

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
        if not isinstance(decisions, Mapping | None):
            raise UsageError("Decisions go by pending id: {result.pending[0].id: Allow()}.")
        name = None if by is None else check_name("name for by=", by)
        content = resume_item("", decisions or {}, as_limits(limits), name)
        for task, pending in await self._paused_tasks() if decisions else ():
            if any(item.id in content.decisions for item in pending):
                job = await self.runner.inbox.send(task, content.replace(run_id=task.run_id))
                return await job.result()
        return await self._ask(content, new_id())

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

        run_id = new_id()
        if live is not None:
            self._root.task_models[run_id] = live
        content = MessageItem(self.template_id, task.message, {TASK: freeze(task)})
        result = await self._ask(content, run_id)
        if result.status == "ok":
            self._root.task_models.pop(run_id, None)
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
        self._handlers[token] = kind, fn, copy_context()

        def unsubscribe() -> None:
            self._handlers.pop(token, None)

        return unsubscribe

    async def snapshot(self) -> str:
        """Name the end of its latest finished run, for `AgentPool.fork`. Files are not covered."""
        log = await self._service.read(await self._header())
        latest_first = map(log.run, reversed(range(len(log))))
        return next((run.id for run in latest_first if run.over), BEGINNING)

    async def status(self) -> AgentStatus:
        session, header = await self.session(), await self._header()
        pending = [*session.pending, *(p for _, found in await self._paused_tasks() for p in found)]
        if session.status == "running" or await self._scheduler.has_work(self._loaded, header):
            return AgentStatus(self.id, self.template_id, "WORKING", pending)
        state: Literal["PAUSED", "READY"] = "PAUSED" if session.pending else "READY"
        return AgentStatus(self.id, self.template_id, state, pending)

    async def session(self) -> Session:
        """The agent's conversation and state, as they are stored now."""
        await self._header()
        session = await self._service.get_session(
            app_name=self.runner.app_name, user_id=self.user_id, session_id=self.id
        )
        if session is None:
            raise self._erased()
        return session

    async def _paused_tasks(self) -> list[tuple[Header, list[Pending]]]:
        found = await tasks_of(self._service.store, self._loaded.header)
        paused = [task for task in found if task.status == "paused"]
        return [(task, (await self._service.read(task)).run().pending()) for task in paused]

    async def _header(self) -> Header:
        try:
            return await items.current(self._service.store, self._loaded.header)
        except SessionError:
            raise self._erased() from None

    async def _ask(self, content: MessageItem | ResumeItem, id: str) -> RunResult:
        """Store `content`, and wait for its run. A caller who gives up takes the request back."""
        if self._unloaded:
            raise UsageError(
                f"The agent {self.id!r} is no longer in its pool, so this was not done. "
                f"Load it again with pool.resume({self.id!r})."
            )
        self._service.locks.refuse_if_mine(self._loaded.header)
        self._scheduler.serve()
        item_id, job = content.prefix + id, None
        self._loaded.awaited[item_id] = None
        try:
            async with self._storing:
                header = await self._header()
                if isinstance(content, ResumeItem):
                    content = content.replace(run_id=header.run_id)
                elif is_unfinished(header):
                    await self._refuse_if_paused()
                run_id = header.run_id if isinstance(content, ResumeItem) else id
                job = QueuedJob(self.runner.inbox, header, item_id, run_id, None)
                await items.send(self._service.store, header, content, id)
            self._loaded.is_held = False
            return await self._result(job, header, item_id)
        except BaseException as error:
            has_run = isinstance(error, RetinueError) and error.result is not None
            if job and not (has_run or self._scheduler.is_draining):
                with suppress(RetinueError):
                    await self._take_back(job, item_id, error)
            raise
        finally:
            del self._loaded.awaited[item_id]
            self._scheduler.note_change()
            await items.wake(self._service.store, self.runner.app_name, APP)

    async def _result(self, job: QueuedJob, header: Header, item_id: str) -> RunResult:
        patience = self._scheduler.patience()
        give_up = None if patience is None else monotonic() + patience
        async with self.runner.inbox.watching(header, None) as watch:
            while not self._loaded.task_for(item_id):
                self._scheduler.serve()
                if await job.is_taken():
                    break
                if watch.header.status == "paused" and not (watch.is_live or watch.is_due):
                    await self._refuse_if_paused()
                if give_up is not None and monotonic() > give_up:
                    raise busy(self.id, self._service.wait)
                await watch.look_again()
        # A run in this process has its events, and its error has the traceback.
        if task := self._loaded.task_for(item_id):
            await asyncio.wait([task.task])
            await asyncio.sleep(0)  # The handlers of the last events get to start.
            with suppress(NothingRun):  # The item was refused, and the job says why.
                return task.task.result()
        return await job.result()

    async def _take_back(self, job: QueuedJob, item_id: str, error: BaseException) -> None:
        task = self._loaded.task_for(item_id)
        if task and not task.task.done():
            await task.interrupt()
        is_given_up = task is None and isinstance(error, asyncio.CancelledError)
        if item_id.startswith(MessageItem.prefix) and (is_given_up or not await job.is_taken()):
            await job.stop()

    async def _refuse_if_paused(self) -> None:
        """A runner would close an interrupted run and its doubts. Here they must be decided."""
        if pending := (await self.session()).pending:
            raise SessionPaused(
                f"The agent {self.id!r} awaits a decision, so it takes no new message. Use "
                f"agent.decide. Pending: {', '.join(f'{p.id} ({p.prompt})' for p in pending)}",
                pending=pending,
            )

    def _notify(self, event: Event) -> None:
        for kind, fn, context in self._handlers.values():
            if kind == event.kind:  # In the run's own context, a handler could not use this agent.
                asyncio.get_running_loop().call_soon(self._handle, fn, event, context=context)

    def _handle(self, fn: Callable[[Any], Any], event: Event) -> None:
        try:
            result = fn(event)
        except Exception:
            logger.exception("A handler of %s failed.", event.kind)
            return
        if inspect.isawaitable(result):
            task = asyncio.create_task(_await_handler(event.kind, result))
            self._handler_tasks.add(task)
            task.add_done_callback(self._handler_tasks.discard)

    def _erased(self) -> SessionError:
        return SessionError(
            f"The session of the agent {self.id!r} was pruned or deleted, with its conversation "
            f"and state, so it cannot go on. To start afresh, call pool.destroy({self.id!r}) and "
            "create it again."
        )


async def _await_handler(kind: str, work: Awaitable[Any]) -> None:
    try:
        await work
    except Exception:
        logger.exception("A handler of %s failed.", kind)
