"""The verb `parallel`: isolated branches that merge in declared order."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from retinue.kernel.engine import calls, outputs
from retinue.kernel.engine.forks import Fork
from retinue.kernel.engine.frame import ONE_AT_A_TIME, Frame
from retinue.kernel.engine.merge import merge
from retinue.kernel.engine.waits import ready_keys
from retinue.kernel.interfaces import BaseAgent, Branch
from retinue.kernel.journal.records import Done, Operation, ancestors, child_key
from retinue.kernel.journal.state import Reducers
from retinue.kernel.types.clock import clock
from retinue.kernel.types.errors import Abort, AgentError, Suspend, UsageError
from retinue.kernel.types.failure import Failure, as_agent_error
from retinue.kernel.types.messages import Message, Reply

# A timeout of the caller's own is recorded after the branches, since some may never have begun.
TIMEOUT = Operation("timeout")

FIRST_LOOK, LONGEST_LOOK = 0.01, 0.25  # Seconds between looks at the inbox for a stopped branch.


class BranchPlan(Struct):
    """A branch: an `agent`, perhaps with a `message`, or else a `function`."""

    name: str
    continues_on_error: bool
    agent: BaseAgent | None = None
    message: str | None = None
    function: Any = None

    async def run(self, frame: Frame) -> Reply:
        """The branch's reply, as it is stored."""
        try:
            if self.agent is not None:
                reply = await calls.call(frame, self.agent, self.message)
                if reply.media:  # A delegation's files stay out of the conversation.
                    reply = reply.replace(media=())
            else:
                reply = outputs.as_reply(await self.function(frame.context()), self.name)
            return outputs.store(frame, reply)
        except Exception as error:
            if not self.continues_on_error:
                raise
            reason = as_agent_error(error, frame.node.path).reason
            text, joined = f"{self.name} failed with {reason}", self.message is None
            if joined:
                frame.say(Message("assistant", text, self.name, is_error=True))
            return Reply(text, {"error": reason}, self.name, error=reason, said=joined)


def check_options(max_concurrency: int | None, on_error: str, reducers: Reducers | None) -> None:
    if max_concurrency is not None and (type(max_concurrency) is not int or max_concurrency < 1):
        raise UsageError(f"max_concurrency is {max_concurrency!r}. Give 1 or more, or None.")
    if on_error not in ("raise", "continue"):
        raise UsageError(f"on_error is {on_error!r}. Give 'raise' or 'continue'.")
    for key, reducer in (reducers or {}).items():
        if not callable(reducer):
            raise UsageError(f"The reducer of {key!r} must be a function of (current, update).")


async def parallel(
    parent: Frame,
    branches: Iterable[Branch],
    max_concurrency: int | None,
    on_error: str,
    reducers: Reducers | None,
) -> list[Reply]:
    check_options(max_concurrency, on_error, reducers)
    if isinstance(branches, dict):  # A dict's keys would run, without their messages.
        raise UsageError("The branches are a dict. Give a list of (agent, message) pairs.")
    run, plans = parent.run, [_plan(parent, branch, on_error == "continue") for branch in branches]
    parent.begin_verb()
    parent.busy = ONE_AT_A_TIME
    try:
        # An enclosing reducer wins, since it is the one that will fold these updates in the end.
        reducers = {**reducers, **parent.state.reducers} if reducers else parent.state.reducers
        first = child_key(parent.key, parent.children)
        fork = Fork(run, parent.fork, first, len(plans), parent.state, reducers)
        frames = [_fork(parent.child(Operation("branch", p.name)), fork, reducers) for p in plans]
        wanted: Sequence[int] = range(len(frames))
        if timed_out := run.expected.get(child_key(parent.key, parent.children)) == TIMEOUT:
            wanted = [number for number in wanted if frames[number].key in run.log.done]
        group = BranchGroup(parent, fork, frames, plans)
        try:
            await group.run(wanted, max_concurrency)
        except asyncio.CancelledError:
            if not run.aborted:
                timeout = Failure("TimeoutError", "", parent.node.path, timed_out=True)
                parent.child(TIMEOUT).report(timeout)
            raise
        finally:
            merge(parent, frames, fork)
        if timed_out:
            parent.child(TIMEOUT)
            raise TimeoutError
        replies = _replies(parent, [group.outcomes[frame.key] for frame in frames])
        for at, plan in enumerate(plans):
            if plan.message is not None and (media := run.log.media(frames[at].key)):
                replies[at] = replies[at].replace(media=media)
        return replies
    finally:
        parent.end_verb()


def _plan(parent: Frame, branch: Any, continues_on_error: bool) -> BranchPlan:
    agent, message = branch if isinstance(branch, tuple) and len(branch) == 2 else (branch, None)
    if isinstance(agent, BaseAgent | str):
        agent = calls.find(parent, agent)
        return BranchPlan(agent.name, continues_on_error, agent, message)
    if callable(branch):
        return BranchPlan(parent.node.agent.name, continues_on_error, function=branch)
    raise UsageError(
        f"{branch!r} cannot be a branch. Give an agent, an (agent, message) pair, "
        "or an async function of the context."
    )


def _fork(frame: Frame, fork: Fork, reducers: Reducers) -> Frame:
    frame.fork, frame.state = fork, frame.state.fork(reducers)
    frame.messages = frame.messages.copy()
    return frame


class BranchGroup:
    """Runs each branch in a task of its own. None outlives `run`.

    A branch that stops for a decision or a wait unwinds, so that it holds no slot and no lock of
    the user's. If it can go on while others still run, it is replayed in a new frame.
    """

    def __init__(
        self, parent: Frame, fork: Fork, frames: list[Frame], plans: list[BranchPlan]
    ) -> None:
        self.outcomes: dict[str, Done | BaseException] = {}  # By the key of the branch.
        self._parent = parent
        self._fork = fork
        self._frames = frames
        self._plans = plans
        self._tasks = asyncio.TaskGroup()
        self._slots: asyncio.Semaphore | None = None
        self._stopped: dict[str, int] = {}  # The numbers of the branches that may go on, by key.
        self._all_stopped: asyncio.Event | None = None  # Made when the first branch stops.

    async def run(self, numbers: Sequence[int], limit: int | None) -> None:
        self._fork.working = len(numbers)
        if limit:
            self._fork.slots, self._slots = limit, asyncio.Semaphore(limit)
        async with self._tasks:
            for number in numbers:
                if self._slots:
                    await self._slots.acquire()
                self._tasks.create_task(self._execute(number))

    async def _execute(self, number: int) -> None:
        frame = self._frames[number]
        frame.task = asyncio.current_task(frame.run.loop)
        try:
            self.outcomes[frame.key] = await frame.execute(self._plans[number].run)
        except asyncio.CancelledError:
            raise
        except Suspend as halt:
            self.outcomes[frame.key], self._stopped[frame.key] = halt, number
            if self._all_stopped is None and not (frame.task and frame.task.cancelling()):
                self._all_stopped = asyncio.Event()
                self._tasks.create_task(self._watch(self._all_stopped))
        except BaseException as error:  # A failure must not cancel the other branches.
            self.outcomes[frame.key] = error
            frame.run.unblock(frame.key)
        finally:
            self._fork.working -= 1
            if self._slots:
                self._slots.release()
            if self._all_stopped and not self._fork.working:
                self._all_stopped.set()

    async def _watch(self, all_stopped: asyncio.Event) -> None:
        """Resume each stopped branch when it can go on, for as long as any other is under way."""
        run, pause = self._parent.run, FIRST_LOOK
        while not run.aborted:
            for key in ready_keys(run):
                for branch in self._stopped.keys() & ancestors(key):
                    self._reenter(self._stopped.pop(branch))
                    pause = FIRST_LOOK
            if not self._fork.working:
                return
            all_stopped.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(clock.pause(pause)):
                    await all_stopped.wait()
            pause = min(2 * pause, LONGEST_LOOK)
            if self._fork.working and self._stopped:
                with suppress(Abort):  # The branches under way meet it by themselves.
                    await run.read_inbox()
                    await run.take_decisions({on for on in run.blocked.values() if type(on) is str})

    def _reenter(self, number: int) -> None:
        parent, old = self._parent, self._frames[number]
        if not self._stopped and isinstance(parent.halt, Suspend):
            parent.halt = None
        parent.run.reenter(old.key)
        log = parent.run.log
        for above in parent.upwards() if log.edits else ():  # These frames are not replayed.
            above.messages[:] = [log.as_run(m) if m.tool_calls else m for m in above.messages]
        self._frames[number] = _fork(old.anew(), self._fork, old.state.reducers)
        self._fork.working += 1
        self._tasks.create_task(self._execute_in_turn(number))

    async def _execute_in_turn(self, number: int) -> None:
        if self._slots:
            await self._slots.acquire()
        await self._execute(number)


def _replies(parent: Frame, outcomes: list[Done | BaseException]) -> list[Reply]:
    """The replies; or else the gravest of what stopped the branches, first declared first."""
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if not errors:
        agents, typed = parent.run.agents, parent.run.typed
        return [outputs.load(done, agents, typed) for done in outcomes if isinstance(done, Done)]
    pauses = [error for error in errors if isinstance(error, Suspend)]
    failures = [error for error in errors if isinstance(error, AgentError)]
    fatal = [error for error in errors if not isinstance(error, Suspend | AgentError)]
    if fatal or not failures:
        parent.halt = (fatal or pauses)[0]
        raise parent.halt
    # The failure goes up as usual, and the code that handles it then meets the pause.
    parent.halt, parent.pause_is_due = None, parent.pause_is_due or bool(pauses)
    raise failures[0]
