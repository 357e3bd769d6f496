"""The agents that the command is tried on. Their models keep no state, so any process can go on."""

import asyncio
import logging
import os
import subprocess
import sys
from pathlib import Path

from retinue import (
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    FunctionTool,
    LlmAgent,
    ParallelAgent,
    events,
    exit_loop,
)
from retinue.testing import FunctionModel, call

HOSTILE = "[red]a\x1b[2J\x9b\u202e\u200b\r\nAllow"


def says(text):
    return FunctionModel(lambda request: text)


def uses(tool_call):
    """A model that makes `tool_call`, and then repeats the result."""

    def answer(request):
        last = request.messages[-1]
        return f"Result: {last.text}" if last.role == "tool" else tool_call

    return FunctionModel(answer)


def function_agent(fn):
    return FunctionAgent(fn, name=fn.__name__)


async def until_released():
    while not os.path.exists("release"):
        await asyncio.sleep(0.01)


def refund(order: int, why: str) -> str:
    """Pay an order back."""
    with Path("ledger").open("a") as ledger:
        ledger.write(f"{order}\n")
    return "paid"


def order(number: int) -> str:
    """Look an order up."""
    return "shipped"


hosted = LlmAgent(name="hosted")
payer = LlmAgent(
    name="payer",
    model=uses(call("refund", order=7, why=HOSTILE + "x" * 600 + "end")),
    tools=[FunctionTool(refund, requires_approval=True)],
)
lookups = ParallelAgent(
    "lookups",
    sub_agents=[
        LlmAgent(name="orders", model=uses(call("order", number=7)), tools=[order]),
        LlmAgent(name="policy", model=says("30 days.")),
    ],
)
refine = CycleAgent(
    "refine",
    sub_agents=[
        LlmAgent(name="writer", model=says("It is on its way.")),
        LlmAgent(name="critic", model=says(call("exit_loop")), tools=[exit_loop]),
    ],
)
triage = LlmAgent(
    name="triage",
    model=says(call("transfer_to_agent", agent_name="shipping")),
    sub_agents=[ChainAgent("shipping", sub_agents=[lookups, refine])],
)


@function_agent
async def echo(ctx):
    if ctx.message == "wait":
        ctx.emit("Waiting for release")
        await until_released()
    if ctx.message == "fail":
        secret = "a local's value"
        raise KeyError(len(secret))
    ctx.state["last"] = ctx.message
    return "+".join(message.text for message in ctx.messages if message.role == "user")


@function_agent
async def noisy(ctx):
    print("printed")
    subprocess.run([sys.executable, "-Sc", "print('from a child')"], check=True)
    logging.getLogger("retinue").warning("Only logged.")
    ctx.emit(events.Warned("Mind the gap."))
    for done in range(101):
        ctx.emit(events.Progress("Downloading", done, 100))
    return HOSTILE


@function_agent
async def asker(ctx):
    if ctx.message == "wait":
        ctx.emit("Waiting for release")
        await until_released()
    return repr(await ctx.ask("Which colour?"))


@function_agent
async def sender(ctx):
    async def send():
        ctx.emit("Sending")
        await until_released()
        return "sent"

    return await ctx.step("send", send)


@function_agent
async def tall(ctx):
    def branch(name):
        async def count(ctx):
            for number in range(30):
                ctx.emit(f"{name} line {number}.\n")
            await until_released()
            return name

        return count

    await ctx.parallel([FunctionAgent(branch(name), name=name) for name in "abcdefgh"])
    return "Done."
