"""The files that commands read and write. Each read has a limit."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import webencodings

from retinue._util import files
from retinue._util.files import MIB
from retinue._util.text import not_text
from retinue.cli.output import cannot_write
from retinue.kernel import UsageError

if TYPE_CHECKING:
    from dotenv.parser import Binding

MAX_ENV = 1 * MIB
MAX_MESSAGE = 4 * MIB
MAX_IMPORT = 256 * MIB


def read_text(path: str, limit: int) -> str:
    """The text of `path`, where "-" is standard input."""
    return files.read_text(sys.stdin.buffer if path == "-" else path, _named(path), limit)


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
                raise not_text("standard input", f"line {number} is not {encoding.name.upper()}")
            if message := line.lstrip("\ufeff").strip():
                yield message
    except UnicodeDecodeError:
        raise not_text("standard input", f"it is not {encoding.name.upper()} throughout") from None
    finally:
        lines.detach()  # Collecting the wrapper would otherwise close standard input.


def load_env() -> None:
    """Add the variables in ./.env to the environment. One that is set already keeps its value."""
    if not os.path.exists(".env") or os.path.isdir(".env"):  # A folder is a virtual environment.
        return
    from dotenv import load_dotenv
    from dotenv.parser import parse_stream

    text = read_text(".env", MAX_ENV)
    # A skipped line might be the base URL, and then the key would go to another host.
    for entry in parse_stream(io.StringIO(text)):
        if fault := _fault(entry):
            source = entry.original.string
            line = entry.original.line + source.removesuffix(source.lstrip()).count("\n")
            raise UsageError(f"Line {line} of '.env' {fault}")
    try:
        load_dotenv(stream=io.StringIO(text))
    except UnicodeEncodeError as error:
        raise UsageError(
            f"'.env' has a character that this locale's encoding, {error.encoding}, lacks. "
            "Set PYTHONUTF8=1, or use a UTF-8 locale."
        ) from None


def _fault(entry: Binding) -> str | None:
    """Why dotenv would skip a line or misread it. It quotes none of it, since that may be a key."""
    if entry.key is None and not entry.error:
        return None
    if entry.error or entry.value is None or not re.fullmatch(r"[\w.:-]+", entry.key or ""):
        return (
            "is not NAME=VALUE. Look for an open quote, a missing '=' or a stray character, "
            "or start the line with # to skip it."
        )
    written = entry.original.string.partition("=")[2].lstrip()
    if re.match("[\u2018\u201c\u201e]", written):
        return "starts its value with a curly quote, as a word processor types. Use a straight one."
    if re.match(r'"([A-Za-z]:|\.\.?)\\', written) and not entry.value.isprintable():
        return (
            "has a Windows path in double quotes, where \\n or \\t is an escape. Use single ones."
        )
    return None


def write_whole(path: str, text: str) -> None:
    """Write `path` for its owner alone. If that fails, a file that was there is unchanged."""
    try:
        files.write_atomically(path, text.encode(), private=True)
    except OSError as error:
        raise cannot_write(repr(path), error) from error


def _named(path: str) -> str:
    return "standard input" if path == "-" else repr(path)
