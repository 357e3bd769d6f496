"""Blocking work that ends on time, and when its run is cancelled."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from retinue.kernel import InvocationContext, invoke


class Deadline:
    """A thread cannot be stopped from outside, so the work looks at this as it goes."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end

    def expire(self) -> None:
        self._end = float("-inf")


async def within(seconds: float, ctx: InvocationContext, work: Callable[[Deadline], str]) -> str:
    """Do `work` in a thread. A cancellation moves its deadline to now, and waits for it to end."""
    deadline = Deadline(seconds)
    task: asyncio.Task[str] = asyncio.create_task(invoke(ctx, work, deadline))
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        deadline.expire()
        await asyncio.gather(task, return_exceptions=True)
        raise
    return task.result()
