"""A run as a stream of events."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Generic, Protocol, Self

from retinue.kernel import (
    Event,
    Output,
    UsageError,
)
from retinue.runner.result import RunResult
from retinue.runner.task import Listener


class StreamedRun(Protocol):
    """A `RunTask`, or what stands for one that runs in another process."""

    task: asyncio.Task[RunResult]

    def start(self, listener: Listener = None) -> None: ...

    async def interrupt(self) -> None: ...


class RunStream(Generic[Output]):
    """Use it with `async with`, then `async for`. Leaving the block early stops the run.

    A failure is raised where the events end, or else on leaving the block. A slow reader does not
    slow the run.
    """

    def __init__(self, run: StreamedRun) -> None:
        self._run = run
        self._events: deque[Event] = deque()
        self._readers: list[asyncio.Future[None]] = []  # One for each task that awaits an event.
        self._entered = False
        self._read_to_end = False

    async def __aenter__(self) -> Self:
        if self._entered:
            raise UsageError("A stream runs once. Call runner.stream(...) again for another turn.")
        self._entered = True
        self._run.start(self._receive)
        self._run.task.add_done_callback(self._wake)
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
        while not self._events:
            task = self._run.task
            if task.done():
                self._read_to_end = True
                task.result()
                raise StopAsyncIteration
            self._readers.append(woken := task.get_loop().create_future())
            await woken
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
        if self._readers:
            self._wake()

    def _wake(self, _: object = None) -> None:
        for woken in self._readers:
            if not woken.done():
                woken.set_result(None)
        self._readers.clear()
