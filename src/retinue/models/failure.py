"""What a provider's error means: whether to try again, when, and what to tell the user."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

# Few providers have a code for it, so these are their words.
_OVERFLOW = re.compile(
    r"context[_ ](length|size|window|limit)|(prompt|input) is too long|maximum prompt length"
    r"|input token count.{0,40}exceeds|reduce the length of the messages|range of input length"
    r"|exceeded model token limit|input tokens exceed|request_too_large",
    re.I,
)
# Waiting cures none of these, whatever status they come with.
_LASTING = {
    r"insufficient[_ ](quota|balance|credits)|arrearage|perday|per day|billing_(error|hard_limit)"
    r"|credit balance|credits are depleted|spend(ing)?[_ ](cap|limit)|api usage limits": (
        "The account is out of credit or over its quota: check its billing and limits."
    ),
    r"jinja|chat[_ ]template|roles must alternate": (
        "The server's chat template refused the conversation: use a model and a template that"
        " support system messages and tools."
    ),
    r"image input is not supported|support image input|not a multimodal model": (
        "This model cannot read images: choose one that can, or send text."
    ),
}
# Inside a stream there is no status to say that the request itself is at fault.
_REQUEST_FAULT = re.compile(
    r"invalid_(request|prompt|image)|_policy|(authentication|permission|not_found)_error"
)


class Failure(Exception):
    """One attempt went wrong. The transport tries again, or turns this into a `ModelError`.

    `fact` completes the sentence "The model ...". `detail` is text from outside, which may hold a
    key and is shown only once redacted. `wait` is the delay that the provider asked for.
    `malformed` means that the provider rejected its own model's tool call, and `overflow` that
    the request is too long for the model.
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
        overflow: bool = False,
    ) -> None:
        super().__init__(fact)
        self.fact = fact
        self.detail = detail
        self.fix = fix
        self.status = status
        self.retry = retry
        self.wait = wait
        self.malformed = malformed
        self.overflow = overflow


def unfinished(began: bool, last: bytes) -> Failure:
    """A stream ended without its end mark. If no reply `began`, its `last` event may say why."""
    if began:
        return Failure("ended its stream in the middle of the reply", retry=True)
    return Failure("sent no reply", last.decode(errors="replace"), retry=True)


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
        retry = not _REQUEST_FAULT.search(text)
    if "x-should-retry" in headers:
        retry = headers["x-should-retry"] == "true"
    fix = next((fix for sign, fix in _LASTING.items() if re.search(sign, text, re.I)), "")
    # A rate limit may speak of tokens too.
    overflow = not fix and status != 429 and bool(_OVERFLOW.search(text))
    return Failure(
        fact,
        headers.get("location") or _message(error) or text,
        fix=fix,
        status=status,
        retry=retry and not (fix or overflow),
        wait=_wait(headers, text),
        malformed=error.get("code") == "tool_use_failed",
        overflow=overflow,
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
