"""What a row of the table is, and how it is measured."""

import gc
import resource
import statistics
import time
import tracemalloc
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path


class Place:
    """What a row works on: size `n`, in the new database `db`. `stack` cleans up after it."""

    def __init__(self, n, db, folder, stack):
        self.n, self.db, self.folder, self.stack = n, db, folder, stack
        self.children = []  # The ids of live processes whose CPU counts.

    async def open(self):
        """Fill the database."""

    async def refresh(self):
        """Undo what earlier rows did to the size."""


@dataclass
class Group:
    """Rows that share their places. A row is an async function of a place."""

    place: type[Place]
    sizes: tuple[int, ...]
    unit: str
    rows: dict[str, Callable]
    calls: int = 1  # In each round. Above one, a call to warm up comes first.
    stored: bool = True
    weighed: bool = False  # Whether each row has a second, for its memory.


def expect(found, wanted):
    if found != wanted:
        raise RuntimeError(f"The work was not done: expected {wanted!r}, found {found!r:.500}")


def cpu_seconds(place):
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    threads = (path for pid in place.children for path in Path(f"/proc/{pid}/task").iterdir())
    live = sum(int((path / "schedstat").read_text().split()[0]) for path in threads) / 1e9
    return time.process_time() + ended.ru_utime + ended.ru_stime + live


async def milliseconds(row, place, calls):
    await place.refresh()
    if calls > 1:
        await row(place)
    else:
        gc.collect()
    times = []
    for _ in range(calls):
        began = cpu_seconds(place)
        await row(place)
        times.append(cpu_seconds(place) - began)
    return statistics.median(times) * 1000


async def mebibytes(row, place):
    tracemalloc.start()
    try:
        await row(place)
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


async def measure(group, new_db, folder, rounds):
    """Each row's figure at each size. Rows and sizes take turns, so that load slows all alike."""
    async with AsyncExitStack() as stack:
        places = [group.place(n, new_db(), folder, stack) for n in group.sizes]
        for place in places:
            await place.open()
        taken = {name: [] for name in group.rows}
        for _ in range(rounds):
            for name, row in group.rows.items():
                taken[name].append([await milliseconds(row, at, group.calls) for at in places])
        figures = {}
        for name, row in group.rows.items():
            figures[name] = [*map(statistics.median, zip(*taken[name], strict=True))]
            if group.weighed:
                figures[f"{name}, MiB"] = [await mebibytes(row, at) for at in places]
        return figures
