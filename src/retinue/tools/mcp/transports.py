"""The two ways to reach a server, and what a failure on each says about the request."""

from __future__ import annotations

import codecs
import os
import threading
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from retinue._util.endpoint import HttpEndpoint
from retinue.kernel import as_text, get_logger
from retinue.tools.mcp.content import capped
from retinue.tools.mcp.endpoint import (
    MAX_ANSWER,
    ConnectionLost,
    McpEndpoint,
    McpError,
    NoResult,
    NotSent,
)

logger = get_logger("retinue.mcp")

REFUSALS = (401, 403, 407, 429)
BOUNDED_UTF8 = "retinue_bounded_utf8"

_reading: ContextVar[StdioTransport] = ContextVar("reading")


class _BoundedLines(codecs.IncrementalDecoder):
    """The SDK gathers a child's line however long it is. Only its decoder sees the pieces."""

    def __init__(self, errors: str = "strict") -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors)
        self._length = 0

    def decode(self, input: Any, final: bool = False) -> str:
        first, newline, _ = input.partition(b"\n")
        self._length += len(first)
        if self._length > MAX_ANSWER:
            _reading.get().overflowed = True
            raise anyio.ClosedResourceError  # The SDK then closes its side, and drops the rest.
        if newline:
            self._length = len(input.rpartition(b"\n")[2])
        return self._utf8.decode(input, final)


_UTF8 = codecs.lookup("utf-8")
_BOUNDED = codecs.CodecInfo(_UTF8.encode, _UTF8.decode, incrementaldecoder=_BoundedLines)
codecs.register({BOUNDED_UTF8: _BOUNDED}.get)


class StdioTransport:
    """A child process. What it writes to standard error is logged, and the end of that is kept."""

    def __init__(self, endpoint: McpEndpoint) -> None:
        self._endpoint = endpoint
        self._tail: deque[str] = deque(maxlen=3)
        self._replies: Any = None
        self.overflowed = False

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        (program, *args), env = self._endpoint.command, dict(self._endpoint.env)
        server = StdioServerParameters(
            command=program, args=args, env=env, cwd=self._endpoint.cwd, encoding=BOUNDED_UTF8
        )
        _reading.set(self)
        self._tail.clear()
        reading, writing = os.pipe()
        listener = threading.Thread(target=self._listen, args=[reading], daemon=True)
        listener.start()
        try:
            with os.fdopen(writing, "w") as errors:
                async with stdio_client(server, errors) as streams:
                    self._replies = streams[0]
                    yield streams
        finally:
            # Wait for the last output, but briefly: the server's own child may hold the pipe open.
            listener.join(0.1)

    @property
    def ended(self) -> bool:
        return bool(self._replies and not self._replies.statistics().open_send_streams)

    def advice(self) -> str:
        if self.overflowed:
            return f"It wrote a line of over {MAX_ANSWER >> 20} MiB. Ask it for less."
        said = self._endpoint.mask(" | ".join(self._tail))[-600:]
        fix = "Check that its command works in a terminal, and give what it needs in env=."
        return f"{fix} Its last output: {said}" if said else fix

    def _listen(self, pipe: int) -> None:
        with open(pipe, encoding="utf-8", errors="replace") as lines:
            while line := lines.readline(10_000):
                if line := line.strip():
                    self._tail.append(line)
                    logger.info("%s: %s", self._endpoint.name, self._endpoint.mask(line))


class HttpTransport:
    ended = False  # Only a request can tell.
    overflowed = False  # The SDK keeps the limit on an event.

    def __init__(self, http: HttpEndpoint, connect_timeout: float) -> None:
        self._http = http
        self._connect_timeout = connect_timeout

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        client = httpx2.AsyncClient(
            headers=self._http.headers,
            timeout=httpx2.Timeout(None, connect=self._connect_timeout),
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [_check_status]},
        )
        try:
            async with streamable_http_client(
                self._http.url.geturl(),
                http_client=client,
                max_sse_event_size=MAX_ANSWER,
                keep_open_on_network_error=True,
            ) as streams:
                yield streams
        finally:
            with anyio.CancelScope(shield=True):
                await client.aclose()

    def advice(self) -> str:
        return "Check that it is running, its headers=, and its url=, which often ends in /mcp."


class _StatusError(httpx2.RequestError):
    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(f"HTTP {response.status_code}", request=response.request)
        self.status = response.status_code


async def _check_status(response: httpx2.Response) -> None:
    """Raise for a status that matters, since the SDK's error would not say which it was."""
    request, status = response.request, response.status_code
    # The specification has 404 for an unknown session, and many servers answer 400.
    forgotten = status in (400, 404) and MCP_SESSION_ID in request.headers
    if request.method == "POST" and (forgotten or status in (*REFUSALS, 502, 503, 504)):
        raise _StatusError(response)


def classify(endpoint: McpEndpoint, error: MCPError) -> McpError | NoResult:
    """An `McpError` only if the request surely did not run.

    Of JSON-RPC's own codes none proves that: servers send "invalid params" for bad output too.
    """
    if error.code == types.URL_ELICITATION_REQUIRED:
        fix = f"Have the user do this first: {capped(endpoint.mask(as_text(error.data)))}"
        return McpError(endpoint.explain("needs the user to open a page", error.message, fix))
    cause = error.__cause__
    if isinstance(cause, _StatusError) and cause.status in REFUSALS:
        fix = "Try again later." if cause.status == 429 else "Check its headers=."
        return McpError(endpoint.explain("refused the request", str(cause), fix))
    if isinstance(cause, _StatusError) and cause.status < 500:
        return NotSent(endpoint.explain("does not know the session", str(cause)))
    unreached = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
    # A GET that fails to connect was only trying to pick up the answer.
    if isinstance(cause, httpx2.RequestError) and unreached and cause.request.method == "POST":
        return NotSent(endpoint.explain("cannot be reached", str(cause)))
    if cause or isinstance(error, ConnectionClosedError):
        return ConnectionLost(endpoint.explain("gave no answer", str(cause or "") or error.message))
    return NoResult(endpoint.explain("gave no result", error.message))
