"""What a provider's error means: whether to try again, when, and what to tell the user."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

# Waiting cures none of these, whatever status they come with.
_LASTING = {
    r"insufficient[_ ](quota|balance|credits)|arrearage|perday|per day": (
        "The account is out of credit or over its quota: check its billing and limits."
    ),
    r"context[_ ](length|size|window)|prompt is too long": (
        "The request does not fit the model's context: send less history or shorter tool results,"
        " or use a model with a larger context."
    ),
    r"jinja|chat[_ ]template|roles must alternate": (
        "The server's chat template refused the conversation: use a model and a template that"
        " support system messages and tools."
    ),
}


class Failure(Exception):
    """One attempt went wrong. The transport tries again, or turns this into a `ModelError`.

    `fact` completes the sentence "The model ...". `detail` is text from outside, which may hold a
    key and is shown only once redacted. `wait` is the delay that the provider asked for.
    `malformed` means that the provider rejected its own model's tool call.
    """

    def __init__(
        self,
        fact: str,
        detail: str = "",
        *,
        fix: str = "",
        status: int | None = None,
        retry: bool = False,
        wait: float | None = None,
        malformed: bool = False,
    ) -> None:
        super().__init__(fact)
        self.fact = fact
        self.detail = detail
        self.fix = fix
        self.status = status
        self.retry = retry
        self.wait = wait
        self.malformed = malformed


def reported(
    body: bytes, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Failure:
    """Read an error body. With no `status`, it came inside a stream that had begun well."""
    headers = headers or {}
    text = body.decode(errors="replace")
    error = _unwrap(text)
    fact = f"answered HTTP {status}" if status else "reported an error"
    codes = (status, error.get("status_code"), error.get("code"))
    status = next((code for code in codes if isinstance(code, int) and 300 <= code < 600), None)
    if status:
        retry = status in (408, 409, 429) or (status >= 500 and status != 501)
    else:
        retry = "invalid_request" not in text
    if "x-should-retry" in headers:
        retry = headers["x-should-retry"] == "true"
    fix = next((fix for sign, fix in _LASTING.items() if re.search(sign, text, re.I)), "")
    return Failure(
        fact,
        headers.get("location") or _message(error) or text,
        fix=fix,
        status=status,
        retry=retry and not fix,
        wait=_wait(headers, text),
        malformed=error.get("code") == "tool_use_failed",
    )


def _unwrap(text: str) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return {}
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict):
        value = value.get("error") or value
    return value if isinstance(value, dict) else {"message": value}


def _message(error: dict[str, Any]) -> str:
    message = error.get("message") or error.get("error_message") or error.get("detail") or ""
    # OpenRouter says only "Provider returned error", and keeps the reason here.
    metadata = error.get("metadata")
    upstream = metadata.get("raw") if isinstance(metadata, dict) else None
    return f"{message} ({upstream})" if upstream else str(message)


def _wait(headers: Mapping[str, str], text: str) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "")):
            return float(headers[name]) * unit
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    in_body = re.search(r'"retryDelay":\s*"(\d+(?:\.\d+)?)s"', text)
    return float(in_body[1]) if in_body else None
