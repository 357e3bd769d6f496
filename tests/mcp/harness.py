"""The shop's processes, and what they have been asked."""

import os
import sys
from pathlib import Path

from retinue.tools.mcp import McpServer
from tests.support.processes import Background

SCRIPT = Path(__file__).with_name("server.py")


class Shop:
    def __init__(self, folder):
        self.log = folder / "log"
        self.log.touch()
        self.command = [sys.executable, SCRIPT, self.log]
        self.port = 0

    def stdio(self, **options):
        return McpServer("shop", command=self.command, **options)

    def http(self, path="/mcp", **options):
        return McpServer("shop", url=f"http://127.0.0.1:{self.port}{path}", **options)

    def start(self):
        """Serve HTTP, on the same port as the last time."""
        self.process = Background([*self.command, self.port], self.log.parent)
        self.port = int(self.process.expect(r"(?m)^(\d+)\n")[1])

    def kill(self):
        self.process.kill()

    def pids(self, what):
        """The process behind each entry of this kind in the log."""
        lines = [line.split() for line in self.log.read_text().splitlines()]
        return [int(pid) for entry, pid in lines if entry == what]

    def count(self, what):
        return len(self.pids(what))


def alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
