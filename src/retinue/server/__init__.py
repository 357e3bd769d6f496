"""Agents over HTTP: a JSON API, A2A, AG-UI and the Studio, as one ASGI app."""

from retinue.kernel import UsageError

try:
    import starlette  # noqa: F401
    import uvicorn  # noqa: F401
except ImportError as error:
    raise UsageError(
        "Serving agents needs Starlette and uvicorn. "
        "In Retinue's checkout, run: pip install '.[server]'"
    ) from error

from retinue.server.app import App, create_app

__all__ = ["App", "create_app"]
