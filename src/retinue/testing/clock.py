"""A clock under which a test does not wait."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from typing import Self

from retinue.kernel import UsageError, clock, deadline


class VirtualClock:
    """Inside its `with` block, time jumps ahead whenever there is nothing to do but wait for it.

    A short `ctx.sleep` ends at once, and `runner.wait` and `job.result` go straight to the next
    deadline. `runner.work()` moves no time, so use `advance` with it. The clock is that of the
    whole process, and between jumps it runs at the usual speed.
    """

    def __enter__(self) -> Self:
        self._before = clock.offset, clock.is_virtual
        clock.is_virtual = True
        return self

    def __exit__(self, *_: object) -> None:
        clock.offset, clock.is_virtual = self._before

    def now(self) -> datetime:
        return datetime.fromtimestamp(clock.time(), UTC)

    def advance(self, delay: float | timedelta | datetime) -> None:
        """Move on by some seconds or a timedelta, or to an aware datetime. It never goes back."""
        if not clock.is_virtual:
            raise UsageError("Enter the clock first: `with VirtualClock() as clock:`.")
        now = clock.time()
        clock.skip(deadline("The delay", delay, now) - now)


@contextmanager
def virtual_time() -> Iterator[None]:
    """The process has one clock, which is virtual from the first test's start to the last's end."""
    with _lock:
        if not _tests:
            _clock.enter_context(VirtualClock())
        _tests.append(None)
    try:
        yield
    finally:
        with _lock:
            _tests.pop()
            if not _tests:
                _clock.close()


_lock = threading.Lock()
_tests: list[object] = []
_clock = ExitStack()
