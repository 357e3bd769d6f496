"""The thread on which every connection lives.

A connection is bound to the loop that opened it. On a loop of its own it can serve runs on any
other, outlast them, and still be closed when the program exits.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from retinue._util.portal import Portal
from retinue.tools.mcp.endpoint import Endpoint, Stale, require_sdk

if TYPE_CHECKING:
    from retinue.tools.mcp.connection import Connection

T = TypeVar("T")
MAX_USERS = 100  # Connections that one server keeps for later, if each user has their own.
EXIT_GRACE = 10.0  # Seconds. Every wait in the SDK's shutdown is bounded, and they add up to less.


class Host:
    def __init__(self) -> None:
        self._current: dict[Endpoint, Connection] = {}  # The least recently used comes first.
        self._open: set[Connection] = set()  # Those too that are on their way out.

    async def use(self, endpoint: Endpoint, work: Callable[[Connection], Awaitable[T]]) -> T:
        with suppress(Stale):
            return await self._once(endpoint, work)
        return await self._once(endpoint, work)

    async def _once(self, endpoint: Endpoint, work: Callable[[Connection], Awaitable[T]]) -> T:
        connection = self._current.pop(endpoint, None)
        if connection is None or connection.retired:
            connection = self._connect(endpoint)
        self._current[endpoint] = connection
        async with connection.borrowed():
            return await work(connection)

    def _connect(self, endpoint: Endpoint) -> Connection:
        require_sdk(str(endpoint))
        from retinue.tools.mcp.connection import Connection

        others = [c for e, c in self._current.items() if e.owner is endpoint.owner]
        for oldest in [other for other in others if not other.retired][: 1 - MAX_USERS]:
            oldest.retire()
        connection = Connection(endpoint)
        connection.task.add_done_callback(lambda _: self._forget(connection))
        self._open.add(connection)
        return connection

    def _forget(self, connection: Connection) -> None:
        self._open.remove(connection)
        if self._current.get(connection.endpoint) is connection:
            del self._current[connection.endpoint]

    async def close(self, owner: object = None) -> None:
        closing = [c for c in self._open if owner is None or c.endpoint.owner is owner]
        for connection in closing:
            connection.close()
        if closing:
            await asyncio.wait([connection.task for connection in closing])


_portal: Portal = Portal(
    "retinue-mcp", closing=lambda: _portal.local(Host).close(), grace=EXIT_GRACE
)


async def use(endpoint: Endpoint, work: Callable[[Connection], Awaitable[T]]) -> T:
    return await _portal.run(lambda: _portal.local(Host).use(endpoint, work))


def release(owner: object) -> Future[None] | None:
    """Begin to close the connections of `owner`. The garbage collector may call this."""
    return _portal.start(lambda: _portal.local(Host).close(owner)) if _portal.started else None
