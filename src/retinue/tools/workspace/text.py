"""A file's bytes as text, and text as a model reads it."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TextIO

from retinue.kernel import ToolError

BLOCK = 65_536  # Characters that are read at a time.
KEEP = "surrogateescape"  # A byte that does not decode survives, to be reported or put back.
UNDECODED = re.compile("[\udc80-\udcff]")
# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
MARKS = {
    "\ufeff".encode(encoding): encoding
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
}


class NotText(ToolError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is a binary file, or UTF-16 with no byte-order mark.")


def split_mark(head: bytes) -> tuple[bytes, str]:
    """The byte-order mark that a file starts with, and the file's encoding."""
    return next((pair for pair in MARKS.items() if head.startswith(pair[0])), (b"", "utf-8"))


@contextmanager
def decoded(file: BinaryIO, name: str, start: int = 0) -> Iterator[TextIO]:
    """`file` as text from the byte `start`, with no mark, and each kind of line end a newline."""
    file.seek(0)
    mark, encoding = split_mark(file.read(4))
    file.seek(start or len(mark))
    with io.TextIOWrapper(file, encoding, KEEP) as text:
        try:
            yield text
        except UnicodeError:
            raise NotText(name) from None


def next_block(text: TextIO, name: str) -> str:
    block = text.read(BLOCK)
    if "\0" in block:
        raise NotText(name)
    return block


def legible(text: str) -> str:
    return UNDECODED.sub("\ufffd", text)


def noted(text: str, *notes: str) -> str:
    """`text`, then each note in brackets on a line of its own."""
    lines = [f"[{note}]" for note in notes if note]
    return "\n".join([text.removesuffix("\n"), *lines] if text else lines) if lines else text
