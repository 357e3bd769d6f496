"""Planted mistakes for `test_types.py`. A checker must reject the marked lines, and no other."""

from dataclasses import dataclass

from retinue import (
    Allow,
    ChainAgent,
    Event,
    FunctionAgent,
    InvocationContext,
    Limits,
    LlmAgent,
    Runner,
    RunResult,
    Session,
    TeamAgent,
    tool,
)
from retinue.pool import AgentStatus, AgentTemplate


@dataclass
class Shop:
    stock: dict[str, int]


@dataclass
class Order:
    total: int


def refund(order: int) -> str:
    return f"Paid order {order}"


async def deps(ctx: InvocationContext[Shop], untyped: InvocationContext) -> None:
    print(ctx.deps.stock["kettle"] + 1, untyped.deps.anything)
    print(ctx.deps.stok)  # wrong
    print(ctx.deps.stock[7])  # wrong


async def output_schema(ctx: InvocationContext) -> None:
    clerk, other = LlmAgent("clerk", output_schema=Order, tools=[refund]), LlmAgent("other")
    runner = Runner(clerk)
    print(runner.run_sync("Go").output.total + 1)
    print(runner.run_sync("Go").output.totl)  # wrong
    print((await runner.run("Go")).output.total + "1")  # wrong
    print((await runner.resume("s1")).output.totl)  # wrong
    print(runner.stream("Go").result.output.totl)  # wrong
    print((await ctx.call(clerk)).output.totl)  # wrong
    print(Runner(LlmAgent("a", output_schema=list[Order])).run_sync("Go").output.total)  # wrong
    team = TeamAgent("team", members=[other], output_schema=Order)
    print(Runner(team).run_sync("Go").output.totl)  # wrong

    # With no schema, or if a transfer may bring another agent's reply, anything goes.
    print(Runner(other).run_sync("Go").output.anything)
    router = LlmAgent("router", output_schema=Order, sub_agents=[other])
    print(Runner(router).run_sync("Go").output.anything)
    print(Runner(ChainAgent("all", sub_agents=[clerk, other])).run_sync("Go").output.anything)
    print(LlmAgent("maybe", output_schema=Order | None))


async def steps(ctx: InvocationContext) -> None:
    order = await ctx.step("load", Order, 80, returns=Order)
    print(order.total, (await ctx.step("load", Order, 80))["total"])
    print(order.totl)  # wrong
    print(order["total"])  # wrong
    await ctx.step("refund", refund, "seven")  # wrong
    await ctx.step("refund", refund)  # wrong
    await ctx.step("refund", refund(7))  # wrong


def statuses(result: RunResult, session: Session, pooled: AgentStatus, event: Event) -> None:
    print(result.status == "paused", session.status == "ok", pooled.state == "READY")
    print(result.status == "pause")  # wrong
    print(session.status == "done")  # wrong
    print(pooled.state == "ready")  # wrong
    print(result.pending[0].kind == "approve")  # wrong
    print(event.kind == "text-delta")  # wrong
    print(event.text)  # wrong
    if event.kind == "agent_end":
        print(event.status == "okay")  # wrong


@tool(read_only=True)
def stock(item: str) -> int:
    return len(item)


@tool(readonly=True)  # wrong
def misspelt() -> None: ...


@tool(read_only="yes")  # wrong
def mistyped() -> None: ...


def tools() -> None:
    print(LlmAgent("shop", tools=[stock]), stock("kettle") + 1)
    stock(7)  # wrong
    print(stock("kettle").upper())  # wrong


async def options(runner: Runner, ctx: InvocationContext) -> None:
    Runner(refund)  # wrong
    LlmAgent("desk", instructions="Help.")  # wrong
    LlmAgent("desk", tools=["refund"])  # wrong
    LlmAgent("desk", next_turn="last")  # wrong
    ChainAgent("steps", sub_agents=[refund])  # wrong
    FunctionAgent(refund)  # wrong
    AgentTemplate(id="lead", subagents={"depth": 1})  # wrong
    Limits(model_calls="5")  # wrong
    runner.run("Hello")  # wrong
    await runner.run("Hello", session="s1")  # wrong
    await runner.resume("s1", {"id": Allow})  # wrong
    ctx.call("writer")  # wrong
    await ctx.parallel(["writer"], on_error="ignore")  # wrong
    (await ctx.call("writer")).text = "Changed"  # wrong
    print(runner.run_sync("Hello").txt)  # wrong
