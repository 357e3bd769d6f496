"""Keeps keys out of errors, events and logs."""

from __future__ import annotations

import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from urllib.parse import SplitResult, quote, unquote

MAX_QUOTE = 600


def redact(text: str, secrets: Iterable[str]) -> str:
    """Make text from outside fit to show: no secret, one printable line, and not too long."""
    forms = {
        form
        for secret in secrets
        for form in (secret, quote(secret, safe=""), secret.replace("/", r"\/"))
    }
    for form in sorted(forms, key=len, reverse=True):
        if len(form) >= 8:
            text = text.replace(form, "***")
        elif len(form) >= 4:
            # A stand-in such as "test" must not eat into other words.
            text = re.sub(rf"\b{re.escape(form)}\b", "***", text)
    for form in forms:
        if len(form) > 16:
            # A server may echo only the start of a key.
            text = re.sub(rf"{re.escape(form[:16])}[\w-]*", "***", text)
    # A URL's query is dropped whole, since it may come back in any encoding.
    text = re.sub(r"(https?://[^\s?]*)\?\S+", r"\1", text[: 20 * MAX_QUOTE])
    line = "".join(filter(str.isprintable, " ".join(text.split())))
    return line if len(line) <= MAX_QUOTE else f"{line[:MAX_QUOTE]}..."


def url_secrets(url: SplitResult) -> Iterator[str]:
    """Whatever in a URL may be a key: its login, its query's values and any token in its path."""
    values = [url.password or url.username or ""]
    values += [pair.partition("=")[2] for pair in url.query.split("&")]
    values += re.findall(r"[\w-]{24,}", url.path)
    for value in values:
        yield value
        yield unquote(value)
    if url.username is not None:
        yield basic_token(url)


def basic_token(url: SplitResult) -> str:
    return b64encode(unquote(f"{url.username}:{url.password or ''}").encode()).decode()


def host_of(url: SplitResult) -> str:
    """The host and port, without the login."""
    return url.netloc.rpartition("@")[2]
