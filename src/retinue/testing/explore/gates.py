"""Running parallel branches one at a time, in a chosen order."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from retinue.kernel import (
    AgentRequest,
    InvocationContext,
    ModelRequest,
    ModelResponse,
    Reply,
    ToolRequest,
    call_stack,
    key_order,
)
from retinue.testing.replay.effects import NextTool
from retinue.testing.replay.filter import NextAgent, NextModel
from retinue.testing.system.repeated import ResponseCache

Choose = Callable[[int, int], int]  # Takes the choice's number, and how many calls wait.
SPINS = 50  # Turns of the loop to wait for branches before it is worth sleeping.
STILL = 3  # Turns of the loop in which a branch that has ended may yet make room for another.


class HeldCall(NamedTuple):
    """A call that waits at its gate. `tasks` are its own, and those that wait for it."""

    order: list[int]
    what: str
    tasks: set[asyncio.Task[Any] | None]
    go: asyncio.Future[None]


class Gates(ResponseCache):
    """Holds each agent, model and tool call of a branch. When all wait, `choose` lets one go.

    With no `choose` nothing is held. A branch that reaches no gate within `timeout` seconds, as
    one that waits for a lock cannot, is left to run beside the next.
    """

    def __init__(self, choose: Choose | None, timeout: float) -> None:
        self.choose = choose
        self.timeout = timeout
        self.choices: list[tuple[int, int]] = []  # Which call was let go, and of how many.
        self.calls: list[str] = []
        self.timed_out = False
        self._held: list[HeldCall] = []
        self._outside: set[asyncio.Task[Any]] = set()
        self._timer: asyncio.Handle | None = None

    async def agent(
        self, ctx: InvocationContext, request: AgentRequest, call_next: NextAgent
    ) -> Reply:
        await self._pass(ctx, ctx.agent.name)
        return await call_next(request)

    async def model(
        self, ctx: InvocationContext, request: ModelRequest, call_next: NextModel
    ) -> ModelResponse:
        await self._pass(ctx, f"{ctx.agent.name}'s model")
        return await super().model(ctx, request, call_next)

    async def tool(self, ctx: InvocationContext, request: ToolRequest, call_next: NextTool) -> Any:
        await self._pass(ctx, f"{ctx.agent.name}'s {request.name}")
        return await call_next(request)

    async def _pass(self, ctx: InvocationContext, what: str) -> None:
        if self.choose is None or ctx.session_id != self.watcher.session_id:
            return
        stack = list(call_stack(ctx))
        if not any(entry.operation.kind == "branch" for entry in stack):
            self._outside = asyncio.all_tasks()  # No branch is running, so no task is a branch's.
            return
        tasks = {task for entry in stack for task in entry.tasks}
        go = asyncio.get_running_loop().create_future()
        held = HeldCall(key_order(ctx.key), what, tasks, go)
        self._held.append(held)
        self._watch()
        try:
            await go
        finally:
            if held in self._held:
                self._held.remove(held)

    def _watch(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_soon(self._look, monotonic(), 0, 0)

    def _look(self, since: float, spins: int, still: int) -> None:
        """Let a call go if nothing else can move. A branch may end unseen, so this polls."""
        waiting = sorted((held for held in self._held if not held.go.done()), key=lambda h: h.order)
        if not waiting or self.choose is None:
            return
        loop = asyncio.get_running_loop()
        if asyncio.all_tasks().difference(self._outside, *(held.tasks for held in waiting)):
            if monotonic() - since < self.timeout:
                delay = 0.001 * (spins >= SPINS)
                self._timer = loop.call_later(delay, self._look, since, spins + 1, 0)
                return
            self.timed_out = True
        elif still < STILL:
            self._timer = loop.call_soon(self._look, since, spins, still + 1)
            return
        chosen = 0
        if len(waiting) > 1:
            chosen = min(self.choose(len(self.choices), len(waiting)), len(waiting) - 1)
            self.choices.append((chosen, len(waiting)))
        self.calls.append(waiting[chosen].what)
        waiting[chosen].go.set_result(None)
        self._watch()
