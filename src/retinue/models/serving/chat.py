"""The server's side of Chat Completions."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, field

from retinue.kernel import Message, ModelRequest, ModelResponse, Usage, UsageError
from retinue.models.serving import common
from retinue.models.serving.common import Content, Json, ServedRequest
from retinue.models.turns import parse_call

error = common.openai_error


class _ChatFunction(Struct):
    name: str = ""
    arguments: str | None = None
    description: str | None = None
    parameters: Json | None = None


class _CallOrTool(Struct):
    type: str = "function"
    id: str = ""
    function: _ChatFunction = field(default_factory=_ChatFunction)


class _ChatTurn(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    tool_calls: list[_CallOrTool] | None = None
    tool_call_id: str = ""


class _ChatFormat(Struct):
    json_schema: Json = {}


class _ChatBody(Struct):
    model: str
    messages: list[_ChatTurn]
    tools: list[_CallOrTool] | None = None
    tool_choice: str | Json | None = None
    response_format: _ChatFormat | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    n: int | None = None
    functions: Any = None


def read(body: Any) -> ServedRequest:
    given = common.parsed(body, _ChatBody)
    if given.n not in (None, 1) or given.functions:
        raise UsageError("Neither `n` above 1 nor `functions` is supported. Use one, and `tools`.")
    rules = [turn for turn in given.messages if turn.role in ("system", "developer")]
    functions = [(tool.type, tool.function) for tool in given.tools or ()]
    request = ModelRequest(
        instruction=common.instruction_of(turn.content for turn in rules),
        messages=[_message(turn) for turn in given.messages if turn not in rules],
        tools=[
            common.tool_spec(kind, f.name, f.description, f.parameters) for kind, f in functions
        ],
        output_schema=(given.response_format or _ChatFormat()).json_schema.get("schema"),
        tool_choice=common.tool_choice(given.tool_choice),
    )
    return common.served(body, request, "messages")


def write(served: ServedRequest, response: ModelResponse, id: str) -> Json:
    calls = _calls(response)
    message: Json = {"role": "assistant", "content": response.text or (None if calls else "")}
    if calls:
        message["tool_calls"] = calls
    choice = {"index": 0, "message": message, "finish_reason": _finish(response), "logprobs": None}
    head = _head(served, id, "chat.completion")
    return {**head, "choices": [choice], "usage": _usage(response.usage)}


def stream(served: ServedRequest, response: ModelResponse, id: str) -> Iterator[bytes]:
    yield chunk(served, id, {"role": "assistant", "content": response.text})
    yield from ending(served, response, id)


def chunk(served: ServedRequest, id: str, delta: Json, finish: str | None = None) -> bytes:
    """One event. To stream text as it comes, send the role, each `{"content": text}`, `ending`."""
    choice = {"index": 0, "delta": delta, "finish_reason": finish, "logprobs": None}
    return common.event({**_head(served, id), "choices": [choice]}, named=False)


def ending(served: ServedRequest, response: ModelResponse, id: str) -> Iterator[bytes]:
    """The events that follow the text."""
    for index, call in enumerate(_calls(response)):
        yield chunk(served, id, {"tool_calls": [{"index": index, **call}]})
    yield chunk(served, id, {}, _finish(response))
    if (served.settings.get("stream_options") or {}).get("include_usage"):
        last = {**_head(served, id), "choices": [], "usage": _usage(response.usage)}
        yield common.event(last, named=False)
    yield b"data: [DONE]\n\n"


def _message(turn: _ChatTurn) -> Message:
    if turn.role == "user":
        return common.user_message(turn.content)
    if turn.role == "tool":
        return common.tool_message(turn.tool_call_id, turn.content)
    calls = (
        parse_call(call.function.name, call.function.arguments or "").replace(id=call.id)
        for call in turn.tool_calls or ()
    )
    return Message("assistant", common.text_and_media(turn.content)[0], tool_calls=tuple(calls))


def _head(served: ServedRequest, id: str, kind: str = "chat.completion.chunk") -> Json:
    created = int(time.time())
    return {"id": f"chatcmpl-{id}", "object": kind, "created": created, "model": served.model}


def _calls(response: ModelResponse) -> list[Json]:
    return [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": common.arguments_of(call)},
        }
        for call in response.tool_calls
    ]


def _finish(response: ModelResponse) -> str:
    usual = "tool_calls" if response.tool_calls else "stop"
    return {"length": "length", "refusal": "content_filter"}.get(response.finish, usual)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
