"""What the tests' workers run. Most take a folder as their message, and leave their marks there."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from retinue import FunctionAgent, FunctionTool, LlmAgent, Model, ModelResponse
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


class Abort(BaseException):
    pass


async def _broken(ctx):
    if ctx.message == "exit":
        sys.exit(3)
    if kind := {"Abort": Abort, "KeyboardInterrupt": KeyboardInterrupt}.get(ctx.message):
        raise kind("the-error-text")
    mark(ctx.message, "tried")
    raise KeyError("the-error-text")


async def _deadly(ctx):
    os.kill(os.getpid(), signal.SIGKILL)


def _echo(ctx):
    return {"said": [m.text for m in ctx.messages if m.role == "user"], "deps": ctx.deps}


async def _typed(ctx):
    return repr([ctx.state["price"], await ctx.ask("When?")])


async def _parcel(ctx):
    try:
        return await ctx.wait_for("delivered", timeout=float(ctx.message))
    except TimeoutError:
        return "late"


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


async def _effect(folder: str, name: str) -> str:
    await asyncio.sleep(0.05)  # So that a kill may come just before it, or just after.
    mark(folder, name)
    await asyncio.sleep(0.05)
    return name


async def reserve(folder: str, order: str) -> str:
    """Set the goods aside."""
    return await _effect(folder, f"reserve-{order}")


async def charge(folder: str, order: str) -> str:
    """Take the money."""
    return await _effect(folder, f"charge-{order}")


class Clerk(Model):
    async def generate(self, request, ctx):
        await asyncio.sleep(0.2)
        order, folder = request.messages[0].text.split(" ", 1)
        done = [message.text for message in request.messages if message.role == "tool"]
        if len(done) == 2:
            return ModelResponse(" ".join(done))
        return ModelResponse(
            "", [call(["reserve", "charge"][len(done)], folder=folder, order=order)]
        )


async def _shop(ctx):
    """An order waits for its clerk, then for two scans, then for a time. Others are echoed."""
    if not ctx.message[0].isdigit():
        return f"re: {ctx.message}"
    sold = await ctx.call(clerk, ctx.message)
    scans = [await ctx.wait_for("scan") for _ in range(2)]
    with suppress(TimeoutError):
        scans.append(await ctx.wait_for("scan", timeout=1))
    return f"{sold.text} {scans}"


clerk = LlmAgent(
    name="clerk", model=Clerk(), tools=[reserve, FunctionTool(charge, requires_approval=True)]
)
shop = FunctionAgent(_shop, name="shop", sub_agents=[clerk])
steps = FunctionAgent(_steps, name="steps")
risky = FunctionAgent(_risky, name="risky")
broken = FunctionAgent(_broken, name="broken")
deadly = FunctionAgent(_deadly, name="deadly")
typed = FunctionAgent(_typed, name="typed")
parcel = FunctionAgent(_parcel, name="parcel")
echo = FunctionAgent(_echo, name="echo")
desk = LlmAgent(
    name="desk",
    model=FunctionModel(_answer),
    tools=[FunctionTool(refund, requires_approval=True)],
    output_schema=Receipt,
)
