"""The agents that these tests run, here and in child processes."""

import asyncio

from retinue import FunctionAgent, FunctionTool, LlmAgent
from retinue.testing import FunctionModel, call


@FunctionAgent
async def counter(ctx):
    """Loses an update if two run at once."""
    seen = ctx.state.get("count", 0)
    await ctx.step("think", asyncio.sleep, 0, idempotent=True)
    ctx.state["count"] = seen + 1
    return str(seen + 1)


@FunctionAgent
async def asker(ctx):
    return await ctx.ask("Which order?")


def desk(pay):
    """Asks for approval to call `pay(5)`, and replies with what came of it."""

    def refund(amount: int) -> str:
        pay(amount)
        return f"Paid {amount}"

    def answer(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call("refund", amount=5)

    tool = FunctionTool(refund, requires_approval=True)
    return LlmAgent("desk", model=FunctionModel(answer), tools=[tool])


class Gate:
    """An agent that holds its session, inside a step, until the test opens the gate."""

    def __init__(self):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()
        self.agent = FunctionAgent(self.run, name="gate")

    async def run(self, ctx):
        await ctx.step("wait", self.wait)
        return "through"

    async def wait(self):
        self.reached.set()
        await self.opened.wait()
