"""The way in to a cluster: a runner whose runs happen on workers."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self, Unpack, cast

from temporalio.client import Client

from retinue._util.portal import wait_for
from retinue.kernel import (
    BaseAgent,
    Decision,
    RetinueError,
    SessionError,
    UsageError,
    as_media,
    fix_surrogates,
)
from retinue.runner import Runner, RunResult, RunStream
from retinue.runner.job import ResumeOptions, RunOptions
from retinue.runner.lifecycle import storable
from retinue.runner.runner import Decisions, as_limits, refuse_options
from retinue.runner.task import RunTask
from retinue.sessions import SessionService, Store
from retinue.sessions.locks import uninterrupted
from retinue.sessions.service import check_name, new_id, state_writes
from retinue.temporal.connection import TemporalConnection
from retinue.temporal.job import Cluster, RemoteJob, RemoteRunTask, outcome
from retinue.temporal.tickets import BEGUN, Tickets, WorkerRequest
from retinue.temporal.worker import shareable


class TemporalRunner:
    """A `Runner`'s methods, with each run of `agent` carried out by a worker that has it.

    `temporal` is HOST:PORT, or a connected client. `session_service` must be the workers' store.
    The model, limits, filters and `deps` are the worker's. Closing this stops no run.
    """

    def __init__(
        self,
        agent: BaseAgent,
        *,
        temporal: str | Client,
        session_service: SessionService | Store | str | os.PathLike[str],
        app_name: str = "app",
        task_queue: str = "retinue",
    ) -> None:
        connection = TemporalConnection(temporal, task_queue)
        runner = Runner(agent, app_name=app_name, session_service=session_service)
        self.agent = runner.agent
        self.app_name = app_name
        self.session_service = shareable(runner.session_service)
        self._cluster = Cluster(runner, Tickets(self.session_service), connection)

    async def run(self, message: str, **options: Unpack[RunOptions]) -> RunResult:
        return await self._task(*self._message(message, options)).wait()

    def run_sync(self, message: str, **options: Unpack[RunOptions]) -> RunResult:
        return wait_for(lambda: self.run(message, **options))

    def stream(self, message: str, **options: Unpack[RunOptions]) -> RunStream:
        return RunStream(cast(RunTask, self._task(*self._message(message, options))))

    async def resume(
        self, session_id: str, decisions: Decisions = None, **options: Unpack[ResumeOptions]
    ) -> RunResult:
        return await self._task(self._resumption(session_id, decisions, options)).wait()

    def resume_sync(
        self, session_id: str, decisions: Decisions = None, **options: Unpack[ResumeOptions]
    ) -> RunResult:
        return wait_for(lambda: self.resume(session_id, decisions, **options))

    def resume_stream(
        self, session_id: str, decisions: Decisions = None, **options: Unpack[ResumeOptions]
    ) -> RunStream:
        task = self._task(self._resumption(session_id, decisions, options))
        return RunStream(cast(RunTask, task))

    async def submit(self, message: str, **options: Unpack[RunOptions]) -> RemoteJob:
        """Return once a worker has begun the run. With no worker, it gives up after a minute."""
        return await self._submit(*self._message(message, options))

    async def submit_resume(
        self, session_id: str, decisions: Decisions = None, **options: Unpack[ResumeOptions]
    ) -> RemoteJob:
        return await self._submit(self._resumption(session_id, decisions, options))

    async def enqueue(self, message: str, **options: Unpack[RunOptions]) -> RemoteJob:
        """Return as soon as Temporal has the run. A refusal is raised by the job's `result`."""
        return await self._send(*self._message(message, options), awaited=False)

    async def wait(
        self, session_id: str, run_id: str | None = None, *, user_id: str = "user"
    ) -> RunResult:
        """Wait for what `run` would return or raise, whichever process sent the run.

        By default it is the last one sent. Giving up the wait does not stop it.
        """
        session = await self.session_service.require(self.app_name, user_id, session_id)
        if run_id is None and (tickets := await self._cluster.tickets.open(session)):
            run_id = tickets[-1].run_id
        if run_id is None:
            run_id = (await self.result(session_id, user_id=user_id)).run_id
        return await outcome(self._cluster, session, run_id)

    async def result(
        self, session_id: str, run_id: str | None = None, *, user_id: str = "user"
    ) -> RunResult:
        """A run that has begun, as it stands. It waits for nothing."""
        return await self._cluster.runner.result(session_id, run_id, user_id=user_id)

    async def cancel(self, session_id: str, *, user_id: str = "user") -> bool:
        """End the session's run, and withdraw its requests that no worker has begun."""
        session = await self.session_service.require(self.app_name, user_id, session_id)
        waiting = [
            each for each in await self._cluster.tickets.open(session) if each.status != BEGUN
        ]
        for ticket in reversed(waiting):  # Oldest first, a withdrawal would start the next.
            await self._cluster.tickets.withdraw(ticket)
        ended = await self._cluster.runner.cancel(session_id, user_id=user_id)
        if waiting:
            await self._cluster.unblock(session)
        return ended or bool(waiting)

    async def connect(self) -> None:
        """Reach the store and Temporal now, and not at first use, to find a wrong setting early."""
        await self._cluster.tickets.get("none")
        await self._cluster.connection.has_worker()

    async def close(self) -> None:
        """Close the store, if this runner opened it."""
        await self._cluster.runner.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _task(self, request: WorkerRequest, run_id: str | None = None) -> RemoteRunTask:
        follow = partial(
            self.session_service.follow,
            app_name=self.app_name,
            user_id=request.user_id,
            session_id=request.session_id,
        )
        return RemoteRunTask(follow, partial(self._submit, request, run_id))

    async def _submit(self, request: WorkerRequest, run_id: str | None = None) -> RemoteJob:
        job = await self._send(request, run_id, awaited=True)
        try:
            await job._begun()
        except asyncio.CancelledError:
            with suppress(RetinueError):
                await uninterrupted(job.stop)
            raise
        return job

    async def _send(
        self, request: WorkerRequest, run_id: str | None, *, awaited: bool
    ) -> RemoteJob:
        tickets, connection = self._cluster.tickets, self._cluster.connection
        await connection.client()
        session = await self.session_service.require(
            self.app_name, request.user_id, request.session_id, create=run_id is not None
        )
        if run_id is None and not session.run_id:
            raise SessionError(f"Session {session.id!r} has no run to resume. Send it a message.")
        if awaited:
            self._cluster.check_outside(session)
        ticket = await tickets.new(session, run_id or session.run_id)
        try:
            await uninterrupted(partial(tickets.create, ticket, request))
            await connection.send(session.uid, ticket.id)
        except BaseException:  # Temporal may have the ticket, though the caller gets an error.
            with suppress(RetinueError):
                await uninterrupted(partial(tickets.withdraw, ticket))
            raise
        return RemoteJob(self._cluster, session, ticket)

    def _message(self, message: str, options: RunOptions) -> tuple[WorkerRequest, str]:
        if not isinstance(message, str):
            raise UsageError(
                f"A message is text, not {type(message).__name__}. Pass data as state."
            )
        session_id, run_id = options.get("session_id"), options.get("run_id")
        request = self._request(new_id() if session_id is None else session_id, options, RunOptions)
        request = request.replace(
            message=fix_surrogates(message),
            state={write.key: write.value for write in state_writes(options.get("state"))},
            media=as_media(options.get("media", ())),
        )
        return request, new_id() if run_id is None else check_name("run_id", run_id)

    def _resumption(
        self, session_id: str, decisions: Decisions, options: ResumeOptions
    ) -> WorkerRequest:
        request = self._request(session_id, options, ResumeOptions)
        limits, request_id = as_limits(options.get("limits")), options.get("request_id")
        given = {} if decisions is None else decisions
        if not (
            isinstance(given, Mapping) and all(isinstance(d, Decision) for d in given.values())
        ):
            raise UsageError(
                "Decisions go by pending id. Each takes Allow(), Retry(), Answer or Deny."
            )
        return request.replace(
            decisions={fix_surrogates(str(id)): storable(id, one) for id, one in given.items()},
            limits=limits and limits.changes(),
            request_id=None if request_id is None else check_name("request_id", request_id),
            by=options.get("by"),
        )

    def _request(self, session_id: str, options: Mapping[str, Any], known: type) -> WorkerRequest:
        refuse_options({name: None for name in options if name not in known.__annotations__}, known)
        if options.get("deps") is not None:
            raise UsageError(
                "deps are live objects, which cannot be sent to a worker. Give them to it as "
                "Worker(deps=...), and pass data as state."
            )
        return WorkerRequest(
            agent=self.agent.name,
            app_name=self.app_name,
            user_id=options.get("user_id", "user"),
            session_id=session_id,
        )
