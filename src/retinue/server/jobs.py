"""The runs that a server has under way, which belong to it and not to any request."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import NamedTuple

from retinue.kernel import BadEdit, RetinueError, StoreError
from retinue.runner import RunResult
from retinue.runner.job import Job, LocalJob
from retinue.server.errors import Overloaded, ShuttingDown, logger

SHUTDOWN = {  # Start-up resumes the runs that stopped with this code.
    "code": "shutdown",
    "reason": "The server shut down. It resumes this run when it starts again.",
}

Submit = Callable[[], Awaitable[Job]]
Read = Callable[[str], Awaitable[RunResult]]


class RunHandle(NamedTuple):
    """A run that has begun. `result()` waits until it stops, and giving up does not stop it.

    The wait raises only for a bad edit, or if the store or the server fails. The result's `status`
    tells the rest.
    """

    session_id: str
    run_id: str
    result: Callable[[], Awaitable[RunResult]]


class Jobs:
    """At most `limit` at once, and none after `drain`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.draining = False
        self._tasks: dict[asyncio.Task[RunResult], Job | None] = {}  # None until the run begins.

    @property
    def local(self) -> list[asyncio.Task[RunResult]]:
        """The tasks of the runs that are in this process, or have yet to begin."""
        return [task for task, job in self._tasks.items() if isinstance(job, LocalJob | None)]

    async def add(self, submit: Submit, read: Read) -> RunHandle:
        """Returns once the run has begun. `read` gives a run's stored result, by its id."""
        if self.draining:
            raise ShuttingDown("The server is shutting down. Try again when it is back.")
        if len(self._tasks) >= self.limit:
            raise Overloaded(
                f"The server is at its limit of {self.limit:,} runs at once. Try again shortly, "
                "or raise --max-runs."
            )
        begun: asyncio.Future[Job] = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(self._see_through(submit, read, begun))
        self._tasks[task] = None
        task.add_done_callback(self._forget)
        either: list[asyncio.Future[Job] | asyncio.Task[RunResult]] = [begun, task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not begun.done():
            await _outcome(task)  # This raises the reason why the run did not begin.
        job = begun.result()
        return RunHandle(job.session_id, job.run_id, partial(_outcome, task))

    async def drain(self, seconds: float, skip_grace: Callable[[], bool]) -> None:
        """Take no more runs and start no effect. Work under way has `seconds` to finish."""
        self.draining, deadline = True, monotonic() + seconds
        for job in self._tasks.values():
            self._pass_on_drain(job)
        if self.local and not skip_grace():
            logger.info("Stopping. Work under way has %g s to end.", seconds)
        while self.local and not skip_grace() and monotonic() < deadline:
            await asyncio.wait(self.local, timeout=0.05)

    async def interrupt(self) -> None:
        """Stop the runs that are left after `drain`."""
        if self.local:
            logger.info("Runs interrupted: %d. The next start resumes them.", len(self.local))
        stops = []
        for task, job in self._tasks.items():
            if isinstance(job, LocalJob):
                stops.append(job.stop(**SHUTDOWN))
            else:  # A worker's run goes on without this server.
                task.cancel()
        await asyncio.gather(*stops)
        if self._tasks:
            await asyncio.wait(list(self._tasks))

    async def _see_through(
        self, submit: Submit, read: Read, begun: asyncio.Future[Job]
    ) -> RunResult:
        job = await submit()
        task = asyncio.current_task()
        assert task is not None
        self._tasks[task] = job
        self._pass_on_drain(job)
        begun.set_result(job)
        name = f"The run {job.run_id} in session {job.session_id!r}"  # End users get only its id.
        try:
            return await job.result()
        except StoreError as error:
            # The journal lacks this outcome, and the error's text says where the store is.
            logger.warning("%s broke off: %s", name, error)
            raise
        except BadEdit:  # Only the run could check this edit. It has paused again.
            raise
        except RetinueError as error:
            if isinstance(error.result, RunResult) and error.result.status == "failed":
                logger.warning("%s failed: %s", name, error)
                return error.result
        except asyncio.CancelledError:
            if task.cancelling():  # Otherwise it is the agent's own code that raised it.
                raise
        except Exception:
            logger.exception("%s broke off.", name)
        return await read(job.run_id)

    def _pass_on_drain(self, job: Job | None) -> None:
        if self.draining and isinstance(job, LocalJob):
            job.drain(**SHUTDOWN)

    def _forget(self, task: asyncio.Task[RunResult]) -> None:
        del self._tasks[task]
        if not task.cancelled():
            task.exception()  # Retrieved, so that asyncio does not log it.


async def _outcome(task: asyncio.Task[RunResult]) -> RunResult:
    await asyncio.wait([task])
    if task.cancelled():
        raise ShuttingDown("The server is shutting down. Ask for the run again when it is back.")
    return task.result()
