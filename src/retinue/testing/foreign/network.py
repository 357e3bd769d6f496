"""Refusing connections beyond loopback, before a name is looked up or a packet is sent."""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address
from typing import Any
from unittest.mock import patch

from retinue.kernel import RetinueError


class NetworkRefused(RetinueError):
    """A test that is not live tried to reach another machine."""


@contextmanager
def loopback_only(refused: list[RetinueError]) -> Iterator[None]:
    """Meanwhile, Python's sockets reach only this machine. Each refusal is added to `refused`."""

    def check(host: Any) -> None:
        name = host.decode(errors="replace") if isinstance(host, bytes) else str(host or "")
        if not is_loopback(name):
            refused.append(
                error := NetworkRefused(
                    f"A connection to {name!r:.80} was refused, since this test is not live. "
                    "Have a model's client read OPENAI_BASE_URL or ANTHROPIC_BASE_URL, name a "
                    "tool's function with --tool, or switch off the telemetry that goes there."
                )
            )
            raise ConnectionRefusedError(error.message)

    def looks_up(usual: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(host: Any, *args: Any, **kwargs: Any) -> Any:
            if host != socket.gethostname():  # Libraries ask for this only to describe the machine.
                check(host)
            return usual(host, *args, **kwargs)

        return guarded

    def sends(usual: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(self: socket.socket, *args: Any) -> Any:
            is_internet = self.family in (socket.AF_INET, socket.AF_INET6)
            if is_internet and args and isinstance(args[-1], tuple):
                check(args[-1][0])
            return usual(self, *args)

        return guarded

    # An audit hook would come too late, as `connect` looks a name up before it raises its event.
    with ExitStack() as stack:
        for name in "getaddrinfo", "gethostbyname", "gethostbyname_ex":
            stack.enter_context(patch.object(socket, name, looks_up(getattr(socket, name))))
        for name in "connect", "connect_ex", "sendto":
            guarded = sends(getattr(socket.socket, name))
            stack.enter_context(patch.object(socket.socket, name, guarded))
        yield


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host.lower().rstrip(".") in ("", "localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
