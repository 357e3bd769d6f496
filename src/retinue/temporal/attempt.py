"""One attempt at a ticket. Wherever the one before it died, nothing finished is done again."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from retinue.kernel import (
    AgentError,
    Limits,
    RetinueError,
    RunCancelled,
    RunExists,
    SessionBusy,
    SessionError,
    StoreError,
    choices,
    get_logger,
)
from retinue.runner import Runner
from retinue.runner.job import LocalJob
from retinue.sessions import Header, Lease
from retinue.temporal.connection import DispatchError
from retinue.temporal.tickets import BEGUN, TicketFailure, Tickets, WorkerRequest

MAX_LOST = 10

logger = get_logger("retinue.worker")


@dataclass
class TicketAttempt:
    """`first` says that no attempt came before, and `lost` how many lost their worker."""

    runners: Mapping[tuple[str, str], Runner]
    tickets: Tickets
    deps: Any
    draining: asyncio.Event
    first: bool
    lost: int
    reached: bool = False  # Whether the attempt got as far as holding the ticket.

    async def serve(self, ticket_id: str) -> None:
        """See the ticket to its end. Whatever this raises, another attempt is due."""
        ticket = await self.tickets.get(ticket_id)
        if ticket is None:
            if self.first:
                logger.warning(
                    "Request %s is not in this worker's database. It was withdrawn, or its client "
                    "uses another database.",
                    ticket_id,
                )
            return
        task, loop = asyncio.current_task(), asyncio.get_running_loop()

        def interrupt() -> None:
            if task is not None and not task.cancelling():
                task.cancel()

        def on_withdrawn() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(interrupt)

        try:
            async with self.tickets.take(ticket, on_withdrawn) as lease:
                self.reached = True
                answered = not self.first and await self.tickets.failure(ticket_id)
                await self.tickets.close(lease, answered or await self._outcome(lease))
        except SessionError:
            if await self.tickets.get(ticket_id):
                raise
        finally:
            task = None

    async def _outcome(self, lease: Lease) -> TicketFailure | None:
        name, begun = f"Run {lease.header.run_id!r}", lease.header.status == BEGUN
        try:
            request = await self.tickets.request(lease.header)
            name += f" of session {request.session_id!r}"
            if job := await self._begin(request, lease.header):
                begun = True
                logger.info("%s: %s", name, await self._follow(job, lease))
        except RetinueError as error:
            transient = isinstance(error, StoreError) and not isinstance(error, DispatchError)
            transient |= isinstance(error, SessionBusy) and begun
            drained = isinstance(error, RunCancelled) and error.code == "shutdown"
            if drained or (transient and self.lost + 1 < MAX_LOST):
                raise
            if isinstance(error, RunCancelled):
                logger.info("%s: cancelled", name)
            else:  # The client gets no traceback, so this is the place to look for one.
                cause = error.__cause__ if isinstance(error, AgentError) else None
                logger.warning("%s: %s", name, error, exc_info=cause)
            return TicketFailure.of(error, begun=begun)
        return None

    async def _follow(self, job: LocalJob, lease: Lease) -> str:
        draining = asyncio.create_task(self.draining.wait())
        draining.add_done_callback(lambda _: job.drain(code="shutdown"))
        try:
            if lease.header.status != BEGUN:
                await self.tickets.mark_begun(lease)
            try:
                return (await job.result()).status
            except Exception:
                raise
            except BaseException as error:
                task = asyncio.current_task()
                if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                    raise
                # The agent's own code raised it, and would do so at every attempt. Temporal
                # would also keep its text.
                raise AgentError(str(error), type_name=type(error).__name__) from error
        finally:
            draining.cancel()
            await job.stop()

    async def _begin(self, request: WorkerRequest, ticket: Header) -> LocalJob | None:
        runner = self._runner(request)
        session = await runner.session_service.store.header(request.app_name, request.session_id)
        if session is None or session.uid != ticket.user_id:
            raise SessionError(f"Session {request.session_id!r} was deleted meanwhile.")
        if self.draining.is_set():
            raise RunCancelled("This worker is draining.", code="shutdown")
        if self.lost >= MAX_LOST:
            raise DispatchError(
                f"The run was given up after {MAX_LOST} attempts, each of which lost its worker. "
                "It may use too much memory or block the event loop: see the workers' logs. "
                "Its finished work is kept, and it can be resumed."
            )
        if ticket.status != BEGUN:
            try:
                if self.first or not await _is_decided(runner, session, request, ticket.run_id):
                    return await self._submit(runner, session, request, ticket.run_id)
            except RunExists:
                if self.first:
                    raise
        result = await runner.result(request.session_id, ticket.run_id, user_id=request.user_id)
        unfinished = result.status in ("running", "crashed", "interrupted")
        if not (unfinished and session.run_id == ticket.run_id):
            return None
        return await runner.submit_resume(session.id, user_id=request.user_id, deps=self.deps)

    async def _submit(
        self, runner: Runner, session: Header, request: WorkerRequest, run_id: str
    ) -> LocalJob | None:
        if request.message is not None:
            return await runner.submit(
                request.message,
                session_id=session.id,
                user_id=request.user_id,
                run_id=run_id,
                state=request.state,
                media=request.media,
                deps=self.deps,
            )
        if session.run_id != run_id:
            raise SessionError(
                f"Session {session.id!r} has gone on to a later run, so run {run_id!r} was not "
                "resumed. Read the session to see where it stands."
            )
        return await runner.submit_resume(
            session.id,
            request.decisions,
            user_id=request.user_id,
            limits=None if request.limits is None else Limits(**request.limits),
            request_id=request.request_id,
            by=request.by,
            deps=self.deps,
        )

    def _runner(self, request: WorkerRequest) -> Runner:
        if runner := self.runners.get((request.app_name, request.agent)):
            return runner
        here = [name for app_name, name in self.runners if app_name == request.app_name]
        apps = ", ".join(sorted({repr(app_name) for app_name, _ in self.runners}))
        has = choices(request.agent, here) if here else f"It serves the app {apps}."
        raise DispatchError(
            f"The worker has no agent {request.agent!r} in app {request.app_name!r}. {has} Start "
            "every worker of a task queue with the same agents, or give this one its own queue."
        )


async def _is_decided(runner: Runner, session: Header, request: WorkerRequest, run_id: str) -> bool:
    """Whether an attempt recorded the decisions, and died before it could say so."""
    if not request.decisions:
        return False
    journal, _ = await runner.session_service.read_run(session, run_id)
    recorded = journal.run.decisions if journal.run else {}
    return all(recorded.get(id) == decision for id, decision in request.decisions.items())
