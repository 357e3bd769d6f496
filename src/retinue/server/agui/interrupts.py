"""What is pending as interrupts, and a client's answers to them as decisions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ag_ui.core import Interrupt, ResumeEntry

from retinue.kernel import (
    Allow,
    Answer,
    Decision,
    Deny,
    Pending,
    Retry,
    RunLog,
    SessionError,
    UsageError,
    to_jsonable,
)

FLAGS = {"approval": "approved", "in_doubt": "retry"}
REASONS = {"approval": "confirmation", "question": "input_required", "in_doubt": "retinue:in_doubt"}


def as_interrupt(pending: Pending, call_id: str | None) -> Interrupt:
    """`call_id` names the tool call that it is about, if the client was shown one."""
    schema: dict[str, Any] | None = None
    if flag := FLAGS.get(pending.kind):
        properties = {flag: {"type": "boolean"}, "note": {"type": "string"}}
        if pending.kind == "approval":
            properties["editedArgs"] = {"type": "object"}
        schema = {"type": "object", "properties": properties, "required": [flag]}
    return Interrupt(
        id=pending.id,
        reason="tool_call" if call_id and pending.kind == "approval" else REASONS[pending.kind],
        message=pending.prompt,
        tool_call_id=call_id,
        response_schema=schema,
        metadata={"pending": to_jsonable(pending)},
    )


def as_decisions(
    entries: Sequence[ResumeEntry], run: RunLog, decides: Callable[[Pending], bool]
) -> dict[str, Decision]:
    """The decisions among `entries` that are new. They cover all that the user `decides`, or none.

    A client must answer each interrupt that it knows of before it may go on, and its first try may
    have arrived. So an entry that repeats a decision, or drops a stale interrupt, is no error.
    """
    pending = {item.id: item for item in run.pending()}
    new: dict[str, Decision] = {}
    for entry in entries:
        id = entry.interrupt_id
        if id in new:
            raise UsageError(f"The interrupt {id} is answered twice. Give one entry for each.")
        if id in pending:
            new[id] = _decision(entry, pending[id].kind)
        elif entry.status != "cancelled":
            kind = run.asked[id].pending.kind if id in run.asked else "in_doubt"
            if id not in run.decisions or run.decisions[id] != _decision(entry, kind):
                raise SessionError(
                    f"The interrupt {id!r:.80} is not open: it is unknown, void, or was decided "
                    'otherwise. Nothing was resumed. Send it with the status "cancelled".'
                )
    theirs = [id for id, item in pending.items() if decides(item)]
    if not new.keys() & theirs:
        return new
    if missing := [id for id in theirs if id not in new]:
        raise UsageError(f"A resume answers every interrupt. It lacks {', '.join(missing)}.")
    # To answer their own, a user must also list those of others, and "cancelled" passes them by.
    passed = {e.interrupt_id for e in entries if e.status == "cancelled"}.difference(theirs)
    return {id: decision for id, decision in new.items() if id not in passed}


def _decision(entry: ResumeEntry, kind: str) -> Decision:
    payload = entry.payload
    if entry.status == "cancelled":
        return Deny()
    if kind == "question":
        if payload is None:
            raise UsageError(f"The answer to {entry.interrupt_id} is missing. Give it as payload.")
        return Answer(payload)
    flag = FLAGS[kind]
    fields = payload if isinstance(payload, dict) else {flag: payload}
    edited = fields.get("editedArgs")
    if fields.keys() <= {flag, "note", "editedArgs"}:
        if fields.get(flag) is False:
            return Deny(str(fields.get("note") or ""))
        if fields.get(flag) is True and kind == "approval" and isinstance(edited, dict | None):
            return Allow(arguments=edited)
        if fields.get(flag) is True and edited is None:
            return Retry()
    edits = ', with "editedArgs" as an object if you edit the call' if kind == "approval" else ""
    raise UsageError(
        f'The interrupt {entry.interrupt_id} takes the payload {{"{flag}": false}} or '
        f'{{"{flag}": true}}{edits}. Nothing was resumed.'
    )
