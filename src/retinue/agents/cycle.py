"""Agents in a loop."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import Any, Unpack

from retinue.agents.workflow import Workflow
from retinue.kernel import AgentOptions, BaseAgent, CycleEnd, InvocationContext, Reply, UsageError


class CycleAgent(Workflow):
    """Repeats its sub-agents until one escalates, `until(state)` holds, or `max_iterations`.

    It replies with the latest from its first sub-agent (the draft, not the critique), or from
    `reply_from`. With no cap, the run's `Limits` end it.
    """

    catches_escalation = True

    def __init__(
        self,
        name: str,
        *,
        sub_agents: Iterable[BaseAgent],
        max_iterations: int | None = None,
        until: Callable[[Mapping[str, Any]], Any] | None = None,
        reply_from: str | None = None,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(name, sub_agents=sub_agents, **options)
        if max_iterations is not None and (type(max_iterations) is not int or max_iterations < 1):
            raise UsageError(f"max_iterations is {max_iterations!r}. Give 1 or more, or None.")
        if until is not None and not callable(until):
            raise UsageError(f"until is {until!r}. Give a function of the state.")
        self.max_iterations = max_iterations
        self.until = until
        self.reply_from = self._child(reply_from) or self.sub_agents[0].name

    async def run(self, ctx: InvocationContext) -> Reply:
        result = Reply()
        for iteration in count(1):
            for agent in self.sub_agents:
                reply = await ctx.call(agent)
                if reply.text and agent.name == self.reply_from:
                    result = reply
                if reply.escalated or (self.until and await _holds(self.until, ctx)):
                    ctx.emit(CycleEnd("escalated" if reply.escalated else "until", iteration))
                    return result
            if iteration == self.max_iterations:
                break
        ctx.emit(CycleEnd("max_iterations", iteration))
        return result


async def _holds(until: Callable[[Mapping[str, Any]], Any], ctx: InvocationContext) -> bool:
    verdict = until(ctx.state)
    return bool(await verdict if inspect.isawaitable(verdict) else verdict)
