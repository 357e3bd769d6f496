"""Agents in a loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from typing import Any, Self, Unpack

from retinue._util.checks import check_count
from retinue.agents.function import resolved
from retinue.agents.llm import LlmAgent
from retinue.agents.workflow import Workflow
from retinue.kernel import (
    HIDDEN,
    AgentOptions,
    BaseAgent,
    BaseTool,
    CycleEnd,
    InvocationContext,
    Reply,
    UsageError,
    Warned,
)
from retinue.tools.function import FunctionTool

Until = Callable[[Mapping[str, Any]], Any]


class CycleAgent(Workflow):
    """Repeats its sub-agents until one escalates, `until(state)` holds, or `max_iterations`.

    It replies with the latest from its first sub-agent (the draft, not the critique), or from
    `reply_from`. With no cap, the run's `Limits` end it. `until` sees a key that the cycle's
    agents write only once they have written it this time.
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
        if until is not None and not callable(until):
            raise UsageError(f"until is {until!r}. Give a function of the state.")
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


class FreshState(Mapping[str, Any]):
    """The state without what earlier activations of one cycle or room left in it.

    A key is the cycle's own if it is the `output_key` of one of its agents, or if an earlier
    activation wrote it. The journal tells that of earlier runs' finished work. For the rest, each
    activation leaves a hidden key beside every key that it wrote.
    """

    def __init__(self, ctx: InvocationContext, until: Until, output_keys: set[str]) -> None:
        self._state, self._until = ctx.state, until
        self._note = f"{HIDDEN}cycle:{ctx.agent.name}:"
        self._own = output_keys.union(ctx.run_log.earlier_writes.get(ctx.agent.name, ()))
        self._written: set[str] = set()
        self._withheld: set[str] = set()  # The keys that `until` asked for and was not given.

    async def ends_cycle(self, all_ran: bool) -> bool:
        """Whether `until` holds. That a verdict is absent counts only once every agent has run."""
        self._withheld.clear()
        try:
            holds = await resolved(self._until(self))
        except KeyError as error:
            if not self._withheld.intersection(map(str, error.args)):
                raise
            return False
        return bool(holds) and (all_ran or not self._withheld)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for key in sorted(self._state.written()):
            if not (key.startswith(HIDDEN) or self._is_own(key)):
                self._state[self._note + key] = True

    def _is_own(self, key: str) -> bool:
        return key in self._own or self._note + key in self._state

    def _is_stale(self, key: str) -> bool:
        if key in self._written or not self._is_own(key):
            return False
        self._written = self._state.written()
        return key not in self._written

    def __getitem__(self, key: str) -> Any:
        if key in self._state and self._is_stale(key):
            self._withheld.add(key)
            raise KeyError(key)
        return self._state[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._state if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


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
