"""OpenAI's Chat Completions, with each agent as a model.

The protocol has no sessions, so each request begins one, with its messages as the history. Only a
run that stopped short is returned to: its reply holds a reference, which the client sends back.
"""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from retinue.kernel import (
    Answer,
    BaseAgent,
    Caller,
    Decision,
    Message,
    ModelResponse,
    Pending,
    RunLog,
    ToolCall,
    digest,
)
from retinue.models.serving import chat
from retinue.models.serving.common import ServedRequest
from retinue.runner import RunResult
from retinue.server.conversations import Speech, as_history, caller_calls
from retinue.server.errors import (
    BadRequest,
    Json,
    NotFound,
    RequestError,
    describe,
    status_of,
)
from retinue.server.guard import path_param, read_body, view_of
from retinue.server.jobs import RunHandle
from retinue.server.plain_answers import decision_in, question
from retinue.server.service import RunService
from retinue.server.sse import EventStream, frame
from retinue.server.users import UserView
from retinue.sessions.names import new_id

# A session, the number of a run in it, and what that run awaits. It is also a tool call's id.
REFERENCE = re.compile(r"\b(chat-[0-9a-f]{20})-(\d{1,6})-([0-9a-f]{6})\]?\s*\Z")
NO_RETRY = {"X-Should-Retry": "false"}  # OpenAI's clients would repeat a failed run's effects.

View = Callable[[RunService, Request], Awaitable[Response]]


def completion_routes(service: RunService) -> list[Route]:
    return [
        Route("/v1/models", partial(_answer, _list_models, service)),
        Route("/v1/models/{agent:path}", partial(_answer, _get_model, service)),
        Route("/v1/chat/completions", partial(_answer, _complete, service), methods=["POST"]),
    ]


async def _answer(view: View, service: RunService, request: Request) -> Response:
    try:
        return await view(service, request)
    except Exception as error:
        headers = error.headers if isinstance(error, RequestError) else NO_RETRY
        return Json(_error(error), status_of(error), headers)


async def _list_models(service: RunService, request: Request) -> Response:
    return Json({"object": "list", "data": [*map(_model, service.roots.agents)]})


async def _get_model(service: RunService, request: Request) -> Response:
    return Json(_model(service.roots.root(path_param(request, "agent")).agent))


async def _complete(service: RunService, request: Request) -> Response:
    try:
        served = chat.read(msgspec.json.decode(await read_body(request)))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadRequest(f"The body is not JSON in UTF-8 ({error}). Check its quotes.") from None
    service.roots.root(served.model)
    turn = ChatExchange(service, view_of(request), served, request.headers.get("idempotency-key"))
    await turn.find_pause()
    headers = {"X-Session-Id": turn.session_id}
    if served.stream:
        if not view_of(request).inspects:  # It asks for the usage.
            served.settings.pop("stream_options", None)
        stream = EventStream(turn.frames())
        stream.headers.update(headers)
        return stream
    result = await (await turn.begin()).result()
    if failure := _failure(result):
        return Json(failure, 500, headers | NO_RETRY)
    completion = chat.write(served, await turn.response(result), turn.id)
    if not view_of(request).inspects:
        del completion["usage"]
    return Json(completion, headers=headers)


class ChatExchange:
    """One request, and the run that answers it."""

    def __init__(
        self, service: RunService, view: UserView, served: ServedRequest, key: str | None
    ) -> None:
        self._service = service
        self._view = view
        self._served = served
        self._key = key
        self._messages = served.request.messages
        if not self._messages or self._messages[-1].role == "assistant":
            raise BadRequest("There is nothing to answer. End the messages with the user's.")
        self.id = new_id()
        self.session_id = f"chat-{digest([view.id, key or self.id], 10)}"
        self._paused: RunLog | None = None  # The run that the last reply told of.
        self._awaited = ""
        self._keep: int | None = None
        self._missed = ""  # The reply that run gave once somebody else had decided.

    async def find_pause(self) -> None:
        replies = [message for message in self._messages if message.role == "assistant"]
        texts = [*(call.id for call in replies[-1].tool_calls), replies[-1].text] if replies else []
        if not (found := next(filter(None, map(REFERENCE.search, texts)), None)):
            return
        with suppress(NotFound):  # With its session erased, the messages are all that is left.
            header = await self._service.own_header(self._view.id, found[1])
            log, number = await self._service.sessions.read(header), int(found[2])
            if number < len(log) and log.run(number).start.agent == self._served.model:
                self.session_id, self._awaited = header.id, found[3]
                self._paused = log.run(number)
                if number < len(log) - 1:  # The message after the pause is being sent again.
                    self._keep = len((await log.journal(number)).outcome()[1])

    async def begin(self) -> RunHandle:
        service, view, last = self._service, self._view, self._messages[-1]
        if (run := self._paused) is None:
            return await self._start(self._messages)
        decisions = self._decisions(run)
        waiting = {item.id for item in run.pending() if item.kind != "in_doubt" or run.stop}
        if new := {id: one for id, one in decisions.items() if id in waiting}:
            return await service.resume(view, self.session_id, new)
        is_repeat = decisions and all(run.decisions.get(id) == d for id, d in decisions.items())
        handle = service.watch(view, self.session_id, run.id)
        if is_repeat or last.role != "user":
            return handle
        result, calls = await handle.result(), caller_calls(run)
        if result.pending and all(item.id in calls for item in result.pending):
            await service.cancel(view, self.session_id)  # The user has typed on.
        elif result.status in ("paused", "waiting"):
            return handle
        self._missed = result.text
        after = max(n for n, message in enumerate(self._messages) if message.role == "assistant")
        return await self._start(self._messages[after + 1 :])

    async def response(self, result: RunResult) -> ModelResponse:
        text, calls = result.text, list[ToolCall]()
        if result.status in ("paused", "waiting"):
            text, calls = await self._pause(result)
        text = "\n\n".join(filter(None, [self._missed, text]))
        return ModelResponse(text, tuple(calls), result.usage)

    async def frames(self) -> AsyncGenerator[bytes]:
        chunk, speech = partial(chat.chunk, self._served, self.id), Speech()
        async with self._service.follow(self._view, self.session_id) as feed:
            handle = await self.begin()
            yield chunk({"role": "assistant", "content": ""})
            try:
                if gap := self._missed and "\n\n":  # It parts each speech from the one before.
                    yield chunk({"content": self._missed})
                    self._missed = ""
                told = feed.events(run_id=handle.run_id, until=handle.result())
                async with aclosing(told):
                    async for event in told:
                        if text := speech.hear(event, past=0 < event.seq <= feed.last):
                            yield chunk({"content": text if speech.pieces[1:] else gap + text})
                            gap = "\n\n"
                result = await handle.result()
                failure, response = _failure(result), await self.response(result)
            except Exception as error:
                failure = _error(error)
            if failure:
                yield frame(failure)
                return
            if (rest := speech.rest_of(response.text)) is None:
                rest = response.text and gap + response.text
            if rest:
                yield chunk({"content": rest})
            yield b"".join(chat.ending(self._served, response, self.id))

    async def _start(self, messages: Sequence[Message]) -> RunHandle:
        request, (*earlier, last) = self._served.request, messages
        if last.role != "user":
            raise BadRequest("No run awaits this tool's result. End the messages with the user's.")
        metadata = self._served.settings.get("metadata")
        caller = Caller(
            metadata=metadata if isinstance(metadata, dict) else {},
            context=request.instruction,
            tools=() if request.tool_choice == "none" else tuple(request.tools),
            keep=self._keep,
            history=as_history(earlier),
        )
        start = partial(self._service.start, self._view, self.session_id, last.text)
        return await start(agent=self._served.model, media=last.media, key=self._key, caller=caller)

    def _decisions(self, run: RunLog) -> dict[str, Decision]:
        """A text decides only the item that the reply before it asked about."""
        last, calls = self._messages[-1], caller_calls(run)
        if last.role == "tool":
            results = {m.call_id.rpartition("-")[2]: m.text for m in self._messages if m.call_id}
            return {id: Answer(results[_short(id)]) for id in calls if _short(id) in results}
        for item in (*run.pending(), *(asked.pending for asked in run.asked.values())):
            is_asked = _short(item.id) == self._awaited and item.id not in calls
            if is_asked and self._decides(item) and (decision := decision_in(last.text, item)):
                return {item.id: decision}
        return {}

    async def _pause(self, result: RunResult) -> tuple[str, list[ToolCall]]:
        header = await self._service.own_header(self._view.id, self.session_id)
        _, (run,) = await self._service.runs(header, result.run_id)
        prefix, calls = f"{self.session_id}-{run.number}-", caller_calls(run.log)
        pending = run.log.pending()
        if theirs := [item.id for item in pending if item.id in calls]:
            return "", [calls[id].replace(id=prefix + _short(id)) for id in theirs]
        text, awaited = "The run is waiting. Write again to see how it stands.", ""
        if item := min(pending, key=lambda item: not self._decides(item), default=None):
            shown, awaited = self._view.pending(item, self._view.id), item.id
            text = question(shown, decides=self._decides(item))
        return f"{text}\n\n[Paused: {prefix}{_short(awaited)}]", []

    def _decides(self, item: Pending) -> bool:
        return self._view.decides(item, self._view.id)


def _short(pending_id: str) -> str:
    return digest(pending_id, 3)


def _model(agent: BaseAgent) -> dict[str, object]:
    return {"id": agent.name, "object": "model", "created": 0, "owned_by": "retinue"}


def _failure(result: RunResult) -> dict[str, object] | None:
    if result.status in ("ok", "blocked", "paused", "waiting"):
        return None
    return chat.error(500, result.error or "The run was cut short.", result.error_code)


def _error(error: Exception) -> dict[str, object]:
    problem = describe(error)
    return chat.error(status_of(error), problem.message, problem.code or problem.type)
