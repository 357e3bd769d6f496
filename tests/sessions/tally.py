"""Eight processes that each add 1 and append an item 100 times, and are killed at random."""

import asyncio
import random

from retinue import FunctionAgent, Runner

WORKERS, TURNS = 8, 100


@FunctionAgent
async def tally(ctx):
    ctx.state.add("app:count", 1)
    await ctx.step(
        "note", lambda: ctx.state.setdefault("app:items", []).append(ctx.message), idempotent=True
    )


async def work(store, name, say):
    """Go on from wherever the session `name` stands, and `say` each turn as it begins."""
    async with Runner(tally, session_service=store) as runner:
        session = await runner.session_service.get_session(session_id=name)
        if session and session.status == "crashed":
            await runner.resume(name)
        for turn in range(len(session.runs) if session else 0, TURNS):
            say(turn)
            await runner.run(f"{name} {turn}", session_id=name)


async def survive_kills(service, start):
    async def supervise(name):
        rng = random.Random(name)
        for last_turn in sorted(rng.sample(range(TURNS - 10), 2)):
            child = start(name)
            while await asyncio.to_thread(child.hear) < last_turn:
                pass
            await asyncio.sleep(rng.random() / 100)
            child.kill()
            child.wait()
        child = start(name)
        while child.poll() is None:
            await asyncio.sleep(0.05)
        assert (child.returncode, child.stderr.read()) == (0, "")

    names = [f"worker{number}" for number in range(WORKERS)]
    await asyncio.gather(*map(supervise, names))
    state = (await service.create_session()).state
    await service.close()
    assert state["app:count"] == WORKERS * TURNS
    assert sorted(state["app:items"]) == sorted(
        f"{n} {turn}" for n in names for turn in range(TURNS)
    )
