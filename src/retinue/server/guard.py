"""What every request passes before it reaches a route: where from, who, where to, how much."""

from __future__ import annotations

import asyncio
import hmac
import inspect
import ipaddress
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from urllib.parse import unquote

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from retinue.kernel import MAX_PARTS, UsageError
from retinue.server.errors import Forbidden, TooLarge, TooSlow, Unauthorized, response_for
from retinue.server.users import ONLY_USER, User, UserView

Authenticate = Callable[[Request], "str | User | Awaitable[str | User | None] | None"]

VIEW = "retinue.view"  # The key of the user's view in a request's scope.
MAX_BODY = 16 << 20
MAX_SDK_PARTS = 50_000  # A part costs protobuf and pydantic many times what it costs as JSON.
BODY_SECONDS = 120.0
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


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def bearer(token: str) -> Authenticate:
    """An `authenticate` that admits the holder of `token` as the one user."""
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
        raise UsageError(
            "The token (RETINUE_TOKEN) cannot be sent in a header. Use ASCII with no spaces."
        )

    def authenticate(request: Request) -> User:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), expected):
            return ONLY_USER
        fact = "The token is wrong." if given else "This server needs a token."
        raise Unauthorized(f"{fact} Send its RETINUE_TOKEN as 'Authorization: Bearer TOKEN'.")

    expected = token.encode()
    return authenticate


def host_names(given: Iterable[str], *, secured: bool) -> frozenset[str]:
    names = set()
    for host in [given] if isinstance(given, str) else given:
        if not (name := host if host == "*" else _name(str(host))):
            raise UsageError(f"{host!r} is no host. Give a name, such as agents.example.com, or *.")
        if not (secured or is_loopback(name)):
            raise UsageError(
                f"Anyone who reaches the host {name!r} could run your agents and read their "
                "sessions. Set RETINUE_TOKEN, or pass token= or authenticate= to create_app."
            )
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


@dataclass
class RequestGuard:
    """Checks each request's source, adds the security headers, and turns errors into responses.

    Unless requests need credentials (`secured`), only this machine is served.
    """

    app: ASGIApp
    hosts: frozenset[str]
    origins: frozenset[str]
    secured: bool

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
            # Starlette would refuse this too, but in plain text and not as a JSON error.
            if int(Headers(scope=scope).get("content-length", 0)) > MAX_BODY:
                raise _too_large()
            await self.app(scope, receive, sending)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            await response_for(error)(scope, receive, sending)

    def _check_source(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = _name(host)
        if not (name and (is_loopback(name) or self.hosts & {name, "*"})):
            raise Forbidden(
                f"This server does not answer to the host {host!r:.100}. Reach it as localhost, or "
                "name the host with --allow-host (allow_hosts= in code)."
            )
        allowed = f"http://{host}", f"https://{host}", *self.origins
        if origin is not None and origin.lower() not in allowed:
            raise Forbidden(
                f"Pages from {origin!r:.100} may not use this server. If they should, name the "
                "origin with --allow-origin (allow_origins= in code)."
            )
        # A program can send any Host, so what counts here is the addresses.
        if not self.secured and (_is_outward(scope) or _is_relayed(headers)):
            raise Forbidden(
                "This server has no token, so it answers on loopback alone. "
                "Set RETINUE_TOKEN, or pass token= or authenticate= to create_app."
            )


@dataclass
class RequireUser:
    """Admits the requests that `authenticate` knows. Without one, there is only one user."""

    app: ASGIApp
    authenticate: Authenticate | None
    client_state: frozenset[str]
    client_tools: frozenset[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            found = self.authenticate(Request(scope)) if self.authenticate else ONLY_USER
            user = await found if inspect.isawaitable(found) else found
            if not user:
                raise Unauthorized("The request does not say who sent it. Sign in, and try again.")
            if not isinstance(user, str | User):  # The value may hold a secret, so is not quoted.
                raise TypeError("authenticate must return a user's id as text, a User, or None.")
            user = User(user) if isinstance(user, str) else user
        except UsageError as error:  # The fault is the server's, so a client must not read it.
            raise TypeError("authenticate did not give a valid user.") from error
        scope[VIEW] = UserView(user, self.client_state, self.client_tools)
        await self.app(scope, receive, send)


def view_of(request: Request) -> UserView:
    view: UserView = request.scope[VIEW]
    return view


def routing_path(scope: Scope) -> str:
    """The path with no slash at its end, and with "/" and "%" within a part still escaped.

    A server decodes the path before it is routed, which would split an id at its slash.
    """
    path, prefix = str(scope["path"]), str(scope.get("root_path", ""))
    prefix = prefix if path.startswith(prefix) else ""
    sent = (scope.get("raw_path") or b"").partition(b"?")[0].decode("latin-1")
    parts = [unquote(part) for part in sent.split("/")]
    if "/".join(parts) != path:  # Middleware has rewritten it.
        parts = path.split("/")
    rest = parts[prefix.count("/") + 1 :]
    if len(rest) > 1 and not rest[-1]:
        rest.pop()
    return "/".join([prefix, *(part.replace("%", "%25").replace("/", "%2F") for part in rest)])


def path_param(request: Request, name: str) -> str:
    return unquote(request.path_params[name])


async def read_body(request: Request, max_parts: int = MAX_PARTS) -> bytes:
    """The body, within its limits. Every route reads its body through this function."""
    try:
        async with asyncio.timeout(BODY_SECONDS):
            body = await request.body()
    except TimeoutError:
        raise TooSlow(f"The body did not arrive in {BODY_SECONDS:g} s. Send it again.") from None
    except HTTPException:  # Starlette raises it at the router's `max_body_size`.
        raise _too_large() from None
    check_parts(body, max_parts)
    return body


def check_parts(json: bytes, limit: int) -> None:
    at_most = json.count(b",") + json.count(b"[") + json.count(b"{") if len(json) > limit else 0
    if at_most > limit and _has_more_parts(json, limit):
        raise TooLarge(
            f"The body has more than {limit:,} parts: items of arrays and objects, at any depth. "
            "Send less at once, or send bulk data as one string."
        )


def _has_more_parts(json: bytes, limit: int) -> bool:
    """Count without decoding, since a decoded part takes dozens of times the memory of its text."""
    json = json.replace(b"\\\\", b"").replace(b'\\"', b"")
    if json.count(b'"') > 4 * limit:  # A part has at most two strings: its key and its value.
        return True
    bare = b"0".join(json.split(b'"')[::2]).translate(None, b" \t\r\n")
    filled = bare.count(b"[") + bare.count(b"{") - bare.count(b"[]") - bare.count(b"{}")
    return bare.count(b",") + filled > limit


def _too_large() -> TooLarge:
    return TooLarge(f"The body is over the limit of {MAX_BODY >> 20} MiB. Send less at once.")


def _name(host: str) -> str:
    """The name in a Host header, without its port, or "" if the header is malformed."""
    found = _HOST.fullmatch(host.lower())
    return (found[1] or found[2]).removesuffix(".") if found else ""


def _is_relayed(headers: Headers) -> bool:
    """Whether a proxy says that the request came from another machine. Some add the port."""
    listed = ",".join([*headers.getlist("x-forwarded-for"), *headers.getlist("x-real-ip")])
    senders = filter(None, listed.replace(" ", "").split(","))
    return not all(is_loopback(sender) or is_loopback(_name(sender)) for sender in senders)


def _is_outward(scope: Scope) -> bool:
    address = (scope.get("server") or [""])[0]
    try:
        ipaddress.ip_address(address)
    except ValueError:  # A Unix socket, or a client that calls the app in its own process.
        return False
    return not is_loopback(address)
