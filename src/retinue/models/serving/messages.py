"""The server's side of Anthropic's Messages API."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from retinue.kernel import Message, ModelRequest, ModelResponse, ToolCall
from retinue.models.serving import common
from retinue.models.serving.common import Content, ContentPart, Json, ServedRequest

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class _MessagesTurn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentPart]


class _MessagesTool(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None


class _OutputConfig(Struct):
    format: Json | None = None


class _MessagesBody(Struct):
    model: str
    messages: list[_MessagesTurn]
    system: Content = None
    tools: list[_MessagesTool] | None = None
    tool_choice: Json | None = None
    output_config: _OutputConfig | None = None
    output_format: Json | None = None
    stream: bool | None = None


def read(body: Any) -> ServedRequest:
    given = common.parsed(body, _MessagesBody)
    rules = [given.system, *(turn.content for turn in given.messages if turn.role == "system")]
    tools = [("function" if t.type in (None, "custom") else t.type, t) for t in given.tools or ()]
    output = (given.output_config and given.output_config.format) or given.output_format or {}
    request = ModelRequest(
        instruction=common.instruction_of(rules),
        messages=[message for turn in given.messages for message in _messages(turn)],
        tools=[common.tool_spec(str(k), t.name, t.description, t.input_schema) for k, t in tools],
        output_schema=output.get("schema"),
        tool_choice=common.tool_choice(given.tool_choice),
    )
    return common.served(body, request, "messages", "system")


def write(served: ServedRequest, response: ModelResponse, id: str) -> Json:
    content: list[Json] = [{"type": "text", "text": response.text}] if response.text else []
    for call in response.tool_calls:
        content.append(
            {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        )
    usual, usage = "tool_use" if response.tool_calls else "end_turn", response.usage
    return {
        "id": f"msg_{id}",
        "type": "message",
        "role": "assistant",
        "model": served.model,
        "content": content,
        "stop_reason": {"length": "max_tokens", "refusal": "refusal"}.get(response.finish, usual),
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": usage.output_tokens,
        },
    }


def stream(served: ServedRequest, response: ModelResponse, id: str) -> Iterator[bytes]:
    whole = write(served, response, id)
    begun = {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 0}}
    yield common.event({"type": "message_start", "message": whole | begun})
    for index, block in enumerate(whole["content"]):
        if block["type"] == "text":
            start, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            arguments = msgspec.json.encode(block["input"]).decode()
            start = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": arguments}
        yield common.event({"type": "content_block_start", "index": index, "content_block": start})
        yield common.event({"type": "content_block_delta", "index": index, "delta": delta})
        yield common.event({"type": "content_block_stop", "index": index})
    stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield common.event({"type": "message_delta", "delta": stop, "usage": whole["usage"]})
    yield common.event({"type": "message_stop"})


def error(status: int, message: str, code: str | None = None) -> Json:
    """The protocol has no field for a `code`."""
    kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _messages(turn: _MessagesTurn) -> Iterator[Message]:
    parts = [ContentPart(text=turn.content)] if isinstance(turn.content, str) else turn.content
    apart = ("tool_use", "tool_result", "thinking", "redacted_thinking")
    said = [part for part in parts if part.type not in apart]
    for part in parts:
        if part.type == "tool_result":
            yield common.tool_message(part.tool_use_id, part.content, is_error=bool(part.is_error))
    if turn.role == "assistant":
        calls = (ToolCall(p.name, p.input, p.id) for p in parts if p.type == "tool_use")
        yield Message("assistant", common.text_and_media(said)[0], tool_calls=tuple(calls))
    elif turn.role == "user" and said:
        yield common.user_message(said)
