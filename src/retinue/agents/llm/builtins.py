"""The tools that an LlmAgent adds by itself."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NoReturn

from retinue.agents.llm import prompts
from retinue.kernel import BadCall, BaseAgent, BaseTool, InvocationContext, ToolSpec, choices
from retinue.tools.agent import required, texts
from retinue.tools.schema import Schema


def roster(agents: Iterable[BaseAgent]) -> str:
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
            raise BadCall(f"You cannot transfer to {name!r}. {choices(name, self.targets)}")
        return name

    async def run(self, ctx: InvocationContext, arguments: str) -> str:
        ctx.actions.transfer_to_agent = arguments
        return prompts.TRANSFERRED.format(name=arguments)


class OutputTool(BaseTool):
    """Typed output for an agent that has tools too, since many providers refuse the two at once."""

    idempotent = return_direct = quiet = is_control_flow = True

    def __init__(self, schema: Schema) -> None:
        super().__init__("final_answer")
        self.schema = schema

    @cached_property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, prompts.OUTPUT_TOOL, self.schema.parameters)

    def validate(self, arguments: dict[str, Any]) -> Any:
        self.schema.parse(data := self.schema.unwrap(arguments))
        return data

    async def run(self, ctx: InvocationContext, arguments: Any) -> Any:
        return arguments


class Refusal(BaseTool):
    """Stands in for the tool of a call that cannot run, so that it is answered as any other."""

    idempotent = True

    def __init__(self, name: str, error: Exception, *, quiet: bool = False) -> None:
        super().__init__(name)
        self.error = error
        self.quiet = quiet

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, "", required())

    def validate(self, arguments: dict[str, Any]) -> NoReturn:
        raise self.error

    async def run(self, ctx: InvocationContext, arguments: Any) -> NoReturn:
        raise self.error
