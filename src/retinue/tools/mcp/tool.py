"""One of a server's tools."""

from __future__ import annotations

import inspect
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from retinue.kernel import (
    BadCall,
    BaseFilter,
    BaseTool,
    InvocationContext,
    ToolError,
    ToolRequest,
    ToolSpec,
)
from retinue.tools.mcp.endpoint import Lost, McpError
from retinue.tools.mcp.host import use
from retinue.tools.schema import MAX_PROBLEMS

if TYPE_CHECKING:
    from retinue.tools.mcp.server import McpServer


class Listed(Struct, frozen=True, omit_defaults=True):
    """What a server says of a tool. A list of these is stored in the journal."""

    name: str
    description: str
    parameters: dict[str, Any]
    read_only: bool = False
    idempotent: bool = False


class AfterLoss(BaseFilter):
    """Passes on a lost call once more. The kernel runs it if that is safe, and else it pauses."""

    async def tool(self, ctx: InvocationContext, request: ToolRequest, call_next: Any) -> Any:
        try:
            return await call_next(request)
        except Lost:
            return await call_next(request)


class McpTool(BaseTool):
    def __init__(self, server: McpServer, listed: Listed) -> None:
        super().__init__(server.prefix + listed.name, filters=[*server.filters, AfterLoss()])
        self._server = server
        self._listed = listed
        trusted = server.trust_annotations
        self.read_only = _among(listed, server.read_only) or (trusted and listed.read_only)
        self.idempotent = _among(listed, server.idempotent) or (trusted and listed.idempotent)
        self.timeout = server.timeout
        self.max_result = server.max_result

    @cached_property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, self._listed.description, self._listed.parameters)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if problems := _problems(self._listed.parameters, arguments):
            raise BadCall(f"It does not fit the schema. {'; '.join(problems)}")
        return arguments

    async def needs_approval(self, arguments: dict[str, Any]) -> bool:
        rule = self._server.requires_approval
        if not callable(rule):
            return _among(self._listed, rule)
        verdict = rule(self._listed.name, dict(arguments))
        return bool(await verdict if inspect.isawaitable(verdict) else verdict)

    async def run(self, ctx: InvocationContext, arguments: dict[str, Any]) -> Any:
        endpoint, name = await self._server._endpoint_for(ctx), self._listed.name
        try:
            return await use(endpoint, lambda connection: connection.call(name, arguments))
        except Lost:
            raise
        except McpError as error:
            raise ToolError(error.message) from None


def _among(tool: Listed, chosen: bool | frozenset[str]) -> bool:
    return chosen if isinstance(chosen, bool) else tool.name in chosen


def _problems(schema: dict[str, Any], arguments: dict[str, Any]) -> list[str]:
    try:
        from jsonschema.validators import validator_for  # type: ignore[import-untyped]
        from referencing import Registry

        # With an empty registry, a $ref to a URL is never fetched.
        validator = validator_for(schema)(schema, registry=Registry())
        return [
            f"{'.'.join(map(str, error.absolute_path)) or 'the value'}: {error.message[:300]}"
            for error in islice(validator.iter_errors(arguments), MAX_PROBLEMS)
        ]
    except Exception:
        # The schema is the server's. Where it cannot be applied here, the server judges.
        return []
