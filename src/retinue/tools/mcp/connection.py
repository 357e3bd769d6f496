"""One connection to a server. All of this runs on the host's loop."""

from __future__ import annotations

import asyncio
import contextvars
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import anyio
from mcp import Client, ClientSession, types
from mcp.shared.exceptions import MCPError
from pydantic import ValidationError

from retinue.kernel import ToolError
from retinue.tools.mcp.content import read_result
from retinue.tools.mcp.endpoint import Endpoint, Lost, McpError, Stale
from retinue.tools.mcp.tool import Listed
from retinue.tools.mcp.transports import Http, Stdio, classify

MAX_PAGES = 1000
IDLE = 600.0  # Seconds for which one user's connection is kept after its last request.


class Connection:
    """`task` alone opens and closes it, as the SDK requires. Other tasks send the requests."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._transport = Http(endpoint) if endpoint.url else Stdio(endpoint)
        self._session: ClientSession | None = None
        self._failure = endpoint.explain("was closed as it started")
        self._settled = asyncio.Event()
        self._borrowers = 0
        self._retired = False
        self._listed = False  # Whether it has ever answered.
        self._sound = False  # Whether it has answered since a call was last given up.
        # Unlike Task.cancel, a scope lets the SDK finish stopping the process.
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + endpoint.connect_timeout)
        # It outlives the run that needed it first, so it takes none of that run's context.
        self.task = asyncio.create_task(self._own(), context=contextvars.Context())

    @property
    def retired(self) -> bool:
        """Whether new requests must go elsewhere."""
        if self._session and (self._transport.ended or self._scope.cancel_called):
            self.retire()
        return self._retired

    def retire(self) -> None:
        """Close it once the requests under way have ended, since they may yet be answered."""
        self._retired = True
        if not self._borrowers:
            self.close()

    def close(self) -> None:
        self._retired = True
        self._scope.cancel()

    @asynccontextmanager
    async def borrowed(self) -> AsyncIterator[None]:
        self._borrowers += 1
        try:
            if self._session:
                self._scope.deadline = math.inf
            await self._settled.wait()
            yield
        finally:
            self._borrowers -= 1
            if not self._borrowers and (self._retired or not self._listed):
                self.close()
                await asyncio.wait([self.task])
            elif not self._borrowers and self.endpoint.user is not None:
                self._scope.deadline = anyio.current_time() + IDLE

    async def list_tools(self) -> list[Listed]:
        limit = self.endpoint.connect_timeout
        try:
            with self._requesting() as session:
                async with asyncio.timeout(limit):
                    tools = await self._pages(session)
        except (TimeoutError, Lost) as error:
            self.retire()
            late = self.endpoint.explain(f"did not list its tools within {limit:g} s")
            kind = Stale if self._listed else McpError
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
            raise ToolError(f"{name} asked for more input, which this client cannot give.")
        return read_result(result, self.endpoint)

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
            raise Stale(self.endpoint.explain("has stopped", fix=self._transport.advice()))
        try:
            yield self._session
        except MCPError as error:
            failure = classify(self.endpoint, error)
            if isinstance(failure, Stale | Lost):
                self.retire()
            raise failure from None
        except ValidationError as error:
            fact = "answered with something that is not valid MCP"
            raise McpError(self.endpoint.explain(fact, error.errors()[0]["msg"])) from None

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
            fact = "cannot be reached" if endpoint.url else "did not start"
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


def _listed(tool: types.Tool) -> Listed:
    hints = tool.annotations or types.ToolAnnotations()
    return Listed(
        tool.name,
        tool.description or tool.title or "",
        # Some providers refuse an object that has no properties.
        {"type": "object", "properties": {}} | tool.input_schema,
        read_only=bool(hints.read_only_hint),
        idempotent=bool(hints.idempotent_hint),
    )
