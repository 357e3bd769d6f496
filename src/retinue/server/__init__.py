"""Agents over HTTP: a JSON API, A2A, AG-UI and the Studio, as one ASGI app."""

from retinue._util.extras import needs_extra

with needs_extra("server", "Serving agents"):
    import starlette  # noqa: F401
    import uvicorn  # noqa: F401

from retinue.server.app import App, create_app
from retinue.server.users import User

__all__ = ["App", "User", "create_app"]
