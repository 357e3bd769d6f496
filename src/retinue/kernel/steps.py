"""The verbs `step` and `ask`, and the guard that keeps an effect from happening twice."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import structs

from retinue.kernel import context
from retinue.kernel.data import clean, digest, plain
from retinue.kernel.errors import Denied, Halt, StateError, UsageError
from retinue.kernel.events import Waiting
from retinue.kernel.frame import Frame
from retinue.kernel.pending import Answer, Decision, Deny, Pending
from retinue.kernel.records import Asked, Attempt
from retinue.kernel.threads import invoke


async def step(
    caller: Frame, name: str, fn: Callable[..., Any], args: tuple[Any, ...], idempotent: bool
) -> Any:
    if not (isinstance(name, str) and callable(fn)):
        raise UsageError("A step takes a name, a function and its arguments: step('pay', pay, 5).")

    async def work(frame: Frame) -> Any:
        # `fn` works through its caller's context, but what it does there is this step's doing.
        effects, caller.effects = caller.effects, frame.effects
        actions = caller.actions and structs.replace(caller.actions)
        try:
            ctx = context.InvocationContext(frame)
            result = await guard(frame, lambda: invoke(ctx, fn, *args), name, idempotent)
        finally:
            if caller.actions and caller.actions != actions:
                frame.actions = structs.replace(caller.actions)
            try:
                if caller.state is not None:
                    caller.state.flush()
            finally:
                caller.effects = effects
        try:
            return plain(result)
        except StateError as error:
            raise StateError(f"The result of step {name!r} cannot be stored: {error}.") from None

    caller.begin_verb()
    try:
        frame = caller.child()
        frame.expect(f"step {clean(name)} #{digest([_argument(arg) for arg in args])}")
        if (done := caller.run.turn.done.get(frame.key)) and done.actions:  # Even if it failed.
            caller.actions = structs.replace(done.actions)
        return plain((await frame.perform(work)).result)
    finally:
        caller.end_verb()


def _argument(value: Any) -> Any:
    try:
        return plain(value)
    except StateError:
        return type(value).__name__  # A live object, such as a client, counts by its type.


async def ask(caller: Frame, question: str) -> Any:
    if not isinstance(question, str):
        raise UsageError(f"A question is text, not {type(question).__name__}.")
    question = clean(question)

    async def work(frame: Frame) -> Any:
        return _outcome(frame, await _decide(frame, _pending(frame, "question", question)))

    caller.begin_verb()
    try:
        frame = caller.child()
        frame.expect(f"ask #{digest(question)}")
        return plain((await frame.perform(work)).result)
    finally:
        caller.end_verb()


async def guard(
    frame: Frame,
    work: Callable[[], Awaitable[Any]],
    name: str,
    idempotent: bool,
    *,
    arguments: dict[str, Any] | None = None,
    needs_approval: bool = False,
    timeout: float | None = None,
) -> Any:
    """Do `work` once it is approved and not in doubt, or give what a person decided instead."""
    run, turn = frame.run, frame.run.turn
    # An approval that was asked for is waited for, even if today's code would not ask.
    if needs_approval or (turn.asked and turn.pending_id(frame.key, "approval") in turn.asked):
        pending = _pending(frame, "approval", f"Allow {name}?", name, arguments)
        decision = await _decide(frame, pending)
        if isinstance(decision, Answer | Deny):
            return _outcome(frame, decision)
    if doubt := turn.doubt(frame.key):
        decision = await _decide(frame, doubt)
        if isinstance(decision, Answer | Deny):
            return _outcome(frame, decision)
    if run.stop:
        raise run.stop
    if doubt or not idempotent:
        run.append(Attempt(frame.key, frame.what, frame.place.path, clean(name), arguments))
        await run.commit(sync=True)
    if timeout is None:
        return await work()
    try:
        async with asyncio.timeout(timeout) as clock:
            return await work()
    except TimeoutError:
        if not clock.expired():
            raise
    if doubt := turn.doubt(frame.key):
        await _decide(frame, doubt)
    raise TimeoutError(f"{name} gave no result within {timeout:g} s")


def _pending(frame: Frame, kind: Any, prompt: str, *tool: Any) -> Pending:
    place = frame.place
    pending_id = frame.run.turn.pending_id(frame.key, kind)
    return Pending(pending_id, kind, place.agent.name, place.path, prompt, *tool)


async def _decide(frame: Frame, pending: Pending) -> Decision:
    """The decision on `pending`. If there is none yet, the run pauses here."""
    run, turn = frame.run, frame.run.turn
    asked = turn.asked.get(pending.id)
    if asked and (before := digest(asked.pending.arguments)) != (now := digest(pending.arguments)):
        raise frame.mismatch(f"approve {pending.tool} #{before}", f"approve {pending.tool} #{now}")
    if pending.id in turn.decisions:
        return turn.decisions[pending.id]
    if not asked and pending.kind != "in_doubt":  # An attempt with no result is its own question.
        run.append(Asked(frame.key, frame.what, pending))
        await run.commit()
    frame.emit(Waiting(pending.replace(arguments=plain(pending.arguments))))
    frame.halt = Halt()
    raise frame.halt


def _outcome(frame: Frame, decision: Decision) -> Any:
    if isinstance(decision, Answer):
        return plain(decision.value)
    assert isinstance(decision, Deny)
    raise Denied(decision.note, path=frame.place.path)
