"""A run as a stream of events."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Generic, Self

from retinue.kernel import (
    Event,
    Output,
    RetinueError,
    RunCancelled,
    RunEnded,
    RunStarted,
    UsageError,
)
from retinue.runner.job import Job
from retinue.runner.lifecycle import INTERRUPTED
from retinue.runner.result import RunResult
from retinue.runner.task import Listener, RunTask
from retinue.sessions import SessionService


class RunStream(Generic[Output]):
    """Use it with `async with`, then `async for`. Leaving the block early stops the run.

    A failure is raised where the events end, or else on leaving the block. A slow reader does not
    slow the run.
    """

    def __init__(self, run: RunTask | FollowedRun) -> None:
        self._run = run
        self._events: deque[Event] = deque()
        self._woken = asyncio.Event()
        self._entered = False
        self._read_to_end = False

    async def __aenter__(self) -> Self:
        if self._entered:
            raise UsageError("A stream runs once. Call runner.stream(...) again for another turn.")
        self._entered = True
        self._run.start(self._receive)
        self._run.task.add_done_callback(lambda _: self._woken.set())
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task = self._run.task
        ended = task.done()
        await self._run.interrupt()
        if ended and kind is None and not self._read_to_end:
            task.result()

    def __aiter__(self) -> Self:
        if not self._entered:
            raise UsageError("Enter the stream first: `async with runner.stream(...) as run:`.")
        return self

    async def __anext__(self) -> Event:
        task = self._run.task
        while not self._events:
            if task.done():
                self._read_to_end = True
                task.result()
                raise StopAsyncIteration
            self._woken.clear()
            await self._woken.wait()
        return self._events.popleft()

    async def stop(self) -> None:
        """Stop the run, from another task, as leaving the block does. It can be resumed."""
        await self._run.interrupt()

    @property
    def result(self) -> RunResult[Output]:
        """The result, once the events have ended. If the run failed, this raises its error."""
        if not (self._entered and self._run.task.done()):
            raise UsageError("The run has not ended. Read its events to the end first.")
        return self._run.task.result()

    def _receive(self, event: Event) -> None:
        self._events.append(event)
        self._woken.set()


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
