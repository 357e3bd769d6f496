"""The Studio's routes. They may change with its page, so the OpenAPI document leaves them out."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from retinue import analysis
from retinue.server.errors import BadRequest, Json, NotFound
from retinue.server.guard import HEADERS, user_of
from retinue.server.service import RunService
from retinue.server.studio import saving
from retinue.server.studio.listing import Listing
from retinue.server.studio.runs import RunView, read_runs

STATIC = Path(__file__).with_name("static")
# Not from `mimetypes`, which on Windows may call a script plain text.
TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
# With Trusted Types required, the browser itself refuses innerHTML and its kin.
POLICY = (
    f"{HEADERS['content-security-policy']}; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
MAX_LISTED = 5000


def page_routes() -> list[Route]:
    return [
        Route("/" if file.name == "index.html" else f"/studio/{file.name}", partial(_send, file))
        for file in sorted(STATIC.iterdir())
        if file.suffix in TYPES
    ]


def view_routes(service: RunService, sources: Mapping[str, str]) -> list[Route]:
    views = StudioViews(service, sources)
    return [
        Route(f"/api/studio/{name}", partial(_answer, getattr(views, name)))
        for name in ("sessions", "session", "system", "tree", "step", "compare", "test")
    ]


class StudioViews:
    """A view takes its arguments from the query. Work that grows with a journal gets a thread."""

    def __init__(self, service: RunService, sources: Mapping[str, str]) -> None:
        self._sources = sources
        self._service = service
        self._listing = Listing(service)

    async def sessions(self, request: Request) -> Any:
        limit = _given(request, "limit")
        if not (limit.isdecimal() and len(limit) < 10):
            raise BadRequest(f"The limit is {limit!r:.40}. Give a whole number.")
        return await self._listing.latest(user_of(request), min(int(limit), MAX_LISTED))

    async def session(self, request: Request) -> Any:
        runs = await self._runs(request)
        status = runs[-1].status if runs else "new"
        pending = runs[-1].turn.pending() if runs and status != "running" else []
        return {"status": status, "pending": pending, "runs": [run.summary() for run in runs]}

    async def system(self, request: Request) -> Any:
        agent = self._service.root(_given(request, "agent")).agent
        diagram = await asyncio.to_thread(analysis.Diagram, agent)
        return {"nodes": diagram.nodes, "edges": diagram.edges}

    async def tree(self, request: Request) -> Any:
        *_, run = await self._runs_up_to(request)
        return {"rows": await asyncio.to_thread(run.rows)}

    async def step(self, request: Request) -> Any:
        *_, run = await self._runs_up_to(request)
        key = _given(request, "key")
        step = await asyncio.to_thread(run.step, key)
        if step is None:
            raise NotFound(f"The run has no step {key!r:.80}. Reload the page.")
        return step

    async def compare(self, request: Request) -> Any:
        service, user, exports = self._service, user_of(request), []
        for side in "ab":
            header = await service.header(user, _given(request, side))
            exports.append(
                await service.sessions.export_session(
                    app_name=service.app_name, user_id=user, session_id=header.id
                )
            )
        runs = {name: _given(request, name) for name in ("run_a", "run_b")}
        return {"difference": await asyncio.to_thread(analysis.diff, *exports, **runs)}

    async def test(self, request: Request) -> Any:
        runs = await self._runs_up_to(request)
        saving.check_replayable(runs)
        start, session_id = runs[-1].turn.start, _given(request, "id")
        root = self._service.root(start.agent or None)
        result = await root.result(session_id, start.run_id, user_id=user_of(request))
        name, text = await asyncio.to_thread(saving.as_test, self._sources, runs, result.output)
        return {"name": name, "text": text}

    async def _runs(self, request: Request) -> list[RunView]:
        header = await self._service.header(user_of(request), _given(request, "id"))
        store = self._service.sessions.store
        reading = Reading(header.uid, encoded=not store.in_process)
        records = await reading.read(await store.rows(header) or (), header.id)
        return await asyncio.to_thread(read_runs, records, live=header.status != "crashed")

    async def _runs_up_to(self, request: Request) -> list[RunView]:
        runs, run_id = await self._runs(request), _given(request, "run")
        for number, run in enumerate(runs, 1):
            if run.turn.start.run_id == run_id:
                return runs[:number]
        raise NotFound(f"The session has no run {run_id!r:.80}. Reload the page.")


def _given(request: Request, name: str) -> str:
    if name not in request.query_params:
        raise BadRequest(f"The query lacks {name!r}. Reload the page, which may be out of date.")
    return request.query_params[name]


def _send(file: Path, request: Request) -> Response:
    headers = {"content-security-policy": POLICY}
    return Response(file.read_bytes(), headers=headers, media_type=TYPES[file.suffix])


async def _answer(view: Callable[[Request], Awaitable[Any]], request: Request) -> Response:
    return Json(await view(request))
