"""Standard output carries a command's result, and standard error all else."""

from __future__ import annotations

import errno
import io
import logging
import os
import sys
from contextlib import suppress
from typing import Any, TextIO

import msgspec

from retinue._util.files import write_atomically
from retinue.cli.render.text import safe
from retinue.kernel import RetinueError

stdout: TextIO = sys.stdout


class OutputError(RetinueError):
    """A result could not be written."""


class PipeClosed(OutputError):
    """The reader of standard output has gone."""


def prepare() -> None:
    """Make the standard streams fit for any text, even if the shell has closed some."""
    global stdout
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            # Opened for reading, so that a result written there fails and is not lost unseen.
            flags = os.O_WRONLY if name == "stderr" else os.O_RDONLY
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode, closefd=False))
    stdout = sys.stdout
    if isinstance(stdout, io.TextIOWrapper):
        stdout.reconfigure(encoding=None if stdout.isatty() else "utf-8", errors="backslashreplace")
    # Any command may be the first to open an old store, and upgrading a large one takes a while.
    upgrades = logging.getLogger("retinue.sessions.upgrade")
    upgrades.setLevel(logging.INFO)
    upgrades.addHandler(TellHandler())
    upgrades.propagate = False


def reserve() -> None:
    """From now on, send what agents and their child processes print to standard error."""
    global stdout
    number = stdout.fileno()
    stdout = os.fdopen(
        os.dup(number), "w", encoding=stdout.encoding, errors=stdout.errors, closefd=False
    )
    os.dup2(sys.stderr.fileno(), number)
    sys.stdout = sys.stderr


def write(text: str) -> None:
    """Write a line of the result: exactly into a pipe or file, and made safe for a terminal."""
    try:
        stdout.write((safe(text) if stdout.isatty() else text) + "\n")
        stdout.flush()
    except OSError as error:
        raise give_up(error) from error


def write_json(value: Any) -> None:
    write(safe(msgspec.json.encode(value).decode()))


def write_either(as_json: bool, value: Any, text: str) -> None:
    """Write a command's result: `value` with --json, and `text` without."""
    if as_json:
        write_json(value)
    else:
        write(text)


def write_file(path: str, text: str) -> None:
    """Write `path` for its owner alone. If that fails, a file that was there is unchanged."""
    try:
        write_atomically(path, text.encode(), private=True)
    except OSError as error:
        raise cannot_write(repr(path), error) from error


def tell(text: str) -> None:
    """Write a line for the person who watches. The work goes on even if they cannot get it."""
    try:
        print(safe(text), file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


class TellHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(self.format(record))


def show_logs(logger: str, layout: str) -> None:
    """Show warnings, and what `logger` has to say, unless the user's code has set logging up."""
    logging.basicConfig(handlers=[TellHandler()], format=layout, datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger(logger).setLevel(logging.INFO)


def give_up(error: OSError) -> OutputError:
    """Stop using standard output, and return the error that says why."""
    _discard(stdout)
    if error.errno == errno.EPIPE:
        return PipeClosed(
            "The output was cut short: the program that reads it has ended. "
            "To get all of it, send it to a file."
        )
    return cannot_write("standard output", error)


def cannot_write(place: str, error: OSError) -> OutputError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = "Free some space" if full else "Check that the place exists and that you may write there"
    return OutputError(f"Cannot write to {place}: {error.strerror}. {fix}, or write elsewhere.")


def _discard(stream: TextIO) -> None:
    # Python flushes once more as it exits, and would report the same failure in its own words.
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
