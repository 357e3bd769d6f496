"""Agents in a loop."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count
from typing import Unpack

from retinue._util.checks import check_count
from retinue.agents.llm import LlmAgent
from retinue.agents.until import FreshState, Until, check_until
from retinue.agents.workflow import Workflow
from retinue.kernel import (
    AgentOptions,
    BaseAgent,
    BaseTool,
    CycleEnd,
    InvocationContext,
    Reply,
    Warned,
)
from retinue.tools.function import FunctionTool


class CycleAgent(Workflow):
    """Repeats its sub-agents until one escalates, `until(state)` holds, or `max_iterations`.

    It replies with the latest from its first sub-agent (the draft, not the critique), or from
    `reply_from`. With no cap, the run's `Limits` end it. `until` sees a key that the cycle's
    agents write only once they have written it this time.

    `until` is asked after each agent. If it holds on a key that is missing, or that an agent wrote
    in an earlier turn, the first round goes on. The run warns if the cycle had another way out and
    reached `max_iterations`.

    An escalation ends its agent and the nearest cycle. A chain or graph in between stops, and a
    parallel finishes first. An escalation never leaves a delegation.
    """

    catches_escalation = True

    def __init__(
        self,
        name: str,
        *,
        sub_agents: Iterable[BaseAgent],
        max_iterations: int | None = None,
        until: Until | None = None,
        reply_from: str | None = None,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(name, sub_agents=sub_agents, **options)
        check_count("max_iterations", max_iterations, optional=True)
        check_until(until)
        self.max_iterations = max_iterations
        self.until = until
        self.reply_from = self._child(reply_from) or self.sub_agents[0].name

    async def run(self, ctx: InvocationContext) -> Reply:
        if self.until is None:
            return await self._repeat(ctx, None)
        with FreshState(ctx, self.until, self._output_keys) as state:
            return await self._repeat(ctx, state)

    async def _repeat(self, ctx: InvocationContext, state: FreshState | None) -> Reply:
        result = Reply()
        for iteration in count(1):
            for position, agent in enumerate(self.sub_agents, 1):
                reply = await ctx.call(agent)
                if reply.text and agent.name == self.reply_from:
                    result = reply
                all_ran = iteration > 1 or position == len(self.sub_agents)
                if reply.escalated or (state is not None and await state.ends_cycle(all_ran)):
                    ctx.emit(CycleEnd("escalated" if reply.escalated else "until", iteration))
                    return result
            if iteration == self.max_iterations:
                break
        ctx.emit(CycleEnd("max_iterations", iteration))
        if self.until or any(map(_may_escalate, self.sub_agents)):
            unmet = "`until` never held" if self.until else "no agent ended it"
            ctx.emit(Warned(f"The cycle stopped at max_iterations={iteration}, and {unmet}."))
        return result


def _may_escalate(agent: BaseAgent) -> bool:
    """Whether `agent` might end the cycle around it. A user's own code always might."""
    if agent.catches_escalation:
        return False
    if isinstance(agent, LlmAgent):
        if any(map(_tool_may_escalate, agent.tools)):
            return True
    elif not isinstance(agent, Workflow):
        return True
    return any(map(_may_escalate, agent.sub_agents))


def _tool_may_escalate(tool: BaseTool) -> bool:
    # A function needs the context to escalate, and an escalation never leaves a delegation.
    return bool(tool.signature.contexts) if isinstance(tool, FunctionTool) else not tool.agents
