"""Where a server is and for whom, and how to speak of it without giving a secret away."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from msgspec import Struct

from retinue._util.masking import host_of, redact, url_secrets
from retinue.kernel import RetinueError, UsageError

Pairs = tuple[tuple[str, str], ...]
MIN_SECRET = 8  # Masking a shorter value, such as "true", would garble a message.


class McpError(RetinueError):
    """A server could not be used, or refused a request."""


class Stale(McpError):
    """The connection had ended before the request, which a new one may therefore carry."""


class Lost(McpError):
    """The request may have arrived, and no answer came."""


class Endpoint(Struct, frozen=True, kw_only=True):
    """Requests share a connection only if their endpoints are equal."""

    name: str
    owner: object
    connect_timeout: float
    command: tuple[str, ...] = ()
    env: Pairs = ()
    cwd: str | None = None
    url: str = ""
    headers: Pairs = ()
    user: str | None = None

    def __repr__(self) -> str:
        place = host_of(urlsplit(self.url)) if self.url else os.path.basename(self.command[0])
        return f"The MCP server {self.name!r} ({place})"

    def explain(self, fact: str, detail: str = "", fix: str = "") -> str:
        """An error's message. `detail` is text from outside, which may echo a secret."""
        detail = redact(detail, self._secrets()).rstrip(".")
        return f"{self} {fact}{detail and ': '}{detail}. {fix}".rstrip()

    def mask(self, text: str) -> str:
        """`text`, whole but for the secrets."""
        for secret in sorted(self._secrets(), key=len, reverse=True):
            if len(secret) >= MIN_SECRET:
                text = text.replace(secret, "***")
        return text

    def _secrets(self) -> list[str]:
        return [
            *url_secrets(urlsplit(self.url)),
            *(value for _, value in self.env if len(value) >= MIN_SECRET),
            *(re.sub(r"(?i)^(bearer|basic|token) +", "", value) for _, value in self.headers),
        ]


def require_sdk(user: str) -> None:
    try:
        from mcp import Client  # noqa: F401  Version 1 has none.
    except ImportError as error:
        raise UsageError(
            f"{user} needs version 2 of the mcp SDK. "
            "In Retinue's checkout, run: pip install '.[mcp]'"
        ) from error


def as_command(name: str, command: object) -> tuple[str, ...]:
    words = command if isinstance(command, Sequence) and not isinstance(command, str) else ()
    if not (words and all(isinstance(word, str | os.PathLike) for word in words)):
        raise UsageError(
            f"The command of {name!r} must be a list of the program and its arguments, such as "
            "['python', 'server.py']. No shell reads it."
        )
    return tuple(map(os.fspath, words))


def as_env(name: str, env: object) -> Pairs:
    if not isinstance(env, Mapping):
        raise UsageError(f"The env of {name!r} must be a dict of names and values.")
    for variable, value in env.items():
        if not (isinstance(variable, str) and isinstance(value, str)):
            raise UsageError(f"In the env of {name!r}, {variable!r} is not text. Is it set?")
    return tuple(env.items())


def as_headers(name: str, headers: object) -> Pairs:
    if not isinstance(headers, Mapping):
        raise UsageError(f"The headers of {name!r} must be a dict of names and values.")
    for header, value in headers.items():
        if not (isinstance(header, str) and re.fullmatch(r"[!-9;-~]+", header)):
            raise UsageError(f"A header of {name!r} has a name that HTTP does not allow.")
        if not (isinstance(value, str) and re.fullmatch(r"[ -~]*", value)):
            raise UsageError(f"The {header!r} header of {name!r} is not one line of ASCII.")
    return tuple(sorted((header.lower(), value.strip()) for header, value in headers.items()))
