"""Reads a stream of the Gemini protocol."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct

from retinue.kernel import ModelResponse, ReasoningDelta, TextDelta, Usage
from retinue.models.failure import Failure, reported, unfinished
from retinue.models.hosted import Emit, Json
from retinue.models.turns import Finish, Piece, assemble, parse_call


class _Wire(Struct, gc=False, rename="camel"):
    pass


class _Call(_Wire):
    id: str | None = None
    name: str | None = None
    args: Any = None


class _Part(_Wire):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _Call | None = None


class _Content(_Wire):
    parts: list[Json] | None = None


class _Candidate(_Wire):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None


class _Feedback(_Wire):
    block_reason: str | None = None


class _Usage(_Wire):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None


class _Chunk(_Wire):
    candidates: list[_Candidate] | None = None
    prompt_feedback: _Feedback | None = None
    usage_metadata: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk | list[_Chunk]).decode
_REFUSALS = (
    "SAFETY RECITATION LANGUAGE BLOCKLIST PROHIBITED_CONTENT SPII ESCALATION MODEL_ARMOR"
    " IMAGE_SAFETY IMAGE_PROHIBITED_CONTENT IMAGE_RECITATION"
)
_FINISHES: dict[str, Finish] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    "MALFORMED_FUNCTION_CALL": "malformed",
    "MALFORMED_RESPONSE": "malformed",
    "UNEXPECTED_TOOL_CALL": "malformed",
    **dict.fromkeys(_REFUSALS.split(), "refusal"),
}


class GeminiReader:
    """Builds one response. The stream has no end mark but the finish reason, and may go on."""

    def __init__(self, origin: str, emit: Emit) -> None:
        self._origin = origin
        self._emit = emit
        self._pieces: list[Piece] = []
        self._plain: list[str] = []  # Text with no signature, since the last piece.
        self._usage = _Usage()
        self._reason = self._explanation = ""
        self._blocked = False
        self._last = b""

    def feed(self, payload: bytes) -> bool:
        if payload == b"[DONE]":
            return True
        self._last = payload
        chunks = _decode(payload)
        # A proxy that drops `alt=sse` gives all the chunks as one list.
        for chunk in chunks if isinstance(chunks, list) else [chunks]:
            if chunk.error:
                raise reported(msgspec.json.encode({"error": chunk.error}))
            if chunk.usage_metadata and chunk.usage_metadata.prompt_token_count is not None:
                self._usage = chunk.usage_metadata
            if chunk.prompt_feedback and chunk.prompt_feedback.block_reason:
                self._blocked, self._reason = True, chunk.prompt_feedback.block_reason
            for candidate in chunk.candidates or ():
                if not candidate.index:
                    self._take(candidate)
        return False

    def response(self) -> ModelResponse:
        self._close_text()
        if not self._reason:
            raise unfinished(bool(self._pieces), self._last)
        finish = "refusal" if self._blocked else _FINISHES.get(self._reason)
        reason = f"{self._reason}: {self._explanation}" if self._explanation else self._reason
        if finish is None:
            raise Failure("stopped for an unknown reason", reason, retry=self._reason == "OTHER")
        if finish in ("refusal", "malformed"):
            return ModelResponse(reason, usage=_count(self._usage), finish=finish)
        return assemble(self._origin, self._pieces, _count(self._usage), finish)

    def _take(self, candidate: _Candidate) -> None:
        for part in (candidate.content or _Content()).parts or ():
            self._add(part)
        if candidate.finish_reason:
            self._reason, self._explanation = (
                candidate.finish_reason,
                candidate.finish_message or "",
            )

    def _add(self, raw: Json) -> None:
        part = msgspec.convert(raw, _Part)
        signed = {"thoughtSignature": part.thought_signature} if part.thought_signature else {}
        if call := part.function_call:
            made = parse_call(call.name or "", msgspec.json.encode(call.args).decode())
            self._keep((made, signed | ({"id": call.id} if call.id else {})))
        elif part.text is None:
            if raw:  # The work of a tool that the provider ran, or a signature on its own.
                self._keep((None, raw))
        elif part.thought:
            if part.text:
                self._emit(ReasoningDelta(part.text))
            if signed:  # Without one it is a summary, of no use to the model.
                self._keep((None, raw))
        else:
            if part.text:
                self._emit(TextDelta(part.text))
            if signed:  # A signed part may not be joined to its neighbours.
                self._keep((part.text, signed))
            elif part.text:
                self._plain.append(part.text)

    def _keep(self, piece: Piece) -> None:
        self._close_text()
        self._pieces.append(piece)

    def _close_text(self) -> None:
        if self._plain:
            self._pieces.append(("".join(self._plain), {}))
            self._plain.clear()


def _count(usage: _Usage) -> Usage:
    thoughts = usage.thoughts_token_count or 0
    return Usage(
        requests=1,
        input_tokens=(usage.prompt_token_count or 0) + (usage.tool_use_prompt_token_count or 0),
        output_tokens=(usage.candidates_token_count or 0) + thoughts,
        cached_tokens=usage.cached_content_token_count or 0,
        reasoning_tokens=thoughts,
    )
