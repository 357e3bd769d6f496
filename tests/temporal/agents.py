"""What the tests' workers run. Most take a folder as their message, and leave their marks there."""

import asyncio
import os
import signal
import sys
from pathlib import Path

from pydantic import BaseModel

from retinue import FunctionAgent, FunctionTool, LlmAgent
from retinue.testing import FunctionModel, call


def mark(folder: str, name: str) -> str:
    with open(Path(folder, "marks"), "a") as file:
        file.write(f"{name} {os.getpid()}\n")
    return name


def marks(folder: Path) -> list[tuple[str, int]]:
    lines = (folder / "marks").read_text().splitlines() if (folder / "marks").exists() else []
    return [(name, int(pid)) for name, pid in map(str.split, lines)]


async def gate(folder: str) -> None:
    """Wait for the file "open", or for one that is named after this process."""
    mark(folder, "gate")
    while not any(Path(folder, name).exists() for name in ("open", str(os.getpid()))):
        await asyncio.sleep(0.02)


async def _steps(ctx):
    await ctx.step("first", mark, ctx.message, "first")
    await ctx.step("gate", gate, ctx.message, idempotent=True)
    await ctx.step("last", mark, ctx.message, "last")
    return "done"


async def _risky(ctx):
    await ctx.step("gate", gate, ctx.message)
    return "done"


async def _broken(ctx):
    if ctx.message == "exit":
        sys.exit(3)
    mark(ctx.message, "tried")
    raise KeyError("the-error-text")


async def _deadly(ctx):
    os.kill(os.getpid(), signal.SIGKILL)


def _echo(ctx):
    return {"said": [m.text for m in ctx.messages if m.role == "user"], "deps": ctx.deps}


def refund(folder: str) -> str:
    """Pay the customer."""
    return mark(folder, "paid")


class Receipt(BaseModel):
    outcome: str


def _answer(request):
    last = request.messages[-1]
    if last.role == "tool":
        return Receipt(outcome=last.text).model_dump_json()
    return call("refund", folder=last.text)


steps = FunctionAgent(_steps, name="steps")
risky = FunctionAgent(_risky, name="risky")
broken = FunctionAgent(_broken, name="broken")
deadly = FunctionAgent(_deadly, name="deadly")
echo = FunctionAgent(_echo, name="echo")
desk = LlmAgent(
    name="desk",
    model=FunctionModel(_answer),
    tools=[FunctionTool(refund, requires_approval=True)],
    output_schema=Receipt,
)
