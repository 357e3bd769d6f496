"""What every request passes before it reaches a route: where from, who, and how much."""

from __future__ import annotations

import asyncio
import hmac
import inspect
import ipaddress
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from retinue.kernel import UsageError
from retinue.server.errors import (
    Forbidden,
    Overloaded,
    TooLarge,
    TooSlow,
    Unauthorized,
    response_for,
)
from retinue.sessions.service import check_name

Authenticate = Callable[[Request], "str | Awaitable[str | None] | None"]
R = TypeVar("R", bound=BaseRoute)

USER = "retinue.user"  # The key, in a request's scope, of whom the guard let in.
MAX_BODY = 16 << 20
BODY_SECONDS = 120.0
LINGER_SECONDS = 10.0
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "font-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::\d{1,5})?", re.ASCII)


def public(route: R) -> R:
    """Mark a route that anyone may GET, with no token. It must hold nothing of any user's."""
    vars(route)["public"] = True
    return route


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def bearer(token: str) -> Authenticate:
    """Lets in whoever has `token`, as the one user."""
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
        raise UsageError(
            "The token (RETINUE_TOKEN) cannot be sent in a header. Use ASCII with no spaces."
        )

    def authenticate(request: Request) -> str:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), expected):
            return "user"
        fact = "The token is wrong." if given else "This server needs a token."
        raise Unauthorized(f"{fact} Send its RETINUE_TOKEN as 'Authorization: Bearer TOKEN'.")

    expected = token.encode()
    return authenticate


def host_names(given: Iterable[str]) -> frozenset[str]:
    names = set()
    for host in [given] if isinstance(given, str) else given:
        if not (name := host if host == "*" else _name(str(host))):
            raise UsageError(f"{host!r} is no host. Give a name, such as agents.example.com, or *.")
        names.add(name)
    return frozenset(names)


def origin_names(given: Iterable[str]) -> frozenset[str]:
    names = set()
    for origin in [given] if isinstance(given, str) else given:
        scheme, _, host = (name := str(origin).lower().removesuffix("/")).partition("://")
        if scheme not in ("http", "https") or not _name(host):
            raise UsageError(f"{origin!r} is no origin. Give one such as http://localhost:3000.")
        names.add(name)
    return frozenset(names)


class Guard:
    """Wraps `app`, whose routes are `routes`. With no `authenticate`, for this machine only."""

    def __init__(
        self,
        app: ASGIApp,
        routes: Sequence[BaseRoute],
        *,
        authenticate: Authenticate | None,
        hosts: frozenset[str],
        origins: frozenset[str],
        max_requests: int,
    ) -> None:
        self._app = app
        self._routes = routes
        self._authenticate = authenticate
        self._hosts = hosts
        self._origins = origins
        self._max_requests = max_requests
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def sending(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                message.setdefault("headers", [])
                headers = MutableHeaders(scope=message)
                for name, value in HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            self._check_source(scope)
            if not self._is_public(scope):
                scope[USER] = await self._user(scope)
            await self._serve(scope, receive, sending)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            await _refuse(response_for(error), scope, receive, sending)

    def _check_source(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = _name(host)
        if not (name and (is_loopback(name) or self._hosts & {name, "*"})):
            raise Forbidden(
                f"This server does not answer to the host {host!r:.100}. Reach it as localhost, or "
                "name the host with --allow-host (allow_hosts= in code)."
            )
        if origin is not None and origin.lower() not in (
            f"http://{host}",
            f"https://{host}",
            *self._origins,
        ):
            raise Forbidden(
                f"Pages from {origin!r:.100} may not use this server. If they should, name the "
                "origin with --allow-origin (allow_origins= in code)."
            )
        # A program can send any Host, so what counts here is the address that it reached.
        if self._authenticate is None and _is_outward(scope):
            raise Forbidden(
                "This server has no token, so it answers on loopback alone. "
                "Set RETINUE_TOKEN, or pass token= or authenticate= to create_app."
            )

    def _is_public(self, scope: Scope) -> bool:
        if scope["method"] in ("GET", "HEAD"):
            for route in self._routes:
                if route.matches(scope)[0] is Match.FULL:
                    return "public" in vars(route)
        return False

    async def _user(self, scope: Scope) -> str:
        if self._authenticate is None:
            return "user"
        found = self._authenticate(Request(scope))
        user = await found if inspect.isawaitable(found) else found
        if not user:
            raise Unauthorized("The request does not say who sent it. Sign in, and try again.")
        try:
            return check_name("user id", user)
        except UsageError:  # Not the client's fault, and what came back may hold a secret.
            raise TypeError("authenticate must return a user's id as text, or None.") from None

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._requests >= self._max_requests:
            raise Overloaded(
                f"The server has {self._requests:,} requests open, which is its limit. Try again."
            )
        self._requests += 1
        try:
            unread = [await _body(Request(scope, receive))]

            async def receiving() -> Message:
                return {"type": "http.request", "body": unread.pop()} if unread else await receive()

            await self._app(scope, receiving, send)
        finally:
            self._requests -= 1


def _name(host: str) -> str:
    """The name in a Host header, without its port. It is empty if the header is malformed."""
    found = _HOST.fullmatch(host.lower())
    return (found[1] or found[2]).removesuffix(".") if found else ""


def _is_outward(scope: Scope) -> bool:
    address = (scope.get("server") or [""])[0]
    try:
        ipaddress.ip_address(address)
    except ValueError:  # A Unix socket, or a client that calls the app in its own process.
        return False
    return not is_loopback(address)


async def _body(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    size = float(declared) if declared.isdecimal() else 0
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            more = size <= MAX_BODY
            while more:
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                body += message.get("body", b"")
                more = message.get("more_body", False) and len(body) <= MAX_BODY
    except TimeoutError:
        raise TooSlow(f"The body did not arrive in {BODY_SECONDS:g} s. Send it again.") from None
    if max(size, len(body)) > MAX_BODY:
        raise TooLarge(f"The body is over the limit of {MAX_BODY >> 20} MiB. Send less at once.")
    return bytes(body)


async def _refuse(response: Response, scope: Scope, receive: Receive, send: Send) -> None:
    """Answer at once. Closing on a client that is still sending would lose it the answer."""
    start = {"status": response.status_code, "headers": response.raw_headers}
    await send({"type": "http.response.start", **start})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    if response.status_code in (401, 403, 413, 429) and scope["method"] == "POST":
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while (await asyncio.wait_for(receive(), 1)).get("more_body"):
                    pass
    await send({"type": "http.response.body"})
