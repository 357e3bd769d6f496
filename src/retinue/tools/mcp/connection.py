"""One connection to a server. All of this runs on the pool's loop."""

from __future__ import annotations

import asyncio
import contextvars
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Self

import anyio
from mcp import Client, ClientSession, types
from mcp.shared.exceptions import MCPError
from pydantic import ValidationError

from retinue.tools.mcp.content import read_content
from retinue.tools.mcp.endpoint import (
    ConnectionLost,
    ListedTool,
    McpEndpoint,
    McpError,
    NoResult,
    NotSent,
)
from retinue.tools.mcp.transports import HttpTransport, StdioTransport, classify

MAX_PAGES = 1000


class McpConnection:
    """Only `task` opens and closes the session, as the SDK requires. Other tasks send requests."""

    def __init__(self, endpoint: McpEndpoint) -> None:
        self.endpoint = endpoint
        http, limit = endpoint.http, endpoint.connect_timeout
        self._transport = HttpTransport(http, limit) if http else StdioTransport(endpoint)
        self._session: ClientSession | None = None
        self._failure = endpoint.explain("was closed as it started")
        self._settled = asyncio.Event()
        self._borrowers = 0
        self._retired = False
        self._listed = False  # Whether the server has ever answered.
        self._sound = False  # Whether the server has answered since a call was given up.
        # Unlike Task.cancel, a scope lets the SDK finish stopping the process.
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + limit)
        # The task outlives the run that started it, so it takes none of that run's context.
        self.task = asyncio.create_task(self._own(), context=contextvars.Context())

    @property
    def retired(self) -> bool:
        """Whether new requests must go elsewhere."""
        if self._transport.ended and self._session:
            self.retire()
        return self._retired

    def retire(self) -> None:
        """Close once the requests under way have ended, since they may yet be answered."""
        self._retired = True
        if not self._borrowers:
            self.close()

    def close(self) -> None:
        self._retired = True
        self._scope.cancel()

    @asynccontextmanager
    async def borrowed(self) -> AsyncIterator[Self]:
        self._borrowers += 1
        try:
            await self._settled.wait()
            yield self
        finally:
            self._borrowers -= 1
            if not self._borrowers and (self._retired or not self._listed):
                self.close()
                await asyncio.wait([self.task])

    async def list_tools(self) -> list[ListedTool]:
        limit = self.endpoint.connect_timeout
        try:
            with self._requesting() as session:
                async with asyncio.timeout(limit):
                    tools = await self._pages(session)
        except (TimeoutError, NoResult) as error:  # A list runs no tool, so none is in doubt.
            self.retire()
            late = self.endpoint.explain(f"did not list its tools within {limit:g} s")
            kind = NotSent if self._listed else McpError
            raise kind(f"{str(error) or late} {self._transport.advice()}") from None
        self._listed = self._sound = True
        return [_listed(tool) for tool in tools]

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        # A list is safe to repeat, so it is what finds out that a server hangs. The SDK needs one
        # anyway, to know which arguments go in headers.
        if not self._sound:
            await self.list_tools()
        try:
            with self._requesting() as session:
                result = await session.call_tool(name, arguments, allow_input_required=True)
        except asyncio.CancelledError:
            self._sound = False
            raise
        if not isinstance(result, types.CallToolResult):
            raise NoResult(f"{name} asked for more input, which this client cannot give.")
        return read_content(result, self.endpoint)

    async def _pages(self, session: ClientSession) -> list[types.Tool]:
        tools: list[types.Tool] = []
        cursor = None
        for _ in range(MAX_PAGES):
            page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools
        raise McpError(self.endpoint.explain(f"has a list that goes on past {MAX_PAGES} pages"))

    @contextmanager
    def _requesting(self) -> Iterator[ClientSession]:
        if self._session is None:
            raise McpError(self._failure)
        if self._transport.ended or self._scope.cancel_called:
            self.retire()
            raise NotSent(self.endpoint.explain("has stopped", fix=self._transport.advice()))
        try:
            yield self._session
        except MCPError as error:
            failure = classify(self.endpoint, error)
            if isinstance(failure, NotSent | ConnectionLost):
                self.retire()
            raise failure from None
        except ValidationError as error:
            fact = "answered with something that is not valid MCP"
            raise NoResult(self.endpoint.explain(fact, error.errors()[0]["msg"])) from None

    async def _own(self) -> None:
        endpoint, fact, detail = self.endpoint, "", ""
        try:
            with self._scope:
                # The SDK's check of a result would turn a call that worked into an error.
                client = Client(self._transport.open(), cache=None, validate_tool_results=False)
                async with client:
                    self._scope.deadline = math.inf
                    self._session = client.session
                    self._settled.set()
                    await anyio.sleep_forever()
            if not self._retired:
                fact = (
                    f"did not answer within its connect_timeout of {endpoint.connect_timeout:g} s"
                )
        except Exception as error:
            fact = "cannot be reached" if endpoint.http else "did not start"
            detail = _reason(error)
        finally:
            if fact:
                self._failure = endpoint.explain(fact, detail, self._transport.advice())
            self._retired = True
            self._settled.set()


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error.__cause__ or "") or str(error) or type(error).__name__


def _listed(tool: types.Tool) -> ListedTool:
    hints = tool.annotations or types.ToolAnnotations()
    return ListedTool(
        tool.name,
        tool.description or tool.title or "",
        # Some providers refuse an object that has no properties.
        {"type": "object", "properties": {}} | tool.input_schema,
        read_only=bool(hints.read_only_hint),
        idempotent=bool(hints.idempotent_hint),
    )
