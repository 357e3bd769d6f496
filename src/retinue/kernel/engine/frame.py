"""One place in the call tree. Every call, branch and step is recorded and replayed here."""

from __future__ import annotations

import asyncio
from asyncio import current_task
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic, monotonic_ns
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct

from retinue.kernel.engine.state import State
from retinue.kernel.journal.records import Done, Effect, Failure, Write, child_key
from retinue.kernel.types.errors import (
    AgentError,
    Denied,
    Halt,
    ReplayMismatch,
    RetinueError,
    UsageError,
)
from retinue.kernel.types.messages import Actions, Message

if TYPE_CHECKING:
    from retinue.kernel.agent import BaseAgent
    from retinue.kernel.engine.model import ModelChoice
    from retinue.kernel.engine.run import RunContext
    from retinue.kernel.journal.state import BranchState
    from retinue.kernel.types.events import Event

T = TypeVar("T")

ONE_AT_A_TIME = (
    "A context runs one verb at a time, so that replay finds the same order. "
    "Use ctx.parallel, not asyncio.gather, and use no verb inside a step."
)
ENDED = "This context has ended. Do not keep it beyond the agent or tool that it was given to."


class AgentNode(Struct, eq=False):
    """Where an agent stands. Its steps and branches stand there too. It holds no run's data."""

    agent: BaseAgent
    lineage: tuple[BaseAgent, ...] = ()  # From the head of its transfer group down to itself.
    path: tuple[str, ...] = ()
    depth: int = 0
    catching: bool = False  # Whether an ancestor within the delegation catches an escalation.
    above: tuple[str, ...] = ()  # The names in `lineage` before its own.
    sticky: bool = False  # Whether its group's next turn starts where this one ends.
    filtered: bool = False  # Whether any agent on its path has filters.
    what: str = ""
    joined: dict[int, AgentNode] = {}  # Those of the system's agents that it has called, by id.

    def below(self, lineage: tuple[BaseAgent, ...], delegated: bool) -> AgentNode:
        agent, names = lineage[-1], tuple([member.name for member in lineage])
        catching = self.catching or (self.agent.catches_escalation and self.depth > 0)
        return AgentNode(
            agent,
            lineage,
            self.path + names,
            self.depth + 1,
            catching and not delegated,
            names[:-1],
            lineage[0].next_turn == "last_agent" and not delegated,
            self.filtered or any(member.filters for member in lineage),
            f"call {agent.name}",
        )


class Frame(Struct, eq=False):
    run: RunContext
    parent: Frame  # The root is its own.
    key: str
    what: str
    place: AgentNode
    scope: BranchState
    messages: list[Message]
    message: Message  # The one being answered: the user's, or a delegated one.
    model: ModelChoice | None
    task: asyncio.Task[Any] | None
    branch: bool = False
    effects: list[Effect] = []
    count: int = 0  # How many children it has had.
    private: bool = False
    hurried: bool = False  # Its caller commits at once, so its own record need not be.
    types: Any = None
    edited: tuple[str, ...] = ()
    lent: dict[str, tuple[Any, Any]] | None = None  # State that may be changed in place.
    actions: Actions | None = None
    busy: str | None = None  # Why no verb may start now.
    verb_task: asyncio.Task[Any] | None = None
    halt: BaseException | None = None  # Once raised here, it is raised again whatever caught it.
    unsettled: tuple[Done, ...] = ()  # Failures below that are not yet known to be handled.
    waiting: bool = False  # A branch paused beside one that failed.

    def __repr__(self) -> str:
        return f"Frame({self.key!r}, {self.what!r})"

    def verb(self, what: str, place: AgentNode) -> Frame:
        """Begin a verb that has one frame, and return that. Performing it ends the verb."""
        run, number = self.run, self.count
        if self.busy or run.watchful or self.halt or self.unsettled or self.waiting or self.lent:
            self.check(what)
        self.busy, self.count = ONE_AT_A_TIME, number + 1
        self.verb_task = task = current_task(run.loop)
        if task is not self.task:
            run.stride = 0  # If another verb was started beside it, that one must find this busy.
        self.effects.append(number)
        key = f"{self.key}.{number}" if self.key else f"{number}"
        return Frame(
            run, self, key, what, place, self.scope, self.messages, self.message, self.model, task
        )

    def fork(self, what: str, scope: BranchState) -> Frame:
        """The next frame of the `parallel` that is under way."""
        if self.run.replay:
            self._expect(what)
        key, said = child_key(self.key, self.count), self.messages.copy()
        self.effects.append(self.count)
        self.count += 1
        return Frame(
            self.run, self, key, what, self.place, scope, said, self.message, self.model, None, True
        )

    def check(self, what: str | None = None) -> None:
        """Raise whatever forbids a verb now. `what` is compared with the journal."""
        if self.busy:
            raise UsageError(self.busy)
        run = self.run
        if monotonic() - run.began > run.caps.seconds:
            run.halt(run.limits.exceeded("seconds", run.turn.trail, self.place.path))
        self.halt = self.halt or run.stop
        self.settle()
        if what is not None:
            self._expect(what)

    def _expect(self, what: str) -> None:
        key = child_key(self.key, self.count)
        if (recorded := self.run.replay.get(key, what)) != what:
            raise self.mismatch(recorded, what, key)

    def write(self, write: Write) -> None:
        if self.busy is ENDED:
            raise UsageError(ENDED)
        self.scope.apply(write)
        self.effects.append(write)

    def keep(self, key: str, output: Any) -> None:
        """Write an agent's output, which is plain already."""
        write = Write(key, output, "update" if key in self.scope.reducers else "set")
        self.scope.apply(write)
        self.effects.append(write)

    def say(self, message: Message) -> None:
        if self.busy is ENDED:
            raise UsageError(ENDED)
        self.messages.append(message)
        self.effects.append(message)

    def emit(self, event: Event) -> None:
        self.run.emit((event, self.place.path, self.key))

    def end_verb(self) -> None:
        if self.busy is not ENDED:
            self.busy = None

    def settle(self) -> None:
        """This frame's code goes on, so the failures that it saw count as handled."""
        if self.halt:
            raise self.halt
        if self.unsettled:
            for record in self.unsettled:
                self.run.turn.add(record)
            self.unsettled = ()
        if self.waiting:
            self.halt = Halt()
            raise self.halt
        if self.lent:
            State(self).flush()

    def mismatch(self, recorded: str, asked: str, key: str) -> Halt:
        detail = " (its arguments differ)" if recorded.split("#")[0] == asked.split("#")[0] else ""
        error = ReplayMismatch(
            f"At {key} the journal holds `{recorded}`, but the code now asks "
            f"for `{asked}`{detail}. Either the code changed, or it is not deterministic between "
            "verbs. Resume with the code that began the run, or cancel the run.",
            path=self.place.path,
        )
        return self.run.halt(error)

    async def perform(self, work: Callable[[Frame, T], Awaitable[Any]], given: T) -> Done:
        """The record of this frame: from the journal if it is there, else by doing `work`."""
        run = self.run
        if run.replay and (done := run.turn.done.get(self.key)):
            if not self.branch:
                self.parent.end_verb()
            return self._replay(done)
        began = monotonic_ns() // 1_000_000 - run.epoch
        try:
            # Work that never waits must still let a stream's reader and other tasks have a turn.
            run.stride = stride = run.stride - 1
            if stride < 0:
                await run.breathe()
            result = await work(self, given)
            if self.busy:
                raise UsageError("A verb was left running. Await each verb where it is used.")
            if self.halt or self.unsettled or self.waiting or self.lent:
                self.settle()
            if run.replay:
                if left := run.replay.get(child_key(self.key, self.count)):
                    raise self.mismatch(left, "nothing more", self.key)
                run.turn.tie(self.effects)
            self.busy = ENDED
            done = run.turn.done[self.key] = Done(
                self.key,
                self.what,
                result,
                tuple(self.effects),
                self.private,
                self.actions,
                self.types,
                self.edited,
                None,
                began,
                monotonic_ns() // 1_000_000 - run.epoch,
            )
            run.turn.store(done)
            if run.durable and not self.hurried:
                await run.commit()
            if run.stop:
                raise run.stop
        except BaseException as error:
            passed_up = await self._fail(error, began)
            if passed_up is error:
                raise
            raise passed_up from passed_up.__cause__
        finally:
            if not self.branch and self.parent.busy is not ENDED:
                self.parent.busy = None
        return done

    def _replay(self, done: Done) -> Done:
        self.run.turn.apply(done.key, done.effects, self.scope, self.messages)
        if failure := done.failure:
            if failure.timed_out:
                raise TimeoutError
            raise _error(failure.message, failure.type_name, failure.path)
        return done

    async def _fail(self, error: BaseException, began: int) -> BaseException:
        """Hand `error` to the parent, with the records to store if the parent handles it."""
        if self.busy is ONE_AT_A_TIME and self.verb_task and self.verb_task is not self.task:
            self.verb_task.cancel()  # A verb that was started in a task of its own.
            await asyncio.wait([self.verb_task])
        with suppress(RetinueError):
            State(self).flush()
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
            self.report(Failure(failed.type_name, failed.message, failed.path, timed_out), began)
        return error if timed_out else failed

    def report(self, failure: Failure, began: int = 0) -> None:
        """Have `failure` stored if the parent handles it.

        It replaces a result that a timeout overtook during its commit, which the parent never saw.
        """
        done = Done(self.key, self.what, None, tuple(self.effects), self.private, self.actions)
        ended = monotonic_ns() // 1_000_000 - self.run.epoch
        failed = done.replace(edited=self.edited, failure=failure, began=began, ended=ended)
        self.parent.unsettled += (failed,)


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
