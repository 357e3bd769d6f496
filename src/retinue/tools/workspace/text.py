"""A file's bytes as text."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TextIO

from retinue._util.text import UNDECODED, as_text
from retinue.kernel import ToolError

BLOCK = 65_536  # Characters that are read at a time.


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


@contextmanager
def decoded(file: BinaryIO, name: str, encoding: str) -> Iterator[TextIO]:
    """`file` as text, without its mark, and with every kind of line end as a newline."""
    with file, as_text(file, known(encoding)) as text:
        try:
            yield text
        except UnicodeError:
            raise NotText(name, text.encoding) from None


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
