"""Where HTTP meets the SDK: the card, and the calls of both bindings."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from email.utils import formatdate
from importlib.metadata import version
from typing import Any
from urllib.parse import quote, unquote

import msgspec
from a2a.server.jsonrpc_models import JSONParseError
from a2a.server.request_handlers.response_helpers import agent_card_to_dict, build_error_response
from a2a.server.routes import create_jsonrpc_routes, create_rest_routes
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from a2a.utils.error_handlers import build_rest_error_payload
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidRequestError
from google.protobuf.json_format import MessageToDict
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Match, Route

from retinue.kernel import SIGNATURES, digest
from retinue.server.a2a.handler import TaskHandler
from retinue.server.errors import Json, NotFound
from retinue.server.guard import MAX_SDK_PARTS, path_param, read_body, view_of
from retinue.server.service import RunService
from retinue.server.sse import EventStream, frame

CACHE = "max-age=300"
VERSION = version("retinue")
LOADED = formatdate(usegmt=True)  # A card changes only with the code that the process has loaded.


async def card(service: RunService, request: Request) -> Response:
    """The card of the root that the path names, or else of the first."""
    first = next(iter(service.roots.dispatchers), "")
    name = path_param(request, "agent") if request.path_params else first
    # Anyone may ask, so the others are not listed, and a user's own agent has no card.
    if not (
        name in service.roots.dispatchers or (service.roots.pooled(name) and not service.many_users)
    ):
        raise NotFound(f"No agent {name!r:.200} is served. /api/agents lists those that are.")
    origin = f"{request.scope['scheme']}://{request.headers['host']}"
    url = f"{origin}{quote(request.scope.get('root_path', ''))}/a2a/{quote(name, safe='')}"
    card = _describe(service, name, url)
    # A request that names no version may be from a 0.3 client, which needs that version's fields.
    is_old = request.headers.get("a2a-version", "0.3").startswith("0.")
    fields = agent_card_to_dict(card) if is_old else MessageToDict(card)
    headers = {"ETag": f'W/"{digest(fields, 16)}"', "Cache-Control": CACHE, "Vary": "A2A-Version"}
    headers["Last-Modified"] = LOADED
    if headers["ETag"].removeprefix("W/") in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Json(fields, headers=headers)


async def respond(service: RunService, request: Request) -> Response:
    """JSON-RPC at the agent's own URL, and HTTP+JSON below it."""
    name, operation = path_param(request, "agent"), ""
    if not (name in service.roots.dispatchers or service.roots.pooled(name)):
        escaped, _, operation = request.path_params["agent"].partition("/")
        name = unquote(escaped)
    handler = TaskHandler(service, service.roots.name_of(name, view_of(request)), view_of(request))
    routes = (
        create_rest_routes(handler)
        if operation
        else create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)
    )
    endpoint = _endpoint(routes, operation, request)
    body = await read_body(request, MAX_SDK_PARTS)
    try:  # The SDK's parser lets in NaN and half a surrogate pair, on which it later fails.
        msgspec.json.decode((body or b"{}") if operation else body)
    except (ValueError, RecursionError) as error:
        return _unreadable(request, str(error), is_rpc=not operation)
    response: Response = await endpoint(request)
    if isinstance(response, EventSourceResponse):
        # The SDK's own response would drop its client at SIGTERM, and never a stalled one.
        return EventStream(_frames(response.body_iterator, handler))
    handler.raise_for_status()
    return response


def _endpoint(routes: Sequence[BaseRoute], operation: str, request: Request) -> Any:
    """The SDK's function for the request, whose path parameters become that function's."""
    scope = {"type": "http", "method": request.method, "path": f"/{operation}"}
    for route in routes:
        match, found = route.matches(scope)
        if match is Match.FULL and isinstance(route, Route):
            given = found["path_params"]
            request.scope["path_params"] = {key: unquote(value) for key, value in given.items()}
            # A task's id has escapes of its own, and some clients put it in the path as it is.
            sent = request.scope.get("raw_path", b"").decode("latin-1")
            if as_it_is := re.search(
                r"/tasks/([^/:?]+:(?!cancel\b|subscribe\b)[^/:?]+)(:cancel|:subscribe)?/?(\?|$)",
                sent,
            ):
                request.scope["path_params"]["id"] = as_it_is[1]
            return route.endpoint
    raise NotFound("A2A has no such method and path. Post JSON-RPC to the URL in the agent's card.")


def _unreadable(request: Request, reason: str, *, is_rpc: bool) -> Response:
    error: Any = JSONParseError(message=reason) if is_rpc else InvalidRequestError(reason)
    if "json" not in request.headers.get("content-type", "json").lower():
        error = ContentTypeNotSupportedError("The body is not JSON. Send application/json.")
    if is_rpc:
        return Json(build_error_response(None, error))
    payload = build_rest_error_payload(error)
    return Json(payload, payload["error"]["code"])


def _describe(service: RunService, name: str, url: str) -> AgentCard:
    description = service.roots.agent(name).description or f"The agent {name}"
    skill = AgentSkill(id=name, name=name, description=description, tags=["agent"])
    card = AgentCard(
        name=name,
        description=description,
        version=VERSION,
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding=binding, protocol_version=number)
            for binding, number in (("JSONRPC", "1.0"), ("HTTP+JSON", "1.0"), ("JSONRPC", "0.3"))
        ],
        capabilities=AgentCapabilities(streaming=True, push_notifications=False),
        default_input_modes=["text/plain", "application/json", *SIGNATURES, "*/*"],
        default_output_modes=["text/plain", "application/json", "*/*"],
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
            fields = event if isinstance(event, dict) else vars(event)  # As each binding has it.
            data = msgspec.json.decode(fields["data"])
            result = data.get("result", data)
            if result.get("kind") == "status-update":  # In 0.3 a pause is `final` too.
                result["final"] = result["status"]["state"] != "working"
            yield frame(data, event=fields.get("event") or "")
            update = result.get("artifactUpdate", result)
            if update.get("append") and not update.get("lastChunk"):
                # The next deltas differ only in their text, and cost five times more in the SDK.
                while text := await handler.more_text():
                    update["artifact"]["parts"][0]["text"] = text
                    yield frame(data)
