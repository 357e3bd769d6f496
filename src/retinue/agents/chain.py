"""Agents in order."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Unpack

from retinue.agents.workflow import Workflow, warn_if_stood_in
from retinue.kernel import AgentOptions, BaseAgent, InvocationContext, Reply


class ChainAgent(Workflow):
    """Runs its sub-agents in order. It replies as the last that said anything, or `reply_from`.

    The run warns if that reply is an earlier one because a model ended with no text.
    """

    def __init__(
        self,
        name: str,
        *,
        sub_agents: Iterable[BaseAgent],
        reply_from: str | None = None,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(name, sub_agents=sub_agents, **options)
        self.reply_from = self._child(reply_from)

    async def run(self, ctx: InvocationContext) -> Reply:
        result = Reply()
        for agent in self.sub_agents:
            reply = await ctx.call(agent)
            if reply.text and self.reply_from in (None, agent.name):
                result = reply
            if reply.escalated:
                return result.replace(escalated=True)
        if not (reply.text or self.reply_from):
            warn_if_stood_in(ctx, result, [agent])
        return result
