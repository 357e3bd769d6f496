"""What the SQLite store costs as sessions grow: python benchmarks/storage.py

It exits with 1 if a figure misses its bound. Times are CPU time, over all threads.
"""

import asyncio
import random
import string
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from retinue import Answer, FunctionAgent, LlmAgent, Model, ModelResponse, Runner, SessionService

QUESTION, REPLY = 41, 221  # Characters in each message.
rng = random.Random(0)


def text(length):
    """Never the same twice, since a repeated text would be stored once."""
    return "".join(rng.choices(string.ascii_lowercase + "     ", k=length))


class Chatter(Model):
    async def generate(self, request, ctx):
        return ModelResponse(text(REPLY))


CHAT = LlmAgent("chat", instruction="Keep it short.", model=Chatter())


async def cpu_ms(work):
    started = time.process_time()
    await work
    return (time.process_time() - started) * 1000


async def size_kib(path, turns):
    async with Runner(CHAT, session_service=path) as runner:
        for _ in range(turns):
            await runner.run(text(QUESTION), session_id="long")
    return path.stat().st_size / 1024


async def opening_ms(path, sessions):
    """To read one session through a new connection."""
    service = SessionService(path)
    ids = [f"{number:06}" for number in range(sessions)]
    for start in range(0, sessions, 1000):
        await asyncio.gather(
            *(
                service.create_session(session_id=id, state={"note": text(QUESTION)})
                for id in ids[start : start + 1000]
            )
        )
    times = []
    for id in rng.sample(ids, 100):
        await service.close()
        times.append(await cpu_ms(service.get_session(session_id=id)))
    await service.close()
    return median(times)


async def resuming_ms(path, steps):
    """To read a paused run in a new runner, replay its steps, and take it to its next pause."""

    async def write():
        return text(REPLY)

    @FunctionAgent
    async def worker(ctx):
        for _ in range(steps):
            await ctx.step("write", write, idempotent=True)
        while True:
            await ctx.ask("Go on?")

    async with Runner(worker, session_service=path) as runner:
        await runner.run("Work", session_id="s")
    times = []
    for _ in range(7):
        async with Runner(worker, session_service=path) as runner:
            (session,) = await runner.session_service.list_pending()
            times.append(await cpu_ms(runner.resume("s", {session.pending[0].id: Answer("Yes")})))
    return median(times)


async def compare(folder, measure, label, counts, most):
    """Print the figure at each count, and say whether the last is within `most` of the first."""
    figures = [await measure(folder / f"{measure.__name__}-{n}.db", n) for n in counts]
    for count, figure in zip(counts, figures, strict=True):
        print(f"{figure:9.1f} {label.format(count)}")
    ratio = figures[-1] / figures[0]
    print(f"{ratio:9.1f} times as much; the bound is {most}\n")
    return figures[0], ratio <= most


async def main(folder):
    kib, size = await compare(folder, size_kib, "KiB for {:,} turns", [300, 3000], 11)
    _, opening = await compare(
        folder, opening_ms, "ms to open a session among {:,}", [100, 100_000], 2
    )
    _, resuming = await compare(
        folder, resuming_ms, "ms to resume after {:,} steps", [500, 1500, 5000], 15
    )
    return kib <= 400 and size and opening and resuming


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not asyncio.run(main(Path(folder))))
