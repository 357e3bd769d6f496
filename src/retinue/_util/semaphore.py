"""A semaphore that tasks on any loop and thread can share, which asyncio's is not."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, suppress


class SharedSemaphore:
    """Lets in `size` tasks at once for each key, in the order in which they came."""

    def __init__(self, size: int = 1) -> None:
        self._size = size
        self._inside: dict[Hashable, int] = {}
        self._waiting: dict[Hashable, list[asyncio.Future[None]]] = {}
        self._admitted: set[asyncio.Future[None]] = set()  # Waiters that have been given a slot.
        self._lock = threading.RLock()  # The collector may end an abandoned waiter at any point.

    async def acquire(self, key: Hashable = None, timeout: float | None = None) -> None:
        """Raises `TimeoutError` after `timeout` seconds. A free slot is taken without a pause."""
        with self._lock:
            if (inside := self._inside.get(key, 0)) < self._size:
                self._inside[key] = inside + 1
                return
            admitted = asyncio.get_running_loop().create_future()
            (queue := self._waiting.setdefault(key, [])).append(admitted)
        try:
            await asyncio.wait_for(asyncio.shield(admitted), timeout)
        except BaseException:
            with self._lock:
                if admitted in queue:
                    queue.remove(admitted)
                elif admitted in self._admitted:  # The slot came as the wait ended.
                    self.release(key)
            raise
        finally:
            with self._lock:
                self._admitted.discard(admitted)

    def release(self, key: Hashable = None) -> None:
        with self._lock:
            while self._waiting.get(key):
                following = self._waiting[key].pop(0)
                with suppress(RuntimeError):  # The waiter's loop has closed, so the slot passes on.
                    following.get_loop().call_soon_threadsafe(following.set_result, None)
                    self._admitted.add(following)
                    return
            self._inside[key] -= 1
            if not self._inside[key]:
                del self._inside[key]
                self._waiting.pop(key, None)

    @asynccontextmanager
    async def slot(self, key: Hashable = None, timeout: float | None = None) -> AsyncIterator[None]:
        await self.acquire(key, timeout)
        try:
            yield
        finally:
            self.release(key)
