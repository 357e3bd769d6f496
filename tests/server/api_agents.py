"""One agent that does as its message says, for the API's tests. `retinue serve` can load it.

"wait NAME" runs until the file NAME exists. Each step that really ran adds a line to a log.
"""

import asyncio
import os
from pathlib import Path

from retinue import FunctionAgent, FunctionTool, LlmAgent
from retinue.testing import FunctionModel, call


def note(path, line):
    with open(path, "a", encoding="utf-8") as log:
        print(line, file=log)


def noted(path):
    return Path(path).read_text().split() if Path(path).exists() else []


async def desk(ctx):
    verb, _, rest = ctx.message.partition(" ")
    if verb == "wait":
        await ctx.step("before", note, f"{rest}.log", "before")
        ctx.emit("waiting")
        while not Path(rest).exists():
            await asyncio.sleep(0.02)
        await ctx.step("after", note, f"{rest}.log", "after")
    elif verb == "ask":
        answer = await ctx.ask("Which one?")
        await ctx.step("answered", note, f"{rest}.log", "answered")
        return f"You chose {answer}."
    elif verb == "fail":
        raise ValueError(rest or "It broke.")
    elif verb == "die":
        os._exit(7)
    elif verb == "linger":
        try:
            ctx.emit("waiting")
            await asyncio.sleep(600)
        finally:
            await asyncio.sleep(600)
    elif verb == "deps":
        return str(ctx.deps)
    elif verb == "media":
        return ctx.messages[-1].media[0].label
    elif verb == "flood":
        await ctx.step("begin", str)  # Deltas that come during a commit are sent as one piece.
        for _ in range(int(rest)):
            ctx.emit("x" * 100_000)
            await asyncio.sleep(0)
    ctx.state["turns"] = ctx.state.get("turns", 0) + 1
    return f"Done: {ctx.message}"


def refund(order: int) -> str:
    """Give the money back."""
    return f"Refunded {order}."


def cashier():
    def answer(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call("refund", order=7)

    tool = FunctionTool(refund, requires_approval=True)
    return LlmAgent(
        name="cashier", description="Refunds", model=FunctionModel(answer), tools=[tool]
    )


agent = FunctionAgent(desk, name="desk")
