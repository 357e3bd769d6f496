"""For protocols whose clients hold the conversation: its messages and tools, for a run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from retinue.kernel import IMPORTED, Journal, Message, RunLog, ToolCall, ancestors, digest
from retinue.server.users import UserView


def as_history(messages: Sequence[Message]) -> tuple[Message, ...]:
    """A client's messages, which any agent reads as its own, with ids that any provider takes."""
    return tuple(
        message.replace(
            agent="" if message.role == "user" else IMPORTED,
            call_id=message.call_id and _own_id(message.call_id),
            tool_calls=tuple(call.replace(id=_own_id(call.id)) for call in message.tool_calls),
        )
        for message in messages
    )


def caller_calls(run: RunLog) -> dict[str, ToolCall]:
    """The run's calls of the caller's own tools, answered or not, by pending id."""
    calls = {}
    for id, asked in run.asked.items():
        if asked.pending.kind == "question" and (name := asked.pending.tool):
            call = run.invoked[ancestors(asked.key)[0]].call
            calls[id] = ToolCall(name, asked.pending.arguments or {}, call.id)
    return calls


def align(
    view: UserView, journal: Journal, shown: Sequence[Message], message_id: str
) -> tuple[int | None, tuple[Message, ...]]:
    """The `keep` and `history` that leave a session with what a client has `shown`.

    The last of `shown` is the new message. Turns on which both agree stay as the session has
    them, with all that the client never saw. So do turns that came from elsewhere.
    """
    stored = journal.outcome()[1]
    *earlier, asked = as_history(shown)
    if not earlier:  # Either the first turn is asked again, or the client sends no history.
        for at, start in journal.starts.items():
            sent = start.caller
            if sent and sent.message_id == message_id and _same_question(stored[at], asked):
                return at, ()
        return None, ()
    theirs, ours = _turns(earlier), _turns(stored)
    callers = {at: start.caller for at, start in journal.starts.items()}
    # A client may show only the end of the conversation.
    first = next((n for n, (_, t) in enumerate(ours) if _agrees(view, t, theirs[0][1])), 0)
    keep, matched = None, 0
    for at, turn in ours[first:]:
        if matched < len(theirs) and _agrees(view, turn, theirs[matched][1]):
            matched += 1
            continue
        is_from_elsewhere = at in callers and callers[at] is None
        is_changed = matched < len(theirs) and _same_question(turn[0], theirs[matched][1][0])
        if is_changed or not is_from_elsewhere:
            keep = at
            break
    return keep, tuple(message for _, turn in theirs[matched:] for message in turn)


def is_admitted(text: str, stored: Iterable[str]) -> bool:
    """Whether `text` is among `stored`. Under an input guard, history and context precede it."""
    return any(each == text or each.endswith(f"\n\n{text}") for each in stored)


def _turns(messages: Sequence[Message]) -> list[tuple[int, list[Message]]]:
    """Each message of the user's with what follows it, and its index."""
    turns: list[tuple[int, list[Message]]] = []
    for at, message in enumerate(messages):
        if not turns or (message.role == "user" and not (message.agent or message.steers)):
            turns.append((at, []))
        turns[-1][1].append(message)
    return turns


def _same_question(ours: Message, theirs: Message) -> bool:
    return ours.role == theirs.role and is_admitted(theirs.text, [ours.text])


def _agrees(view: UserView, ours: list[Message], theirs: list[Message]) -> bool:
    if not _same_question(ours[0], theirs[0]):
        return False
    if {m.call_id for m in theirs if m.call_id} - {m.call_id for m in ours}:
        return False
    said = [m.text for m in view.messages(ours) if m.role == "assistant" and m.text]
    heard = [m.text for m in theirs if m.role == "assistant" and m.text]
    if said and not heard:
        return False
    if ours[-1].role != "assistant":  # A run that failed may have streamed text and not stored it.
        del heard[len(said) : len(said) + 1]
    return all(any(text.startswith(part) for text in said) for part in heard)


def _own_id(id: str) -> str:
    return id if len(id) == 9 and id.isascii() and id.isalnum() else digest(id)[:9]
