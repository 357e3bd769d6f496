"""Where a remote agent is, and how to speak of it without giving its credentials away."""

from __future__ import annotations

import re
from collections.abc import Mapping

from retinue._util.endpoint import parse_url
from retinue._util.masking import basic_token, host_of, redact, url_secrets
from retinue.kernel import RetinueError, UsageError

CARD_PATH = "/.well-known/agent-card.json"


class RemoteError(RetinueError):
    """A remote agent gave no answer. The message names the agent and its URL."""


class NotSent(RemoteError):
    """The remote surely did not take the message, so it is safe to send it again."""


class Address:
    """`url` holds no login: that has moved into `headers`, whose every value is a secret."""

    def __init__(self, name: str, url: str, headers: Mapping[str, str]) -> None:
        setting = f"The agent_base_url of {name!r}"
        parts = parse_url(url if isinstance(url, str) else "", setting)
        if parts.query:
            # The HTTP client logs the URL of every request.
            raise UsageError(f"{setting} has a query. Leave it out, and give any key in headers=.")
        if not isinstance(headers, Mapping):
            raise UsageError(f"The headers of {name!r} must be a dict of names and values.")
        path = parts.path.rstrip("/").removesuffix(CARD_PATH)
        self.name = name
        self.url = f"{parts.scheme}://{host_of(parts)}{path}"
        self.headers: dict[str, str] = {}
        self._secrets = list(url_secrets(parts))
        if parts.username is not None:
            self.headers["authorization"] = f"Basic {basic_token(parts)}"
        for header, value in headers.items():
            if not (isinstance(header, str) and re.fullmatch(r"[!-9;-~]+", header)):
                raise UsageError(f"A header of {name!r} has a name that HTTP does not allow.")
            if not (isinstance(value, str) and re.fullmatch(r"[ -~]*", value)):
                raise UsageError(f"The {header!r} header of {name!r} is not one line of ASCII.")
            self.headers[header.lower()] = value.strip()
            self._secrets.append(re.sub(r"(?i)^(bearer|basic|token) +", "", value.strip()))

    def __str__(self) -> str:
        # The origin stays readable even if a header, such as Host, repeats it.
        *origin, path = f"{self.url}/".split("/", 3)
        return "/".join([*origin, redact(path, self._secrets)]).removesuffix("/")

    def explain(self, fact: str, detail: str = "") -> str:
        """An error's message. `detail` is text from outside, which may echo a secret."""
        detail = redact(detail, self._secrets)
        start = f"Remote agent {self.name!r} at {self} {fact}"
        return f"{start}: {detail}" if detail else f"{start}."
