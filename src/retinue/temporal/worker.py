"""A process that takes runs from Temporal."""

from __future__ import annotations

import asyncio
import copy
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import temporalio.worker
from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from retinue._util.checks import check_count
from retinue.kernel import RetinueError, RunCancelled, StoreError, UsageError, get_logger
from retinue.runner import Runner
from retinue.runner.settings import DepsFactory, check_deps_factory
from retinue.sessions import SessionService
from retinue.temporal.attempt import TicketAttempt
from retinue.temporal.connection import TemporalConnection
from retinue.temporal.tickets import Tickets
from retinue.temporal.workflow import ACTIVITY, SessionWorkflow

HEARTBEAT_SECONDS = 2.0
PRUNE_SECONDS = 3600

logger = get_logger("retinue.worker")


class Worker:
    """Carries out the runs that `TemporalRunner`s send, with `runners`, which share one store.

    It has up to `slots` runs under way. `deps`, or what `deps_factory` makes, reaches each of them
    as `ctx.deps`. Once stopped, it starts no effect, and work under way has `drain` seconds.
    Another worker goes on with the runs.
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
        self._runners = {(runner.app_name, runner.agent.name): runner for runner in given}
        if len(self._runners) < len(given):
            raise UsageError("Two of a worker's agents have the same name. Rename or drop one.")
        if len({runner.session_service.store.location for runner in given}) > 1:
            raise UsageError("A worker's runners must share one store. Give them one service.")
        check_count("slots", slots)
        if not (isinstance(drain, int | float) and 0 <= drain < math.inf):
            raise UsageError(f"drain is {drain!r}. Give seconds from 0 up.")
        self._tickets = Tickets(shareable(given[0].session_service))
        self._connection = TemporalConnection(temporal, task_queue)
        self._slots, self._drain, self._deps = slots, drain, deps
        self._stopped = asyncio.Event()

    async def run(self) -> None:
        """Take runs until `stop` is called or this is cancelled, and then drain."""
        await self._tickets.get("none")  # A wrong database or namespace is reported now.
        await self._connection.has_worker()
        worker = temporalio.worker.Worker(
            await self._connection.client(),
            task_queue=self._connection.task_queue,
            workflows=[SessionWorkflow],
            activities=[self._activity],
            max_concurrent_activities=self._slots,
            graceful_shutdown_timeout=timedelta(seconds=self._drain),
            max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
            # By default a dead worker's sessions wait ten seconds for each decision.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        )
        running = asyncio.create_task(worker.run())
        running.add_done_callback(lambda _: self.stop())
        pruning = asyncio.create_task(self._prune())
        logger.info(
            "Taking runs of %s from task queue %r at %s, up to %d at once.",
            ", ".join(name for _, name in self._runners),
            self._connection.task_queue,
            self._connection.address,
            self._slots,
        )
        try:
            await self._stopped.wait()
        finally:
            self.stop()
            pruning.cancel()
            logger.info("Draining: work under way has %g s to end.", self._drain)
            await worker.shutdown()
            await asyncio.wait([pruning])
            with self._connection.translate_errors():
                await running

    def stop(self) -> None:
        """Take no more runs. Call it on the loop of `run`, which returns once it has drained."""
        self._stopped.set()

    @activity.defn(name=ACTIVITY)
    async def _activity(self, ticket_id: str) -> None:
        # Heartbeats carry a count from attempt to attempt: of those that ended through no fault of
        # the run's, as in a drain or while the database was away.
        info = activity.info()
        excused = info.heartbeat_details[0] if info.heartbeat_details else 0
        lost = info.attempt - 1 - excused
        attempt = TicketAttempt(
            self._runners, self._tickets, self._deps, self._stopped, info.attempt == 1, lost
        )
        beating = asyncio.create_task(_beat(lambda: activity.heartbeat(excused)))
        delay = None
        try:
            return await attempt.serve(ticket_id)
        except (asyncio.CancelledError, RunCancelled):  # The second is that of a drain.
            why = activity.cancellation_details()
            if why and why.cancel_requested:
                raise
            logger.info(
                "Request %s was interrupted: %s.", ticket_id, _cause(why, self._stopped.is_set())
            )
            reason, delay = "Interrupted", timedelta(milliseconds=100)
            excused += why is None or why.worker_shutdown
        except Exception as error:
            unexpected = not isinstance(error, RetinueError)
            logger.warning("Request %s is put off: %s", ticket_id, error, exc_info=unexpected)
            reason = type(error).__name__
            excused += not attempt.reached
        finally:
            beating.cancel()
        activity.heartbeat(excused)
        # Raised out here, so that the error has no cause whose text Temporal would keep.
        benign = ApplicationErrorCategory.BENIGN
        raise ApplicationError(reason, next_retry_delay=delay, category=benign)

    async def _prune(self) -> None:
        while True:
            with suppress(StoreError):
                await self._tickets.prune()
            await asyncio.sleep(PRUNE_SECONDS)


def shareable(service: SessionService) -> SessionService:
    if service.store.in_process:
        raise UsageError(
            "Workers and their clients cannot share sessions in memory. Give them all the same "
            "postgresql:// URL, or on one machine the same SQLite file."
        )
    return service


def _cause(why: activity.ActivityCancellationDetails | None, draining: bool) -> str:
    if draining:
        return "this worker is draining"
    if why is None:
        return "its caller withdrew it, or another worker has it"
    return "Temporal had no heartbeat in time, or its workflow was ended"


async def _beat(heartbeat: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)  # A short run needs none.
        heartbeat()
