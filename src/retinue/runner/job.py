"""A run that goes on without its caller."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol, Unpack

if TYPE_CHECKING:
    from retinue.kernel import BaseAgent, Decision
    from retinue.runner.execution import Execution
    from retinue.runner.result import RunResult
    from retinue.runner.runner import ResumeOptions, RunOptions


class Job(Protocol):
    """A submitted run. `SessionService.follow` gives its events."""

    session_id: str
    run_id: str

    async def result(self) -> RunResult:
        """Wait for what `run` would return or raise. Giving up the wait does not stop the run."""

    async def stop(self) -> None:
        """Interrupt the run. It can be resumed."""


class Dispatcher(Protocol):
    """Whatever takes the runs of one root agent: a `Runner`, or a client of workers."""

    agent: BaseAgent

    async def submit(self, message: str, **options: Unpack[RunOptions]) -> Job: ...

    async def submit_resume(
        self,
        session_id: str,
        decisions: Mapping[str, Decision] | None = None,
        **options: Unpack[ResumeOptions],
    ) -> Job: ...

    async def result(
        self, session_id: str, run_id: str | None = None, *, user_id: str = "user"
    ) -> RunResult: ...

    async def cancel(self, session_id: str, *, user_id: str = "user") -> bool: ...

    async def close(self) -> None: ...


class LocalJob:
    """A job that runs in this process, on the loop that submitted it."""

    session_id: str
    run_id: str

    def __init__(self, execution: Execution) -> None:
        self._execution = execution

    async def result(self) -> RunResult:
        await asyncio.wait([self._execution.task])
        return self._execution.task.result()

    async def stop(self, *, reason: str = "") -> None:
        """Interrupt the run, and wait until nothing of it is left. It can be resumed.

        `reason` becomes the `error` of its result.
        """
        loop = self._execution.task.get_loop()
        if loop is asyncio.get_running_loop():
            await self._execution.interrupt(reason)
        elif loop.is_running():
            stopping = asyncio.run_coroutine_threadsafe(self.stop(reason=reason), loop)
            await asyncio.wrap_future(stopping)
