"""The way in to a cluster: a runner that sends to inboxes, and has Temporal wake a worker."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, Self, TypeVar, Unpack, cast

from temporalio.client import Client

from retinue._util.portal import wait_for
from retinue.kernel import (
    BaseAgent,
    RetinueError,
    SessionError,
    StoreError,
    UsageError,
    get_logger,
)
from retinue.runner import Runner, RunResult, RunStream, lifecycle
from retinue.runner.arguments import as_limits, message_item, refuse_options
from retinue.runner.job import Job, QueueOptions, ResumeOptions, RunOptions
from retinue.runner.queued import InboxClient, QueuedJob, resume_item
from retinue.runner.runner import Decisions
from retinue.sessions import Header, SessionService, Store, items
from retinue.sessions.items import MessageItem, ResumeItem, StopItem
from retinue.sessions.locks import uninterrupted
from retinue.sessions.names import check_name, new_id
from retinue.sessions.requests import adopt_requests
from retinue.temporal.connection import DispatchError, TemporalConnection
from retinue.temporal.followed import FollowedRun
from retinue.temporal.worker import shareable

T = TypeVar("T")

CHECK = 3.0  # Seconds of waiting between looks at why no worker has come.

logger = get_logger("retinue")


class TemporalRunner:
    """A `Runner`'s methods, with each run of `agent` carried out by a worker that has it.

    `temporal` is HOST:PORT, or a connected client. `session_service` must be the workers' store.
    The model, limits, filters and `deps` are the worker's. Closing this stops no run.

    These differ from a `Runner`. `run` and `submit` take their turn behind a live run and queued
    messages. The `run_id` of a withdrawn message cannot be used again. An error has no `__cause__`,
    and its traceback is in the worker's log. Transient events have `seq` 0.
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
        self._connection = TemporalConnection(temporal, task_queue)
        self._runner = runner = Runner(agent, app_name=app_name, session_service=session_service)
        self.agent = runner.agent
        self.app_name = app_name
        self.session_service = shareable(runner.session_service)
        # With no scheduler, whoever waits leaves the work to the workers.
        self._inbox = runner.inbox = InboxClient(self.session_service, runner.settings.agents)
        self._has_adopted = False
        self._worker_seen = -CHECK

    async def run(self, message: str, **options: Unpack[RunOptions]) -> RunResult:
        return await self._followed(message, options).wait()

    def run_sync(self, message: str, **options: Unpack[RunOptions]) -> RunResult:
        return wait_for(lambda: self.run(message, **options))

    def stream(self, message: str, **options: Unpack[RunOptions]) -> RunStream:
        return RunStream(self._followed(message, options))

    async def resume(
        self, session_id: str, decisions: Decisions = None, **options: Unpack[ResumeOptions]
    ) -> RunResult:
        return await self._resumed(session_id, decisions, options).wait()

    def resume_sync(
        self, session_id: str, decisions: Decisions = None, **options: Unpack[ResumeOptions]
    ) -> RunResult:
        return wait_for(lambda: self.resume(session_id, decisions, **options))

    def resume_stream(
        self, session_id: str, decisions: Decisions = None, **options: Unpack[ResumeOptions]
    ) -> RunStream:
        return RunStream(self._resumed(session_id, decisions, options))

    async def submit(self, message: str, **options: Unpack[RunOptions]) -> Job:
        """Return once a worker has begun the run. Cancelling the call withdraws the message.

        With no worker, it gives up after the session service's `wait`.
        """
        given = _checked(options, RunOptions)
        content, run_id = message_item(self.agent.name, message, given)
        header = await self._header(given.get("session_id"), given, create=True)
        await self._refuse_used(header, MessageItem.prefix + run_id)
        await self._refuse_message(header)
        return await self._submit(header, content, run_id)

    async def submit_resume(
        self, session_id: str, decisions: Decisions = None, **options: Unpack[ResumeOptions]
    ) -> Job:
        given = _checked(options, ResumeOptions)
        if not isinstance(decisions, Mapping | None):
            raise UsageError("Decisions go by pending id: {result.pending[0].id: Allow()}.")
        by, request_id = given.get("by"), given.get("request_id")
        by = None if by is None else check_name("name for by=", by)
        content = resume_item("", decisions or {}, as_limits(given.get("limits")), by)
        request_id = new_id() if request_id is None else check_name("request_id", request_id)
        header = await self._header(session_id, given)
        if not header.run_id:
            raise SessionError(f"Session {header.id!r} has no run to resume. Send it a message.")
        await self._refuse_used(header, ResumeItem.prefix + request_id)
        return await self._submit(header, content.replace(run_id=header.run_id), request_id)

    async def enqueue(self, message: str, **options: Unpack[QueueOptions]) -> Job:
        """As `Runner.enqueue`. It needs only the store, and the workers do the work."""
        await self._adopt()
        job = await self._runner.enqueue(message, **_checked(options, QueueOptions))
        assert isinstance(job, QueuedJob)
        await self._connection.try_to_wake(job.header.uid, CHECK)
        return RemoteJob(job, partial(self._attend, job.header, job.result))

    async def signal(
        self,
        session_id: str,
        name: str,
        payload: Any = None,
        *,
        id: str | None = None,
        user_id: str = "user",
    ) -> None:
        await self._runner.signal(session_id, name, payload, id=id, user_id=user_id)
        header = await self._header(session_id, {"user_id": user_id})
        await self._connection.try_to_wake(header.uid, CHECK)

    async def wait(
        self, session_id: str, run_id: str | None = None, *, user_id: str = "user"
    ) -> RunResult:
        """Wait until a run has ended or needs a person, whichever process sent it.

        By default it is the last one sent. Giving up the wait does not stop it.
        """
        header = await self._header(session_id, {"user_id": user_id})
        if run_id is None:
            return await self._attend(header, partial(self._inbox.wait, header))
        job = await self._inbox.job_of(header, run_id)
        return await self._attend(header, partial(job.result, through_waits=True))

    async def result(
        self, session_id: str, run_id: str | None = None, *, user_id: str = "user"
    ) -> RunResult:
        """A run that has begun, as it stands. It waits for nothing."""
        return await self._runner.result(session_id, run_id, user_id=user_id)

    async def cancel(self, session_id: str, *, user_id: str = "user") -> bool:
        """End the session's run, and withdraw its messages that no worker has begun."""
        header = await self._header(session_id, {"user_id": user_id})
        ids = [item.id for item in await self.session_service.store.items(header)]
        waiting = [id for id in ids if id.startswith(MessageItem.prefix)]
        for id in reversed(waiting):  # Oldest first, a withdrawal would start the next.
            await self._inbox.send(header, StopItem(id.removeprefix(MessageItem.prefix)))
        return await self._runner.cancel(session_id, user_id=user_id) or bool(waiting)

    async def connect(self) -> None:
        """Reach the store and Temporal now, and not at first use, to find a wrong setting early."""
        await self._adopt()
        await self._connection.has_worker()

    async def close(self) -> None:
        """Close the store, if this runner opened it."""
        await self._runner.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _resumed(
        self, session_id: str, decisions: Decisions, options: ResumeOptions
    ) -> FollowedRun:
        submit = partial(self.submit_resume, session_id, decisions, **options)
        user_id = options.get("user_id", "user")
        return FollowedRun(self.session_service, self.app_name, user_id, session_id, submit)

    def _followed(self, message: str, options: RunOptions) -> FollowedRun:
        session_id = new_id() if (given := options.get("session_id")) is None else given
        submit = partial(self.submit, message, **options | RunOptions(session_id=session_id))
        user_id = options.get("user_id", "user")
        return FollowedRun(self.session_service, self.app_name, user_id, session_id, submit)

    async def _header(
        self, session_id: str | None, options: Mapping[str, Any], *, create: bool = False
    ) -> Header:
        await self._adopt()
        session_id = new_id() if session_id is None and create else cast(str, session_id)
        user_id = options.get("user_id", "user")
        return await self.session_service.require(self.app_name, user_id, session_id, create=create)

    async def _adopt(self) -> None:
        if not self._has_adopted:
            await adopt_requests(self.session_service)
            self._has_adopted = True

    async def _submit(self, header: Header, content: MessageItem | ResumeItem, id: str) -> Job:
        """Send a request, and withdraw it unless a worker takes it."""
        self.session_service.locks.refuse_if_mine(header)
        await self._await_worker()
        job = await self._inbox.send(header, content, id)
        try:
            await self._connection.try_to_wake(header.uid, CHECK)
            await self._attend(header, job.taken, content)
        except BaseException:
            with suppress(RetinueError):
                await uninterrupted(job.withdraw)
            raise
        if isinstance(content, ResumeItem) and header.status == "cancelled":  # It settles doubts.
            return RemoteJob(
                job, partial(self.result, header.id, job.run_id, user_id=header.user_id)
            )
        return RemoteJob(job, partial(self._attend, header, job.result))

    async def _attend(
        self,
        header: Header,
        wait: Callable[[], Coroutine[Any, Any, T]],
        request: MessageItem | ResumeItem | None = None,
    ) -> T:
        """Await `wait()` through a restart of the store, and say so if no worker will come.

        For a `request` whose caller waits for it to begin, that is an error.
        """
        service, unserved, answered = self.session_service, None, monotonic()
        waiting = asyncio.create_task(wait())
        try:
            while True:
                try:
                    if (await asyncio.wait([waiting], timeout=CHECK))[0]:
                        return waiting.result()
                    header, answered = await items.current(service.store, header), monotonic()
                    if isinstance(request, MessageItem):
                        await self._refuse_message(header)
                    unserved = await self._check_served(header, unserved, bool(request))
                except DispatchError as error:
                    if request:
                        raise
                    logger.warning("Session %r is still awaited. %s", header.id, error)
                except StoreError as error:
                    if error.result is not None or monotonic() - answered > service.wait:
                        raise
                    waiting.cancel()
                    await asyncio.sleep(0.5)
                    waiting = asyncio.create_task(wait())
        finally:
            waiting.cancel()

    async def _check_served(
        self, header: Header, unserved: Header | None, is_patient: bool
    ) -> Header | None:
        """Gives `header` if the workers have passed it over, and raises if that is twice."""
        is_ours = header.status != "running" and header.due_for in ("", self.agent.name)
        if not is_ours or header.due is None or header.due > await self.session_service.store.now():
            return None
        await self._await_worker(is_patient)
        if await self._connection.has_workflow(header.uid):
            return None
        if header == unserved:
            raise DispatchError(
                f"The workers of task queue {self._connection.task_queue!r} find no work in "
                f"session {header.id!r}. Check that they use this database, and have the agent "
                f"{self.agent.name!r} in app {self.app_name!r}."
            )
        await self._connection.try_to_wake(header.uid, CHECK)
        return header

    async def _await_worker(self, is_patient: bool = True) -> None:
        began, has_warned = monotonic(), False
        while monotonic() - self._worker_seen > CHECK:
            if await self._connection.has_worker():
                self._worker_seen = monotonic()
                return
            why = (
                f"No worker takes runs from task queue {self._connection.task_queue!r}. Start "
                "`retinue worker` with this Temporal, namespace and task queue."
            )
            if not is_patient or monotonic() - began >= self.session_service.wait:
                raise DispatchError(why + " The request was withdrawn." * is_patient)
            if monotonic() - began >= CHECK and not has_warned:
                logger.warning("%s", why)
                has_warned = True
            await asyncio.sleep(0.2)

    async def _refuse_used(self, header: Header, item_id: str) -> None:
        """The inbox would take a repeat of an id for the first request."""
        if await self.session_service.store.item(header, item_id):
            raise lifecycle.run_exists(header.id, item_id.partition(":")[2])

    async def _refuse_message(self, header: Header) -> None:
        """Raise as `Runner.run` does if the run waits for a person, a signal or a time."""
        if header.status in ("paused", "waiting"):
            run = (await self.session_service.read(header)).run()
            if run.is_suspended:
                lifecycle.refuse_if_unfinished(run, header.id)


class RemoteJob:
    """A run that workers have been given. It goes on whatever becomes of this process."""

    def __init__(self, job: QueuedJob, result: Callable[[], Awaitable[RunResult]]) -> None:
        self.session_id = job.session_id
        self.run_id = job.run_id
        self._job = job
        self._result = result

    async def result(self) -> RunResult:
        """Wait for what `run` would return or raise. Giving up the wait does not stop the run."""
        result = await self._result()
        self.run_id = result.run_id
        return result

    async def stop(self) -> None:
        """Interrupt the run, which can be resumed. One that has not begun is withdrawn."""
        await self._job.stop()


def _checked(options: Mapping[str, Any], known: type) -> dict[str, Any]:
    if options.get("deps") is not None:
        raise UsageError(
            "deps are live objects, which cannot be sent to a worker. Give them to it as "
            "Worker(deps=...), and pass data as state."
        )
    given = {name: value for name, value in options.items() if name != "deps"}
    refuse_options({name: None for name in given if name not in known.__annotations__}, known)
    return given
