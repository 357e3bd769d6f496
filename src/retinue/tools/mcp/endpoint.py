"""Where a server is, what it says of a tool, and how a request to it can fail."""

from __future__ import annotations

import os
from typing import Any

from msgspec import Struct

from retinue._util.endpoint import HttpEndpoint
from retinue._util.masking import redact
from retinue.kernel import RetinueError

MAX_ANSWER = 64 * 2**20  # The SDK's own limit is too small for a photograph.
MIN_SECRET = 8  # Masking a shorter value, such as "true", would garble a message.


class McpError(RetinueError):
    """A server could not be used, or refused a request before any tool could run."""


class NotSent(McpError):
    """The connection had ended before the request, which a new one may therefore carry."""


class NoResult(RetinueError):
    """The request may have been carried out, and its answer is an error or cannot be read."""


class ConnectionLost(NoResult):
    """The request may have been carried out, and no answer came."""


class ListedTool(Struct, frozen=True, omit_defaults=True):
    """What a server says of a tool."""

    name: str
    description: str
    parameters: dict[str, Any]
    read_only: bool = False
    idempotent: bool = False


class McpListing(Struct, frozen=True, omit_defaults=True):
    """What a server offers, as the journal stores it."""

    tools: list[ListedTool]
    instructions: str = ""


class McpEndpoint(Struct, frozen=True, kw_only=True):
    """Requests share a connection only if their endpoints are equal. Any of `owners` closes it."""

    name: str
    owners: tuple[object, ...]
    connect_timeout: float
    command: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    cwd: str | None = None
    http: HttpEndpoint | None = None

    def __repr__(self) -> str:
        place = self.http.url.netloc if self.http else os.path.basename(self.command[0])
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
        if self.http:
            return list(self.http.secrets)
        return [value for _, value in self.env if len(value) >= MIN_SECRET]
