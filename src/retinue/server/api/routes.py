"""The JSON API: agents, sessions, runs and decisions."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.responses import Response
from starlette.routing import Route

from retinue.kernel import MIME_TYPE, Event, Media
from retinue.server.api import types
from retinue.server.api.openapi import ApiCall, ApiRoute, as_routes
from retinue.server.api.rooms import ROOM_ROUTES
from retinue.server.errors import BadRequest, Forbidden, Json, NotFound
from retinue.server.guard import path_param
from retinue.server.jobs import RunHandle
from retinue.server.service import RunService
from retinue.server.sse import EventStream, frame
from retinue.sessions import Header, Session

Begin = Callable[[], Awaitable[RunHandle]]

SESSION = "/api/sessions/{session_id}"
RUN = {200: types.Result, 202: types.Accepted}
ROUTES: list[ApiRoute] = []
_ACTIVE = re.compile(r"html|script|css|xsl|wasm|multipart|[/+]xml$")


def route(
    method: str, path: str, gives: Any, events: Any = None, *headers: str
) -> Callable[[Any], None]:
    return lambda handler: ROUTES.append(ApiRoute(method, path, handler, gives, events, headers))


@route("GET", "/api/agents", {200: types.Agents})
async def list_agents(call: ApiCall) -> types.Agents:
    """List the agents that a run can start at. Your pooled agents go by their ids."""
    roots = call.service.roots
    found = [types.AgentInfo(root.name, root.description) for root in roots.agents]
    for agent in roots.pool.agents(call.view.id) if roots.pool else ():
        found.append(types.AgentInfo(agent.id, agent.runner.agent.description, agent.template_id))
    return types.Agents(found)


@route("GET", "/api/sessions", {200: types.Sessions})
async def list_sessions(call: ApiCall, query: types.Search) -> types.Sessions:
    """List or search your sessions, by id."""
    if query.user not in (None, call.view.id):
        raise Forbidden("You can list only your own sessions. Leave out 'user'.")
    found = await call.service.sessions.list_sessions(
        app_name=call.service.app_name,
        user_id=call.view.id,
        query=query.query,
        status=query.status,
        since=query.since,
        until=query.until,
        after=query.after,
        limit=query.limit + 1,
    )
    rows = [types.SessionInfo(*_info(header)) for header in found]
    return types.Sessions(*types.paged(rows, query))


@route("GET", "/api/pending", {200: types.Inbox})
async def list_pending(call: ApiCall, query: types.Page) -> types.Inbox:
    """List your sessions that await a decision. A reviewer gets all that they may decide."""
    found = await call.service.inbox(call.view, query.after, query.limit + 1)
    rows = [
        types.PausedSession(*_info(h), agent, h.user_id, pending) for h, agent, pending in found
    ]
    return types.Inbox(*types.paged(rows, query))


@route("GET", SESSION, {200: types.SessionDetail})
async def get_session(call: ApiCall) -> types.SessionDetail:
    """Read a session: its conversation, state, runs and what is pending."""
    return _detail(await call.service.session(call.view, call.session_id))


@route("DELETE", SESSION, {204: None})
async def delete_session(call: ApiCall) -> Response:
    """Erase a session that is not running."""
    await call.service.delete(call.view, call.session_id)
    return Response(status_code=204)


@route("POST", f"{SESSION}/fork", {201: types.SessionDetail})
async def fork_session(call: ApiCall, body: types.ForkRequest) -> Response:
    """Copy a session as at the end of a finished run."""
    copy = await call.service.fork(call.view, call.session_id, body.at)
    return Json(_detail(copy), 201, _location(call, copy.id))


@route("POST", f"{SESSION}/runs", RUN, Event | types.Result, "Idempotency-Key", "Last-Event-ID")
async def start_run(call: ApiCall, body: types.RunRequest) -> Response:
    """Send a message, and make the session if need be. A run that fails is still a result."""
    key = call.request.headers.get("idempotency-key")
    if key is not None and not 0 < len(key) <= 256:
        raise BadRequest("An Idempotency-Key has 1 to 256 characters. A UUID will do.")
    media = [Media.from_bytes(item.data, item.name, item.mime_type) for item in body.media]
    begin = partial(call.service.start, call.view, call.session_id, body.message, agent=body.agent)
    begin = partial(begin, state=body.state, media=media, key=key)
    begin = partial(begin, queue=body.queue, steer=body.steer, at=body.at)
    return await _answer(call, body, begin, None if body.steer else 0)


@route("POST", f"{SESSION}/signals", {202: types.Signalled})
async def send_signal(call: ApiCall, body: types.SignalRequest) -> Response:
    """Store a signal for the session's run, or a later one. End users may not."""
    await call.service.signal(call.view, call.session_id, body.name, body.payload, body.id)
    return Json(types.Signalled(call.session_id, body.name), 202)


@route("POST", f"{SESSION}/resume", RUN, Event | types.Result, "Last-Event-ID")
async def resume_run(call: ApiCall, body: types.ResumeRequest) -> Response:
    """Decide what is pending, and go on with the latest run. Repeating a request is safe."""
    begin = partial(call.service.resume, call.view, call.session_id, body.decisions)
    return await _answer(call, body, begin, None)


@route("GET", SESSION + "/runs/{run_id}", {200: types.Result})
async def get_run(call: ApiCall) -> types.Result:
    """Read a run as it stands, without waiting."""
    run_id = path_param(call.request, "run_id")
    return types.as_result(await call.service.result(call.view, call.session_id, run_id))


@route("GET", f"{SESSION}/runs/{{run_id}}/media/{{number}}", {200: bytes})
async def download_media(call: ApiCall) -> Response:
    """Download one of the files that a run lists in its `media`, by its number from 0."""
    run_id, number = (path_param(call.request, name) for name in ("run_id", "number"))
    result = await call.service.result(call.view, call.session_id, run_id)
    media = {str(at): each for at, each in enumerate(result.media)}.get(number)
    if media is None:
        raise NotFound(f"The run made {len(result.media)} files, and none is {number!r:.40}.")
    # A model chose the file's content, type and name, so no browser may run it under our origin.
    inert = MIME_TYPE.fullmatch(media.mime_type) and not _ACTIVE.search(media.mime_type)
    name = quote(re.sub(r"[\x00-\x1f/\\]", "_", media.name)[-200:] or f"file-{number}", safe="")
    headers = {
        "Content-Type": media.mime_type if inert else "application/octet-stream",
        "Content-Disposition": f"attachment; filename*=UTF-8''{name}",
        "Content-Security-Policy": "sandbox; default-src 'none'",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "private, no-store",
    }
    return Response(media.content, headers=headers)


@route("POST", f"{SESSION}/cancel", {200: types.Cancelled})
async def cancel_run(call: ApiCall) -> types.Cancelled:
    """End the session's run, and void what is pending. An effect under way stays in doubt."""
    return types.Cancelled(*await call.service.cancel(call.view, call.session_id))


@route("GET", f"{SESSION}/events", {200: None}, Event, "Last-Event-ID")
async def follow_session(call: ApiCall, query: types.Cursor) -> Response:
    """Replay a session's events, then follow it for as long as a run is live."""
    seen = call.last_event_id()
    header = await call.service.header(call.view, call.session_id)
    taken = await call.service.takeover(call.view, header)

    async def frames() -> AsyncGenerator[bytes]:
        async with call.service.follow(call.view, call.session_id) as feed:
            yield b""
            after, until = query.after if seen is None else seen, taken.result() if taken else None
            async with aclosing(feed.events(after=after, until=until)) as events:
                async for event in events:
                    yield _frame(event)

    return EventStream(frames())


async def _answer(call: ApiCall, modes: types.Modes, begin: Begin, after: int | None) -> Response:
    """Begin a run, and answer in the way that was asked. A stream starts `after` that event."""
    if modes.stream and not modes.wait:
        raise BadRequest("A stream lasts as long as the run. Drop either 'stream' or 'wait'.")
    seen = call.last_event_id()
    accept = call.request.headers.get("accept", "").lower()
    if modes.stream or (modes.wait and accept.startswith("text/event-stream")):
        steers = isinstance(modes, types.RunRequest) and modes.steer
        return EventStream(_run_frames(call, begin, after if seen is None else seen, steers))
    job = await begin()
    if modes.wait:
        return Json(types.as_result(await job.result()))
    location = _location(call, job.session_id, "runs", job.run_id)
    return Json(types.Accepted(job.session_id, job.run_id), 202, location)


async def _run_frames(
    call: ApiCall, begin: Begin, after: int | None, steers: bool
) -> AsyncGenerator[bytes]:
    async with call.service.follow(call.view, call.session_id) as feed:
        job = await begin()
        yield b""
        after = feed.last if after is None else after
        run_id = None if steers else job.run_id  # Nobody knows yet which run will read it.
        async with aclosing(feed.events(after=after, run_id=run_id, until=job.result())) as events:
            async for event in events:
                yield _frame(event)
    yield frame(types.as_result(await job.result()), event="result")


def _frame(event: Event) -> bytes:
    return frame(event, event=event.kind, id=event.seq)


def _location(call: ApiCall, *parts: str) -> dict[str, str]:
    prefix = quote(call.request.scope.get("root_path", ""))
    return {"Location": "/".join([prefix, "api/sessions", *(quote(p, safe="") for p in parts)])}


def _info(header: Header) -> tuple[str, Any, str, float]:
    return header.id, header.status, header.run_id, header.last_update_time


def _detail(session: Session) -> types.SessionDetail:
    return types.SessionDetail(
        id=session.id,
        status=session.status,
        run_id=session.runs[-1] if session.runs else "",
        last_update_time=session.last_update_time,
        agent=session.agent,
        user_id=session.user_id,
        state=session.state,
        messages=[message.replace(opaque=None) for message in session.messages],
        pending=session.pending,
        waits=session.waits,
        runs=session.runs,
    )


def api_routes(service: RunService) -> list[Route]:
    return as_routes([*ROUTES, *ROOM_ROUTES], service)
