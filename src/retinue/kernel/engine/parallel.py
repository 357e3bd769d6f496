"""The verb `parallel`: isolated branches that merge in declared order."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from retinue.kernel.engine import calls, outputs
from retinue.kernel.engine.forks import Fork
from retinue.kernel.engine.frame import Frame
from retinue.kernel.engine.merge import merge
from retinue.kernel.interfaces import BaseAgent, Branch
from retinue.kernel.journal.records import Done, Operation, child_key
from retinue.kernel.journal.state import Reducers
from retinue.kernel.types.errors import AgentError, Suspend, UsageError
from retinue.kernel.types.failure import Failure, as_agent_error
from retinue.kernel.types.messages import Message, Reply

# A timeout of the caller's own is recorded after the branches, since some may never have begun.
TIMEOUT = Operation("timeout")

Outcomes = dict[str, Done | BaseException]  # By the key of the branch.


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
    try:
        # An enclosing reducer wins, since it is the one that will fold these updates in the end.
        reducers = {**reducers, **parent.state.reducers} if reducers else parent.state.reducers
        first = child_key(parent.key, parent.children)
        fork = Fork(run, parent.fork, first, len(plans), parent.state, reducers)
        frames = [_fork(parent, plan, fork, reducers) for plan in plans]
        work = list(zip(frames, plans, strict=True))
        if timed_out := run.expected.get(child_key(parent.key, parent.children)) == TIMEOUT:
            work = [(frame, plan) for frame, plan in work if frame.key in run.log.done]
        outcomes: Outcomes = {}
        try:
            await _run_branches(work, outcomes, max_concurrency)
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
        replies = _replies(parent, [outcomes[frame.key] for frame in frames])
        if not run.log.files:
            return replies
        return [
            reply if plan.message is None else reply.replace(media=run.log.media(frame.key))
            for reply, (frame, plan) in zip(replies, work, strict=True)
        ]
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


def _fork(parent: Frame, plan: BranchPlan, fork: Fork, reducers: Reducers) -> Frame:
    frame = parent.child(Operation("branch", plan.name))
    frame.fork, frame.state = fork, parent.state.fork(reducers)
    frame.messages = parent.messages.copy()
    return frame


async def _run_branches(
    branches: list[tuple[Frame, BranchPlan]], outcomes: Outcomes, limit: int | None
) -> None:
    """Run each branch in a task of its own, `limit` at a time. None outlives this call."""
    slots = asyncio.Semaphore(limit) if limit else None

    async def run(frame: Frame, plan: BranchPlan) -> None:
        frame.task = asyncio.current_task(frame.run.loop)
        try:
            outcomes[frame.key] = await frame.execute(plan.run)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # A failure must not cancel the other branches.
            outcomes[frame.key] = error
        finally:
            if slots:
                slots.release()

    async with asyncio.TaskGroup() as group:
        for frame, plan in branches:
            if slots:
                await slots.acquire()
            group.create_task(run(frame, plan))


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
