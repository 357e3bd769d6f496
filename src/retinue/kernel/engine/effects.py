"""Keeping an effect from happening twice. Tools and steps both run through here."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from retinue.kernel.engine.decisions import answer_in
from retinue.kernel.engine.frame import Frame
from retinue.kernel.engine.threads import invoke
from retinue.kernel.journal.effects import ORIGINAL
from retinue.kernel.journal.records import Attempt, Decided, now
from retinue.kernel.types.events import Warned
from retinue.kernel.types.failure import as_agent_error
from retinue.kernel.types.frozen import freeze
from retinue.kernel.types.jsonable import digest
from retinue.kernel.types.pending import Answer, Decision, Deny, Pending, Reconcile, Retry

MAX_RECONCILED_ATTEMPTS = 3  # Then a person is asked, or an effect that always hangs would loop.


class Work(Struct, kw_only=True):
    """A tool's or a step's function, ready to run. `owner` is the frame whose context it uses."""

    name: str
    run: Callable[[], Awaitable[Any]]
    owner: Frame
    has_effect: bool = True
    idempotent: bool = False
    arguments: dict[str, Any] | None = None
    reconcile: Reconcile | None = None
    timeout: float | None = None


async def run_once(frame: Frame, work: Work) -> Any:
    """Do `work` unless it is in doubt, or give the result that was decided for it."""
    run, effects = frame.run, frame.run.log.effects
    attempt = _next_attempt(frame, work) if work.has_effect else None
    if attempt and attempt.inherited:
        run.record(attempt)
        attempt = attempt.replace(inherited=False, repeats="")
    while True:
        if doubt := effects.doubt(frame.key):
            decision = run.log.decisions.get(doubt.id) or await _reconcile(frame, work, doubt)
            if decision is None:
                raise frame.suspend(doubt.id)
            if isinstance(decision, Answer | Deny):
                return answer_in(frame, decision)
            attempt = attempt or _next_attempt(frame, work)
        if attempt and run.draining:
            run.abort(run.draining)
        if run.aborted:
            raise run.aborted
        if attempt:
            run.record(attempt.replace(time=now()) if doubt else attempt)
        await run.commit(sync=bool(attempt and not attempt.idempotent))
        timeout = None if work.timeout is None else asyncio.timeout(work.timeout)
        try:
            work.owner.idempotency_key = attempt.idempotency_key if attempt else None
            if timeout is None:
                return await work.run()
            async with timeout:
                return await work.run()
        except TimeoutError:
            if timeout is None or not timeout.expired():
                raise
            if not effects.doubt(frame.key):
                raise TimeoutError(
                    f"{work.name} gave no result within {work.timeout:g} s"
                ) from None
        except asyncio.CancelledError:
            if not run.aborted and (doubt := effects.doubt(frame.key)):  # A caller's timeout.
                decision = await _reconcile(frame, work, doubt)
                if isinstance(decision, Answer):
                    return answer_in(frame, decision)
                if decision is None:
                    frame.pause_is_due, run.blocked[frame.key] = True, doubt.id
            raise
        finally:
            work.owner.idempotency_key = None


def idempotency_key(frame: Frame) -> str:
    identity = frame.run.log.effects.run_identity
    return frame.idempotency_key or digest([identity, frame.key, frame.children], size=16)


def _next_attempt(frame: Frame, work: Work) -> Attempt:
    """The record of running `work` now, under the key of any earlier attempt at the same effect."""
    effects = frame.run.log.effects
    attempt = Attempt(
        key=frame.key,
        operation=frame.operation,
        path=frame.node.path,
        tool=work.name,
        arguments=work.arguments,
        idempotency_key=idempotency_key(work.owner),
        time=now(),
        idempotent=work.idempotent,
    )
    if earlier := effects.attempts.get(frame.key):
        if earlier[-1].operation == frame.operation and earlier[-1].idempotency_key:
            return attempt.replace(idempotency_key=earlier[-1].idempotency_key)
    elif name := effects.repeated_by(attempt):
        # Code that caught a step's error has seen it, and tries again on purpose.
        is_sibling = name.rpartition(".")[0] == frame.key.rpartition(".")[0]
        on_purpose = is_sibling and name in effects.caught
        # A fork has its own idempotency keys, so nothing would stop an idempotent repeat there.
        idempotent = work.idempotent and not name.startswith(ORIGINAL)
        return attempt.replace(
            idempotent=idempotent,
            idempotency_key=effects.unseen[name].idempotency_key,
            repeats=name,
            inherited=not (idempotent or on_purpose),
        )
    return attempt


async def _reconcile(frame: Frame, work: Work, doubt: Pending) -> Decision | None:
    """What the user's own check says of `doubt`, recorded as its decision."""
    if work.reconcile is None or doubt.idempotency_key is None:
        return None
    if frame.run.log.effects.attempts[frame.key][-1].repeats.startswith(ORIGINAL):
        return None  # The check would find nothing under the fork's key, and so allow the repeat.
    may_yet_act = frame.thread_runs_on
    decision: Answer | Retry | None
    try:
        decision = await invoke(frame.context(), work.reconcile, doubt.idempotency_key)
        if isinstance(decision, Answer):
            decision = Answer(freeze(decision.value))
        elif not isinstance(decision, Retry | None):
            raise TypeError(f"It must return Answer(result), Retry() or None, not {decision!r:.80}")
    except Exception as error:
        reason = as_agent_error(error, frame.node.path).reason
        frame.emit(Warned(f"The reconcile check of {work.name} failed with {reason}"))
        return None
    attempts = sum(not attempt.inherited for attempt in frame.run.log.effects.attempts[frame.key])
    may_retry = not may_yet_act and attempts < MAX_RECONCILED_ATTEMPTS
    if decision is None or (isinstance(decision, Retry) and not may_retry):
        return None
    frame.run.record(Decided(doubt.id, decision, now(), source="reconcile"))
    return decision
