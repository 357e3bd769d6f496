"""What a provider's error means: whether to try again, when, and what to tell the user."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from retinue.kernel import ContextOverflow, ModelError, ModelResponse, ReplyCutOff, Usage

T = TypeVar("T")
NO_USAGE = Usage()

# Few providers have a code for an overflow, so these are their words.
_OVERFLOW = re.compile(
    r"context[_ ](length|size|window|limit)|(prompt|input) is too long|maximum prompt length"
    r"|input token count.{0,40}exceeds|reduce the length of the messages|range of input length"
    r"|exceeded model token limit|input tokens exceed|request_too_large|string_above_max_length"
    r"|`inputs` (tokens \+|must have less)|prompt (too long|exceeds max)"
    r"|maximum allowed input length|token count of \d+ exceeds the limit",
    re.I,
)
# A request above the whole of a rate limit gets a 429, and only a shorter one can pass.
_ABOVE_THE_RATE = re.compile(r"request too large", re.I)
_BUSY = re.compile(r"overloaded|rate.?limit|too.many.requests|resource.exhausted|slow.down", re.I)
_WAIT_IN_TEXT = re.compile(
    r'(?:(?:try again|retry) (?:in|after)|"retryDelay":)[ "]*((?:\d+(?:\.\d+)? ?[hms][a-z]* ?)+)',
    re.I,
)
# Waiting cures none of these, whatever status they come with: each has its true one, and a fix.
_LASTING = {
    r"insufficient[_ ](quota|balance|credits)|arrearage|perday|per day|billing_(error|hard_limit)"
    r"|credit balance|credits are depleted|spend(ing)?[_ ](cap|limit)|api usage limits": (
        402,
        "The account is out of credit or over its quota: check its billing and limits.",
    ),
    r"api key not valid|api_key_invalid|invalid_api_key|authentication_error": (401, ""),
    r"data_residency_mismatch": (403, "Use the URL of the region that your project is in."),
    r"use /v1/responses|only supported in v1/responses": (
        404,
        "This model needs the Responses API: write openai-responses:NAME, or use"
        " OpenAIResponsesModel.",
    ),
    r'"content_filter"|content management policy': (
        400,
        "The provider's content filter refused the prompt: reword it, or change the filter.",
    ),
    r"jinja|chat[_ ]template|roles must alternate": (
        None,
        "The server's chat template refused the conversation: use a model and a template that"
        " support system messages and tools.",
    ),
    r"image input is not supported|support image input|not a multimodal model": (400, ""),
}
# An error inside a stream has no status, so its type or code stands for one.
_STATUS_IN_STREAM = {
    r"permission_error": 403,
    r"not_found_error": 404,
    r"invalid_(request|prompt|image|base64|argument)|bad_?request|_policy|unsupported_image"
    r"|image_(file_)?(too_|not_found)|image_parse_error|empty_image|download_image"
    r"|validation error": 400,
}


@dataclass(eq=False, repr=False)
class AttemptFailed(Exception):
    """One attempt went wrong. Unless another succeeds, the user gets an error of class `kind`.

    `fact` completes the sentence "The model ...". `detail` is text from outside, which may hold a
    key and is shown only once redacted. `wait` is the delay that the provider asked for, and `busy`
    marks a rate limit or an overload. `malformed` means that the provider rejected its own model's
    tool call. The transport fills in `attempts` and `usage`, for the request as a whole.
    """

    fact: str
    detail: str = ""
    fix: str = ""
    kind: type[ModelError] = ModelError
    status: int | None = None
    retry: bool = False
    wait: float | None = None
    busy: bool = False
    malformed: bool = False
    attempts: int = 1
    usage: Usage = NO_USAGE

    def __str__(self) -> str:
        return f"{self.fact}: {self.detail}" if self.detail else self.fact

    @property
    def refused(self) -> bool:
        """Whether the fault is in something that the request holds, other than its length."""
        return self.status in (400, 422) and self.kind is ModelError


def add_tokens(usage: Usage, failed: Usage) -> Usage:
    """`usage` with the tokens of attempts that failed. However many, they are one request."""
    if not (failed.input_tokens or failed.output_tokens):
        return usage
    return (usage + failed).replace(requests=1)


def after_failures(response: ModelResponse, failed: Usage) -> ModelResponse:
    """`response` with the tokens of failed attempts, which say nothing of its prompt's size."""
    details = {"prompt_tokens": response.usage.input_tokens} | response.details
    return response.replace(usage=add_tokens(response.usage, failed), details=details)


def cut_off(fact: str, detail: str = "", *, retry: bool) -> AttemptFailed:
    return AttemptFailed(fact, detail, kind=ReplyCutOff, retry=retry)


def reported(
    body: bytes, status: int | None = None, headers: Mapping[str, str] | None = None
) -> AttemptFailed:
    """Read an error body. With no `status`, the error came inside a stream that had begun well."""
    headers = headers or {}
    text = body.decode(errors="replace")
    error = _unwrap(text)
    failure = AttemptFailed(
        f"answered HTTP {status}" if status else "reported an error",
        headers.get("location") or _message(error) or text,
        wait=_wait(headers, text),
        malformed=error.get("code") == "tool_use_failed",
    )
    codes = map(str, (status, error.get("status_code"), error.get("code")))
    status = next((int(code) for code in codes if re.fullmatch(r"[345][0-9]{2}", code)), None)
    if lasting := _look_up(_LASTING, text):
        # A 400 makes the kernel leave content out of later requests, so it must mean just that.
        meant, failure.fix = lasting
        failure.status = meant if meant and (status in (None, 400) or meant == 400) else status
    elif status == 413 or (_ABOVE_THE_RATE if status == 429 else _OVERFLOW).search(text):
        failure.kind, failure.status = ContextOverflow, status or 400
    else:
        status = 400 if status == 415 else status or _look_up(_STATUS_IN_STREAM, text)
        transient = status in (None, 408, 409, 429) or (status or 0) >= 500
        asked = headers.get("x-should-retry")
        failure.status = status
        failure.busy = status in (429, 503, 529) or bool(_BUSY.search(text))
        failure.retry = asked == "true" if asked else transient and status != 501
    return failure


def _look_up(table: Mapping[str, T], text: str) -> T | None:
    return next((value for sign, value in table.items() if re.search(sign, text, re.I)), None)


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
    if not (stated := _WAIT_IN_TEXT.search(text)):
        return None
    spans = re.findall(r"([\d.]+) ?(ms|milli|[hms])", stated[1].lower())
    return sum(
        float(count) * {"h": 3600, "m": 60, "s": 1}.get(unit, 0.001) for count, unit in spans
    )
