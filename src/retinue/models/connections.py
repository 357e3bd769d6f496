"""One pool of connections per event loop, shared by all models, that nobody has to close."""

from __future__ import annotations

import asyncio
import atexit
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from retinue.models.batching import ReadBatcher

if TYPE_CHECKING:
    from aiohttp import ClientSession


class _LoopPool(NamedTuple):
    session: ClientSession
    keeper: AsyncGenerator[ClientSession]
    batcher: ReadBatcher


_pools: dict[asyncio.AbstractEventLoop, _LoopPool] = {}


async def shared_session() -> ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        for other in list(_pools):
            if other.is_closed():
                _close(other)
        keeper = _keep(loop)
        # Nothing suspends before the keeper's yield, so two tasks cannot both get here.
        _pools[loop] = _LoopPool(await anext(keeper), keeper, ReadBatcher())
    return _pools[loop].session


def shared_batcher() -> ReadBatcher:
    """The batcher for the connections of `shared_session`."""
    return _pools[asyncio.get_running_loop()].batcher


async def _keep(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[ClientSession]:
    """Hold a session open. A loop has no shutdown hook, but it does close its async generators."""
    import aiohttp

    # A cap would queue calls out of sight, and a cookie would pass from one tenant to the next.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=30)
    session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
    try:
        yield session
    finally:
        _pools.pop(loop, None)
        await session.close()


def _close(loop: asyncio.AbstractEventLoop) -> None:
    """Close the pool of a loop that was never shut down in good order."""
    if (pool := _pools.pop(loop, None)) is None:
        return

    async def close() -> None:
        await pool.keeper.aclose()

    with suppress(StopIteration, RuntimeError, TimeoutError):
        if loop.is_closed():
            # With its loop gone, a session has nothing to wait for.
            close().send(None)
        elif loop.is_running():
            asyncio.run_coroutine_threadsafe(close(), loop).result(timeout=1)
        else:
            loop.run_until_complete(close())


@atexit.register
def _close_all() -> None:
    for loop in list(_pools):
        _close(loop)
