"""Where HTTP meets the SDK: the card, and the JSON-RPC calls."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

import msgspec
from a2a.server.jsonrpc_models import JSONParseError
from a2a.server.request_handlers.response_helpers import build_error_response
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response

from retinue.kernel import SIGNATURES, BaseAgent
from retinue.server.a2a.handler import TaskHandler
from retinue.server.errors import Json, NotFound
from retinue.server.guard import MAX_SDK_PARTS, read_body, view_of
from retinue.server.service import RunService
from retinue.server.sse import EventStream, frame

CACHE = "max-age=300"
VERSION = version("retinue")


async def card(service: RunService, request: Request) -> Response:
    """The card of the root that the path names, or else of the first."""
    name = request.path_params.get("agent", next(iter(service.dispatchers)))
    if name not in service.dispatchers:  # Anyone may ask, so the others are not listed.
        raise NotFound(f"No agent {name!r:.200} is served. /api/agents lists those that are.")
    origin = f"{request.scope['scheme']}://{request.headers['host']}"
    url = f"{origin}{quote(request.scope.get('root_path', ''))}/a2a/{quote(name, safe='')}"
    card = _describe(service, service.root(name).agent, url)
    (route,) = create_agent_card_routes(card, cache_control=CACHE)
    response: Response = await route.endpoint(request)
    return response


async def respond(service: RunService, request: Request) -> Response:
    name = service.root(request.path_params["agent"]).agent.name
    body = await read_body(request, MAX_SDK_PARTS)
    try:  # The SDK's parser lets in NaN and half a surrogate pair, on which it later fails.
        msgspec.json.decode(body)
    except (ValueError, RecursionError) as error:
        return Json(build_error_response(None, JSONParseError(message=str(error))))
    handler = TaskHandler(service, name, view_of(request))
    (route,) = create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)
    response: Response = await route.endpoint(request)
    if isinstance(response, EventSourceResponse):
        # The SDK's own response would drop its client at SIGTERM, and never a stalled one.
        return EventStream(_frames(response.body_iterator, handler))
    handler.raise_for_status()
    return response


def _describe(service: RunService, agent: BaseAgent, url: str) -> AgentCard:
    description = agent.description or f"The agent {agent.name}"
    skill = AgentSkill(id=agent.name, name=agent.name, description=description, tags=["agent"])
    card = AgentCard(
        name=agent.name,
        description=description,
        version=VERSION,
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=number)
            for number in ("1.0", "0.3")
        ],
        capabilities=AgentCapabilities(streaming=True, push_notifications=False),
        default_input_modes=["text/plain", "application/json", *SIGNATURES, "*/*"],
        default_output_modes=["text/plain"],
        skills=[skill],
    )
    if service.secured and not service.many_users:  # An app's own scheme is unknown here.
        card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.add().schemes["bearer"].SetInParent()
    return card


async def _frames(events: Any, handler: TaskHandler) -> AsyncGenerator[bytes]:
    async with aclosing(handler), aclosing(events):
        async for event in events:
            handler.raise_for_status()
            data = msgspec.json.decode(event["data"])
            result = data.get("result", {})
            if result.get("kind") == "status-update":  # In 0.3 a pause is `final` too.
                result["final"] = result["status"]["state"] != "working"
            yield frame(data, event=event.get("event", ""))
