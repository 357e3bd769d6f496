"""Chat Completions: OpenAI's protocol, which most hosts and local servers also speak."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import msgspec

from retinue.kernel.errors import UsageError
from retinue.kernel.events import Warned
from retinue.kernel.messages import Message, ModelRequest, ModelResponse, ToolCall, ToolSpec
from retinue.kernel.model import Model
from retinue.models.chat_reader import ChatReader
from retinue.models.http import Endpoint
from retinue.models.redact import host_of
from retinue.models.vendors import find_access

if TYPE_CHECKING:
    from retinue.kernel.context import InvocationContext

_CALL_MARKUP = re.compile(r"<tool_call>|<function=|\[TOOL_CALLS\]")
_NO_SCHEMA_MODE = re.compile(r"gpt-3|gpt-4($|-)|gpt-4o-2024-05|chatgpt|o1-(mini|preview)")


class ChatCompletionsModel(Model):
    """A model behind a Chat Completions API.

        ChatCompletionsModel("deepseek-chat", vendor="deepseek", temperature=0)
        ChatCompletionsModel("qwen3", base_url="http://localhost:8000/v1")

    `vendor` supplies the URL and the key from its variables. Its key is never sent to a
    `base_url` of another host: give `api_key` too. A setting left as None is not sent.
    `extra_body` is laid over the request, and a None in it removes that field. `native_schema`
    says whether the server takes a JSON Schema as `response_format`; by default only those known
    to are sent one. `proxy` is a URL, True for the environment's, or False for none.
    """

    _options: dict[str, Any]

    def __new__(cls, name: str = "", **options: Any) -> Self:
        model = super().__new__(cls)
        model._options = options  # For `with_name`: much is derived from the name.
        return model

    def __init__(
        self,
        name: str,
        *,
        vendor: str = "openai",
        api_key: str | None = None,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        max_tokens: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        reasoning_effort: str | None = None,
        extra_body: Mapping[str, Any] | None = None,
        native_schema: bool | None = None,
        proxy: str | bool = True,
        retries: int = 3,
        connect_timeout: float = 10.0,
        first_byte_timeout: float = 300.0,
        stall_timeout: float = 120.0,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise UsageError("A model needs its name, as in ChatCompletionsModel('gpt-5-mini').")
        self.name = name
        self.vendor = vendor
        access = find_access(vendor, "/chat/completions", api_key=api_key, base_url=base_url)
        self._missing_key = "" if headers else access.missing_key
        authorization = {"Authorization": f"Bearer {access.key}"} if access.key else {}
        self._endpoint = Endpoint(
            access.url,
            model=name,
            headers={**authorization, **(headers or {})},
            key_setting=access.key_setting,
            url_setting=access.url_setting,
            proxy=proxy,
            retries=retries,
            connect_timeout=connect_timeout,
            first_byte_timeout=first_byte_timeout,
            stall_timeout=stall_timeout,
        )
        host = access.url.hostname or ""
        at_openai = host.endswith((".openai.com", ".openai.azure.com"))
        if native_schema is None:
            native_schema = vendor == "ollama" or (
                host.endswith(".openai.com") and not _NO_SCHEMA_MODE.match(name)
            )
        self._native_schema = native_schema
        self._at_deepseek = vendor == "deepseek" or host.endswith(".deepseek.com")
        self._at_ollama = vendor == "ollama"
        # A gateway serves many vendors' models, and a signature is good for one of them only.
        self._origin = f"chat:{host_of(access.url)}/{name}"
        settings = {
            "temperature": temperature,
            "top_p": top_p,
            # OpenAI's newer models refuse the old name, and other servers ignore the new one.
            "max_completion_tokens" if at_openai else "max_tokens": max_tokens,
            "seed": seed,
            "stop": stop,
            "reasoning_effort": reasoning_effort,
        }
        given = {key: value for key, value in settings.items() if value is not None}
        try:
            self._settings = msgspec.to_builtins({**given, **(extra_body or {})})
        except TypeError as error:
            raise UsageError(f"The settings of model {name!r} must be JSON: {error}.") from None

    def __repr__(self) -> str:
        return f"<ChatCompletionsModel {self.name!r} at {self._endpoint}>"

    def with_name(self, name: str) -> Model:
        return type(self)(name, **self._options)

    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        if self._missing_key:
            raise UsageError(f"Model {self.name!r} has no API key. {self._missing_key}")
        body = self._body(request)
        response = await self._endpoint.post(body, lambda: ChatReader(self._origin, ctx.emit), ctx)
        if doubt := self._doubt(request, response):
            ctx.emit(Warned(f"Model {self.name!r} {doubt}"))
        return response

    def _body(self, request: ModelRequest) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.name, "messages": self._messages(request)}
        body["stream"] = self._settings.get("stream", True)
        if body["stream"]:
            body["stream_options"] = {"include_usage": True}
        schema = request.output_schema
        if request.tools:
            body["tools"] = [_tool(tool) for tool in request.tools]
        elif self._native_schema and schema and schema.get("type") == "object":
            # Never beside tools: some servers refuse the pair, and others stop calling them.
            named = {"name": "output", "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        body.update(self._settings)
        if not request.tools:
            # One model serves agents with tools and without, and these are refused on their own.
            body["tool_choice"] = body["parallel_tool_calls"] = None
        return {key: value for key, value in body.items() if value is not None}

    def _messages(self, request: ModelRequest) -> list[dict[str, Any]]:
        turns: list[dict[str, Any]] = []
        if request.instruction:
            turns.append({"role": "system", "content": request.instruction})
        names: dict[str, str] = {}
        for message in request.messages:
            turn: dict[str, Any] = {"role": message.role, "content": message.text}
            if message.role == "tool":
                turn["tool_call_id"] = message.call_id
                if message.call_id in names:
                    turn["name"] = names[message.call_id]
            elif message.role == "assistant":
                turn.update(self._assistant_fields(message))
                for call in turn.get("tool_calls", ()):
                    names[call["id"]] = call["function"]["name"]
            turns.append(turn)
        return turns

    def _assistant_fields(self, message: Message) -> dict[str, Any]:
        # While it thinks, DeepSeek refuses a turn without this field, even one of another model.
        fields: dict[str, Any] = {"reasoning_content": ""} if self._at_deepseek else {}
        if message.opaque:
            fields.update(message.opaque.get(self._origin, ()))
        extras = fields.pop("calls", ())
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
        if self._at_ollama and (tokens := response.usage.input_tokens):
            size = len(request.instruction) + sum(len(each.text) for each in request.messages)
            # Text comes to about four characters a token, so eight means that much is missing.
            if size > 8 * max(tokens, 1000):
                return (
                    f"read only {tokens} tokens of {size} characters. Ollama drops what does not"
                    " fit its context: raise OLLAMA_CONTEXT_LENGTH on the server."
                )
        return ""


def _tool(tool: ToolSpec) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _call(call: ToolCall) -> dict[str, Any]:
    """A past call in a form that no server refuses, whatever the model made up."""
    name = re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-]|$)", "_", call.name)[:64]
    arguments = msgspec.json.encode(call.arguments).decode()
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}
