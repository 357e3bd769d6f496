"""Chat Completions: OpenAI's protocol, which most hosts and local servers also speak."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from retinue.kernel import Media, Message, ModelRequest, ModelResponse, ToolCall, ToolSpec, Warned
from retinue.models.chat_reader import ChatReader
from retinue.models.gemini import UNSIGNED
from retinue.models.hosted import Emit, HostedModel, Json
from retinue.models.turns import data_url, fit_to_send, is_image, media_after_results

if TYPE_CHECKING:
    from retinue.kernel import InvocationContext

_CALL_MARKUP = re.compile(r"<tool_call>|<function=|\[TOOL_CALLS\]")
_NO_SCHEMA_MODE = re.compile(r"gpt-3|gpt-4($|-)|gpt-4o-2024-05|chatgpt|o1-(mini|preview)")


class ChatCompletionsModel(HostedModel):
    """A model behind a Chat Completions API.

        ChatCompletionsModel("deepseek-chat", vendor="deepseek", temperature=0)
        ChatCompletionsModel("qwen3", base_url="http://localhost:8000/v1")

    `vendor` supplies the URL and the key from its variables. Its key is never sent to a
    `base_url` of another host: give `api_key` too. A setting left as None is not sent.
    `extra_body` is laid over the request, and a None in it removes that field. `native_schema`
    says whether the server takes a JSON Schema as `response_format`; by default only those known
    to are sent one. `proxy` is a URL, True for the environment's, or False for none.
    """

    _PROTOCOL = "chat"
    _VENDOR = "openai"
    _ROUTE = "/chat/completions"

    def _at(self, domain: str) -> bool:
        return (self._access.url.hostname or "").endswith(f".{domain}")

    def _takes_schema(self) -> bool:
        at_openai = self._at("openai.com") and not _NO_SCHEMA_MODE.match(self.name)
        return at_openai or self._access.at_azure or self.vendor == "ollama"

    def _fields(self) -> dict[str, str]:
        same = ("temperature", "top_p", "seed", "stop", "reasoning_effort")
        # OpenAI's newer models refuse the old name, and other servers ignore the new one.
        renamed = self._at("openai.com") or self._access.at_azure
        limit = "max_completion_tokens" if renamed else "max_tokens"
        return {name: name for name in same} | {"max_tokens": limit}

    def _read(self, emit: Emit) -> ChatReader:
        return ChatReader(self._origin, emit)

    async def _ask(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        response = await super()._ask(request, ctx)
        if doubt := self._doubt(request, response):
            ctx.emit(Warned(f"Model {self.name!r} {doubt}"))
        return response

    def _body(self, request: ModelRequest) -> Json:
        system = [{"role": "system", "content": request.instruction}] if request.instruction else []
        messages = [*system, *self._messages(request.messages)]
        body: Json = {"model": self.name, "messages": messages, "stream": True}
        if self._settings.get("stream", True):
            body["stream_options"] = {"include_usage": True}
        if request.tools:
            body["tools"] = [_tool(tool) for tool in request.tools]
        if (schema := request.output_schema) and schema.get("type") == "object":
            named = {"name": "output", "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        return body

    def _messages(self, messages: Sequence[Message]) -> list[Json]:
        turns: list[Json] = []
        names: dict[str, str] = {}
        for message in media_after_results(messages):
            turn: Json = {"role": message.role, "content": message.text}
            if message.role == "tool":
                turn["tool_call_id"] = message.call_id
                if message.call_id in names:
                    turn["name"] = names[message.call_id]
            elif message.role == "assistant":
                turn.update(self._assistant_fields(message))
                for call in turn.get("tool_calls", ()):
                    names[call["id"]] = call["function"]["name"]
            elif message.media:
                text = [{"type": "text", "text": message.text}] if message.text else []
                turn["content"] = [*text, *map(_media, message.media)]
            turns.append(turn)
        return turns

    def _assistant_fields(self, message: Message) -> Json:
        # While it thinks, DeepSeek refuses a turn without this field, even one of another model.
        at_deepseek = self.vendor == "deepseek" or self._at("deepseek.com")
        fields: Json = {"reasoning_content": ""} if at_deepseek else {}
        if message.opaque:
            fields.update(message.opaque.get(self._origin, ()))
        extras = fields.pop("calls", ())
        if not (extras or "extra_content" in fields) and self._at("googleapis.com"):
            extras = [{"google": {"thought_signature": UNSIGNED}}]
        if message.tool_calls:
            calls = [_call(call) for call in message.tool_calls]
            for call, extra in zip(calls, extras, strict=False):
                if extra:
                    call["extra_content"] = extra
            fields.update(content=message.text or None, tool_calls=calls)
        return fields

    def _doubt(self, request: ModelRequest, response: ModelResponse) -> str:
        """Spot the two ways in which a badly set-up server fails without saying so."""
        if request.tools and not response.tool_calls and _CALL_MARKUP.search(response.text):
            return (
                "wrote a tool call as text, so it was not run. Its server did not parse the call:"
                " check the server's tool parser and chat template."
            )
        if self.vendor == "ollama" and (tokens := response.usage.input_tokens):
            size = len(request.instruction) + sum(len(each.text) for each in request.messages)
            # Text comes to about four characters a token, so eight means that much is missing.
            if size > 8 * max(tokens, 1000):
                return (
                    f"read only {tokens} tokens of {size} characters. Ollama drops what does not"
                    " fit its context: raise OLLAMA_CONTEXT_LENGTH on the server."
                )
        return ""


def _tool(tool: ToolSpec) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _call(call: ToolCall) -> Json:
    name, arguments = fit_to_send(call).name, msgspec.json.encode(call.arguments).decode()
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _media(media: Media) -> Json:
    if is_image(media):
        return {"type": "image_url", "image_url": {"url": data_url(media)}}
    file = {"filename": media.name or "file.pdf", "file_data": data_url(media)}
    return {"type": "file", "file": file}
