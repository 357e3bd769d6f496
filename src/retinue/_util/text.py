"""From bytes to text, by one rule for every file and in every locale.

A byte-order mark decides the encoding, UTF-8 or UTF-16. With no mark it is UTF-8.
"""

from __future__ import annotations

import re

import webencodings

from retinue.kernel import UsageError


def decode(data: bytes, name: str) -> str:
    """The text in `data`, with every line end as a newline. An error calls the data `name`."""
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise not_text(name, f"line {line} is not {error.encoding.upper()}") from None
    if "\0" in text:
        raise not_text(name, "it has NUL bytes, as binary files and UTF-16 with no mark do")
    # Files that were joined have a mark at the start of a later line too.
    return re.sub("(?m)^\ufeff+", "", text.replace("\r\n", "\n").replace("\r", "\n"))


def not_text(name: str, cause: str) -> UsageError:
    return UsageError(f"Cannot read {name} as text: {cause}. Save it as UTF-8.")
