"""What a broadcast and an idle pooled agent cost: python benchmarks/pool.py"""

import asyncio
import gc
import statistics
import tempfile
import time
import tracemalloc

from retinue import Model, ModelResponse
from retinue.pool import AgentPool, AgentTemplate, Room

TEMPLATE = AgentTemplate(id="member", system_prompt="You argue {position}.", tools=["task_run"])


class Slow(Model):
    async def generate(self, request, ctx):
        await asyncio.sleep(0.05)
        return ModelResponse("I hold to my view. " * 12)


async def fill(pool):
    room = Room(pool)
    for n in range(50):
        await pool.create(f"a{n}", template_id="member", metadata={"position": "pro"})
        room.join(f"M{n}", f"a{n}")
    return room


async def median_ms(work):
    times = []
    for _ in range(9):
        began = time.perf_counter()
        await work()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


async def measure(label, store):
    async with AgentPool([TEMPLATE], session_service=store(), model=Slow()) as pool:
        room = await fill(pool)
        one = await median_ms(lambda: room.say("M0", "@M1 Well?"))
        everyone = await median_ms(lambda: room.say("M0", "Well?"))
    async with AgentPool([TEMPLATE], session_service=store(), model=Slow()) as pool:
        tracemalloc.start()
        await (await fill(pool)).say("Moderator", "Well?")
        gc.collect()
        kib = tracemalloc.get_traced_memory()[0] / 50 / 1024
        tracemalloc.stop()
    print(
        f"{label}: one reply {one:.0f} ms, 49 replies {everyone:.0f} ms ({everyone / one:.1f}x), "
        f"an idle agent after one turn {kib:.0f} KiB"
    )


async def main():
    await measure("memory", lambda: None)
    with tempfile.TemporaryDirectory() as folder:
        await measure("SQLite", lambda: f"{folder}/{time.time_ns()}.db")


if __name__ == "__main__":
    asyncio.run(main())
