"""The tools on offer in one activation, and the answering of a reply's calls."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import groupby

import msgspec

from retinue.agents.llm import prompts
from retinue.agents.llm.builtins import Refusal
from retinue.kernel import (
    BadCall,
    BaseTool,
    InvocationContext,
    ToolCall,
    ToolError,
    ToolResult,
    ToolSpec,
    UsageError,
    choices,
    tool_step,
)

Answered = list[tuple[BaseTool, ToolResult]]


class Toolbox:
    def __init__(self, owner: str, tools: Sequence[BaseTool], targets: Sequence[str] = ()) -> None:
        self.tools: dict[str, BaseTool] = {}
        self.targets = targets
        for tool in tools:
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise UsageError(
                    f"The agent {owner!r} has two tools named {tool.name!r}. "
                    "Rename one: FunctionTool(fn, name=...), or McpServer(..., prefix=...)."
                )

    @cached_property
    def specs(self) -> tuple[ToolSpec, ...]:
        return tuple(tool.spec for tool in self.tools.values())

    def tool_for(self, call: ToolCall) -> BaseTool:
        if call.name not in self.tools:
            text = f"There is no tool {call.name!r}. {choices(call.name, self.tools)}"
            return Refusal(call.name, BadCall(text))
        if call.raw is not None:
            return Refusal(call.name, BadCall(prompts.BAD_JSON))
        return self.tools[call.name]

    def fault(self, calls: Sequence[ToolCall]) -> str | None:
        """What is malformed about the first of `calls` that is."""
        for call in calls:
            try:
                self.tool_for(call).validate(call.arguments)
            except BadCall as error:
                return f"{call.name}: {error}"
        return None

    async def answer(
        self, ctx: InvocationContext, calls: Sequence[ToolCall], all_at_once: bool
    ) -> Answered:
        """Answer every call: the ordinary ones first, then the transfers, of which one may win."""
        if len(calls) == 1:
            tool = self.tool_for(calls[0])
            return [(tool, await tool_step(ctx, tool, calls[0], targets=self.targets))]
        pairs = [(self.tool_for(call), call) for call in calls]
        ordinary = [pair for pair in pairs if not pair[0].transfers]
        answered: Answered = []
        for together, neighbours in groupby(
            ordinary, lambda pair: all_at_once or pair[0].only_reads(pair[1].arguments)
        ):
            group = list(neighbours)
            steps = [partial(tool_step, tool=t, call=c, targets=self.targets) for t, c in group]
            if together and len(steps) > 1:
                results = [msgspec.convert(r.output, ToolResult) for r in await ctx.parallel(steps)]
            else:
                results = [await step(ctx) for step in steps]
            answered += zip((tool for tool, _ in group), results, strict=True)
        for tool, call in pairs:
            if tool.transfers:
                if any(_leaves(*pair) for pair in answered):
                    tool = Refusal(tool.name, ToolError(prompts.NOT_TRANSFERRED), quiet=True)
                answered.append((tool, await tool_step(ctx, tool, call, targets=self.targets)))
        return answered


def _leaves(tool: BaseTool, result: ToolResult) -> bool:
    actions = result.actions
    return bool(actions and (tool.transfers or actions.escalate or actions.transfer_to_agent))
