"""From a file's bytes to its text, by one rule for every file and in every locale.

A byte-order mark decides the encoding, and with none it is UTF-8. Nothing is guessed.
"""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from typing import BinaryIO, cast

from retinue.kernel import UsageError

MIB = 2**20
MARK = "\ufeff"
# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
KEEP = "surrogateescape"  # A byte that does not decode survives, to be reported or put back.
UNDECODED = re.compile("[\udc80-\udcff]")

Source = str | os.PathLike[str] | BinaryIO


def split_mark(head: bytes, otherwise: str = "utf-8") -> tuple[bytes, str]:
    """The byte-order mark that a file starts with, and its encoding."""
    for encoding in MARKED:
        if head.startswith(mark := MARK.encode(encoding)):
            return mark, encoding
    return b"", otherwise


def as_text(file: BinaryIO, otherwise: str = "utf-8") -> io.TextIOWrapper:
    """A buffered file or pipe as text, with no mark, and every kind of line end as a newline."""
    mark, encoding = split_mark(cast("io.BufferedReader", file).peek(4), otherwise)
    file.read(len(mark))
    return io.TextIOWrapper(file, encoding, KEEP)


def read_bytes(source: Source, name: str, limit: int) -> bytes:
    """All of a path or an open file, which an error calls `name`."""
    try:
        if isinstance(source, str | os.PathLike):
            with open(source, "rb") as file:
                return _within(file.read(limit + 1), name, limit)
        return _within(source.read(limit + 1), name, limit)
    except OSError as error:
        raise UsageError(
            f"Cannot read {name}: {error.strerror}. Check the path, and that you may read it."
        ) from error


def decode(data: bytes, name: str) -> str:
    """The text in `data`. What is not text raises `UsageError`, with the likely cause."""
    with as_text(io.BufferedReader(io.BytesIO(data))) as text:
        try:
            return _checked(text.read(), name, 1)
        except UnicodeError:
            raise _damaged(name, text.encoding) from None


def read_lines(file: BinaryIO, name: str, limit: int) -> Iterator[str]:
    """As `decode`, a line at a time as each arrives. `limit` is for one line."""
    text, number = as_text(file), 0
    try:
        while line := text.readline(limit + 1):
            number += 1
            _within(line.encode(errors=KEEP), name, limit)
            yield _checked(line, name, number)
    except UnicodeError:
        raise _damaged(name, text.encoding) from None
    finally:
        text.detach()  # Or it would close `file`.


def _within(data: bytes, name: str, limit: int) -> bytes:
    if len(data) > limit:
        raise UsageError(
            f"There is more in {name} than the limit of {limit // MIB} MiB. "
            "Check that it is the right input, or make it smaller."
        )
    return data


def _checked(text: str, name: str, first_line: int) -> str:
    if "\0" in text:
        raise UsageError(
            f"Cannot read {name} as text: it has NUL bytes. It is probably binary, or UTF-16 "
            "with no byte-order mark before it, as PowerShell's >> leaves. Save it as UTF-8."
        )
    if found := UNDECODED.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise UsageError(
            f"Cannot read {name} as text: line {line} is not UTF-8. It was probably saved in an "
            "older encoding, such as Windows-1252. Save it as UTF-8."
        )
    # Files that were joined, or saved twice, have marks at the start of a line too.
    return text.lstrip(MARK).replace(f"\n{MARK}", "\n")


def _damaged(name: str, encoding: str) -> UsageError:
    return UsageError(
        f"Cannot read {name} as text: it starts as {encoding} and does not go on so. It was "
        "probably cut short, or added to in another encoding. Save it as UTF-8."
    )
