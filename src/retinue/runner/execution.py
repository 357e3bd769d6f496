"""The one loop: hold the session, run the root against the journal, record how it stopped."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from retinue.kernel import (
    BranchState,
    Event,
    Frame,
    Halt,
    RetinueError,
    RunCancelled,
    RunContext,
    RunStop,
    Status,
    StoreError,
    as_agent_error,
    fix_surrogates,
)
from retinue.kernel.engine import calls
from retinue.runner.result import RunResult, result_of
from retinue.sessions.hold import Hold
from retinue.sessions.news import Announcer
from retinue.sessions.reading import published

if TYPE_CHECKING:
    from retinue.runner.runner import Runner
    from retinue.sessions.store import Header


_ENDED = RunCancelled("The run has ended.")


class Execution:
    """One call of `run` or `resume`, in a task of its own so that it always ends in order."""

    def __init__(
        self,
        runner: Runner,
        find: Callable[[], Awaitable[Header]],
        prepare: Callable[[Hold], Awaitable[None]],
        deps: Any,
    ) -> None:
        self._runner = runner
        self._find = find
        self._prepare = prepare
        self._deps = deps
        self._run: RunContext | None = None
        self._stopped: tuple[Status, RetinueError] | None = None
        self._cancellable = False
        self._begun: asyncio.Future[tuple[str, str]] | None = None

    def start(self, listener: Callable[[Event], None] | None = None) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._ended = loop.create_future()
        self.task = loop.create_task(self._main(listener))
        self.task.add_done_callback(self._end)  # In case it is cancelled before its first step.

    async def wait(self) -> RunResult:
        try:
            await self._ended
        except asyncio.CancelledError:
            await self.interrupt()
            raise
        return self.task.result()

    async def submit(self) -> tuple[str, str]:
        """Start, and wait only until the run has begun. Returns its session's id and its own."""
        self._begun = asyncio.get_running_loop().create_future()
        self.start()
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            either: list[asyncio.Future[Any]] = [self._begun, self.task]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.interrupt()
            raise
        if not self._begun.done():
            self.task.result()
        return self._begun.result()

    async def interrupt(self, reason: str = "") -> None:
        """Stop the tree and wait until nothing of it is left. The run can still be resumed."""
        reason = reason or "The run was interrupted. It can be resumed."
        self._stop("interrupted", RunCancelled(reason))
        while not self.task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([self.task])
        if not self.task.cancelled():
            self.task.exception()  # Seen, so asyncio does not log it.

    def _stop(self, status: Status, error: RetinueError) -> None:
        if self._stopped is None:
            self._stopped = status, error
            if self._run is not None:
                self._run.halt(error)
            if self._cancellable:
                self.task.cancel()

    def _on_cancel(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            error = RunCancelled("The run was cancelled.")
            self._loop.call_soon_threadsafe(self._stop, "cancelled", error)

    async def _main(self, listener: Callable[[Event], None] | None) -> RunResult:
        if not hasattr(self, "task"):  # An eager task factory runs this inside `start`.
            await asyncio.sleep(0)
        self.task.remove_done_callback(self._end)
        service, on_cancel = self._runner.session_service, self._on_cancel
        try:
            if self._stopped:
                raise self._stopped[1]
            self._cancellable = True
            async with service.holds.take(await self._find(), service.wait, on_cancel) as hold:
                self._cancellable = False
                await self._prepare(hold)
                if self._begun is None:
                    return await self._drive(hold, listener)
                announcer = Announcer(hold)
                self._begun.set_result((hold.session_id, announcer.run_id))
                try:
                    return await self._drive(hold, announcer.hear)
                finally:
                    await announcer.close()
        except asyncio.CancelledError:
            if self._stopped is None:
                raise
            raise self._stopped[1] from None
        finally:
            self._cancellable = False
            self._end()

    def _end(self, _: object = None) -> None:
        if not self._ended.done():
            self._ended.set_result(None)

    async def _drive(self, hold: Hold, listener: Callable[[Event], None] | None) -> RunResult:
        run = self._run = RunContext.begin(self._runner.setup, hold, self._deps, listener)
        if run.turn.over:
            return _result(run, hold, "ok")
        journal, place, model = hold.journal, self._runner.setup.place, run.setup.model
        scope, said = BranchState(journal.values, shared=True), journal.messages.copy()
        root = Frame(run, None, "", "", place, scope, said, said[-1], model, self.task)  # type: ignore[arg-type]
        root.parent = root
        status, error = await self._walk(run, root)
        run.halt(_ENDED)
        del root.parent  # A cycle would keep the whole run until the collector came.
        seconds = int((monotonic() - run.began) * 1000) / 1000
        if status == "ok":
            hold.append(RunStop(status, seconds, root.effects))
        else:
            own = journal.unrecorded(root.scope)
            reason = fix_surrogates(str(error or ""))
            hold.append(RunStop(status, seconds, [*own], reason))
        if run.turn.over and (writes := run.turn.start.writes + root.scope.changes):
            hold.publish = published(writes, root.scope.values)
        hold.last = True
        try:
            await hold.commit()
        except StoreError as failure:
            status, error = "failed", StoreError(failure.message)
            error.__cause__ = failure.__cause__
        if error is None or isinstance(error, RetinueError):
            result = _result(run, hold, "cancelled" if status == "interrupted" else status, root)
            if error is None:
                return result
            error.result, result.error = result, str(error)
        raise error

    async def _walk(self, run: RunContext, root: Frame) -> tuple[Status, BaseException | None]:
        """Run the tree, and say how it stopped."""
        limits, timer = run.limits, None
        if limits.seconds is not None:
            late = limits.exceeded("seconds", (), (self._runner.agent.name,))
            timer = run.loop.call_later(
                run.began + limits.seconds - monotonic(), self._stop, "failed", late
            )
        try:
            if self._stopped:
                return self._stopped
            self._cancellable = True
            await calls.call(root, self._runner.agent, None)
            return "ok", None
        except Halt as halt:
            error = halt.error or (run.stop.error if run.stop else None)
            return self._stopped or ("failed" if error else "paused", error)
        except Exception as error:
            failed = run.stop.error if run.stop else as_agent_error(error, (root.place.agent.name,))
            return self._stopped or ("failed", failed)
        except BaseException as error:
            if isinstance(error, SystemExit) and self._begun:  # One job must not end a server.
                return self._stopped or ("failed", as_agent_error(error, (root.place.agent.name,)))
            return self._stopped or ("interrupted", error)
        finally:
            self._cancellable = False
            self.task.uncancel()
            if timer is not None:
                timer.cancel()


def _result(run: RunContext, hold: Hold, status: str, root: Frame | None = None) -> RunResult:
    outcome = (root.scope, root.messages) if root and status == "ok" else None
    result = result_of(hold.journal, hold.session_id, status, run.agents, outcome)
    result._source.log = run.log
    return result
