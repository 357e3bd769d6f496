"""A run that a worker does, as its caller here follows it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from retinue.kernel import (
    Event,
    RetinueError,
    RunCancelled,
    RunEnded,
    RunStarted,
)
from retinue.runner.job import Job
from retinue.runner.lifecycle import INTERRUPTED
from retinue.runner.result import RunResult
from retinue.runner.task import Listener
from retinue.sessions import SessionService


class FollowedRun:
    """What a `RunTask` is to its caller, for a run that `submit` begins in another process."""

    def __init__(
        self,
        service: SessionService,
        app_name: str,
        user_id: str,
        session_id: str,
        submit: Callable[[], Awaitable[Job]],
    ) -> None:
        self._following = service.follow(app_name=app_name, user_id=user_id, session_id=session_id)
        self._submit = submit
        self._job: Job | None = None
        self._stopping: asyncio.Task[None] | None = None

    def start(self, listener: Listener = None) -> None:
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
        """Stop the run, and wait until its process has let go of it."""
        if not self.task.done() and self._stopping is None:
            self._stopping = asyncio.create_task(self._stop())
        for task in filter(None, [self._stopping, self.task]):
            while not task.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([task])
            if not task.cancelled():
                task.exception()  # Retrieved, so that asyncio does not log it.

    async def _stop(self) -> None:
        with suppress(RetinueError):
            if self._job is not None:
                await self._job.stop()
                await asyncio.wait([self.task], timeout=1)  # For the result of the stopped run.
        self.task.cancel()

    async def _main(self, listener: Listener) -> RunResult:
        events: list[Event] = []
        try:
            async with self._following as feed:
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
