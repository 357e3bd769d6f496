"""Reads a Chat Completions stream, in any of the dialects that compatible servers speak."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct

from retinue.kernel import ModelResponse, ReasoningDelta, TextDelta, Usage
from retinue.models.failure import Failure, reported, unfinished
from retinue.models.hosted import Emit
from retinue.models.turns import Finish, as_object, parse_call

# Every field is optional, because for each there is a server that leaves it out or sends null.


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Part(Struct, gc=False):
    text: str | None = None
    thinking: str | list[_Part] | None = None


class _Delta(Struct, gc=False):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[_CallDelta] | None = None
    extra_content: Any = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    cost: Any = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    error_message: Any = None
    object: Any = None


class _Call(Struct):
    """A call that is still arriving."""

    index: int | None
    id: str | int | None = None
    name: str = ""
    pieces: list[str] = []
    extra_content: Any = None


_decode = msgspec.json.Decoder(_Chunk, strict=False).decode

_FINISHES: dict[str, Finish] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    "content_filter": "refusal",
    "refusal": "refusal",
    "safety": "refusal",
    "sensitive": "refusal",
    "recitation": "refusal",
    "prohibited_content": "refusal",
    "malformed_function_call": "malformed",
    "function_call_filter": "malformed",
}
_ABORTS = ("error", "abort", "network_error", "insufficient_system_resource")


class ChatReader:
    """Builds one response, and emits its text as it comes.

    What the provider needs to see again goes in `opaque[origin]`: fields of the assistant's
    message under their own names, and under "calls", the `extra_content` of each call.
    """

    def __init__(self, origin: str, emit: Emit) -> None:
        self._origin = origin
        self._emit = emit
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field = ""
        self._kept: dict[str, Any] = {}
        self._calls: list[_Call] = []
        self._usage = _Usage()
        self._finish = ""
        self._refused = False
        self._answered = False
        self._ended = False
        self._unread = b""

    def feed(self, payload: bytes) -> bool:
        if payload == b"[DONE]":
            self._ended = True
            return True
        chunk = _decode(payload)
        if chunk.error or chunk.error_message or chunk.object == "error":
            raise reported(payload)
        if chunk.usage:
            self._usage = chunk.usage
        if not chunk.choices:
            self._unread = payload
            return False
        choice = chunk.choices[0]
        if choice.error:
            raise reported(msgspec.json.encode(choice.error))
        if choice.index:
            return False
        self._answered = True
        if choice.delta:
            self._add(choice.delta)
        elif choice.message and not (self._text or self._calls):
            # The server did not stream. Its calls are whole, whatever their ids and indexes.
            for index, call in enumerate(choice.message.tool_calls or ()):
                call.index = index
            self._add(choice.message)
            self._ended = True
        if choice.finish_reason:
            # Gemini's compatible endpoint adds its own reason, after a colon.
            self._finish = choice.finish_reason.lower().partition(":")[0]
        return False

    def response(self) -> ModelResponse:
        if not (self._answered and (self._ended or self._finish)):
            raise unfinished(self._answered, self._unread)
        if self._finish in _ABORTS:
            raise Failure("gave up in the middle of the reply", self._finish, retry=True)
        finish: Finish = "refusal" if self._refused else _FINISHES.get(self._finish, "stop")
        cut = self._calls[-1] if self._calls and finish == "length" else None
        calls = [parse_call(c.name, "".join(c.pieces), cut=c is cut) for c in self._calls]
        kept = self._kept
        if self._reasoning_field and "reasoning_details" not in kept:
            kept[self._reasoning_field] = "".join(self._reasoning)
        if any(call.extra_content for call in self._calls):
            kept["calls"] = [call.extra_content for call in self._calls]
        opaque = {self._origin: kept} if kept else None
        return ModelResponse("".join(self._text), tuple(calls), _count(self._usage), finish, opaque)

    def _add(self, delta: _Delta) -> None:
        if thought := delta.reasoning_content or delta.reasoning:
            self._reasoning_field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._reasoning.append(thought)
            self._emit(ReasoningDelta(thought))
        if isinstance(delta.content, str):
            self._say(delta.content)
        elif delta.content:
            self._add_parts(delta.content)
        if delta.refusal:
            self._refused = True
            self._say(delta.refusal)
        if delta.extra_content:
            self._kept["extra_content"] = delta.extra_content
        for detail in delta.reasoning_details or ():
            _merge_detail(self._kept.setdefault("reasoning_details", []), detail)
        for call in delta.tool_calls or ():
            self._add_call(call)

    def _say(self, text: str | None) -> None:
        if text:
            self._text.append(text)
            self._emit(TextDelta(text))

    def _add_parts(self, parts: list[_Part]) -> None:
        for part in parts:
            thought = part.thinking
            if isinstance(thought, list):
                thought = "".join(piece.text or "" for piece in thought)
            if thought:
                self._emit(ReasoningDelta(thought))
            self._say(part.text)

    def _add_call(self, delta: _CallDelta) -> None:
        function = delta.function or _Function()
        call = self._continued(delta, function)
        if call is None:
            if not (delta.id or function.name or function.arguments or delta.extra_content):
                return
            call = _Call(delta.index)
            self._calls.append(call)
        call.id = call.id or delta.id
        call.extra_content = delta.extra_content or call.extra_content
        if function.name and function.name != call.name:
            call.name += function.name
        if isinstance(function.arguments, str):
            call.pieces.append(function.arguments)
        elif function.arguments is not None:
            call.pieces.append(msgspec.json.encode(function.arguments).decode())

    def _continued(self, delta: _CallDelta, function: _Function) -> _Call | None:
        """The call that `delta` adds to, or None if it starts one.

        Neither field can be trusted alone: some servers give every call index 0, some give
        every call one id, and some give neither.
        """
        slot = [call for call in self._calls if delta.index in (None, call.index)]
        if not slot:
            return None
        call = slot[-1]
        if delta.id:
            call = next((each for each in reversed(slot) if each.id == delta.id), call)
            if call.id and call.id != delta.id:
                return None
        repeated = delta.id and function.name == call.name and not function.arguments
        if not (function.name and call.name) or repeated:
            return call
        return call if as_object("".join(call.pieces)) is None else None


def _merge_detail(details: list[dict[str, Any]], piece: dict[str, Any]) -> None:
    """Join the pieces of a reasoning block. An encrypted block always comes whole."""
    last = details[-1] if details else None
    if not last or "data" in piece or any(last.get(k) != piece.get(k) for k in ("type", "index")):
        details.append(piece)
        return
    for key, value in piece.items():
        if key in ("text", "summary") and isinstance(value, str):
            last[key] = f"{last.get(key) or ''}{value}"
        elif value:
            last[key] = value


def _count(usage: _Usage) -> Usage:
    prompt = usage.prompt_tokens or 0
    cache = usage.prompt_tokens_details or _Details()
    priced = isinstance(usage.cost, int | float) and 0 < usage.cost < 1e9
    return Usage(
        requests=1,
        input_tokens=prompt,
        # Some servers count reasoning in the total alone.
        output_tokens=max(usage.completion_tokens or 0, (usage.total_tokens or 0) - prompt),
        cached_tokens=cache.cached_tokens or 0,
        cache_write_tokens=cache.cache_write_tokens or 0,
        reasoning_tokens=(usage.completion_tokens_details or _Details()).reasoning_tokens or 0,
        cost=float(usage.cost) if priced else 0.0,
    )
