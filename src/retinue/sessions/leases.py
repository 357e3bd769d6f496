"""The leases that this process keeps alive, and whether another process's lease still stands.

A wrong guess that a holder is dead would end its run, but never mix two writers: every write
checks the fencing number.
"""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

from retinue.sessions.store import Lease, lost

RENEW = 1.0
EXPIRE = 8.0

Kept = TypeVar("Kept", bound="KeptLease")

_tokens: set[int] = set()  # Of the leases in this process, whichever store object has them.


class KeptLease:
    """A database's side of a lease. Its `token` marks the session's row, and lives until `end`."""

    def __init__(self, on_cancel: Callable[[], None]) -> None:
        self.token = int.from_bytes(os.urandom(7))
        self.number = 0  # The key of the session's row.
        self.fence = 0
        self._on_cancel: Callable[[], None] | None = on_cancel
        _tokens.add(self.token)

    @property
    def ended(self) -> bool:
        return self.token not in _tokens

    def end(self) -> None:
        """Stop the renewals. Unless the row is cleared too, other processes wait for the expiry."""
        _tokens.discard(self.token)

    def mute(self) -> None:
        """The holder is letting go, so a renewal under way must not take that for a cancel."""
        self._on_cancel = None

    def cancel(self) -> None:
        """Tell the holder, once, that its run is cancelled or its session taken."""
        on_cancel, self._on_cancel = self._on_cancel, None
        if on_cancel and not self.ended:
            with suppress(Exception):  # The other leases depend on the calling thread.
                on_cancel()


class LeaseKeeper(Generic[Kept]):
    """The leases of one store, which the store renews on a thread of its own."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, int], Kept] = {}

    def add(self, lease: Lease, kept: Kept) -> None:
        self._kept[lease.header.uid, lease.fence] = kept

    def require(self, lease: Lease) -> Kept:
        if kept := self._kept.get((lease.header.uid, lease.fence)):
            return kept
        raise lost(lease)

    def pop(self, lease: Lease) -> Kept | None:
        return self._kept.pop((lease.header.uid, lease.fence), None)

    def __contains__(self, lease: Lease) -> bool:
        return (lease.header.uid, lease.fence) in self._kept

    def __len__(self) -> int:
        return len(self._kept)

    def live(self) -> list[Kept]:
        """The leases to renew. One has ended if the task that asked for it was cancelled."""
        for key, kept in self._kept.copy().items():
            if kept.ended:
                self._kept.pop(key, None)
        return list(self._kept.values())


def is_alive(token: int | None, system: str, pid: int, renewed: float) -> bool:
    """Whether the lease that a session's row describes still stands."""
    if token is None:
        return False
    here = system == this_system()
    if here and pid == os.getpid():
        return token in _tokens  # So a release that a full disk refused holds nobody up here.
    # `abs`, so that a clock that is set back does not keep a dead holder's lease.
    return abs(time.time() - renewed) < EXPIRE and not (here and has_exited(pid))


@cache
def this_system() -> str:
    """A name that two processes share only if a process id means the same to both."""
    if sys.platform != "linux":
        return f"{sys.platform} {socket.gethostname()}"
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return os.urandom(16).hex()


def has_exited(pid: int) -> bool:
    """True only if certain. A reused process id looks alive, and its lease is left to expire."""
    if sys.platform == "win32":
        return False  # There, signal 0 is Ctrl-C.
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    with suppress(OSError):
        # A killed process keeps its id until its parent waits for it.
        if os.readlink("/proc/self") == str(os.getpid()):  # Else /proc is another namespace's.
            return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] == b"Z"
    return False


if hasattr(os, "register_at_fork"):
    # A child may be the first process of a new namespace.
    os.register_at_fork(after_in_child=this_system.cache_clear)
