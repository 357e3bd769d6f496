"""The records that begin, resume and cancel a run, and the rules on when each is allowed."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from retinue.kernel import (
    ACCEPTED,
    SHARED,
    Answer,
    Decided,
    Decision,
    Deny,
    Failure,
    Journal,
    Limits,
    Resumed,
    RunCancelled,
    RunExists,
    RunLog,
    RunStart,
    RunStop,
    SessionError,
    SessionPaused,
    SharedChanges,
    StateError,
    UsageError,
    WarningRecord,
    count_events,
    fix_surrogates,
    freeze,
    now,
    shared_changes,
)
from retinue.sessions.writer import SessionWriter


async def begin(writer: SessionWriter, start: RunStart) -> None:
    journal, last = writer.journal, writer.journal.run
    if start.run_id in journal.run_ids:
        raise RunExists(
            f"Session {writer.session_id!r} has had run {start.run_id!r} already, so nothing was "
            "run. Read it with runner.result, or resume it."
        )
    if last and not last.over:
        _refuse_if_paused(last, writer.session_id)
    await writer.read_shared()
    ending = writer.end_run(_unpublished(journal)) if last and not last.over else None
    writer.append(start.replace(time=now(), seq=count_events(last) if last else 0))
    for write in start.writes:
        if write.key.startswith(SHARED):
            journal.shared.stamp(write, write.value, "")
    while journal.shared.unrecorded:
        writer.append(journal.shared.unrecorded.popleft())
    await writer.commit()
    if ending and ending.conflicts:
        writer.append(WarningRecord("", start.agent, warn_of_conflicts(writer, ending.conflicts)))


def _unpublished(journal: Journal) -> SharedChanges:
    assert journal.run is not None
    return shared_changes(journal.run, journal.outcome()[0])


def warn_of_conflicts(writer: SessionWriter, keys: list[str]) -> str:
    text = (
        f"An unfinished run in session {writer.session_id!r} was closed without its changes to "
        f"{', '.join(map(repr, keys))}, because another session had changed the same parts."
    )
    logging.getLogger("retinue").warning("%s", text)
    return text


def _refuse_if_paused(run: RunLog, session_id: str) -> None:
    pending = run.pending()
    crashed_in_doubt = run.status == "running" and any(p.kind == "in_doubt" for p in pending)
    if crashed_in_doubt or (pending and run.status == "paused"):
        listed = ", ".join(f"{item.id} ({item.kind}: {item.prompt})" for item in pending)
        raise SessionPaused(
            f"Session {session_id!r} awaits a decision, so it takes no new message. "
            f"Resume it with one, or cancel it. Pending: {listed}",
            pending=pending,
        )


async def resume(
    writer: SessionWriter, decisions: Mapping[str, Decision], limits: Limits | None, request_id: str
) -> None:
    """Record `decisions`, all or none. On a finished run, with none, it does nothing."""
    run, session_id = writer.journal.run, writer.session_id
    if run is None:
        raise SessionError(f"Session {session_id!r} has no run to resume. Send it a message.")
    if request_id in writer.journal.request_ids:
        raise RunExists(
            f"Session {session_id!r} has had request {request_id!r} already, so nothing was "
            "decided or resumed. Read the run with runner.result."
        )
    if run.status == "cancelled" and not (decisions and run.pending()):
        raise RunCancelled(
            f"The run in session {session_id!r} was cancelled, and what was pending is void. "
            "Send a new message."
        )
    await writer.read_shared()
    time = now()
    for record in [Decided(id, valid, time) for id, valid in _checked(run, decisions).items()]:
        writer.append(record)
    if not run.over:
        writer.append(Resumed(time, limits.changes() if limits else {}, request_id))
    await writer.commit(sync=bool(decisions))


async def deny_doubts(writer: SessionWriter) -> None:
    """Close each step in doubt as interrupted, and run nothing."""
    for item in writer.journal.run.pending() if writer.journal.run else ():
        if item.kind == "in_doubt":
            writer.append(Decided(item.id, Deny(), now()))
    await writer.commit(sync=True)


async def cancel(writer: SessionWriter, run_id: str) -> bool:
    """End run `run_id`, unless it has ended. Returns whether it is now cancelled."""
    run = writer.journal.run
    if run is None or run.id != run_id:
        return True  # The session's holder cancelled that run, and the next has come and gone.
    if not run.over:
        await writer.read_shared()
        changes = _unpublished(writer.journal)
        failure = Failure.of(RunCancelled("The run was cancelled."))
        writer.append(RunStop("cancelled", run.seconds, [], failure.message, failure, now()))
        ending = writer.end_run(changes)
        await writer.commit(sync=True)
        if ending.conflicts:
            warn_of_conflicts(writer, ending.conflicts)
    return run.status == "cancelled"


def _checked(run: RunLog, decisions: Mapping[str, Decision]) -> dict[str, Decision]:
    pending = {item.id: item for item in run.pending()}
    valid: dict[str, Decision] = {}
    for id, decision in decisions.items():
        if id not in pending:
            fact = "has been used already" if id in run.decisions else "is not a pending id"
            still = f"Still pending: {', '.join(pending)}." if pending else "Nothing is pending."
            raise SessionError(f"{id!r:.80} {fact}, so nothing was resumed. {still}")
        kind = pending[id].kind
        if not isinstance(decision, ACCEPTED[kind]):
            takes = ", ".join(f"{option.__name__}(...)" for option in ACCEPTED[kind])
            raise UsageError(f"The {kind} {id} takes one of {takes}, not {decision!r:.80}.")
        valid[id] = storable(id, decision)
    return valid


def storable(id: str, decision: Decision) -> Decision:
    """The decision on `id` as a journal keeps it."""
    if isinstance(decision, Deny):
        return Deny(fix_surrogates(str(decision.note)))
    try:
        return Answer(freeze(decision.value)) if isinstance(decision, Answer) else decision
    except StateError as error:
        raise StateError(f"The answer to {id} cannot be stored: {error}.") from None
