"""Turns of a conversation, on their way from a provider and back to it.

Reasoning must return whole, in its place among the text and the calls. So `opaque[origin]` holds
the layout of a reply: a list of `[slot, fields]`. The slot is a number of characters of the text,
"call" for the next call, or None for a block that goes back as it came. Text and arguments are
not stored twice, and what a filter makes of them is what the provider sees.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from retinue.kernel import Media, Message, ModelResponse, ToolCall, Usage, identifier

Finish = Literal["stop", "length", "refusal", "malformed"]
# Some text, a call or neither, and what else the provider said of it.
Piece = tuple[str | ToolCall | None, dict[str, Any]]

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def assemble(origin: str, pieces: Sequence[Piece], usage: Usage, finish: Finish) -> ModelResponse:
    text = "".join(content for content, _ in pieces if isinstance(content, str))
    calls = tuple(content for content, _ in pieces if isinstance(content, ToolCall))
    layout = [
        [len(content) if isinstance(content, str) else content and "call", fields]
        for content, fields in pieces
    ]
    opaque = {origin: layout} if any(fields for _, fields in pieces) else None
    return ModelResponse(text, calls, usage, finish, opaque)


def take_apart(origin: str, message: Message) -> Iterator[Piece]:
    """The pieces of an assistant's message: as they came, if they came from `origin`."""
    text, calls = message.text, iter(message.tool_calls)
    layout = (message.opaque or {}).get(origin, [])
    if sum(slot == "call" for slot, _ in layout) != len(message.tool_calls):
        layout = [["call", {}] for _ in message.tool_calls]
    if sum(slot for slot, _ in layout if isinstance(slot, int)) != len(text):
        # The text is another's, or has been edited or joined to an earlier one.
        layout = [entry for entry in layout if not isinstance(entry[0], int)]
        first_call = next((at for at, (slot, _) in enumerate(layout) if slot), len(layout))
        layout.insert(first_call, [len(text), {}])
    for slot, fields in layout:
        if isinstance(slot, int):
            yield text[:slot], fields
            text = text[slot:]
        else:
            yield fit_to_send(next(calls)) if slot else None, fields


class CallIds(dict[str, str]):
    """The id on the wire for each of ours, within one request."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def choose(self, call: ToolCall, given: str | None) -> str:
        """The provider's own id, unless it gave none, or gave the same to an earlier call."""
        chosen = self[call.id] = given if given and given not in self._taken else call.id
        self._taken.add(chosen)
        return chosen

    def __missing__(self, ours: str) -> str:
        return ours


def as_object(text: str) -> dict[str, Any] | None:
    try:
        return _decode_object(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def parse_call(name: str, text: str, *, cut: bool = False) -> ToolCall:
    """No arguments are an empty object, unless the reply was `cut` before they began."""
    arguments = {} if text.strip() in ("", "null") and not cut else as_object(text)
    return ToolCall(name, raw=text) if arguments is None else ToolCall(name, arguments)


def media_after_results(messages: Sequence[Message]) -> Sequence[Message]:
    """For a protocol whose results hold only text: their media, in a user turn that follows."""
    if not any(message.media for message in messages):
        return messages
    turns: list[Message] = []
    held: tuple[Media, ...] = ()
    for message in (*messages, None):
        if message and message.role == "tool":
            held += message.media
        elif held:
            note = f"Attached, from the tool results above: {'; '.join(m.label for m in held)}."
            if message and message.role == "user":
                text, media = f"{note}\n\n{message.text}", held + message.media
                message = message.replace(text=text, media=media)
            else:
                turns.append(Message("user", note, media=held))
            held = ()
        if message:
            turns.append(message.replace(media=()) if held else message)
    return turns


def data_url(media: Media) -> str:
    return f"data:{media.mime_type};base64,{media.data}"


def is_image(media: Media) -> bool:
    return media.mime_type.startswith("image/")


def fit_to_send(call: ToolCall) -> ToolCall:
    """A past call under a name that no server refuses, whatever the model made up."""
    name = identifier(call.name)
    return call if name == call.name else call.replace(name=name)
