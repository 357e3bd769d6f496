"""One request: begin or resume a run, and stream it until it stops."""

from __future__ import annotations

import base64
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec
from ag_ui import core as ui
from ag_ui.encoder import EventEncoder
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response

from retinue.kernel import (
    SHARED,
    Journal,
    Media,
    RetinueError,
    RunExists,
    RunStarted,
    SessionError,
    SessionPaused,
    Waiting,
    digest,
    to_jsonable,
    visible,
)
from retinue.runner import RunResult
from retinue.server.agui.encoder import AgUiEncoder
from retinue.server.agui.interrupts import as_decisions, as_interrupt
from retinue.server.errors import BadRequest, NotFound, describe, status_of
from retinue.server.guard import MAX_SDK_PARTS, check_parts, read_body, view_of
from retinue.server.jobs import RunHandle
from retinue.server.service import RunService
from retinue.server.sse import EventStream
from retinue.server.users import UserView
from retinue.sessions.feed import Feed

_encode = EventEncoder().encode


async def respond(service: RunService, request: Request) -> Response:
    name = request.path_params.get("agent")
    if name is None and len(service.dispatchers) > 1:
        raise BadRequest("This server has several agents, so post to /agui/NAME.")
    agent = service.root(name).agent.name
    body = await read_body(request)
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        fields.pop("state", None)  # Pydantic does not validate the state, and a client echoes it.
        check_parts(b",".join(fields.values()), MAX_SDK_PARTS)
        asked = ui.RunAgentInput.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "body"
        raise BadRequest(f"This is no RunAgentInput. At {place}: {first['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"This is no RunAgentInput, which is a JSON object: {error}.") from None
    return EventStream(Exchange(service, view_of(request), agent, asked).frames())


class Exchange:
    """One AG-UI request, and the stream that answers it."""

    def __init__(
        self, service: RunService, view: UserView, agent: str, asked: ui.RunAgentInput
    ) -> None:
        self._service = service
        self._view = view
        self._agent = agent
        self._asked = asked
        self._thread = asked.thread_id
        self._resumes = False  # If so, the client has seen the run up to its pause.
        self._repeats = False  # Whether the resume had been made already.

    async def frames(self) -> AsyncGenerator[bytes]:
        """A refusal that concerns the thread's runs is an event. Any other is an HTTP error."""
        started = _frame(ui.RunStartedEvent(thread_id=self._thread, run_id=self._asked.run_id))
        async with self._service.follow(self._view, self._thread) as feed:
            try:
                handle = await self._begin()
            except RetinueError as error:
                if not (self._asked.resume and status_of(error) == 400) and status_of(error) != 409:
                    raise
                yield started + _frame(_error(error))
                return
            yield started
            encoder = AgUiEncoder(handle.run_id, self._asked.messages)
            try:
                async with aclosing(self._batches(feed, handle, encoder)) as batches:
                    async for batch in batches:
                        yield b"".join(map(_frame, batch))
                yield b"".join(map(_frame, self._end(encoder, await handle.result())))
            except Exception as error:
                yield _frame(_error(error))

    async def _batches(
        self, feed: Feed, handle: RunHandle, encoder: AgUiEncoder
    ) -> AsyncGenerator[list[ui.BaseEvent]]:
        """`encoder` gets the whole run, and the client what follows the pause that it answers."""
        answered = {entry.interrupt_id for entry in self._asked.resume or () if self._repeats}
        new, asked = not self._resumes, False
        async with aclosing(feed.events(run_id=handle.run_id, until=handle.result())) as events:
            async for event in events:
                asked = asked or (isinstance(event, Waiting) and event.pending.id in answered)
                new = new or (isinstance(event, RunStarted) and (asked or event.seq > feed.last))
                if (batch := list(encoder.encode(event))) and new:
                    yield batch

    async def _begin(self) -> RunHandle:
        service, asked = self._service, self._asked
        owner, journal = await self._journal()
        last = asked.messages[-1] if asked.messages else None
        text, media = _content(last) if isinstance(last, ui.UserMessage) else (None, [])
        if asked.resume and (run := journal.run):
            decisions = as_decisions(asked.resume, run, partial(self._view.decides, owner=owner))
            if text in (None, run.message):
                self._resumes, self._repeats = True, not decisions
                if decisions:
                    return await service.resume(self._view, self._thread, decisions)
                return service.watch(self._view, self._thread, run.start.run_id)
            # The person has typed on instead of answering.
            if any(e.status == "resolved" for e in asked.resume if e.interrupt_id in decisions):
                raise SessionPaused("A run takes answers or a new message. Send the answers first.")
            if decisions:
                await service.cancel(self._view, self._thread)
        elif asked.resume:
            raise SessionError(f"Thread {self._thread!r} has no run to resume. Check its id.")
        if last is None or text is None:
            raise BadRequest("There is nothing to answer. End the messages with the user's.")
        run_id = digest([self._view.id, self._thread, asked.run_id, last.id, text], 12)
        start = partial(service.start, self._view, self._thread, text, agent=self._agent)
        changes = _changes(asked.state, self._view.state(visible(journal.outcome()[0].values)))
        try:
            return await start(state=changes, media=media, run_id=run_id)
        except RunExists:
            return service.watch(self._view, self._thread, run_id)

    async def _journal(self) -> tuple[str, Journal]:
        """The thread's owner, and its whole journal."""
        try:
            header = await self._service.header(self._view, self._thread)
        except NotFound:
            return self._view.id, Journal()
        return header.user_id, await (await self._service.sessions.read(header)).journal()

    def _end(self, encoder: AgUiEncoder, result: RunResult) -> Iterator[ui.BaseEvent]:
        yield from encoder.close()
        facts = {"warnings": result.warnings, "error_code": result.error_code}
        if result.status in ("blocked", "waiting"):
            facts["status"] = result.status
        facts["waits"] = to_jsonable(result.waits)
        if result.status == "cancelled":  # The outcome has no place for effects in doubt.
            facts["pending"] = to_jsonable(result.pending)
        metadata = {name: fact for name, fact in facts.items() if fact} or None
        if result.status not in ("ok", "blocked", "waiting", "paused", "cancelled"):
            message = result.error or "The run was cut short. Send the request again to follow it."
            yield ui.RunErrorEvent(message=message, code=result.status, metadata=metadata)
            return
        start = max(n for n, m in enumerate(result.messages) if m.role == "user" and not m.agent)
        snapshot = self._repeats or result.status == "paused"
        last = self._asked.messages[-1] if self._asked.messages else None
        admitted = {m.text for m in result.messages if m.role == "user"}
        if isinstance(last, ui.UserMessage) and _content(last)[0] not in admitted:
            last.content, snapshot = result.messages[start].text, True  # A guard changed it.
        yield from encoder.finish(result.messages[start:], snapshot=snapshot)
        yield ui.StateSnapshotEvent(snapshot=_own(result.state))
        end = ui.RunFinishedEvent(
            thread_id=self._thread, run_id=self._asked.run_id, metadata=metadata
        )
        if result.status in ("ok", "blocked", "waiting"):
            end.outcome, end.result = ui.RunFinishedSuccessOutcome(), to_jsonable(result.output)
        elif result.status == "paused":
            waiting = [as_interrupt(p, encoder.call_of(p)) for p in result.pending]
            end.outcome = ui.RunFinishedInterruptOutcome(interrupts=waiting)
        else:
            end.outcome = ui.RunFinishedCancelledOutcome()
        yield end


def _content(message: ui.UserMessage) -> tuple[str, list[Media]]:
    if isinstance(message.content, str):
        return message.content, []
    texts, media = [], []
    for part in message.content:
        if isinstance(part, ui.TextPart):
            texts.append(part.text)
        elif isinstance(part.source, ui.DataSource):
            try:
                content = base64.b64decode(part.source.value, validate=True)
            except ValueError:
                raise BadRequest("A part's data is not base64. Encode the file's bytes.") from None
            media.append(Media.from_bytes(content, mime_type=part.source.mime_type))
        else:
            raise BadRequest("This agent fetches no URL or file id. Send the bytes as data.")
    return "\n".join(texts), media


def _own(state: dict[str, Any]) -> dict[str, Any]:
    """A client sends its state back, and its stale copy must not undo other sessions' writes."""
    others = (*SHARED, "temp:")
    return {key: to_jsonable(value) for key, value in state.items() if not key.startswith(others)}


def _changes(state: Any, stored: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(state, dict | None):
        raise BadRequest("The state must be an object, whose keys become the session's.")
    # In JSON form, so that a Decimal or date that the client echoes as text keeps its type.
    known = _own(stored)
    return {k: v for k, v in _own(state or {}).items() if k not in known or known[k] != v}


def _error(error: Exception) -> ui.RunErrorEvent:
    problem = describe(error)
    return ui.RunErrorEvent(message=problem.message, code=problem.type)


def _frame(event: ui.BaseEvent) -> bytes:
    return _encode(event).encode()
