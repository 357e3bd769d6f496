"""One position in the call tree. Every verb is recorded and replayed here."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from time import monotonic
from typing import Any

from msgspec import Struct

from retinue.kernel.engine.forks import Fork
from retinue.kernel.engine.node import AgentNode
from retinue.kernel.engine.run import RunContext
from retinue.kernel.interfaces import InvocationContext, Model, ModelChoice, Rule
from retinue.kernel.journal.changes import apply_done
from retinue.kernel.journal.records import (
    BLIND,
    Change,
    Discarded,
    Done,
    Exited,
    Operation,
    Patched,
    WarningRecord,
    Write,
    Wrote,
    child_key,
    key_order,
)
from retinue.kernel.journal.shared import SHARED
from retinue.kernel.journal.state import BranchState
from retinue.kernel.state import Read, State, checked
from retinue.kernel.types.errors import (
    Abort,
    BadEdit,
    Blocked,
    ReplayMismatch,
    RetinueError,
    RunCancelled,
    Suspend,
    UsageError,
)
from retinue.kernel.types.events import Event, StepStatus, Warned
from retinue.kernel.types.failure import Failure, as_agent_error
from retinue.kernel.types.frozen import same
from retinue.kernel.types.jsonable import fix_surrogates
from retinue.kernel.types.messages import Actions, Message
from retinue.kernel.types.pending import Wait

ONE_AT_A_TIME = (
    "A context runs one verb at a time, so that replay finds the same order. "
    "Use ctx.parallel, not asyncio.gather, and use no verb inside a step."
)
ENDED = "This context has ended. Do not keep it beyond the agent or tool that it was given to."


class Frame(Struct, eq=False, kw_only=True):
    """A verb under way. Its children are the verbs that its own code uses, numbered from 0."""

    run: RunContext
    parent: Frame | None
    key: str
    operation: Operation
    node: AgentNode
    task: asyncio.Task[Any] | None

    # What its code sees.
    state: BranchState
    messages: list[Message]
    message: Message  # The one being answered: the user's, or a delegated one.
    model: ModelChoice | None
    rules: list[Rule]
    fork: Fork | None = None  # The nearest parallel above it.
    reads: dict[str, Read] = {}
    has_lent: bool = False  # Its code has read a list or dict, which it may change in place.

    # What goes into its `Done` record.
    changes: list[Change] = []
    private: bool = False
    actions: Actions | None = None
    types: Any = None
    edited: tuple[str, ...] = ()
    unseen: bool = False

    # How far it has got.
    children: int = 0
    first_write: int = 0  # How many changes its branch's state had when it began.
    busy: str | None = None  # Why no verb may start now.
    verb_task: asyncio.Task[Any] | None = None  # The task of the verb under way.
    halt: BaseException | None = None  # Once raised here, it is raised again whatever caught it.
    failures: tuple[Done, ...] = ()  # Those of children, to record if this code handles them.
    pause_is_due: bool = False  # Something below awaits a decision, and an error overtook that.

    # For the model call or the effect that it makes.
    model_choice: ModelChoice | None = None
    model_asked: Model | None = None
    idempotency_key: str | None = None
    thread_runs_on: bool = False

    def __repr__(self) -> str:
        return f"Frame({self.key!r}, {self.operation})"

    def context(self) -> InvocationContext:
        return self.run.new_context(self)

    def upwards(self) -> Iterator[Frame]:
        """This frame, and then each one above it."""
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent

    def begin_verb(self) -> None:
        """Raise whatever forbids a verb now."""
        run = self.run
        if self.busy:
            raise UsageError(self.busy)
        if run.limits.seconds is not None and monotonic() - run.began > run.limits.seconds:
            run.exceeded("seconds", run.recent_agents(), self.node.path)
        if run.aborted:
            self.halt = self.halt or run.aborted
        self.go_on(before_verb=True)
        self.verb_task = asyncio.current_task(run.loop)

    def end_verb(self) -> None:
        if self.busy is not ENDED:
            self.busy = None

    def verb(self, operation: Operation, private: list[Message] | None = None) -> Frame:
        """The frame of the next verb, in this conversation or else in a `private` one.

        No other verb may start until that frame has been executed.
        """
        self.begin_verb()
        frame, self.busy = self.child(operation), ONE_AT_A_TIME
        if private is not None:
            frame.messages, frame.private = private, True
        return frame

    def child(self, operation: Operation) -> Frame:
        """The frame at the next position, which replay must find as the journal has it."""
        run, key = self.run, child_key(self.key, self.children)
        if key in run.expected:
            operation = self._as_recorded(key, operation)
        if run.log.wrote or (self.changes and type(self.changes[-1]) is not int):
            self._record_writes(self._take_writes())
        self.changes.append(self.children)
        self.children += 1
        return Frame(
            run=run,
            parent=self,
            key=key,
            operation=operation,
            node=self.node,
            task=self.verb_task,
            state=self.state,
            messages=self.messages,
            message=self.message,
            model=self.model,
            rules=self.rules,
            fork=self.fork,
        )

    def _as_recorded(self, key: str, asked: Operation) -> Operation:
        log, recorded = self.run.log, self.run.expected[key]
        # Arguments that quoted a text differ once a guard has replaced that text.
        excused = log.amended and log.checks and (key in log.done or key in log.called)
        if asked != (recorded.replace(digest=asked.digest) if excused else recorded):
            raise self.mismatch(key, recorded, asked)
        return recorded

    def anew(self) -> Frame:
        """A frame at this position as `child` made it, for a branch that is replayed."""
        assert self.parent is not None
        return Frame(
            run=self.run,
            parent=self.parent,
            key=self.key,
            operation=self.operation,
            node=self.parent.node,
            task=None,
            state=self.parent.state,
            messages=self.parent.messages,
            message=self.parent.message,
            model=self.parent.model,
            rules=self.parent.rules,
        )

    async def execute(self, work: Callable[[Frame], Awaitable[Any]]) -> Done:
        """This frame's record: from the journal if it is there, or else made by doing `work`."""
        run, parent, kind = self.run, self.parent, self.operation.kind
        assert parent is not None
        if self.key in run.log.done:
            return self._replay(parent)
        began, self.first_write = run.elapsed_ms(), len(self.state.changes)
        try:
            # A verb that was started beside this one, in another task, must find the parent busy.
            run.frames_left -= 1
            if run.frames_left < 0 or parent.verb_task is not parent.task:
                await run.checkpoint()
            done = self._finish(await work(self), began)
            # A result is committed before other work starts. A model's answer shares the commit of
            # the tool call or reply that it leads to, and the root agent's that of the run's end.
            if run.writer.durable and kind != "model" and parent.parent:
                await run.commit()
            else:
                run.writer.commit_soon()
            if run.aborted:
                raise run.aborted
        except BaseException as error:
            passed_up = await self._fail(parent, error, began)
            if passed_up is error:
                raise
            raise passed_up from passed_up.__cause__
        finally:
            if kind != "branch":  # A parallel ends once, after all its branches.
                parent.end_verb()
        return done

    def _replay(self, parent: Frame) -> Done:
        done = self.run.log.done[self.key]
        if self.operation.kind != "branch":
            parent.end_verb()
        apply_done(self.run.log, done, self.state, self.messages)
        if done.failure:
            raise TimeoutError if done.failure.timed_out else done.failure.error()
        return done

    def _finish(self, result: Any, began: int) -> Done:
        """Record `result`, unless the code that gave it has left something undone."""
        if self.busy:
            raise UsageError("A verb was left running. Await each verb where it is used.")
        self.go_on()
        if self.run.expected and (left := self.run.expected.get(self.next_key())):
            raise self.mismatch(self.key, left, "nothing more")
        self.busy, done = ENDED, self._done(result, None, began)
        if self.fork and self.state.changes and (writes := self._own_writes()):
            self.fork.note(self.next_key(), writes)
        self.run.record(done)
        return done

    def _as_stored(self) -> Operation:
        """A guard may have erased a digest from the record that began this call."""
        called = self.run.log.amended and self.run.log.called.get(self.key)
        return called.operation if called else self.operation

    def _done(self, result: Any, failure: Failure | None, began: int) -> Done:
        return Done(
            key=self.key,
            operation=self._as_stored(),
            result=result,
            changes=tuple(self.changes),
            private=self.private,
            actions=self.actions,
            types=self.types,
            edited=self.edited,
            failure=failure,
            began=began,
            ended=self.run.elapsed_ms(),
            unseen=self.unseen,
        )

    async def _fail(self, parent: Frame, error: BaseException, began: int) -> BaseException:
        """What to raise in `parent`, which also gets the records to store if it handles that."""
        run = self.run
        if self.busy is ONE_AT_A_TIME and self.verb_task and self.verb_task is not self.task:
            self.verb_task.cancel()  # A verb that was started in a task of its own.
            await asyncio.wait([self.verb_task])
        with suppress(RetinueError):
            State(self).flush()
        self.busy, error = ENDED, self.halt or error
        if isinstance(error, Blocked):
            error = run.abort(error)
        # Code that replay has not finished with has made only some of its recorded writes.
        is_latest = self.key not in run.log.done and self.next_key() not in run.reached
        if is_latest and (writes := self._own_writes()):
            self._record_writes(writes)
        cancelled = isinstance(error, asyncio.CancelledError)
        if not (isinstance(error, Exception) or (cancelled and not run.aborted)):
            self._exit(_status_of(error), None, began)
            parent.halt = parent.halt or error
            return error
        # The run goes on, so a cancellation is the caller's own timeout, or else a stray.
        timed_out = cancelled and bool(self.task and self.task.cancelling())
        failed = as_agent_error(error, self.node.path)
        if self.private and (completed := run.log.effects.completed(self.key)):
            failed.details["completed"] = completed
        failure = Failure.of(failed).replace(timed_out=timed_out)
        parent.failures += self.failures
        if self.pause_is_due:
            parent.pause_is_due = True
            self._exit("paused", None, began)
        else:
            self._exit("cancelled" if timed_out else "failed", failure, began)
            self.report(failure, began)
        return error if timed_out else failed

    def _exit(self, status: StepStatus, failure: Failure | None, began: int) -> None:
        run = self.run
        if self.key not in run.log.done:
            operation = self._as_stored()
            run.record(Exited(self.key, operation, status, failure, began, run.elapsed_ms()))

    def report(self, failure: Failure, began: int = 0) -> None:
        """Have `failure` recorded if the parent handles it.

        It replaces a result that a timeout overtook during its commit, which the parent never saw.
        """
        assert self.parent is not None
        self.parent.failures += (self._done(None, failure, began),)

    def go_on(self, *, before_verb: bool = False) -> None:
        """This frame's code goes on, so it has handled the failures that it saw."""
        if self.halt:
            raise self.halt
        if self.failures:
            for record in self.failures:
                self.run.record(record)
            self.failures = ()
        if self.pause_is_due:
            raise self.suspend()
        if self.has_lent:
            State(self).flush(before_verb=before_verb)

    def suspend(self, on: Wait | str | None = None) -> Suspend:
        """Stop here until the wait or the pending id `on` is ready."""
        if on is not None:
            self.run.blocked[self.key] = on
        self.halt = Suspend()
        return self.halt

    def run_again(self) -> None:
        """A filter is about to run this frame's work again, and has dropped what that gave."""
        self.go_on()
        discarded = Discarded(self.key, self.children)
        if self.run.log.effects.attempts and discarded not in self.run.log.records:
            self.run.record(discarded)

    def mismatch(self, key: str, recorded: Operation, asked: Operation | str) -> Abort:
        same_name = isinstance(asked, Operation) and recorded.replace(digest=asked.digest) == asked
        error = ReplayMismatch(
            f"At {key} the journal holds `{recorded}`, but the code now asks for `{asked}`"
            f"{' (its arguments differ)' if same_name else ''}. Either the code changed, or it is "
            "not deterministic between verbs. Resume with the code that began the run, or cancel "
            "the run.",
            path=self.node.path,
        )
        return self.run.abort(error)

    @property
    def writes_blindly(self) -> bool:
        """A run that began in format 1 ends by its rules, under which every write replaces."""
        return self.run.log.start.shared is not None

    def write(self, write: Write, value: Any = ...) -> None:
        """Make `write`. A caller that has worked out the `value` that it leaves may give that."""
        if self.busy is ENDED:
            raise UsageError(ENDED)
        if isinstance(self.halt, Suspend):  # Code that a pause unwinds runs again on resume.
            return
        state, shared = self.state, write.key.startswith(SHARED) and self.state.shared
        if shared and write.how not in BLIND and write.key not in state.values:
            shared.read(write.key)
        if value is ...:
            value = state.after(write)
        if shared and write[1:] != ([], "patch"):
            shared.stamp(write, value, self.next_key())
        state.put(write.key, value)
        state.changes.append(write)
        self.changes.append(write)

    def write_output(self, key: str, output: Any) -> None:
        """Write an agent's output, which replaces the key whatever the agent has read."""
        if type(output) is not str:
            (output,) = [write.value for write in checked([(key, output)])]
        if key in self.state.reducers:
            self.write(Write(key, output, "update"))
        else:
            self.write(Write(key, output), output)

    def _take_writes(self) -> tuple[Write, ...]:
        """Take out of `changes` the writes that this frame has made since its last verb."""
        start = len(self.changes)
        while start and type(self.changes[start - 1]) is not int:
            start -= 1
        latest = self.changes[start:]
        self.changes[start:] = [change for change in latest if type(change) is not Write]
        return tuple([change for change in latest if type(change) is Write])

    def _record_writes(self, writes: tuple[Write, ...]) -> None:
        """Record `writes` now, since the work that follows builds on them."""
        before = self.next_key()
        if not same(self.run.log.wrote.get(before, ()), writes):
            self.run.record(Wrote(before, writes))
            if self.fork:
                self.fork.note(before, writes)

    def _own_writes(self) -> tuple[Write, ...]:
        return tuple([change for change in self.changes if type(change) is Write])

    def writes(self) -> list[Write]:
        """What this frame has written so far, itself or through its verbs, finished or not."""
        return self.state.changes[self.first_write :]

    def say(self, message: Message) -> None:
        if self.busy is ENDED:
            raise UsageError(ENDED)
        self.messages.append(message)
        self.changes.append(message)

    def emit(self, event: Event) -> None:
        """Publish an event that no record stands for, from any thread. A warning gets a record."""
        run, path = self.run, self.node.path
        if type(event) is Warned:
            run.call_in_loop(
                run.note, WarningRecord(self.key, path[-1], fix_surrogates(event.text))
            )
        elif not (self.halt or (run.reached and self.next_key() in run.reached)):
            # Code that leads to a verb which the run had reached before is being replayed.
            event.agent, event.path, event.key = path[-1], path, self.key
            run.call_in_loop(run.publish if run.holds else run.events.add, event)

    def patched(self, name: str) -> bool:
        if not (isinstance(name, str) and name and name.isprintable()):
            raise UsageError(f"{name!r:.80} cannot name a patch. Give a short line of text.")
        run, before = self.run, self.next_key()
        given = run.log.patches.get(name, {})
        if before in given:
            return given[before]
        # After one old answer the run keeps to the old code, which may span several places.
        is_new = all(given.values()) and not self._has_gone_further()
        if not self.halt:
            run.call_in_loop(run.record, Patched(name, before, is_new))
        return is_new

    def _has_gone_further(self) -> bool:
        """Whether the journal has a verb that this frame's code used after this point."""
        depth = self.key.count(".") + 1
        below = (key for key in self.run.reached.copy() if key.startswith(f"{self.key}."))
        return any(key_order(key)[depth] >= self.children for key in below)

    def next_key(self) -> str:
        return child_key(self.key, self.children)


def frame_of(ctx: InvocationContext) -> Frame:
    frame: Frame = ctx._frame  # type: ignore[attr-defined]
    return frame


def _status_of(halt: BaseException) -> StepStatus:
    if isinstance(halt, Suspend) or isinstance(getattr(halt, "error", None), BadEdit):
        return "paused"
    failed = isinstance(halt, Abort) and not isinstance(halt.error, RunCancelled | Blocked)
    return "failed" if failed else "cancelled"
