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
from retinue.kernel import SessionLog
from retinue.server.errors import BadRequest, Json, NotFound
from retinue.server.guard import HEADERS, view_of
from retinue.server.service import RunService, StoredRun
from retinue.server.studio.listing import Listing
from retinue.server.studio.runs import state_detail, step_detail, summary, tree_rows
from retinue.server.studio.saving import as_test
from retinue.sessions import Header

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
        view = view_of(request)
        listing = await self._listing.latest(view.id, min(int(limit), MAX_LISTED))
        return listing | {"reviews": view.reviews}

    async def session(self, request: Request) -> Any:
        view = view_of(request)
        header = await self._service.header(view, _given(request, "id"))
        _, runs = await self._service.runs(header)
        status = runs[-1].status if runs else "new"
        pending = runs[-1].log.pending() if runs and status != "running" else []
        return {
            "status": status,
            "pending": [view.pending(item, header.user_id) for item in pending],
            "runs": [summary(run, view, header.user_id) for run in runs],
        }

    async def system(self, request: Request) -> Any:
        view_of(request).check_inspects()
        agent = self._service.root(_given(request, "agent")).agent
        diagram = await asyncio.to_thread(analysis.Diagram, agent)
        return {"nodes": diagram.nodes, "edges": diagram.edges}

    async def tree(self, request: Request) -> Any:
        _, run = await self._run(request)
        return {"rows": await asyncio.to_thread(tree_rows, run)}

    async def step(self, request: Request) -> Any:
        log, run = await self._run(request)
        if not (key := _given(request, "key")):
            return await state_detail(log, run)
        step = await asyncio.to_thread(step_detail, log, run, key)
        if step is None:
            raise NotFound(f"The run has no step {key!r:.80}. Reload the page.")
        return step

    async def compare(self, request: Request) -> Any:
        exports = []
        for side in "ab":
            header = await self._header(request, side)
            names = {"app_name": header.app_name, "user_id": header.user_id}
            exports.append(
                await self._service.sessions.export_session(session_id=header.id, **names)
            )
        runs = {name: _given(request, name) for name in ("run_a", "run_b")}
        return {"difference": await asyncio.to_thread(analysis.diff, *exports, **runs)}

    async def test(self, request: Request) -> Any:
        header, (log, run) = await self._header(request), await self._run(request)
        name, text = await asyncio.to_thread(as_test, self._sources, header, log, run.number)
        return {"name": name, "text": text}

    async def _header(self, request: Request, name: str = "id") -> Header:
        """The header of a session whose whole journal the user may see."""
        view = view_of(request)
        header = await self._service.header(view, _given(request, name))
        view.check_inspects()
        return header

    async def _run(self, request: Request) -> tuple[SessionLog, StoredRun]:
        run_id = _given(request, "run")
        log, runs = await self._service.runs(await self._header(request), run_id)
        if not runs:
            raise NotFound(f"The session has no run {run_id!r:.80}. Reload the page.")
        return log, runs[0]


def _given(request: Request, name: str) -> str:
    if name not in request.query_params:
        raise BadRequest(f"The query lacks {name!r}. Reload the page, which may be out of date.")
    return request.query_params[name]


def _send(file: Path, request: Request) -> Response:
    headers = {"content-security-policy": POLICY}
    return Response(file.read_bytes(), headers=headers, media_type=TYPES[file.suffix])


async def _answer(view: Callable[[Request], Awaitable[Any]], request: Request) -> Response:
    return Json(await view(request))
