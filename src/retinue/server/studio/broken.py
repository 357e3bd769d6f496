"""What holds the port under `serve --reload` while the agents cannot be loaded."""

from __future__ import annotations

from collections.abc import Iterable

from starlette.routing import Mount, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from retinue.server.errors import RequestError
from retinue.server.guard import RequestGuard, RequireUser, bearer, host_names, origin_names
from retinue.server.studio.routes import page_routes


class NotLoaded(RequestError):
    status_code = 503
    code = "not_loaded"


def broken_app(reason: str, token: str | None, hosts: Iterable[str]) -> ASGIApp:
    """The Studio's page, and `reason` as the answer to whoever may ask for anything else."""

    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        raise NotLoaded(f"The agents could not be loaded. {reason}")

    check = bearer(token) if token else None
    signed_in = RequireUser(refuse, check, frozenset(), frozenset())
    router = Router([*page_routes(), Mount("", signed_in)], redirect_slashes=False)
    secured = check is not None
    return RequestGuard(router, host_names(hosts, secured=secured), origin_names(()), secured)
