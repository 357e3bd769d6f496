"""The records that begin, resume and cancel a turn, and the rules on when each is allowed."""

from __future__ import annotations

import time
from collections.abc import Mapping

from msgspec.structs import replace

from retinue.kernel import (
    ACCEPTED,
    Answer,
    Decided,
    Decision,
    Deny,
    Limits,
    Resumed,
    RunCancelled,
    RunExists,
    RunLog,
    RunStart,
    RunStop,
    SessionError,
    SessionPaused,
    StateError,
    UsageError,
    difference,
    fix_surrogates,
    to_jsonable,
)
from retinue.sessions.hold import Hold
from retinue.sessions.reading import SHARED, decoded


async def begin(hold: Hold, start: RunStart) -> None:
    if start.run_id in hold.reading.ends:
        raise RunExists(
            f"Session {hold.session_id!r} has had run {start.run_id!r} already, so nothing was "
            "run. Read it with runner.result, or resume it."
        )
    turn = hold.journal.turn
    if turn and not turn.over:
        pending = turn.pending()
        in_doubt = turn.status == "running" and any(item.kind == "in_doubt" for item in pending)
        if in_doubt or (pending and turn.status == "paused"):
            listed = ", ".join(f"{item.id} ({item.kind}: {item.prompt})" for item in pending)
            raise SessionPaused(
                f"Session {hold.session_id!r} awaits a decision, so it takes no new message. "
                f"Resume it with one, or cancel it. Pending: {listed}",
                pending=pending,
            )
        hold.publish = hold.reading.unpublished()
    if (shared := hold.lease.shared) is None:
        shared = await hold.store.shared(hold.lease.header.app_name, hold.user_id)
    news = []
    if turn or shared:
        values = hold.journal.outcome()[0].values if turn else {}
        known = {key: value for key, value in values.items() if key.startswith(SHARED)}
        news = difference(known, decoded({**shared, **hold.publish}))
    hold.append(replace(start, time=_now(), shared=news))
    await hold.commit()


async def resume(hold: Hold, decisions: Mapping[str, Decision], limits: Limits | None) -> None:
    """Record `decisions`, all or none. On a finished run, with none, it does nothing."""
    turn = hold.journal.turn
    if turn is None:
        raise SessionError(f"Session {hold.session_id!r} has no run to resume. Send it a message.")
    if turn.status == "cancelled":
        raise RunCancelled(
            f"The run in session {hold.session_id!r} was cancelled, and what was pending is void. "
            "Send a new message."
        )
    now = _now()
    for record in [Decided(id, valid, now) for id, valid in _checked(turn, decisions).items()]:
        hold.append(record)
    if not turn.over:
        hold.append(Resumed(now, limits.changes() if limits else {}))
        await hold.commit(sync=bool(decisions))


async def deny_doubts(hold: Hold) -> None:
    """Close each step in doubt as interrupted, and run nothing."""
    now = _now()
    for item in hold.journal.turn.pending() if hold.journal.turn else ():
        if item.kind == "in_doubt":
            hold.append(Decided(item.id, Deny(), now))
    await hold.commit(sync=True)


async def cancel(hold: Hold, run_id: str) -> bool:
    """End run `run_id`, unless it has ended. Returns whether it is now cancelled."""
    turn = hold.journal.turn
    if turn is None or turn.start.run_id != run_id:
        return True  # Its holder cancelled it, and the next run has come and gone.
    if not turn.over:
        hold.append(RunStop("cancelled", turn.seconds, turn.stop.effects if turn.stop else []))
        hold.publish = hold.reading.unpublished()
        await hold.commit(sync=True)
    return turn.status == "cancelled"


def _now() -> float:
    return time.time_ns() // 1_000_000 / 1000


def _checked(turn: RunLog, decisions: Mapping[str, Decision]) -> dict[str, Decision]:
    pending = {item.id: item for item in turn.pending()}
    valid: dict[str, Decision] = {}
    for id, decision in decisions.items():
        if id not in pending:
            fact = "has been used already" if id in turn.decisions else "is not a pending id"
            still = f"Still pending: {', '.join(pending)}." if pending else "Nothing is pending."
            raise SessionError(f"{id!r:.80} {fact}, so nothing was resumed. {still}")
        kind = pending[id].kind
        if not isinstance(decision, ACCEPTED[kind]):
            takes = ", ".join(f"{option.__name__}(...)" for option in ACCEPTED[kind])
            raise UsageError(f"The {kind} {id} takes one of {takes}, not {decision!r:.80}.")
        if isinstance(decision, Deny):
            decision = Deny(fix_surrogates(str(decision.note)))
        elif isinstance(decision, Answer):
            try:
                decision = Answer(to_jsonable(decision.value))
            except StateError as error:
                raise StateError(f"The answer to {id} cannot be stored: {error}.") from None
        valid[id] = decision
    return valid
