"""The server's refusals, and the one form in which every error reaches a client."""

from __future__ import annotations

from http import HTTPStatus
from secrets import token_hex
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from retinue.kernel import (
    InboxFull,
    Pending,
    RetinueError,
    RunCancelled,
    SessionError,
    SessionPaused,
    StateConflict,
    StateError,
    StoreError,
    UsageError,
    fix_surrogates,
    get_logger,
    to_jsonable,
)

logger = get_logger("retinue.server")

MAX_MESSAGE = 4000  # An error may quote the request, which can be far longer.
IN_LOG = "The server's log has the reason, under the id {}"


class RequestError(RetinueError):
    """A request that the server will not serve. The class's name is the error's `type`."""

    status_code: int
    headers: dict[str, str] = {}


class BadRequest(RequestError):
    status_code = 400


class Unauthorized(RequestError):
    status_code = 401
    headers = {"WWW-Authenticate": "Bearer"}


class Forbidden(RequestError):
    status_code = 403


class NotFound(RequestError):
    status_code = 404


class TooSlow(RequestError):
    status_code = 408
    headers = {"Connection": "close"}  # The next request would read as the rest of this body.


class TooLarge(RequestError):
    status_code = 413


class KeyReused(RequestError):
    status_code = 422


class Overloaded(RequestError):
    status_code = 429
    headers = {"Retry-After": "1"}


class ShuttingDown(RequestError):
    status_code = 503
    headers = {"Retry-After": "1"}


class Problem(msgspec.Struct, omit_defaults=True):
    """`type` is for programs and `message` for people. SessionPaused also has `pending`.

    An error of the library, as opposed to one of HTTP, has the `code` that it has in Python.
    """

    type: str
    message: str
    code: str = ""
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
    except (TypeError, ValueError):  # Half of a surrogate pair, or a key that is None.
        return msgspec.json.encode(to_jsonable(value, lenient=True))


def status_of(error: Exception) -> int:
    if isinstance(error, RequestError | HTTPException):
        return error.status_code
    if isinstance(error, UsageError | StateError):
        return 400
    if isinstance(error, InboxFull):
        return 429
    if isinstance(error, SessionError | RunCancelled | StateConflict):
        return 409
    return 503 if isinstance(error, StoreError) else 500


def describe(error: Exception) -> Problem:
    """What a client may know of `error`. The server's own faults go to its log instead."""
    if isinstance(error, HTTPException):  # The router's 404 or 405.
        text = "There is no such method and path. /api/openapi.json lists the routes."
        return Problem(HTTPStatus(error.status_code).phrase.replace(" ", ""), text)
    if isinstance(error, StoreError):
        logger.error("The request %s failed: %s", id := token_hex(8), error)
        text = "The sessions' store, or a worker, is out of reach."
        return Problem("StoreError", f"{text} {IN_LOG.format(id)}", error.code)
    if not isinstance(error, RetinueError) or status_of(error) == 500:
        logger.error("The request %s failed.", id := token_hex(8), exc_info=error)
        return Problem("ServerError", f"The server failed. {IN_LOG.format(id)}")
    pending = error.pending if isinstance(error, SessionPaused) else []
    code = "" if isinstance(error, RequestError) else error.code
    return Problem(type(error).__name__, fix_surrogates(str(error))[:MAX_MESSAGE], code, pending)


def response_for(error: Exception) -> Response:
    headers = error.headers if isinstance(error, RequestError | HTTPException) else None
    return Json(Error(describe(error)), status_of(error), headers)
