"""An agent as a tool."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from retinue.kernel import (
    BadCall,
    BaseAgent,
    BaseFilter,
    BaseTool,
    InvocationContext,
    Reply,
    ToolSpec,
    UsageError,
    agents_in,
    as_text,
    to_jsonable,
)
from retinue.tools.function import check_background
from retinue.tools.schema import Schema, titled


class AgentTool(BaseTool):
    """Delegates `request`, or the agent's `input_schema` as JSON, and returns the reply.

    The agent shares the caller's state and sees none of its conversation. Its failure is a tool
    error, and its files are attached to the result. `name` and `description` replace the agent's
    own. With `skip_summarization`, its reply is the caller's reply. With `background`, it works as
    a task on a copy of the state, and its reply comes in a later message.
    """

    reentrant = delegates = True

    def __init__(
        self,
        agent: BaseAgent,
        *,
        name: str | None = None,
        description: str | None = None,
        skip_summarization: bool = False,
        background: bool = False,
        filters: Iterable[BaseFilter] | None = (),
        filters_name: Iterable[str] | None = (),
    ) -> None:
        self.agents = agents_in([agent], "things that an AgentTool wraps")
        if not isinstance(name, str | None) or not isinstance(description, str | None):
            raise UsageError(f"The name and description of the tool for {agent.name!r} are text.")
        super().__init__(name or agent.name, filters=filters, filters_name=filters_name)
        self.agent = agent
        self.description = description
        self.read_only = agent.read_only
        self.return_direct = skip_summarization
        self.background = check_background(self.name, background, skip_summarization)
        schema = getattr(agent, "input_schema", None)
        self._schema = schema and Schema(schema, f"The input_schema of {agent.name!r}")

    @cached_property
    def spec(self) -> ToolSpec:
        description = self.description or self.agent.description or f"Ask {self.agent.name}."
        request = {"type": "string", "description": "The whole task: it sees nothing else."}
        parameters = self._schema.parameters if self._schema else required(request=request)
        return ToolSpec(self.name, titled(self, description), parameters)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if not self._schema:
            return {"request": texts(arguments, "request")[0]}
        data: dict[str, Any] = to_jsonable(self._schema.parse(self._schema.unwrap(arguments)))
        return {"value": data} if self._schema.wrapped else data

    async def run(self, ctx: InvocationContext, arguments: dict[str, Any]) -> Any:
        request = self._schema.unwrap(arguments) if self._schema else arguments["request"]
        reply = await ctx.call(self.agent, as_text(request))
        return reply.output if self.return_direct else with_files(reply.output, reply)


def with_files(result: Any, reply: Reply) -> Any:
    """The result of a tool that delegates, followed by any files that its delegate made."""
    return [result, *reply.media] if reply.media else result


def required(**properties: Any) -> dict[str, Any]:
    """The schema of an object with exactly these properties."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def texts(arguments: dict[str, Any], *names: str) -> list[str]:
    """The arguments `names`, which must be all that there are, and all text."""
    if set(arguments) != set(names) or not all(type(v) is str for v in arguments.values()):
        raise BadCall(f"Give exactly these arguments, each as a string: {', '.join(names)}.")
    return [arguments[name] for name in names]
