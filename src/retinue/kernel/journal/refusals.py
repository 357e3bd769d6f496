"""What a provider refused in one run is replaced by a note in the requests of later runs."""

from __future__ import annotations

from collections.abc import Sequence

from retinue.kernel.journal.records import Done, Exited, ancestors
from retinue.kernel.journal.run_log import RunLog
from retinue.kernel.types.errors import ContextOverflow
from retinue.kernel.types.failure import Failure
from retinue.kernel.types.messages import Message

LONG = 2000  # Characters. A shorter text is unlikely to be what made a request too large.


def refusal_in(run: RunLog) -> Failure | None:
    """A provider's refusal of the session's conversation, unless a later request was accepted."""
    refusals: dict[str, Failure] = {}  # By agent.
    for record in run.records:
        if not (isinstance(record, (Done, Exited)) and record.operation.kind == "model"):
            continue
        if (failure := record.failure) and failure.is_refusal:
            if not any(run.called[k].private for k in ancestors(record.key) if k in run.called):
                refusals[failure.path[-1]] = failure
        elif refusals and isinstance(record, Done) and not (failure or record.private):
            refusals.pop(getattr(record.changes[-1], "agent", ""), None)
    return next(iter(refusals.values()), None)


def notes_for(
    messages: Sequence[Message], start: int, refusal: Failure, again: bool
) -> dict[int, Message]:
    """Stand-ins, by index, for the messages from `start` on that may have caused `refusal`.

    Those are the long texts and the media that the agent had not yet got an answer to. If a
    provider refuses `again` without them, it objects to what they say, so short texts go as well.
    """
    agent, notes = refusal.path[-1], {}
    longest = 0 if again and refusal.code != ContextOverflow.code else LONG
    for index in range(len(messages) - 1, start - 1, -1):
        message = messages[index]
        if message.role == "assistant" and message.agent == agent:
            break
        text, left_out = message.text, [item.label for item in message.media]
        if len(text) > longest:
            text, left_out = "", [f"{len(text):,} characters of text", *left_out]
        if left_out:
            ran = " The call did run." if message.role == "tool" and not message.is_error else ""
            note = f"[Left out, since the model's provider refused it: {', '.join(left_out)}.{ran}]"
            notes[index] = message.replace(text=f"{text}\n{note}".lstrip(), media=())
    return notes
