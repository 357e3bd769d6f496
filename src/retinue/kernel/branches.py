"""The verb `parallel`: isolated branches that merge in declared order."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeAlias

from retinue.kernel import calls, context, outputs
from retinue.kernel.agent import BaseAgent
from retinue.kernel.errors import AgentError, Halt, StateError, UsageError
from retinue.kernel.events import Warned
from retinue.kernel.frame import Frame, as_agent_error
from retinue.kernel.messages import Message, Reply
from retinue.kernel.records import Done, Failure, Write, child_key
from retinue.kernel.scope import HIDDEN, Reducers, Scope

Branch: TypeAlias = (
    "BaseAgent | str | tuple[BaseAgent | str, str]"
    " | Callable[[context.InvocationContext], Awaitable[Any]]"
)
Work = Callable[[Frame], Awaitable[Reply]]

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
    plans = [_plan(parent, branch, on_error == "continue") for branch in branches]
    parent.begin_verb()
    try:
        # An enclosing reducer wins, since it is the one that will fold these updates in the end.
        reducers = {**reducers, **parent.scope.reducers} if reducers else parent.scope.reducers
        frames = [_fork(parent, name, reducers) for name, _ in plans]
        ends: dict[str, Done | BaseException] = {}
        turn = parent.run.turn
        queue: Iterator[tuple[Frame, Work]] = zip(frames, (w for _, w in plans), strict=True)
        if timed_out := turn.seen.get(child_key(parent.key, parent.count)) == TIMEOUT:
            queue = (pair for pair in queue if pair[0].key in turn.done)
        try:
            width = min(max_concurrency or len(frames), len(frames))
            await _together([partial(_work_through, queue, ends)] * width)
        except asyncio.CancelledError:
            if not parent.run.stop:
                mark = parent.child()
                mark.expect(TIMEOUT)
                mark.report(Failure("TimeoutError", "", parent.place.path, timed_out=True))
            raise
        finally:
            _merge(parent, frames, [name for name, _ in plans], reducers)
        if timed_out:
            parent.child()
            raise TimeoutError
        return _replies(parent, [ends[frame.key] for frame in frames])
    finally:
        parent.end_verb()


def _plan(parent: Frame, branch: Any, forgiving: bool) -> tuple[str, Work]:
    """A branch's name, and the work that yields its stored reply."""
    agent, message = branch if isinstance(branch, tuple) and len(branch) == 2 else (branch, None)
    if isinstance(agent, BaseAgent | str):
        agent = calls.find(parent, agent)
        name = agent.name
    elif callable(branch):
        agent, name = None, parent.place.agent.name
    else:
        raise UsageError(
            f"{branch!r} cannot be a branch. Give an agent, an (agent, message) pair, "
            "or an async function of the context."
        )

    async def work(frame: Frame) -> Reply:
        try:
            if agent is not None:
                reply = await calls.call(frame, agent, message)
            else:
                reply = outputs.as_reply(await branch(context.InvocationContext(frame)), name)
            # Stored as nobody's, since the output_schema of the agent that forked does not apply.
            return outputs.store(frame, reply.replace(agent="")).replace(agent=reply.agent)
        except Exception as error:
            if not forgiving:
                raise
            reason = as_agent_error(error, frame.place.path).reason
            text = f"{name} failed with {reason}"
            if message is None:
                frame.say(Message("assistant", text, name))
            return Reply(text, {"error": reason}, name, error=reason, said=message is None)

    return name, work


def _fork(parent: Frame, name: str, reducers: Reducers) -> Frame:
    frame = parent.child()
    frame.branch = True
    frame.expect(f"branch {name}")
    frame.scope, frame.messages = Scope(parent.scope.values.copy(), reducers), parent.messages[:]
    return frame


async def _work_through(
    queue: Iterator[tuple[Frame, Work]], ends: dict[str, Done | BaseException]
) -> None:
    for frame, work in queue:
        frame.task = asyncio.current_task()
        try:
            ends[frame.key] = await frame.perform(work)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            ends[frame.key] = error


async def _together(workers: list[Callable[[], Any]]) -> None:
    """Run `workers` at once. None of them outlives this call, however often it is cancelled."""
    if len(workers) == 1:
        await workers[0]()
        return
    async with asyncio.TaskGroup() as group:
        for worker in workers:
            group.create_task(worker())


def _merge(parent: Frame, frames: list[Frame], names: list[str], reducers: Reducers) -> None:
    scope, fork = parent.scope, len(parent.messages)
    # Its own reducers fold aside, so that `scope` takes the very steps that it takes on replay.
    own = reducers.keys() - scope.reducers.keys()
    folded = Scope({key: scope.values[key] for key in own if key in scope.values}, reducers)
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
                parent.emit(Warned(text))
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
