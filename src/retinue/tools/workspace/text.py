"""A file's bytes as text."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TextIO

from retinue.kernel.errors import ToolError

BLOCK = 65_536  # Characters that are read at a time.
KEEP = "surrogateescape"  # A byte that does not decode survives, so that an edit can put it back.
UNDECODED = re.compile("[\udc80-\udcff]")
MARK = "\ufeff"
# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")


class NotText(ToolError):
    def __init__(self, name: str, encoding: str) -> None:
        super().__init__(
            f"{name} is a binary file, not {encoding} text. If it is text in another encoding, "
            "such as utf-16-le, give that as encoding."
        )


def known(encoding: str) -> str:
    """The standard name of a text encoding."""
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise ToolError(
            f"There is no encoding {encoding!r}. Give one such as utf-8, cp1252 or shift_jis."
        ) from None
    name = codecs.lookup(encoding).name
    # These three would add a mark to a file that has none.
    return {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(name, name)


def split_mark(head: bytes, encoding: str) -> tuple[bytes, str]:
    """The byte-order mark that a file starts with, and its encoding. A mark has the last word."""
    for marked in MARKED:
        if head.startswith(mark := MARK.encode(marked)):
            return mark, marked
    return b"", known(encoding)


@contextmanager
def decoded(file: BinaryIO, name: str, encoding: str) -> Iterator[TextIO]:
    """`file` as text, without its mark, and with every kind of line end as a newline."""
    with file:
        mark, encoding = split_mark(file.read(4), encoding)
        file.seek(len(mark))
        with io.TextIOWrapper(file, encoding, KEEP) as text:
            try:
                yield text
            except UnicodeError:
                raise NotText(name, encoding) from None


def next_block(text: TextIO, name: str) -> str:
    block = text.read(BLOCK)
    if "\0" in block:
        raise NotText(name, text.encoding)
    return block


def legible(text: str) -> str:
    return UNDECODED.sub("\ufffd", text)


def undecoded(name: str) -> str:
    return (
        f"Some bytes of {name} did not decode, and read as \ufffd. Give the file's encoding, "
        'such as encoding="cp1252".'
    )


def noted(text: str, *notes: str) -> str:
    """`text`, then each note in brackets on a line of its own."""
    lines = [f"[{note}]" for note in notes if note]
    return "\n".join([text.removesuffix("\n"), *lines] if text else lines) if lines else text
