"""The records that begin, resume and cancel a run, and the rules on when each is allowed."""

from __future__ import annotations

from collections.abc import Mapping

from retinue.agents.remote.agent import cancel_remote_tasks
from retinue.kernel import (
    SHARED,
    BaseAgent,
    Caller,
    Decision,
    Failure,
    Limits,
    Resumed,
    RunCancelled,
    RunExists,
    RunLog,
    RunStart,
    RunStop,
    SessionBusy,
    SessionError,
    SessionPaused,
    Write,
    count_events,
    now,
)
from retinue.runner.background import pass_on_end
from retinue.runner.closing import Closing, erase_unjudged
from retinue.runner.decisions import decide, refuse_repeat
from retinue.sessions.unfinished import awaits_person, goes_on, is_owed, retry_at
from retinue.sessions.writer import SessionWriter

INTERRUPTED = "The run was interrupted. It can be resumed."
CANCELLED = "The run was cancelled."


async def begin(writer: SessionWriter, start: RunStart, reply: bool = True) -> None:
    """Begin a run. With no `reply` it ends at once, so its message only joins the conversation."""
    journal, last, closing = writer.journal, writer.journal.run, None
    if start.run_id in journal.run_ids:
        raise run_exists(writer.session_id, start.run_id)
    await writer.read_shared()
    if last and not last.over:
        refuse_if_unfinished(last, writer.session_id)
        erase_unjudged(writer)
        closing = Closing(writer)
    start = _with_caller(start, start.caller) if start.caller else start
    writer.append(start.replace(time=now(), seq=count_events(last) if last else 0))
    for write in start.writes:
        if write.key.startswith(SHARED):
            journal.shared.stamp(write, write.value, "")
    while journal.shared.unrecorded:
        writer.append(journal.shared.unrecorded.popleft())
    if not reply:
        writer.append(RunStop("ok", 0, time=now()))
    await writer.commit()
    if closing:
        await closing.report()


def run_exists(session_id: str, run_id: str) -> RunExists:
    return RunExists(
        f"Session {session_id!r} has had run {run_id!r} already, so nothing was run. Read it with "
        "runner.result, or resume it."
    )


def _with_caller(start: RunStart, caller: Caller) -> RunStart:
    """A guard checks only the message, so under one the caller's other text becomes part of it."""
    cleared = [Write(key, None, "delete") for key in caller.cleared if not key.startswith(SHARED)]
    start = start.replace(writes=[*cleared, *start.writes])
    if not (start.held and (caller.context or caller.history)):
        return start
    earlier = [f"[{message.role}]: {message.text}" for message in caller.history if message.text]
    return start.replace(
        message="\n\n".join(filter(None, [caller.context, *earlier, start.message])),
        media=(*(file for message in caller.history for file in message.media), *start.media),
        caller=caller.replace(context="", history=()),
    )


def refuse_if_unfinished(run: RunLog, session_id: str) -> None:
    if awaits_person(run):
        pending = run.pending()
        listed = ", ".join(f"{item.id} ({item.kind}: {item.prompt})" for item in pending)
        raise SessionPaused(
            f"Session {session_id!r} awaits a decision, so it takes no new message. "
            f"Resume it with one, or cancel it. Pending: {listed}",
            pending=pending,
        )
    if retry_at(run) is not None:
        raise SessionBusy(
            f"The run in session {session_id!r} failed as it was replayed, probably under changed "
            "code, and is tried again later. A new message would drop it. Use runner.enqueue, "
            "resume it with the code that began it, or cancel it."
        )
    if is_owed(run):
        waits = " and ".join(map(str, run.waits()[:5]))
        fact = f"waits for {waits}" if waits else "was queued, and has yet to finish"
        raise SessionBusy(
            f"The run in session {session_id!r} {fact}, so the session takes no new message now. "
            "Use runner.enqueue to have it answered afterwards, or cancel the run."
        )


async def resume(
    writer: SessionWriter,
    decisions: Mapping[str, Decision],
    limits: Limits | None,
    request_id: str,
    by: str | None,
    agents: Mapping[str, BaseAgent],
) -> None:
    """Record `decisions`, all or none. On a finished run, with none, it does nothing."""
    run, session_id = writer.journal.run, writer.session_id
    if run is None:
        raise SessionError(f"Session {session_id!r} has no run to resume. Send it a message.")
    refuse_repeat(writer.journal, request_id)
    if run.status == "cancelled" and not (decisions and run.pending()):
        raise RunCancelled(
            f"The run in session {session_id!r} was cancelled, and what was pending is void. "
            "Send a new message."
        )
    await writer.read_shared()
    if any(asked.pending.expires_at for asked in run.asked.values()):
        await writer.inbox.read()  # For the store's clock.
    rows = writer.journal.rows
    decide(writer, decisions, "", by, agents)
    has_decided = writer.journal.rows > rows
    if not run.over:
        writer.append(Resumed(now(), limits.changes() if limits else {}, request_id))
    await writer.commit(sync=has_decided)


async def cancel(writer: SessionWriter, run_id: str, agents: Mapping[str, BaseAgent]) -> bool:
    """End run `run_id`, unless it has ended. Returns whether it is now cancelled."""
    run = writer.journal.run
    if run is None or run.id != run_id:
        return True  # The session's holder cancelled that run, and the next has come and gone.
    if not run.over:
        await pass_on_end(writer, error := RunCancelled(CANCELLED))
        await writer.read_shared()
        erase_unjudged(writer)
        failure = Failure.of(error)
        stop = RunStop("cancelled", run.seconds, [], failure.message, failure, now())
        writer.append(stop.replace(cut_short=run.cut_short))
        closing = Closing(writer)
        await writer.commit(sync=True)
        await closing.report()
        await cancel_remote_tasks(run, agents)
    return run.status == "cancelled"


async def interrupt(writer: SessionWriter, run_id: str) -> None:
    """Keep schedulers from resuming run `run_id`, if its process died or closed."""
    run = writer.journal.run
    if run and run.id == run_id and goes_on(run):
        failure = Failure.of(RunCancelled(INTERRUPTED, code="interrupted"))
        writer.append(RunStop("interrupted", run.seconds, [], INTERRUPTED, failure, now()))
        await writer.commit()
