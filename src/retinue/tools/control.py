"""The ready tools: end a cycle, ask the user, search past sessions, hand off."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from retinue.kernel import BaseAgent, BaseTool, InvocationContext, ToolError, ToolSpec, UsageError
from retinue.tools.agent import required
from retinue.tools.function import FunctionTool


async def _exit_loop(tool_context: InvocationContext) -> str:
    """End the loop. Call this only when the work needs no further change."""
    tool_context.actions.escalate = True
    return "The loop has ended."


async def _ask_user(question: str, tool_context: InvocationContext) -> Any:
    """Ask the user one question and wait for the answer. Use it when you cannot go on without."""
    return await tool_context.ask(question)


async def _search_memory(query: str, tool_context: InvocationContext) -> Any:
    """Search your earlier conversations with this user.

    Args:
        query: A few words that were probably said. Only whole words match, so add other forms.
    """
    try:
        found = await tool_context.search_memory(query)
    except UsageError as error:
        raise ToolError(str(error)) from None
    return found or "No earlier conversation has any of these words."


exit_loop = FunctionTool(_exit_loop, name="exit_loop", read_only=True)
exit_loop.is_control_flow = True
ask_user = FunctionTool(_ask_user, name="ask_user", read_only=True, reentrant=True)
search_memory = FunctionTool(_search_memory, name="search_memory", read_only=True)


class Handoff(BaseTool):
    idempotent = return_direct = quiet = is_control_flow = transfers = True

    def __init__(self, target: str, state_key: str, description: str) -> None:
        super().__init__(f"transfer_to_{target}")
        self.target = target
        self.state_key = state_key
        self.description = description

    @cached_property
    def spec(self) -> ToolSpec:
        description = f"Pass the conversation to {self.target}. {self.description}".strip()
        return ToolSpec(self.name, description, required())

    async def run(self, ctx: InvocationContext, arguments: Any) -> str:
        ctx.note_transfer(self.target)
        ctx.state[self.state_key] = self.target
        return f"Transferred to {self.target}."


def handoff(
    name: str | BaseAgent, state_key: str = "active_agent", *, description: str = ""
) -> BaseTool:
    """A tool, `transfer_to_<name>`, that writes `name` to `state_key` and ends its agent.

    A graph's routers read the key. `description` tells the model when to use it.
    """
    if isinstance(name, BaseAgent):
        return Handoff(name.name, state_key, description or name.description)
    if not (isinstance(name, str) and name):
        raise UsageError(f"handoff takes an agent or an agent's name, not {name!r}.")
    return Handoff(name, state_key, description)
