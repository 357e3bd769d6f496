"""Where a remote agent is, and how to speak of it without giving its credentials away."""

from __future__ import annotations

from collections.abc import Mapping

from retinue._util.endpoint import HttpEndpoint, parse_url
from retinue.kernel import RetinueError, ToolError, UsageError

CARD_PATH = "/.well-known/agent-card.json"


class RemoteError(RetinueError):
    """A remote agent gave no answer. The message names the agent and its URL."""

    code = "remote_error"


class MessageNotSent(ToolError):
    """The remote surely did not take the message. As a `ToolError`, this leaves no doubt."""


class RemoteAddress:
    """`url` holds no login: that has moved into `headers`, whose every value is a secret."""

    def __init__(self, name: str, url: str, headers: Mapping[str, str]) -> None:
        setting = f"The agent_base_url of {name!r}"
        parts = parse_url(url, setting)
        if parts.query:  # The HTTP client logs the URL of every request.
            raise UsageError(f"{setting} has a query. Leave it out, and give any key in headers=.")
        parts = parts._replace(path=parts.path.rstrip("/").removesuffix(CARD_PATH))
        self.name = name
        self.endpoint = HttpEndpoint.of(parts, headers, repr(name)).keep_secret()
        self.url = self.endpoint.url.geturl()
        self.headers = dict(self.endpoint.headers)

    def explain(self, fact: str, detail: str = "") -> str:
        """An error's message. `detail` is text from outside, which may echo a secret."""
        detail = self.endpoint.redact(detail)
        start = f"Remote agent {self.name!r} at {self.endpoint} {fact}"
        return f"{start}: {detail}" if detail else f"{start}."
