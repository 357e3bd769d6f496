"""Child processes, and waiting for things to happen."""

import asyncio
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PATIENCE = 120  # Seconds after which a test that hangs is failed, on a machine that is very busy.


def until(condition):
    """Wait for `condition()` to be true, and return it."""
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return found


async def eventually(condition):
    """As `until`, while the event loop goes on."""
    async with asyncio.timeout(PATIENCE):
        while not (found := condition()):
            await asyncio.sleep(0.01)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def python(code, *args):
    """Run `code` in a new interpreter, in which a warning is an error."""
    command = [sys.executable, "-W", "error", "-c", code, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


class Background:
    """A command that goes on in the background, with its output in a file in `folder`.

    Leaving a `with` block kills it.
    """

    def __init__(self, command, folder, **options):
        number, self._log = tempfile.mkstemp(".log", dir=folder)
        options.setdefault("stdin", subprocess.DEVNULL)
        with open(number, "wb") as log:
            self.process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log, **options)
        self.pid = self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        return Path(self._log).read_text("utf-8", "replace")

    def expect(self, pattern):
        """Wait for `pattern` in the log, and return the match. Without one, kill the process."""
        try:
            until(lambda: self.process.poll() is not None or re.search(pattern, self.log))
            found = re.search(pattern, self.log)
            assert found, self.log
        except BaseException:
            self.kill()
            raise
        return found

    def kill(self):
        self.process.kill()
        self.process.communicate(timeout=PATIENCE)

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.process.terminate()
        return self.process.wait(PATIENCE)
