"""The thread on which every connection lives.

A connection is bound to the loop that opened it. On a loop of its own it can serve runs on any
other, outlast them, and still be closed when the program exits.
"""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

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
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="retinue-mcp", daemon=True).start()

    async def use(self, endpoint: Endpoint, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Await `work` from any loop. A cancellation reaches it, and waits until it has stopped."""
        outcome: Future[T] = Future()
        tasks: list[asyncio.Task[None]] = []

        async def main() -> None:
            try:
                outcome.set_result(await self._use(endpoint, work))
            except BaseException as error:
                outcome.set_exception(error)

        self._loop.call_soon_threadsafe(lambda: tasks.append(self._loop.create_task(main())))
        waiting = asyncio.wrap_future(outcome)
        # Read here, so that asyncio does not report an error that a cancellation overtook.
        waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            await asyncio.wait([waiting])
        except asyncio.CancelledError:
            # One turn of the loop later, so that `main` has started and will report.
            self._loop.call_soon_threadsafe(self._loop.call_soon, lambda: tasks[0].cancel())
            await asyncio.wait([waiting])
            raise
        return waiting.result()

    def close(self, owner: object = None) -> Future[None]:
        """Begin to close the connections of `owner`, or all of them. Any thread may call it."""
        return asyncio.run_coroutine_threadsafe(self._close(owner), self._loop)

    async def _use(self, endpoint: Endpoint, work: Callable[[Connection], Awaitable[T]]) -> T:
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

    async def _close(self, owner: object) -> None:
        closing = [c for c in self._open if owner is None or c.endpoint.owner is owner]
        for connection in closing:
            connection.close()
        if closing:
            await asyncio.wait([connection.task for connection in closing])


_lock = threading.Lock()
_hosts: dict[int, Host] = {}  # A fork needs its own.


def host() -> Host:
    with _lock:
        if os.getpid() not in _hosts:
            _hosts[os.getpid()] = Host()
        return _hosts[os.getpid()]


def release(owner: object = None) -> Future[None] | None:
    """`Host.close`, if there is a host. It takes no lock, since the garbage collector calls it."""
    running = _hosts.get(os.getpid())
    return running.close(owner) if running else None


@atexit.register
def _shut_down() -> None:
    if closing := release():
        with suppress(TimeoutError):
            closing.result(EXIT_GRACE)
