"""Reading a Chat Completions stream, in any of the dialects that compatible servers speak."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct

from retinue.kernel import ModelResponse, Usage
from retinue.models.failure import reported
from retinue.models.reader import Emit, StreamReader, endings
from retinue.models.turns import as_object, parse_call

_OPEN, _CLOSE = "<think>", "</think>"

# Every field is optional, because for each there is a server that leaves it out or sends null.


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: Any = None


class _ChatPart(Struct, gc=False):
    text: str | None = None
    thinking: str | list[_ChatPart] | None = None


class _ChatDelta(Struct, gc=False):
    content: str | list[_ChatPart] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[_CallDelta] | None = None
    extra_content: Any = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _ChatDelta | None = None
    message: _ChatDelta | None = None
    finish_reason: str | None = None
    native_finish_reason: Any = None
    error: Any = None


class _ChatCounts(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    audio_tokens: int | None = None


class _ChatUsage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _ChatCounts | None = None
    completion_tokens_details: _ChatCounts | None = None
    cost: Any = None


class _ChatChunk(Struct, gc=False):
    id: str | int | None = None
    model: str | None = None
    service_tier: str | None = None
    choices: list[_Choice] | None = None
    usage: _ChatUsage | None = None
    error: Any = None
    error_message: Any = None
    object: Any = None


class _PartialCall(Struct):
    """A call that is still arriving."""

    index: int | None
    id: str | int | None = None
    name: str = ""
    pieces: list[str] = []
    extra_content: Any = None


_decode = msgspec.json.Decoder(_ChatChunk, strict=False).decode


class ChatReader(StreamReader):
    """What the provider needs to see again goes in `opaque[origin]`: fields of the assistant's
    message under their own names, and under "calls", the `extra_content` of each call.
    """

    ENDINGS = endings(
        # "eos" is Together's, the next two are TGI's, and gateways pass Anthropic's on.
        stop="stop eos eos_token stop_sequence end_turn",
        calls="tool_calls function_call tool_use",
        length="length max_tokens max_output_tokens model_length model_context_window_exceeded",
        refusal="content_filter refusal safety sensitive recitation prohibited_content",
        malformed="malformed_function_call function_call_filter",
        transient="error abort timeout network_error insufficient_system_resource",
    )

    def __init__(self, origin: str, emit: Emit) -> None:
        super().__init__(origin, emit)
        self._reasoning: list[str] = []
        self._reasoning_field = ""
        self._kept: dict[str, Any] = {}
        self._held: str | None = ""  # Text that may be part of a tag. None once the answer begins.
        self._thought: list[str] = []  # What has come since a <think> tag that is still open.
        self._past_tags = False
        self._calls: list[_PartialCall] = []
        self._usage = _ChatUsage()

    def take(self, payload: bytes) -> None:
        chunk = _decode(payload)
        if chunk.error or chunk.error_message or chunk.object == "error":
            raise reported(payload)
        if chunk.usage:
            self._usage = chunk.usage
            heard = (chunk.usage.prompt_tokens_details or _ChatCounts()).audio_tokens
            self.note(input_audio_tokens=heard)
        if chunk.usage or not self.began:
            self.note(id=chunk.id, model=chunk.model, service_tier=chunk.service_tier)
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if choice.error:
            raise reported(msgspec.json.encode(choice.error))
        if choice.index:
            return
        self.began = True
        if choice.delta:
            self._add(choice.delta)
        elif choice.message and not (self.progress or self._held):
            # The server did not stream, so each call is whole, whatever its id and index.
            for index, call in enumerate(choice.message.tool_calls or ()):
                call.index = index
            self._add(choice.message)
            self.ended = True
        # Some servers send the word "null" until the end.
        if choice.finish_reason and choice.finish_reason != "null":
            self.ended = True
            # Gemini's compatible endpoint adds its own reason, after a colon.
            self.stop(choice.finish_reason.lower().partition(":")[0])
            # OpenRouter may say "stop" where the model's own provider did not.
            if (native := str(choice.native_finish_reason).lower()) in self.ENDINGS:
                self.stop(native)

    def done(self) -> None:
        self.ended = self.began

    def build(self) -> ModelResponse:
        finish = self.finish(has_calls=bool(self._calls))
        if not self._thought:
            self.say(self._held)
        elif finish == "stop" and not self._calls:  # The tag was no start of a thought.
            self.say("".join([*self._thought, self._held or ""]))
        cut = self._calls[-1] if self._calls and finish == "length" else None
        calls = [parse_call(c.name, "".join(c.pieces), cut=c is cut) for c in self._calls]
        kept = self._kept
        if self._reasoning_field and "reasoning_details" not in kept:
            kept[self._reasoning_field] = "".join(self._reasoning)
        if any(call.extra_content for call in self._calls):
            kept["calls"] = [call.extra_content for call in self._calls]
        opaque = {self.origin: kept} if kept else None
        return ModelResponse("".join(self.text), tuple(calls), self.usage(), finish, opaque)

    def usage(self) -> Usage:
        usage = self._usage
        prompt = usage.prompt_tokens or 0
        cache = usage.prompt_tokens_details or _ChatCounts()
        written = usage.completion_tokens_details or _ChatCounts()
        priced = isinstance(usage.cost, int | float) and 0 < usage.cost < 1e9
        return Usage(
            requests=1,
            input_tokens=prompt,
            # Some servers count reasoning in the total alone.
            output_tokens=max(usage.completion_tokens or 0, (usage.total_tokens or 0) - prompt),
            cached_tokens=cache.cached_tokens or 0,
            cache_write_tokens=cache.cache_write_tokens or 0,
            reasoning_tokens=written.reasoning_tokens or 0,
            cost=float(usage.cost) if priced else None,
        )

    def _add(self, delta: _ChatDelta) -> None:
        if thought := delta.reasoning_content or delta.reasoning:
            self._reasoning_field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._reasoning.append(thought)
            self.think(thought)
        if isinstance(delta.content, str):
            self._write(delta.content)
        elif delta.content:
            self._add_parts(delta.content)
        if delta.refusal:
            self.stop("refusal")
            self.say(delta.refusal)
        if delta.extra_content:
            self._kept["extra_content"] = delta.extra_content
        for detail in delta.reasoning_details or ():
            self.progress += bool(detail.get("text") or detail.get("data") or detail.get("summary"))
            _merge_detail(self._kept.setdefault("reasoning_details", []), detail)
        for call in delta.tool_calls or ():
            self._add_call(call)

    def _write(self, text: str) -> None:
        """Take text as the answer, but for reasoning in <think> tags at its very start."""
        if self._held is None:
            return self.say(text)
        text = self._held + text
        if not (self._thought or self._past_tags) and text.lstrip().startswith(_OPEN):
            self._thought, text = [_OPEN], text.lstrip().removeprefix(_OPEN)
        if self._thought:
            thought, closed, text = text.partition(_CLOSE)
            start = thought.rfind("<")
            if not closed and start >= 0 and _CLOSE.startswith(thought[start:]):
                thought, text = thought[:start], thought[start:]
            self.think(thought)
            self._thought.append(thought)
            if not closed:
                self._held = text
                return None
            self._thought, self._past_tags = [], True
        text = text.lstrip() if self._past_tags else text
        if not text or (not self._past_tags and _OPEN.startswith(text.lstrip())):
            self._held = text
            return None
        self._held = None
        return self.say(text)

    def _add_parts(self, parts: list[_ChatPart]) -> None:
        for part in parts:
            thought = part.thinking
            if isinstance(thought, list):
                thought = "".join(piece.text or "" for piece in thought)
            self.think(thought)
            self.say(part.text)

    def _add_call(self, delta: _CallDelta) -> None:
        function = delta.function or _Function()
        call = self._continued(delta, function)
        if call is None:
            if not (delta.id or function.name or function.arguments or delta.extra_content):
                return
            call = _PartialCall(delta.index)
            self._calls.append(call)
        self.progress += bool(function.arguments or (function.name and not call.name))
        call.id = call.id or delta.id
        call.extra_content = delta.extra_content or call.extra_content
        if function.name and function.name != call.name:
            call.name += function.name
        if isinstance(function.arguments, str):
            call.pieces.append(function.arguments)
            self.has_delta = True
        elif function.arguments is not None:
            call.pieces.append(msgspec.json.encode(function.arguments).decode())

    def _continued(self, delta: _CallDelta, function: _Function) -> _PartialCall | None:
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
