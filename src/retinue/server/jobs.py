"""The runs that a server has under way, which belong to it and not to any request."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from retinue.kernel import BadEdit, RetinueError, StoreError
from retinue.runner import RunResult, Scheduler
from retinue.runner.job import Job, LocalJob
from retinue.runner.scheduler import CLOSING
from retinue.server.errors import Overloaded, ShuttingDown, logger
from retinue.server.roots import Roots

T = TypeVar("T")
Submit = Callable[[], Awaitable[Job]]
Read = Callable[[str], Awaitable[RunResult]]


class RunHandle(NamedTuple):
    """A run, begun or queued. `result()` waits until it stops, and giving up does not stop it.

    The wait raises only for a bad edit, or if the store or the server fails. The result's `status`
    tells the rest.
    """

    session_id: str
    run_id: str
    result: Callable[[], Awaitable[RunResult]]


class Jobs:
    """The runs that requests begin, and those that are due in the store for `roots`.

    There are at most `limit` at once, and none after `drain`.
    """

    def __init__(self, limit: int, roots: Roots) -> None:
        self.limit = limit
        self.draining = False
        self._roots = roots
        self._scheduler: Scheduler | None = None
        self._scheduling: asyncio.Task[None] | None = None
        self._tasks: dict[asyncio.Task[RunResult], Job | None] = {}  # None until the run begins.
        self._waits: set[asyncio.Task[Any]] = set()

    @property
    def local(self) -> int:
        """How many runs are in this process, or have yet to begin."""
        return self._scheduled + sum(isinstance(j, LocalJob | None) for j in self._tasks.values())

    @property
    def _scheduled(self) -> int:
        return self._scheduler.running if self._scheduler else 0

    async def open(self) -> None:
        """Begin to do what is due, unless that goes on already."""
        roots = self._roots
        if roots.pool and not self.draining:
            await roots.pool.open()
        if (
            roots.runners
            and not self.draining
            and (not self._scheduling or self._scheduling.done())
        ):
            self._scheduler = Scheduler(roots.runners, max_runs=self.limit, deps=roots.deps)
            # A request may open the app, and its context must not reach other users' runs.
            context = contextvars.Context()
            self._scheduling = asyncio.create_task(self._scheduler.run(), context=context)

    def check_open(self) -> None:
        if self.draining:
            raise ShuttingDown("The server is shutting down. Try again when it is back.")

    def check_capacity(self) -> None:
        self.check_open()
        pooled = self._roots.pool.running if self._roots.pool else 0
        if len(self._tasks) + self._scheduled + pooled >= self.limit:
            raise Overloaded(
                f"The server is at its limit of {self.limit:,} runs at once. Try again shortly, "
                "or raise --max-runs."
            )

    async def wait(self, waiting: Coroutine[Any, Any, T]) -> T:
        """Await what any process may bring about, for as long as this server is up."""
        self._waits.add(task := asyncio.create_task(waiting))
        task.add_done_callback(self._waits.discard)
        if self.draining and not self.local:
            asyncio.get_running_loop().call_later(0.5, task.cancel)  # Time to read what has ended.
        try:
            return await _outcome(task)
        finally:
            task.cancel()

    async def add(self, submit: Submit, read: Read) -> RunHandle:
        """Returns once the run has begun. `read` gives a run's stored result, by its id."""
        self.check_capacity()
        begun: asyncio.Future[Job] = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(self._see_through(submit, read, begun))
        self._tasks[task] = None
        self._share_limit()
        task.add_done_callback(self._forget)
        either: list[asyncio.Future[Job] | asyncio.Task[RunResult]] = [begun, task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not begun.done():
            await _outcome(task)  # This raises the reason why the run did not begin.
        job = begun.result()
        return RunHandle(job.session_id, job.run_id, partial(_outcome, task))

    async def drain(self, seconds: float, skip_grace: Callable[[], bool] = bool) -> None:
        """Take no more runs and start no effect. Work under way has `seconds` to finish."""
        self.draining, deadline = True, monotonic() + seconds
        if self._scheduler:
            self._scheduler.drain()
        for job in self._tasks.values():
            self._pass_on_drain(job)
        if self.local and not skip_grace():
            logger.info("Stopping. Work under way has %g s to end.", seconds)
        if self._roots.pool:
            await self._roots.pool.drain(seconds, skip_grace)
        while self.local and not skip_grace() and monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def interrupt(self) -> None:
        """Stop the runs that are left after `drain`."""
        if self.local:
            logger.info("Runs interrupted: %d. Any live server resumes them.", self.local)
        stops = [self._scheduler.stop()] if self._scheduler else []
        for task, job in self._tasks.items():
            if isinstance(job, LocalJob):
                stops.append(job.stop(**CLOSING))
            else:  # A worker's run goes on without this server.
                task.cancel()
        await asyncio.gather(*stops)
        for wait in self._waits:
            wait.cancel()
        if left := [*self._tasks, *self._waits, *filter(None, [self._scheduling])]:
            await asyncio.wait(left)
        self._scheduling = None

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
            job.drain(**CLOSING)

    def _share_limit(self) -> None:
        if self._scheduler:
            self._scheduler.max_runs = self.limit - len(self._tasks)

    def _forget(self, task: asyncio.Task[RunResult]) -> None:
        del self._tasks[task]
        self._share_limit()
        if not task.cancelled():
            task.exception()  # Retrieved, so that asyncio does not log it.


async def _outcome(task: asyncio.Task[T]) -> T:
    await asyncio.wait([task])
    if task.cancelled():
        raise ShuttingDown("The server is shutting down. Ask for the run again when it is back.")
    return task.result()
