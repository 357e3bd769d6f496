"""One place in the call tree. Every call, branch and step is recorded and replayed here."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from retinue.kernel.errors import AgentError, Denied, Halt, ReplayMismatch, RetinueError, UsageError
from retinue.kernel.messages import Actions, Message
from retinue.kernel.records import Done, Effect, Failure, Write, child_key

if TYPE_CHECKING:
    from retinue.kernel.agent import BaseAgent
    from retinue.kernel.events import Event
    from retinue.kernel.model import ModelChoice
    from retinue.kernel.run import Run
    from retinue.kernel.scope import Scope
    from retinue.kernel.state import State

ONE_AT_A_TIME = (
    "A context runs one verb at a time, so that replay finds the same order. "
    "Use ctx.parallel, not asyncio.gather, and use no verb inside a step."
)
ENDED = "This context has ended. Do not keep it beyond the agent or tool that it was given to."


class Place:
    """Where an agent stands. Its steps and branches stand there too."""

    __slots__ = ("agent", "catching", "depth", "lineage", "message", "model", "path")

    def __init__(
        self,
        lineage: tuple[BaseAgent, ...],  # From the head of its transfer group down to itself.
        path: tuple[str, ...],
        message: str,
        depth: int,
        model: ModelChoice | None,
        catching: bool,  # Whether an ancestor within the delegation catches an escalation.
    ) -> None:
        self.agent = lineage[-1]
        self.lineage = lineage
        self.path = path
        self.message = message
        self.depth = depth
        self.model = model
        self.catching = catching


class Frame:
    # Defaults live on the class, since most frames never change them.
    what = ""
    count = 0  # How many children it has had.
    began = 0
    private = False
    branch = False
    types: Any = None
    edited: tuple[str, ...] = ()
    state: State | None = None
    actions: Actions | None = None
    busy: str | None = None  # Why no verb may start now.
    verb_task: asyncio.Task[Any] | None = None
    halt: BaseException | None = None  # Once raised here, it is raised again whatever caught it.
    unsettled: tuple[Done, ...] = ()  # Failures below that are not yet known to be handled.
    waiting = False  # A branch paused beside one that failed.

    def __init__(
        self,
        run: Run,
        parent: Frame | None,
        key: str,
        place: Place,
        scope: Scope,
        messages: list[Message],
    ) -> None:
        self.run = run
        self.parent = parent or self
        self.key = key
        self.place = place
        self.scope = scope
        self.messages = messages
        self.effects: list[Effect] = []
        self.task = parent.verb_task if parent else asyncio.current_task()

    def child(self) -> Frame:
        number = self.count
        self.count += 1
        self.effects.append(number)
        key = child_key(self.key, number)
        return Frame(self.run, self, key, self.place, self.scope, self.messages)

    def write(self, write: Write) -> None:
        if self.busy is ENDED:
            raise UsageError(ENDED)
        self.scope.apply(write)
        self.effects.append(write)

    def say(self, message: Message) -> None:
        if self.busy is ENDED:
            raise UsageError(ENDED)
        self.messages.append(message)
        self.effects.append(message)

    def emit(self, event: Event) -> None:
        event.agent, event.path, event.key = self.place.agent.name, self.place.path, self.key
        self.run.publish(event)

    def begin_verb(self) -> None:
        if self.busy:
            raise UsageError(self.busy)
        run = self.run
        if run.limits.seconds is not None and monotonic() - run.began > run.limits.seconds:
            run.halt(run.limits.exceeded("seconds", run.turn.trail, self.place.path))
        self.halt = self.halt or run.stop
        self.settle()
        self.busy, self.verb_task = ONE_AT_A_TIME, asyncio.current_task()

    def end_verb(self) -> None:
        if self.busy is not ENDED:
            self.busy = None

    def settle(self) -> None:
        """This frame's code goes on, so the failures that it saw count as handled."""
        if self.halt:
            raise self.halt
        if self.unsettled:
            for record in self.unsettled:
                self.run.append(record)
            self.unsettled = ()
        if self.waiting:
            self.halt = Halt()
            raise self.halt
        if self.state is not None:
            self.state.flush()

    def expect(self, what: str) -> None:
        """Name what the code asks for here, and check it against the journal."""
        self.what = what
        recorded = self.run.turn.seen.get(self.key, what)
        if recorded != what:
            raise self.mismatch(recorded, what)

    def mismatch(self, recorded: str, asked: str) -> Halt:
        detail = " (its arguments differ)" if recorded.split("#")[0] == asked.split("#")[0] else ""
        error = ReplayMismatch(
            f"At {self.key or 'the root'} the journal holds `{recorded}`, but the code now asks "
            f"for `{asked}`{detail}. Either the code changed, or it is not deterministic between "
            "verbs. Resume with the code that began the run, or cancel the run.",
            path=self.place.path,
        )
        return self.run.halt(error)

    async def perform(self, work: Callable[[Frame], Awaitable[Any]]) -> Done:
        """The record of this frame: from the journal if it is there, else by doing `work`."""
        run = self.run
        if run.resumed and (done := run.turn.done.get(self.key)):
            return self._replay(done)
        self.began = run.now()
        try:
            # Work that never waits must still let a stream's reader and other tasks have a turn.
            run.frames += 1
            if run.listener or not run.frames % 256 or self.task is not self.parent.task:
                await asyncio.sleep(0)
            result = await work(self)
            if self.busy:
                raise UsageError("A verb was left running. Await each verb where it is used.")
            self.settle()
            if run.resumed and (left := run.turn.seen.get(child_key(self.key, self.count))):
                raise self.mismatch(left, "nothing more")
            self.busy = ENDED
            done = self._record(result)
            run.append(done)
            await run.commit()
            if run.stop:
                raise run.stop
        except BaseException as error:
            passed_up = await self._fail(error)
            if passed_up is error:
                raise
            raise passed_up from passed_up.__cause__
        return done

    def _replay(self, done: Done) -> Done:
        self.run.turn.apply(done.key, done.effects, self.scope, self.messages)
        if failure := done.failure:
            if failure.timed_out:
                raise TimeoutError
            raise _error(failure.message, failure.type_name, failure.path)
        return done

    async def _fail(self, error: BaseException) -> BaseException:
        """Hand `error` to the parent, with the records to store if the parent handles it."""
        if self.busy is ONE_AT_A_TIME and self.verb_task and self.verb_task is not self.task:
            self.verb_task.cancel()  # A verb that was started in a task of its own.
            await asyncio.wait([self.verb_task])
        if self.state is not None:
            with suppress(RetinueError):
                self.state.flush()
        self.busy = ENDED
        parent, error = self.parent, self.halt or error
        cancelled = isinstance(error, asyncio.CancelledError)
        if not (isinstance(error, Exception) or (cancelled and not self.run.stop)):
            parent.halt = parent.halt or error
            return error
        # The run goes on, so a cancellation is the caller's own timeout, or else a stray.
        timed_out = cancelled and bool(self.task and self.task.cancelling())
        failed = as_agent_error(error, self.place.path)
        parent.unsettled += self.unsettled
        if self.waiting:
            parent.waiting = True
        else:
            self.report(Failure(failed.type_name, failed.message, failed.path, timed_out))
        return error if timed_out else failed

    def report(self, failure: Failure) -> None:
        """Have `failure` stored if the parent handles it.

        It replaces a result that a timeout overtook during its commit, which the parent never saw.
        """
        self.parent.unsettled += (self._record(None).replace(failure=failure),)

    def _record(self, result: Any) -> Done:
        return Done(
            self.key,
            self.what,
            result,
            self.effects,
            self.private,
            self.actions,
            self.types,
            self.edited,
            None,
            self.began,
            self.run.now(),
        )


def as_agent_error(error: BaseException, path: tuple[str, ...]) -> AgentError:
    """`error` as a caller sees it. One from further down keeps its deeper path."""
    if isinstance(error, AgentError) and error.path:
        return error
    text = error.message if isinstance(error, AgentError) else str(error)
    text = text.encode(errors="replace").decode()
    failed = _error(text, type(error).__name__, path)
    failed.__cause__ = error
    return failed


def _error(message: str, type_name: str, path: tuple[str, ...]) -> AgentError:
    kind = Denied if type_name == "Denied" else AgentError
    return kind(message, type_name=type_name, path=path)
