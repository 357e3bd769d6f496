"""Reading many fast streams in batches, since waking for a delta costs more than parsing it.

A socket whose low-water mark is raised keeps its bytes in the kernel and does not wake the loop,
with or without TLS. One timer lowers all the marks at the end of each window.
"""

from __future__ import annotations

import asyncio
import os
import re
import sys
from socket import SO_RCVLOWAT, SOL_SOCKET, socket

# A delta waits for its window to end and then for its batch to be read: under 25 ms in all.
WINDOW = 0.021  # Seconds, less the time to read the last batch.
READ_SECONDS = 0.00006  # For each socket of a batch.
BUSY = 8  # Streams that were read within one window. With fewer, nothing waits.
LOW_WATER = 2**14  # Bytes that are worth waking for at once.

# Only on Linux from 4.18 does lowering the mark announce the bytes that are already there.
_RELEASE = os.uname().release if sys.platform == "linux" and hasattr(os, "uname") else ""
IS_SUPPORTED = [int(number) for number in re.findall(r"\d+", _RELEASE)[:2]] >= [4, 18]


class ReadBatcher:
    """Holds back the sockets of one busy loop until the end of each window."""

    def __init__(self) -> None:
        self._window_end = 0.0
        self._active: set[socket] = set()  # The sockets that were read in this window.
        self._is_busy = False
        self._window = WINDOW
        self._held: list[socket] = []

    def note_read(self, sock: socket, now: float, gap: float) -> None:
        """`sock` has been read at the loop's time `now`, and its events come `gap` apart."""
        if now >= self._window_end:
            # Windows follow without a gap, so that reading one batch does not put off the next.
            follows = now < self._window_end + WINDOW
            self._window_end = (self._window_end if follows else now) + self._window
            self._is_busy = follows and len(self._active) >= BUSY and IS_SUPPORTED
            self._active.clear()
        self._active.add(sock)
        # A slow stream has no second event to put in a batch, so holding it would only cost.
        if self._is_busy and gap < WINDOW * 2 / 3:
            if not self._held:
                asyncio.get_running_loop().call_at(self._window_end, self._release_all)
            self._held.append(sock)
            _set_mark(sock, LOW_WATER)

    def release(self, sock: socket) -> None:
        """End the wait of a socket whose stream is over, so that its next reply does not wait."""
        if self._held:
            _set_mark(sock, 1)

    def _release_all(self) -> None:
        for sock in self._held:
            _set_mark(sock, 1)
        self._window = max(WINDOW - len(self._held) * READ_SECONDS, WINDOW / 4)
        self._held.clear()


def _set_mark(sock: socket, size: int) -> None:
    try:  # noqa: SIM105, since `suppress` costs more than the system call
        sock.setsockopt(SOL_SOCKET, SO_RCVLOWAT, size)
    except OSError:  # The connection has been closed.
        pass
