"""How the cost of a graph grows with its size: python benchmarks/graph.py"""

import asyncio
import time
from itertools import pairwise

from retinue import END, START, Runner, StateGraph


async def count(state):
    return {"count": state.get("count", 0) + 1}


def line(names):
    return pairwise([START, *names, END])


def fan(names):
    *branches, join = names
    return [*((START, b) for b in branches), *((b, join) for b in branches), (join, END)]


def ladder(names):
    """Diamonds in a row, each with one branch longer than the other."""
    edges, last = [], START
    for a, b, c, join in zip(*[iter(names)] * 4, strict=True):
        edges += [(last, a), (last, b), (b, c), (a, join), (c, join)]
        last = join
    return [*edges, (last, END)]


async def cost(shape, size):
    """The least CPU time, in ms, of seven times building, compiling and running the graph."""
    times = []
    for _ in range(7):
        began = time.process_time()
        names = [f"node{number}" for number in range(size)]
        graph = StateGraph(reducers={"count": max})
        for name in names:
            graph.add_node(name, count)
        for edge in shape(names):
            graph.add_edge(*edge)
        await Runner(graph.compile()).run("Go")
        times.append(time.process_time() - began)
    return min(times) * 1000


async def main():
    for shape in line, fan, ladder:
        small, large = await cost(shape, 100), await cost(shape, 1000)
        print(
            f"{shape.__name__:7} 100: {small:.1f} ms  1,000: {large:.1f} ms  {large / small:.1f}x"
        )


if __name__ == "__main__":
    asyncio.run(main())
