"""The time of day, which a test may move."""

from __future__ import annotations

import time
from datetime import datetime, timedelta
from math import inf

from retinue.kernel.types.errors import UsageError

Delay = float | timedelta | datetime

LATEST = 253_402_214_400  # The last day that a `datetime` holds.
VIRTUAL_PAUSE = 0.002


class Clock:
    """The system's clock, plus an `offset` that only a virtual clock sets. Leases ignore it."""

    def __init__(self) -> None:
        self.offset = 0.0
        self.is_virtual = False
        self.waiters: dict[object, float] = {}  # Each with the time for which it waits.

    def time(self) -> float:
        """Seconds since the epoch."""
        return time.time() + self.offset

    def pause(self, seconds: float) -> float:
        """How long to sleep before a look at what is due in `seconds`, since the clock may jump."""
        return min(seconds, VIRTUAL_PAUSE) if self.is_virtual else seconds

    def skip(self, seconds: float) -> None:
        """Let `seconds` pass at once, if the clock is virtual."""
        if self.is_virtual and 0 < seconds < inf:
            self.offset += seconds


clock = Clock()


def deadline(name: str, delay: object, now: float) -> float:
    """The time at which the argument `name`, given at `now`, ends. That may be in the past."""
    end = None
    if isinstance(delay, datetime):
        if delay.utcoffset() is None:
            raise UsageError(
                f"{name} is {delay}, which has no time zone, so servers could disagree on it. "
                "Give an aware datetime, such as datetime.now(UTC) + timedelta(days=3)."
            )
        end = delay.timestamp()
    elif isinstance(delay, timedelta):
        end = now + delay.total_seconds()
    elif isinstance(delay, int | float) and not isinstance(delay, bool) and abs(delay) < LATEST:
        end = now + delay
    if end is None or end > LATEST:
        raise UsageError(
            f"{name} is {delay!r:.80}. Give seconds, a timedelta or an aware datetime, before the "
            "year 9999."
        )
    return end
