"""A semaphore that tasks on any loop and thread can share, which asyncio's is not."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager


class SharedSemaphore:
    """Lets in `size` tasks at once for each key, in the order in which they came."""

    def __init__(self, size: int = 1) -> None:
        self._size = size
        # The first `size` futures of a queue stand for the tasks that are inside.
        self._queues: dict[Hashable, list[asyncio.Future[None]]] = {}
        self._lock = threading.Lock()

    @asynccontextmanager
    async def slot(self, key: Hashable = None, timeout: float | None = None) -> AsyncIterator[None]:
        """Raises `TimeoutError` after `timeout` seconds. A free slot is taken without a pause."""
        admitted = asyncio.get_running_loop().create_future()
        with self._lock:
            queue = self._queues.setdefault(key, [])
            queue.append(admitted)
            free = len(queue) <= self._size
        try:
            if not free:
                await asyncio.wait_for(asyncio.shield(admitted), timeout)
            yield
        finally:
            with self._lock:
                if admitted in queue:
                    self._leave(queue, admitted)
                    if not queue:
                        del self._queues[key]

    def _leave(self, queue: list[asyncio.Future[None]], leaving: asyncio.Future[None]) -> None:
        position = queue.index(leaving)
        del queue[position]
        while position < self._size <= len(queue):
            following = queue[self._size - 1]
            try:
                following.get_loop().call_soon_threadsafe(following.set_result, None)
                return
            except RuntimeError:  # The waiter's loop has closed, so the slot passes on.
                del queue[self._size - 1]
