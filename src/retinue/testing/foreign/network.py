"""Refusing connections beyond loopback, before a name is looked up or a packet is sent."""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address
from typing import Any
from unittest.mock import patch
from urllib.parse import SplitResult

from retinue.kernel import RetinueError
from retinue.models.vendors import VENDORS, is_azure_host


class NetworkRefused(RetinueError):
    """A test that is not live tried to reach another machine."""


@contextmanager
def reaching_only(may_reach: Callable[[str], bool], refused: list[RetinueError]) -> Iterator[None]:
    """Meanwhile, Python's sockets reach only the hosts that they may. `refused` gets the rest."""

    def check(host: Any) -> None:
        name = host.decode(errors="replace") if isinstance(host, bytes) else str(host or "")
        if not may_reach(name):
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


def serves_no_models(host: str) -> bool:
    """Whether `host` is not one at which a known vendor serves models."""
    url = SplitResult("https", host, "", "", "")
    return is_loopback(host) or not (
        is_azure_host(url) or any(v.hosts(url) for v in VENDORS.values())
    )


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host.lower().rstrip(".") in ("", "localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
