"""Reading many fast streams in batches, since waking for a delta costs more than parsing it."""

from __future__ import annotations

import asyncio

WINDOW = 0.018  # Seconds. With the time to read a batch, that adds under 25 ms to a delta.
BUSY = 8  # Streams that were read within one window. With fewer, nothing waits.
MAX_BATCH_BYTES = 2**15  # After a larger read, more is probably there already.


class ReadBatcher:
    """Pauses the connections of one busy loop, and resumes them all at the end of a window."""

    def __init__(self) -> None:
        self._window_end = 0.0
        self._active: set[int] = set()  # The connections that were read in this window.
        self._is_busy = False
        self._paused: list[asyncio.Transport] = []

    def note_read(self, transport: asyncio.Transport, now: float, gap: float) -> None:
        """`transport` has been read at the loop's time `now`, and its events come `gap` apart."""
        if now >= self._window_end:
            self._is_busy = len(self._active) >= BUSY and now < self._window_end + WINDOW
            self._window_end, self._active = now + WINDOW, set()
        self._active.add(id(transport))
        # A slow stream has no second event to put in a batch, so a pause would only cost.
        if self._is_busy and gap < WINDOW * 2 / 3 and transport.is_reading():
            if not self._paused:
                asyncio.get_running_loop().call_at(self._window_end, self._resume)
            self._paused.append(transport)
            transport.pause_reading()

    def _resume(self) -> None:
        paused, self._paused = self._paused, []
        for transport in paused:
            if not transport.is_closing():
                transport.resume_reading()
