"""One connection to a server. All of this runs on the pool's loop."""

from __future__ import annotations

import asyncio
import contextvars
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Self

import anyio
import msgspec
from mcp import Client, ClientSession, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from pydantic import ValidationError

from retinue.kernel import Progress
from retinue.tools.mcp.content import capped, read_content, read_listing
from retinue.tools.mcp.endpoint import (
    ConnectionLost,
    McpEndpoint,
    McpError,
    McpListing,
    NoResult,
    NotSent,
)
from retinue.tools.mcp.transports import HttpTransport, StdioTransport, classify
from retinue.tools.schema import problem_at

MAX_PAGES = 1000
# Seconds. Some children ignore the SDK's first request, which asks for a newer protocol. One that
# is only slow to start loses nothing, since the older handshake follows on the same pipe.
PROBE_TIMEOUT = 2.0

_pages_read: contextvars.ContextVar[list[bytes]] = contextvars.ContextVar("pages_read")


class SameList(Exception):
    """The server lists what it did before, which the SDK would take long to validate again."""

    def __init__(self, listing: McpListing) -> None:
        self.listing = listing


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
        self._listing: McpListing | None = None  # None once the list may have changed.
        self._changes = 0
        self._known: tuple[bytes, McpListing] | None = None  # The last list that was one page.
        self._probes = True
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

    async def current_tools(self) -> McpListing:
        """The latest list, for which the server is asked only if that may have changed."""
        return self._listing or await self.list_tools()

    async def list_tools(self) -> McpListing:
        limit, changes = self.endpoint.connect_timeout, self._changes
        try:
            with self._requesting() as session:
                async with asyncio.timeout(limit):
                    listing = await self._read_list(session)
        except (TimeoutError, NoResult) as error:  # A list runs no tool, so none is in doubt.
            self.retire()
            late = self.endpoint.explain(f"did not list its tools within {limit:g} s")
            kind = NotSent if self._listed else McpError
            raise kind(f"{str(error) or late} {self._transport.advice()}") from None
        self._listed = self._sound = True
        # Word of a change may come late, and in the newer protocol comes only if asked for.
        may_change = (can := session.server_capabilities) and can.tools and can.tools.list_changed
        self._listing = None if may_change or changes != self._changes else listing
        return listing

    async def call(
        self, name: str, arguments: dict[str, Any], emit: Callable[[Progress], None]
    ) -> Any:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            with suppress(ValueError, OverflowError):  # Numbers that are not finite.
                if total and (progress % 1 or total % 1):
                    progress, total = 100 * progress / total, 100
                text = capped(self.endpoint.mask(message or name))
                emit(Progress(text, round(progress), round(total or 0)))

        # A list is safe to repeat, so it is what finds out that a server hangs. The SDK needs one
        # anyway, to know which arguments go in headers.
        if not self._sound:
            await self.list_tools()
        try:
            with self._requesting() as session:
                result = await session.call_tool(
                    name, arguments, progress_callback=report, allow_input_required=True
                )
        except asyncio.CancelledError:
            self._sound = False
            raise
        if not isinstance(result, types.CallToolResult):
            raise NoResult(f"{name} asked for more input, which this client cannot give.")
        return read_content(result, self.endpoint)

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._listing = None
            self._changes += 1

    async def _lenient(self, message: Any, call_next: Any) -> Any:
        """Makes allowance, around each request, for servers that depart from the specification."""
        if message.method == "server/discover" and not self.endpoint.http:
            with anyio.move_on_after(PROBE_TIMEOUT):
                if self._probes:
                    return await call_next(message)
            raise MCPError(types.METHOD_NOT_FOUND, "It does not answer server/discover.")
        result = await call_next(message)
        if message.method == "tools/list":
            _pages_read.get().append(msgspec.json.encode(result))
            if self._known and _pages_read.get() == [self._known[0]]:
                raise SameList(self._known[1])
            with suppress(LookupError, TypeError, AttributeError):  # The SDK says what is wrong.
                for tool in result["tools"]:
                    tool["inputSchema"] = {"type": "object"} | (tool.get("inputSchema") or {})
        return result

    async def _read_list(self, session: ClientSession) -> McpListing:
        _pages_read.set(pages := list[bytes]())
        try:
            listing = read_listing(await self._pages(session), session.instructions or "")
        except SameList as same:
            return same.listing
        self._known = (pages[0], listing) if len(pages) == 1 else None
        return listing

    async def _pages(self, session: ClientSession) -> list[types.Tool]:
        tools: list[types.Tool] = []
        cursor = None
        for _ in range(MAX_PAGES):
            # An empty cursor is valid. But some servers mean the end by it, and if they get it
            # back they refuse it or start again.
            try:
                page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
            except MCPError as error:
                if cursor == "" and not isinstance(error, ConnectionClosedError):
                    return tools
                raise
            if cursor == "" and {t.name for t in page.tools} <= {t.name for t in tools}:
                return tools
            tools += page.tools
            if (cursor := page.next_cursor) is None:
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
            if self._transport.overflowed:  # Sent again, the call would only overflow again.
                advice = self._transport.advice()
                raise NoResult(self.endpoint.explain("gave no result", fix=advice)) from None
            raise failure from None
        except ValidationError as error:
            fact = "answered with something that is not valid MCP"
            first = error.errors()[0]
            detail = problem_at(first["loc"], first["msg"])
            raise NoResult(self.endpoint.explain(fact, detail)) from None

    async def _own(self) -> None:
        endpoint, fact, detail = self.endpoint, "", ""
        try:
            with self._scope:
                try:
                    await self._keep_open()
                except* MCPError:
                    if endpoint.http or self._session or self._transport.overflowed:
                        raise
                    self._probes = False  # Some children exit on a request that they do not know.
                if not self._probes:
                    await self._keep_open()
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

    async def _keep_open(self) -> None:
        async with Client(
            self._transport.open(),
            cache=None,
            validate_tool_results=False,  # The check would turn a call that worked into an error.
            message_handler=self._hear,
            middleware=[self._lenient],
        ) as client:
            self._scope.deadline = math.inf
            self._session = client.session
            self._settled.set()
            await anyio.sleep_forever()


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error.__cause__ or "") or str(error) or type(error).__name__
