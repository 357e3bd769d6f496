"""Starts `server.py` in a process of its own."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.processes import Background


class Server:
    def __init__(self, url, process):
        self.url = url
        self._process = process
        self._skipped = 0

    def log(self, kind="message"):
        """What arrived since the last `reset`: each "message", "answer" or "cancel"."""
        return [entry for entry in self._fetch("/log")[self._skipped :] if entry["kind"] == kind]

    def texts(self, kind="message"):
        return [entry["text"] for entry in self.log(kind)]

    def set(self, **settings):
        """Say how the agent under /unreliable misbehaves."""
        self._fetch("/settings", json.dumps(settings).encode())

    def reset(self):
        self.set()
        self._skipped = len(self._fetch("/log"))

    def kill(self):
        self._process.kill()

    def _fetch(self, path, body=None):
        with build_opener(ProxyHandler({})).open(self.url + path, body, timeout=30) as response:
            return json.load(response)


@contextmanager
def serve():
    """A running `Server`. The test is skipped if the packages for one are missing."""
    for module in ("a2a", "sse_starlette", "uvicorn"):
        pytest.importorskip(module, reason="needs the a2a extra and the dev group")
    command = [sys.executable, Path(__file__).with_name("server.py")]
    with (
        TemporaryDirectory() as folder,
        Background(command, folder, stdin=subprocess.PIPE) as child,
    ):
        port = child.expect(r"(?m)^(\d+)\n")[1]
        yield Server(f"http://127.0.0.1:{port}", child)
