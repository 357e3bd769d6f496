"""The embedded scheduler, which advances the sessions that a store lists as due."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, suppress
from time import monotonic
from typing import Any, Protocol

from retinue._util.checks import check_count
from retinue.kernel import (
    SHUTDOWN,
    AgentError,
    BaseAgent,
    RetinueError,
    RunCancelled,
    SessionBusy,
    SessionError,
    StoreError,
    UsageError,
    clock,
)
from retinue.runner.advance import NothingRun, logger
from retinue.runner.job import LocalJob
from retinue.runner.task import RunTask
from retinue.sessions import Header, SessionService
from retinue.sessions.items import APP, woken
from retinue.sessions.requests import adopt_requests

POLL = 0.25  # Seconds between looks at the store, and so the most that a timer is late.
RETRY = 1.0  # After this long, a session that someone else holds or serves is worth another look.
AFTER_FAILURE = 5.0  # For this long, a session that could not be advanced is left alone.
CLOSING = {
    "code": SHUTDOWN,
    "reason": "The run's process shut down. The next scheduler resumes it.",
}


class Served(Protocol):
    """What a scheduler needs of a `Runner`."""

    agent: BaseAgent
    app_name: str
    session_service: SessionService

    def _due_task(self, header: Header, deps: Any) -> RunTask: ...


class Scheduler:
    """Does the work that is due for the agents of `runners`, which share a store.

    Any number may serve one store, since a session's lease decides who runs it. `run` keeps up to
    `max_runs` going. A run gets `deps`, or else what its runner's `deps_factory` makes.

    Apps take turns. It looks at the store four times a second and whenever it is notified, waits
    out the store's absence, and logs each outcome to "retinue.worker". A run that it interrupts is
    due again. One that its caller stopped, or that crashed on five resumes in a row, is not.
    """

    def __init__(self, runners: Iterable[Served], *, max_runs: int = 100, deps: Any = None) -> None:
        check_count("max_runs", max_runs)
        self.max_runs = max_runs
        self.is_draining = False
        self._deps = deps
        self._runners: dict[str, dict[str, Served]] = {}  # By app, and by root agent.
        stores = {}
        for runner in runners:
            self._runners.setdefault(runner.app_name, {})[runner.agent.name] = runner
            stores[runner.session_service.store.location] = runner.session_service
        if len(stores) != 1:
            raise UsageError(
                f"A scheduler serves one store, and its runners have {len(stores)}. Give it one or "
                "more runners with the same session_service."
            )
        (self._service,) = stores.values()
        self._store = self._service.store
        self._turns = deque(self._runners)  # The apps, from the one that is served next.
        self._tasks: dict[RunTask, str] = {}  # Each with its session's uid.
        self._not_before: dict[str, float] = {}  # By uid, for sessions that could not be advanced.
        self._polling: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Advance every session that is due, until `drain`. If cancelled, it first does `stop`."""
        if self.is_draining:
            return
        polling = self._polling = asyncio.create_task(self._poll())
        try:
            await asyncio.wait([polling])
        except asyncio.CancelledError:
            await self.stop()
            await asyncio.wait([polling])
            raise
        if not polling.cancelled():
            polling.result()

    async def advance(self, app_name: str, session_id: str) -> float | None:
        """Do all that is due in the session, and return when to call again, if ever.

        The time is in seconds since the epoch, by the store's clock. A run's failure is stored and
        logged, not raised. If this is cancelled, the run is interrupted and is due again.
        """
        while header := await self._store.header(app_name, session_id):
            now = await self._store.now()
            if header.due is None or header.due > now:
                return header.due
            if header.status == "running" or not (task := self.start(header)):
                return now + RETRY
            try:
                await asyncio.wait([task.task])
            except asyncio.CancelledError:
                await task.interrupt(**CLOSING)
                raise
            if _report(header, task):
                return now + RETRY
        return None

    def start(self, header: Header, deps: Any = None) -> RunTask | None:
        """Begin one piece of the session's work in the background, if this scheduler serves it.

        The task raises `SessionBusy` if the session is held, and `NothingRun` if no run goes on.
        """
        if self.is_draining or (runner := self.runner_for(header)) is None:
            return None
        task = runner._due_task(header, self._deps if deps is None else deps)
        task.start_in_background()
        self._tasks[task] = header.uid
        task.task.add_done_callback(lambda _: self._tasks.pop(task))
        return task

    def runner_for(self, header: Header) -> Served | None:
        """The runner that does the session's work, if this scheduler serves it."""
        runners = self._runners.get(header.app_name, {})
        return runners.get(header.due_for) if header.due_for else next(iter(runners.values()), None)

    def passes_over(self, header: Header) -> bool:
        """Whether `run` leaves the session to those who call `start`."""
        return False

    async def due(self, limit: int) -> list[Header]:
        """Up to `limit` sessions of each app that are due, and that nobody holds."""
        apps = self._runners.items()
        return [h for app, agents in apps for h in await self._store.due(app, list(agents), limit)]

    @property
    def running(self) -> int:
        """How many runs it has under way."""
        return len(self._tasks)

    def drain(self) -> None:
        """Start nothing more, and stop each run before its next effect. Such runs are due again."""
        self.is_draining = True
        self.stop_polling()
        for task in self._tasks.copy():
            task.drain(**CLOSING)

    def stop_polling(self) -> None:
        """Have `run` return, from any thread. The runs under way go on."""
        if self._polling:
            with suppress(RuntimeError):  # The loop has closed.
                self._polling.get_loop().call_soon_threadsafe(self._polling.cancel)

    async def stop(self, grace: float = 0) -> None:
        """Drain, give work under way `grace` seconds to end, and then interrupt what is left."""
        self.drain()
        deadline = monotonic() + grace
        while self._tasks and monotonic() < deadline:  # noqa: ASYNC110  They may be on other loops.
            await asyncio.sleep(0.02)
        await asyncio.gather(*[LocalJob(task).stop(**CLOSING) for task in self._tasks.copy()])

    async def _poll(self) -> None:
        look, is_away, is_new = asyncio.Event(), False, True
        async with AsyncExitStack() as stack:
            for app_name in self._runners:
                await stack.enter_async_context(woken(self._store, app_name, APP, look))
            while True:
                look.clear()
                try:
                    if is_new:
                        await adopt_requests(self._service)
                        is_new = False
                    await self._start_due(look)
                except StoreError as error:
                    if not is_away:
                        logger.error("No work can be found until the store is back: %s", error)
                    is_away = True
                else:
                    if is_away:
                        logger.info("The store is back.")
                    is_away = False
                with suppress(TimeoutError):
                    async with asyncio.timeout(clock.pause(POLL)):
                        await look.wait()

    async def _start_due(self, look: asyncio.Event) -> None:
        self._not_before = {uid: t for uid, t in self._not_before.items() if t > monotonic()}
        if (free := self.max_runs - len(self._tasks)) <= 0:
            return
        # A session is listed until its task has the lease, so those that are passed over take room.
        starting = sum(not task.has_begun for task in self._tasks.copy())
        limit = free + starting + len(self._not_before)
        passed_over = {*self._tasks.values(), *self._not_before}
        queues: dict[str, deque[Header]] = {}
        for header in await self.due(limit):
            if not (header.uid in passed_over or self.passes_over(header)):
                queues.setdefault(header.app_name, deque()).append(header)
        # Apps take turns, from one look to the next too, so that no backlog starves the others.
        while queues and len(self._tasks) < self.max_runs:
            self._turns.rotate(-1)
            if queue := queues.get(app_name := self._turns[-1]):
                if task := self.start(header := queue.popleft()):
                    self._follow(header, task, look)
                if not queue:
                    del queues[app_name]

    def _follow(self, header: Header, task: RunTask, look: asyncio.Event) -> None:
        def ended(_: object) -> None:
            look.set()
            try:
                if _report(header, task):
                    self._not_before[header.uid] = monotonic() + clock.pause(POLL)
            except BaseException as error:
                self._not_before[header.uid] = monotonic() + AFTER_FAILURE
                cause = None if isinstance(error, RetinueError) else error
                message = "Session %r could not be advanced, and will be tried again: %s"
                logger.error(message, header.id, error, exc_info=cause)

        task.task.add_done_callback(ended)


async def until_reached(work: Callable[[], Awaitable[object]], stopped: asyncio.Event) -> bool:
    """Do `work`, again and again while it raises `StoreError`. False if `stopped` came first."""
    told = ""
    while not stopped.is_set():
        try:
            await work()
        except StoreError as error:
            if told != (told := str(error)):
                logger.error("No work can be taken for now, and the worker waits: %s", error)
            with suppress(TimeoutError):
                await asyncio.wait_for(stopped.wait(), RETRY)
        else:
            return True
    return False


def found_held(task: RunTask) -> bool:
    """Whether `task`, which has ended, found its session held. Raises what no run has stored."""
    try:
        task.task.result()
    except (NothingRun, RunCancelled):
        pass
    except RetinueError as error:
        if error.result is None and isinstance(error, SessionError):  # Held, or deleted.
            return isinstance(error, SessionBusy)
        if error.result is None or isinstance(error, StoreError):
            raise
    return False


def _report(header: Header, task: RunTask) -> bool:
    """As `found_held`, and log how the task's run stopped."""
    is_held = found_held(task)
    error = task.task.exception()
    result = getattr(error, "result", None) if error else task.task.result()
    if result and result.status == "failed":
        cause = error.__cause__ if isinstance(error, AgentError) else None
        logger.warning("Run %r of session %r: %s", result.run_id, header.id, error, exc_info=cause)
    elif result:
        logger.info("Run %r of session %r: %s", result.run_id, header.id, result.status)
    return is_held
