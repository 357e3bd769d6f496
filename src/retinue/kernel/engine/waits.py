"""The verbs `sleep` and `wait_for`, and what else a run takes from its session's inbox."""

from __future__ import annotations

import asyncio
from typing import Any

from retinue.kernel.engine.frame import Frame
from retinue.kernel.engine.guardrails import check_from_user, guards_of, input_guards
from retinue.kernel.engine.run import RunContext
from retinue.kernel.journal.records import Awaited, Operation, Steered, child_key
from retinue.kernel.types.clock import Delay, clock, deadline
from retinue.kernel.types.errors import Abort, Blocked, UsageError
from retinue.kernel.types.frozen import freeze, thaw
from retinue.kernel.types.messages import Message
from retinue.kernel.types.pending import Wait

IN_PLACE = 10.0  # The longest sleep, in seconds, for which a run stays in its process.
MAX_SIGNAL_NAME = 256
SLEEP = Operation("sleep")  # With no digest, since replay may work out another length.


async def sleep(caller: Frame, duration: Delay) -> None:
    deadline("The length of the sleep", duration, clock.time())

    async def work(frame: Frame) -> None:
        wait = await _begin(frame, duration)
        assert wait.until is not None
        if frame.run.inbox.now() < wait.until:
            await frame.run.commit()
            if round(wait.until - wait.created_at, 3) > IN_PLACE:
                raise frame.suspend(wait)
            await _sleep_in_place(frame, wait.until)

    await caller.verb(SLEEP).execute(work)


async def wait_for(caller: Frame, name: str, limit: Delay | None) -> Any:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_SIGNAL_NAME and name.isprintable()):
        raise UsageError(
            f"{name!r:.80} cannot name a signal. Give a line of 1 to {MAX_SIGNAL_NAME} characters."
        )
    if limit is not None:
        deadline("timeout", limit, clock.time())

    async def work(frame: Frame) -> Any:
        run, wait = frame.run, await _begin(frame, limit)
        if signal := run.inbox.signals().get(frame.key):
            item_id, payload = signal
            run.taking[frame.key] = [item_id]
            return freeze({"payload": payload})
        if wait.until is not None and wait.until <= run.inbox.now():
            return None
        await run.commit()
        raise frame.suspend(wait)

    done = await caller.verb(Operation("wait", name)).execute(work)
    if done.result is None:
        raise TimeoutError(f"The signal {name!r} did not come in time.")
    return thaw(done.result["payload"])


async def _begin(frame: Frame, delay: Delay | None) -> Wait:
    """The wait at `frame`, whose deadline is worked out only the first time."""
    run, path, name = frame.run, frame.node.path, frame.operation.name
    await run.read_inbox()
    if frame.key not in run.log.awaited:
        now = run.inbox.now()
        until = None if delay is None else deadline("The wait", delay, now)
        wait = Wait("signal" if name else "sleep", path[-1], path, name or None, until, now)
        run.record(Awaited(frame.key, frame.operation, wait))
    return run.log.awaited[frame.key].wait


async def _sleep_in_place(frame: Frame, until: float) -> None:
    run = frame.run
    run.sleeping[frame] = until
    try:
        while (left := until - run.inbox.now()) > 0:
            await asyncio.sleep(clock.pause(left))
            if clock.is_virtual and _only_sleeps(run) and not ready_keys(run):
                timers = [on.until for on in run.blocked.values() if isinstance(on, Wait)]
                clock.skip(min(filter(None, [*timers, *run.sleeping.values()])) - run.inbox.now())
    finally:
        del run.sleeping[frame]


def _only_sleeps(run: RunContext) -> bool:
    """Whether every branch that is under way sleeps in place."""
    forks = {above.fork for frame in run.sleeping for above in frame.upwards() if above.fork}
    return len(run.sleeping) == 1 + sum(min(fork.working, fork.slots) - 1 for fork in forks)


def ready_keys(run: RunContext) -> list[str]:
    """The positions at which a branch has stopped, and could go on now."""
    signals, now = run.inbox.signals(), run.inbox.now()

    def is_ready(key: str, on: Wait | str) -> bool:
        if isinstance(on, str):
            return on in run.log.decisions
        return key in signals or (on.until is not None and on.until <= now)

    return [key for key, on in run.blocked.items() if is_ready(key, on)]


async def steer(frame: Frame) -> list[Message]:
    """If the model step `frame` answers the user, add what they have sent to steer the run."""
    run, callers = frame.run, list(frame.upwards())[1:]
    if frame.private or any(up.private or up.operation.kind != "call" for up in callers):
        return []
    # Another agent would find them in the conversation, and its guard would not have seen them.
    around = input_guards(frame)
    if any(g.input and g not in around for g in guards_of(run.settings, run.agents.values())):
        return []
    if run.inbox.is_behind:
        await run.read_inbox()
    found = run.inbox.steering()
    if child_key(frame.key, 0) in run.reached:  # A filter's verbs must replay on the same input.
        found = {id: found[id] for id in run.log.steered.get(frame.key, ()) if id in found}
    if tuple(found) != run.log.steered.get(frame.key, ()):
        run.record(Steered(frame.key, tuple(found)))
    messages = [await _guarded(frame, id, message) for id, (message, _) in found.items()]
    run.taking[frame.key] = list(found)
    for message, (_, writes) in zip(messages, found.values(), strict=True):
        frame.say(message)
        for write in writes:
            frame.write(write)
    return messages


async def _guarded(frame: Frame, item_id: str, message: Message) -> Message:
    try:
        return message.replace(text=await check_from_user(frame, message.text))
    except Abort as abort:
        if isinstance(abort.error, Blocked):  # The block is this message's answer.
            frame.run.inbox.take(item_id)
        raise
