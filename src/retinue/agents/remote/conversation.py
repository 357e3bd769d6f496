"""What a remote has yet to hear of a conversation, and what the journal keeps of its answer.

Each of a remote's replies carries a note: the remote context that gave it, and what that context
was told. The notes go wherever the conversation goes, so a delegation starts with none, and
branches and resumed runs need no bookkeeping of their own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

from retinue.kernel import GO_ON, HIDDEN, Media, Message, Value, digest

NOTE = "a2a"
TAG = "a2a_outcome"


class SendResult(Value, frozen=True, tag=TAG):
    """The remote's answer in `text`, or else its `question`.

    Only beside a question are there the `task` that waits, the `artifacts` that it has made so
    far, and the time and message id of the status that `asked`. `files` go by artifact.
    """

    text: str = ""
    context: str = ""
    sent: bool = True  # Format 1 stored a message that was turned away as a result.
    question: str = ""
    for_reviewer: bool = False  # Whether the question stands for an approval or a doubt.
    task: str = ""
    artifacts: dict[str, str] = {}
    asked: tuple[str, str] | None = None
    files: dict[str, tuple[Media, ...]] = {}


class RemoteContext:
    """The `text` to send to the remote `name`, and the `context` to send it in, if it has one.

    Only notes made for the same `owner` count. A fork has another, so it starts a context of its
    own, which is told the whole conversation.

    `state` has a turn's `unanswered_key` from before it is sent until the outcome is known. A later
    turn leaves such a turn out, since the remote may have acted on it.
    """

    def __init__(
        self, name: str, owner: str, messages: Sequence[Message], state: Container[str]
    ) -> None:
        self._name = name
        self._owner = owner
        notes = {n: note for n, m in enumerate(messages) if (note := self._note(m))}
        self.context: str = notes[max(notes)]["context"] if notes else ""
        known = {n: note for n, note in notes.items() if note["context"] == self.context != ""}
        turns = [n for n, m in enumerate(messages) if m.role == "user" and not m.agent]
        # The remote has heard all that came before the turn in which it last spoke. Within that
        # turn a position says nothing, since parallel branches are merged in ahead of its reply.
        start = max(n for n in turns if n < max(known)) + 1 if known else 0
        heard = Counter(mark for n, note in known.items() if n >= start for mark in note["heard"])
        lines: list[str] = []
        self._heard: list[str] = []
        unanswered = False
        for n, message in enumerate(messages[start:], start):
            if message.role == "user" and not message.agent:
                unanswered = n != turns[-1] and self._key_of(n, message) in state
            if unanswered or n in known or not self._audible(message):
                continue
            line = message.text if n == turns[-1] else _labelled(message)
            mark = digest(line)
            if heard[mark]:
                heard[mark] -= 1
                continue
            lines.append(line)
            if n > turns[-1]:
                self._heard.append(mark)
        self.text = "\n\n".join(lines) or GO_ON
        self.unanswered_key = self._key_of(turns[-1], messages[turns[-1]])

    def reply(self, text: str, context: str) -> Message:
        """The remote's reply, with the note that the next message starts from."""
        note = {"owner": self._owner, "context": context, "heard": self._heard}
        return Message("assistant", text, self._name, opaque={NOTE: note})

    def _key_of(self, index: int, message: Message) -> str:
        return f"{HIDDEN}unanswered:{self._name}:{digest([index, message.text])}"

    def _note(self, message: Message) -> dict[str, Any] | None:
        note = (message.opaque or {}).get(NOTE)
        return (
            note if note and message.agent == self._name and note["owner"] == self._owner else None
        )

    def _audible(self, message: Message) -> bool:
        # Tool calls and their results stay here: a remote is often somebody else's service.
        if message.role == "user":
            return bool(message.text.strip()) and message.agent in ("", self._name)
        return message.role == "assistant" and bool(message.text.strip())


def _labelled(message: Message) -> str:
    return f"[{'user' if message.role == 'user' else message.agent}]: {message.text}"
