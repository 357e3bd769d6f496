"""Keeps this process's keys, and passwords in URLs, out of errors, results and logs."""

from __future__ import annotations

import logging
import os
import re
import weakref
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any
from urllib.parse import quote, quote_plus

import msgspec

MASK = "***"
MIN_NAMED = 8  # Characters of a value whose name says that it is a key.
MIN_UNNAMED = 12
MIN_HALVED = 32  # Half of a shorter key may be no more than its vendor's prefix.

_KEY_VARIABLE = re.compile(
    r".*_(API_KEY|AUTH_TOKEN)|AWS_(BEARER_TOKEN_\w+|SECRET_ACCESS_KEY|SESSION_TOKEN)"
    r"|(HF|RETINUE)_TOKEN"
)
_KEY_NAME = re.compile(r"(?i)key|token|secret|pass|auth|credential|cookie|sig")
_SCHEME = re.compile(r"(?i)^(bearer|basic|token) +")
# A word or two, as in "production" or the stand-in "not-needed".
_WORDS = re.compile(r"[A-Za-z][a-z]{0,11}([-_ ][a-z]{1,7})?")
# A setting: a path, a URL, a media type or time zone, a number or date, a host, a locale, a region.
_SETTING = re.compile(
    r"([/~.]|[A-Za-z]:\\|[a-z+]+://).*|[A-Za-z]+/[A-Za-z_+.-]+|[\d.:-]+|.* .*"
    r"|([a-z0-9-]+\.)+[a-z]{2,}(:\d+)?|localhost:\d+|\w+\.UTF-8|[a-z]{2}-[a-z]+-\d"
)
# A placeholder, such as ${PASSWORD} in source code, is no password. Nor is a port.
_PASSWORD = re.compile(
    r"""(://[^\s:/@"]{0,256}:)(?![{<$]|%s@|password@|\d+[?#])[^\s/"]{1,256}(?=@)"""
    r"""|([?&](?:password|pwd)=)(?![{<$])[^\s&#"'\\]+"""
)
_BREAK = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")


class KnownSecrets:
    """The secrets of the environment, and of the objects that are alive."""

    def __init__(self) -> None:
        self._by_owner: dict[int, set[tuple[str, str]]] = {}  # Names and values.
        self._environment: dict[Any, Any] = {}
        self._version = 0
        self._forms: tuple[int, list[str], list[str]] = (0, [], [])  # All, and the named ones.

    def keep(self, owner: object, named: Iterable[tuple[str, str]]) -> None:
        """Mask the secret ones among the `named` values for as long as `owner` lives."""
        if id(owner) not in self._by_owner:
            weakref.finalize(owner, self._forget, id(owner)).atexit = False
        self._by_owner[id(owner)] = _secrets_in(named)
        self._version += 1

    def _forget(self, owner: int) -> None:
        del self._by_owner[owner]
        self._version += 1

    def forms(self, only_keys: bool = False) -> list[str]:
        """Each secret as it may be written, or each whose name says that it is a key."""
        # Reading `os.environ` decodes every entry, which takes a hundred times as long as this.
        environment: Any = getattr(os.environ, "_data", os.environ)
        if environment != self._environment:
            self._environment = environment.copy()
            keys = [pair for pair in os.environ.items() if _KEY_VARIABLE.fullmatch(pair[0])]
            self._by_owner[0] = _secrets_in(keys)
            self._version += 1
        if (version := self._version) != self._forms[0]:
            secrets = set().union(*self._by_owner.copy().values())
            named = [pair for pair in secrets if _KEY_NAME.search(pair[0])]
            self._forms = version, _longest_first(secrets), _longest_first(named)
        return self._forms[2] if only_keys else self._forms[1]


def _longest_first(secrets: Iterable[tuple[str, str]]) -> list[str]:
    return sorted({form for _, value in secrets for form in _forms(value)}, key=len, reverse=True)


def _secrets_in(named: Iterable[tuple[str, str]]) -> set[tuple[str, str]]:
    values = ((name, _SCHEME.sub("", value.strip())) for name, value in named)
    return {(name, value) for name, value in values if _is_secret(name, value)}


def _is_secret(name: str, value: str) -> bool:
    if _WORDS.fullmatch(value) and len(value) < MIN_UNNAMED:
        return False
    if _KEY_NAME.search(name) and not os.path.exists(value):
        return len(value) >= MIN_NAMED
    return len(value) >= MIN_UNNAMED and not (_SETTING.fullmatch(value) or _WORDS.fullmatch(value))


def _forms(secret: str) -> Iterator[str]:
    """`secret` as URLs, JSON, HTML, hex and base64 spell it, and each half of a long one."""
    data = secret.encode(errors="replace")
    in_json = msgspec.json.encode(data.decode()).decode()[1:-1]
    yield from (secret, in_json, in_json.replace("/", r"\/"), escape(secret), data.hex())
    for quoted in quote(data, safe=""), quote(data), quote_plus(data):
        yield from (quoted, re.sub("%..", lambda code: code[0].lower(), quoted))
    for encode in b64encode, urlsafe_b64encode:
        for before in range(3):  # The characters that also depend on its neighbours are left out.
            first, end = -(-before * 4 // 3), (before + len(data)) * 4 // 3
            yield encode(bytes(before) + data).decode()[first:end]
    if len(secret) >= MIN_HALVED:
        yield from (secret[: len(secret) // 2], secret[len(secret) // 2 :])


_known = KnownSecrets()
keep_secrets = _known.keep
secret_forms = _known.forms


def mask(text: str, only_keys: bool = False) -> str:
    """`text` with no known secret and no URL's password, or `text` itself if it has none.

    `only_keys` spares passwords, and the settings that merely look like secrets.
    """
    if len(text) < MIN_NAMED:
        return text
    for form in _known.forms(only_keys):
        if form in text:
            text = text.replace(form, MASK)
    return _PASSWORD.sub(rf"\1\2{MASK}", text) if "://" in text and not only_keys else text


def mask_data(data: Any, only_keys: bool = False) -> Any:
    """Plain data with each of its texts masked."""
    if isinstance(data, dict):
        return {
            mask_data(key, only_keys): mask_data(value, only_keys) for key, value in data.items()
        }
    if isinstance(data, list):
        return [mask_data(item, only_keys) for item in data]
    return mask(data, only_keys) if isinstance(data, str) else data


def mask_error(error: BaseException) -> BaseException:
    """`error`, with the secrets taken out of it and of the errors that a traceback shows with it.

    If one of them does not make its text from its `args`, this is a stand-in that has the text.
    """
    chain = [error]
    for each in chain:
        if _shows_secret(each):
            each.args = tuple(mask(str(arg)) if _shows_secret(arg) else arg for arg in each.args)
        if _shows_secret(each):
            stand_in = Exception(f"{type(error).__name__}: {mask(str(error))}")
            return stand_in.with_traceback(error.__traceback__)
        grouped = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        linked = (each.__cause__, each.__context__, *grouped)
        chain += [
            other for other in linked if other is not None and not any(other is e for e in chain)
        ]
    return error


def _shows_secret(value: object) -> bool:
    try:
        return mask(text := str(value)) != text
    except Exception:  # A traceback shows nothing of a value that has no text.
        return False


def get_logger(name: str) -> logging.Logger:
    """A logger whose records hold no secret, and in which no text can start a line of its own."""
    logger = logging.getLogger(name)
    logger.addFilter(_make_safe)
    return logger


def _make_safe(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (safe := _one_line(mask(message))) != message:
        record.msg, record.args = safe, ()
    if record.exc_info and not record.exc_text:
        trace = logging.Formatter().formatException(record.exc_info)
        masked = mask(trace)
        record.exc_text = "\n".join(f"  | {_one_line(line)}" for line in masked.split("\n"))
        if masked != trace:  # Some handlers format the exception for themselves.
            record.exc_info = None
    return True


def _one_line(text: str) -> str:
    return _BREAK.sub(lambda found: ascii(found[0])[1:-1], text)
