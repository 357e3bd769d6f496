"""A conversation as one agent reads it.

Stored requests are rebuilt through `render`, so its output is part of the journal's format.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from retinue.kernel.types.jsonable import as_text, copy_json
from retinue.kernel.types.media import Media
from retinue.kernel.types.messages import Message, ToolCall

INTERRUPTED = "The call was interrupted and has no result. It may or may not have taken effect."
IMPORTED = "(imported)"  # The author of imported turns, which every agent reads as its own.
GO_ON = "Go on."
ATTACHED = "See what is attached."


def render(reader: str, messages: Sequence[Message]) -> list[Message]:
    """Messages that any provider accepts, and that credit `reader` with its own turns alone."""
    results = {message.call_id: message for message in messages if message.call_id}
    turns: list[Message] = []
    heard: list[str] = []  # User-side text since the reader last spoke.
    shown: list[Media] = []  # And the media that came with it.
    for message in messages:
        role, author, text = message.role, message.agent, message.text
        if role == "user":
            if (text.strip() or message.media) and (not author or author == reader):
                heard.append(text if text.strip() else ATTACHED)
                shown += message.media
        elif role == "tool":
            continue  # It is placed beside its call.
        elif message.transfer:
            heard.append(f"[{author}] transferred the conversation to {message.transfer}.")
        elif author != reader and not (author == IMPORTED and reader):
            if text:
                heard.append(f"[{author}]: {text}")
            shown += message.media
            for call in message.tool_calls:
                result = results.get(call.id)
                if result is None or not result.quiet:
                    heard.append(_narrate(author, call, result))
                    shown += result.media if result else ()
        elif text.strip() or message.tool_calls:
            # "Go on." stays between two turns of its own, so that requests keep their prefix.
            if heard or not turns or turns[-1].role == "assistant":
                turns.append(Message("user", "\n\n".join(heard) or GO_ON, media=tuple(shown)))
                heard, shown = [], []
            turns.append(message)
            for call in message.tool_calls:
                turns.append(results.get(call.id) or _interrupted(reader, call))
    if heard or not turns or turns[-1].role == "assistant":
        turns.append(Message("user", "\n\n".join(heard) or GO_ON, media=tuple(shown)))
    return turns


class Views(Struct):
    """`render` for a session, which goes over a long conversation once for each reader."""

    # Messages, their turns, and their call ids. An id that comes again changes how they read.
    _begun: dict[str, tuple[list[Message], list[Message], set[str]]] = {}

    def render(self, reader: str, messages: Sequence[Message]) -> list[Message]:
        if len(messages) == 1:
            only = messages[0]
            if only.role == "user" and not only.agent and only.text.strip():
                return [only]
        if len(messages) < 16:
            return render(reader, messages)
        before, turns, ids = self._begun.get(reader) or ([], [], set())
        new = messages[len(before) :]
        if not starts_with(messages, before) or ids & _ids(new):
            before, turns, ids, new = [], [], set(), messages
        # What follows the reader's own answer does not change how all before it reads.
        own = [n for n, m in enumerate(new, 1) if m.agent == reader and _is_answer(m)]
        if own and not (added := _ids(new[: (end := own[-1])])) & _ids(new[end:]):
            before += new[:end]
            turns += render(reader, new[:end])[:-1]
            ids |= added
            self._begun[reader], new = (before, turns, ids), new[end:]
        return turns + render(reader, new)


def starts_with(messages: Sequence[Message], start: list[Message]) -> bool:
    """Whether `messages` begin with `start`, which no other thread may be reading.

    A slice would copy a long conversation, so `start` is lengthened for the comparison instead.
    """
    size = len(start)
    start += messages[size:]
    matches = start == (messages if isinstance(messages, list) else list(messages))
    del start[size:]
    return matches


def _ids(messages: Sequence[Message]) -> set[str]:
    called = {call.id for message in messages for call in message.tool_calls}
    return called | {message.call_id for message in messages if message.call_id}


def _is_answer(message: Message) -> bool:
    only_text = message.role == "assistant" and not (message.tool_calls or message.transfer)
    return only_text and bool(message.text.strip())


def detached(messages: Sequence[Message]) -> list[Message]:
    """`messages` for a user to keep. Changing a call's arguments then changes nothing stored."""
    return [replace(m, tool_calls=copies(m.tool_calls)) if m.tool_calls else m for m in messages]


def copies(calls: Sequence[ToolCall]) -> tuple[ToolCall, ...]:
    return tuple([replace(call, arguments=copy_json(call.arguments)) for call in calls])


def _interrupted(agent: str, call: ToolCall) -> Message:
    return Message("tool", INTERRUPTED, agent, call_id=call.id, is_error=True)


def _narrate(author: str, call: ToolCall, result: Message | None) -> str:
    start = f"[{author}] called {call.name} with {as_text(call.arguments)}"
    if result is None:
        return f"{start}. {INTERRUPTED}"
    return f"{start}, which {'failed' if result.is_error else 'returned'}: {result.text}"
