"""Google's Gemini protocol, `streamGenerateContent`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from retinue.kernel import Media, Message, ModelRequest, ModelResponse, ToolCall, ToolSpec, Usage
from retinue.models.adapt import IMAGES_AND_PDF
from retinue.models.failure import reported
from retinue.models.hosted import HostedModel
from retinue.models.reader import Emit, StreamReader, endings
from retinue.models.schemas import Json, portable
from retinue.models.turns import (
    CallIds,
    Piece,
    assemble,
    media_after_results,
    parse_call,
    take_apart,
)

# Google's own stand-in for the signature of a call that another model made.
UNSIGNED = "skip_thought_signature_validator"

_BEFORE_GEMINI_3 = re.compile(r"(models/)?gemini-[12]\.")


class GeminiModel(HostedModel):
    """A model behind the Gemini API.

        GeminiModel("gemini-3.8-flash", reasoning_effort="low")

    The options are those of `ChatCompletionsModel`.
    """

    _PROTOCOL = _VENDOR = "gemini"
    _ROUTE = "/models/{model}:streamGenerateContent?alt=sse"
    _KEY_HEADER = "x-goog-api-key"

    def _media_types(self) -> str:
        return f"{IMAGES_AND_PDF}|image/hei[cf]|(audio|video)/.*"

    def _choice(self, choice: str) -> Json:
        named = {} if choice in ("required", "none") else {"allowedFunctionNames": [choice]}
        config = {"mode": "NONE" if choice == "none" else "ANY", **named}
        others = self._settings.get("toolConfig") or {}
        return {"toolConfig": {**others, "functionCallingConfig": config}}

    def _fields(self) -> dict[str, str]:
        fields = {
            "temperature": "temperature",
            "top_p": "topP",
            "max_tokens": "maxOutputTokens",
            "seed": "seed",
            "stop": "stopSequences",
            "reasoning_effort": "thinkingConfig.thinkingLevel",
        }
        return {setting: f"generationConfig.{field}" for setting, field in fields.items()}

    def _read(self, emit: Emit) -> GeminiReader:
        return GeminiReader(self._origin, emit)

    def _body(self, request: ModelRequest) -> Json:
        body: Json = {}
        if request.instruction:
            body["systemInstruction"] = {"parts": [{"text": request.instruction}]}
        if request.tools:
            body["tools"] = [{"functionDeclarations": [_tool(tool) for tool in request.tools]}]
        if schema := request.output_schema:
            config = {
                "responseMimeType": "application/json",
                "responseJsonSchema": portable(schema),
            }
            body["generationConfig"] = config
        body["contents"] = self._contents(request.messages)
        return body

    def _contents(self, messages: Sequence[Message]) -> list[Json]:
        # No model takes sound or video inside a result.
        inside = (media for each in messages if each.role == "tool" for media in each.media)
        plays = any(media.mime_type.startswith(("audio/", "video/")) for media in inside)
        if plays or _BEFORE_GEMINI_3.match(self.name):
            messages = media_after_results(messages)
        turns: list[Json] = []
        ids, previous = CallIds(), ""
        asked: dict[str, Json] = {}  # What a result must repeat of its call.
        for message in messages:
            if message.role == "assistant":
                turns.append({"role": "model", "parts": self._said(message, ids, asked)})
            elif message.role == "user":
                text = [{"text": message.text}] if message.text else []
                turns.append({"role": "user", "parts": [*map(_media, message.media), *text]})
            else:
                # The results of a batch of calls are one turn, which holds nothing else.
                if previous != "tool":
                    turns.append({"role": "user", "parts": []})
                turns[-1]["parts"].append(_result(message, asked.get(message.call_id, {})))
            previous = message.role
        return turns

    def _said(self, message: Message, ids: CallIds, asked: dict[str, Json]) -> list[Json]:
        parts: list[Json] = []
        needs_signature = not _BEFORE_GEMINI_3.match(self.name)
        for content, fields in take_apart(self._origin, message):
            part = dict(fields)
            if isinstance(content, ToolCall):
                named = asked[content.id] = {"name": content.name}
                if given := part.pop("id", None):
                    named["id"] = ids.choose(content, given)
                part["functionCall"] = {**named, "args": content.arguments}
                if needs_signature:  # Only the first call of a batch needs one.
                    part.setdefault("thoughtSignature", UNSIGNED)
                    needs_signature = False
            elif content or (content is not None and part):
                part["text"] = content
            if part:
                parts.append(part)
        return parts


def _tool(tool: ToolSpec) -> Json:
    # The other field, `parameters`, takes only a subset of JSON Schema.
    described = {"name": tool.name, "description": tool.description}
    return {**described, "parametersJsonSchema": tool.parameters}


def _media(media: Media) -> Json:
    return {"inlineData": {"mimeType": media.mime_type, "data": media.data}}


def _result(message: Message, named: Json) -> Json:
    # The result goes as text, since a "$ref" key in a structured result is taken for a reference.
    result = {**named, "response": {"error" if message.is_error else "output": message.text}}
    if message.media:
        result["parts"] = [_media(media) for media in message.media]
    return {"functionResponse": result}


class _CamelCase(Struct, gc=False, rename="camel"):
    pass


class _GeminiCall(_CamelCase):
    id: str | None = None
    name: str | None = None
    args: Any = None


class _GeminiPart(_CamelCase):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _GeminiCall | None = None


class _GeminiContent(_CamelCase):
    parts: list[Json] | None = None


class _Grounding(_CamelCase):
    web_search_queries: list[str] | None = None


class _Candidate(_CamelCase):
    grounding_metadata: _Grounding | None = None
    index: int | None = None
    content: _GeminiContent | None = None
    finish_reason: str | None = None
    finish_message: str | None = None


class _Feedback(_CamelCase):
    block_reason: str | None = None


class _Modality(_CamelCase):
    modality: str | None = None
    token_count: int | None = None


class _GeminiUsage(_CamelCase):
    service_tier: str | None = None
    traffic_type: str | None = None
    prompt_tokens_details: list[_Modality] | None = None
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None


class _GeminiChunk(_CamelCase):
    response_id: str | None = None
    model_version: str | None = None
    candidates: list[_Candidate] | None = None
    prompt_feedback: _Feedback | None = None
    usage_metadata: _GeminiUsage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_GeminiChunk | list[_GeminiChunk]).decode


class GeminiReader(StreamReader):
    """The stream has no end mark but the finish reason, and may go on after that."""

    ENDINGS = endings(
        stop="STOP",
        length="MAX_TOKENS CONTINUATION",
        refusal="SAFETY RECITATION LANGUAGE BLOCKLIST PROHIBITED_CONTENT SPII ESCALATION"
        " MODEL_ARMOR IMAGE_SAFETY IMAGE_PROHIBITED_CONTENT IMAGE_RECITATION",
        malformed="MALFORMED_FUNCTION_CALL MALFORMED_RESPONSE UNEXPECTED_TOOL_CALL",
        transient="OTHER",
    )

    def __init__(self, origin: str, emit: Emit) -> None:
        super().__init__(origin, emit)
        self._pieces: list[Piece] = []
        self._usage = _GeminiUsage()
        self._explanation = self._blocked = ""

    def take(self, payload: bytes) -> None:
        chunks = _decode(payload)
        # A proxy that drops `alt=sse` gives all the chunks as one list.
        for chunk in chunks if isinstance(chunks, list) else [chunks]:
            if chunk.error:
                raise reported(msgspec.json.encode({"error": chunk.error}))
            if chunk.usage_metadata and chunk.usage_metadata.prompt_token_count is not None:
                self._count(chunk.usage_metadata)
            self.note(id=chunk.response_id, model=chunk.model_version)
            if chunk.prompt_feedback and chunk.prompt_feedback.block_reason:
                self.ended, self._blocked = True, chunk.prompt_feedback.block_reason
            for candidate in chunk.candidates or ():
                if not candidate.index:
                    self._add_candidate(candidate)

    def build(self) -> ModelResponse:
        finish = "refusal" if self._blocked else self.finish()
        if finish in ("refusal", "malformed"):
            reason = ": ".join(filter(None, [self._blocked or self.reason, self._explanation]))
            return ModelResponse(reason, (), self.usage(), finish)
        self._close_text()
        return assemble(self.origin, self._pieces, self.usage(), finish)

    def usage(self) -> Usage:
        usage = self._usage
        thoughts = usage.thoughts_token_count or 0
        return Usage(
            requests=1,
            input_tokens=(usage.prompt_token_count or 0) + (usage.tool_use_prompt_token_count or 0),
            output_tokens=(usage.candidates_token_count or 0) + thoughts,
            cached_tokens=usage.cached_content_token_count or 0,
            reasoning_tokens=thoughts,
        )

    def _count(self, usage: _GeminiUsage) -> None:
        self._usage = usage
        tier = usage.service_tier or usage.traffic_type or ""  # The second is Vertex AI's.
        heard = {each.modality: each.token_count for each in usage.prompt_tokens_details or ()}
        self.note(service_tier=tier.lower().removeprefix("on_demand_"))
        self.note(input_audio_tokens=heard.get("AUDIO"))

    def _add_candidate(self, candidate: _Candidate) -> None:
        if grounding := candidate.grounding_metadata:
            self.note(web_searches=len(grounding.web_search_queries or ()))
        for part in (candidate.content or _GeminiContent()).parts or ():
            self.began = True
            self._add(part)
        if candidate.finish_reason:
            self.stop(candidate.finish_reason)
            self.ended, self._explanation = True, candidate.finish_message or ""

    def _add(self, raw: Json) -> None:
        part = msgspec.convert(raw, _GeminiPart)
        signed = {"thoughtSignature": part.thought_signature} if part.thought_signature else {}
        if call := part.function_call:
            made = parse_call(call.name or "", msgspec.json.encode(call.args).decode())
            self._keep((made, signed | ({"id": call.id} if call.id else {})))
        elif part.text is None:
            if raw:  # The work of a tool that the provider ran, or a signature on its own.
                self._keep((None, raw))
        elif part.thought:
            self.think(part.text)
            if signed:  # An unsigned thought is a summary, of no use to the model.
                self._keep((None, raw))
        elif signed:  # A signed part may not be joined to its neighbours.
            self._close_text()
            self.say(part.text)
            self.text.clear()
            self._pieces.append((part.text, signed))
        else:
            self.say(part.text)

    def _keep(self, piece: Piece) -> None:
        self.progress += 1
        self._close_text()
        self._pieces.append(piece)

    def _close_text(self) -> None:
        """Make one piece of the unsigned text since the last piece."""
        if self.text:
            self._pieces.append(("".join(self.text), {}))
            self.text.clear()
