"""Long-lived agents, made from templates and kept by id."""

from __future__ import annotations

import asyncio
import builtins
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Self

from retinue._util.checks import check_count
from retinue.kernel import (
    HIDDEN,
    BaseFilter,
    Limits,
    ModelChoice,
    SessionError,
    UsageError,
    check_model,
    choices,
    collect,
)
from retinue.pool.agent import BEGINNING, AgentStatus, PooledAgent, read_log
from retinue.pool.root import Root
from retinue.pool.tasks import Catalog, Folder, TaskTool
from retinue.pool.template import AgentTemplate, Subagents
from retinue.runner import Runner, lifecycle
from retinue.runner.settings import DepsFactory, check_deps_factory
from retinue.sessions import SessionService, Store

ORIGIN = HIDDEN + "pool"  # The state key of an agent's template id and its model's name.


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
        self._catalog = Catalog(templates, workspace)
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
    ) -> PooledAgent:
        """A new agent, with `metadata` as its initial state. Only a model string is stored."""
        with self._reserve(id):
            agent = self._build(id, template_id, model)
            origin = {"template": template_id, "model": model if isinstance(model, str) else None}
            await self._store(id, {**(metadata or {}), ORIGIN: origin})
            return self._agents.setdefault(id, agent)

    def get(self, id: str) -> PooledAgent | None:
        return self._agents.get(_id(id))

    def list(self, prefix: str = "") -> builtins.list[str]:
        """The ids of the agents that are loaded, oldest first."""
        _text(prefix, "A prefix", "Give it as in pool.list(prefix='coder-').")
        return [id for id in self._agents if id.startswith(prefix)]

    async def status(self, id: str) -> AgentStatus | None:
        agent = self.get(id)
        return await agent.status() if agent else None

    async def fork(self, id: str, snapshot: str | None = None) -> PooledAgent:
        """An agent of its own that starts from `snapshot`, or from the latest finished run."""
        parent = self._loaded(id)
        if snapshot is not None:
            _text(snapshot, "A snapshot", "Give it as in pool.fork(id, await agent.snapshot()).")
        new_id = f"{id[:200]}-fork-{os.urandom(4).hex()}"
        with self._reserve(new_id):
            agent = self._build(new_id, parent.template_id, parent.runner.settings.model)
            if snapshot == BEGINNING:
                await self._store(new_id, await self._first_state(id))
            else:
                await parent.runner.fork(id, snapshot, new_session_id=new_id)
            return self._agents.setdefault(new_id, agent)

    async def resume(
        self,
        id: str,
        *,
        model: ModelChoice | None = None,
        auto_run: bool = False,
        strategy: Literal["manual", "crash"] = "manual",
    ) -> PooledAgent:
        """Load a stored agent, or take the loaded one, whose model then stays as it is.

        "manual" leaves what is in doubt pending, and "crash" closes it as interrupted. Approvals
        and questions stay either way. `auto_run` goes on with an unfinished run, and waits for it.
        """
        if strategy not in (strategies := ("manual", "crash")):
            raise UsageError(f"There is no strategy {strategy!r}. {choices(strategy, strategies)}")
        while _id(id) in self._changing:
            await self._changing[id].wait()
        if (agent := self.get(id)) is None:
            with self._reserve(id):
                origin = await self._origin(id)
                agent = self._build(
                    id, origin["template"], origin["model"] if model is None else model
                )
                self._agents[id] = agent
        service = self.session_service
        header = await service.require(self.app_name, "user", id)
        if header.status not in ("new", "ok", "blocked", "cancelled", "running"):
            if strategy == "crash":
                async with service.locks.writer(header, service.wait) as writer:
                    await lifecycle.deny_doubts(writer)
            if auto_run:
                await agent.resume()
        return agent

    async def destroy(self, id: str) -> None:
        """Unload the agent once it has done what it was asked. Its data stays."""
        agent = self._loaded(id)
        with self._change(id):
            await agent._unload(None)
            if self.get(id) is agent:
                del self._agents[id]

    async def delete(self, id: str) -> None:
        """Stop the agent, loaded or not, and erase its data. Its forks stay."""
        with self._change(_id(id)):
            if agent := self.get(id):
                await agent._unload(0)
                self._agents.pop(id, None)
            else:
                await self._origin(id)
            await self.session_service.delete_session(app_name=self.app_name, session_id=id)

    async def close(self, *, timeout: float | None = 30.0) -> None:
        """Give work under way `timeout` seconds, and unload. What is stopped can be resumed."""
        self._closed = True
        loop = asyncio.get_running_loop()
        began = loop.time()
        await asyncio.gather(*(agent._unload(timeout) for agent in self._agents.values()))
        self._agents.clear()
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

    async def _first_state(self, id: str) -> dict[str, Any]:
        return (await read_log(self.session_service, self.app_name, id)).first_state()

    async def _origin(self, id: str) -> Any:
        origin = (await self._first_state(id)).get(ORIGIN)
        if origin is None:
            raise SessionError(f"The session {id!r} was not made by a pool. Open it with a Runner.")
        return origin

    async def _store(self, id: str, state: Mapping[str, Any]) -> None:
        try:
            await self.session_service.create_session(
                app_name=self.app_name, session_id=id, state=state
            )
        except SessionError:
            raise SessionError(
                f"An agent {id!r} is stored already. Load it with pool.resume({id!r}), erase it "
                f"with pool.delete({id!r}), or choose another id."
            ) from None

    def _build(self, id: str, template_id: str, model: ModelChoice | None) -> PooledAgent:
        template = self._catalog.find(template_id)
        root = self._catalog.build(Root, template, template.subagents)
        root.tasks = TaskTool(self._catalog, template.subagents or Subagents())
        runner = Runner(
            root,
            app_name=self.app_name,
            session_service=self.session_service,
            model=next((m for m in (model, template.model, self.model) if m is not None), None),
            limits=self.limits,
            filters=self.filters,
            deps_factory=self.deps_factory,
        )
        return PooledAgent(id, root, runner, self.deps, self._handler_tasks)

    def _loaded(self, id: str) -> PooledAgent:
        if _id(id) not in self._agents:
            raise UsageError(f"There is no agent {id!r} in the pool. {choices(id, self._agents)}")
        return self._agents[id]

    @contextmanager
    def _reserve(self, id: str) -> Iterator[None]:
        """Count `id` from before the first await, so that concurrent calls keep to the limit."""
        if self._closed:
            raise UsageError("The pool is closed. Make a new one on the same store.")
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
