"""A run on a worker, followed from its request to its end. Stopping this stops the run."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress

from retinue.kernel import Event, RetinueError, RunCancelled, RunEnded, RunStarted
from retinue.runner import RunResult
from retinue.runner.task import INTERRUPTED
from retinue.sessions.feed import Feed
from retinue.temporal.job import RemoteJob


class RemoteRunTask:
    """To a `RunStream` and to `run`, what a `RunTask` is for a run in this process."""

    def __init__(
        self,
        follow: Callable[[], AbstractAsyncContextManager[Feed]],
        submit: Callable[[], Awaitable[RemoteJob]],
    ) -> None:
        self._follow = follow
        self._submit = submit
        self._job: RemoteJob | None = None
        self._stopping: asyncio.Task[None] | None = None

    def start(self, listener: Callable[[Event], None] | None = None) -> None:
        self.task = asyncio.create_task(self._main(listener))

    async def wait(self) -> RunResult:
        self.start()
        try:
            await asyncio.wait([self.task])
        except asyncio.CancelledError:
            await self.interrupt()
            raise
        return self.task.result()

    async def interrupt(self) -> None:
        """Stop the run, and wait until its worker has let go of it."""
        if not self.task.done() and self._stopping is None:
            self._stopping = asyncio.create_task(self._stop())
        for task in filter(None, [self._stopping, self.task]):
            while not task.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([task])
            if not task.cancelled():
                task.exception()  # Retrieved, so that asyncio does not log it.

    async def _stop(self) -> None:
        if self._job is not None:
            with suppress(RetinueError):
                return await self._job.stop()
        self.task.cancel()

    async def _main(self, listener: Callable[[Event], None] | None) -> RunResult:
        events: list[Event] = []
        try:
            async with self._follow() as feed:
                job = self._job = await self._submit()
                ended = asyncio.create_task(job.result())
                try:
                    async for event in feed.events(after=feed.last, run_id=job.run_id, until=ended):
                        if not isinstance(event, RunStarted | RunEnded):
                            events.append(event)
                            if listener is not None:
                                listener(event)
                finally:
                    ended.cancel()
            result = ended.result()
        except asyncio.CancelledError:
            if self._stopping is None:
                raise
            raise RunCancelled(INTERRUPTED, code="interrupted") from None
        except RetinueError as error:
            if error.result is not None:
                error.result.events = events
            raise
        result.events = events
        return result
