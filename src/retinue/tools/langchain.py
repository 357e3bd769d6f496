"""A LangChain tool as a function's signature. It is known by its attributes, and not imported."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from inspect import Parameter
from typing import Any, Protocol, TypeGuard

from retinue.kernel import InvocationContext
from retinue.tools.arguments import as_read, check
from retinue.tools.schema import Schema


class LangChainTool(Protocol):
    return_direct: bool

    @property
    def tool_call_schema(self) -> Any: ...


def is_langchain_tool(thing: object) -> TypeGuard[LangChainTool]:
    kind = type(thing)
    return hasattr(kind, "tool_call_schema") and hasattr(kind, "ainvoke")


def entry_point(tool: Any) -> Callable[..., Any]:
    """`invoke` for a sync function, which then runs in a thread of ours, and else `ainvoke`."""
    is_sync = getattr(tool, "func", None) and not getattr(tool, "coroutine", None)
    return tool.invoke if is_sync else tool.ainvoke  # type: ignore[no-any-return]


class ParsedArguments(dict[str, Any]):
    """Arguments as they will be read. The tool parses those `given` itself, and must only once."""

    given: dict[str, Any]


class LangChainSignature:
    """Stands for a `Signature`. The schema leaves out the arguments that LangChain injects."""

    contexts: tuple[str, ...] = ()

    def __init__(self, tool: Any, name: str | None) -> None:
        self.source = tool
        self.name: str = name or tool.name

    @cached_property
    def _schema(self) -> Schema | dict[str, Any]:
        tool = self.source
        if tool.args_schema is None and hasattr(tool, "func"):  # It takes one string.
            return {"type": "object", "properties": tool.args, "required": list(tool.args)}
        if isinstance(shape := tool.tool_call_schema, dict):
            return {"type": "object", "properties": {}} | shape
        if not hasattr(shape, "model_json_schema"):  # A model of pydantic 1.
            return dict(shape.schema())
        return Schema(shape, f"The args_schema of the tool {self.name}")

    @property
    def fields(self) -> list[Parameter]:
        names = filter(str.isidentifier, self.document()[1]["properties"])
        return [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]

    def document(self) -> tuple[str, dict[str, Any]]:
        schema = self._schema.json if isinstance(self._schema, Schema) else self._schema
        repeats = ("title", "description")  # LangChain copies the tool's own into these.
        return self.source.description, {k: v for k, v in schema.items() if k not in repeats}

    def parse(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if isinstance(self._schema, Schema):
            parsed = ParsedArguments(iter(self._schema.parse(arguments)))
        else:
            check(self._schema, arguments)
            parsed = ParsedArguments(as_read(self._schema, arguments, defaults=True))
        # A name that the model was not offered may be one that only LangChain is to inject.
        schema = self.document()[1]
        is_open = not isinstance(self._schema, Schema) or schema.get("additionalProperties")
        parsed.given = {k: v for k, v in arguments.items() if is_open or k in schema["properties"]}
        return parsed

    def bind(self, fn: Callable[..., Any], arguments: Any, ctx: InvocationContext) -> Any:
        return partial(fn, arguments.given)
