"""The verbs `step` and `ask`, and the guard that keeps an effect from happening twice."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import structs

from retinue.kernel import context
from retinue.kernel.engine.frame import Frame
from retinue.kernel.engine.state import State
from retinue.kernel.engine.threads import invoke
from retinue.kernel.journal.records import Asked, Attempt, key_order
from retinue.kernel.types.errors import Denied, Halt, StateError, UsageError
from retinue.kernel.types.events import Waiting
from retinue.kernel.types.jsonable import digest, fix_surrogates, to_jsonable
from retinue.kernel.types.pending import Answer, Decision, Deny, Pending


async def step(
    caller: Frame, name: str, fn: Callable[..., Any], args: tuple[Any, ...], idempotent: bool
) -> Any:
    if not (isinstance(name, str) and callable(fn)):
        raise UsageError("A step takes a name, a function and its arguments: step('pay', pay, 5).")

    async def work(frame: Frame, args: tuple[Any, ...]) -> Any:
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
                frame.edited = State(caller).flush()
            finally:
                caller.effects = effects
        try:
            return to_jsonable(result)
        except StateError as error:
            raise StateError(f"The result of step {name!r} cannot be stored: {error}.") from None

    what = f"step {fix_surrogates(name)} #{digest([_argument(arg) for arg in args])}"
    frame = caller.verb(what, caller.place)
    if (done := caller.run.turn.done.get(frame.key)) and done.actions:  # Even if it failed.
        caller.actions = structs.replace(done.actions)
    try:
        return to_jsonable((await frame.perform(work, args)).result)
    finally:
        if done:
            State(caller).refresh(done.edited)


def _argument(value: Any) -> Any:
    try:
        return to_jsonable(value)
    except StateError:
        return type(value).__name__  # A live object, such as a client, counts by its type.


async def ask(caller: Frame, question: str) -> Any:
    if not isinstance(question, str):
        raise UsageError(f"A question is text, not {type(question).__name__}.")
    question = fix_surrogates(question)

    async def work(frame: Frame, question: str) -> Any:
        return _outcome(frame, await _decide(frame, _pending(frame, "question", question)))

    frame = caller.verb(f"ask #{digest(question)}", caller.place)
    return to_jsonable((await frame.perform(work, question)).result)


async def guard(
    frame: Frame,
    work: Callable[[], Awaitable[Any]],
    name: str,
    idempotent: bool,
    *,
    arguments: dict[str, Any] | None = None,
    needs_approval: bool = False,
    caution: Callable[[], Awaitable[str]] | None = None,
    timeout: float | None = None,
) -> Any:
    """Do `work` once it is approved and not in doubt, or give what a person decided instead."""
    run, turn = frame.run, frame.run.turn
    # An approval that was asked for is waited for, even if today's code would not ask.
    if needs_approval or (turn.asked and turn.pending_id(frame.key, "approval") in turn.asked):
        prompt = f"Allow {name}? {await caution() if caution else ''}".rstrip()
        pending = _pending(frame, "approval", prompt, name, arguments)
        decision = await _decide(frame, pending)
        if isinstance(decision, Answer | Deny):
            return _outcome(frame, decision)
    if run.repeats and not idempotent and _is_repeat(frame):
        prompt = f"A filter is about to run {name} a second time. Did the first take effect?"
        decision = await _decide(frame, _pending(frame, "in_doubt", prompt, name, arguments))
        if isinstance(decision, Answer | Deny):
            return _outcome(frame, decision)
    if doubt := turn.attempts and turn.doubt(frame.key):
        decision = await _decide(frame, doubt)
        if isinstance(decision, Answer | Deny):
            return _outcome(frame, decision)
    if run.stop:
        raise run.stop
    if doubt or not idempotent:
        # A tool has a context of its own, and a step's function uses its caller's.
        key = context.InvocationContext(
            frame.parent if arguments is None else frame
        ).idempotency_key
        run.turn.add(
            Attempt(frame.key, frame.what, frame.place.path, fix_surrogates(name), arguments, key)
        )
        if run.durable:
            await run.commit(sync=True)
    attempt = _attempt(frame, work)
    return await (attempt if timeout is None else _within(timeout, name, attempt))


async def _attempt(frame: Frame, work: Callable[[], Awaitable[Any]]) -> Any:
    """Do `work`. If it has an effect and any timeout cuts it short, it is in doubt."""
    try:
        return await work()
    except asyncio.CancelledError:
        if not frame.run.stop and (doubt := frame.run.turn.doubt(frame.key)):
            frame.waiting = True  # Whoever handles the timeout then meets the pause.
            frame.emit(Waiting(doubt.replace(arguments=to_jsonable(doubt.arguments))))
        raise


async def _within(timeout: float, name: str, work: Awaitable[Any]) -> Any:
    clock = asyncio.timeout(timeout)
    try:
        async with clock:
            return await work
    except TimeoutError:
        if clock.expired():
            raise TimeoutError(f"{name} gave no result within {timeout:g} s") from None
        raise


def _is_repeat(frame: Frame) -> bool:
    """Whether a filter above is running again what has made this same attempt before."""
    run, above = frame.run, frame
    while above.parent is not above:
        below, above = above, above.parent
        first_pass = run.repeats.get(above.key, 0)
        if first_pass and key_order(below.key)[-1] >= first_pass:
            starts = tuple(f"{above.key}.{number}." for number in range(first_pass))
            for key, attempts in run.turn.attempts.items():
                if attempts[0].what == frame.what and f"{key}.".startswith(starts):
                    return True
    return False


def _pending(frame: Frame, kind: Any, prompt: str, *tool: Any) -> Pending:
    place = frame.place
    pending_id = frame.run.turn.pending_id(frame.key, kind)
    return Pending(pending_id, kind, place.agent.name, place.path, prompt, *tool)


async def _decide(frame: Frame, pending: Pending) -> Decision:
    """The decision on `pending`. If there is none yet, the run pauses here."""
    run, turn = frame.run, frame.run.turn
    asked = turn.asked.get(pending.id)
    if asked and (before := digest(asked.pending.arguments)) != (now := digest(pending.arguments)):
        what = f"approve {pending.tool} #"
        raise frame.mismatch(what + before, what + now, frame.key)
    if pending.id in turn.decisions:
        return turn.decisions[pending.id]
    if not asked and pending != turn.doubt(frame.key):  # Such an attempt is its own question.
        run.turn.add(Asked(frame.key, frame.what, pending))
        await run.commit()
    frame.emit(Waiting(pending.replace(arguments=to_jsonable(pending.arguments))))
    frame.halt = Halt()
    raise frame.halt


def _outcome(frame: Frame, decision: Decision) -> Any:
    if isinstance(decision, Answer):
        return to_jsonable(decision.value)
    assert isinstance(decision, Deny)
    raise Denied(decision.note, path=frame.place.path)
