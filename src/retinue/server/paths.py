"""Paths whose parts may hold any character, a slash included."""

from __future__ import annotations

from urllib.parse import unquote

from starlette.requests import Request
from starlette.types import Scope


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
