"""Edited arguments, who decided, expiry, and decisions that meet changed code."""

import asyncio
from datetime import timedelta
from typing import Annotated

import msgspec
import pytest
from pydantic import AfterValidator

from retinue import (
    AgentError,
    Allow,
    Answer,
    BaseFilter,
    Decision,
    FunctionAgent,
    FunctionTool,
    ParallelAgent,
    ReplayMismatch,
    Runner,
    SessionError,
    SessionService,
    ToolCall,
    ToolError,
    UsageError,
)
from retinue.pool import AgentPool, AgentTemplate
from retinue.testing import ScriptedModel, VirtualClock, call
from tests.inbox.parts import pending_of
from tests.support.in_process import retinue
from tests.support.parts import llm


def refunds(paid, **options):
    def refund(euros: int) -> str:
        paid.append(euros)
        return "Paid"

    return FunctionTool(refund, **{"requires_approval": True} | options)


async def paused(runner):
    return (await runner.run("Go", session_id="s")).pending


@pytest.mark.parametrize("store", [None, "s.db"])
async def test_an_edit_runs_and_is_what_the_conversation_shows(store, tmp_path):
    paid = []
    agent = llm("a", call("refund", euros=9000), "Done", "Again", tools=[refunds(paid)])
    async with Runner(agent, session_service=store and tmp_path / store) as runner:
        (item,) = await paused(runner)
        result = await runner.resume("s", {item.id: Allow(arguments={"euros": 90})})
        later = await runner.run("And?", session_id="s")
        session = await runner.session_service.get_session(session_id="s")

    assert paid == [90]
    assert [e.arguments for e in result.events if e.kind == "tool_call"] == [{"euros": 90}]
    for seen in result, later, session, *agent.model.requests[1:]:
        assert seen.messages[1].tool_calls[0].arguments == {"euros": 90}


async def test_a_value_that_an_edit_leaves_alone_is_not_converted_twice():
    ran = []

    def order(cents: Annotated[int, AfterValidator(lambda n: n * 100)], note: str):
        ran.append((cents, note))

    tool = FunctionTool(order, requires_approval=True)
    runner = Runner(llm("a", call("order", cents=3, note="x"), "Done", tools=[tool]))
    (item,) = await paused(runner)
    await runner.resume("s", {item.id: Allow(arguments=item.arguments | {"note": "y"})})
    assert ran == [(300, "y")]


@pytest.mark.parametrize("bad", [{"euros": "lots"}, {}, {"euros": 1, "to": "me"}, [1]])
async def test_a_bad_edit_uses_up_no_decision(bad):
    paid = []
    both = [llm(name, call("refund", euros=5), "Done", tools=[refunds(paid)]) for name in "ab"]
    runner = Runner(ParallelAgent(name="p", sub_agents=both))
    one, two = await paused(runner)
    with pytest.raises(UsageError):
        await runner.resume("s", {one.id: Allow(), two.id: Allow(arguments=bad)})
    assert (paid, (await runner.result("s")).pending) == ([], [one, two])


async def test_a_bad_edit_of_a_tool_that_only_replay_finds_leaves_the_run_paused():
    paid = []

    async def flow(ctx):
        return (await ctx.call_tool(refunds(paid), ToolCall("refund", {"euros": 5}))).text

    runner = Runner(FunctionAgent(flow))
    (item,) = await paused(runner)
    with pytest.raises(UsageError, match="still pending"):
        await runner.resume("s", {item.id: Allow(arguments={"euros": "lots"})})
    now = await runner.result("s")
    assert (now.status, now.pending) == ("paused", [item])
    await runner.resume("s", {item.id: Allow()})
    assert paid == [5]


async def test_the_sender_of_a_bad_edit_to_a_live_run_gets_the_error():
    paid = []

    async def pay(ctx):
        return (await ctx.call_tool(refunds(paid), ToolCall("refund", {"euros": 5}))).text

    async def busy(ctx):
        while True:
            await ctx.step("work", asyncio.sleep, 0.01, idempotent=True)

    async with Runner(FunctionAgent(lambda ctx: ctx.parallel([pay, busy]), name="a")) as runner:
        job = await runner.submit("Go", session_id="s")
        item = await pending_of(runner)
        with pytest.raises(UsageError, match="still pending"):
            await runner.resume("s", {item.id: Allow(arguments={"euros": "lots"})})
        assert (paid, (await job.result()).pending) == ([], [item])


async def test_an_expired_approval_is_not_listed():
    tool = refunds([], approval_timeout=60)
    runner = Runner(llm("a", call("refund", euros=5), tools=[tool]))
    with VirtualClock() as clock:
        await paused(runner)
        assert len(await runner.session_service.list_pending()) == 1
        clock.advance(61)
        assert await runner.session_service.list_pending() == []


async def test_a_filter_judges_the_edit():
    class Cap(BaseFilter):
        async def tool(self, ctx, request, call_next):
            if request.arguments["euros"] > 100:
                raise ToolError("Too much.")
            return await call_next(request)

    paid = []
    runner = Runner(llm("a", call("refund", euros=5), "No", tools=[refunds(paid)]), filters=[Cap()])
    (item,) = await paused(runner)
    result = await runner.resume("s", {item.id: Allow(arguments={"euros": 500})})
    assert (paid, result.messages[2].text) == ([], "Too much.")


@pytest.mark.parametrize("kind", ["allow", "retry", "deny", "answer"])
def test_a_decision_takes_no_unknown_field(kind):
    with pytest.raises(msgspec.ValidationError, match="unknown field"):
        msgspec.convert({"type": kind, "args": {}}, Decision)


async def test_sessions_show_says_who_decided(tmp_path):
    agent = llm("a", call("refund", euros=80), "Done", tools=[refunds([])])
    async with Runner(agent, session_service=tmp_path / "s.db") as runner:
        (item,) = await paused(runner)
        await runner.resume("s", {item.id: Allow(arguments={"euros": 8})}, by="maria")
    shown = await asyncio.to_thread(retinue, "sessions", "show", "s", "--db", tmp_path / "s.db")
    (line,) = [line for line in shown.out.splitlines() if line.endswith("by maria")]
    assert "refund: allow" in line


@pytest.mark.parametrize("late", [Allow(), Answer("Paid"), None])
async def test_after_expiry_nothing_allows_the_call(late):
    paid = []
    tool = refunds(paid, approval_timeout=timedelta(milliseconds=5))
    runner = Runner(llm("a", call("refund", euros=80), "Sorry", tools=[tool]))
    (item,) = await paused(runner)
    assert item.expires_at == item.created_at + 0.005
    await asyncio.sleep(0.01)
    result = await runner.resume("s", late and {item.id: late}, by="maria")

    assert (paid, result.status, len(result.warnings)) == ([], "ok", bool(late))
    assert "expired" in result.messages[2].text
    service = runner.session_service
    decided = (await service.read(await service.require("app", "user", "s"))).run().decided[item.id]
    assert (decided.by, decided.source) == (None, "expiry")
    with pytest.raises(SessionError, match="has expired"):
        await runner.resume("s", {item.id: Allow()})


@pytest.mark.parametrize("change", ["renamed", "removed", "parameters", "agent", "raises"])
async def test_changed_code_uses_up_no_decision(change):
    def refund(cents: int): ...

    def broken(ctx):
        raise KeyError("new")

    paid, service = [], SessionService()
    old = llm("a", call("refund", euros=80), "Done", tools=[refunds(paid, approval_timeout=60)])
    new = {
        "renamed": llm("a", "Done", tools=[refunds(paid, name="pay_back")]),
        "removed": llm("a", "Done"),
        "parameters": llm("a", "Done", tools=[refund]),
        "agent": llm("b", "Done", tools=[refunds(paid)]),
        "raises": FunctionAgent(broken, name="a"),
    }[change]
    (item,) = await paused(Runner(old, session_service=service))
    edit = None if change == "parameters" else {"euros": 1}
    with pytest.raises(AgentError if change == "raises" else ReplayMismatch):
        await Runner(new, session_service=service).resume("s", {item.id: Allow(edit)})

    (session,) = await service.list_pending()
    assert (session.pending, session.messages[1].tool_calls[0].arguments) == ([item], {"euros": 80})
    await Runner(old, session_service=service).resume("s", {item.id: Allow()})
    assert paid == [80]


@pytest.mark.parametrize(
    "rule",
    [
        lambda ctx: ctx.user_id == "ann",
        lambda euros, tool_context: euros == 5 and tool_context.user_id == "ann",
        lambda ctx, given: given["euros"] == 5 and ctx.user_id == "ann",
    ],
)
async def test_requires_approval_may_take_the_context(rule):
    for user, status in ("ann", "paused"), ("bob", "ok"):
        agent = llm("a", call("refund", euros=5), "ok", tools=[refunds([], requires_approval=rule)])
        assert (await Runner(agent).run("Go", user_id=user)).status == status


async def test_deps_are_made_for_each_run_and_resume():
    made = []

    async def factory(user_id, session_id):
        made.append((user_id, session_id))
        if len(made) == 2:
            raise ConnectionError
        return len(made)

    async def flow(ctx):
        return f"{await ctx.ask('Well?')} {ctx.deps}"

    runner = Runner(FunctionAgent(flow), deps_factory=factory)
    (item,) = await paused(runner)
    with pytest.raises(ConnectionError):
        await runner.resume("s", {item.id: Answer("yes")})
    assert (await runner.resume("s", {item.id: Answer("yes")})).text == "yes 3"
    assert made == [("user", "s")] * 3


async def test_a_pool_makes_deps():
    def whose(tool_context) -> str:
        return tool_context.deps

    templates, model = [AgentTemplate(id="t", tools=[whose])], ScriptedModel([call("whose"), "ok"])
    async with AgentPool(templates, model=model, deps_factory=lambda _, id: id) as pool:
        result = await (await pool.create("one", template_id="t")).send("Go")
    assert result.messages[2].text == "one"
