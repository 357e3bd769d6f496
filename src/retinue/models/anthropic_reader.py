"""Reads a stream of Anthropic's Messages protocol."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct

from retinue.kernel import ModelResponse, ReasoningDelta, TextDelta, Usage
from retinue.models.failure import Failure, reported, unfinished
from retinue.models.hosted import Emit, Json
from retinue.models.turns import Finish, Piece, as_object, assemble, parse_call


class _Details(Struct, gc=False):
    thinking_tokens: int | None = None
    explanation: str | None = None


class _Usage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _Details | None = None


class _Fields(Struct, gc=False):
    """What is read of a block, of a block's delta or of the message's delta."""

    type: str | None = None
    id: str | None = None
    name: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_details: _Details | None = None


class _Event(Struct, gc=False):
    type: str | None = None
    index: int | None = None
    content_block: Json | None = None
    delta: _Fields | None = None
    message: _Event | str | None = None
    content: list[Json] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Block(Struct):
    """A block that is still arriving. `pieces` are its text, its thinking or its input."""

    start: Json
    head: _Fields
    pieces: list[str] = []
    signature: str = ""


_decode = msgspec.json.Decoder(_Event).decode
_FINISHES: dict[str | None, Finish] = {
    None: "stop",
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "stop",
    "pause_turn": "stop",
    "max_tokens": "length",
    "refusal": "refusal",
    "schema_enforcement_failed": "malformed",
}


class AnthropicReader:
    """Builds one response, and emits its text as it comes."""

    def __init__(self, origin: str, emit: Emit) -> None:
        self._origin = origin
        self._emit = emit
        self._blocks: list[_Block] = []
        self._by_index: dict[int | None, _Block] = {}
        self._usage = _Usage()
        self._stop = _Fields()
        self._ended = False
        self._last = b""

    @property
    def paused(self) -> bool:
        return self._stop.stop_reason == "pause_turn"

    def feed(self, payload: bytes) -> bool:
        if payload == b"[DONE]":
            return True
        event = _decode(payload)
        if event.error or event.type == "error":
            raise reported(payload)
        self._last = payload
        match event.type:
            case "content_block_delta" if event.delta:
                if event.index not in self._by_index:
                    raise Failure("sent part of a block that it had not begun", retry=True)
                self._add(self._by_index[event.index], event.delta)
            case "content_block_start" if event.content_block:
                self._open(event.index, event.content_block)
            case "message_start" if isinstance(event.message, _Event):
                self._begin(event.message)
            case "message_delta":
                self._count(event.usage)
                if event.delta and event.delta.stop_reason:
                    self._stop = event.delta
            case "message_stop":
                self._ended = True
            case "message":  # The server did not stream.
                self._begin(event)
                self._stop = msgspec.json.decode(payload, type=_Fields)
                self._ended = True
        return self._ended

    def response(self) -> ModelResponse:
        if not self._ended:
            raise unfinished(bool(self._blocks), self._last)
        reason = self._stop.stop_reason
        if reason == "model_context_window_exceeded":
            raise Failure("ran out of context in the middle of the reply", overflow=True)
        if reason not in _FINISHES:
            raise Failure("stopped for an unknown reason", reason or "")
        finish, usage = _FINISHES[reason], self._total()
        if finish in ("refusal", "malformed"):
            explanation = (self._stop.stop_details or _Details()).explanation
            text = "".join(content for content, _ in self.pieces() if isinstance(content, str))
            return ModelResponse(explanation or text, usage=usage, finish=finish)
        return assemble(self._origin, self.pieces(), usage, finish)

    def pieces(self) -> list[Piece]:
        pieces: list[Piece] = []
        for block in self._blocks:
            start, head, joined = block.start, block.head, "".join(block.pieces)
            cut = self._stop.stop_reason == "max_tokens" and block is self._blocks[-1]
            if not joined and start.get("input"):
                joined = msgspec.json.encode(start["input"]).decode()
            if head.type == "text":
                pieces.append((joined, {}))
            elif head.type == "tool_use":
                pieces.append((parse_call(head.name or "", joined, cut=cut), {"id": head.id}))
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

    def _begin(self, message: _Event) -> None:
        for index, block in enumerate(message.content or ()):
            self._open(index, block)
        self._count(message.usage)

    def _open(self, index: int | None, start: Json) -> None:
        block = self._by_index[index] = _Block(start, msgspec.convert(start, _Fields))
        self._blocks.append(block)
        self._add(block, block.head)

    def _add(self, block: _Block, delta: _Fields) -> None:
        if delta.text and block.head.type == "text":
            block.pieces.append(delta.text)
            self._emit(TextDelta(delta.text))
        elif delta.thinking and block.head.type == "thinking":
            block.pieces.append(delta.thinking)
            self._emit(ReasoningDelta(delta.thinking))
        elif delta.partial_json and block.head.type not in ("text", "thinking"):
            block.pieces.append(delta.partial_json)
        if delta.signature:
            block.signature += delta.signature

    def _count(self, usage: _Usage | None) -> None:
        """Each count is a running total, and a later event may leave some out."""
        for field in _Usage.__struct_fields__:
            if (value := getattr(usage, field, None)) is not None:
                setattr(self._usage, field, value)

    def _total(self) -> Usage:
        usage = self._usage
        read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
        return Usage(
            requests=1,
            # The provider's own count is only of what follows the last cache mark.
            input_tokens=(usage.input_tokens or 0) + read + written,
            output_tokens=usage.output_tokens or 0,
            cached_tokens=read,
            cache_write_tokens=written,
            reasoning_tokens=(usage.output_tokens_details or _Details()).thinking_tokens or 0,
        )
