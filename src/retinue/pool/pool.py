"""Long-lived agents, made from templates and kept by id."""

from __future__ import annotations

import asyncio
import builtins
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Literal, Self

from retinue._util.checks import check_count
from retinue.kernel import (
    SHARED,
    BaseFilter,
    Limits,
    ModelChoice,
    RetinueError,
    SessionError,
    UsageError,
    check_model,
    choices,
    collect,
)
from retinue.pool.agent import BEGINNING, AgentStatus, PooledAgent
from retinue.pool.budget import ExchangeData, SharedBudget
from retinue.pool.messaging import SendMessageTool
from retinue.pool.relay import Relays
from retinue.pool.root import Root
from retinue.pool.scheduler import LoadedAgent, PoolScheduler
from retinue.pool.stored import ORIGIN, ROOM, StoredAgents, is_unfinished
from retinue.pool.tasks import Catalog, Folder, TaskTool
from retinue.pool.template import AgentTemplate, Subagents
from retinue.runner import Runner
from retinue.runner.arguments import as_limits
from retinue.runner.settings import DepsFactory, check_deps_factory
from retinue.sessions import Header, SessionService, Store
from retinue.sessions.names import check_name
from retinue.sessions.service import state_writes
from retinue.tools.workspace import workspaces_of


class AgentPool:
    """Up to `max_agents` agents, each with a session named by its id. Use it from one event loop.

    `workspace` is the folder of the built-in file and shell tools. `model` serves the agents and
    templates that name none. `deps` or `deps_factory`, `limits` and `filters` go to every run.
    """

    def __init__(
        self,
        templates: Iterable[AgentTemplate],
        *,
        session_service: SessionService | Store | str | os.PathLike[str] | None = None,
        workspace: Folder = None,
        max_agents: int = 50,
        model: ModelChoice | None = None,
        deps: Any = None,
        deps_factory: DepsFactory | None = None,
        limits: Limits | None = None,
        filters: Iterable[BaseFilter] | None = (),
        app_name: str = "app",
    ) -> None:
        check_count("max_agents", max_agents)
        check_model(model)
        self.max_agents = max_agents
        self.model = model
        self.deps = deps
        self.deps_factory = check_deps_factory(deps_factory, deps)
        self.limits = limits
        self.filters = collect(filters)
        self.app_name = app_name
        self._handler_tasks: set[asyncio.Task[None]] = set()
        self._budget = SharedBudget(
            as_limits(limits) or Limits(),
            lambda room_id, run_id: self._relays.catch_up(room_id, run_id),
            lambda exchange, user_id: self._stored.spent_in(exchange, user_id),
        )
        send_message = SendMessageTool(lambda: self._scheduler, self._budget)
        self._catalog = Catalog(templates, workspace, [send_message])
        self._catalog.check(self.filters)
        self._borrowed = isinstance(session_service, SessionService | Store)
        if not isinstance(session_service, SessionService):
            session_service = SessionService(session_service)
        self.session_service = session_service
        self._agents: dict[str, PooledAgent] = {}
        self._changing: dict[str, asyncio.Event] = {}  # Ids that are being loaded or unloaded.
        self._closed = False

    async def create(
        self,
        id: str,
        *,
        template_id: str,
        model: ModelChoice | None = None,
        metadata: Mapping[str, Any] | None = None,
        user_id: str | None = None,
    ) -> PooledAgent:
        """A new agent, with `metadata` as its initial state. Only a model string is stored.

        The `user:` and `app:` keys of `metadata` are shared, so they need a `user_id`. If an agent
        with this id was destroyed, its conversation is kept as the session "ID-destroyed-...".
        """
        shared = [write.key for write in state_writes(metadata) if write.key.startswith(SHARED)]
        if shared and user_id is None:
            raise UsageError(
                f"The metadata has {shared[0]!r}, which is not the agent's own: every agent of "
                "the same user or app would get that value. Drop the prefix, or give user_id=."
            )
        if _id(id).startswith(ROOM):
            raise UsageError(f"Ids that start with {ROOM!r} are those of rooms. Choose another.")
        with self._reserve(id):
            runner = self._runner(template_id, model)
            origin = {"template": template_id, "model": model if isinstance(model, str) else None}
            state = {**(metadata or {}), ORIGIN: origin}
            owner = check_name("user_id", "user" if user_id is None else user_id)
            return self._load(runner, await self._stored.create(id, owner, state))

    def get(self, id: str) -> PooledAgent | None:
        return self._agents.get(_id(id))

    def list(self, prefix: str = "") -> builtins.list[str]:
        """The ids of the agents that are loaded, oldest first."""
        _text(prefix, "A prefix", "Give it as in pool.list(prefix='coder-').")
        return [id for id in self._agents if id.startswith(prefix)]

    async def status(self, id: str) -> AgentStatus | None:
        """What the agent is doing, or None if it is not loaded."""
        agent = self.get(id)
        return await agent.status() if agent else None

    async def fork(self, id: str, snapshot: str | None = None) -> PooledAgent:
        """An agent of its own that starts from `snapshot`, or from the latest finished run.

        The two share the workspace's files, which are not copied.
        """
        if (parent := self.get(id)) is None:
            raise UsageError(f"There is no agent {id!r} in the pool. {choices(id, self._agents)}")
        if snapshot is not None:
            _text(snapshot, "A snapshot", "Give it as in pool.fork(id, await agent.snapshot()).")
        new_id = f"{id[:200]}-fork-{os.urandom(4).hex()}"
        with self._reserve(new_id):
            runner = self._runner(parent.template_id, parent.runner.settings.model)
            header = await parent._header()
            if snapshot == BEGINNING:
                log = await self.session_service.read(header)
                await self._stored.create(new_id, parent.user_id, log.first_state())
            else:
                await parent.runner.fork(
                    id, snapshot, user_id=parent.user_id, new_session_id=new_id
                )
            return self._load(runner, await self._stored.header(new_id))

    async def resume(
        self,
        id: str,
        *,
        model: ModelChoice | None = None,
        auto_run: bool = False,
        strategy: Literal["manual", "crash"] = "manual",
    ) -> PooledAgent:
        """Load a stored agent, even a destroyed one, or take the loaded one, with its own model.

        "manual" leaves what is in doubt pending, and "crash" closes it as interrupted. Approvals
        and questions stay either way. `auto_run` goes on with an unfinished run and with the
        messages behind it, and waits for them. Without it, an interrupted `send` goes on when the
        agent is next asked something. An unknown or pruned id raises `SessionError`.
        """
        agent = await self._resume(id, model, strategy)
        if auto_run:
            await self._run_on(agent)
        return agent

    async def resume_all(
        self,
        *,
        model: ModelChoice | None = None,
        auto_run: bool = False,
        strategy: Literal["manual", "crash"] = "manual",
    ) -> builtins.list[PooledAgent]:
        """`resume` every stored agent of these templates, but for those that were destroyed.

        Runs that were cut short, queued messages and relays go on in the background. `auto_run`
        also tries failed runs again, and waits for all of it. A session in which a `Runner` of
        another agent ran last is left out, though `resume` still loads it.
        """
        ids, room_ids = await self._stored.agents_and_rooms(self._catalog.templates)
        if (count := len({*ids, *self._agents})) > self.max_agents:
            raise UsageError(
                f"There are {count} agents, and the pool holds {self.max_agents}, so none was "
                "loaded. Raise max_agents, or load some with pool.resume."
            )
        agents = [await self._resume(id, model, strategy) for id in ids]
        for room_id in room_ids:
            await self._relays.of(room_id).advance()
        for agent in agents:
            agent._loaded.is_held = False
        if auto_run:
            for outcome in await asyncio.gather(*map(self._run_on, agents), return_exceptions=True):
                if isinstance(outcome, BaseException) and not getattr(outcome, "result", None):
                    raise outcome
            await self.wait()
        return agents

    async def wait(self) -> None:
        """Wait until every message and relay has ended, or needs a person, a signal or a time."""
        self._scheduler.serve()
        for agent in self._scheduler.loaded.values():
            agent.is_held = False
        await self._scheduler.all_idle(self._relays.advance, anywhere=True)

    async def destroy(self, id: str) -> None:
        """Unload the agent once it has done what it was asked, and free its id. Its data stays.

        An id that is not loaded is left alone.
        """
        if (agent := self.get(id)) is None:
            return
        with self._change(id):
            agent._unloaded = True
            try:
                await self._scheduler.idle(agent._loaded)
            except asyncio.CancelledError:
                agent._unloaded = False
                raise
            if self.get(id) is agent:
                self._unload(agent)
                with suppress(SessionError):  # It was pruned.
                    await self._stored.mark_destroyed(agent._loaded.header)

    async def delete(self, id: str) -> None:
        """Stop the agent, loaded or not, and erase its data. Its forks stay."""
        with self._change(_id(id)):
            if agent := self.get(id):
                header, task = agent._loaded.header, agent._loaded.task
                self._unload(agent)
                if task and not self._scheduler.is_caller(agent._loaded):
                    await task.interrupt()
            else:
                await self._stored.require_origin(header := await self._stored.header(id))
            await self.session_service.delete_session(
                app_name=self.app_name, user_id=header.user_id, session_id=id
            )

    async def close(self, *, timeout: float | None = 30.0) -> None:
        """Give work under way `timeout` seconds, and unload. What is left stays stored."""
        self._closed = True
        loop = asyncio.get_running_loop()
        began = loop.time()
        for agent in self._agents.values():
            agent._unloaded = True
        try:
            with suppress(TimeoutError, RetinueError):
                async with asyncio.timeout(timeout):
                    await self._scheduler.all_idle(self._relays.advance)
        finally:
            await self._stop_work()
        for agent in [*self._agents.values()]:
            self._unload(agent)
        if handlers := self._handler_tasks - {asyncio.current_task()}:
            left = None if timeout is None else max(0, timeout - (loop.time() - began))
            for late in (await asyncio.wait(handlers, timeout=left))[1]:
                late.cancel()
            await asyncio.wait(handlers)
        if not self._borrowed:
            await self.session_service.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        interrupted = kind is not None and not issubclass(kind, Exception)
        await self.close(timeout=0 if interrupted else 30.0)

    @cached_property
    def _scheduler(self) -> PoolScheduler:
        return PoolScheduler([self._runner(id, None) for id in self._catalog.templates], self.deps)

    @cached_property
    def _relays(self) -> Relays:
        return Relays(self._scheduler, self._budget)

    @property
    def _stored(self) -> StoredAgents:
        return StoredAgents(self.session_service, self.app_name)

    async def _stop_work(self) -> None:
        await self._scheduler.close()
        await self._relays.ended()

    async def _resume(self, id: str, model: ModelChoice | None, strategy: str) -> PooledAgent:
        if strategy not in (strategies := ("manual", "crash")):
            raise UsageError(f"There is no strategy {strategy!r}. {choices(strategy, strategies)}")
        while _id(id) in self._changing:
            await self._changing[id].wait()
        if agent := self.get(id):
            header = await agent._header()
            if strategy == "crash":
                await self._stored.deny_doubts(header)
            return agent
        with self._reserve(id):
            origin = await self._stored.require_origin(header := await self._stored.header(id))
            runner = self._runner(origin["template"], origin["model"] if model is None else model)
            await self._stored.unmark_destroyed(header)
            if strategy == "crash":
                await self._stored.deny_doubts(header)
            log = await self.session_service.read(header)
            run = log.run() if len(log) else None
            agent = self._load(runner, header)
            exchange = ExchangeData.of(run) if run else None
            # Other agents wait for a run that a room or a teammate began.
            agent._loaded.is_held = bool(run and run.was_cut_short and not exchange)
        if run and exchange and exchange.room:
            await self._relays.catch_up(exchange.room, run.id)
        return agent

    async def _run_on(self, agent: PooledAgent) -> None:
        header = await agent._header()
        if is_unfinished(header) and not agent._loaded.task:
            await agent.resume()
        agent._loaded.is_held = False
        await self._scheduler.idle(agent._loaded)

    def _runner(self, template_id: str, model: ModelChoice | None) -> Runner:
        template = self._catalog.find(template_id)
        root = self._catalog.build(Root, template, template.subagents)
        root.tasks = TaskTool(self._catalog, template.subagents or Subagents())
        root.task_models = {}
        return Runner(
            root,
            app_name=self.app_name,
            session_service=self.session_service,
            model=next((m for m in (model, template.model, self.model) if m is not None), None),
            limits=self.limits,
            filters=[*self.filters, self._budget],
            deps_factory=self.deps_factory,
        )

    def _load(self, runner: Runner, header: Header) -> PooledAgent:
        scheduler = self._scheduler
        scheduler.serve()
        loaded = scheduler.loaded[header.id] = LoadedAgent(runner, header)
        agent = self._agents[header.id] = PooledAgent(loaded, scheduler, self._handler_tasks)
        return agent

    def _unload(self, agent: PooledAgent) -> None:
        agent._unloaded = True
        del self._agents[agent.id], self._scheduler.loaded[agent.id]
        for workspace in workspaces_of(self._catalog.agents.values()):
            workspace.kill_commands([agent.id])

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise UsageError("The pool is closed. Make a new one on the same store.")

    @contextmanager
    def _reserve(self, id: str) -> Iterator[None]:
        """Count `id` from before the first await, so that concurrent calls keep to the limit."""
        self._refuse_if_closed()
        if _id(id) in self._agents or id in self._changing:
            raise UsageError(f"The pool has an agent {id!r} already. Use pool.get, or another id.")
        if len(self._agents.keys() | self._changing.keys()) >= self.max_agents:
            raise UsageError(
                f"The pool is full, with {self.max_agents} agents. "
                "Unload one with pool.destroy, or raise max_agents."
            )
        with self._change(id):
            yield

    @contextmanager
    def _change(self, id: str) -> Iterator[None]:
        over = self._changing[id] = asyncio.Event()
        try:
            yield
        finally:
            if self._changing.get(id) is over:
                del self._changing[id]
            over.set()


def _id(id: object) -> str:
    return _text(id, "An agent's id", "Give a name such as 'coder-1', or agent.id.")


def _text(value: object, what: str, fix: str) -> str:
    if not isinstance(value, str):
        cause = " Options go as keywords, not in a dict." if isinstance(value, Mapping) else ""
        raise UsageError(f"{what} is text, and {value!r:.80} is not.{cause} {fix}")
    return value
