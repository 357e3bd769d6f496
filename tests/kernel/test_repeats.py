"""G1 and G2 where a filter or a timeout comes between a caller and its work."""

import asyncio

import pytest

from retinue import (
    AgentError,
    Allow,
    Answer,
    BaseFilter,
    ChainAgent,
    FunctionAgent,
    FunctionTool,
    Retry,
    Runner,
    ToolError,
)
from retinue.testing import call
from tests.support.parts import fails, llm, results, run


@pytest.mark.parametrize("hook", ["model", "tool"])
async def test_a_verb_after_the_call_is_refused_and_one_before_it_is_not(hook):
    async def before(self, ctx, request, call_next):
        await ctx.step("note", int, idempotent=True)
        return await call_next(request)

    async def after(self, ctx, request, call_next):
        await call_next(request)
        await ctx.ask("Send it?")

    def agent(wrap):
        filters = [type("Hook", (BaseFilter,), {hook: wrap})()]
        return llm(
            "a", call("f"), "Done", tools=[FunctionTool(lambda: 1, name="f")], filters=filters
        )

    assert (await run(agent(before))).text == "Done"
    with pytest.raises(AgentError, match="no verb after call_next"):
        await run(agent(after))


class Again(BaseFilter):
    async def agent(self, ctx, request, call_next):
        try:
            return await call_next(request)
        except AgentError:
            return await call_next(request)

    tool = agent


@pytest.mark.parametrize(("decision", "times"), [(Retry(), 2), (Answer(None), 1)])
async def test_an_agent_that_is_run_again_asks_before_it_repeats_an_effect(decision, times):
    paid = []
    payer = FunctionAgent(lambda ctx: ctx.step("pay", paid.append, 5), name="payer")
    runner = Runner(ChainAgent("c", sub_agents=[payer, fails("last", times=1)], filters=[Again()]))

    (doubt,) = (await runner.run("Go", session_id="s")).pending
    assert (doubt.kind, doubt.tool, paid) == ("in_doubt", "pay", [5])
    assert (await runner.resume("s", {doubt.id: decision})).text == "last works"
    assert paid == [5] * times


async def test_one_approval_does_not_cover_a_reentrant_tools_second_try():
    paid = []

    async def pay(tool_context):
        await tool_context.step("charge", lambda: paid.append(5) or 1 / 0)

    tool = FunctionTool(pay, reentrant=True, requires_approval=True, filters=[Again()])
    runner = Runner(llm("a", call("pay"), "Done", tools=[tool]))
    paused = await runner.run("Go", session_id="s")
    result = await runner.resume("s", {paused.pending[0].id: Allow()})
    assert ([item.kind for item in result.pending], paid) == (["in_doubt"], [5])


class Impatient(BaseFilter):
    async def tool(self, ctx, request, call_next):
        try:
            async with asyncio.timeout(0.2):
                return await call_next(request)
        except TimeoutError:
            raise ToolError("Too slow") from None


@pytest.mark.parametrize("by_filter", [False, True])
async def test_any_timeout_leaves_an_effect_in_doubt(by_filter):
    paid = []

    async def charge(tool_context):
        paid.append(tool_context.idempotency_key)
        await asyncio.Event().wait()

    async def pay(tool_context):
        return await tool_context.step("charge", charge, tool_context)

    tool = FunctionTool(pay, reentrant=True, timeout=0.2)
    if by_filter:
        tool = FunctionTool(charge, name="pay", filters=[Impatient()])
    runner = Runner(agent := llm("a", call("pay"), "Done", tools=[tool]))

    (doubt,) = (await runner.run("Go", session_id="s")).pending
    await runner.resume("s", {doubt.id: Answer("It went through")})
    assert (results(agent), paid) == (["It went through"], [doubt.idempotency_key])
