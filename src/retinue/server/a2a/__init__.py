"""A2A 1.0 and 0.3 over JSON-RPC. Each root has a card and an endpoint."""

from __future__ import annotations

import asyncio
import warnings
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from retinue.agents.remote.address import CARD_PATH
from retinue.kernel import UsageError
from retinue.server.guard import public
from retinue.server.hub import Hub

if TYPE_CHECKING:
    from retinue.server.a2a.endpoint import Endpoint


def routes(hub: Hub) -> list[BaseRoute]:
    loaded: list[Endpoint] = []

    async def endpoint() -> Endpoint:
        if not loaded:  # The SDK is slow to import, and many servers never need it.
            loaded.append(await asyncio.to_thread(_load, hub))
        return loaded[0]

    async def card(request: Request) -> Response:
        return await (await endpoint()).card(request)

    async def call(request: Request) -> Response:
        return await (await endpoint()).call(request)

    # A card is public, since it is what tells a client to send a token.
    return [
        public(Route(CARD_PATH, card)),
        public(Route("/a2a/{agent:path}" + CARD_PATH, card)),
        Route("/a2a/{agent:path}", call, methods=["POST"]),
    ]


def _load(hub: Hub) -> Endpoint:
    # The SDK says this of its own default on import, which would fail a request under `-W error`.
    warnings.filterwarnings("ignore", "Legacy A2A tracing", DeprecationWarning)
    try:
        from retinue.server.a2a.endpoint import Endpoint
    except ImportError as error:
        raise UsageError(
            "Serving A2A needs a2a-sdk. In Retinue's checkout, run: pip install '.[server]'"
        ) from error
    return Endpoint(hub)
