"""The agents that a server offers, and which of them a request is for."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from retinue.kernel import BaseAgent, Guard, RunStart, UsageError, choices, system
from retinue.pool import AgentPool, PooledAgent
from retinue.pool.serving import ServedPool, ServedRoom
from retinue.runner import Runner
from retinue.runner.job import Dispatcher
from retinue.runner.queued import InboxClient
from retinue.server.errors import BadRequest, NotFound
from retinue.server.users import UserView
from retinue.sessions import Header, SessionService
from retinue.sessions.names import check_name

Root = BaseAgent | Dispatcher | AgentPool


class Roots:
    """`dispatchers` take the runs of each root, by name. `options` go to the runners made here."""

    def __init__(
        self,
        given: Sequence[Root],
        app_name: str,
        sessions: SessionService,
        deps: Any,
        **options: Any,
    ) -> None:
        if not given:
            raise UsageError("There is no agent to serve. Give at least one.")
        if any(options.values()) and not any(isinstance(root, BaseAgent) for root in given):
            raise UsageError(
                "A ready runner keeps its own model, limits, filters and deps_factory, and so does "
                "a pool. Give them to it."
            )
        self.app_name, self.sessions, self.deps = app_name, sessions, deps
        self.dispatchers: dict[str, Dispatcher] = {}
        self.pool: ServedPool | None = None
        for root in given:
            if isinstance(root, BaseAgent):
                root = Runner(root, app_name=app_name, session_service=sessions, **options)
            self._add(root)
        self.agents = agents = [root.agent for root in self.dispatchers.values()]
        self.runners = [root for root in self.dispatchers.values() if isinstance(root, Runner)]
        used = {b.identity for a in agents for b in system(a.uses()).values() if b is not a}
        unused = [agent.name for agent in agents if agent.identity not in used]
        pooled: list[BaseAgent] = [self.pool.outline] if self.pool else []
        self.outlines = agents + pooled  # From these, every declared agent is reached.
        for template in (each for outline in pooled for each in outline.sub_agents):
            if (name := template.name) in self.dispatchers:
                raise UsageError(f"A root and a template are both named {name!r}. Rename one.")
        self.default = unused[0] if len(unused) == 1 else None
        owners = [*given, *self.runners, *(b for a in self.outlines for b in system([a]).values())]
        filters = [each for owner in owners for each in getattr(owner, "filters", ())]
        self.guards_input = any(isinstance(each, Guard) and each.input for each in filters)

    def _add(self, root: Dispatcher | AgentPool) -> None:
        if isinstance(root, AgentPool):
            if self.pool:
                raise UsageError("An app serves one pool. Give that pool all of the templates.")
            self.pool, subject = ServedPool(root), "The pool"
        elif hasattr(root, "submit_resume"):
            subject = f"The runner of {(name := root.agent.name)!r}"
            if self.dispatchers.setdefault(name, root) is not root:
                raise UsageError(
                    f"Two roots are named {name!r}. Clients choose by name, so rename one."
                )
        else:
            raise UsageError(
                f"{root!r:.80} is neither an agent nor a runner, so it cannot be served."
            )
        store = getattr(root, "session_service", self.sessions).store
        is_same_app = getattr(root, "app_name", self.app_name) == self.app_name
        if store.location != self.sessions.store.location or not is_same_app:
            raise UsageError(
                f"{subject} has other sessions than the app. "
                "Give all of them the same session_service and app_name."
            )

    def root(self, name: str | None = None) -> Dispatcher:
        """The dispatcher of the root `name`, which may be left out if there is a `default`."""
        name = self.default if name is None else name
        if name is None and not self.dispatchers:
            raise NotFound("A pooled agent's session has the agent's id. /api/agents lists them.")
        if name is None:
            listed = choices("", self.dispatchers)
            raise BadRequest(f"This server has several agents, so name one as 'agent'. {listed}")
        if name not in self.dispatchers:
            raise _no_agent(name, self.dispatchers)
        return self.dispatchers[name]

    def pooled(self, name: str | None) -> PooledAgent | None:
        """The pooled agent `name`, unless a root has that name."""
        if self.pool is None or name is None or name in self.dispatchers:
            return None
        return self.pool.pool.get(name)

    def agent(self, name: str | None) -> BaseAgent:
        """The root `name`, or that of the pooled agent `name`."""
        pooled = self.pooled(name)
        return (pooled.runner if pooled else self.root(name)).agent

    def name_of(self, name: str | None, view: UserView) -> str:
        """The name under which the user reaches the root or pooled agent `name`."""
        agent = self.pooled(name)
        if agent and agent.user_id != view.id:
            raise _no_agent(agent.id, self.dispatchers)
        return agent.id if agent else self.root(name).agent.name

    def is_run_of(self, name: str, session_id: str, start: RunStart) -> bool:
        return session_id == name if self.pooled(name) else start.agent == name

    async def room(self, view: UserView, id: str) -> ServedRoom:
        check_name("room's id", id)
        if self.pool is None or (room := await self.pool.room(view.id, id)) is None:
            raise NotFound(f"You have no room {id!r}. /api/rooms lists those that you have.")
        return room

    async def sender_for(
        self,
        view: UserView,
        session_id: str,
        header: Header | None,
        root: str | None,
        asked_for: str | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """What begins a run in the session, and its `deps`. A pooled agent's session is its own."""
        if self.pool and header and (agent := await self.pool.agent_of(header)):
            if asked_for not in (None, agent.id, agent.template_id):
                raise BadRequest(f"This session is the agent {agent.id!r}. Use another session.")
            return _sender(agent.runner), {"deps": self.pool.pool.deps}
        if agent := self.pooled(root or (None if self.dispatchers else session_id)):
            if self.name_of(agent.id, view) == session_id:
                await agent.session()  # This says that the session has been erased.
            raise BadRequest(
                f"The agent {agent.id!r} has one conversation, and its id is the agent's own. "
                "Give that as the session, thread or context."
            )
        dispatcher, deps = self.root(root), {} if self.deps is None else {"deps": self.deps}
        return _sender(dispatcher) if isinstance(dispatcher, Runner) else dispatcher, deps


def _sender(runner: Runner) -> Runner:
    """A copy of `runner` that does not wait for a session which another holds."""
    sender = copy.copy(runner)
    sender.session_service = copy.copy(runner.session_service)
    sender.session_service.wait = 0
    sender.inbox = InboxClient(runner.session_service)
    return sender


def _no_agent(name: str, served: Iterable[str]) -> NotFound:
    return NotFound(f"No agent {name!r:.200} is served. {choices(name, served)}")
