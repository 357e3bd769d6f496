"""Chat Completions: OpenAI's protocol, which most hosts and local servers also speak."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property

import msgspec

from retinue.kernel import Media, Message, ModelRequest, ToolCall, ToolSpec
from retinue.models.adapt import IMAGES_AND_PDF
from retinue.models.chat_reader import ChatReader
from retinue.models.gemini import UNSIGNED
from retinue.models.hosted import HostedModel
from retinue.models.reader import Emit
from retinue.models.schemas import Json, output_format
from retinue.models.turns import data_url, fit_to_send, is_image, media_after_results

_DIALECTS = {
    ".openai.com": "openai",
    ".mistral.ai": "mistral",
    ".openrouter.ai": "openrouter",
    ".deepseek.com": "deepseek",
    ".googleapis.com": "google",
}
_NO_SCHEMA_MODE = re.compile(r"gpt-3|gpt-4($|-)|gpt-4o-2024-05|chatgpt|o1-(mini|preview)")
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}


class ChatCompletionsModel(HostedModel):
    """A model behind a Chat Completions API.

        ChatCompletionsModel("deepseek-flash", vendor="deepseek", temperature=0)
        ChatCompletionsModel("qwen3", base_url="http://localhost:8000/v1")

    `vendor` supplies the URL and the key from its variables. That key is never sent to a
    `base_url` of another host: give `api_key` too, which may be a function, sync or async, that is
    called before each attempt. A setting left as None is not sent.
    `extra_body` is laid over the request, and a None in it removes that field. `native_schema`
    says whether the server takes a JSON Schema as `response_format`; by default only those known
    to are sent one. `proxy` is a URL, True for the environment's, or False for none.
    `cache` asks for the prompt to be kept, where a provider keeps it only when asked.
    """

    _PROTOCOL = "chat"
    _VENDOR = "openai"
    _ROUTE = "/chat/completions"
    _STALL_TIMEOUT = 300.0

    @cached_property
    def _dialect(self) -> str:
        """The provider whose ways this server has, by its host or else by `vendor`."""
        host = f".{self._access.url.hostname}"
        found = (name for domain, name in _DIALECTS.items() if host.endswith(domain))
        # Any server may stand behind "openai".
        return next(found, "" if self.vendor == "openai" else self.vendor)

    def _takes_schema(self) -> bool:
        at_openai = self._dialect == "openai" and not _NO_SCHEMA_MODE.match(self.name)
        return at_openai or self._access.at_azure or self.vendor == "ollama"

    def _fields(self) -> dict[str, str]:
        same = ("temperature", "top_p", "stop", "reasoning_effort")
        # OpenAI's newer models refuse the old name, and other servers ignore the new one.
        renamed = self._dialect == "openai" or self._access.at_azure
        renamed = renamed or bool(re.match(r"(.*[/.])?(gpt-[5-9]|o\d)", self.name))
        return {name: name for name in same} | {
            "max_tokens": "max_completion_tokens" if renamed else "max_tokens",
            "seed": "random_seed" if self._dialect == "mistral" else "seed",
        }

    def _media_types(self) -> str:
        hears = re.search(r"audio|gemini|omni|voxtral", self.name, re.I)
        return "|".join([IMAGES_AND_PDF, *(_AUDIO_FORMATS if hears else ())])

    def _choice(self, choice: str) -> Json:
        named = {"type": "function", "function": {"name": choice}}
        return {"tool_choice": choice if choice in ("required", "none") else named}

    def _read(self, emit: Emit) -> ChatReader:
        return ChatReader(self._origin, emit)

    def _body(self, request: ModelRequest) -> Json:
        system = [{"role": "system", "content": request.instruction}] if request.instruction else []
        messages = [*system, *self._messages(request.messages)]
        body: Json = {"model": self.name, "messages": messages, "stream": True}
        # Mistral reports usage unasked, and refuses fields that it does not know.
        if self._settings.get("stream", True) and self._dialect != "mistral":
            body["stream_options"] = {"include_usage": True}
        if request.tools:
            body["tools"] = [_tool(tool) for tool in request.tools]
        if named := output_format(request.output_schema):
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        if self._cache and "anthropic/" in self.name and self._dialect == "openrouter":
            body["cache_control"] = {"type": "ephemeral"}  # Claude caches only when asked.
        return body

    def _messages(self, messages: Sequence[Message]) -> list[Json]:
        turns: list[Json] = []
        names: dict[str, str] = {}
        for message in media_after_results(messages):
            after_result = message.role == "user" and turns and turns[-1]["role"] == "tool"
            if after_result and self._dialect == "mistral":  # Mistral refuses that order.
                turns.append({"role": "assistant", "content": "OK"})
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
        fields: Json = {"reasoning_content": ""} if self._dialect == "deepseek" else {}
        if message.opaque:
            fields.update(message.opaque.get(self._origin, ()))
        extras = fields.pop("calls", ())
        if not (extras or "extra_content" in fields) and self._dialect == "google":
            extras = [{"google": {"thought_signature": UNSIGNED}}]
        if message.tool_calls:
            calls = [_call(call) for call in message.tool_calls]
            for call, extra in zip(calls, extras, strict=False):
                if extra:
                    call["extra_content"] = extra
            fields.update(content=message.text or None, tool_calls=calls)
        return fields


def _tool(tool: ToolSpec) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _call(call: ToolCall) -> Json:
    name, arguments = fit_to_send(call).name, msgspec.json.encode(call.arguments).decode()
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _media(media: Media) -> Json:
    if is_image(media):
        return {"type": "image_url", "image_url": {"url": data_url(media)}}
    if sound := _AUDIO_FORMATS.get(media.mime_type):
        return {"type": "input_audio", "input_audio": {"data": media.data, "format": sound}}
    file = {"filename": media.name or "file.pdf", "file_data": data_url(media)}
    return {"type": "file", "file": file}
