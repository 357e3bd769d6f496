"""What a run costs, and how that grows with its size: python benchmarks/overhead.py

Time is the CPU time of all threads: the median of several runs, with the garbage collector on.
Memory is the peak of Python's allocations in one more run.
"""

import asyncio
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import shapes
from shapes import QUESTION


async def plain(agent, store=None, **options):
    runner = shapes.runner(agent, store)
    return runner, lambda: runner.run(QUESTION, **options)


async def turn(number, store):
    runner, run = await plain(shapes.chat(), store, session_id="long")
    for _ in range(number - 10):
        await run()
    return runner, run


async def at_once(count):
    runner = shapes.runner(shapes.tools(), latency=0.05)
    return runner, lambda: asyncio.gather(*(runner.run(QUESTION) for _ in range(count)))


def with_state(megabytes, store):
    rows = [{"id": n, "text": f"{n:080}"} for n in range(megabytes * 10_000)]
    return plain(shapes.fanout(50), store, state={"rows": rows})


# name: (the usual size, a function of a size and a SQLite path)
WORKLOADS = {
    "a tool call, among n tools": (20, lambda n, _: plain(shapes.tools(n))),
    "a chain of n": (10, lambda n, _: plain(shapes.chain(n))),
    "a chain of n, on SQLite": (10, lambda n, db: plain(shapes.chain(n), db)),
    "n branches and a join": (50, lambda n, _: plain(shapes.fanout(n))),
    "a cycle of n rounds": (20, lambda n, _: plain(shapes.cycle(n))),
    "turn n, on SQLite": (300, turn),
    "n runs at once": (1000, lambda n, _: at_once(n)),
    "50 branches over n MB of state, on SQLite": (1, with_state),
}


async def cost(prepare, size):
    """Milliseconds and MiB."""
    with tempfile.TemporaryDirectory() as folder:
        runner, run = await prepare(size, Path(folder, "sessions.db"))
        async with runner:
            await run()
            times = []
            while len(times) < 3 or (len(times) < 15 and sum(times) < 1):
                began = time.process_time()
                await run()
                times.append(time.process_time() - began)
            tracemalloc.start()
            await run()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    return statistics.median(times) * 1000, peak / 2**20


async def main():
    print(f"{'':44}{'n':>6}{'ms':>10}{'MiB':>8}   at ten times n")
    for name, (size, prepare) in WORKLOADS.items():
        (ms, mib), (more_ms, more_mib) = await cost(prepare, size), await cost(prepare, size * 10)
        growth = f"{more_ms / ms:.1f}x the time, {more_mib / mib:.1f}x the memory"
        print(f"{name:44}{size:6}{ms:10.2f}{mib:8.2f}   {growth}", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
