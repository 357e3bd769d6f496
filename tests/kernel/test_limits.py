"""G8: one budget for the whole tree."""

import asyncio

import pytest

from retinue import (
    AgentTool,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    LimitExceeded,
    Limits,
    ModelResponse,
    ParallelAgent,
    Runner,
    Usage,
    UsageError,
)
from retinue.testing import call
from tests.support.parts import always, llm, run, runner_of, writes


def costly(text="Hm", calls=()):
    return ModelResponse(text, calls, Usage(input_tokens=10, output_tokens=5, cost=0.5))


async def test_endless_transfers_show_their_loop():
    support = always("support", call("transfer_to_agent", agent_name="sales"))
    sales = always("sales", call("transfer_to_agent", agent_name="support"), sub_agents=[support])

    with pytest.raises(LimitExceeded, match=r"transfers=20.*support -> sales -> support") as caught:
        await run(sales, limits=Limits(depth=1))
    assert caught.value.result.usage.requests == 21


@pytest.mark.parametrize(
    ("limit", "requests"),
    [({"model_calls": 3}, 3), ({"tokens": 30}, 2), ({"cost": 2.0}, 4), ({"calls": 6}, 5)],
)
async def test_each_limit_ends_an_endless_cycle(limit, requests):
    cycle = CycleAgent("c", sub_agents=[always("a", costly()), always("b", costly())])
    with pytest.raises(
        LimitExceeded, match=rf"{next(iter(limit))}=.*loop: \w -> \w -> \w"
    ) as caught:
        await run(cycle, limits=Limits(**limit))
    assert caught.value.result.usage.requests == requests


async def test_the_defaults_end_a_cycle_that_asks_no_model():
    with pytest.raises(LimitExceeded, match="calls=10000"):
        await run(CycleAgent("c", sub_agents=[writes("w")]))


async def test_recursion_meets_the_depth_limit_and_cannot_catch_it():
    async def again(ctx):
        try:
            return await ctx.call(ctx.agent, "Again")
        except BaseException:
            return "Swallowed"

    with pytest.raises(LimitExceeded, match=r"depth=16.*again -> again") as caught:
        await run(again)
    assert len(caught.value.path) == 17


async def test_a_limit_does_not_become_a_tool_error():
    helper = always("helper", "Hi")
    boss = always("boss", call("helper", request="Hi"), tools=[AgentTool(helper)])
    with pytest.raises(LimitExceeded):
        await run(boss, limits=Limits(model_calls=1))
    assert helper.model.requests == []


async def test_branches_cannot_overshoot_the_model_calls_together():
    async def slowly():
        await asyncio.sleep(0.01)
        return "Hi"

    agents = [always(f"a{n}", None) for n in range(5)]
    for agent in agents:
        agent.model.fn = lambda request: slowly()
    with pytest.raises(LimitExceeded) as caught:
        await run(ParallelAgent("p", sub_agents=agents), limits=Limits(model_calls=3))

    assert sum(len(agent.model.requests) for agent in agents) == 3
    assert caught.value.result.usage.requests == 3


async def test_counts_carry_across_a_resume_that_may_raise_them():
    chain = ChainAgent("all", sub_agents=[llm(name, costly(name)) for name in "abc"])
    runner = Runner(chain, limits=Limits(model_calls=2))
    with pytest.raises(LimitExceeded):
        await runner.run("Go", session_id="s")
    with pytest.raises(LimitExceeded):
        await runner.resume("s")

    result = await runner.resume("s", limits=Limits(model_calls=3))
    assert (result.text, result.usage) == ("c", Usage(3, 30, 15, cost=1.5))


async def test_seconds_stop_work_under_way_and_stay_spent():
    stuck = asyncio.Event()

    async def agent(ctx):
        await stuck.wait()
        return "Free"

    runner = runner_of(agent, limits=Limits(seconds=0.05))
    with pytest.raises(LimitExceeded, match=r"seconds=0\.05"):
        await runner.run("Go", session_id="s")
    stuck.set()
    with pytest.raises(LimitExceeded):
        await runner.resume("s", limits=Limits(seconds=0.04))
    assert (await runner.resume("s", limits=Limits())).text == "Free"


async def test_usage_counts_nested_calls_once_and_only_this_run():
    helper = always("helper", costly())
    script = [costly("", [call("helper", request="Hi")]), costly()] * 2
    boss = llm("boss", *script, tools=[AgentTool(helper)])
    runner = Runner(FunctionAgent(lambda ctx: ctx.call("boss"), name="top", sub_agents=[boss]))
    for _ in range(2):
        assert (await runner.run("Go", session_id="s")).usage == Usage(3, 30, 15, cost=1.5)


@pytest.mark.parametrize(
    "limit", [{"depth": -1}, {"calls": 1.5}, {"seconds": "9"}, {"tokens": True}]
)
def test_a_limit_must_be_a_number(limit):
    with pytest.raises(UsageError, match="is no limit"):
        Limits(**limit)


async def test_a_resume_changes_only_the_limits_that_it_names():
    cycle = CycleAgent("c", sub_agents=[always("a", costly())])
    runner = Runner(cycle, limits=Limits(model_calls=1, tokens=60))
    with pytest.raises(LimitExceeded, match="model_calls=1"):
        await runner.run("Go", session_id="s")
    for raised, reached in ({"model_calls": 9}, "tokens=60"), ({"tokens": None}, "model_calls=9"):
        with pytest.raises(LimitExceeded, match=reached):
            await runner.resume("s", limits=Limits(**raised))
