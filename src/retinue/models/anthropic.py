"""Anthropic's Messages protocol."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from retinue.kernel import (
    ContextOverflow,
    Media,
    Message,
    ModelRequest,
    ModelResponse,
    ReplyCutOff,
    TextDelta,
    ToolCall,
    Usage,
)
from retinue.models.failure import AttemptFailed, reported
from retinue.models.hosted import HostedModel
from retinue.models.prices import COUNTS
from retinue.models.reader import Emit, StreamReader, endings
from retinue.models.schemas import Json, closed
from retinue.models.turns import (
    CallIds,
    Piece,
    as_object,
    assemble,
    is_image,
    parse_call,
    take_apart,
)

MAX_TOKENS = 16_000  # The protocol has no default.
MAX_PAUSES = 10

_CACHED = {"cache_control": {"type": "ephemeral"}}


class AnthropicModel(HostedModel):
    """A model behind Anthropic's Messages API.

        AnthropicModel("claude-sonnet-5-6", extra_body={"thinking": {"type": "adaptive"}})

    The options are those of `ChatCompletionsModel`, but for `seed`.
    """

    _PROTOCOL = _VENDOR = "anthropic"
    _ROUTE = "/messages"
    _KEY_HEADER = "x-api-key"
    _HEADERS = {"anthropic-version": "2023-06-01"}

    def _choice(self, choice: str) -> Json:
        general = {"required": {"type": "any"}, "none": {"type": "none"}}
        return {"tool_choice": general.get(choice, {"type": "tool", "name": choice})}

    def _keeps_to(self, choice: str) -> bool:
        budgeted = (self._settings.get("thinking") or {}).get("type") == "enabled"
        return super()._keeps_to(choice) and (choice == "none" or not budgeted)

    def _fields(self) -> dict[str, str]:
        same = {name: name for name in ("temperature", "top_p", "max_tokens")}
        return same | {"stop": "stop_sequences", "reasoning_effort": "output_config.effort"}

    def _read(self, emit: Emit) -> AnthropicReader:
        return AnthropicReader(self._origin, emit)

    async def _ask(self, request: ModelRequest, emit: Emit, until: float) -> ModelResponse:
        """A provider that runs tools of its own may pause a turn, which goes on if sent back."""
        messages, usage, said, details = request.messages, Usage(), "", Json()
        pieces: list[Piece] = []
        attempts: list[AnthropicReader] = []

        def read() -> AnthropicReader:
            if attempts and said:
                emit(TextDelta(said))  # The retry has told consumers to drop this text.
            attempts.append(self._read(emit))
            return attempts[-1]

        for _ in range(MAX_PAUSES + 1):
            try:
                body = self._payload(request)
                part = await self._transport.post(request, body, read, emit, until)
            except AttemptFailed as failure:
                failure.usage += usage
                raise
            usage += part.usage
            sums = {key: details[key] + part.details.get(key, 0) for key in details.keys() & COUNTS}
            details = part.details | sums
            if not (pieces or attempts[-1].paused) or part.finish in ("refusal", "malformed"):
                return part.replace(usage=usage, details=details)
            pieces += attempts[-1].pieces()
            whole = assemble(self._origin, pieces, usage, part.finish)
            if whole.tool_calls or not attempts[-1].paused:
                return whole.replace(details=details)
            said = whole.text
            so_far = Message("assistant", said, opaque=whole.opaque)
            request = request.replace(messages=[*messages, so_far])
            attempts.clear()
        fix = "Give it a smaller task, or set max_uses on the tools that the provider runs."
        fact = f"paused its turn more than {MAX_PAUSES} times"
        raise AttemptFailed(fact, fix=fix, kind=ReplyCutOff, usage=usage)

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
                schema = closed(request.output_schema)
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
                blocks.append({"type": "tool_use", **fields, **named, "input": content.arguments})
            else:
                blocks += [fields] if content is None else [b | fields for b in _text(content)]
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


class _AnthropicDetails(Struct, gc=False):
    thinking_tokens: int | None = None
    explanation: str | None = None
    ephemeral_1h_input_tokens: int | None = None
    web_search_requests: int | None = None


class _AnthropicUsage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _AnthropicDetails | None = None
    cache_creation: _AnthropicDetails | None = None
    server_tool_use: _AnthropicDetails | None = None
    service_tier: str | None = None
    speed: str | None = None


class _AnthropicFields(Struct, gc=False):
    """What is read of a block, of a block's delta or of the message's delta."""

    type: str | None = None
    id: str | None = None
    name: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    citation: Json | None = None
    stop_reason: str | None = None
    stop_details: _AnthropicDetails | None = None


class _AnthropicEvent(Struct, gc=False):
    type: str | None = None
    id: str | None = None
    model: str | None = None
    index: int | None = None
    content_block: Json | None = None
    delta: _AnthropicFields | None = None
    message: _AnthropicEvent | str | None = None
    content: list[Json] | None = None
    usage: _AnthropicUsage | None = None
    error: Any = None


class _PartialBlock(Struct):
    """A block that is still arriving. `pieces` are its text, its thinking or its input."""

    start: Json
    head: _AnthropicFields
    pieces: list[str] = []
    signature: str = ""


_decode = msgspec.json.Decoder(_AnthropicEvent).decode


def _present(block: Json, *keys: str) -> Json:
    return {key: block[key] for key in keys if block.get(key)}


class AnthropicReader(StreamReader):
    ENDINGS = endings(
        stop="end_turn stop_sequence pause_turn",
        calls="tool_use",
        length="max_tokens",
        refusal="refusal",
        malformed="schema_enforcement_failed",
        transient="server_timeout",
    )

    def __init__(self, origin: str, emit: Emit) -> None:
        super().__init__(origin, emit)
        self._blocks: list[_PartialBlock] = []
        self._by_index: dict[int | None, _PartialBlock] = {}
        self._usage = _AnthropicUsage()
        self._explanation: str | None = None

    @property
    def paused(self) -> bool:
        return self.reason == "pause_turn"

    def take(self, payload: bytes) -> bool:
        event = _decode(payload)
        if event.error or event.type == "error":
            raise reported(payload)
        match event.type:
            case "content_block_delta" if event.delta:
                if event.index not in self._by_index:
                    raise AttemptFailed("sent part of a block that it had not begun", retry=True)
                self._add(self._by_index[event.index], event.delta)
            case "content_block_start" if event.content_block:
                self._open(event.index, event.content_block)
            case "message_start" if isinstance(event.message, _AnthropicEvent):
                self._begin(event.message)
            case "message_delta":
                self._count(event.usage)
                self._end(event.delta or _AnthropicFields())
            case "message_stop":
                self.ended = True
            case "message":  # The server did not stream.
                self._begin(event)
                self._end(msgspec.json.decode(payload, type=_AnthropicFields))
                self.ended = True
        return self.ended

    def build(self) -> ModelResponse:
        if self.reason == "model_context_window_exceeded":
            raise AttemptFailed(
                "ran out of context in the middle of the reply", kind=ContextOverflow
            )
        finish = self.finish(has_calls=any(each.head.type == "tool_use" for each in self._blocks))
        if finish in ("refusal", "malformed"):
            text = "".join(content for content, _ in self.pieces() if isinstance(content, str))
            return ModelResponse(self._explanation or text, (), self.usage(), finish)
        return assemble(self.origin, self.pieces(), self.usage(), finish)

    def pieces(self) -> list[Piece]:
        pieces: list[Piece] = []
        for block in self._blocks:
            start, head, joined = block.start, block.head, "".join(block.pieces)
            cut = self.reason == "max_tokens" and block is self._blocks[-1]
            if not joined and start.get("input"):
                joined = msgspec.json.encode(start["input"]).decode()
            if head.type == "text":
                pieces.append((joined, _present(start, "citations")))
            elif head.type == "tool_use":
                fields = {"id": head.id, **_present(start, "caller", "toolset_name")}
                pieces.append((parse_call(head.name or "", joined, cut=cut), fields))
            elif head.type == "thinking":
                # Thinking that was cut short has no signature, and would be refused. A server
                # that signs nothing still needs its thinking back.
                if block.signature or not cut:
                    pieces.append(
                        (None, start | {"thinking": joined, "signature": block.signature})
                    )
            elif not (cut and "input" in start):
                # Redacted thinking, or the use or the result of a tool that the provider ran.
                streamed = {"input": as_object(joined) or {}} if joined else {}
                pieces.append((None, start | streamed))
        return pieces

    def _begin(self, message: _AnthropicEvent) -> None:
        for index, block in enumerate(message.content or ()):
            self._open(index, block)
        self._count(message.usage)
        self.note(id=message.id, model=message.model)

    def _end(self, fields: _AnthropicFields) -> None:
        if fields.stop_reason:
            self.stop(fields.stop_reason)
            self._explanation = (fields.stop_details or _AnthropicDetails()).explanation

    def _open(self, index: int | None, start: Json) -> None:
        block = self._by_index[index] = _PartialBlock(
            start, msgspec.convert(start, _AnthropicFields)
        )
        self._blocks.append(block)
        self.began = True
        self.progress += 1
        self._add(block, block.head)

    def _add(self, block: _PartialBlock, delta: _AnthropicFields) -> None:
        if delta.text or delta.partial_json or delta.signature:
            self.progress += 1
            self.has_delta = True
        if delta.citation:
            block.start["citations"] = [*(block.start.get("citations") or ()), delta.citation]
        if delta.text and block.head.type == "text":
            block.pieces.append(delta.text)
            self.emit(TextDelta(delta.text))
        elif delta.thinking and block.head.type == "thinking":
            block.pieces.append(delta.thinking)
            self.think(delta.thinking)
        elif delta.partial_json and block.head.type not in ("text", "thinking"):
            block.pieces.append(delta.partial_json)
        if delta.signature:
            block.signature += delta.signature

    def _count(self, usage: _AnthropicUsage | None) -> None:
        """Each count is a running total, and a later event may leave some out."""
        for field in _AnthropicUsage.__struct_fields__:
            if (value := getattr(usage, field, None)) is not None:
                setattr(self._usage, field, value)
        total, none = self._usage, _AnthropicDetails()
        self.note(
            cache_write_1h_tokens=(total.cache_creation or none).ephemeral_1h_input_tokens,
            web_searches=(total.server_tool_use or none).web_search_requests,
            service_tier=total.service_tier,
            speed=total.speed,
        )

    def usage(self) -> Usage:
        usage = self._usage
        read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
        return Usage(
            requests=1,
            # The provider's own count is only of what follows the last cache mark.
            input_tokens=(usage.input_tokens or 0) + read + written,
            output_tokens=usage.output_tokens or 0,
            cached_tokens=read,
            cache_write_tokens=written,
            reasoning_tokens=(usage.output_tokens_details or _AnthropicDetails()).thinking_tokens
            or 0,
        )
