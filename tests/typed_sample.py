"""User code for `test_types.py`, which gives it to mypy and pyright, and runs `main`."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, assert_type

from pydantic import BaseModel

from retinue import (
    Allow,
    BaseAgent,
    BaseFilter,
    Dispatcher,
    Event,
    FunctionAgent,
    FunctionTool,
    InvocationContext,
    Limits,
    LlmAgent,
    Message,
    Model,
    ModelRequest,
    ModelResponse,
    Pending,
    Reply,
    Runner,
    RunResult,
    RunStream,
    Session,
    State,
    Usage,
    events,
)
from retinue.pool import AgentPool, AgentTemplate, PooledAgent
from retinue.testing import ScriptedModel, call


class Receipt(BaseModel):
    euros: int


def refund(order: int, note: str = "") -> str:
    """Pay an order back."""
    return f"Paid order {order}{note}"


class Echo(Model):
    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        return ModelResponse(assert_type(request.messages[-1].text, str))


class Brief(BaseFilter):
    async def model(
        self,
        ctx: InvocationContext,
        request: ModelRequest,
        call_next: Callable[[ModelRequest], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        shorter = request.replace(instruction=f"{request.instruction} Be brief.")
        return await call_next(assert_type(shorter, ModelRequest))


class Panel(BaseAgent):
    async def run(self, ctx: InvocationContext) -> Reply:
        assert_type(ctx.message, str)
        assert_type(ctx.messages, list[Message])
        assert_type(ctx.state, State)

        # A step gives the JSON form of its function's result, or what a person answered for it.
        assert_type(await ctx.step("refund", refund, 7), Any)
        await ctx.step("refund", refund, 8, " at once")
        await ctx.step("wait", asyncio.sleep, 0, idempotent=True)
        await ctx.step("now", time.time)
        await ctx.step("throw", random.randint, 1, 6)
        await ctx.step("most", max, 1, 2)
        await ctx.step("add", lambda a, b: a + b, 1, 2)

        (member,) = self.sub_agents
        replies = await ctx.parallel([member, (member, "Why?"), lambda ctx: ctx.call(member)])
        assert_type(replies, list[Reply])
        return assert_type(await ctx.call(member, replies[0].text), Reply)


async def a_run_and_its_result() -> None:
    model = ScriptedModel([call("refund", order=7), '{"euros": 32}'])
    tool = FunctionTool(refund, requires_approval=lambda order: order > 5)
    desk = LlmAgent("desk", model=model, tools=[tool], output_schema=Receipt, filters=[Brief()])
    async with Runner(desk, limits=Limits(model_calls=5)) as runner:
        assert_type(runner, Runner[Receipt])
        paused = await runner.run("Refund 7", state={"tier": "gold"})
        (pending,) = assert_type(paused.pending, list[Pending])
        done = await runner.resume(paused.session_id, {pending.id: Allow()})
        session = await runner.session_service.get_session(session_id=done.session_id)
    assert_type(session, Session | None)
    assert_type(done.text, str)
    assert_type(done.state, dict[str, Any])
    assert_type(done.messages, list[Message])
    assert_type(done.events, list[Event])
    assert_type(done.usage, Usage)
    assert_type(done.usage.cost, float | None)
    assert assert_type(done.output, Receipt) == Receipt(euros=32)


async def a_stream() -> None:
    model = ScriptedModel([call("refund", order=7), "Paid."])
    runner, seen = Runner(LlmAgent("desk", model=model, tools=[refund])), []
    async with runner.stream("Refund 7") as run:
        assert_type(run, RunStream)
        async for event in run:
            assert_type(event, Event)
            if event.kind == "text_delta":
                seen.append(assert_type(event, events.TextDelta).text)
            elif isinstance(event, events.ToolCalled):
                seen.append(assert_type(event.tool, str))
            match event.kind:
                case "tool_executed":
                    seen.append(assert_type(event, events.ToolExecuted).text)
    assert_type(run.result, RunResult)
    assert seen == ["refund", "Paid order 7", "Paid."]


async def an_agent_of_ones_own() -> None:
    runner = Runner(Panel("panel", sub_agents=[LlmAgent("member")]), model=Echo())
    dispatcher: Dispatcher = runner
    job = await dispatcher.submit("Hello")
    assert assert_type(await job.result(), RunResult).status == "ok"


async def a_pool() -> None:
    async with AgentPool([AgentTemplate(id="echo")], model=Echo()) as pool:
        agent = assert_type(await pool.create("echo-1", template_id="echo"), PooledAgent)
        assert_type(pool.list(), list[str])
        assert assert_type(await agent.send("Hello"), RunResult).text == "Hello"


def main() -> None:
    for part in a_run_and_its_result, a_stream, an_agent_of_ones_own, a_pool:
        asyncio.run(part())
    greeter = FunctionAgent(lambda ctx: assert_type(ctx, InvocationContext).message, name="greeter")
    assert assert_type(Runner(greeter).run_sync("Hello"), RunResult).text == "Hello"
