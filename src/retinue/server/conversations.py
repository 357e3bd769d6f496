"""What the chat protocols share: a client's history and tools, and speech."""

from __future__ import annotations

from collections.abc import Sequence

from retinue.kernel import IMPORTED, Event, Message, RunLog, ToolCall, ancestors, digest, events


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


class Speech:
    """Follows who speaks in the conversation. Delegations, branches and tools do not."""

    def __init__(self) -> None:
        self.pieces: list[str] = []  # Of the latest speech.
        self._hidden: set[str] = set()
        self._heard = False  # Whether the speech under way was followed from its start.
        self._key: str | None = None

    def hear(self, event: Event, *, past: bool) -> str:
        """The text that `event` adds to `pieces`, if any."""
        match event:
            case events.AgentStart() if event.parallel or event.message is not None:
                self._hidden.add(event.key)
            case events.ModelStart(private=True) | events.ToolCalled():
                self._hidden.add(event.key)
        if past or self._hidden.intersection([event.key, *ancestors(event.key)]):
            return ""
        if isinstance(event, events.AgentStart | events.ModelStart | events.ModelRetry):
            self._heard, self._key = True, None
        if not (isinstance(event, events.TextDelta) and event.text and self._heard):
            return ""
        if event.key != self._key:
            self._key, self.pieces = event.key, []
        self.pieces.append(event.text)
        return event.text

    def rest_of(self, text: str) -> str | None:
        """What the latest speech lacks of `text`, or None if it is not the start of that."""
        said = "".join(self.pieces)
        return text.removeprefix(said) if said and text.startswith(said) else None


def _own_id(id: str) -> str:
    return id if len(id) == 9 and id.isascii() and id.isalnum() else digest(id)[:9]
