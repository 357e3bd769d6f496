"""The open connections, and the thread on which they live.

A connection is bound to the loop that opened it. On a loop of its own it can serve runs on any
other, outlast them, and still be closed when the program exits.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from retinue._util.extras import needs_extra
from retinue._util.portal import Portal
from retinue.tools.mcp.endpoint import McpEndpoint, McpError, NotSent

if TYPE_CHECKING:
    from retinue.tools.mcp.connection import McpConnection

T = TypeVar("T")
EXIT_GRACE = 10.0  # Seconds. Every wait in the SDK's shutdown is bounded, and they add up to less.

_portal = Portal("retinue-mcp", closing=lambda: _close(None), grace=EXIT_GRACE)


async def use(endpoint: McpEndpoint, work: Callable[[McpConnection], Awaitable[T]]) -> T:
    """Await `work` on a connection, and on a new one if the first turns out to have ended."""

    async def attempt() -> T:
        async with _connection_to(endpoint).borrowed() as connection:
            return await work(connection)

    with suppress(NotSent):
        return await _portal.run(attempt)
    return await _portal.run(attempt)


async def if_open(endpoint: McpEndpoint, work: Callable[[McpConnection], Awaitable[T]]) -> T | None:
    """Await `work` on a connection that is open already. None if there is none, or it fails."""

    async def attempt() -> T | None:
        connections = _connections().get(endpoint)
        if not connections or connections[-1].retired:
            return None
        async with connections[-1].borrowed() as connection:
            return await work(connection)

    with suppress(McpError):
        return await _portal.run(attempt)
    return None


def release(owner: object) -> Future[None] | None:
    """Begin to close the connections of `owner`. The garbage collector may call this."""
    return _portal.start(lambda: _close(owner)) if _portal.started else None


def _connections() -> dict[McpEndpoint, list[McpConnection]]:
    """By endpoint, the connections that are still open. Only the last may take new requests."""
    return _portal.local(dict)


def _connection_to(endpoint: McpEndpoint) -> McpConnection:
    with needs_extra("mcp", str(endpoint)):
        from retinue.tools.mcp.connection import McpConnection

    def forget(_: object) -> None:
        connections.remove(connection)
        if not connections:
            del _connections()[endpoint]

    connections = _connections().setdefault(endpoint, [])
    if not connections or connections[-1].retired:
        connections.append(connection := McpConnection(endpoint))
        connection.task.add_done_callback(forget)
    return connections[-1]


async def _close(owner: object) -> None:
    chosen = [each for at, each in _connections().items() if owner is None or owner in at.owners]
    closing = [connection for each in chosen for connection in each]
    for connection in closing:
        connection.close()
    if closing:
        await asyncio.wait([connection.task for connection in closing])
