"""The files that commands read and write. Each read has a limit."""

from __future__ import annotations

import io
import os
import sys
import tempfile
from pathlib import Path

from retinue.cli.output import cannot_write
from retinue.kernel.errors import UsageError

MIB = 2**20
MAX_ENV = 1 * MIB
MAX_MESSAGE = 4 * MIB
MAX_IMPORT = 256 * MIB


def read_bytes(path: str, limit: int) -> bytes:
    """The content of `path`, where "-" is standard input."""
    try:
        if path == "-":
            data = sys.stdin.buffer.read(limit + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read {_named(path)}: {error.strerror}. "
            "Check that it is a file and that you may read it."
        ) from error
    return within(data, path, limit)


def within(data: bytes, path: str, limit: int) -> bytes:
    if len(data) > limit:
        raise UsageError(
            f"There is more in {_named(path)} than the limit of {limit // MIB} MiB. "
            "Check that it is the right input, or make it smaller."
        )
    return data


def decode(data: bytes, path: str) -> str:
    try:
        if b"\0" not in data:
            return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        pass
    raise UsageError(
        f"Cannot read {_named(path)} as text: it is binary, or in an encoding such as UTF-16. "
        "Save it as UTF-8."
    )


def read_text(path: str, limit: int) -> str:
    return decode(read_bytes(path, limit), path)


def load_env() -> None:
    """Add the variables in ./.env to the environment. One that is set already keeps its value."""
    if not os.path.exists(".env") or os.path.isdir(".env"):  # A folder is a virtual environment.
        return
    from dotenv import load_dotenv
    from dotenv.parser import parse_stream

    text = read_text(".env", MAX_ENV)
    # A skipped line might be the base URL, and then the key would go to another host.
    for entry in parse_stream(io.StringIO(text)):
        if entry.error or "=" in (entry.key or ""):
            source = entry.original.string
            line = entry.original.line + source.removesuffix(source.lstrip()).count("\n")
            raise UsageError(
                f"Line {line} of '.env' is not NAME=VALUE. Look for an open quote or a missing "
                "'=', or start the line with # to skip it."
            )
    try:
        load_dotenv(stream=io.StringIO(text))
    except UnicodeEncodeError as error:
        raise UsageError(
            f"'.env' has a character that this locale's encoding, {error.encoding}, lacks. "
            "Set PYTHONUTF8=1, or use a UTF-8 locale."
        ) from None


def write_whole(path: str, text: str) -> None:
    """Write `path` for its owner alone. If that fails, a file that was there is unchanged."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # A device or a pipe.
            Path(path).write_bytes(text.encode())
            return
        target = Path(os.path.realpath(path))
        number, draft = tempfile.mkstemp(dir=target.parent, prefix=".retinue-")
        try:
            with open(number, "wb") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(number)
            os.replace(draft, target)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(repr(path), error) from error


def _named(path: str) -> str:
    return "standard input" if path == "-" else repr(path)
