"""A run that goes on without its caller."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, Protocol, TypedDict, Unpack

from retinue.kernel import BaseAgent, Caller, Decision, Limits, Media
from retinue.runner.result import RunResult
from retinue.runner.task import RunTask


class RunOptions(TypedDict, total=False):
    session_id: str | None
    user_id: str
    run_id: str | None
    state: Mapping[str, Any] | None
    deps: Any
    media: Iterable[Media | str | os.PathLike[str]]
    caller: Caller | None


class QueueOptions(TypedDict, total=False):
    session_id: str | None
    user_id: str
    run_id: str | None
    state: Mapping[str, Any] | None
    media: Iterable[Media | str | os.PathLike[str]]
    at: datetime | timedelta | float | None
    steer: bool
    caller: Caller | None


class ResumeOptions(TypedDict, total=False):
    user_id: str
    deps: Any
    limits: Limits | None
    request_id: str | None
    by: str | None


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

    @property
    def agent(self) -> BaseAgent: ...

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
    """A job that runs in this process, on the loop that submitted it.

    `reason` and `code` become the `error` and `error_code` of a run that is stopped or drained.
    """

    session_id: str
    run_id: str

    def __init__(self, run: RunTask) -> None:
        self._run = run

    async def result(self) -> RunResult:
        await asyncio.wait([self._run.task])
        return self._run.task.result()

    def drain(self, *, reason: str = "", code: str = "interrupted") -> None:
        """Interrupt the run when it is next about to start an effect. It may well end first."""
        self._run.drain(reason, code)

    async def stop(self, *, reason: str = "", code: str = "interrupted") -> None:
        """Interrupt the run, and wait until nothing of it is left. It can be resumed."""
        loop = self._run.task.get_loop()
        if loop is asyncio.get_running_loop():
            await self._run.interrupt(reason, code)
        elif loop.is_running():
            stopping = asyncio.run_coroutine_threadsafe(self.stop(reason=reason, code=code), loop)
            await asyncio.wrap_future(stopping)
