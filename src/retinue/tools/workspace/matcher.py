"""A script that matches one regular expression against blocks of lines.

A match cannot be interrupted and holds the interpreter's lock, so a pattern that runs away would
stop every agent. In a process of its own it stops only itself. This imports nothing of Retinue's,
so as to start fast.
"""

import faulthandler
import marshal
import re
import sys
from contextlib import suppress
from re import _parser  # type: ignore[attr-defined]
from typing import Any

SECONDS = 2  # For one block.
MEMORY = 256 * 2**20
MAX_BRANCHES = 16


def main() -> None:
    """Answer the pattern with its fault or needles, then each block with its matches' places."""
    if sys.platform == "linux":
        import resource

        with suppress(ValueError, OSError):  # The limit is lower already.
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    try:
        pattern = re.compile(*_receive())
        needles = _needles(_parser.parse(pattern.pattern, pattern.flags))
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        _send(str(error))
        return
    _send((needles, bool(pattern.flags & re.IGNORECASE)))
    search = pattern.search
    while True:
        lines = enumerate(_receive()[0].split("\n"))
        _send([(number, found.start()) for number, line in lines if (found := search(line))])


def _needles(parts: Any) -> list[str]:
    """ASCII texts of which every match holds one. The empty text stands for any."""
    choices, text = [[""]], ""
    for kind, value in parts:
        if kind is _parser.LITERAL and 32 <= value < 127:
            text += chr(value)
            continue
        choices.append([text])
        text = ""
        if kind is _parser.BRANCH and len(value[1]) <= MAX_BRANCHES:
            choices.append([needle for branch in value[1] for needle in _needles(branch)])
        elif kind is _parser.SUBPATTERN and not value[1]:  # A group that adds no flag.
            choices.append(_needles(value[3]))
    return max([*choices, [text]], key=lambda needles: min(map(len, needles)))


def _receive() -> tuple[str, int]:
    try:
        request: tuple[str, int] = marshal.load(sys.stdin.buffer)
    except EOFError:
        sys.exit()
    faulthandler.dump_traceback_later(SECONDS, exit=True)  # This timer works without the GIL.
    return request


def _send(answer: str | tuple[list[str], bool] | list[tuple[int, int]]) -> None:
    faulthandler.cancel_dump_traceback_later()
    sys.stdout.buffer.write(marshal.dumps(answer))
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
