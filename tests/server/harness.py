"""Real servers on loopback: an app on a thread of this process, or `retinue serve` as a child.

with Served(create_app(agent)) as server:
    server.http.post("/api/sessions/s/runs", json={"message": "Hi"})

with Command("desk.py", "--db", "desk.db", cwd=tmp_path) as server:
    server.kill()
    server.start()  # On the same port.
"""

import json
import os
import socket
import sys
import threading

import httpx
import uvicorn

from tests.support.processes import PATIENCE, Background, until


def events(response):
    """The data of each server-sent event, as it comes."""
    assert response.status_code == 200, response.read()
    assert response.headers["content-type"].startswith("text/event-stream")
    rest = b""
    for chunk in response.iter_bytes():  # Not iter_lines, which also splits at U+2028.
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (json.loads(line[5:]) for line in lines if line.startswith(b"data:"))


def client(url):
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)


class Served:
    """Serves an ASGI app. `url` has no slash at its end, and `http` is a client for it."""

    def __init__(self, app, *, port=0):
        self._socket = socket.create_server(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = self._socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = client(self.url)
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=5)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[self._socket]], daemon=True)

    def __enter__(self):
        self._thread.start()
        until(lambda: self._server.started or not self._thread.is_alive())
        assert self._server.started
        return self

    def __exit__(self, *_):
        self.http.close()
        self._server.should_exit = True
        self._thread.join(PATIENCE)
        assert not self._thread.is_alive()


class Command(Background):
    """`retinue serve ARGS` on a free port, which it keeps over a restart. `log` is its output."""

    def __init__(self, *args, cwd, env=None):
        self._args, self._cwd, self._env = args, cwd, env or {}
        self.port = 0

    def __enter__(self):
        self.start()
        self.http = client(self.url)
        return self

    def __exit__(self, *_):
        self.http.close()
        self.kill()

    def start(self):
        command = [sys.executable, "-m", "retinue", "serve", *self._args, "--port", self.port]
        super().__init__(command, self._cwd, cwd=self._cwd, env=os.environ | self._env)
        self.port = int(self.expect(r"Serving .* at http://\S+:(\d+)")[1])
        self.url = f"http://127.0.0.1:{self.port}"


def send(server, message, session="s", headers=None, **body):
    path = f"/api/sessions/{session}/runs"
    return server.http.post(path, json={"message": message, **body}, headers=headers)


def status(server, session="s"):
    return server.http.get(f"/api/sessions/{session}").json()["status"]


def refused(response, code, kind):
    """The message of a refusal."""
    assert response.status_code == code, response.text
    assert response.json()["error"]["type"] == kind
    return response.json()["error"]["message"]
