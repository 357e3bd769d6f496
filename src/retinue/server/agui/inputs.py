"""What a request says, in Retinue's terms: its messages, tools, context and state."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
from ag_ui import core as ui
from pydantic import TypeAdapter, ValidationError

from retinue.kernel import (
    SHARED,
    Answer,
    Caller,
    Decision,
    Deny,
    Media,
    Message,
    ToolCall,
    ToolSpec,
    to_jsonable,
)
from retinue.models.serving.common import tool_spec
from retinue.models.turns import parse_call
from retinue.server.errors import BadRequest
from retinue.server.guard import MAX_SDK_PARTS, check_parts

_MESSAGES = TypeAdapter(list[ui.Message])


def parse_request(body: bytes) -> tuple[ui.RunAgentInput, msgspec.Raw]:
    """The request without its messages, and the messages as they were sent."""
    with refusing_malformed():
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        # Pydantic does not validate the state, and a client echoes it.
        check_parts(b",".join(raw for key, raw in fields.items() if key != "state"), MAX_SDK_PARTS)
        sent = fields.get("messages", msgspec.Raw(b"null"))
        if memoryview(sent)[0] == ord("["):
            fields["messages"] = msgspec.Raw(b"[]")
        return ui.RunAgentInput.model_validate_json(msgspec.json.encode(fields)), sent


def parse_messages(raw: Sequence[msgspec.Raw], numbers: Sequence[int]) -> list[ui.Message]:
    with refusing_malformed(numbers):
        return _MESSAGES.validate_json(b"[%b]" % b",".join([raw[number] for number in numbers]))


@contextmanager
def refusing_malformed(messages: Sequence[int] = ()) -> Iterator[None]:
    """`messages` are the numbers of those being parsed, if it is not the request."""
    try:
        yield
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        path = first["loc"]
        path = ("messages", messages[int(path[0])], *path[1:]) if messages and path else path
        place = ".".join(map(str, path)) or "body"
        raise BadRequest(f"This is no RunAgentInput. At {place}: {first['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"This is no RunAgentInput, which is a JSON object: {error}.") from None


def caller_of(asked: ui.RunAgentInput, rules: Sequence[str]) -> Caller:
    """`rules` are the texts of the system messages."""
    facts = [f"{item.description}: {item.value}" for item in asked.context or ()]
    return Caller(
        metadata=asked.forwarded_props if isinstance(asked.forwarded_props, dict) else {},
        context="\n\n".join([*rules, *facts]),
        tools=tuple(map(_spec, asked.tools or ())),
    )


def conversation(messages: Sequence[ui.Message]) -> list[Message]:
    found = []
    for message in messages:
        if isinstance(message, ui.UserMessage):
            text, media = content(message)
            found.append(Message("user", text, media=media))
        elif isinstance(message, ui.AssistantMessage):
            calls = (
                parse_call(call.function.name, call.function.arguments).replace(id=call.id)
                for call in message.tool_calls or ()
            )
            found.append(Message("assistant", message.content or "", tool_calls=tuple(calls)))
        elif isinstance(message, ui.ToolMessage):
            text, media = content(message)
            result = Message("tool", message.error or text, call_id=message.tool_call_id)
            found.append(result.replace(is_error=bool(message.error), media=media))
    return found


def tool_results(
    messages: Sequence[ui.Message], calls: Mapping[str, ToolCall]
) -> dict[str, Decision]:
    """What the client's tools gave for `calls`, by the same pending ids."""
    results = {m.tool_call_id: m for m in messages if isinstance(m, ui.ToolMessage)}
    return {id: _decision(results[call.id]) for id, call in calls.items() if call.id in results}


def _decision(result: ui.ToolMessage) -> Decision:
    text, media = content(result)
    if media:
        raise BadRequest("A tool's result takes no file. Attach that to a message of the user's.")
    return Deny(result.error) if result.error else Answer(text)


def content(message: ui.UserMessage | ui.ToolMessage) -> tuple[str, tuple[Media, ...]]:
    if isinstance(message.content, str):
        return message.content, ()
    texts, media = [], []
    for part in message.content:
        if isinstance(part, ui.TextPart):
            texts.append(part.text)
        elif isinstance(part.source, ui.DataSource):
            try:
                data = base64.b64decode(part.source.value, validate=True)
            except ValueError:
                raise BadRequest("A part's data is not base64. Encode the file's bytes.") from None
            media.append(Media.from_bytes(data, mime_type=part.source.mime_type))
        else:
            raise BadRequest("This agent fetches no URL or file id. Send the bytes as data.")
    return "\n".join(texts), tuple(media)


def own_state(state: Any) -> dict[str, Any]:
    """A client sends its state back, and its stale copy must not undo other sessions' writes."""
    if not isinstance(state, dict | None):
        raise BadRequest("The state must be an object, whose keys become the session's.")
    others = (*SHARED, "temp:")
    return {k: to_jsonable(v) for k, v in (state or {}).items() if not k.startswith(others)}


def _spec(tool: ui.Tool) -> ToolSpec:
    if not isinstance(tool.parameters, dict | None):
        raise BadRequest("A tool's parameters are not valid. Give the JSON Schema of an object.")
    return tool_spec("function", tool.name, tool.description, tool.parameters)
