"""One table of operations gives both the routes and their OpenAPI document."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from http import HTTPStatus
from importlib.metadata import version
from typing import Any, get_type_hints

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from retinue.server.api.types import Id
from retinue.server.errors import BadRequest, Error, ErrorEvent, Json
from retinue.server.guard import path_param, read_body, view_of
from retinue.server.service import RunService
from retinue.server.users import UserView

HEADERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Idempotency-Key": (
        "Makes a retry safe: for the session's life, the same key and message get the same run.",
        {"type": "string", "minLength": 1, "maxLength": 256},
    ),
    "Last-Event-ID": (
        "The `seq` of the last stored event that was received.",
        {"type": "string", "pattern": "^[0-9]{0,16}$"},
    ),
}


@dataclass
class ApiCall:
    service: RunService
    request: Request

    @property
    def view(self) -> UserView:
        return view_of(self.request)

    @property
    def session_id(self) -> str:
        return path_param(self.request, "session_id")

    def last_event_id(self) -> int | None:
        given = self.request.headers.get("last-event-id", "")
        if not re.fullmatch(r"[0-9]{0,16}", given):
            raise BadRequest(f"Last-Event-ID is {given!r:.40}. Give the id of an event: a number.")
        return int(given) if given else None


@dataclass
class ApiRoute:
    """`handler` takes an `ApiCall`, then a `query` or a `body`. `gives` has a type per status."""

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    gives: Mapping[int, Any]
    events: Any
    headers: Sequence[str]

    def __post_init__(self) -> None:
        hints = get_type_hints(self.handler)
        self.query, self.body = hints.get("query"), hints.get("body")


def _decode(content: bytes, shape: type) -> Any:
    """A body as JSON, whatever its Content-Type: it is the check of Origin that stops forms."""
    try:
        return msgspec.json.decode(content or b"{}", type=shape)
    except msgspec.ValidationError as error:
        raise BadRequest(f"The body does not fit: {error}. See /api/openapi.json.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"The body is not JSON in UTF-8 ({error}). Check its quotes.") from None
    except RecursionError:
        raise BadRequest("The body is nested too deep. A value may have 100 levels.") from None


def as_routes(operations: Sequence[ApiRoute], service: RunService) -> list[Route]:
    paths: dict[str, dict[str, ApiRoute]] = {}
    for operation in operations:
        paths.setdefault(operation.path, {})[operation.method] = operation
    described = cache(partial(_document, operations, service.secured))

    async def openapi(request: Request) -> Response:
        return Json({**described(), "servers": [{"url": request.scope.get("root_path") or "/"}]})

    return [
        *(Route(path, partial(_serve, service, ops), methods=ops) for path, ops in paths.items()),
        Route("/api/openapi.json", openapi),
    ]


async def _serve(
    service: RunService, operations: Mapping[str, ApiRoute], request: Request
) -> Response:
    operation = operations["GET" if request.method == "HEAD" else request.method]
    given: list[Any] = []
    if operation.query:
        try:
            given.append(msgspec.convert(dict(request.query_params), operation.query, strict=False))
        except msgspec.ValidationError as error:
            raise BadRequest(f"The query does not fit: {error}. See /api/openapi.json.") from None
    if operation.body:
        given.append(_decode(await read_body(request), operation.body))
    answer = await operation.handler(ApiCall(service, request), *given)
    return answer if isinstance(answer, Response) else Json(answer)


def _document(operations: Sequence[ApiRoute], secured: bool) -> dict[str, Any]:
    schemas: dict[str, Any] = {}

    def schema(shape: Any) -> dict[str, Any]:
        place = "#/components/schemas/{name}"
        (found,), parts = msgspec.json.schema_components([shape], ref_template=place)
        schemas.update(parts)
        return found

    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _describe(
            operation, schema
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Retinue", "version": version("retinue")},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"bearer": []}] if secured else [],
    }


def _describe(operation: ApiRoute, schema: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    def as_json(shape: Any) -> dict[str, Any]:
        if shape is bytes:
            return {"*/*": {}}
        return {"application/json": {"schema": schema(shape)}} if shape else {}

    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "schema": schema(Id)}
        for name in re.findall(r"{(\w+)}", operation.path)
    ]
    for field in msgspec.structs.fields(operation.query) if operation.query else ():
        shown = {**schema(field.type), "default": field.default}
        parameters.append({"name": field.name, "in": "query", "schema": shown})
    for name in operation.headers:
        about, shown = HEADERS[name]
        parameters.append({"name": name, "in": "header", "description": about, "schema": shown})
    responses: dict[str, Any] = {
        str(status): {"description": HTTPStatus(status).phrase, "content": as_json(shape)}
        for status, shape in operation.gives.items()
    }
    if operation.events:
        data = {
            "contentMediaType": "application/json",
            "contentSchema": schema(operation.events | ErrorEvent),
        }
        event = {"type": "object", "properties": {"data": {"type": "string", **data}}}
        responses["200"]["content"]["text/event-stream"] = {"schema": event}
    responses["4XX"] = {"description": "A refusal, with its reason.", "content": as_json(Error)}
    responses["503"] = {"description": "Try again later.", "content": as_json(Error)}
    described = {
        "operationId": operation.handler.__name__,
        "summary": operation.handler.__doc__,
        "parameters": parameters,
        "responses": responses,
    }
    if operation.body:
        required = any(field.required for field in msgspec.structs.fields(operation.body))
        described["requestBody"] = {"required": required, "content": as_json(operation.body)}
    return described
