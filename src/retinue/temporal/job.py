"""Waiting for a request that Temporal has taken."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic

from retinue._util.backoff import backoff
from retinue.kernel import (
    Event,
    RetinueError,
    RunCancelled,
    RunEnded,
    RunStarted,
    SessionBusy,
    SessionError,
    StoreError,
    get_logger,
)
from retinue.runner import Runner, RunResult
from retinue.runner.lifecycle import INTERRUPTED
from retinue.sessions import Header
from retinue.sessions.feed import Feed
from retinue.sessions.locks import uninterrupted
from retinue.temporal.connection import DispatchError, TemporalConnection, WorkflowState
from retinue.temporal.tickets import BEGUN, Tickets

FIRST_CHECK = 3.0  # Seconds of waiting before Temporal is asked why. The gaps then double.
MAX_CHECK = 60.0
MAX_PAUSE = 2.0  # Seconds between looks at a ticket of which nothing is announced.
UNBLOCK_TIMEOUT = 3.0  # Seconds that a withdrawal waits for Temporal, which it can do without.

logger = get_logger("retinue")


@dataclass(frozen=True)
class Cluster:
    """What a client has of the cluster. `runner` reads and cancels, and runs nothing."""

    runner: Runner
    tickets: Tickets
    connection: TemporalConnection

    def check_outside(self, session: Header) -> None:
        """Refuse to wait for a session from within the run that holds it."""
        if self.runner.session_service.locks.is_mine(session):
            raise SessionBusy(
                f"Session {session.id!r} is held by the run that is waiting for it, so it would "
                "wait for ever. Use another session, or enqueue the message and do not wait."
            )

    async def unblock(self, session: Header) -> None:
        """Restart the session's workflow if it waits at a withdrawn ticket that nobody will take.

        Only a worker of that ticket's queue could drop it, and a mistyped queue has none.
        """
        with suppress(StoreError, TimeoutError):  # The next client in the queue tries again.
            async with asyncio.timeout(UNBLOCK_TIMEOUT):
                workflow = await self.connection.workflow(session.uid)
                if (
                    not workflow
                    or workflow.served
                    or await self.connection.has_worker(workflow.task_queue)
                ):
                    return
                waiting = await self._waiting(session, workflow)
            if not waiting or waiting[0][1] != workflow.task_queue:
                await uninterrupted(partial(self._renew, session, workflow))

    async def _renew(self, session: Header, workflow: WorkflowState) -> None:
        await self.connection.end(workflow)
        for ticket_id, task_queue in await self._waiting(session, workflow):  # More may have come.
            await self.connection.send(session.uid, ticket_id, task_queue)

    async def _waiting(self, session: Header, workflow: WorkflowState) -> list[tuple[str, str]]:
        sent = await self.connection.sent(workflow)
        live = {ticket.id for ticket in await self.tickets.open(session)}
        return [(id, task_queue) for id, task_queue in sent.items() if id in live]


class RemoteJob:
    """A run that workers have been given. It goes on whatever becomes of this process."""

    def __init__(self, cluster: Cluster, session: Header, ticket: Header) -> None:
        self.session_id = session.id
        self.run_id = ticket.run_id
        self._cluster = cluster
        self._session = session
        self._ticket = ticket

    async def result(self) -> RunResult:
        """Wait for what `run` would return or raise. Giving up the wait does not stop the run."""
        await self._watch(until_begun=False)
        failure = await self._cluster.tickets.failure(self._ticket.id)
        if failure and not failure.begun:
            raise failure.error()
        result = await _read(self._cluster, self._session, self.run_id)
        if failure:
            raise _with_result(failure.error(), result)
        # A resume of a run that was cancelled before only settles its doubts.
        settled = (self._session.run_id, self._session.status) == (self.run_id, "cancelled")
        if settled or result.status in ("ok", "paused", "blocked"):
            return result
        return await outcome(self._cluster, self._session, self.run_id)

    async def stop(self) -> None:
        """Interrupt the run, which can be resumed. One that has not begun is withdrawn."""
        await self._cluster.tickets.withdraw(self._ticket)
        await self._cluster.unblock(self._session)

    async def _begun(self) -> None:
        """Wait until the run has begun, or raise why it was refused."""
        if not await self._watch(until_begun=True):
            failure = await self._cluster.tickets.failure(self._ticket.id)
            if failure and not failure.begun:
                raise failure.error()

    async def _watch(self, *, until_begun: bool) -> bool:
        """Wait for the ticket to go, or just for its run to begin. True if the ticket is left."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: bytes) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(changed.set)

        timeout = self._cluster.runner.session_service.wait
        began = answered = monotonic()
        pauses, check = backoff(0.2, MAX_PAUSE), FIRST_CHECK
        async with self._cluster.tickets.listen(self._ticket, wake):
            while True:
                changed.clear()
                try:
                    ticket = await self._cluster.tickets.get(self._ticket.id)
                except StoreError:
                    if monotonic() - answered > timeout:
                        raise
                else:
                    answered = monotonic()
                    if ticket is None or (until_begun and ticket.status == BEGUN):
                        return ticket is not None
                    self._cluster.check_outside(self._session)
                    if (waited := answered - began) >= check:
                        await self._check(give_up=until_begun and waited >= timeout)
                        check = waited + min(waited, MAX_CHECK)
                        check = min(check, timeout) if waited < timeout else check
                with suppress(TimeoutError):
                    async with asyncio.timeout(next(pauses)):
                        await changed.wait()

    async def _check(self, *, give_up: bool) -> None:
        """Raise if the wait would be for ever, and warn if it may be."""
        try:
            workflow = await self._cluster.connection.workflow(self._session.uid)
            lost = workflow is None and await self._is_lost()
            task_queue = workflow and await self._unattended(workflow)
        except StoreError as error:
            logger.warning("Run %r is still awaited. %s", self.run_id, error)
            return
        if not (lost or task_queue):
            return
        nobody = f"No worker takes runs from task queue {task_queue!r}"
        fix = "Start `retinue worker` with this Temporal, namespace and task queue."
        if lost:
            why = DispatchError(
                f"Temporal no longer has run {self.run_id!r}, and no worker saw it to its end. "
                "Check that the workers use this database and namespace, and that nobody ended "
                "the workflow. Then send the message again, or resume the run if it had begun."
            )
        elif give_up:
            why = DispatchError(f"{nobody}, so the request was withdrawn. {fix}")
        else:
            logger.warning("%s, so run %r waits. %s", nobody, self.run_id, fix)
            return
        await self._cluster.tickets.withdraw(self._ticket, why)
        await self._cluster.unblock(self._session)
        raise why

    async def _is_lost(self) -> bool:
        """Whether the ticket, which is in no workflow, is left with nobody to serve it."""
        cluster, session = self._cluster, self._session
        await asyncio.sleep(1)  # Another client may be about to send the ticket.
        if await cluster.connection.workflow(session.uid):
            return False
        now = await cluster.runner.session_service.store.header(session.app_name, session.id)
        if now and now.status == "running":  # This client may have the wrong namespace.
            return False
        return await cluster.tickets.get(self._ticket.id) is not None

    async def _unattended(self, workflow: WorkflowState) -> str | None:
        """A task queue with no worker, on which the ticket depends."""
        connection = self._cluster.connection
        if workflow.served:
            return None
        for task_queue in dict.fromkeys([workflow.task_queue, connection.task_queue]):
            if not await connection.has_worker(task_queue):
                await self._cluster.unblock(self._session)
                return (
                    task_queue if await connection.workflow(self._session.uid) == workflow else None
                )
        return None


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


async def outcome(cluster: Cluster, session: Header, run_id: str) -> RunResult:
    """What `run` would return or raise for a run, once no request about it is left."""
    while True:
        for ticket in await cluster.tickets.open(session):
            if ticket.run_id == run_id:
                try:
                    await RemoteJob(cluster, session, ticket)._watch(until_begun=False)
                except (
                    DispatchError
                ):  # Temporal lost the ticket, but a resume may have finished the run.
                    ran = ticket.status == BEGUN and await _read(cluster, session, run_id)
                    if not (ran and ran.status == "ok"):
                        raise
        failures = await cluster.tickets.failures(session, run_id)
        try:
            result = await _read(cluster, session, run_id)
        except SessionError:
            if failures:
                raise failures[-1].error() from None
            raise
        if result.status in ("ok", "paused", "blocked"):
            return result
        if result.status != "running":
            kept = [failure.error() for failure in failures if failure.begun]
            raise _with_result(await _error(cluster, session, run_id, kept), result)
        cluster.check_outside(session)
        await asyncio.sleep(0.5)  # The run was resumed since, or runs outside the workers.


async def _read(cluster: Cluster, session: Header, run_id: str) -> RunResult:
    return await cluster.runner.result(session.id, run_id, user_id=session.user_id)


async def _error(
    cluster: Cluster, session: Header, run_id: str, kept: list[RetinueError]
) -> RetinueError:
    """The error that stopped a run. A store's own failure is only among those that were `kept`."""
    journal, status = await cluster.runner.session_service.read_run(session, run_id)
    stop = journal.run and journal.run.stop
    if stop and stop.failure and status in ("failed", "cancelled"):
        return stop.failure.error()
    if kept and isinstance(kept[-1], StoreError):
        return kept[-1]
    return RunCancelled(INTERRUPTED, code="interrupted")


def _with_result(error: RetinueError, result: RunResult) -> RetinueError:
    result.status = "cancelled" if isinstance(error, RunCancelled) else "failed"
    error.result, result.error, result.error_code = result, str(error), error.code
    return error
