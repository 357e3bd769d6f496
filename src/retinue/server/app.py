"""The ASGI app: every protocol's routes, behind one guard, around one `RunService`."""

from __future__ import annotations

import asyncio
import os
import sys
import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from importlib import import_module
from typing import Any, Self

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from retinue._util.checks import check_count
from retinue._util.extras import needs_extra
from retinue.agents.remote.address import CARD_PATH
from retinue.kernel import (
    BaseFilter,
    Limits,
    ModelChoice,
    UsageError,
    collect,
)
from retinue.runner.override import intercepting
from retinue.server.api.routes import api_routes
from retinue.server.completions import completion_routes
from retinue.server.guard import (
    MAX_BODY,
    Authenticate,
    RequestGuard,
    RequireUser,
    bearer,
    host_names,
    origin_names,
    routing_path,
)
from retinue.server.roots import Root, Roots
from retinue.server.service import RunService
from retinue.server.studio.routes import page_routes, view_routes
from retinue.server.users import names_of
from retinue.server.workspaces import check_workspaces, watch_workspaces
from retinue.sessions import SessionService, Store
from retinue.sessions.names import check_name

DRAIN_SECONDS = 20.0  # Under the 30 s after which most supervisors kill.


def create_app(
    agents: Root | Iterable[Root],
    *,
    app_name: str | None = None,
    session_service: SessionService | Store | str | os.PathLike[str] | None = None,
    model: ModelChoice | None = None,
    limits: Limits | None = None,
    filters: Iterable[BaseFilter] | None = (),
    deps: Any = None,
    deps_factory: Callable[[str, str], Any] | None = None,
    token: str | None = None,
    authenticate: Authenticate | None = None,
    client_state: Iterable[str] = (),
    client_tools: Iterable[str] = (),
    allow_hosts: Iterable[str] = (),
    allow_origins: Iterable[str] = (),
    max_runs: int = 1000,
    studio: bool | None = None,
    sources: Mapping[str, str] | None = None,
) -> App:
    """An ASGI app that serves `agents`: each an agent, a `Runner`, a client of workers or a pool.

    `model`, `limits`, `filters` and `deps_factory` go to the runners that it makes for agents. A
    ready runner or pool keeps its own, and is closed with the app.

    Args:
        session_service: As for `Runner`. By default it is a ready runner's, or else memory.
        deps: Reaches every run but a pool's, as `ctx.deps`.
        deps_factory: In place of `deps`, makes them from `(user_id, session_id)` for each run and
            resume. It may be async.
        token: A bearer token for the one user, by default RETINUE_TOKEN. With neither this nor
            `authenticate`, the app answers on loopback alone.
        authenticate: A function from a Starlette `Request`, without its body, to a user's id, a
            `User` or None. A sync one runs on the event loop, so it must not block.
        client_state: The state keys that end users may read and write.
        client_tools: The tools whose calls and results end users may see.
        allow_hosts: Names that it answers to besides localhost, or "*" for any.
        allow_origins: Origins of other pages that may call it. They get CORS headers.
        max_runs: The most live runs, of all users together.
        studio: Whether to serve the Studio. By default it does, unless there is `authenticate`.
        sources: Where each root is defined, for "Save as test": `{"desk": "desk.py:agent"}`.
    """
    check = _credentials(token, authenticate)
    if deps is not None and deps_factory is not None:
        raise UsageError("There are both deps and deps_factory. Have the factory return the deps.")
    check_count("max_runs", max_runs)
    hosts = host_names(allow_hosts, secured=check is not None)
    shown = names_of("client_state", client_state), names_of("client_tools", client_tools)

    given = [agents] if isinstance(agents, str) or not isinstance(agents, Iterable) else [*agents]
    ready = next((root for root in given if hasattr(root, "session_service")), None)
    if session_service is None:
        session_service = getattr(ready, "session_service", None)
    borrowed = isinstance(session_service, SessionService | Store)
    if not isinstance(session_service, SessionService):
        session_service = SessionService(session_service, wait=15)
    name = check_name(
        "app_name", getattr(ready, "app_name", "app") if app_name is None else app_name
    )
    options: dict[str, Any] = {"model": model, "limits": limits, "filters": collect(filters)}
    roots = Roots(given, name, session_service, deps, deps_factory=deps_factory, **options)
    if many_users := authenticate is not None:
        check_workspaces(roots)
    service = RunService(roots, max_runs=max_runs, secured=check is not None, many_users=many_users)
    public, private = _routes(service, not many_users if studio is None else studio, sources or {})
    limited = Router(private, redirect_slashes=False, max_body_size=MAX_BODY)
    signed_in = RequireUser(limited, check, *shown)
    router = Router([*public, Mount("", signed_in)], redirect_slashes=False)
    guard = RequestGuard(router, hosts, origin_names(allow_origins), service.secured)
    return App(service, [*public, *private], guard, borrowed)


def _credentials(token: str | None, authenticate: Authenticate | None) -> Authenticate | None:
    """What tells who sent a request, or None if nothing does."""
    if token is not None and authenticate is not None:
        raise UsageError("There is both a token and authenticate. Check the token in authenticate.")
    if not (authenticate is None or callable(authenticate)):
        raise UsageError("authenticate is a function from a request to a user, or to None.")
    token = (os.environ.get("RETINUE_TOKEN") or None) if token is None else token
    return authenticate or (None if token is None else bearer(token))


def _routes(
    service: RunService, studio: bool, sources: Mapping[str, str]
) -> tuple[list[Route], list[Route]]:
    """The public routes, and those that need a user."""
    # A card and the Studio's page are public, since they are what asks a client for its token.
    card = partial(_call_protocol, "a2a", "card", service)
    public = [Route(CARD_PATH, card), Route("/a2a/{agent:path}" + CARD_PATH, card)]
    a2a, agui = (partial(_call_protocol, name, "respond", service) for name in ("a2a", "agui"))
    private = [
        *api_routes(service),
        *completion_routes(service),
        Route("/a2a/{agent:path}", a2a, methods=["GET", "POST", "DELETE"]),
        Route("/agui", agui, methods=["POST"]),
        Route("/agui/{agent:path}", agui, methods=["POST"]),
    ]
    if studio:
        return public + page_routes(), private + view_routes(service, sources)
    return public, private


class App:
    """What `create_app` returns. Serve it, or mount it in another app.

    From its start it does the work that is due in its store, and it drains when it stops. A mounted
    app is told of neither, so enter it with `async with` in the outer app's lifespan. Failing
    that, it starts at its first request, and its runs are cut short when the process ends.
    """

    def __init__(
        self, service: RunService, routes: list[Route], guard: RequestGuard, borrowed: bool
    ) -> None:
        self._service = service
        self._routes = routes
        self._borrowed = borrowed  # Whether the store is the caller's to close.
        self._watching: ExitStack | None = None
        self._http: ASGIApp = guard
        if guard.origins:
            self._http = CORSMiddleware(
                guard,
                allow_origins=sorted(guard.origins),
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                allow_credentials=True,
                expose_headers=["Location", "Retry-After"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope = {**scope, "app": self}
        if scope["type"] == "http":
            await self._open()
            scope["path"] = routing_path(scope)
            await self._http(scope, receive, send)
        elif scope["type"] == "lifespan":
            await Router(lifespan=self._lifespan)(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    async def __aenter__(self) -> Self:
        self._service.jobs.draining = False  # Tests enter one app many times.
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        roots = self._service.roots
        await self._service.jobs.drain(DRAIN_SECONDS)
        await self._service.jobs.interrupt()
        if roots.pool:
            await roots.pool.stop()
        for dispatcher in roots.dispatchers.values():
            await dispatcher.close()
        if self._watching:
            self._watching.close()
            self._watching = None
        if not self._borrowed:
            await self._service.sessions.close()

    async def _open(self) -> None:
        if self._service.many_users and self._watching is None:
            self._watching = ExitStack()
            interceptor = partial(watch_workspaces, self._service.roots)
            self._watching.enter_context(intercepting(interceptor))
        await self._service.jobs.open()

    @asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        async with self:
            yield


def service_of(value: object) -> RunService | None:
    """What is behind `value`, if that is an app. The command line takes its runners from there."""
    return value._service if type(value) is App else None


async def _call_protocol(name: str, view: str, service: RunService, request: Request) -> Response:
    """Import a protocol at its first request: its SDK is slow to load, and often not needed."""
    module = f"retinue.server.{name}.endpoint"
    if not hasattr(sys.modules.get(module), view):
        # The A2A SDK warns of its own default on import, which fails a request under `-W error`.
        warnings.filterwarnings("ignore", ".* A2A tracing")
        with needs_extra("server", f"Serving /{name}"):
            await asyncio.to_thread(import_module, module)
    response: Response = await getattr(sys.modules[module], view)(service, request)
    return response
