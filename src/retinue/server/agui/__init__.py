"""AG-UI. A thread is a session, and a pause is an interrupt."""

from __future__ import annotations

import asyncio
import sys
from importlib import import_module

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from retinue.kernel import UsageError
from retinue.server.hub import Hub


def routes(hub: Hub) -> list[BaseRoute]:
    async def run(request: Request) -> Response:
        try:  # Its types are slow to import, and many servers never need them.
            if "retinue.server.agui.endpoint" not in sys.modules:
                await asyncio.to_thread(import_module, "ag_ui.core")
            from retinue.server.agui.endpoint import respond
        except ImportError as error:
            raise UsageError(
                "Serving AG-UI needs ag-ui-protocol. "
                "In Retinue's checkout, run: pip install '.[server]'"
            ) from error
        return await respond(hub, request)

    return [Route(path, run, methods=["POST"]) for path in ("/agui", "/agui/{agent:path}")]
