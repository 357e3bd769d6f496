"""The tools that a model is offered, built-in ones included, and the answering of its calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import msgspec

from retinue.agents.llm import prompts
from retinue.kernel import (
    BadCall,
    BaseAgent,
    BaseTool,
    InvocationContext,
    RefusedTool,
    ToolCall,
    ToolError,
    ToolResult,
    ToolSpec,
    UsageError,
    choices,
)
from retinue.tools.agent import required, texts
from retinue.tools.chosen import WithdrawnTool
from retinue.tools.schema import Schema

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
        return tuple(t.spec for t in self.tools.values() if not isinstance(t, WithdrawnTool))

    def tool_for(self, call: ToolCall) -> BaseTool:
        if call.name not in self.tools:
            return RefusedTool.unknown(call.name, self.tools)
        if call.withheld:
            return RefusedTool(call.name, BadCall(f"There is no tool {call.name!r} now."))
        if call.raw is not None:
            return RefusedTool(call.name, BadCall(prompts.BAD_JSON))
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
        pairs = [(self.tool_for(call), call) for call in calls]
        if len(pairs) == 1:
            return [(pairs[0][0], await ctx.call_tool(*pairs[0], targets=self.targets))]
        ordinary = [pair for pair in pairs if not pair[0].transfers]
        answered: Answered = []
        for together, neighbours in groupby(
            ordinary, lambda pair: all_at_once or pair[0].only_reads(pair[1].arguments)
        ):
            group = list(neighbours)
            steps = [partial(self._call, tool, call) for tool, call in group]
            if together and len(steps) > 1:
                results = [msgspec.convert(r.output, ToolResult) for r in await ctx.parallel(steps)]
            else:
                results = [await step(ctx) for step in steps]
            answered += zip((tool for tool, _ in group), results, strict=True)
        for tool, call in pairs:
            if tool.transfers:
                if any(_leaves(*pair) for pair in answered):
                    tool = RefusedTool(tool.name, ToolError(prompts.NOT_TRANSFERRED), quiet=True)
                answered.append((tool, await self._call(tool, call, ctx)))
        return answered

    async def _call(self, tool: BaseTool, call: ToolCall, ctx: InvocationContext) -> ToolResult:
        """The result without its text, which a branch that returns it would store again."""
        result = await ctx.call_tool(tool, call, targets=self.targets)
        is_reply = result.actions and result.actions.skip_summarization
        return result.replace(text="", output=result.output if is_reply else None)


def _leaves(tool: BaseTool, result: ToolResult) -> bool:
    actions = result.actions
    return bool(actions and (tool.transfers or actions.escalate or actions.transfer_to_agent))


def list_agents(agents: Iterable[BaseAgent]) -> str:
    return "\n".join(f"- {agent.name}: {agent.description}".rstrip(": ") for agent in agents)


class TransferTool(BaseTool):
    """One list of targets feeds the prompt, the enum and the check."""

    idempotent = quiet = is_control_flow = transfers = True

    def __init__(self, targets: Sequence[BaseAgent]) -> None:
        super().__init__("transfer_to_agent")
        self.targets = {agent.name: agent for agent in targets}

    @cached_property
    def spec(self) -> ToolSpec:
        names = {"type": "string", "enum": list(self.targets)}
        return ToolSpec(self.name, prompts.TRANSFER_TOOL, required(agent_name=names))

    def validate(self, arguments: dict[str, Any]) -> str:
        (name,) = texts(arguments, "agent_name")
        if name not in self.targets:
            text = f"You cannot transfer to {name!r}. {choices(name, self.targets)}"
            raise BadCall(text, unknown_agent=name)
        return name

    async def run(self, ctx: InvocationContext, arguments: str) -> str:
        ctx.actions.transfer_to_agent = arguments
        return prompts.TRANSFERRED.format(name=arguments)


class OutputTool(BaseTool):
    """Typed output for an agent that has tools too, since many providers refuse the two at once."""

    NAME = "final_answer"
    idempotent = return_direct = quiet = is_control_flow = True

    def __init__(self, schema: Schema) -> None:
        super().__init__(self.NAME)
        self.schema = schema

    @cached_property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, prompts.OUTPUT_TOOL, self.schema.parameters)

    def validate(self, arguments: dict[str, Any]) -> Any:
        self.schema.parse(data := self.schema.unwrap(arguments))
        return data

    async def run(self, ctx: InvocationContext, arguments: Any) -> Any:
        return arguments
