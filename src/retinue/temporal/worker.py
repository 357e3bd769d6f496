"""A process that advances the sessions that Temporal gives it."""

from __future__ import annotations

import asyncio
import copy
import math
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from time import monotonic
from typing import Any

import temporalio.worker
from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from retinue._util.checks import check_count
from retinue.kernel import RetinueError, UsageError, clock, get_logger
from retinue.runner import Runner, Scheduler
from retinue.runner.scheduler import POLL, until_reached
from retinue.runner.settings import DepsFactory, check_deps_factory
from retinue.sessions import Header, SessionService
from retinue.sessions.requests import adopt_requests
from retinue.temporal.connection import TemporalConnection
from retinue.temporal.workflow import ACTIVITY, SessionWorkflow

HEARTBEAT = 1.5
DISPATCH = 2.0  # Seconds that Temporal has to dispatch a session for which a worker has room.

logger = get_logger("retinue.worker")


class Worker:
    """Carries out the runs that Temporal dispatches, with `runners`, which share one store.

    It has up to `slots` runs under way. `deps`, or what `deps_factory` makes, reaches each of them
    as `ctx.deps`. Once stopped, it starts no effect, and work under way has `drain` seconds.
    Another worker goes on with the runs. `temporal` is HOST:PORT, or a connected client.
    """

    def __init__(
        self,
        runners: Iterable[Runner],
        *,
        temporal: str | Client,
        task_queue: str = "retinue",
        slots: int = 100,
        drain: float = 25.0,
        deps: Any = None,
        deps_factory: DepsFactory | None = None,
    ) -> None:
        given = list(runners) if isinstance(runners, Iterable) else []
        if not given or not all(isinstance(runner, Runner) for runner in given):
            raise UsageError("A worker takes a list of runners: Worker([Runner(agent, ...)], ...).")
        if check_deps_factory(deps_factory, deps):
            given = [copy.copy(runner) for runner in given]
            for runner in given:
                runner.deps_factory = deps_factory
        if len({(runner.app_name, runner.agent.name) for runner in given}) < len(given):
            raise UsageError("Two of a worker's agents have the same name. Rename or drop one.")
        check_count("slots", slots)
        if not (isinstance(drain, int | float) and 0 <= drain < math.inf):
            raise UsageError(f"drain is {drain!r}. Give seconds from 0 up.")
        self._scheduler = Scheduler(given, max_runs=slots, deps=deps)
        self._service = shareable(given[0].session_service)
        self._connection = TemporalConnection(temporal, task_queue)
        self._names = ", ".join(runner.agent.name for runner in given)
        self._slots, self._drain = slots, drain
        self._room = asyncio.Semaphore(slots)  # A run may outlast its activity, and so its slot.
        self._advancing: set[asyncio.Task[float | ApplicationError | None]] = set()
        self._stopped = asyncio.Event()

    async def run(self) -> None:
        """Take runs until `stop` is called or this is cancelled, and then drain.

        While the database or Temporal is away, it waits for them.
        """
        connection = self._connection
        if not await until_reached(self._connect, self._stopped):
            return
        worker = temporalio.worker.Worker(
            await connection.client(),
            task_queue=connection.task_queue,
            workflows=[SessionWorkflow],
            activities=[self._activity],
            max_concurrent_activities=self._slots,
            graceful_shutdown_timeout=timedelta(seconds=self._drain + 1),
            max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT),
            # By default a dead worker's sessions wait ten seconds for each decision.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        )
        tasks = [asyncio.create_task(worker.run()), asyncio.create_task(self._sweep())]
        for task in tasks:
            task.add_done_callback(lambda _: self.stop())
        where = f"task queue {connection.task_queue!r} at {connection.address}"
        logger.info("Taking runs of %s from %s, up to %d at once.", self._names, where, self._slots)
        try:
            await self._stopped.wait()
        finally:
            self.stop()
            tasks[1].cancel()
            logger.info("Draining: work under way has %g s to end.", self._drain)
            await asyncio.gather(self._scheduler.stop(self._drain), worker.shutdown())
            await asyncio.wait([*tasks, *self._advancing])
            with connection.translate_errors(), suppress(asyncio.CancelledError):
                for task in tasks:
                    task.result()

    def stop(self) -> None:
        """Take no more runs. Call it on the loop of `run`, which returns once it has drained."""
        self._scheduler.drain()
        self._stopped.set()

    async def _connect(self) -> None:
        client = await self._connection.client()
        await self._connection.has_worker()  # Only a call finds out whether the namespace exists.
        await adopt_requests(self._service)
        # No worker can run the workflows of format 1, whose requests are in the inboxes.
        query = "WorkflowType = 'retinue.session' AND ExecutionStatus = 'Running' AND TaskQueue = "
        with suppress(RPCError):
            async for found in client.list_workflows(f"{query}'{self._connection.task_queue}'"):
                await client.get_workflow_handle(found.id).terminate()

    async def _sweep(self) -> None:
        """Wake the sessions that stay due, since a wake or all of Temporal's data may be lost.

        Those that Temporal is then slow to dispatch are advanced without it, and so are crashed
        ones: it may hand task after task to the open requests of a worker that has gone silent.
        """
        woken: dict[Header, float | None] = {}  # None for one that has been seen only once.

        async def look() -> None:
            nonlocal woken
            due = await self._scheduler.due(max(self._slots - len(self._advancing), 0))
            now, wakes = monotonic(), []
            for header in due:
                since = woken.get(header)
                if now - since > DISPATCH if since else header.status == "crashed":
                    self._begin(header.uid)
                    woken[header] = now
                elif header in woken and not since:
                    wakes.append(self._connection.try_to_wake(header.uid, DISPATCH))
                    woken[header] = now
            woken = {header: woken.get(header) for header in due}
            await asyncio.gather(*wakes)

        while await until_reached(look, self._stopped):  # noqa: ASYNC110
            await asyncio.sleep(clock.pause(POLL))

    def _begin(self, uid: str) -> asyncio.Task[float | ApplicationError | None]:
        self._advancing.add(task := asyncio.create_task(self._advance(uid)))
        task.add_done_callback(self._advancing.discard)
        return task

    @activity.defn(name=ACTIVITY)
    async def _activity(self, uid: str) -> float | None:
        """The lease alone decides who runs, so the run goes on if Temporal cancels this."""
        task = self._begin(uid)
        while not (await asyncio.wait([task], timeout=HEARTBEAT))[0]:
            activity.heartbeat()
        if isinstance(outcome := task.result(), ApplicationError):
            raise outcome
        return outcome

    async def _advance(self, uid: str) -> float | ApplicationError | None:
        """The seconds until the session is next due, or an error with no text for Temporal."""
        try:
            async with self._room:
                header = await self._find(uid)
                due = await self._scheduler.advance(header.app_name, header.id) if header else None
            return None if due is None else max(due - await self._service.store.now(), 0.01)
        except Exception as error:
            cause = None if isinstance(error, RetinueError) else error
            logger.warning("The session with uid %s is put off: %s", uid, error, exc_info=cause)
            return ApplicationError("Put off", category=ApplicationErrorCategory.BENIGN)

    async def _find(self, uid: str) -> Header | None:
        """Temporal is told no names. It dispatches oldest first, so the first page mostly does."""
        limit = 32
        while True:
            due = {header.uid: header for header in await self._scheduler.due(limit)}
            if uid in due or len(due) < limit:
                return due.get(uid)
            limit *= 8


def shareable(service: SessionService) -> SessionService:
    if service.store.in_process:
        raise UsageError(
            "Workers and their clients cannot share sessions in memory. Give them all the same "
            "postgresql:// URL, or on one machine the same SQLite file."
        )
    return service
