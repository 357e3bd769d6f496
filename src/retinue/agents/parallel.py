"""Agents at once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, Unpack

from retinue.agents.workflow import Workflow
from retinue.kernel import (
    AgentOptions,
    BaseAgent,
    InvocationContext,
    Reducers,
    Reply,
    UsageError,
    check_options,
)


class ParallelAgent(Workflow):
    """Runs its sub-agents as isolated branches. Its output maps their names to their outputs.

    If one fails, the others finish and are kept. Then "raise" fails, and "continue" gives
    `{"error": ...}` as that branch's output. `reducers` are as for `ctx.parallel`.
    """

    def __init__(
        self,
        name: str,
        *,
        sub_agents: Iterable[BaseAgent],
        max_concurrency: int | None = None,
        on_error: Literal["raise", "continue"] = "raise",
        reducers: Reducers | None = None,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(name, sub_agents=sub_agents, **options)
        check_options(max_concurrency, on_error, reducers)
        if len(set(self.sub_agents)) < len(self.sub_agents):
            raise UsageError(
                f"The ParallelAgent {name!r} lists an agent twice, and its output goes by name. "
                "To run one agent several times, use ctx.parallel in a FunctionAgent."
            )
        self.max_concurrency = max_concurrency
        self.on_error: Literal["raise", "continue"] = on_error
        self.reducers = reducers

    async def run(self, ctx: InvocationContext) -> Reply:
        replies = await ctx.parallel(
            self.sub_agents,
            max_concurrency=self.max_concurrency,
            on_error=self.on_error,
            reducers=self.reducers,
        )
        named = {agent.name: reply for agent, reply in zip(self.sub_agents, replies, strict=True)}
        return Reply(
            "\n\n".join([f"[{name}]: {reply.text}" for name, reply in named.items() if reply.text]),
            {name: reply.output for name, reply in named.items()},
            escalated=any(reply.escalated for reply in replies),
            said=True,
        )
