"""The server's refusals, and the one form in which every error reaches a client."""

from __future__ import annotations

import logging
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from retinue.kernel import (
    Pending,
    RetinueError,
    RunCancelled,
    SessionError,
    SessionPaused,
    StateError,
    StoreError,
    UsageError,
    fix_surrogates,
    to_jsonable,
)

logger = logging.getLogger("retinue.server")

MAX_MESSAGE = 4000  # An error may quote the request, which can be far longer.


class Refusal(RetinueError):
    """A request that the server will not serve. The class's name is the error's `type`."""

    status: int
    headers: dict[str, str] = {}


class BadRequest(Refusal):
    status = 400


class Unauthorized(Refusal):
    status = 401
    headers = {"WWW-Authenticate": "Bearer"}


class Forbidden(Refusal):
    status = 403


class NotFound(Refusal):
    status = 404


class TooSlow(Refusal):
    status = 408
    headers = {"Connection": "close"}  # Or the next request would be read as the rest of the body.


class TooLarge(Refusal):
    status = 413


class KeyReused(Refusal):
    status = 422


class Overloaded(Refusal):
    status = 429
    headers = {"Retry-After": "1"}


class ShuttingDown(Refusal):
    status = 503
    headers = {"Retry-After": "1"}


class Problem(msgspec.Struct, omit_defaults=True):
    """`type` is for programs and `message` for people. SessionPaused also has `pending`."""

    type: str
    message: str
    pending: list[Pending] = []


class Error(msgspec.Struct):
    error: Problem


class ErrorEvent(Error, tag_field="kind", tag="error"):
    """The last event of a stream that the server could not finish."""


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (TypeError, ValueError):  # Such as half of a surrogate pair.
        return msgspec.json.encode(
            to_jsonable(msgspec.to_builtins(value, enc_hook=str), lenient=True)
        )


def status_of(error: Exception) -> int:
    if isinstance(error, Refusal):
        return error.status
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, UsageError | StateError):
        return 400
    if isinstance(error, SessionError | RunCancelled):
        return 409
    return 503 if isinstance(error, StoreError) else 500


def describe(error: Exception) -> Error:
    """What a client may know of `error`. The server's own faults go to its log instead."""
    if isinstance(error, HTTPException):
        return Error(Problem(HTTPStatus(error.status_code).phrase.replace(" ", ""), error.detail))
    if isinstance(error, StoreError):
        logger.error("%s", error)
        text = "The sessions' store, or a worker, is out of reach. The server's log says how."
        return Error(Problem("StoreError", text))
    if status_of(error) == 500:
        logger.error("A request failed.", exc_info=error)
        return Error(Problem("ServerError", "The server failed. Its log has the reason."))
    pending = error.pending if isinstance(error, SessionPaused) else []
    return Error(Problem(type(error).__name__, fix_surrogates(str(error))[:MAX_MESSAGE], pending))


def response_for(error: Exception) -> Response:
    headers = error.headers if isinstance(error, Refusal | HTTPException) else None
    return Json(describe(error), status_of(error), headers)


async def on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        error.detail = (
            f"There is no {request.method} {request.scope['path']!r:.200}. "
            "/api/openapi.json lists the routes."
        )
    return response_for(error)
