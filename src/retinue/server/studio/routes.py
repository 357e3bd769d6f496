"""The Studio's routes. They may change with its page, so the OpenAPI document leaves them out."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from retinue import analysis
from retinue.kernel import Journal, SessionError, SessionLog
from retinue.server.errors import BadRequest, Forbidden, Json, NotFound
from retinue.server.guard import HEADERS, view_of
from retinue.server.reading import StoredRun
from retinue.server.service import RunService
from retinue.server.sse import EventStream
from retinue.server.studio.chat import ChatFeed, room_rows
from retinue.server.studio.compare import backtest_rows, eval_rows, paired, parting
from retinue.server.studio.listing import Listing
from retinue.server.studio.markdown import markdown
from retinue.server.studio.runs import (
    UNJUDGED,
    card,
    is_unjudged,
    state_detail,
    step_detail,
    summary,
    tree_rows,
)
from retinue.server.studio.saving import as_test
from retinue.server.studio.system import drawing
from retinue.server.users import UserView
from retinue.sessions import Header
from retinue.sessions.names import new_id
from retinue.sessions.tasks import parent_of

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
MAX_WAITING = 1000
MAX_COMPARED = 200  # The latest sessions, among which a run to compare is picked.
MAX_DAYS = 36_500
MAX_REPORTS = 30


def page_routes() -> list[Route]:
    return [
        Route("/" if file.name == "index.html" else f"/studio/{file.name}", partial(_send, file))
        for file in sorted(STATIC.iterdir())
        if file.suffix in TYPES
    ]


def view_routes(service: RunService, sources: Mapping[str, str]) -> list[Route]:
    views = StudioViews(service, sources)
    names = ["sessions", "inbox", "card", "room", "report"]
    names += ["system", "tree", "step", "compare", "test"]
    answers = [Route(f"/api/studio/{n}", partial(_answer, getattr(views, n))) for n in names]
    return [*answers, Route("/api/studio/chat", views.chat)]


class StudioViews:
    """A view takes its arguments from the query. Work that grows with a journal gets a thread."""

    def __init__(self, service: RunService, sources: Mapping[str, str]) -> None:
        self._sources = sources
        self._service = service
        self._listing = Listing(service)
        self._boot = new_id()  # By which a page learns that the agents may have been edited.

    async def sessions(self, request: Request) -> Any:
        """All that an idle page asks for. `id` names the session that it has open."""
        view, service, query = view_of(request), self._service, request.query_params
        limit = min(_number(request, "limit"), MAX_LISTED)
        search: dict[str, Any] = {
            name: query[name] for name in ("query", "status") if query.get(name)
        }
        if query.get("days"):
            search["since"] = timedelta(days=min(_number(request, "days"), MAX_DAYS))
        listing = await self._listing.latest(view.id, limit, **search)
        if query.get("id"):
            listing["open"] = None
            with suppress(NotFound, SessionError):
                header = await service.header(view, query["id"])
                listing["open"] = [header.uid, header.status, header.last_update_time]
                if pooled := service.roots.pooled(header.id):
                    about = pooled.runner.agent.description
                    listing["pooled"] = {"name": pooled.id, "description": about}
                listing["tasks"] = await self._listing.tasks(header) if view.inspects else []
        roots = service.roots.agents
        return listing | {
            "agents": [{"name": root.name, "description": root.description} for root in roots],
            "boot": self._boot,
            "reviews": view.reviews,
            "inspects": view.inspects,
            "reports": not service.many_users,
        }

    async def chat(self, request: Request) -> Response:
        first, query = _number(request, "first"), request.query_params
        session_id, expects = _given(request, "id"), bool(query.get("expects"))
        feed = ChatFeed(self._service, view_of(request), session_id, first, expects)
        return EventStream(feed.frames(query.get("uid", "")))

    async def inbox(self, request: Request) -> Any:
        view, rows = view_of(request), []
        for header, _, pending in await self._service.inbox(view, "", MAX_WAITING):
            title = "A background task."  # Its own title names a tool.
            if view.inspects or not parent_of(header.id):
                title = (await self._listing.first_run(header)).title
            state = "busy" if header.status == "running" else "open"
            for item in pending:
                shown = {"state": state, "decides": view.decides(item, header.user_id)}
                rows.append({"session": header.id, "title": title, "pending": item, **shown})
        return {"rows": rows}

    async def card(self, request: Request) -> Any:
        """How an item of the inbox stands, once the user has tried to decide it."""
        view, id = view_of(request), _given(request, "pending")
        header = await self._service.header(view, _given(request, "id"))
        run = await self._service.latest_run(header)
        doubts = filter(None, map(run.effects.doubt, run.effects.attempts))
        for item in (*(asked.pending for asked in run.asked.values()), *doubts):
            if item.id == id:
                return card(run, view.pending(item, header.user_id), view, header.user_id)
        return {"state": "closed", "outcome": "Decided"}

    async def room(self, request: Request) -> Any:
        """The rows of a room's lines that follow number `after`."""
        view, after = view_of(request), _number(request, "after")
        room = await self._service.roots.room(view, _given(request, "id"))
        is_busy = await room.is_busy()
        lines = [*room.transcript]
        rows = await asyncio.to_thread(room_rows, lines, after, view.id)
        members = [tuple(member) for member in room.get_members()]
        return {"rows": rows, "lines": len(lines), "members": members, "busy": is_busy}

    async def system(self, request: Request) -> Any:
        view, service = view_of(request), self._service
        view.check_inspects()
        # A pooled agent goes by the id of its session, and its runs by its template's name.
        pooled = service.roots.pooled(request.query_params.get("id"))
        name = service.roots.name_of(pooled.id if pooled else _given(request, "agent"), view)
        agent = service.roots.agent(name)
        run = (await self._run(request))[1] if request.query_params.get("run") else None
        return await asyncio.to_thread(drawing, agent, run)

    async def tree(self, request: Request) -> Any:
        _, run = await self._run(request)
        return {"rows": await asyncio.to_thread(tree_rows, run)}

    async def step(self, request: Request) -> Any:
        log, run = await self._run(request)
        if not (key := _given(request, "key")):
            return await state_detail(log, run)
        earlier = await log.journal(run.number - 1) if run.number else Journal()
        whole = bool(request.query_params.get("whole"))
        step = await asyncio.to_thread(step_detail, run, key, earlier, whole)
        if step is None:
            raise NotFound(f"The run has no step {key!r:.80}. Reload the page.")
        return step

    async def compare(self, request: Request) -> Any:
        """Two runs. Where the query leaves a side open, it is the likeliest."""
        view, query = view_of(request), request.query_params
        view.check_inspects()
        listing = await self._listing.latest(view.id, MAX_COMPARED)
        listed = {each["id"]: each for each in listing["sessions"] if each["origin"]}
        if not (first := query.get("a") or next(iter(listed), None)):
            return {"sides": []}
        a = await self._service.header(view, first)
        runs_a = (await self._service.runs(a))[1]
        second = query.get("b") or await self._partner(view, a, runs_a, listed)
        if not (second and runs_a):
            return {"sides": []}
        b = await self._service.header(view, second)
        if not (runs_b := (await self._service.runs(b))[1]):
            return {"sides": []}
        run_a = _chosen(runs_a, query.get("run_a"), len(runs_a) - 1)
        at = run_a.number if a.id != b.id else abs(run_a.number - 1)
        both = [(a, runs_a, run_a), (b, runs_b, _chosen(runs_b, query.get("run_b"), at))]
        sides, exports, trees = [], [], []
        for header, runs, run in both:
            names = {"app_name": header.app_name, "user_id": header.user_id}
            exports.append(
                await self._service.sessions.export_session(session_id=header.id, **names)
            )
            trees.append(await asyncio.to_thread(tree_rows, run))
            facts = summary(run, view)
            facts["blocks"] = await asyncio.to_thread(markdown, facts.pop("reply"))
            sides.append({"id": header.id, "runs": [each.log.id for each in runs], "run": facts})
        parts = {"title": UNJUDGED}
        # The exports were read later than the runs, so a live run may have gone on to a guard.
        if not any(run.status == "running" or is_unjudged(run.log) for *_, run in both):
            ids = {"run_a": run_a.log.id, "run_b": both[1][2].log.id}
            parts = parting(await asyncio.to_thread(analysis.diff, *exports, **ids))
        elif any(run.status == "running" for *_, run in both):
            parts = {"title": "A run is still under way"}
        sessions = [*listed.values()]
        return {"sides": sides, "sessions": sessions, "parting": parts, "steps": paired(*trees)}

    async def _partner(
        self, view: UserView, header: Header, runs: list[StoredRun], listed: dict[str, Any]
    ) -> str | None:
        """The session that `header` was forked from, or else a fork of it, or itself, or any."""
        origin, ids = (await self._listing.first_run(header)).origin, {r.log.id for r in runs}
        others = [id for id in listed if id != header.id]
        ranked = []
        for id in (id for id in others if listed[id]["origin"] == origin):
            other = await self._service.header(view, id)
            log = await self._service.sessions.read(other)
            shared = sum(log.start_of(number).run_id in ids for number in range(len(log)))
            ranked.append((other.uid > header.uid, -shared, other.uid, id))
        if ranked:
            return min(ranked)[-1]
        return header.id if len(runs) > 1 else next(iter(others), None)

    async def report(self, request: Request) -> Any:
        """The stored reports, and the rows of one: by default the latest."""
        if self._service.many_users:
            raise Forbidden("Reports quote every user, so only a server for one user shows them.")
        from retinue.testing import EvalReport, load_report  # Slow to load, and seldom needed.

        sessions, query = self._service.sessions, request.query_params
        headers = (await sessions.list_sessions(app_name="retinue.reports"))[::-1]
        if not headers:
            return {"reports": []}
        ids = [query[name] for name in ("id", "baseline") if query.get(name)]
        ids = sorted({*ids, *(header.id for header in headers[:MAX_REPORTS])}, reverse=True)
        reports = {id: await load_report(sessions, id) for id in ids}
        report = reports[query.get("id") or ids[0]]
        listed = [
            {"id": id, "agent": r.agent, "time": r.time, "scored": isinstance(r, EvalReport)}
            for id, r in reports.items()
        ]
        if not isinstance(report, EvalReport):
            return {"reports": listed, "id": report.id, **backtest_rows(report)}
        scored = {id: r for id, r in reports.items() if isinstance(r, EvalReport)}
        earlier = (id for id, r in scored.items() if id < report.id and r.agent == report.agent)
        baseline = query.get("baseline") or next(earlier, "")
        rows = await asyncio.to_thread(eval_rows, report, scored.get(baseline))
        return {"reports": listed, "id": report.id, "baseline": baseline, **rows}

    async def test(self, request: Request) -> Any:
        header, (log, run) = await self._header(request), await self._run(request)
        name, text = await asyncio.to_thread(as_test, self._sources, header, log, run.number)
        return {"name": name, "text": text}

    async def _header(self, request: Request) -> Header:
        """The header of a session whose whole journal the user may see."""
        view = view_of(request)
        header = await self._service.header(view, _given(request, "id"))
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


def _number(request: Request, name: str) -> int:
    text = _given(request, name)
    if not (text.isdecimal() and len(text) < 10):
        raise BadRequest(f"The {name} is {text!r:.40}. Give a whole number.")
    return int(text)


def _chosen(runs: list[StoredRun], run_id: str | None, default: int) -> StoredRun:
    if not run_id:
        return runs[min(default, len(runs) - 1)]
    for run in runs:
        if run.log.id == run_id:
            return run
    raise NotFound(f"The session has no run {run_id!r:.80}. Reload the page.")


def _send(file: Path, request: Request) -> Response:
    headers = {"content-security-policy": POLICY}
    return Response(file.read_bytes(), headers=headers, media_type=TYPES[file.suffix])


async def _answer(view: Callable[[Request], Awaitable[Any]], request: Request) -> Response:
    return Json(await view(request))
