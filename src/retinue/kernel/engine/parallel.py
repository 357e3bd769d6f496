"""The verb `parallel`: isolated branches that merge in declared order."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextvars import copy_context
from typing import Any, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from retinue.kernel import context
from retinue.kernel.agent import BaseAgent
from retinue.kernel.engine import calls, outputs
from retinue.kernel.engine.frame import ONE_AT_A_TIME, Frame, as_agent_error
from retinue.kernel.journal.records import Done, Failure, Write, child_key
from retinue.kernel.journal.state import HIDDEN, BranchState, Reducers
from retinue.kernel.types.errors import AgentError, Halt, StateError, UsageError
from retinue.kernel.types.events import Warned
from retinue.kernel.types.messages import Message, Reply

Branch: TypeAlias = (
    "BaseAgent | str | tuple[BaseAgent | str, str]"
    " | Callable[[context.InvocationContext], Awaitable[Any]]"
)

# A timeout of the caller's own is recorded after the branches, since some may never have begun.
TIMEOUT = "timeout of parallel"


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
    if isinstance(branches, dict):  # Its keys would run, without their messages.
        raise UsageError("The branches are a dict. Give a list of (agent, message) pairs.")
    plans = [_plan(parent, branch, on_error == "continue") for branch in branches]
    parent.check()
    parent.busy, parent.verb_task = ONE_AT_A_TIME, asyncio.current_task()
    try:
        # An enclosing reducer wins, since it is the one that will fold these updates in the end.
        reducers = {**reducers, **parent.scope.reducers} if reducers else parent.scope.reducers
        parent.scope.shared = True
        values = parent.scope.values
        frames = [
            parent.fork(f"branch {p.name}", BranchState(values, reducers, True)) for p in plans
        ]
        ends: dict[str, Done | BaseException] = {}
        turn = parent.run.turn
        queue: Iterator[tuple[Frame, Plan]] = zip(frames, plans, strict=True)
        if timed_out := parent.run.replay.get(child_key(parent.key, parent.count)) == TIMEOUT:
            queue = (pair for pair in queue if pair[0].key in turn.done)
        try:
            await Crew(queue, ends, min(max_concurrency or len(frames), len(frames))).work()
        except asyncio.CancelledError:
            if not parent.run.stop:
                mark = parent.fork(TIMEOUT, parent.scope)
                mark.report(Failure("TimeoutError", "", parent.place.path, timed_out=True))
            raise
        finally:
            _merge(parent, frames, [plan.name for plan in plans], reducers)
        if timed_out:
            parent.fork(TIMEOUT, parent.scope)
            raise TimeoutError
        return _replies(parent, [ends[frame.key] for frame in frames])
    finally:
        parent.end_verb()


class Plan(Struct):
    """A branch: an `agent`, perhaps with a `message`, or else a `function`."""

    name: str
    forgiving: bool
    agent: BaseAgent | None = None
    message: str | None = None
    function: Any = None


def _plan(parent: Frame, branch: Any, forgiving: bool) -> Plan:
    if id(branch) in parent.place.joined:
        return Plan(branch.name, forgiving, branch)
    agent, message = branch if isinstance(branch, tuple) and len(branch) == 2 else (branch, None)
    if isinstance(agent, BaseAgent | str):
        agent = calls.find(parent, agent)
        return Plan(agent.name, forgiving, agent, message)
    if callable(branch):
        return Plan(parent.place.agent.name, forgiving, function=branch)
    raise UsageError(
        f"{branch!r} cannot be a branch. Give an agent, an (agent, message) pair, "
        "or an async function of the context."
    )


async def _work(frame: Frame, plan: Plan) -> Reply:
    """The branch's reply, as it is stored."""
    try:
        if plan.agent is not None:
            reply = await calls.call(frame, plan.agent, plan.message)
        else:
            result = await plan.function(context.InvocationContext(frame))
            reply = outputs.as_reply(result, plan.name)
        if plan.agent is not None and reply.output is reply.text:
            return replace(reply, output=None)
        # Stored as nobody's, since the output_schema of the agent that forked does not apply.
        return outputs.store(frame, reply.replace(agent="")).replace(agent=reply.agent)
    except Exception as error:
        if not plan.forgiving:
            raise
        reason = as_agent_error(error, frame.place.path).reason
        text = f"{plan.name} failed with {reason}"
        if plan.message is None:
            frame.say(Message("assistant", text, plan.name))
        return Reply(text, {"error": reason}, plan.name, error=reason, said=plan.message is None)


class Crew:
    """Up to `width` tasks that work through `queue`. None outlives `work`, whatever cancels it.

    A task costs more than a branch that never waits, so more are hired only as all become busy.
    """

    def __init__(
        self, queue: Iterator[tuple[Frame, Plan]], ends: dict[str, Done | BaseException], width: int
    ) -> None:
        self._queue = queue
        self._ends = ends
        self._width = width
        self._hired = self._idle = 0
        self._context = copy_context()
        self._group = asyncio.TaskGroup()

    async def work(self) -> None:
        owner = asyncio.current_task()
        assert owner is not None
        self._owner, self._cancels = owner, owner.cancelling()
        async with self._group:
            self._hire(1)

    def _hire(self, count: int) -> None:
        self._hiring = True
        for _ in range(count):
            self._group.create_task(self._work_through(), context=self._context.copy())
        self._hiring = False
        self._hired += count
        self._idle += count

    async def _work_through(self) -> None:
        if self._hiring:  # An eager task factory would start the branches out of order.
            await asyncio.sleep(0)
        task, inherited = asyncio.current_task(), self._context
        self._idle -= 1
        for frame, plan in self._queue:
            if not self._idle and self._hired < self._width:
                self._hire(min(self._hired, self._width - self._hired))
            frame.task = task
            try:
                self._ends[frame.key] = await frame.perform(_work, plan)
            except asyncio.CancelledError:
                raise
            except BaseException as error:
                self._ends[frame.key] = error
            if self._owner.cancelling() > self._cancels:  # The branch swallowed the cancellation.
                return None
            for variable, value in copy_context().items():
                if inherited.get(variable, inherited) is not value:
                    self._hired -= 1  # The branch left a context variable set. Start afresh.
                    return self._hire(1)


def _merge(parent: Frame, frames: list[Frame], names: list[str], reducers: Reducers) -> None:
    scope, fork = parent.scope, len(parent.messages)
    # Its own reducers fold aside, so that `scope` takes the very steps that it takes on replay.
    own = reducers.keys() - scope.reducers.keys()
    folded = BranchState({key: scope.values[key] for key in own if key in scope.values}, reducers)
    writers: dict[str, int] = {}
    halt = None
    for number, frame in enumerate(frames):
        parent.messages += frame.messages[fork:]
        for write in frame.scope.changes:
            try:
                scope.apply(write)
                if write.key in own:
                    folded.apply(write)
            except Exception as error:
                halt = _reducer_failed(parent, write.key, error)
            key, earlier = write.key, writers.get(write.key, number)
            writers[key] = number
            if earlier != number and key not in reducers and not key.startswith(HIDDEN):
                text = (
                    f"Branch {earlier + 1} ({names[earlier]}) and branch {number + 1} "
                    f"({names[number]}) both wrote {key!r}, and the later one wins. "
                    "Give the key a reducer, or give each branch a key of its own."
                )
                parent.run.publish(parent, Warned(text))
    for key in writers:
        # A reducer is code, so its result is recorded for those who read the journal without it.
        if key in folded.values:
            parent.write(Write(key, folded.values[key]))
    if halt:
        raise halt


def _reducer_failed(parent: Frame, key: str, error: Exception) -> Halt:
    """End the run: a merge that lost an update is no state to go on from, or to replay."""
    path = parent.place.path
    failed = StateError(
        f"The reducer of {key!r} failed with {as_agent_error(error, path).reason}. "
        "Make it take what the branches wrote, then resume.",
        path=path,
    )
    failed.__cause__ = error
    return parent.run.halt(failed)


def _replies(parent: Frame, ends: list[Done | BaseException]) -> list[Reply]:
    """The replies; or else the gravest of what stopped the branches, first declared first."""
    stops = [end for end in ends if isinstance(end, BaseException)]
    if not stops:
        run = parent.run
        return [outputs.load(end, run.agents, run.typed) for end in ends if isinstance(end, Done)]
    pauses = [stop for stop in stops if isinstance(stop, Halt) and stop.error is None]
    failures = [stop for stop in stops if isinstance(stop, AgentError)]
    fatal = [stop for stop in stops if stop not in pauses and stop not in failures]
    if fatal or not failures:
        parent.halt = (fatal or pauses)[0]
        raise parent.halt
    # The failure goes up as usual. Whoever handles it then meets the pause.
    parent.halt, parent.waiting = None, parent.waiting or bool(pauses)
    raise failures[0]
