"""G5 and G10: state is data, and branches merge the same way whatever the timing."""

import asyncio
import dataclasses
import datetime
import decimal
import operator

import pydantic
import pytest

from retinue import (
    AgentError,
    Answer,
    ChainAgent,
    FunctionAgent,
    ParallelAgent,
    Runner,
    StateError,
)
from tests.support.parts import llm, of_kind, read, run, runner_of, writes


@dataclasses.dataclass
class Point:
    x: int


class Order(pydantic.BaseModel):
    day: datetime.date


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    return None if request.param == "memory" else tmp_path / "test.db"


async def stored(runner, result):
    return (await runner.session_service.get_session(session_id=result.session_id)).state


@pytest.mark.parametrize(
    ("value", "form"),
    [
        (datetime.date(2030, 1, 2), "2030-01-02"),
        (decimal.Decimal("1.10"), "1.10"),
        (Point(1), {"x": 1}),
        ([Order(day="2030-01-02")], [{"day": "2030-01-02"}]),
        ({1: (True, None)}, {"1": [True, None]}),
        ({10, 9}, [9, 10]),
        (2**80, 2**80),
        ("@1 \udc80", "@1 \ufffd"),
    ],
    ids=ascii,
)
async def test_a_value_becomes_its_json_form_at_the_write(store, value, form):
    async def agent(ctx):
        ctx.state["k"] = value
        assert ctx.state["k"] == form

    async with runner_of(agent, session_service=store) as runner:
        assert await stored(runner, await runner.run("Go")) == {"k": form}


def contains_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    "value",
    [object(), float("nan"), b"raw", {"f": print}, {(1, 2): 3}, {1: 1, "1": 2}, contains_itself()],
)
async def test_a_bad_value_is_refused_with_its_key(value):
    with pytest.raises(AgentError, match="State key 'bad' cannot be stored"):
        await run(writes("w", bad=value))
    with pytest.raises(StateError, match="State key 'bad'"):
        await run(writes("w"), state={"bad": value})


async def test_changes_in_place_are_recorded(store):
    async def agent(ctx):
        items = ctx.state["items"]
        items.append(1)
        ctx.state.setdefault("made", {})["deep"] = []
        await ctx.ask("Go on?")
        items.append(2)
        ctx.state["made"]["deep"].append(3)
        ctx.state["flags"][0] = True
        del ctx.state["old"]

    given = {"items": [], "flags": [1], "old": 0}
    async with runner_of(agent, session_service=store) as runner:
        paused = await runner.run("Go", state=given)
        assert paused.state["items"] == (await stored(runner, paused))["items"] == [1]
        result = await runner.resume(paused.session_id, {paused.pending[0].id: Answer(1)})
        expected = "{'items': [1, 2], 'flags': [True], 'made': {'deep': [3]}}"
        assert repr(result.state) == repr(await stored(runner, result)) == expected
    assert given["items"] == []


async def test_a_change_to_an_outdated_copy_is_refused_rather_than_lost():
    async def agent(ctx):
        items = ctx.state["items"]
        await ctx.call(writes("other", items=[9]))
        items.append(1)

    with pytest.raises(AgentError, match="Read it from the state again"):
        await run(agent, state={"items": []})


async def test_changing_a_result_changes_nothing_stored():
    runner = Runner(FunctionAgent(lambda ctx: ctx.state["items"], name="a"))
    first = await runner.run("Go", state={"items": [1]})
    first.state["items"].append(2)
    first.output.append(3)
    first.messages.clear()

    again = await runner.resume(first.session_id)
    assert (again.state, again.output, len(again.messages)) == ({"items": [1]}, [1], 2)


async def test_a_context_that_has_ended_takes_no_writes():
    kept = []

    async def agent(ctx):
        await ctx.call(FunctionAgent(kept.append, name="keeper"))
        kept[0].state["late"] = 1

    with pytest.raises(AgentError, match="context has ended"):
        await run(agent)


async def test_branches_are_isolated_and_merge_in_declared_order():
    later_done, saw = asyncio.Event(), {}

    async def earlier(ctx):
        await later_done.wait()
        saw.update(ctx.state, messages=len(ctx.messages))
        ctx.state["k"] = "earlier"
        return "First"

    async def later(ctx):
        ctx.state["k"] = "later"
        ctx.state["items"].append(1)
        ctx.say("Second")
        later_done.set()

    panel = ParallelAgent("p", sub_agents=[FunctionAgent(earlier), FunctionAgent(later)])
    reader = llm("reader", "Done")
    result = await run(ChainAgent("c", sub_agents=[panel, reader]), state={"items": []})

    assert saw == {"items": [], "messages": 1}
    assert result.state == {"items": [1], "k": "later"}
    assert read(reader) == [("user", "Hello\n\n[earlier]: First\n\n[later]: Second")]
    (warning,) = of_kind(result, "warning")
    assert "(earlier) and branch 2 (later) both wrote 'k'" in warning.text


async def test_a_reducer_folds_each_update_once_through_nested_branches(store):
    add = {"log": operator.add}
    twice = ChainAgent("twice", sub_agents=[writes("a", log=["a"]), writes("b", log=["b"])])
    inner = ParallelAgent("inner", sub_agents=[twice, writes("c", log=["c"])], reducers=add)
    outer = ParallelAgent("outer", sub_agents=[inner, writes("d", log=["d"])], reducers=add)

    async with Runner(outer, session_service=store) as runner:
        result = await runner.run("Go", state={"log": ["start"], "input": 1})
        expected = {"log": ["start", "a", "b", "c", "d"], "input": 1}
        assert result.state == await stored(runner, result) == expected
    assert not of_kind(result, "warning")


async def test_an_output_key_under_a_reducer_is_an_update():
    agents = [llm(name, name.upper(), output_key="all") for name in "ab"]
    panel = ParallelAgent("p", sub_agents=agents, reducers={"all": operator.add})
    assert (await run(panel)).state == {"all": "AB"}


async def test_a_change_in_place_under_a_reducer_is_refused():
    changer = FunctionAgent(lambda ctx: ctx.state["log"].append(1), name="changer")
    panel = ParallelAgent("p", sub_agents=[changer], reducers={"log": operator.add})
    with pytest.raises(AgentError, match="'log' was changed in place, but it has a reducer"):
        await run(panel, state={"log": []})


async def test_what_a_step_changed_in_place_is_there_on_replay(store):
    async def agent(ctx):
        cart = ctx.state["cart"]
        items = cart["items"]
        await ctx.step("reserve", lambda: items.append("kettle"))
        await ctx.ask("Go on?")
        items.append("cup")
        return cart

    async with runner_of(agent, session_service=store) as runner:
        paused = await runner.run("Go", state={"cart": {"items": []}})
        result = await runner.resume(paused.session_id, {paused.pending[0].id: Answer(1)})
    assert result.output == result.state["cart"] == {"items": ["kettle", "cup"]}


async def test_a_reducer_that_changes_its_arguments_harms_no_branch():
    def gather(current, update):
        current[0].extend(update)
        return current

    seen = FunctionAgent(lambda ctx: ctx.state["k"], name="seen")
    agents = [writes("a", k=[1]), writes("b", k=[2]), seen]
    panel = ParallelAgent("p", sub_agents=agents, reducers={"k": gather})
    result = await run(panel, state={"k": [[]]})
    assert (result.state, result.output["seen"]) == ({"k": [[1, 2]]}, [[]])


async def test_branches_given_as_a_dict_are_refused_rather_than_run_without_their_messages():
    async def fan(ctx):
        return await ctx.parallel({"reader": "Read this"})

    with pytest.raises(AgentError, match=r"list of \(agent, message\) pairs"):
        await run(FunctionAgent(fan, sub_agents=[llm("reader", "Read")]))
