"""Reads a stream of OpenAI's Responses protocol."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct

from retinue.kernel import ModelResponse, ReasoningDelta, TextDelta, ToolCall, Usage
from retinue.models.failure import Failure, reported, unfinished
from retinue.models.hosted import Emit, Json
from retinue.models.turns import Finish, Piece, assemble, parse_call


class _Part(Struct, gc=False):
    text: str | None = None
    refusal: str | None = None


class _Item(Struct, gc=False):
    """What is read of a message or a function call."""

    id: str | None = None
    status: str | None = None
    phase: str | None = None
    content: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    reason: str | None = None


class _Usage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Response(Struct, gc=False):
    status: str | None = None
    output: list[Json] | None = None
    usage: _Usage | None = None
    incomplete_details: _Details | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str | None = None
    delta: Any = None
    item: Json | None = None
    response: _Response | None = None
    error: Any = None
    object: Any = None


_decode = msgspec.json.Decoder(_Event).decode
_ENDS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesReader:
    """Builds one response. Deltas are only emitted, since the finished item repeats them."""

    def __init__(self, origin: str, emit: Emit, *, limit: int | None) -> None:
        self._limit = limit
        self._origin = origin
        self._emit = emit
        self._text: list[str] = []
        self._items: list[Json] = []
        self._begun: list[str] = []  # The name of each call.
        self._refused = False
        self._response: ModelResponse | None = None
        self._last = b""

    def feed(self, payload: bytes) -> bool:
        if payload == b"[DONE]":
            return True
        event = _decode(payload)
        if event.error or event.type == "error":
            raise reported(payload)
        self._last = payload
        kind, delta = event.type, event.delta if isinstance(event.delta, str) else ""
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self._refused |= kind == "response.refusal.delta"
            self._say(delta)
        elif kind in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
            if delta:
                self._emit(ReasoningDelta(delta))
        elif kind == "response.output_item.added" and event.item:
            if event.item.get("type") == "function_call":
                self._begun.append(str(event.item.get("name")))
        elif kind == "response.output_item.done" and event.item:
            self._items.append(event.item)
        elif kind and kind in _ENDS:
            self._response = self._end(
                kind.removeprefix("response."), event.response or _Response()
            )
        elif event.object == "response":  # The server did not stream.
            self._response = self._end("completed", msgspec.json.decode(payload, type=_Response))
        return self._response is not None

    def response(self) -> ModelResponse:
        if self._response is None:
            raise unfinished(bool(self._text or self._items or self._begun), self._last)
        return self._response

    def _say(self, text: str) -> None:
        if text:
            self._text.append(text)
            self._emit(TextDelta(text))

    def _end(self, status: str, final: _Response) -> ModelResponse:
        finish = _finish((final.status or status) if status == "completed" else status, final)
        usage = _count(final.usage or _Usage())
        if finish == "stop" and usage.output_tokens == self._limit:
            finish = "length"  # llama.cpp calls every reply complete.
        # The last event repeats the items, and may hold one that was cut before its own end.
        items = max(self._items, final.output or [], key=len)
        # An id ties an item to its reasoning, and nothing is stored for an id alone to find.
        thoughts = [item for item in items if item.get("type") == "reasoning"]
        whole = all(item.get("encrypted_content") or item.get("content") for item in thoughts)
        pieces = [
            self._piece(item, linked=whole and bool(thoughts), cut=finish == "length")
            for item in items
            if whole or item.get("type") != "reasoning"
        ]
        said = "".join(content for content, _ in pieces if isinstance(content, str))
        if not self._text:
            self._say(said)
        elif not said:
            pieces.append(("".join(self._text), {}))
        # A call that began and never finished must not pass for a reply without calls.
        ended = sum(isinstance(content, ToolCall) for content, _ in pieces)
        pieces += [(ToolCall(name, raw=""), {}) for name in self._begun[ended:]]
        return assemble(self._origin, pieces, usage, "refusal" if self._refused else finish)

    def _piece(self, raw: Json, *, linked: bool, cut: bool) -> Piece:
        if raw.get("type") not in ("message", "function_call"):
            # Reasoning, or the work of a tool that the provider ran. A null is refused as input.
            return None, {key: value for key, value in raw.items() if value is not None}
        item = msgspec.convert(raw, _Item)
        fields = {"id": linked and item.id, "phase": item.phase, "call_id": item.call_id}
        kept = {key: value for key, value in fields.items() if value}
        if raw["type"] == "function_call":
            cut = cut and item.status != "completed"
            return parse_call(item.name or "", item.arguments or "", cut=cut), kept
        parts = item.content or ()
        self._refused |= any(part.refusal for part in parts)
        return "".join(part.text or part.refusal or "" for part in parts), kept


def _finish(status: str, final: _Response) -> Finish:
    if final.error:
        # Only the error: the rest echoes the request, whose words could be taken for its own.
        raise reported(msgspec.json.encode({"error": final.error}))
    if status == "incomplete":
        reason = (final.incomplete_details or _Details()).reason
        return "refusal" if reason == "content_filter" else "length"
    if status != "completed":
        raise Failure("gave up in the middle of the reply", status, retry=True)
    return "stop"


def _count(usage: _Usage) -> Usage:
    cache = usage.input_tokens_details or _Details()
    return Usage(
        requests=1,
        input_tokens=usage.input_tokens or 0,
        output_tokens=usage.output_tokens or 0,
        cached_tokens=cache.cached_tokens or 0,
        cache_write_tokens=cache.cache_write_tokens or 0,
        reasoning_tokens=(usage.output_tokens_details or _Details()).reasoning_tokens or 0,
    )
