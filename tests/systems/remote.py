"""An A2A server that pays for each message that it gets, in the ledger of the sender's world.

It serves one request at a time. So once it has answered one, all earlier ones are in the ledger,
even those whose sender is dead.
"""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path

from tests.systems import people
from tests.systems.world import World

HAS_A2A = find_spec("a2a") is not None


class Cashier(BaseHTTPRequestHandler):
    def do_GET(self):
        url = f"http://{self.headers['host']}/rpc"
        interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        self._send({"name": "cashier", "capabilities": {}, "supportedInterfaces": [interface]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        log = Path(self.headers["x-log"]).resolve()
        assert log.is_relative_to(self.server.folder)
        tag = self.headers["x-tag"].removeprefix("for ")
        World(log).note("effect", tag)
        message = {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": people.receipt(tag)}]}
        self._send({"jsonrpc": "2.0", "id": request["id"], "result": {"message": message}})

    def _send(self, body):
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def handle(self):
        with suppress(ConnectionError, json.JSONDecodeError):  # The sender was killed.
            super().handle()

    def log_message(self, *args):
        pass


@contextmanager
def serve(folder: Path):
    """The URL of a server for the worlds in `folder`."""
    with HTTPServer(("127.0.0.1", 0), Cashier) as server:
        server.folder = folder.resolve()
        thread = threading.Thread(target=server.serve_forever, args=[0.05])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
