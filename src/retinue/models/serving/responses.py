"""The server's side of OpenAI's Responses API.

A request may go on from `previous_response_id`, which stays in its `settings`: the caller keeps the
conversations that such ids name.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, field

from retinue.kernel import Message, ModelRequest, ModelResponse, UsageError
from retinue.models.serving import common
from retinue.models.serving.common import Content, Json, ServedRequest
from retinue.models.turns import parse_call

error = common.openai_error


class _InputItem(Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Content = None


class _ResponsesTool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None


class _TextOptions(Struct):
    format: Json = {}


class _ResponsesBody(Struct):
    model: str
    input: str | list[_InputItem] = []
    instructions: str | None = None
    tools: list[_ResponsesTool] | None = None
    tool_choice: str | Json | None = None
    text: _TextOptions | None = field(default_factory=_TextOptions)
    stream: bool | None = None
    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None


def read(body: Any) -> ServedRequest:
    given = common.parsed(body, _ResponsesBody)
    if given.conversation or given.prompt:
        raise UsageError("A stored `conversation` or `prompt` is not supported. Send its content.")
    items = [_InputItem(content=given.input)] if isinstance(given.input, str) else given.input
    rules: list[Content] = [given.instructions]
    messages: list[Message] = []
    for item in items:
        if item.type == "function_call":
            call = parse_call(item.name, item.arguments).replace(id=item.call_id)
            messages = common.added_to(messages, "", [call])
        elif item.type == "function_call_output":
            messages.append(common.tool_message(item.call_id, item.output))
        elif item.type == "reasoning":
            continue
        elif item.role == "assistant":
            messages = common.added_to(messages, common.text_and_media(item.content)[0], [])
        elif item.role == "user":
            messages.append(common.user_message(item.content))
        else:
            rules.append(item.content)
    tools = given.tools or ()
    request = ModelRequest(
        instruction=common.instruction_of(rules),
        messages=messages,
        tools=[common.tool_spec(t.type, t.name, t.description, t.parameters) for t in tools],
        output_schema=given.text.format.get("schema") if given.text else None,
        tool_choice=common.tool_choice(given.tool_choice),
    )
    return common.served(body, request, "input", "instructions")


def response_id(id: str) -> str:
    return f"resp_{id}"


def write(served: ServedRequest, response: ModelResponse, id: str) -> Json:
    reason = {"length": "max_output_tokens", "refusal": "content_filter"}.get(response.finish)
    usage = response.usage
    return {
        "id": response_id(id),
        "object": "response",
        "created_at": int(time.time()),
        "model": served.model,
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "error": None,
        "output": list(_output(response, id)),
        "parallel_tool_calls": served.settings.get("parallel_tool_calls") is not False,
        "tool_choice": served.settings.get("tool_choice") or "auto",
        "tools": served.settings.get("tools") or [],
        "usage": {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "cache_write_tokens": usage.cache_write_tokens,
            },
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.input_tokens + usage.output_tokens,
        },
    }


def stream(served: ServedRequest, response: ModelResponse, id: str) -> Iterator[bytes]:
    for number, (kind, fields) in enumerate(_events(write(served, response, id))):
        yield common.event({"type": f"response.{kind}", "sequence_number": number, **fields})


def _output(response: ModelResponse, id: str) -> Iterator[Json]:
    if response.text or not response.tool_calls:
        part = {"type": "output_text", "text": response.text, "annotations": [], "logprobs": []}
        message = {"type": "message", "id": f"msg_{id}", "role": "assistant", "content": [part]}
        yield {**message, "status": "completed"}
    for call in response.tool_calls:
        yield {
            "type": "function_call",
            "id": f"fc_{call.id}",
            "call_id": call.id,
            "name": call.name,
            "arguments": common.arguments_of(call),
            "status": "completed",
        }


def _events(whole: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield "created", {"response": whole | begun}
    yield "in_progress", {"response": whole | begun}
    for index, item in enumerate(whole["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        empty: Json = {"content": []} if item["type"] == "message" else {"arguments": ""}
        added = item | empty | {"status": "in_progress"}
        yield "output_item.added", {"output_index": index, "item": added}
        if item["type"] == "message":
            (part,), at = item["content"], at | {"content_index": 0}
            yield "content_part.added", at | {"part": part | {"text": ""}}
            yield "output_text.delta", at | {"delta": part["text"], "logprobs": []}
            yield "output_text.done", at | {"text": part["text"], "logprobs": []}
            yield "content_part.done", at | {"part": part}
        else:
            yield "function_call_arguments.delta", at | {"delta": item["arguments"]}
            done = {"name": item["name"], "arguments": item["arguments"]}
            yield "function_call_arguments.done", at | done
        yield "output_item.done", {"output_index": index, "item": item}
    yield whole["status"], {"response": whole}
