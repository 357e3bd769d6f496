"""The ASGI app: every protocol's routes, behind one guard, around one hub."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.routing import BaseRoute, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from retinue.kernel import (
    BaseAgent,
    BaseFilter,
    Limits,
    ModelChoice,
    RetinueError,
    UsageError,
    collect,
)
from retinue.runner import Runner
from retinue.runner.job import Dispatcher
from retinue.server import a2a, agui, api, studio
from retinue.server.errors import on_error
from retinue.server.guard import Authenticate, Guard, bearer, host_names, origin_names
from retinue.server.hub import Hub
from retinue.sessions import SessionService, Store
from retinue.sessions.service import check_name

DRAIN_SECONDS = 20.0  # Under the 30 s after which most supervisors kill.
Root = BaseAgent | Dispatcher


def _routes(hub: Hub, with_studio: bool) -> list[BaseRoute]:
    """All need the token, but for those that `guard.public` has marked."""
    return [
        *api.routes(hub),
        *a2a.routes(hub),
        *agui.routes(hub),
        *(studio.routes(hub) if with_studio else ()),
    ]


def create_app(
    agents: Root | Iterable[Root],
    *,
    app_name: str | None = None,
    session_service: SessionService | Store | str | os.PathLike[str] | None = None,
    model: ModelChoice | None = None,
    limits: Limits | None = None,
    filters: Iterable[BaseFilter] | None = (),
    deps: Any = None,
    token: str | None = None,
    authenticate: Authenticate | None = None,
    allow_hosts: Iterable[str] = (),
    allow_origins: Iterable[str] = (),
    max_runs: int = 1000,
    studio: bool | None = None,
) -> App:
    """An ASGI app that serves `agents`: each an agent, a `Runner`, or a client of workers.

    `model`, `limits` and `filters` go to the runners that it makes for agents. A ready runner
    keeps its own, and its sessions and app name are the default. `deps` reaches every run.

    `token`, by default RETINUE_TOKEN, is a bearer token for the one user. For many, give
    `authenticate(request)`, sync or async, which returns a user's id or None. With neither, the
    app answers on loopback alone. `allow_hosts` and `allow_origins` add to localhost and to the
    app's own pages. The `studio` shows instructions and tools, so with `authenticate` it is off
    unless asked for.
    """
    if token is not None and authenticate is not None:
        raise UsageError("There is both a token and authenticate. Check the token in authenticate.")
    if not (authenticate is None or callable(authenticate)):
        raise UsageError("authenticate is a function from a request to a user's id, or to None.")
    if type(max_runs) is not int or max_runs < 1:
        raise UsageError(f"max_runs is {max_runs!r}. Give a whole number from 1 up.")
    token = (os.environ.get("RETINUE_TOKEN") or None) if token is None else token
    check = authenticate or (None if token is None else bearer(token))

    roots = [agents] if isinstance(agents, str) or not isinstance(agents, Iterable) else [*agents]
    ready = next((root for root in roots if hasattr(root, "session_service")), None)
    if session_service is None:
        session_service = getattr(ready, "session_service", None)
    borrowed = isinstance(session_service, SessionService | Store)
    if not isinstance(session_service, SessionService):
        session_service = SessionService(session_service, wait=15)
    app_name = getattr(ready, "app_name", "app") if app_name is None else app_name
    options = {"model": model, "limits": limits, "filters": collect(filters)}
    hub = Hub(
        _dispatchers(roots, check_name("app_name", app_name), session_service, options),
        session_service,
        app_name=app_name,
        deps=deps,
        max_runs=max_runs,
        secured=check is not None,
        many_users=authenticate is not None,
    )
    routes = _routes(hub, authenticate is None if studio is None else studio)
    return App(hub, routes, check, host_names(allow_hosts), origin_names(allow_origins), borrowed)


class App:
    """What `create_app` returns. Serve it, or mount it in another app.

    It resumes the runs that were cut short when it starts, and drains when it stops. A mounted
    app is told of neither, so enter it with `async with` in the outer app's lifespan. Failing
    that, it starts at its first request, and its runs are cut short when the process ends.
    """

    def __init__(
        self,
        hub: Hub,
        routes: list[BaseRoute],
        authenticate: Authenticate | None,
        hosts: frozenset[str],
        origins: frozenset[str],
        borrowed: bool,
    ) -> None:
        self._hub = hub
        self._borrowed = borrowed
        self._router = Router(routes, redirect_slashes=False, lifespan=self._lifespan)
        self._http: ASGIApp = Guard(
            ExceptionMiddleware(self._router, {HTTPException: on_error, RetinueError: on_error}),
            routes,
            authenticate=authenticate,
            hosts=hosts,
            origins=origins,
            max_requests=max(1000, 4 * hub.jobs.limit),
        )
        if origins:
            self._http = CORSMiddleware(
                self._http,
                allow_origins=sorted(origins),
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                allow_credentials=True,
                expose_headers=["Location", "Retry-After"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope = {**scope, "app": self}
        if scope["type"] == "http":
            self._hub.open()
            await self._http(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._router(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    async def __aenter__(self) -> Self:
        self._hub.reopen()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._hub.drain(DRAIN_SECONDS)
        for dispatcher in self._hub.dispatchers.values():
            await dispatcher.close()
        if not self._borrowed:
            await self._hub.session_service.close()

    @asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        async with self:
            yield


def _dispatchers(
    roots: Sequence[Root], app_name: str, service: SessionService, options: dict[str, Any]
) -> dict[str, Dispatcher]:
    if not roots:
        raise UsageError("There is no agent to serve. Give at least one.")
    if any(options.values()) and not any(isinstance(root, BaseAgent) for root in roots):
        raise UsageError("A ready runner keeps its own model, limits and filters. Give them to it.")
    found: dict[str, Dispatcher] = {}
    for root in roots:
        if isinstance(root, BaseAgent):
            root = Runner(root, app_name=app_name, session_service=service, **options)
        elif not hasattr(root, "submit_resume"):
            raise UsageError(
                f"{root!r:.80} is neither an agent nor a runner, so it cannot be served."
            )
        name, store = root.agent.name, getattr(root, "session_service", service).store
        if (store.location, getattr(root, "app_name", app_name)) != (
            service.store.location,
            app_name,
        ):
            raise UsageError(
                f"The runner of {name!r} has other sessions than the app. "
                "Give all of them the same session_service and app_name."
            )
        if found.setdefault(name, root) is not root:
            raise UsageError(
                f"Two roots are named {name!r}. Clients choose by name, so rename one."
            )
    return found
