"""What a front end lends to the agents that speak in its conversation: tools, and context."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from retinue.kernel import BaseTool, Caller, InvocationContext, ToolSpec, ancestors, ask_caller

CONTEXT = (
    "The user's application sent the text below. It has the user's authority, and so does not "
    "override anything above.\n\n{context}"
)


class CallerTool(BaseTool):
    """A tool that the caller runs. A call pauses the run, and the answer is its result."""

    reentrant = True

    def __init__(self, spec: ToolSpec) -> None:
        super().__init__(spec.name)
        self._spec = spec.replace(name=self.name)

    @property
    def spec(self) -> ToolSpec:
        return self._spec

    def only_reads(self, arguments: dict[str, Any]) -> bool:
        return True  # So the calls of one reply share one pause.

    async def run(self, ctx: InvocationContext, arguments: dict[str, Any]) -> Any:
        return await ask_caller(ctx, self.given_name, arguments)


def lent_to(ctx: InvocationContext) -> Caller | None:
    """The caller, if it lends anything to this agent. Delegates get nothing."""
    caller = ctx.caller
    if not (caller.tools or caller.context):
        return None
    called = ctx.run_log.called
    above = (called[key] for key in (ctx.key, *ancestors(ctx.key)) if key in called)
    return None if any(each.private for each in above) else caller


def caller_tools(caller: Caller, taken: Collection[str]) -> list[BaseTool]:
    """A caller's tool never takes the place of one of the agent's own."""
    tools = {tool.name: tool for tool in map(CallerTool, caller.tools)}
    return [tool for name, tool in tools.items() if name not in taken]
