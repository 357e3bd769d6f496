"""The scheduler of a pool, in which each session has a runner of its own."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from retinue.kernel import SHUTDOWN, RunCancelled, clock
from retinue.pool.stored import StoredAgents
from retinue.runner import Runner
from retinue.runner.scheduler import POLL, Scheduler
from retinue.runner.task import RunTask
from retinue.sessions import Header, items
from retinue.sessions.tasks import parent_of, tasks_of

MAX_DUE = 10_000  # Agents that are due and not loaded are listed too, and must not hide the rest.


@dataclass
class LoadedAgent:
    """`awaited` has the items for which callers wait, each with its task once one has taken it.

    An agent that `is_held` was loaded in the middle of a run, and stays so until it is asked.
    """

    runner: Runner
    header: Header
    is_held: bool = False
    task: RunTask | None = None
    awaited: dict[str, RunTask | None] = field(default_factory=dict)

    def task_for(self, item_id: str) -> RunTask | None:
        if self.task and self.task.item_id == item_id:
            return self.task
        return self.awaited[item_id]


class PoolScheduler(Scheduler):
    """Does the work of the `loaded` agents. `templates` has a runner for each kind of agent."""

    def __init__(self, templates: Sequence[Runner], deps: Any) -> None:
        super().__init__(templates, max_runs=MAX_DUE, deps=deps)
        self.service = templates[0].session_service
        self.app_name = templates[0].app_name
        self.stored = StoredAgents(self.service, self.app_name)
        self.loaded: dict[str, LoadedAgent] = {}
        # For each `say` that waits, by its id: the last task that each agent ran for it.
        self.said: dict[str, dict[str, RunTask]] = {}
        self.is_closed = False
        self.change = 0  # Counts the pieces of work that have ended.
        self._pausing: dict[asyncio.Event, asyncio.AbstractEventLoop] = {}
        self._serving: asyncio.Task[None] | None = None

    def serve(self) -> None:
        """Do on this loop what nobody waits for. A pool may have been filled on another."""
        if self.is_closed:
            raise RunCancelled(
                "The pool was closed. What it was sent is stored, and goes on in the next pool "
                "that loads the agent.",
                code=SHUTDOWN,
            )
        if not is_running_here(self._serving):
            self.stop_polling()
            self.is_draining = False
            self._serving = asyncio.create_task(self._run_unless_replaced())

    async def _run_unless_replaced(self) -> None:
        await asyncio.sleep(0)  # An eager task factory runs this before `_serving` is set.
        if self._serving is asyncio.current_task():  # The loop may have been blocked until now.
            await self.run()

    def runner_for(self, header: Header) -> Runner | None:
        agent = self.agent_of(header) or self.loaded.get(parent_of(header.id) or "")
        return agent.runner if agent else None

    def passes_over(self, header: Header) -> bool:
        # A caller who waits starts the run, which so has the caller's context variables.
        agent = self.agent_of(header)
        return agent is not None and (agent.is_held or bool(agent.awaited))

    def start(self, header: Header, deps: Any = None) -> RunTask | None:
        if (agent := self.agent_of(header)) is None:
            if background := super().start(header, deps):
                background.task.add_done_callback(lambda _: self.note_change())
            return background
        if agent.task is None and (task := super().start(header, deps)):
            agent.task = task
            task.task.add_done_callback(lambda _: self._ended(agent, task))
        return agent.task

    def note_change(self) -> None:
        self.change += 1
        for event, loop in self._pausing.copy().items():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(event.set)

    async def pause(self, change: int) -> None:
        """Wait until `self.change` has moved on, but briefly: other processes do not move it."""
        self._pausing[event := asyncio.Event()] = asyncio.get_running_loop()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(clock.pause(POLL) if change == self.change else 0):
                    await event.wait()
        finally:
            del self._pausing[event]

    async def has_work(self, agent: LoadedAgent, header: Header | None) -> bool:
        """Whether this process is doing, or is about to do, something in the agent's session."""
        if agent.awaited or agent.task:
            return True
        store = self.service.store
        if header and not self.is_draining and (tasks := await tasks_of(store, header)):
            now = await store.now()
            if any(task.due is not None and task.due <= now for task in tasks):
                return True
            header = await store.header(self.app_name, header.id)  # A task may just have reported.
        if header is None or header.uid != agent.header.uid or header.status == "running":
            return False
        if header.due is None or header.due_for not in ("", agent.runner.agent.name):
            return False
        if agent.is_held or self.is_draining:
            return False
        return header.due <= await self.service.store.now()

    async def idle(self, agent: LoadedAgent) -> None:
        """Wait until this process has no work for the agent."""
        await items.wake(self.service.store, self.app_name, items.APP)
        while not (self.is_closed or self.is_caller(agent)):
            change = self.change
            if not await self.has_work(agent, await self.stored.find(agent.header.id)):
                return
            await self.pause(change)

    async def all_idle(
        self, relay: Callable[[], Awaitable[None]], *, anywhere: bool = False
    ) -> None:
        """Wait until this process, or with `anywhere` any, has no work. `relay` may bring some."""
        await items.wake(self.service.store, self.app_name, items.APP)
        before = None
        while not self.is_closed:
            change = self.change
            await relay()
            if (headers := await self._idle_headers(anywhere)) is None:
                await self.pause(change)
            elif headers == before:  # One that was looked at may have been sent to since.
                return
            before = headers

    async def _idle_headers(self, anywhere: bool) -> list[Header | None] | None:
        """The headers of the loaded agents, or None if one of them has work."""
        headers = []
        for agent in [each for each in self.loaded.values() if not self.is_caller(each)]:
            headers.append(header := await self.stored.find(agent.header.id))
            is_elsewhere = anywhere and header and header.status == "running"
            if is_elsewhere or await self.has_work(agent, header):
                return None
        return headers

    def is_caller(self, agent: LoadedAgent) -> bool:
        """Whether the calling code runs inside the agent's run, which it must not wait for."""
        return self.service.locks.is_mine(agent.header)

    def patience(self) -> float | None:
        """How long the caller may wait for an agent's turn. Two agents may wait for each other."""
        return self.service.wait if any(map(self.is_caller, self.loaded.values())) else None

    async def close(self) -> None:
        """Interrupt what is under way. It is due again."""
        self.is_closed = True
        self.drain()
        if not any(map(self.is_caller, self.loaded.values())):
            await self.stop()
        if self._serving and is_running_here(self._serving):
            await asyncio.wait([self._serving])
        self.note_change()
        others = [agent for agent in self.loaded.values() if not self.is_caller(agent)]
        while any(agent.awaited for agent in others):  # Their callers still use the store.
            await self.pause(self.change)

    def agent_of(self, header: Header) -> LoadedAgent | None:
        agent = self.loaded.get(header.id)
        return agent if agent and agent.header.uid == header.uid else None

    def _ended(self, agent: LoadedAgent, task: RunTask) -> None:
        agent.task = None
        if task.item_id in agent.awaited:
            agent.awaited[task.item_id] = task
        say_id = (task.item_id or "").removeprefix(items.MessageItem.prefix).rpartition("-")[0]
        if say_id in self.said:
            self.said[say_id][agent.header.id] = task
        self.note_change()


def is_running_here(task: asyncio.Task[None] | None) -> bool:
    return task is not None and not task.done() and task.get_loop() is asyncio.get_running_loop()
