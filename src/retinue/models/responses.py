"""OpenAI's Responses protocol, used without state: each request holds the whole conversation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec

from retinue.kernel import (
    Media,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    ToolCall,
    ToolSpec,
)
from retinue.models.hosted import Emit, HostedModel, Json
from retinue.models.responses_reader import ResponsesReader
from retinue.models.turns import CallIds, data_url, is_image, take_apart

if TYPE_CHECKING:
    from retinue.kernel import InvocationContext


class OpenAIResponsesModel(HostedModel):
    """A model behind OpenAI's Responses API. The provider is asked to store nothing.

        OpenAIResponsesModel("gpt-5", reasoning_effort="low")

    The options are those of `ChatCompletionsModel`, but for `seed` and `stop`.
    """

    _PROTOCOL = "responses"
    _VENDOR = "openai-responses"
    _ROUTE = "/responses"
    _STALL_TIMEOUT = 600.0  # The stream opens at once, and is silent while the model reasons.
    _reasons = True

    def _fields(self) -> dict[str, str]:
        same = {name: name for name in ("temperature", "top_p")}
        return same | {"max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort"}

    def _read(self, emit: Emit) -> ResponsesReader:
        return ResponsesReader(self._origin, emit, limit=self._settings.get("max_output_tokens"))

    async def _ask(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        try:
            return await super()._ask(request, ctx)
        except ModelError as error:
            # A deployment may have any name, so only its server knows whether the model reasons.
            if "Encrypted content is not supported" not in error.message:
                raise
        self._reasons = False
        return await super()._ask(request, ctx)

    def _body(self, request: ModelRequest) -> Json:
        body: Json = {"model": self.name, "stream": True, "store": False}
        if self._reasons and not self.name.startswith(("gpt-3", "gpt-4")):
            body["include"] = ["reasoning.encrypted_content"]
        if request.instruction:
            body["instructions"] = request.instruction
        if request.tools:
            body["tools"] = [_tool(tool) for tool in request.tools]
        if (schema := request.output_schema) and schema.get("type") == "object":
            named = {"name": "output", "schema": schema, "strict": False}
            body["text"] = {"format": {"type": "json_schema", **named}}
        body["input"] = list(self._items(request.messages))
        return body

    def _items(self, messages: Sequence[Message]) -> Iterator[Json]:
        ids = CallIds()
        for message in messages:
            if message.role == "user":
                yield {"type": "message", "role": "user", "content": _content(message)}
            elif message.role == "tool":
                answers = {"call_id": ids[message.call_id], "output": _content(message)}
                yield {"type": "function_call_output", **answers}
            else:
                yield from self._said(message, ids)

    def _said(self, message: Message, ids: CallIds) -> list[Json]:
        items: list[Json] = []
        for content, fields in take_apart(self._origin, message):
            if isinstance(content, ToolCall):
                call = {
                    "call_id": ids.choose(content, fields.get("call_id")),
                    "name": content.name,
                    "arguments": msgspec.json.encode(content.arguments).decode(),
                }
                items.append({"type": "function_call", **fields, **call})
            elif content is None:
                items.append(fields)
            elif "id" in fields:
                part = {"type": "output_text", "text": content, "annotations": []}
                whole = {"role": "assistant", "status": "completed", "content": [part]}
                items.append({"type": "message", **fields, **whole})
            elif content:
                items.append({"type": "message", **fields, "role": "assistant", "content": content})
        # Reasoning is refused without the item that it led to.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items


def _tool(tool: ToolSpec) -> Json:
    described = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    # Left unsaid, it is strict, and then the model must fill in every optional parameter.
    return {"type": "function", **described, "strict": False}


def _content(message: Message) -> str | list[Json]:
    if not message.media:
        return message.text
    text = [{"type": "input_text", "text": message.text}] if message.text else []
    return [*text, *map(_media, message.media)]


def _media(media: Media) -> Json:
    if is_image(media):
        return {"type": "input_image", "image_url": data_url(media), "detail": "auto"}
    return {
        "type": "input_file",
        "filename": media.name or "file.pdf",
        "file_data": data_url(media),
    }
