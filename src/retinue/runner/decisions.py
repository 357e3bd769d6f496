"""Checking people's decisions, and recording them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from retinue.kernel import (
    Allow,
    Answer,
    BadCall,
    BadEdit,
    BaseAgent,
    BaseTool,
    Decided,
    Decision,
    Deny,
    Journal,
    Pending,
    Retry,
    RunExists,
    RunLog,
    SessionError,
    StateError,
    UsageError,
    WarningRecord,
    fix_surrogates,
    freeze,
    now,
    to_jsonable,
)
from retinue.sessions.writer import SessionWriter

ACCEPTED: dict[str, tuple[type[Decision], ...]] = {
    "approval": (Allow, Deny, Answer),
    "question": (Answer, Deny),
    "in_doubt": (Retry, Answer, Deny),
}


def refuse_repeat(journal: Journal, request_id: str) -> None:
    if request_id in journal.request_ids:
        raise RunExists(
            f"Session {journal.session_id!r} has had request {request_id!r} already, so nothing "
            "was decided or resumed. Read the run with runner.result."
        )


def decide(
    writer: SessionWriter,
    decisions: Mapping[str, Decision],
    request_id: str,
    by: str | None,
    agents: Mapping[str, BaseAgent],
) -> None:
    """Append `decisions`, all or none, and deny what has expired."""
    run, time = writer.journal.run, writer.inbox.now()
    assert run is not None
    refuse_repeat(writer.journal, request_id)
    late = [item for item in _expired(run, time) if item.id in decisions]
    valid = _checked(run, decisions, agents, late)
    expire(writer, time)
    for id, decision in valid.items():
        writer.append(Decided(id, decision, now(), by, request_id=request_id))
    for item in late:
        text = f"The approval of {item.tool} had expired, so the decision on it was not taken."
        writer.append(WarningRecord("", item.agent, text))


def refuse_used(run: RunLog, decisions: Mapping[str, Decision]) -> None:
    """Raise if one of the ids has been decided. Any reader can tell that, without the lease."""
    _checked(run, {id: each for id, each in decisions.items() if id in run.decisions}, {}, [])


def expire(writer: SessionWriter, time: float) -> None:
    """Deny each pending item that has expired by `time`."""
    for item in _expired(writer.journal.run, time) if writer.journal.run else ():
        writer.append(Decided(item.id, Deny("The approval expired."), time, source="expiry"))


def _expired(run: RunLog, time: float) -> list[Pending]:
    return [item for item in run.pending() if item.expires_at and item.expires_at <= time]


async def deny_doubts(writer: SessionWriter) -> None:
    """Close each step in doubt as interrupted, and run nothing."""
    for item in writer.journal.run.pending() if writer.journal.run else ():
        if item.kind == "in_doubt":
            writer.append(Decided(item.id, Deny(), now()))
    await writer.commit(sync=True)


def _checked(
    run: RunLog,
    decisions: Mapping[str, Decision],
    agents: Mapping[str, BaseAgent],
    late: list[Pending],
) -> dict[str, Decision]:
    """The decisions as they are stored, without those on the items that are `late`."""
    pending = {item.id: item for item in run.pending()}
    valid: dict[str, Decision] = {}
    for id, decision in decisions.items():
        if id not in pending:
            fact = "has been used already" if id in run.decisions else "is not a pending id"
            if id in run.decided and run.decided[id].source == "expiry":
                fact = "has expired"
            still = f"Still pending: {', '.join(pending)}." if pending else "Nothing is pending."
            raise SessionError(f"{id!r:.80} {fact}, so nothing was resumed. {still}")
        kind = pending[id].kind
        if not isinstance(decision, ACCEPTED[kind]):
            takes = ", ".join(f"{option.__name__}(...)" for option in ACCEPTED[kind])
            text = f"The {kind} {id} takes one of {takes}, not {decision!r:.80}."
            raise UsageError(text, pending_id=id, pending_kind=kind)
        if pending[id] not in late:
            valid[id] = decision = storable(id, decision)
            if isinstance(decision, Allow) and decision.arguments is not None:
                _check_edit(run, pending[id], decision.arguments, agents)
    return valid


def storable(id: str, decision: Decision) -> Decision:
    """The decision on `id` as a journal keeps it."""
    if isinstance(decision, Deny):
        return Deny(fix_surrogates(str(decision.note)))
    try:
        if isinstance(decision, Allow) and (edit := decision.arguments) is not None:
            if not isinstance(edit, Mapping):
                raise UsageError(f"arguments is {edit!r:.80}. Give a dict of all the arguments.")
            return Allow(to_jsonable(dict(edit)))
        return Answer(freeze(decision.value)) if isinstance(decision, Answer) else decision
    except StateError as error:
        raise StateError(f"The answer to {id} cannot be stored: {error}.") from None


def _check_edit(
    run: RunLog, item: Pending, arguments: dict[str, Any], agents: Mapping[str, BaseAgent]
) -> None:
    """Replay validates an edit too, but by then the other decisions may have been carried out."""
    if run.asked[item.id].operation.kind != "tool":
        raise UsageError(f"{item.id} is about a step, whose arguments cannot be edited.")
    for tool in agents[item.agent].tools if item.agent in agents else ():
        if isinstance(tool, BaseTool) and tool.name == item.tool:
            try:
                tool.validate(to_jsonable(arguments))
            except BadCall as fault:
                raise BadEdit.of(item, fault) from None
