"""Anthropic's Messages protocol."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from retinue.kernel import (
    Media,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    TextDelta,
    ToolCall,
    Usage,
)
from retinue.models.anthropic_reader import AnthropicReader
from retinue.models.hosted import Emit, HostedModel, Json
from retinue.models.turns import CallIds, Piece, assemble, is_image, take_apart
from retinue.models.vendors import Access

if TYPE_CHECKING:
    from retinue.kernel import InvocationContext

API_VERSION = "2023-06-01"
MAX_TOKENS = 16_000  # The protocol has no default.
MAX_PAUSES = 10

_CACHED = {"cache_control": {"type": "ephemeral"}}
_KEPT_KEYWORDS = ("type", "enum", "const", "required", "description", "$ref")


class AnthropicOptions(TypedDict, total=False):
    vendor: str | None
    api_key: str | None
    base_url: str | None
    headers: Mapping[str, str] | None
    temperature: float | None
    top_p: float | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    reasoning_effort: str | None
    extra_body: Mapping[str, Any] | None
    native_schema: bool | None
    proxy: str | bool
    retries: int
    connect_timeout: float
    first_byte_timeout: float
    stall_timeout: float | None


class AnthropicModel(HostedModel):
    """A model behind Anthropic's Messages API.

        AnthropicModel("claude-sonnet-4-6", extra_body={"thinking": {"type": "adaptive"}})

    `cache` asks the provider to keep the prompt for the next request. The other options are those
    of `ChatCompletionsModel`, but for `seed`.
    """

    _PROTOCOL = _VENDOR = "anthropic"
    _ROUTE = "/messages"
    _STALL_TIMEOUT = 600.0  # Hidden thinking and long arguments pass with nothing but pings.

    def __init__(
        self, name: str, *, cache: bool = True, **options: Unpack[AnthropicOptions]
    ) -> None:
        super().__init__(name, **options)
        self._cache = cache

    def _headers(self, access: Access) -> dict[str, str]:
        return {"anthropic-version": API_VERSION} | (
            {"x-api-key": access.key} if access.key else {}
        )

    def _fields(self) -> dict[str, str]:
        same = {name: name for name in ("temperature", "top_p", "max_tokens")}
        return same | {"stop": "stop_sequences", "reasoning_effort": "output_config.effort"}

    def _read(self, emit: Emit) -> AnthropicReader:
        return AnthropicReader(self._origin, emit)

    async def _ask(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        """A provider that runs tools of its own may pause a turn, which goes on if sent back."""
        messages, usage, said = request.messages, Usage(), ""
        pieces: list[Piece] = []
        attempts: list[AnthropicReader] = []

        def read() -> AnthropicReader:
            if attempts and said:
                ctx.emit(TextDelta(said))  # The retry has told consumers to drop it.
            attempts.append(self._read(ctx.emit))
            return attempts[-1]

        for _ in range(MAX_PAUSES + 1):
            part = await self._endpoint.post(self._finished(request), read, ctx)
            usage += part.usage
            if not (pieces or attempts[-1].paused) or part.finish in ("refusal", "malformed"):
                return part.replace(usage=usage)
            pieces += attempts[-1].pieces()
            whole = assemble(self._origin, pieces, usage, part.finish)
            if whole.tool_calls or not attempts[-1].paused:
                return whole
            said = whole.text
            so_far = Message("assistant", said, opaque=whole.opaque)
            request = request.replace(messages=[*messages, so_far])
            attempts.clear()
        raise ModelError(
            f"Model {self.name!r} paused its turn more than {MAX_PAUSES} times. Give it a smaller"
            " task, or set max_uses on the tools that the provider runs."
        )

    def _body(self, request: ModelRequest) -> Json:
        body: Json = {"model": self.name, "max_tokens": MAX_TOKENS, "stream": True}
        if request.tools:
            body["tools"] = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "input_schema": tool.parameters,
                }
                for tool in request.tools
            ]
        if system := _text(request.instruction):
            body["system"] = system
        body["messages"] = self._messages(request.messages)
        if request.output_schema:
            with suppress(ValueError):  # The instruction holds the schema too.
                schema = _close(request.output_schema)
                body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if self._cache:
            # One mark for what all of an agent's conversations share, and one to write this
            # request. The third is where the last request ended: the provider looks back only
            # twenty blocks for it, which many parallel calls would pass.
            asked = [turn["content"] for turn in body["messages"] if turn["role"] == "user"]
            for blocks in (system or body.get("tools"), *asked[-2:]):
                if blocks:
                    blocks[-1] |= _CACHED
        return body

    def _messages(self, messages: Sequence[Message]) -> list[Json]:
        turns: list[Json] = []
        ids = CallIds()
        for message in messages:
            role = "assistant" if message.role == "assistant" else "user"
            if message.role == "assistant":
                blocks = self._said(message, ids)
            elif message.role == "tool":
                blocks = [_result(message, ids[message.call_id])]
            else:
                blocks = [*map(_media, message.media), *_text(message.text)]
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += blocks
            else:
                turns.append({"role": role, "content": blocks})
        return turns

    def _said(self, message: Message, ids: CallIds) -> list[Json]:
        blocks: list[Json] = []
        for content, fields in take_apart(self._origin, message):
            if isinstance(content, ToolCall):
                named = {"id": ids.choose(content, fields.get("id")), "name": content.name}
                blocks.append({"type": "tool_use", **named, "input": content.arguments})
            else:
                blocks += [fields] if content is None else _text(content)
        return blocks


def _text(text: str) -> list[Json]:
    """A block of blank text is refused."""
    return [{"type": "text", "text": text}] if text.strip() else []


def _media(media: Media) -> Json:
    source = {"type": "base64", "media_type": media.mime_type, "data": media.data}
    return {"type": "image" if is_image(media) else "document", "source": source}


def _result(message: Message, call_id: str) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": call_id}
    if content := [*_text(message.text), *map(_media, message.media)]:
        block["content"] = content
    if message.is_error:
        block |= {"is_error": True, "content": content or _text("The call failed.")}
    return block


def _close(schema: Any) -> Json:
    """`schema` in the subset that the provider enforces. `ValueError` if that changes its shape.

    Objects must be closed, which would leave a mapping no keys. Bounds and formats are dropped:
    the agent checks those.
    """
    if not isinstance(schema, dict) or schema.get("additionalProperties"):
        raise ValueError
    closed = {key: schema[key] for key in _KEPT_KEYWORDS if key in schema}
    for key in ("properties", "$defs"):
        if key in schema:
            closed[key] = {name: _close(inner) for name, inner in schema[key].items()}
    if options := schema.get("anyOf") or schema.get("oneOf"):
        closed["anyOf"] = [_close(option) for option in options]
    if schema.get("type") == "array":
        closed["items"] = _close(schema.get("items"))
    if schema.get("type") == "object":
        if "properties" not in schema:
            raise ValueError
        closed["additionalProperties"] = False
    if not closed.keys() & {"type", "enum", "const", "anyOf", "$ref"}:
        raise ValueError
    return closed
