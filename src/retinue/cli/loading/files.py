"""The files that commands read. Each has a limit."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Iterator
from typing import cast

import webencodings

from retinue._util import files
from retinue._util.files import MIB
from retinue._util.text import not_text
from retinue.kernel import UsageError

MAX_ENV = 1 * MIB
MAX_MESSAGE = 4 * MIB
MAX_IMPORT = 256 * MIB


def read_text(path: str, limit: int) -> str:
    """The text of `path`, where "-" is standard input."""
    if path == "-":
        return files.read_text(sys.stdin.buffer, "standard input", limit)
    return files.read_text(path, repr(path), limit)


def read_message(path: str) -> str:
    """The text of `path`, less the blank lines around it. The first line keeps its indent."""
    text = read_text(path, MAX_MESSAGE).rstrip()
    return text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]


def read_messages() -> Iterator[str]:
    """Each line of standard input that is not blank, as it arrives."""
    stream = cast("io.BufferedReader", sys.stdin.buffer)
    # The library's own incremental decoder would wait for more after a short line such as "y".
    _, encoding = webencodings.decode(stream.peek(3), "utf-8")
    lines = io.TextIOWrapper(stream, encoding.name, "surrogateescape")
    try:
        for number, line in enumerate(iter(lambda: lines.readline(MAX_MESSAGE + 1), ""), 1):
            if len(line) > MAX_MESSAGE:
                raise files.too_large("standard input", MAX_MESSAGE)
            if re.search("[\0\udc80-\udcff]", line):
                cause = "has NUL bytes" if "\0" in line else f"is not {encoding.name.upper()}"
                raise not_text("standard input", f"line {number} {cause}")
            if message := line.lstrip("\ufeff").strip():
                yield message
    except UnicodeDecodeError:
        raise not_text("standard input", f"it is not {encoding.name.upper()} throughout") from None
    finally:
        lines.detach()  # Collecting the wrapper would otherwise close standard input.


def load_env() -> None:
    """Add the variables in ./.env to the environment. One that is set already keeps its value.

    A line that would set nothing is refused, or a key could go to its provider's default host.
    """
    if not os.path.exists(".env") or os.path.isdir(".env"):  # A folder is a virtual environment.
        return
    from dotenv import load_dotenv, parser

    text = read_text(".env", MAX_ENV)
    entries = list(parser.parse_stream(io.StringIO(text)))
    for entry in entries:
        if entry.error or (entry.key and entry.value is None):
            lines = entry.original.string
            line = entry.original.line + lines.count("\n", 0, len(lines) - len(lines.lstrip()))
            raise UsageError(f"Line {line} of '.env' is not NAME=value. Mend or remove it.")
    urls = {e.key: e.value for e in entries if e.key and e.key.endswith("_BASE_URL")}
    wanted = [name for name, value in urls.items() if value and name not in os.environ]
    try:
        load_dotenv(stream=io.StringIO(text))
    except UnicodeEncodeError:
        raise UsageError("This locale cannot hold the text of '.env'. Set PYTHONUTF8=1.") from None
    for name in wanted:
        if not os.environ.get(name):
            raise UsageError(
                f"{name} in '.env' expands to nothing. Set the variable that it names, or remove "
                "the line."
            )
