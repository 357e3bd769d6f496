"""What waiting sessions cost a worker, and how soon one wakes: python benchmarks/waiting.py

For each store, a worker in another process idles beside 100 waiting sessions, and then beside
100,000. Signals and timers then wake some of them. It reads the worker's CPU time and memory from
Linux's /proc, and exits with 1 if a target is missed.
"""

import asyncio
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from retinue import FunctionAgent, Runner
from tests.postgres.server import MISSING, Postgres

FEW, MANY = 100, 100_000
WAKES, IDLE = 300, 10.0
MAX_CPU, MAX_GROWTH, MAX_DELAY = 0.02, 1.05, 1.0


async def parcel(ctx):
    """Replies with the seconds from what should wake it until its code runs."""
    try:
        due = await ctx.wait_for("delivered", timeout=float(ctx.message))
    except TimeoutError:
        due = ctx.run_log.steps()["0.0"].wait.until
    return str(await ctx.step("note", lambda: time.time() - due, idempotent=True))


def runner_at(place):
    return Runner(FunctionAgent(parcel), session_service=place)


async def fill(runner, start, stop):
    """Store copies of a run that waits a day, since one write each is much quicker than a run."""
    store = runner.session_service.store
    header = await store.header("app", (await runner.run("86400")).session_id)
    rows = await store.rows(header)

    async def some(first):
        for number in range(start + first, stop, 64):
            await store.create(header.replace(id=f"s{number}", uid=f"u{number}"), rows, {})

    await asyncio.gather(*map(some, range(64)))


async def idle(pid):
    """The share of a core that the process uses, and its resident memory in MiB."""

    def used():
        tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
        return sum(int(path.read_text().split()[0]) for path in tasks) / 1e9

    await asyncio.sleep(3)
    before = used()
    await asyncio.sleep(IDLE)
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])  # noqa: ASYNC240
    return (used() - before) / IDLE, pages * os.sysconf("SC_PAGE_SIZE") / 2**20


async def delays(runner, ids):
    """The median and the 99th percentile. Only the worker does any work."""
    found = []
    for session_id in ids:
        while (result := await runner.result(session_id)).status != "ok":  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        found.append(float(result.text))
    return sorted(found)[len(found) // 2], sorted(found)[len(found) * 99 // 100]


async def wake(runner):
    signalled = [f"s{number}" for number in random.Random(0).sample(range(MANY), WAKES)]
    for session_id in signalled:
        await runner.signal(session_id, "delivered", time.time())
        await asyncio.sleep(0.02)
    by_signal = await delays(runner, signalled)
    timed = [(await runner.run(str(3 + number / 50))).session_id for number in range(WAKES)]
    return by_signal, await delays(runner, timed)


async def measure(name, place):
    async with runner_at(place) as runner:
        await fill(runner, 0, FEW)
        with subprocess.Popen([sys.executable, __file__, place]) as worker:  # noqa: ASYNC220
            try:
                cpu_few, memory_few = await idle(worker.pid)
                await fill(runner, FEW, MANY)
                cpu, memory = await idle(worker.pid)
                signal, timer = await wake(runner)
            finally:
                worker.kill()
    print(f"{name}, idle beside {FEW}: {cpu_few:.2%} of a core, {memory_few:.1f} MiB")
    print(f"{name}, idle beside {MANY:,}: {cpu:.2%} of a core, {memory:.1f} MiB")
    for kind, (median, p99) in ("signal", signal), ("timer", timer):
        print(f"{name}, woken by a {kind}: median {median:.3f} s, p99 {p99:.3f} s", flush=True)
    is_light = cpu < MAX_CPU and memory <= memory_few * MAX_GROWTH
    return is_light and max(signal[1], timer[1]) < MAX_DELAY


def main():
    with tempfile.TemporaryDirectory() as folder:
        met = asyncio.run(measure("SQLite", f"{folder}/waiting.db"))
    if MISSING:
        print(f"PostgreSQL is skipped. {MISSING}")
    else:
        with Postgres(fsync="on", shared_buffers="128MB") as server:
            met &= asyncio.run(measure("PostgreSQL", server.database()))
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    asyncio.run(runner_at(sys.argv[1]).work()) if sys.argv[1:] else main()
