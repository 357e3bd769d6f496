"""A Chat Completions server on loopback that is as strict as the strictest real ones.

    with Provider([call("weather", city="Lisbon"), "It is sunny."]) as provider:
        agent = LlmAgent(name="guide", model=provider.model(), tools=[weather])
        ...
    assert provider.requests[1]["messages"][-1]["role"] == "tool"

It runs on its own thread, so it serves async tests, sync tests and subprocesses (give those
`provider.env`) alike.
"""

from __future__ import annotations

import asyncio
import inspect
import json
import re
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from retinue.kernel import ToolCall

KEY = "sk-loopback-5f1c9e27b0d44a68"
TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
CALL_ID = re.compile(r"[A-Za-z0-9]{9}")
DONE = b"data: [DONE]\n\n"

Body = dict[str, Any]


def call(name: str, /, **arguments: Any) -> ToolCall:
    return ToolCall(name, arguments)


@dataclass
class Say:
    """A well-formed reply. Its text is streamed a word at a time."""

    text: str = ""
    calls: Sequence[ToolCall] = ()
    reasoning: str = ""
    finish: str | None = None
    input_tokens: int = 10
    output_tokens: int = 5


@dataclass
class Raw:
    """Exactly these bytes. A list is written piece by piece, and a number in it is a pause.

    `then` is "end", "drop" (break the connection) or "hang" (until the client hangs up).
    """

    body: bytes | Sequence[bytes | float] = b""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    then: str = "end"


@dataclass
class Received:
    """One request. `port` is the client's, so it tells connections apart."""

    body: Body
    headers: Mapping[str, str]
    target: str
    port: int


def error(status: int, message: str = "Something broke.", **fields: Any) -> Raw:
    """An HTTP error that asks for no wait before a retry."""
    body = json.dumps({"error": {"message": message, **fields}}).encode()
    return Raw(body, status, {"Content-Type": "application/json", "Retry-After": "0"})


def event(payload: Any) -> bytes:
    return b"data: " + json.dumps(payload, ensure_ascii=False).encode() + b"\n\n"


def delta(finish: str | None = None, **fields: Any) -> bytes:
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]})


class Provider:
    """Answers from `script`: a list of replies, or a function (sync or async) of the request body.

    A reply is a text, a `ToolCall`, a list of those, a `Say` or a `Raw`. With no script, every
    answer is "OK". With `key`, any other key gets a 401.

    `requests` holds the bodies and `received` the whole requests. `refused` holds the reason for
    each request that broke a rule and got a 400. `asked` is set at the first request, and
    `hung_up` when a client leaves in the middle of a reply.
    """

    route = "chat/completions"

    def __init__(
        self, script: Sequence[Any] | Callable[[Body], Any] | None = None, *, key: str | None = None
    ) -> None:
        self.script = script
        self.key = key
        self.received: list[Received] = []
        self.refused: list[str] = []
        self.asked = threading.Event()
        self.hung_up = threading.Event()
        self._answered = 0

    def __enter__(self) -> Provider:
        listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self.address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.url = f"{self.address}/v1"
        ready = threading.Event()
        self._thread = threading.Thread(
            target=asyncio.run, args=(self._serve(listener, ready),), daemon=True
        )
        self._thread.start()
        assert ready.wait(30), "The provider did not start."
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    @property
    def requests(self) -> list[Body]:
        return [request.body for request in self.received]

    @property
    def env(self) -> dict[str, str]:
        """The variables that make this server the default model."""
        return {
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": self.key or KEY,
            "RETINUE_MODEL": "openai:test-model",
        }

    def model(self, name: str = "test-model", **options: Any) -> Any:
        from retinue.models import ChatCompletionsModel

        options = {"base_url": self.url, "api_key": self.key or KEY, **options}
        return ChatCompletionsModel(name, **options)

    def given_key(self, headers: Mapping[str, str]) -> str:
        return headers.get("api-key") or headers.get("Authorization", "").removeprefix("Bearer ")

    def check(self, request: Received) -> None:
        check(request.body)

    def render(self, reply: Say) -> bytes:
        return _render(reply)

    def add_routes(self, router: web.UrlDispatcher) -> None:
        router.add_post("/{prefix:.*}" + self.route, self._handle)

    async def _serve(self, listener: socket.socket, ready: threading.Event) -> None:
        self._loop = asyncio.get_running_loop()
        self._stop = asyncio.Event()
        app = web.Application(client_max_size=2**28)
        self.add_routes(app.router)
        runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=2048).start()
        ready.set()
        await self._stop.wait()
        await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        port = request.get_extra_info("peername")[1]
        received = Received(body, request.headers.copy(), request.raw_path, port)
        self.received.append(received)
        self.asked.set()
        try:
            return await _write(request, await self._answer(received))
        except (asyncio.CancelledError, ConnectionError):
            self.hung_up.set()
            raise asyncio.CancelledError from None

    async def _answer(self, request: Received) -> Raw:
        given = self.given_key(request.headers)
        if self.key and given != self.key:
            return error(401, f"Incorrect API key provided: {given}", code="invalid_api_key")
        try:
            self.check(request)
        except (AssertionError, LookupError, TypeError, ValueError) as fault:
            self.refused.append(f"{type(fault).__name__}: {fault}")
            return error(400, self.refused[-1], type="invalid_request_error")
        try:
            reply = self._next(request.body)
            reply = await reply if inspect.isawaitable(reply) else reply
            return reply if isinstance(reply, Raw) else Raw(self.render(_as_say(reply)))
        except Exception as fault:
            return error(400, f"The test's script failed: {fault!r}")

    def _next(self, body: Body) -> Any:
        if self.script is None:
            return "OK"
        if callable(self.script):
            return self.script(body)
        self._answered += 1
        assert self._answered <= len(self.script), f"it has no reply {self._answered}"
        return self.script[self._answered - 1]


def check(body: Body) -> None:
    """Fail on a request that some real provider refuses."""
    assert body.get("model"), "no model is named"
    assert not {"max_tokens", "max_completion_tokens"} <= body.keys(), "two token limits"
    assert body.get("stream") or "stream_options" not in body, "stream_options without stream"
    assert body.get("tools") != [], "the list of tools is empty"
    assert "tools" in body or "tool_choice" not in body, "tool_choice without tools"
    assert not {"tools", "response_format"} <= body.keys(), "a response format beside tools"
    functions = [tool["function"] for tool in body.get("tools", ())]
    assert len({each["name"] for each in functions}) == len(functions), "two tools share a name"
    for function in functions:
        assert TOOL_NAME.fullmatch(function["name"]), f"bad tool name {function['name']!r}"
        assert function["parameters"].get("type") == "object", "parameters are not an object"
    messages = body["messages"]
    _check_turns(messages[1:] if messages and messages[0]["role"] == "system" else messages)


def _check_turns(messages: list[Body]) -> None:
    assert messages and messages[0]["role"] == "user", "the first turn is not the user's"
    assert messages[-1]["role"] != "assistant", "the last turn is the assistant's"
    unanswered: set[str] = set()
    used: set[str] = set()
    previous = ""
    for message in messages:
        role = message["role"]
        assert role in ("user", "assistant", "tool"), f"a {role} turn in the conversation"
        if role == "tool":
            assert message["tool_call_id"] in unanswered, "a result answers no open call"
            assert isinstance(message["content"], str), "a result is not text"
            unanswered.remove(message["tool_call_id"])
        else:
            assert not unanswered, f"no result for {sorted(unanswered)}"
            assert role != previous, f"two {role} turns in a row"
            assert message.get("content") or message.get("tool_calls"), f"an empty {role} turn"
            assert message.get("tool_calls") != [], "the list of calls is empty"
        for each in message.get("tool_calls", ()):
            _check_call(each)
            assert each["id"] not in used, f"the call id {each['id']!r} is used twice"
            used.add(each["id"])
            unanswered.add(each["id"])
        previous = role
    assert not unanswered, f"no result for {sorted(unanswered)}"


def _check_call(each: Body) -> None:
    function = each["function"]
    assert each["type"] == "function", "a call's type is not 'function'"
    assert CALL_ID.fullmatch(each["id"]), f"bad call id {each['id']!r}"
    assert TOOL_NAME.fullmatch(function["name"]), f"bad tool name {function['name']!r}"
    assert isinstance(json.loads(function["arguments"]), dict), "arguments are not an object"


def _as_say(reply: Any) -> Say:
    if isinstance(reply, Say):
        return reply
    parts = reply if isinstance(reply, list | tuple) else [reply]
    text = "".join(part for part in parts if isinstance(part, str))
    return Say(text, [part for part in parts if not isinstance(part, str)])


def words(text: str) -> list[str]:
    return re.findall(r"\s*\S+|\s+", text)


def _render(reply: Say) -> bytes:
    events = [delta(role="assistant", content="")]
    if reply.reasoning:
        events.append(delta(reasoning_content=reply.reasoning))
    events += [delta(content=word) for word in words(reply.text)]
    for index, each in enumerate(reply.calls):
        arguments = json.dumps(each.arguments) if each.raw is None else each.raw
        # No client may send this id back: it is too long, and it recurs in every reply.
        opening = {"index": index, "id": f"call:{index:040}", "function": {"name": each.name}}
        events.append(delta(tool_calls=[opening]))
        for piece in (arguments[:5], arguments[5:]):
            events.append(delta(tool_calls=[{"index": index, "function": {"arguments": piece}}]))
    usage = {"prompt_tokens": reply.input_tokens, "completion_tokens": reply.output_tokens}
    events.append(delta(reply.finish or ("tool_calls" if reply.calls else "stop")))
    return b"".join([*events, event({"choices": [], "usage": usage}), DONE])


async def _write(request: web.Request, raw: Raw) -> web.StreamResponse:
    headers = {"Content-Type": "text/event-stream", **raw.headers}
    response = web.StreamResponse(status=raw.status, headers=headers)
    await response.prepare(request)
    for piece in [raw.body] if isinstance(raw.body, bytes) else raw.body:
        await (response.write(piece) if isinstance(piece, bytes) else asyncio.sleep(piece))
    if raw.then == "hang":
        await asyncio.Event().wait()
    if raw.then == "drop" and request.transport:
        request.transport.close()
    return response
