"""Google's Gemini protocol, `streamGenerateContent`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from retinue.kernel import Media, Message, ModelRequest, ToolCall, ToolSpec
from retinue.models.gemini_reader import GeminiReader
from retinue.models.hosted import Emit, HostedModel, Json
from retinue.models.turns import CallIds, media_after_results, take_apart
from retinue.models.vendors import Access

# Google's own stand-in for the signature of a call that another model made.
UNSIGNED = "skip_thought_signature_validator"

_BEFORE_GEMINI_3 = re.compile(r"(models/)?gemini-[12]\.")


class GeminiModel(HostedModel):
    """A model behind the Gemini API.

        GeminiModel("gemini-3-flash-preview", reasoning_effort="low")

    The options are those of `ChatCompletionsModel`.
    """

    _PROTOCOL = _VENDOR = "gemini"
    _ROUTE = "/models/{model}:streamGenerateContent?alt=sse"
    _STALL_TIMEOUT = 600.0  # A call comes whole, however long its arguments take.

    def _headers(self, access: Access) -> dict[str, str]:
        return {"x-goog-api-key": access.key} if access.key else {}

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
            config = {"responseMimeType": "application/json", "responseJsonSchema": schema}
            body["generationConfig"] = config
        body["contents"] = self._contents(request.messages)
        return body

    def _contents(self, messages: Sequence[Message]) -> list[Json]:
        if _BEFORE_GEMINI_3.match(self.name):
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
                if needs_signature:  # Only the first call of a batch does.
                    part.setdefault("thoughtSignature", UNSIGNED)
                    needs_signature = False
            elif content or (content is not None and part):
                part["text"] = content
            if part:
                parts.append(part)
        return parts


def _tool(tool: ToolSpec) -> Json:
    # Its other field, `parameters`, takes only a subset of JSON Schema.
    described = {"name": tool.name, "description": tool.description}
    return {**described, "parametersJsonSchema": tool.parameters}


def _media(media: Media) -> Json:
    return {"inlineData": {"mimeType": media.mime_type, "data": media.data}}


def _result(message: Message, named: Json) -> Json:
    # As text, since a "$ref" key in a structured result is taken for a reference.
    result = {**named, "response": {"error" if message.is_error else "output": message.text}}
    if message.media:
        result["parts"] = [_media(media) for media in message.media]
    return {"functionResponse": result}
