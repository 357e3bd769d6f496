"""One command, from its start to the end of every process in its group."""

from __future__ import annotations

import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from retinue.kernel import OutcomeUnknown, ToolError
from retinue.tools.workspace.deadline import Deadline
from retinue.tools.workspace.root import explained
from retinue.tools.workspace.sandbox import Sandbox
from retinue.tools.workspace.text import noted

FLOOD = 50_000_000  # Bytes of output at which a command is stopped.
TICK = 0.02  # Seconds between looks at a silent command.
# Its input ends when this process does, however that happens.
WATCHDOG = ("/bin/sh", "-c", 'read _; kill -s KILL -- "-$0"')
DRAIN = 1.0  # Seconds to wait for the end of the output, which a process that left may hold open.


class Output:
    """The start and the end of what a command wrote."""

    def __init__(self, cap: int) -> None:
        self.half = cap // 2
        self.head = self.tail = b""
        self.size = 0
        self.ended = False

    def read(self, fd: int, until: Callable[[], bool]) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(fd, selectors.EVENT_READ)
            while not (self.ended or until()):
                if selector.select(TICK):
                    self._add(os.read(fd, 65_536))

    def _add(self, data: bytes) -> None:
        room = self.half - len(self.head)
        self.head += data[:room]
        self.tail = (self.tail + data[room:])[-self.half :]
        self.size += len(data)
        self.ended = not data

    def text(self) -> str:
        gap = ""
        if missing := self.size - len(self.head) - len(self.tail):
            gap = (
                f"\n[Cut: {missing} bytes are left out here. For all of it, send the output to a "
                "file, and use fs_read or fs_grep.]\n"
            )
        data = self.head + gap.encode() + self.tail
        return data.decode(errors="replace").replace("\0", "\ufffd")


def run(sandbox: Sandbox, script: str, deadline: Deadline, *, cap: int) -> str:
    check(script)
    status = execute(sandbox, script, deadline, output := Output(cap))
    if status is None:
        raise OutcomeUnknown(noted(output.text(), ending(status, deadline, output)))
    if status:
        return noted(output.text(), ending(status, deadline, output))
    return output.text() or noted("", "Exit status 0, with no output.")


def check(script: str) -> None:
    if sys.platform == "win32":
        raise ToolError("bash_run needs Linux or macOS. On Windows, run under WSL.")
    if "\0" in script:
        raise ToolError("A command cannot hold a NUL character.")


def execute(sandbox: Sandbox, script: str, deadline: Deadline, output: Output) -> int | None:
    """The command's exit status, or None if it had to be stopped."""
    with explained("start", "the shell"):
        sandbox.root.mkdir(parents=True, exist_ok=True)
    with sandbox.command(script) as command, _start(sandbox, *command) as process:
        assert process.stdout
        with _killed_after(process):
            output.read(
                process.stdout.fileno(),
                lambda: process.poll() is not None or deadline.passed or output.size > FLOOD,
            )
            while output.ended and process.poll() is None and not deadline.passed:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(TICK)
            status = process.poll()
        drain = Deadline(DRAIN)
        output.read(process.stdout.fileno(), lambda: drain.passed)
    return status


@contextmanager
def _killed_after(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Kill the group of `process` when the block ends, or sooner if this process is killed."""
    try:
        watch = [*WATCHDOG, str(process.pid)]
        with subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
            try:
                yield
            finally:
                watchdog.kill()
    finally:
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
            os.killpg(process.pid, signal.SIGKILL)


def ending(status: int | None, deadline: Deadline, output: Output) -> str:
    if status is not None:  # Signals are numbered as a shell does, which is as bubblewrap does.
        return f"Exit status {status if status >= 0 else 128 - status}."
    if output.size > FLOOD:
        return f"The command was stopped: it wrote over {FLOOD // 10**6} MB."
    return f"The command was stopped: it did not end within {deadline.seconds:g} s."


def _start(sandbox: Sandbox, arguments: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
    with explained("start", "the shell"):
        return subprocess.Popen(
            arguments,
            cwd=sandbox.root,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
