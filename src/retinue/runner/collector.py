"""Pacing Python's cycle collector by the number of live runs.

The collector starts after a fixed number of new objects. Among thousands of runs it would go over
the same live objects again and again, and take more time than the runs do. So while many runs are
live, that number grows with theirs, which keeps garbage in proportion to the memory in use.
It falls only once most of them have ended, since a fall starts a collection of those that are left.
"""

from __future__ import annotations

import gc
import threading

MANY_RUNS = 128  # With fewer, the collector is as the program set it.
OBJECTS_PER_RUN = 250  # About twice what a small run holds.
FALL = 8  # The pace is kept until the runs are fewer by this factor.


class CollectorPacer:
    def __init__(self) -> None:
        self._runs = self._steps = 0
        self._theirs = self._ours = gc.get_threshold()
        self._lock = threading.RLock()  # A finalizer may end a run at any point.

    def count(self, change: int) -> None:
        """So many more runs are live, or fewer."""
        with self._lock:
            self._runs += change
            steps = self._runs // MANY_RUNS
            if not steps <= self._steps <= steps * FALL:
                self._steps = steps
                self._pace(steps * MANY_RUNS * OBJECTS_PER_RUN)

    def _pace(self, objects: int) -> None:
        if (current := gc.get_threshold()) != self._ours:
            self._theirs = current
        # The older generations count in collections of the youngest, which are now far apart.
        self._ours = (objects, 2, 2) if 0 < self._theirs[0] < objects else self._theirs
        if self._ours != current:
            gc.set_threshold(*self._ours)


pacer = CollectorPacer()
