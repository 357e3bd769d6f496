"""Ollama silently drops what does not fit its context, unless its own route is told not to.

So a Chat Completions request is translated for that route, and its reply is translated back.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from retinue.kernel import ContextOverflow, ModelRequest, ModelResponse, Usage
from retinue.models.failure import AttemptFailed
from retinue.models.http import Transport, short_body
from retinue.models.reader import Emit, StreamReader
from retinue.models.schemas import Json
from retinue.models.sse import EventParser

if TYPE_CHECKING:
    from aiohttp import ClientResponse

COMPATIBLE_ROUTE, NATIVE_ROUTE = "/v1/chat/completions", "/api/chat"
FIRST_VERSION = (0, 12, 6)  # Earlier ones ignore `truncate` and `shift`.
FIX = "Raise OLLAMA_CONTEXT_LENGTH on the server, or shorten the request."

_OPTIONS = ("temperature", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty")
_IMAGE = r"data:image/(?:png|jpeg|webp);base64,"
# Tokenizers cut text into pieces like these, and then spend a token or more on each. Spaces count
# for nothing, since one token may stand for a long run of them. Compiling is left to first
# use, as it would slow every import.
_TOKEN = r"""(?x)
        \W?[\u3040-\u9fff]{1,4}                         # a few Chinese or Japanese characters
      | [\W_]?[^\W\d_][A-Za-z'\x80-\U0010ffff]{0,15}    # a word, with the space or mark before it
      | \d{1,3}
      | [ ]?(?:[^\w\s]|_)+                              # a run of punctuation
"""
MARGIN = 0.9
# Half of Ollama's smallest default context. A shorter prompt is taken to fit.
LEAST_TOKENS = 1024


class OllamaTransport(Transport):
    """A gateway or an old version has only the compatible route. There, tokens are counted."""

    _is_native: bool | None = None  # None until the server has said what it is.

    async def post(
        self,
        request: ModelRequest,
        body: Mapping[str, Any],
        new_reader: Callable[[], StreamReader],
        emit: Emit,
        until: float,
    ) -> ModelResponse:
        response = await super().post(request, body, new_reader, emit, until)
        if not self._is_native:
            _check_count(request, response.usage)
        return response

    async def _attempt(
        self, data: bytes, headers: dict[str, str], reader: StreamReader
    ) -> ModelResponse:
        if self._is_native is None and self._url.path.endswith(COMPATIBLE_ROUTE):
            await self._choose_route(headers)
        if self._is_native:
            data = msgspec.json.encode(_native_body(msgspec.json.decode(data)))
        return await super()._attempt(data, headers, reader)

    async def _choose_route(self, headers: dict[str, str]) -> None:
        """A failure decides nothing: the attempt that follows meets it too, and reports it."""
        import aiohttp

        url, root = self._url, self._url.path.removesuffix(COMPATIBLE_ROUTE)
        with suppress(aiohttp.ClientError, OSError, UnicodeError):
            asking = await self._request("GET", url._replace(path=f"{root}/api/version"), headers)
            async with asyncio.timeout(self.connect_timeout), asking as response:
                found = re.match(rb'{"version": ?"(\d+)\.(\d+)\.(\d+)', await short_body(response))
                if found and tuple(map(int, found.groups())) >= FIRST_VERSION:
                    self._is_native, self._url = True, url._replace(path=root + NATIVE_ROUTE)
                elif response.status in (200, 404, 405, 501) and not self._is_native:
                    self._is_native = False

    def _parser(self, response: ClientResponse) -> EventParser:
        return _NativeParser() if response.url.path.endswith(NATIVE_ROUTE) else EventParser()

    def _advise(self, failure: AttemptFailed) -> str:
        return FIX if failure.kind is ContextOverflow else super()._advise(failure)


def _native_body(body: Json) -> Json:
    """Ollama ignores the fields that it does not know, so those of `extra_body` all stay."""
    native: Json = {"truncate": False, "shift": False, "stream": False}
    options = {name: body.pop(name) for name in _OPTIONS if name in body}
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    for name in {"max_tokens", "max_completion_tokens"} & body.keys():
        options["num_predict"] = body.pop(name)
    if effort := body.get("reasoning", {}).get("effort") or body.get("reasoning_effort"):
        native["think"] = effort != "none" and effort
    if (wanted := body.pop("response_format", {})).get("type", "text") != "text":
        native["format"] = wanted.get("json_schema", {}).get("schema", "json")
    messages = [_native_message(turn) for turn in body["messages"]]
    return native | body | {"messages": messages, "options": options | body.get("options", {})}


def _native_message(turn: Json) -> Json:
    message = {"role": turn["role"], "content": turn["content"] or ""}
    if isinstance(parts := turn["content"], list):
        message["content"] = "".join(part.get("text", "") for part in parts)
        message["images"] = [_native_media(part) for part in parts if "text" not in part]
    for call in turn.get("tool_calls", ()):
        call["function"]["arguments"] = msgspec.json.decode(call["function"]["arguments"])
    names = {"name": "tool_name", "reasoning": "thinking"}
    return {names.get(name, name): value for name, value in turn.items()} | message


def _native_media(part: Json) -> str:
    """Audio goes among the images. Other media is refused, as the compatible route does."""
    if "input_audio" in part:
        return str(part["input_audio"]["data"])
    url: str = part.get("image_url", {}).get("url", "")
    if not (start := re.match(_IMAGE, url)):
        why = "an image must be PNG, JPEG or WebP" if url else "Ollama reads no PDF"
        raise AttemptFailed("cannot take a file", why, status=400)
    return url[start.end() :]


class _Message(Struct, gc=False):
    content: str = ""
    thinking: str = ""
    tool_calls: list[Json] | None = None


class _Line(Struct, gc=False):
    message: _Message
    model: str = ""
    done: bool = False
    done_reason: str | None = None
    prompt_eval_count: int = 0
    prompt_eval_cached_count: int | None = None
    eval_count: int = 0


class _NativeParser(EventParser):
    """Gives each line of JSON as a Chat Completions chunk."""

    def __init__(self) -> None:
        super().__init__()
        self._calls = count()

    def _parse(self, lines: list[bytes]) -> list[bytes]:
        return [self._chunk(line) for line in lines if line.strip()]

    def _chunk(self, data: bytes) -> bytes:
        try:
            line = msgspec.json.decode(data, type=_Line)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return data  # An error has the same form on both routes, and the reader judges it.
        said = line.message
        calls = [call | {"index": next(self._calls)} for call in said.tool_calls or ()]
        delta = {"content": said.content, "reasoning": said.thinking, "tool_calls": calls}
        choice = {"delta": delta, "finish_reason": line.done_reason}
        chunk: Json = {"model": line.model, "choices": [choice]}
        if line.done:
            chunk["usage"] = {
                "prompt_tokens": line.prompt_eval_count,
                "completion_tokens": line.eval_count,
                "prompt_tokens_details": {"cached_tokens": line.prompt_eval_cached_count},
            }
        return msgspec.json.encode(chunk)


def _check_count(request: ModelRequest, usage: Usage) -> None:
    """Compare the tokens that were read with a lower bound, which shows only a large cut."""
    read = usage.input_tokens
    if usage.cached_tokens > read:  # The server has left the cached part out of its count.
        read += usage.cached_tokens
    # Some chat templates leave out the calls of a message that has text.
    texts = [m.text or " ".join(str(c.arguments) for c in m.tool_calls) for m in request.messages]
    sent = sum(len(re.findall(_TOKEN, text)) for text in (request.instruction, *texts))
    if sent > LEAST_TOKENS and 0 < read < MARGIN * sent:
        raise AttemptFailed(
            f"read only {read} tokens of a prompt that has about {sent} or more",
            fix=FIX,
            kind=ContextOverflow,
            status=400,
            usage=usage,
        )
