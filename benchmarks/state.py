"""How the cost of state grows with its size: python benchmarks/state.py [SIZE]

Each case makes SIZE small changes to one value, and then ten times as many. Where cost follows the
change and not the value, each figure grows ten times.
"""

import asyncio
import operator
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from retinue import END, START, FunctionAgent, Limits, Runner, SessionService, StateGraph

LIMITS = Limits(calls=None)


def item(number):
    return {"title": f"Item {number}", "done": False}


def append(state, number):
    state["items"].append(item(number))


def extend(state, number):
    state["items"] += [item(number)]


def concatenate(state, number):
    state["items"] = state["items"] + [item(number)]


def unpack(state, number):
    state["items"] = [*state["items"], item(number)]


def tick(state, number):
    state["todo"][number]["done"] = True


def add_key(state, number):
    state["by_id"][f"id{number}"] = item(number)


def add_text(state, number):
    state["text"] += f"Note {number} of the meeting. "


def between_steps(change, size):
    async def agent(ctx):
        for number in range(size):
            change(ctx.state, number)
            await ctx.step("work", asyncio.sleep, 0, idempotent=True)

    return FunctionAgent(agent)


def under_reducer(reducer, size):
    async def node(state):
        return {"items": [item(state["n"])], "n": state["n"] + 1}

    graph = StateGraph(reducers={"items": reducer})
    graph.add_node("add", node)
    graph.add_edge(START, "add")
    graph.add_conditional_edges("add", lambda s: "add" if s["n"] < size else END, ["add", END])
    return graph.compile(name="loop")


CASES = {
    "state[k].append(x)": (between_steps, append),
    "state[k] += [x]": (between_steps, extend),
    "state[k] = state[k] + [x]": (between_steps, concatenate),
    "state[k] = [*state[k], x]": (between_steps, unpack),
    'state[k][i]["done"] = True': (between_steps, tick),
    "state[k][id] = x": (between_steps, add_key),
    "state[k] += text": (between_steps, add_text),
    "reducer operator.add": (under_reducer, operator.add),
    "reducer of your own": (under_reducer, lambda old, new: old + new),
}


async def run(agent, size, path):
    state = {"items": [], "by_id": {}, "text": "", "n": 0, "todo": [*map(item, range(size))]}
    async with Runner(agent, session_service=path, limits=LIMITS) as runner:
        await runner.run("Go", session_id="s", state=state)


async def measure(agent, size):
    """CPU seconds to run on SQLite and to read back, peak bytes in memory, and bytes stored."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        await run(agent, size, path := Path(folder, "timed.db"))
        ran = time.process_time()
        service = SessionService(path)
        await service.get_session(session_id="s")
        read = time.process_time()
        stored = len(await service.export_session(session_id="s"))
        await service.close()
    tracemalloc.start()
    await run(agent, size, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return ran - began, read - ran, peak, stored


async def main(size):
    await measure(between_steps(append, 10), 10)
    print(f"{size} changes against {10 * size}: {'run':>14} {'read':>6} {'memory':>6} {'bytes':>6}")
    for name, (build, how) in CASES.items():
        small, large = [await measure(build(how, n), n) for n in (size, 10 * size)]
        ratios = " ".join(f"{big / little:6.1f}" for little, big in zip(small, large, strict=True))
        print(f"{name:32} {ratios}   {large[0] / size * 100:.2f} ms a change")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 300))
