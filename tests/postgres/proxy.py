"""A loopback relay in front of the test's server, which breaks connections as a network does."""

import socket
import threading
from contextlib import suppress


class Proxy:
    """`fault` is asked about each message to the server, and answers with what befalls it.

    "answer lost": the server does it, and the connection breaks before the client hears.
    "held back": the client's connection breaks, and the server gets it at `deliver()`.
    "swallowed": nothing more passes, and the connection stays open.
    """

    def __init__(self, server_port):
        self.fault = lambda message: None
        self.faults = 0
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets, self._threads, self._held_back = [], [], []

    def __enter__(self):
        self._closed = False
        self._start(self._accept)
        return self

    def __exit__(self, *_):
        self._closed = True
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for each in self._listener, *self._sockets:
            each.close()

    def once(self, fault, marker):
        """Strike the next message that holds `marker`."""
        left = [fault]
        self.fault = lambda message: left.pop() if left and marker in message else None

    def cut(self):
        _break(*self._sockets)

    def deliver(self):
        """Returns once the server has done what was held back."""
        server, message, answered = self._held_back.pop()
        server.sendall(message)
        assert answered.wait(60)

    def _start(self, work, *args):
        self._threads.append(threading.Thread(target=work, args=args, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        while True:
            client = self._listener.accept()[0]
            self._sockets.append(client)
            if self._closed:
                return
            server = socket.create_connection(("127.0.0.1", self._server_port))
            self._sockets.append(server)
            for each in client, server:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            muted, answered = threading.Event(), threading.Event()
            self._start(self._ask, client, server, muted, answered)
            self._start(self._answer, client, server, muted, answered)

    def _ask(self, client, server, muted, answered):
        with suppress(OSError):
            while message := client.recv(1 << 20):
                if (fault := self.fault(message)) is None:
                    server.sendall(message)
                    continue
                self.faults += 1
                muted.set()
                if fault == "answer lost":
                    server.sendall(message)
                elif fault == "held back":
                    self._held_back.append((server, message, answered))
                    _break(client)
                return
        _break(server)

    def _answer(self, client, server, muted, answered):
        with suppress(OSError):
            while answer := server.recv(1 << 20):
                if not muted.is_set():
                    client.sendall(answer)
                elif answer.endswith(b"Z\0\0\0\5I"):  # Ready for more, so it has committed.
                    break
        answered.set()
        _break(client, server)


def _break(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
