"""Running parallel branches one at a time, in a chosen order."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection
from time import monotonic
from typing import Any, NamedTuple

from retinue.kernel import (
    AgentRequest,
    Change,
    InvocationContext,
    Message,
    ModelRequest,
    ModelResponse,
    Reply,
    ToolRequest,
    Write,
    digest,
    key_order,
)
from retinue.testing.bench import AskModel, Steady, frames, position

Choose = Callable[[int, int], int]  # Of the choice's number, and of how many there are to pick.
Lines = dict[object, tuple[Reply, list[Change]]]
SPINS = 50  # Turns of the loop to wait for branches before it is worth sleeping.


class Held(NamedTuple):
    """A call that waits at its gate. `tasks` are its own, and those that wait for it."""

    order: list[int]
    what: str
    tasks: set[asyncio.Task[Any] | None]
    go: asyncio.Future[None]


class Gates(Steady):
    """Holds each agent, model and tool call of a branch. When all wait, `choose` lets one go.

    With no `choose` nothing is held. A branch that reaches no gate within `patience` seconds, as
    one that waits for a lock cannot, is left to run beside the next.
    """

    def __init__(
        self, choose: Choose | None, patience: float, personas: Collection[str], lines: Lines
    ) -> None:
        self.choose = choose
        self.patience = patience
        self.personas = personas
        self.lines = lines
        self.choices: list[tuple[int, int]] = []  # Which was let go, and of how many.
        self.trail: list[str] = []
        self.lost_patience = False
        self._held: list[Held] = []
        self._outside: set[asyncio.Task[Any]] = set()
        self._timer: asyncio.Handle | None = None

    async def agent(
        self,
        ctx: InvocationContext,
        request: AgentRequest,
        call_next: Callable[[AgentRequest], Awaitable[Reply]],
    ) -> Reply:
        await self._pass(ctx, ctx.agent.name)
        if ctx.agent.name not in self.personas:
            return await call_next(request)
        # A persona's script goes by order of arrival, which is the test's doing and no race.
        frame, key = ctx._frame, (position(ctx), digest([m.text for m in ctx.messages]))
        if self.first or key not in self.lines:
            reply = await call_next(request)
            self.lines.setdefault(key, (reply, frame.effects.copy()))
            return reply
        reply, effects = self.lines[key]
        for effect in effects:
            if isinstance(effect, Write):
                frame.write(effect)
            elif isinstance(effect, Message):
                frame.say(effect)
        return reply

    async def model(
        self, ctx: InvocationContext, request: ModelRequest, call_next: AskModel
    ) -> ModelResponse:
        await self._pass(ctx, f"{ctx.agent.name}'s model")
        return await super().model(ctx, request, call_next)

    async def tool(
        self,
        ctx: InvocationContext,
        request: ToolRequest,
        call_next: Callable[[ToolRequest], Awaitable[Any]],
    ) -> Any:
        await self._pass(ctx, f"{ctx.agent.name}'s {request.name}")
        return await call_next(request)

    async def _pass(self, ctx: InvocationContext, what: str) -> None:
        if self.choose is None or ctx.session_id != self.session_id:
            return
        above = frames(ctx)
        if not any(frame.branch for frame in above):
            self._outside = asyncio.all_tasks()  # No branch is running, so these are none.
            return
        tasks = {task for frame in above for task in (frame.task, frame.verb_task)}
        go = asyncio.get_running_loop().create_future()
        held = Held(key_order(ctx._frame.key), what, tasks, go)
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
        self._timer = asyncio.get_running_loop().call_soon(self._look, monotonic(), 0)

    def _look(self, since: float, spins: int) -> None:
        """Let a call go if nothing else can move. A branch may end unseen, so this polls."""
        waiting = sorted((held for held in self._held if not held.go.done()), key=lambda h: h.order)
        if not waiting or self.choose is None:
            return
        if asyncio.all_tasks().difference(self._outside, *(held.tasks for held in waiting)):
            if monotonic() - since < self.patience:
                delay, loop = 0.001 * (spins >= SPINS), asyncio.get_running_loop()
                self._timer = loop.call_later(delay, self._look, since, spins + 1)
                return
            self.lost_patience = True
        chosen = 0
        if len(waiting) > 1:
            chosen = min(self.choose(len(self.choices), len(waiting)), len(waiting) - 1)
            self.choices.append((chosen, len(waiting)))
        self.trail.append(waiting[chosen].what)
        waiting[chosen].go.set_result(None)
        self._watch()
