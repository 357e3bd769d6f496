"""One call of `run` or `resume`: take the session, run the call tree, and record how it stopped."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from retinue.kernel import (
    SHUTDOWN,
    BadEdit,
    CallTree,
    Decided,
    Event,
    RetinueError,
    RunCancelled,
    RunLog,
    RunSettings,
    RunStop,
    SessionBusy,
    StateConflict,
    StoreError,
    Suspend,
    as_agent_error,
)
from retinue.runner.advance import stop_asked_for, take_decisions
from retinue.runner.background import pass_on_end, with_tasks
from retinue.runner.closing import Closing
from retinue.runner.collector import pacer
from retinue.runner.lifecycle import CANCELLED, INTERRUPTED
from retinue.runner.override import overridden
from retinue.runner.result import RunResult, result_of
from retinue.runner.settings import DepsFactory
from retinue.sessions import Header, SessionService
from retinue.sessions.items import wake
from retinue.sessions.locks import Find, busy
from retinue.sessions.notifications import Publisher
from retinue.sessions.tasks import comes_of_task, parent_of
from retinue.sessions.writer import SessionWriter

Listener = Callable[[Event], None] | None
Prepare = Callable[[SessionWriter], Awaitable[None]]
HandOver = Callable[[Header, Callable[[str, str], None], Listener], Awaitable[RunResult | None]]


class RunTask:
    """A run in a task of its own, so that it ends in order whatever happens to its caller.

    `find` gives the session, and `prepare` records the start of a run, or its resumption.
    Work from the inbox has an `admit`, which comes first and may find that there is none.
    """

    def __init__(
        self,
        settings: RunSettings,
        service: SessionService,
        find: Find,
        prepare: Prepare,
        deps: Any,
        deps_factory: DepsFactory | None = None,
    ) -> None:
        self._settings = settings
        self._service = service
        self._find = find
        self._prepare = prepare
        self._deps = deps
        self._deps_factory = deps_factory if deps is None else None
        self.admit: Callable[[SessionWriter], Awaitable[str | None]] | None = None
        self.item_id: str | None = None  # The item of the inbox that `admit` chose.
        self.hand_over: HandOver | None = None  # Tried whenever the session is found held.
        self.names: tuple[str, str, str] | None = None  # The app, user and id that `find` seeks.
        self.patience = service.wait  # The seconds for which it waits for the session's lease.
        self.stop: RunStop | None = None  # How the run stopped, once that is stored.
        self.may_start_tasks = False
        self.do_task: Callable[[Header, Any], object] | None = None  # Given a task and the deps.
        self._is_flagged = False
        self._tree: CallTree | None = None
        self._stopped: RetinueError | None = None
        self._draining: RetinueError | None = None
        self._cancellable = False
        self._begun: asyncio.Future[tuple[str, str]] | None = None

    def start(self, listener: Listener = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._ended = self._loop.create_future()
        self.task = self._loop.create_task(self._main(listener))
        self.task.add_done_callback(self._end)
        pacer.count(1)

    def start_in_background(self) -> asyncio.Future[tuple[str, str]]:
        """Start, and publish the run's events. The future has the session's id and the run's."""
        self._begun = asyncio.get_running_loop().create_future()
        self.start()
        return self._begun

    @property
    def has_begun(self) -> bool:
        return bool(self._begun and self._begun.done())

    async def wait(self) -> RunResult:
        try:
            await self._ended
        except asyncio.CancelledError:
            await self.interrupt()
            raise
        return self.task.result()

    async def submit(self) -> tuple[str, str]:
        """Start, and wait only until the run has begun. Returns its session's id and its own."""
        begun = self.start_in_background()
        try:
            either: list[asyncio.Future[Any]] = [begun, self.task]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.interrupt()
            raise
        if not begun.done():
            self.task.result()
        return begun.result()

    async def interrupt(self, reason: str = "", code: str = "interrupted") -> None:
        """Stop the tree and wait until nothing of it is left. The run can still be resumed."""
        self._stop(RunCancelled(reason or INTERRUPTED, code=code))
        while not self.task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([self.task])

    def drain(self, reason: str = "", code: str = "interrupted") -> None:
        """Interrupt the run when it is next about to start an effect. Work under way goes on."""
        self._draining = RunCancelled(reason or INTERRUPTED, code=code)
        if self._tree is not None:
            self._tree.drain(self._draining)

    def _stop(self, error: RetinueError) -> None:
        if self._stopped is None:
            self._stopped = error
            if self._tree is not None:
                self._tree.abort(error)
            if self._cancellable:
                self.task.cancel()

    def _on_cancel(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._stop_as_flagged)

    def _stop_as_flagged(self) -> None:
        self._is_flagged = self._stopped is None
        # Before its run has begun, queued work may have been flagged for the run before it.
        if self.admit and not self.has_begun:
            self._stop(RunCancelled(INTERRUPTED, code=SHUTDOWN))
        else:
            self._stop(RunCancelled(CANCELLED))

    def _end(self, task: asyncio.Task[RunResult]) -> None:
        pacer.count(-1)
        if not task.cancelled():
            task.exception()  # Retrieved, so that asyncio does not log it.
        self._wake_caller()

    def _wake_caller(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)

    async def _main(self, listener: Listener) -> RunResult:
        if not hasattr(self, "task"):  # An eager task factory runs this inside `start`.
            await asyncio.sleep(0)
        try:
            if self._stopped:
                raise self._stopped
            self._cancellable = True
            known = self._service.locks.recall(*self.names) if self.names else None
            header, find = (known, self._find) if known else (await self._find(), None)
            give_up = monotonic() + self._service.wait
            while True:
                try:
                    return await self._hold(header, find, listener)
                except SessionBusy as error:
                    if self.hand_over is None or error.result is not None:
                        raise
                if result := await self.hand_over(header, self._note_begun, listener):
                    return result
                if monotonic() >= give_up:
                    raise busy(header.id, self._service.wait)
        except asyncio.CancelledError:
            if self._stopped is None:
                raise
            raise self._stopped from None
        finally:
            self._cancellable = False
            self._wake_caller()  # One turn of the loop before the task's callback would.

    async def _hold(self, header: Header, find: Find | None, listener: Listener) -> RunResult:
        service, writer = self._service, None
        try:
            async with service.locks.writer(header, self.patience, self._on_cancel, find) as writer:
                if self.admit:
                    self.item_id = await self.admit(writer)
                if self._deps_factory:  # If it fails, no message or decision has been used up.
                    made = self._deps_factory(writer.user_id, parent_of(header.id) or header.id)
                    self._deps = await made if inspect.isawaitable(made) else made
                self._cancellable = False
                settings = overridden(self._settings, writer)
                writer.unannounced = None if self._begun is None else {}
                await self._prepare(writer)
                if self._begun is None:
                    return await self._drive(settings, writer, listener)
                publisher = Publisher(writer)
                self._note_begun(writer.session_id, publisher.run_id)
                try:
                    return await self._drive(settings, writer, publisher.hear)
                finally:
                    await publisher.close()
        finally:
            if self.admit and writer:
                self._cancellable = False
                await wake(service.store, header.app_name, header.id)

    def _note_begun(self, session_id: str, run_id: str) -> None:
        if self._begun is not None:
            self._begun.set_result((session_id, run_id))

    async def _drive(
        self, settings: RunSettings, writer: SessionWriter, listener: Listener
    ) -> RunResult:
        journal, run = writer.journal, writer.journal.run
        assert run is not None
        if run.over:
            return result_of(journal, run.status, settings.agents)
        has_tasks = self.may_start_tasks or (run.start.queued and comes_of_task(run.start))
        if has_tasks:
            # An interceptor may be gone by the time that a task begins, and must see all of it.
            begin = self._begin_task if settings is self._settings else None
            settings = with_tasks(settings, self._service, writer, begin)
        decide = partial(take_decisions, writer, settings.agents)
        tree = self._tree = CallTree(settings, writer, self._deps, listener, decide)
        if writer.inbox.may_have_items and (asked := await stop_asked_for(writer)):
            self._stop(asked)
        error = await self._run(tree, settings.root.agent.name, run.seconds)
        if self._is_flagged and error is not None:
            writer.inbox.note_missed()
            error = await stop_asked_for(writer) or error
        if error is None:
            error = await _publish(tree, writer)
        if has_tasks:
            try:
                await pass_on_end(writer, error)
            except StoreError as failure:  # The run is due again, and then passes it on.
                error = RunCancelled(failure.message, code=SHUTDOWN)
        status = tree.stop(error)
        outcome = tree.outcome() if status == "ok" else journal.outcome()
        closing = None
        if error is None:
            writer.end_run({})
        elif run.over:
            closing = Closing(writer)
        else:
            writer.erase_amended()
        writer.last, writer.conversation = not closing, outcome[1]
        try:
            await writer.commit()
            self.stop = run.stop
            if closing:
                await closing.report()
        except StoreError as failure:
            status, error = "failed", StoreError(failure.message)
            error.__cause__ = failure.__cause__
        if not isinstance(error, RetinueError | Suspend | None):
            raise error
        status = "cancelled" if status == "interrupted" else status
        result = result_of(journal, status, tree.agents, outcome, tree.events)
        if isinstance(error, RetinueError) and status != "blocked" and not _is_anothers(error, run):
            error.result, result.error, result.error_code = result, str(error), error.code
            raise error
        return result

    def _begin_task(self, task: Header) -> None:
        if self.do_task and self._begun is None:  # Else a scheduler may be minding its own slots.
            self.do_task(task, self._deps)

    async def _run(self, tree: CallTree, root: str, seconds_used: float) -> BaseException | None:
        """Run the tree within its limit of time, and return what stopped it."""
        if self._stopped:
            return self._stopped
        if self._draining:
            tree.drain(self._draining)
        timer, seconds = None, tree.limits.seconds
        if seconds is not None:
            late = tree.limits.exceeded("seconds", (), (root,))
            timer = self._loop.call_later(seconds - seconds_used, self._stop, late)
        self._cancellable = True
        error = await tree.run()
        self._cancellable = False
        self.task.uncancel()
        if timer is not None:
            timer.cancel()
        if isinstance(error, SystemExit) and self._begun:  # One job must not end a server.
            error = as_agent_error(error, (root,))
        return error and (self._stopped or error)


def _is_anothers(error: RetinueError, run: RunLog) -> bool:
    """Whether `error` is about an edit that was sent to the live run, whose sender gets it."""
    if not isinstance(error, BadEdit):
        return False
    decided = [r for r in run.records if type(r) is Decided and r.source == "person"]
    return bool(decided[-1].request_id)  # Only a decision that reached a live run has one.


async def _publish(tree: CallTree, writer: SessionWriter) -> RetinueError | None:
    """Publish the shared keys of a run whose root has replied. Returns what kept it from that."""
    run = writer.journal.run
    assert run is not None
    try:
        if changes := tree.shared_changes():
            await writer.settle(changes)
    except StoreError as error:
        return error
    if not (run.settled and run.settled.conflicts):
        return None
    key = run.settled.conflicts[0]
    return StateConflict(
        f"This run read {key!r} and changed it, and meanwhile another session changed the same "
        "part. So none of this run's user: and app: keys was stored. Count with state.add, which "
        "never conflicts, or within one run combine writes with reducers=. To try again, send a "
        "new message, since a resume would replay the same change.",
        key=key,
    )
