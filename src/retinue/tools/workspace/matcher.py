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

SECONDS = 2  # For one block.
MEMORY = 256 * 2**20


def main() -> None:
    """Answer the pattern with its fault or None, then each block with its matches' places."""
    if sys.platform == "linux":
        import resource

        with suppress(ValueError, OSError):  # The limit is lower already.
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    try:
        search = re.compile(*_receive()).search
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        _send(str(error))
        return
    _send(None)
    while True:
        lines = enumerate(_receive()[0].split("\n"))
        _send([(number, found.start()) for number, line in lines if (found := search(line))])


def _receive() -> tuple[str, int]:
    try:
        request: tuple[str, int] = marshal.load(sys.stdin.buffer)
    except EOFError:
        sys.exit()
    faulthandler.dump_traceback_later(SECONDS, exit=True)  # This timer works without the GIL.
    return request


def _send(answer: str | list[tuple[int, int]] | None) -> None:
    faulthandler.cancel_dump_traceback_later()
    sys.stdout.buffer.write(marshal.dumps(answer))
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
