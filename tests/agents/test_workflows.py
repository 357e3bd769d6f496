"""Chains, parallels, cycles and escalation."""

import asyncio

import pytest

from retinue import (
    AgentError,
    AgentTool,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    ParallelAgent,
    Reply,
    UsageError,
    exit_loop,
)
from retinue.testing import call
from tests.support.parts import always, fails, llm, of_kind, read, run, started, writes

EXIT = call("exit_loop")


@pytest.mark.parametrize(("reply_from", "expected"), [(None, ("Two", "b")), ("a", ("One", "a"))])
async def test_a_chain_replies_as_the_last_that_spoke_or_the_one_named(reply_from, expected):
    agents = [llm("a", "One"), llm("b", "Two"), llm("c", "", allow_silence=True)]
    result = await run(ChainAgent("all", sub_agents=agents, reply_from=reply_from, output_key="k"))

    assert (result.text, result.agent) == expected
    assert result.state == {"k": expected[0]}
    assert [m.text for m in result.messages if m.text] == ["Hello", "One", "Two"]


async def test_a_parallel_maps_names_to_outputs_and_says_nothing_twice():
    data = FunctionAgent(lambda ctx: {"n": 1}, name="data")
    result = await run(ParallelAgent("p", sub_agents=[llm("a", "One"), data], output_key="k"))

    assert result.output == result.state["k"] == {"a": "One", "data": {"n": 1}}
    assert result.text == '[a]: One\n\n[data]: {"n": 1}'
    assert [m.agent for m in result.messages] == ["", "a", "data"]


@pytest.mark.parametrize(("cap", "most"), [(None, 5), (2, 2), (1, 1)])
async def test_max_concurrency(cap, most):
    running, peak = set(), []

    async def work(ctx):
        running.add(ctx.agent)
        peak.append(len(running))
        await asyncio.sleep(0.01)
        running.remove(ctx.agent)

    agents = [FunctionAgent(work, name=f"w{n}") for n in range(5)]
    await run(ParallelAgent("p", sub_agents=agents, max_concurrency=cap))
    assert (len(peak), max(peak)) == (5, most)


async def test_every_branch_starts_even_after_a_failure():
    panel = ParallelAgent("p", sub_agents=[fails("a"), writes("b", b=1)], max_concurrency=1)
    with pytest.raises(AgentError) as caught:
        await run(panel)
    assert caught.value.result.state == {"b": 1}


async def test_continue_reports_the_error_in_the_reply_and_to_the_next_agent():
    panel = ParallelAgent("p", sub_agents=[fails("a"), llm("b", "Fine")], on_error="continue")
    after = llm("after", "Noted")
    result = await run(ChainAgent("c", sub_agents=[panel, after], reply_from="p"))

    assert result.output == {"a": {"error": "ValueError: a broke"}, "b": "Fine"}
    assert "a failed with ValueError: a broke" in read(after)[0][1]


async def test_a_cycle_replies_with_the_draft_and_exits_with_no_more_model_calls():
    writer = llm("writer", "Draft 1", "Draft 2")
    critic = llm("critic", "Shorter", EXIT, tools=[exit_loop], output_key="note")
    result = await run(CycleAgent("c", sub_agents=[writer, critic]))

    assert (result.text, result.agent, result.state) == ("Draft 2", "writer", {"note": "Shorter"})
    assert [(e.reason, e.iterations) for e in of_kind(result, "cycle_end")] == [("escalated", 2)]


@pytest.mark.parametrize(
    ("options", "reason", "names"),
    [
        ({"max_iterations": 2}, "max_iterations", "abab"),
        ({"until": lambda s: s["a"]}, "until", "a"),
    ],
)
async def test_a_cycle_says_why_it_ended(options, reason, names):
    result = await run(CycleAgent("c", sub_agents=[writes("a", a=1), writes("b")], **options))
    assert ("".join(started(result)[1:]), of_kind(result, "cycle_end")[0].reason) == (names, reason)


def test_no_iterations_does_not_mean_for_ever():
    with pytest.raises(UsageError, match="1 or more"):
        CycleAgent("c", sub_agents=[writes("a")], max_iterations=0)


async def test_only_the_nearest_cycle_ends():
    def step(ctx):
        ctx.state["n"] = ctx.state.get("n", 0) + 1
        return Reply("Step", escalated=ctx.state["n"] % 5 == 0)

    inner = CycleAgent("inner", sub_agents=[FunctionAgent(step)])
    assert (await run(CycleAgent("outer", sub_agents=[inner], max_iterations=5))).state == {"n": 25}


@pytest.mark.parametrize(("kind", "ran"), [(ChainAgent, []), (ParallelAgent, ["sibling"])])
async def test_inside_a_cycle_a_chain_stops_and_a_parallel_finishes(kind, ran):
    body = kind("body", sub_agents=[llm("exits", EXIT, tools=[exit_loop]), writes("sibling")])
    result = await run(CycleAgent("c", sub_agents=[body, writes("never")]))
    assert started(result) == ["c", "body", "exits", *ran]


async def test_outside_a_cycle_only_the_agent_ends():
    chain = ChainAgent("c", sub_agents=[llm("exits", EXIT, tools=[exit_loop]), writes("next")])
    assert (await run(chain)).text == "next"


async def test_an_escalation_does_not_leave_its_delegation():
    inner = ChainAgent("inner", sub_agents=[always("exits", EXIT, tools=[exit_loop]), writes("w")])
    boss = llm("boss", *[call("inner", request="Go"), "Done"] * 2, tools=[AgentTool(inner)])
    result = await run(CycleAgent("c", sub_agents=[boss], max_iterations=2))
    assert started(result).count("w") == 2
