"""OpenAI's Responses protocol, used without state: each request holds the whole conversation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from mimetypes import guess_extension
from typing import Any

import msgspec
from msgspec import Struct

from retinue.kernel import Media, Message, ModelRequest, ModelResponse, ToolCall, ToolSpec, Usage
from retinue.models.adapt import IMAGES_AND_PDF
from retinue.models.failure import AttemptFailed, reported
from retinue.models.hosted import HostedModel
from retinue.models.reader import Emit, StreamReader, endings
from retinue.models.schemas import Json, output_format
from retinue.models.turns import (
    CallIds,
    Piece,
    assemble,
    data_url,
    is_image,
    parse_call,
    take_apart,
)
from retinue.models.vendors import OPENAI

_OFFICE_FILES = (
    r"application/(msword|vnd\.ms-(excel|powerpoint)|vnd\.openxmlformats-officedocument\..*"
    r"|rtf|vnd\.oasis\.opendocument\.text)"
)


class OpenAIResponsesModel(HostedModel):
    """A model behind OpenAI's Responses API. The provider is asked to store nothing.

        OpenAIResponsesModel("gpt-5.4", reasoning_effort="low")

    The options are those of `ChatCompletionsModel`, but for `seed` and `stop`.
    """

    _PROTOCOL = "responses"
    _VENDOR = "openai-responses"
    _ROUTE = "/responses"
    _reasons = True

    def _fields(self) -> dict[str, str]:
        same = {name: name for name in ("temperature", "top_p")}
        return same | {"max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort"}

    def _media_types(self) -> str:
        at_openai = OPENAI.hosts(self._access.url)
        return f"{IMAGES_AND_PDF}|{_OFFICE_FILES}" if at_openai else IMAGES_AND_PDF

    def _choice(self, choice: str) -> Json:
        named = {"type": "function", "name": choice}
        return {"tool_choice": choice if choice in ("required", "none") else named}

    def _read(self, emit: Emit) -> ResponsesReader:
        return ResponsesReader(self._origin, emit, limit=self._settings.get("max_output_tokens"))

    async def _ask(self, request: ModelRequest, emit: Emit, until: float) -> ModelResponse:
        try:
            return await super()._ask(request, emit, until)
        except AttemptFailed as failure:
            # A deployment may have any name, so only its server knows whether the model reasons.
            if "Encrypted content is not supported" not in failure.detail:
                raise
        self._reasons = False
        return await super()._ask(request, emit, until)

    def _body(self, request: ModelRequest) -> Json:
        body: Json = {"model": self.name, "stream": True, "store": False}
        if self._reasons and not self.name.startswith(("gpt-3", "gpt-4")):
            body["include"] = ["reasoning.encrypted_content"]
        if request.instruction:
            body["instructions"] = request.instruction
        if request.tools:
            body["tools"] = [_tool(tool) for tool in request.tools]
        if named := output_format(request.output_schema):
            body["text"] = {"format": {"type": "json_schema", **named}}
        body["input"] = list(self._items(request.messages))
        return body

    def _items(self, messages: Sequence[Message]) -> Iterator[Json]:
        ids = CallIds()
        for message in messages:
            if message.role == "user":
                yield {"type": "message", "role": "user", "content": _content(message)}
            elif message.role == "tool":
                answers = {"call_id": ids[message.call_id], "output": _content(message)}
                yield {"type": "function_call_output", **answers}
            else:
                yield from self._said(message, ids)

    def _said(self, message: Message, ids: CallIds) -> list[Json]:
        items: list[Json] = []
        for content, fields in take_apart(self._origin, message):
            if isinstance(content, ToolCall):
                call = {
                    "call_id": ids.choose(content, fields.get("call_id")),
                    "name": content.name,
                    "arguments": msgspec.json.encode(content.arguments).decode(),
                }
                items.append({"type": "function_call", **fields, **call})
            elif content is None:
                items.append(fields)
            elif content or "id" in fields:
                items.append(_message(content, fields))
        # Reasoning is refused without the item that it led to.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items


def _message(text: str, fields: Json) -> Json:
    item = {"type": "message", **fields, "role": "assistant"}
    if "id" not in fields:
        return item | {"content": text}
    part = {"type": "output_text", "text": text, "annotations": []}
    return item | {"status": "completed", "content": [part]}


def _tool(tool: ToolSpec) -> Json:
    described = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    # A tool is strict by default, and then the model must fill in every optional parameter.
    return {"type": "function", **described, "strict": False}


def _content(message: Message) -> str | list[Json]:
    if not message.media:
        return message.text
    text = [{"type": "input_text", "text": message.text}] if message.text else []
    return [*text, *map(_media, message.media)]


def _media(media: Media) -> Json:
    if is_image(media):
        return {"type": "input_image", "image_url": data_url(media), "detail": "auto"}
    return {
        "type": "input_file",
        "filename": media.name or f"file{guess_extension(media.mime_type) or ''}",
        "file_data": data_url(media),
    }


class _OutputPart(Struct, gc=False):
    text: str | None = None
    refusal: str | None = None


class _OutputItem(Struct, gc=False):
    """What is read of a message or a function call."""

    id: str | None = None
    status: str | None = None
    phase: str | None = None
    content: list[_OutputPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


class _ResponsesDetails(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    reason: str | None = None


class _ResponsesUsage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _ResponsesDetails | None = None
    output_tokens_details: _ResponsesDetails | None = None


class _FinalResponse(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    service_tier: str | None = None
    status: str | None = None
    output: list[Json] | None = None
    usage: _ResponsesUsage | None = None
    incomplete_details: _ResponsesDetails | None = None
    error: Any = None


class _ResponsesEvent(Struct, gc=False):
    type: str | None = None
    delta: Any = None
    item: Json | None = None
    response: _FinalResponse | None = None
    error: Any = None
    object: Any = None


_decode = msgspec.json.Decoder(_ResponsesEvent).decode
_ENDS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesReader(StreamReader):
    """Deltas are only emitted, since the finished item repeats them.

    The finish reason is the response's status, or why it is incomplete. Commentary is the text of a
    reply that has no final answer, and otherwise reasoning, so it is held until that is known.
    """

    ENDINGS = endings(
        stop="completed",
        length="max_output_tokens max_tokens",
        refusal="content_filter",
        transient="failed cancelled in_progress queued",
    )

    def __init__(self, origin: str, emit: Emit, *, limit: int | None) -> None:
        super().__init__(origin, emit)
        self._limit = limit
        self._items: list[Json] = []
        self._begun: list[str] = []  # The name of each call.
        self._commentary: list[str] = []
        self._phase: object = None
        self._usage = _ResponsesUsage()
        self._pieces: list[Piece] = []

    def take(self, payload: bytes) -> bool:
        event = _decode(payload)
        if event.error or event.type == "error":
            raise reported(payload)
        kind, delta = event.type, event.delta if isinstance(event.delta, str) else ""
        if kind == "response.output_text.delta" and self._phase == "commentary":
            self._commentary.append(delta)
        elif kind == "response.output_text.delta":
            self.say(delta)
        elif kind == "response.refusal.delta":
            self.stop("content_filter")
            self.say(delta)
        elif kind in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
            self.think(delta)
        elif kind == "response.function_call_arguments.delta":
            self.has_delta = True
        elif kind == "response.output_item.added" and event.item:
            self._phase = event.item.get("phase")
            if self._phase == "final_answer":
                self._release(self.think)
            elif event.item.get("type") in ("message", "function_call") and not self._phase:
                self._release(self.say)
            if event.item.get("type") == "function_call":
                self._begun.append(str(event.item.get("name")))
        elif kind == "response.output_item.done" and event.item:
            self._items.append(event.item)
        elif kind and kind in _ENDS:
            self._end(kind.removeprefix("response."), event.response or _FinalResponse())
        elif event.object == "response":  # The server did not stream.
            self._end("completed", msgspec.json.decode(payload, type=_FinalResponse))
        self.progress += bool(delta or event.item)
        self.began = self.progress > 0
        return self.ended

    def build(self) -> ModelResponse:
        return assemble(self.origin, self._pieces, self.usage(), self.finish())

    def usage(self) -> Usage:
        usage = self._usage
        cache = usage.input_tokens_details or _ResponsesDetails()
        return Usage(
            requests=1,
            input_tokens=usage.input_tokens or 0,
            output_tokens=usage.output_tokens or 0,
            cached_tokens=cache.cached_tokens or 0,
            cache_write_tokens=cache.cache_write_tokens or 0,
            reasoning_tokens=(usage.output_tokens_details or _ResponsesDetails()).reasoning_tokens
            or 0,
        )

    def _release(self, emit: Callable[[str], None]) -> None:
        for delta in self._commentary:
            emit(delta)
        self._commentary.clear()

    def _end(self, status: str, final: _FinalResponse) -> None:
        self._usage, self.ended = final.usage or _ResponsesUsage(), True
        if final.error:
            # The rest of the event echoes the request, whose words could be taken for the error's.
            raise reported(msgspec.json.encode({"error": final.error}))
        if status == "completed":
            status = final.status or status
        self.stop((final.incomplete_details or _ResponsesDetails()).reason or status)
        if self._limit and self._usage.output_tokens == self._limit:
            self.stop("max_output_tokens")  # llama.cpp calls every reply complete.
        # The last event repeats the items, and may hold one that was cut before its own end.
        items = max(self._items, final.output or [], key=len)
        searches = Counter(
            str(item.get("type"))
            for item in items
            if not (isinstance(act := item.get("action"), dict) and act.get("type") != "search")
        )
        self.note(id=final.id, model=final.model, service_tier=final.service_tier)
        self.note(web_searches=searches["web_search_call"])
        self.note(storage_searches=searches["file_search_call"])
        answered = any(item.get("phase") == "final_answer" for item in items)
        self._release(self.think if answered else self.say)
        # An id ties an item to its reasoning, and nothing is stored for an id alone to find.
        thoughts = [item for item in items if item.get("type") == "reasoning"]
        whole = all(item.get("encrypted_content") or item.get("content") for item in thoughts)
        pieces = self._pieces = [
            self._piece(item, linked=whole and bool(thoughts), answered=answered)
            for item in items
            if whole or item.get("type") != "reasoning"
        ]
        said = "".join(content for content, _ in pieces if isinstance(content, str))
        if not self.text:
            self.say(said)
        elif not said:
            pieces.append(("".join(self.text), {}))
        # A call that began and never finished must not pass for a reply without calls.
        ended = sum(isinstance(content, ToolCall) for content, _ in pieces)
        pieces += [(ToolCall(name, raw=""), {}) for name in self._begun[ended:]]

    def _piece(self, raw: Json, *, linked: bool, answered: bool) -> Piece:
        if raw.get("type") not in ("message", "function_call"):
            # Reasoning, or the work of a tool that the provider ran. A null is refused as input.
            return None, {key: value for key, value in raw.items() if value is not None}
        item = msgspec.convert(raw, _OutputItem)
        if item.status == "incomplete":
            self.stop("incomplete")
        fields = {"id": linked and item.id, "phase": item.phase, "call_id": item.call_id}
        kept = {key: value for key, value in fields.items() if value}
        if raw["type"] == "function_call":
            cut = self.reason != "completed" and item.status != "completed"
            return parse_call(item.name or "", item.arguments or "", cut=cut), kept
        parts = item.content or ()
        if any(part.refusal for part in parts):
            self.stop("content_filter")
        text = "".join(part.text or part.refusal or "" for part in parts)
        if answered and item.phase not in (None, "final_answer"):
            return None, _message(text, kept)
        return text, kept
