"""Keeping this process's leases alive, and telling whether another's is.

A wrong guess that a holder is dead would end its run, but never mix two writers: every write
checks the fencing number.
"""

from __future__ import annotations

import os
import socket
import sqlite3
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

RENEW = 1.0
EXPIRE = 8.0

_tokens: set[int] = set()  # Of the leases in this process, whichever store object has them.


@dataclass(slots=True)
class Held:
    number: int  # The session's.
    token: int
    on_cancel: Callable[[], None] | None


class Leases:
    """The leases of one store, by session uid and fencing number."""

    def __init__(self) -> None:
        self.held: dict[tuple[str, int], Held] = {}
        self._renewed = time.monotonic()

    def tend(self, db: sqlite3.Connection) -> None:
        """Tell the holders that are cancelled or replaced, and renew when it is time."""
        for key, held in self.held.copy().items():
            if held.token not in _tokens:  # Whoever asked for it was cancelled.
                self.held.pop(key, None)
        leases = list(self.held.values())
        # One statement for all: beside a busy loop, each costs a wait for the interpreter's lock.
        numbers = ",".join(str(held.number) for held in leases)
        tokens = ",".join(str(held.token) for held in leases)
        ours = f"number IN ({numbers}) AND token IN ({tokens})"
        query = f"SELECT group_concat(token) FROM sessions WHERE {ours} AND NOT cancelled"
        undisturbed = set((db.execute(query).fetchone()[0] or "").split(","))
        for held in leases:
            if str(held.token) not in undisturbed and (on_cancel := held.on_cancel):
                held.on_cancel = None
                with suppress(Exception):  # The other leases depend on this thread.
                    on_cancel()
        if time.monotonic() - self._renewed >= RENEW:
            db.execute(f"UPDATE sessions SET renewed = ? WHERE {ours}", [time.time()])
            self._renewed = time.monotonic()


def new_token() -> int:
    """The mark of one lease. Until `drop_token`, this process takes that lease to be alive."""
    token = int.from_bytes(os.urandom(7))
    _tokens.add(token)
    return token


def drop_token(token: int) -> None:
    _tokens.discard(token)


def is_alive(token: int | None, system: str, pid: int, renewed: float) -> bool:
    """Whether the lease that a session's row describes still stands."""
    if token is None:
        return False
    here = system == this_system()
    if here and pid == os.getpid():
        return token in _tokens  # So a release that a full disk refused holds nobody up here.
    # `abs`, so that a clock that is set back does not keep a dead holder's lease.
    return abs(time.time() - renewed) < EXPIRE and not (here and _has_ended(pid))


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


def _has_ended(pid: int) -> bool:
    """True only if it is certain. A reused id looks alive, and its lease is left to expire."""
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
