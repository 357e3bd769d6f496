"""What the protocols share: a request as it was read, and the parts of its messages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

import msgspec

from retinue.kernel import Media, Message, ModelRequest, ToolCall, ToolSpec, UsageError, Value
from retinue.models.schemas import Json as Json

T = TypeVar("T")


class ServedRequest(Value, frozen=True, kw_only=True):
    """A client's `request` of `model`, with its messages and call ids as the client gave them.

    The instruction joins all system messages. `settings` is the body without its conversation.
    """

    model: str
    request: ModelRequest
    stream: bool
    settings: Json


class ContentPart(msgspec.Struct):
    """A part of a message's content, with the fields that any protocol gives one."""

    type: str = "text"
    text: str = ""
    refusal: str = ""
    image_url: str | dict[str, str | None] | None = None
    file: dict[str, str | None] = {}
    file_data: str | None = None
    filename: str | None = None
    input_audio: dict[str, str] = {}
    source: Json = {}
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: str | list[ContentPart] | None = None
    is_error: bool | None = None


Content = str | list[ContentPart] | None


def parsed(body: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(body, kind)
    except (msgspec.ValidationError, RecursionError) as error:
        raise UsageError(f"The request is not valid: {error}.") from None


def served(body: Json, request: ModelRequest, *conversation: str) -> ServedRequest:
    """`conversation` names the fields of a checked `body` that are no settings."""
    settings, stream = without(body, "model", *conversation), bool(body.get("stream"))
    return ServedRequest(model=body["model"], request=request, stream=stream, settings=settings)


def without(body: Json, *fields: str) -> Json:
    return {name: value for name, value in body.items() if name not in fields}


def text_and_media(content: Content) -> tuple[str, tuple[Media, ...]]:
    if not isinstance(content, list):
        return content or "", ()
    found = [_text_or_media(part) for part in content]
    text = "\n\n".join(one for one in found if one and isinstance(one, str))
    return text, tuple(one for one in found if isinstance(one, Media))


def user_message(content: Content) -> Message:
    text, media = text_and_media(content)
    return Message("user", text, media=media)


def tool_message(call_id: str, content: Content, *, is_error: bool = False) -> Message:
    text, media = text_and_media(content)
    return Message("tool", text, call_id=call_id, is_error=is_error, media=media)


def instruction_of(contents: Iterable[Content]) -> str:
    return "\n\n".join(filter(None, (text_and_media(content)[0] for content in contents)))


def tool_spec(kind: str, name: str, description: str | None, parameters: Json | None) -> ToolSpec:
    if kind != "function":
        raise UsageError(f"A tool of the type {kind!r:.60} is not supported. Use function tools.")
    return ToolSpec(name, description or "", parameters or {"type": "object", "properties": {}})


def tool_choice(choice: str | Json | None) -> str | None:
    """Any protocol's `tool_choice`, as a `ModelRequest` has it."""
    if isinstance(choice, dict):
        named = choice.get("function")
        choice = (named if isinstance(named, dict) else choice).get("name") or choice.get("type")
    return {"auto": None, "any": "required"}.get(str(choice), choice and str(choice)) or None


def arguments_of(call: ToolCall) -> str:
    return msgspec.json.encode(call.arguments).decode() if call.raw is None else call.raw


def event(data: Json, *, named: bool = True) -> bytes:
    name = f"event: {data['type']}\n".encode() if named else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(data))


def openai_error(status: int, message: str, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def added_to(messages: Sequence[Message], text: str, calls: Sequence[ToolCall]) -> list[Message]:
    """`messages` with more of the assistant's turn, which a protocol may send in pieces."""
    if messages and (last := messages[-1]).role == "assistant" and (calls or last.tool_calls):
        whole = last.replace(text=last.text + text, tool_calls=(*last.tool_calls, *calls))
        return [*messages[:-1], whole]
    return [*messages, Message("assistant", text, tool_calls=tuple(calls))]


def _text_or_media(part: ContentPart) -> str | Media:
    if part.type in ("text", "input_text", "output_text", "refusal"):
        return part.text or part.refusal
    if part.source.get("type") == "text":
        return str(part.source.get("data", ""))
    if part.source.get("type") == "base64":
        return Media(str(part.source.get("media_type")), str(part.source.get("data")))
    if audio := part.input_audio:
        return Media(f"audio/{audio.get('format')}", audio.get("data", ""))
    url = part.image_url.get("url") if isinstance(part.image_url, dict) else part.image_url
    head, _, data = (url or part.file_data or part.file.get("file_data") or "").partition(
        ";base64,"
    )
    if not (head.startswith("data:") and data):
        raise UsageError(
            f"Content of the type {part.type!r:.60} is not supported in this form. "
            "Send text, or a file's own bytes in base64."
        )
    return Media(head.removeprefix("data:"), data, part.filename or part.file.get("filename") or "")
