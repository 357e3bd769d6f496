"""An app as a process of its own: its socket, its signals and its end."""

from __future__ import annotations

import asyncio
import errno
import signal
import socket
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from types import FrameType
from typing import Any

import uvicorn

from retinue.kernel import UsageError
from retinue.server import sse
from retinue.server.app import DRAIN_SECONDS, App
from retinue.server.errors import logger
from retinue.server.guard import is_loopback
from retinue.server.service import RunService

FAREWELL_SECONDS = 2.0  # For the last answers to reach their clients.


def listen(host: str, port: int, *, secured: bool) -> socket.socket:
    """A listening socket. Unless requests are `secured`, it must be on loopback."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UsageError(
            f"{host!r} is no address. Give --host one of this machine's, such as 127.0.0.1."
        ) from None
    family, *_, address = min(found, key=lambda one: one[0])  # IPv4 first: all clients try it.
    if not (secured or is_loopback(str(address[0]))):
        raise UsageError(
            f"On {host} other machines could run your agents and read their sessions. "
            "Set RETINUE_TOKEN to a long secret first, or leave --host out."
        )
    try:
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            fact = f"Port {port} is in use, perhaps by another server. Stop that, or pass --port."
        else:
            fact = f"Cannot listen on {host}: {error.strerror}. Pass another --host or --port."
        raise UsageError(fact) from None
    # Connections inherit this option. Without it, a small write may wait 40 ms for the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class DrainingServer(uvicorn.Server):
    """SIGTERM drains. Ctrl-C, or a second signal, interrupts the runs at once.

    `ready` is run once requests are taken. `interrupted` says whether Ctrl-C ended the server.
    """

    def __init__(self, app: App, ready: Callable[[RunService], Coroutine[Any, Any, None]]) -> None:
        config = uvicorn.Config(
            app,
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,  # Longer than proxies keep theirs, so that they close first.
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)
        self.interrupted = False
        self._service = app._service
        self._ready = ready
        self._skip_grace = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        _allow_many_files()
        if sys.platform == "linux":  # uvicorn keeps a connection until its client has taken all.
            for listener in sockets or ():
                stall = round(sse.STALL_SECONDS * 1000)
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stall)
        # A store that cannot be used ends the command here, and not each request later.
        await self._service.sessions.list_sessions(app_name=self._service.app_name, limit=1)
        await super().startup(sockets)
        self._greeting = asyncio.create_task(self._ready(self._service))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Requests are still served meanwhile, so a client can follow or cancel its run.
        loop = asyncio.get_running_loop()
        await self._service.jobs.drain(DRAIN_SECONDS, skip_grace=lambda: self._skip_grace)
        stuck = loop.call_later(FAREWELL_SECONDS, _heed_signals)
        await self._service.jobs.interrupt()
        stuck.cancel()
        loop.call_later(FAREWELL_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        """Drop the clients that have stalled, or that follow another process's run."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.interrupted |= sig == signal.SIGINT
        self._skip_grace = self.should_exit or self.interrupted
        self.should_exit = True


def _heed_signals() -> None:
    """A run takes long to stop if its store is away, or if its code ignores cancellation."""
    logger.info("A run is slow to stop. Another Ctrl-C ends the server at once, as a crash.")
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)


def _allow_many_files() -> None:
    """A streamed run takes two sockets, and the usual limit is 1,024, or 256 on macOS."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        if 0 <= soft < wanted:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
