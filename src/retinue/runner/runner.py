"""The way in: run an agent on a session."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property, partial
from time import monotonic
from typing import Any, Generic, Self, Unpack

from msgspec import structs

from retinue._util.portal import wait_for
from retinue.kernel import (
    BaseAgent,
    BaseFilter,
    Caller,
    Decision,
    Guard,
    Limits,
    Media,
    ModelChoice,
    Output,
    RunStart,
    SessionBusy,
    SessionError,
    UsageError,
    agents_in,
    as_media,
    check_model,
    collect,
    deadline,
    hooks_of,
)
from retinue.runner import lifecycle, tracing
from retinue.runner.advance import DueStep, NothingRun
from retinue.runner.arguments import (
    as_caller,
    as_limits,
    as_message,
    message_item,
    refuse_options,
    signal_item,
)
from retinue.runner.background import may_start_tasks
from retinue.runner.job import Job, LocalJob, QueueOptions, ResumeOptions, RunOptions
from retinue.runner.queued import InboxClient, hand_over, resume_item
from retinue.runner.result import RunResult, read_result
from retinue.runner.scheduler import Scheduler
from retinue.runner.settings import DepsFactory, check_deps_factory, settings_for
from retinue.runner.stream import RunStream
from retinue.runner.task import Prepare, RunTask
from retinue.runner.tracing import Tracing
from retinue.sessions import Header, SessionService, Store, items, tasks
from retinue.sessions.names import check_name, new_id
from retinue.sessions.service import state_writes

Decisions = Mapping[str, Decision] | None

LOOK = 0.05  # How often a resume that waits for its session looks whether a live run holds it.
TASK_GRACE = 5.0  # For this long, closing waits for an effect that a task has under way.
EARLIEST = 10**9  # A smaller number for `at` was probably meant as a delay.


class Runner(Generic[Output]):
    """Runs `agent`, from any loop or thread, on any number of sessions at once.

    `session_service` is a `SessionService`, a `Store` or a SQLite path; the default is memory.
    `model` serves the agents that name none. `filters` wrap every agent, model call and tool call.
    `deps_factory(user_id, session_id)` makes `ctx.deps` for each run or resume that is given none.
    """

    def __init__(
        self,
        agent: BaseAgent[Output],
        *,
        app_name: str = "app",
        session_service: SessionService | Store | str | os.PathLike[str] | None = None,
        model: ModelChoice | None = None,
        limits: Limits | None = None,
        filters: Iterable[BaseFilter] | None = (),
        filters_name: Iterable[str] | None = (),
        deps_factory: DepsFactory | None = None,
    ) -> None:
        (self.agent,) = agents_in([agent], "things that a Runner runs")
        check_model(model)
        self.app_name = app_name
        self.deps_factory = check_deps_factory(deps_factory)
        self.filters = collect(filters, filters_name)
        self.settings = settings_for(agent, model, as_limits(limits) or Limits(), self.filters)
        self._is_traced = any(isinstance(found, Tracing) for found in self.filters)
        guards = [found for found in (*self.filters, *agent.filters) if isinstance(found, Guard)]
        self._guards_input = any(guard.input for guard in guards)
        self._borrowed = isinstance(session_service, SessionService | Store)
        if not isinstance(session_service, SessionService):
            session_service = SessionService(session_service)
        self.session_service = session_service
        self._jobs: set[LocalJob] = set()
        self._schedulers: set[Scheduler] = set()
        self._may_start_tasks = may_start_tasks(self.settings.agents.values())
        self._task_scheduler: Scheduler | None = None

    async def run(self, message: str, **options: Unpack[RunOptions]) -> RunResult[Output]:
        """Answer `message`, on a new session unless `session_id` names one.

        `state` is written first. `deps` reaches agents and tools as `ctx.deps`, and is never
        stored. `media` attaches files. A `run_id` of your own makes a retry safe: one
        that the session has had raises `RunExists`. A failure raises a `RetinueError` whose
        `.result` is the run so far.
        """
        task = self._start(message, **options)
        task.start()
        return await task.wait()

    def run_sync(self, message: str, **options: Unpack[RunOptions]) -> RunResult[Output]:
        return wait_for(lambda: self.run(message, **options))

    def stream(self, message: str, **options: Unpack[RunOptions]) -> RunStream[Output]:
        return RunStream(self._start(message, **options))

    async def resume(
        self, session_id: str, decisions: Decisions = None, **options: Unpack[ResumeOptions]
    ) -> RunResult[Output]:
        """Go on with the session's paused, failed or crashed run. Finished work is not repeated.

        `decisions` maps pending ids to decisions; one that is unknown or used refuses them all.
        Those named in `limits` change for the rest of the run. A finished run gives its result.
        A `request_id` that the session has had raises `RunExists`, so a retry is safe.
        `by` names who decided, and is stored with each decision. If other branches are still
        running, in any process, that run takes the decisions, and this waits until it stops.
        """
        task = self._resumption(session_id, decisions, **options)
        task.start()
        return await task.wait()

    def resume_sync(
        self, session_id: str, decisions: Decisions = None, **options: Unpack[ResumeOptions]
    ) -> RunResult[Output]:
        return wait_for(lambda: self.resume(session_id, decisions, **options))

    def resume_stream(
        self, session_id: str, decisions: Decisions = None, **options: Unpack[ResumeOptions]
    ) -> RunStream[Output]:
        return RunStream(self._resumption(session_id, decisions, **options))

    async def submit(self, message: str, **options: Unpack[RunOptions]) -> LocalJob:
        """Begin a run, and let it go on in the background until it ends or the runner closes."""
        return await self._submit(self._start(message, **options))

    async def submit_resume(
        self, session_id: str, decisions: Decisions = None, **options: Unpack[ResumeOptions]
    ) -> LocalJob:
        return await self._submit(self._resumption(session_id, decisions, **options))

    async def enqueue(self, message: str, **options: Unpack[QueueOptions]) -> Job:
        """Store `message`, to be answered after those before it by whoever does the work.

        It is not due before `at`: an aware datetime, a timedelta or seconds since the epoch. With
        `steer`, a run that is under way reads it in its next request. Sending a `run_id` again
        gives a job for the first message. `work`, `wait` or the job's `result` does the work.
        """
        refuse_options(options, QueueOptions)
        content, id = message_item(self.agent.name, message, options)
        at = await self._time_of(options.get("at"))
        header = await self._finder(options.get("session_id"), options.get("user_id", "user"))()
        return await self.inbox.send(header, content, id, at=at)

    async def signal(
        self,
        session_id: str,
        name: str,
        payload: Any = None,
        *,
        id: str | None = None,
        user_id: str = "user",
    ) -> None:
        """Store a signal for the session's next `ctx.wait_for(name)`, now or in a later run.

        A repeat of an `id` is dropped for the session's life, and is an error if it differs.
        """
        content, id = signal_item(name, payload, id)
        header = await self.session_service.require(self.app_name, user_id, session_id)
        await items.send(self.session_service.store, header, content, id)

    async def wait(
        self, session_id: str, *, user_id: str = "user", deps: Any = None
    ) -> RunResult[Output]:
        """Wait until the run, and each message that is due, has ended or needs a person.

        It does the work, with `deps`, if nobody else does. It returns or raises as `run` would for
        the last run. It also waits for the session's background tasks, and for the answers to
        their results. Giving up the wait does not stop a run.
        """
        header = await self.session_service.require(self.app_name, user_id, session_id)
        return await self.inbox.wait(header, deps)

    async def advance(self, session_id: str) -> float | None:
        """Do all that is due in the session, and return when to call again, if ever.

        Anyone may call it, any number of times. The time is in seconds since the epoch.
        """
        assert self.inbox.scheduler is not None
        return await self.inbox.scheduler.advance(
            self.app_name, check_name("session_id", session_id)
        )

    async def work(self, *, max_runs: int = 100, deps: Any = None) -> None:
        """Advance every due session of this agent, until cancelled or closed.

        The runs that it then interrupts are due again. To let them end first, use a `Scheduler`.
        """
        self._schedulers.add(scheduler := Scheduler([self], max_runs=max_runs, deps=deps))
        try:
            await scheduler.run()
        finally:
            self._schedulers.discard(scheduler)

    @cached_property
    def inbox(self) -> InboxClient:
        """What `enqueue` and `wait` go through, for servers and pools that send other items."""
        self._schedulers.add(scheduler := Scheduler([self]))
        return InboxClient(self.session_service, self.settings.agents, scheduler)

    async def result(
        self, session_id: str, run_id: str | None = None, *, user_id: str = "user"
    ) -> RunResult[Output]:
        """A run as it stands, by default the latest. It waits for nothing, and runs nothing.

        Its status may also be "running", "crashed", "interrupted", "failed" or "cancelled".
        """
        header = await self.session_service.require(self.app_name, user_id, session_id)
        return await read_result(self.session_service, header, run_id, self.settings.agents)

    async def cancel(self, session_id: str, *, user_id: str = "user") -> bool:
        """End the session's run, in whatever process, and void what is pending.

        It returns once the run has stopped, and says whether there was one to end. An effect that
        was under way stays `pending`, as in doubt, in the session and in the run's result. The
        session's background tasks end too, even if its own run has.
        """
        service = self.session_service
        header = await service.require(self.app_name, user_id, session_id)
        had_tasks = any(map(tasks.is_open, await tasks.tasks_of(service.store, header)))
        had_run = await self._cancel(header)
        for task in await tasks.stop_tasks(service.store, header):
            with suppress(SessionError):  # It has been told, and ends when it next runs.
                await self._cancel(await items.current(service.store, task))
        return had_run or had_tasks

    async def _cancel(self, header: Header) -> bool:
        service, user_id, session_id = self.session_service, header.user_id, header.id
        if header.status == "new" and tasks.parent_of(session_id) and tasks.is_open(header):
            # Only a run can be cancelled, so one is begun that runs nothing.
            step = DueStep(header.due_for or self.agent.name, self.settings.agents, False)
            with suppress(SessionBusy, NothingRun):
                async with service.locks.writer(header, 0) as writer:
                    if writer.journal.run is None:
                        await step.admit(writer)
                        await step.prepare(writer)
                        run_id = next(iter(writer.journal.run_ids))
                        return await lifecycle.cancel(writer, run_id, {})
            header = header.replace(run_id=await tasks.run_id_of(service.store, header))
        elif header.status in ("new", "ok", "cancelled", "blocked"):
            return False
        give_up = monotonic() + service.wait
        while True:  # A resume may take the session first, and then it must be told as well.
            await service.store.flag_cancel(header)
            if service.locks.is_mine(header):
                return True
            try:
                async with service.locks.writer(header, min(0.5, service.wait)) as writer:
                    return await lifecycle.cancel(writer, header.run_id, self.settings.agents)
            except SessionBusy:
                current = await service.require(self.app_name, user_id, session_id)
                if current.run_id not in ("", header.run_id):
                    return True
                if monotonic() > give_up:
                    raise SessionBusy(
                        f"The run in session {session_id!r} was told to stop, and has not after "
                        f"{service.wait:g} s. Its code is probably blocking the event loop."
                    ) from None

    async def fork(
        self,
        session_id: str,
        at: str | None = None,
        *,
        user_id: str = "user",
        new_session_id: str | None = None,
    ) -> str:
        """Copy the session as at the end of run `at`, or its last finished one. Returns its id.

        `at` may also be a step, as "KEY" or "RUN/KEY". Resume the copy to go on from that step.
        """
        copy = await self.session_service.fork_session(
            app_name=self.app_name,
            user_id=user_id,
            session_id=session_id,
            at=at,
            new_session_id=new_session_id,
        )
        return copy.id

    async def close(self) -> None:
        """Interrupt the runs in the background, and close the store if this runner opened it.

        Those that came from the inbox are due again. Submitted ones stay stopped.
        """
        if scheduler := self._task_scheduler:
            self._task_scheduler = None
            await scheduler.stop(TASK_GRACE)
        if self._schedulers:
            vars(self).pop("inbox", None)
            schedulers, self._schedulers = self._schedulers, set()
            await asyncio.gather(*[scheduler.stop() for scheduler in schedulers])
        if self._jobs:
            await asyncio.gather(*[job.stop() for job in self._jobs.copy()])
        if not self._borrowed:
            await self.session_service.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _submit(self, task: RunTask) -> LocalJob:
        self._jobs.add(job := LocalJob(task))  # Even while it waits for its session.
        try:
            job.session_id, job.run_id = await task.submit()
        finally:
            task.task.add_done_callback(lambda _: self._jobs.discard(job))
        return job

    async def _time_of(self, at: datetime | timedelta | float | None) -> float:
        if at is None:
            return 0.0
        if isinstance(at, int | float) and not at >= EARLIEST:
            raise UsageError(
                f"at is {at!r}, and a number is read as seconds since the epoch. For a delay, give "
                "a timedelta."
            )
        is_delay = isinstance(at, timedelta)
        return deadline("at", at, await self.session_service.store.now() if is_delay else 0.0)

    def _finder(self, session_id: str | None, user_id: str) -> Callable[[], Awaitable[Header]]:
        service = self.session_service
        if session_id is None:
            return partial(service.start, self.app_name, user_id)
        return partial(service.require, self.app_name, user_id, session_id, create=True)

    def _due_task(self, header: Header, deps: Any) -> RunTask:
        async def find() -> Header:
            return header

        step = DueStep(self.agent.name, self.settings.agents, self._guards_input)
        task = self._task(find, step.prepare, deps)
        task.admit, task.patience = step.admit, 0
        return task

    def _start(
        self,
        message: str,
        *,
        session_id: str | None = None,
        user_id: str = "user",
        run_id: str | None = None,
        state: Mapping[str, Any] | None = None,
        deps: Any = None,
        media: Iterable[Media | str | os.PathLike[str]] = (),
        caller: Caller | None = None,
        **unknown: Any,
    ) -> RunTask:
        if unknown:
            refuse_options(unknown, RunOptions)
        text, find = as_message(message), self._finder(session_id, user_id)
        run_id, salt = (
            (new_id(), "") if run_id is None else (check_name("run_id", run_id), new_id())
        )
        writes, attached = state_writes(state), as_media(media) if media != () else ()
        start = RunStart(run_id, text, 0, None, writes, attached, self.agent.name, salt)
        if caller is not None:
            start = start.replace(caller=as_caller(caller))
        if self._guards_input:
            start = start.replace(held=True)
        task = self._task(find, partial(lifecycle.begin, start=start), deps)
        if isinstance(session_id, str) and isinstance(user_id, str):  # `find` refuses the rest.
            task.names = self.app_name, user_id, session_id
        return task

    def _resumption(
        self,
        session_id: str,
        decisions: Decisions,
        *,
        user_id: str = "user",
        deps: Any = None,
        limits: Limits | None = None,
        request_id: str | None = None,
        by: str | None = None,
        **unknown: Any,
    ) -> RunTask:
        refuse_options(unknown, ResumeOptions)
        if not isinstance(decisions, Mapping | None):
            raise UsageError("Decisions go by pending id: {result.pending[0].id: Allow()}.")
        find = partial(self.session_service.require, self.app_name, user_id, session_id)
        resume = partial(
            lifecycle.resume,
            decisions=decisions or {},
            limits=as_limits(limits),
            request_id="" if request_id is None else check_name("request_id", request_id),
            by=None if by is None else check_name("name for by=", by),
            agents=self.settings.agents,
        )
        task = self._task(find, resume, deps)
        if decisions:
            content = partial(resume_item, decisions=decisions, limits=limits, by=by)
            task.hand_over = partial(hand_over, self.inbox, content, request_id, deps)
            task.patience = min(LOOK, task.patience)
        return task

    def _task(
        self,
        find: Callable[[], Awaitable[Header]],
        prepare: Prepare,
        deps: Any,
    ) -> RunTask:
        if not self._is_traced and tracing.is_configured():  # A program may set that up late.
            hooks = hooks_of([Tracing(), *self.filters])
            self.settings, self._is_traced = structs.replace(self.settings, hooks=hooks), True
        task = RunTask(self.settings, self.session_service, find, prepare, deps, self.deps_factory)
        if self._may_start_tasks:
            task.may_start_tasks, task.do_task = True, self._do_task
        return task

    def _do_task(self, task: Header, deps: Any) -> None:
        """Begin a task at once, in case no worker is running."""
        self._task_scheduler = self._task_scheduler or Scheduler([self])
        self._task_scheduler.start(task, deps)
