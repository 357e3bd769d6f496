"""A server's URL and the headers to send it, checked, with the secrets that they hold."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import SplitResult, parse_qsl, urlsplit

from retinue._util.masking import basic_token, host_of, redact, url_secrets
from retinue.kernel import UsageError, keep_secrets


def parse_url(text: object, setting: str) -> SplitResult:
    """Split an HTTP URL. The error names `setting` and not the URL, which may hold a key."""
    with suppress(ValueError):
        url = urlsplit(text.strip() if isinstance(text, str) else "")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    raise UsageError(f"{setting} is not an HTTP URL. Write it like http://localhost:8000.")


@dataclass(frozen=True, repr=False)
class HttpEndpoint:
    """Hashable, and safe to print. A login in the URL has moved to the headers."""

    url: SplitResult
    headers: tuple[tuple[str, str], ...]
    secrets: tuple[str, ...] = field(compare=False)

    @classmethod
    def of(cls, url: SplitResult, headers: object, owner: str) -> Self:
        """`owner` completes "The headers of ..." in an error."""
        if not isinstance(headers, Mapping):
            raise UsageError(f"The headers of {owner} must be a dict of names and values.")
        checked = {}
        for name, value in headers.items():
            if not (isinstance(name, str) and re.fullmatch(r"[!-9;-~]+", name)):
                raise UsageError(f"A header of {owner} has a name that HTTP does not allow.")
            if not (isinstance(value, str) and re.fullmatch(r"[ -~]*", value)):
                raise UsageError(
                    f"The {name!r} header of {owner} is not one line of ASCII."
                    " Check the key and the headers for a stray character."
                )
            checked[name.lower()] = value.strip()
        secrets = [
            re.sub(r"(?i)^(bearer|basic|token) +", "", value)
            for name, value in checked.items()
            if not name.endswith("-version")
        ]
        if url.username is not None:
            checked["authorization"] = f"Basic {basic_token(url)}"
        bare = url._replace(netloc=host_of(url), fragment="")
        return cls(bare, tuple(sorted(checked.items())), (*url_secrets(url), *secrets))

    def __repr__(self) -> str:
        # The origin stays readable even if a header, such as Host, repeats it.
        return f"{self.url.scheme}://{self.url.netloc}{self.redact(self.url.path)}"

    def keep_secret(self) -> Self:
        """Have its keys masked in all errors and tool results, for as long as it lives."""
        keep_secrets(self, [*self.headers, *parse_qsl(self.url.query)])
        return self

    def redact(self, text: str) -> str:
        """Text from the server, which may echo a secret, made fit for an error."""
        return redact(text, self.secrets)
