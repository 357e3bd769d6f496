"""System tests of agents that patch, add to and share their state, with types that JSON lacks."""

import json
from datetime import date
from decimal import Decimal

import pytest

from retinue import ChainAgent, FunctionAgent, LlmAgent, ParallelAgent, Runner
from retinue.analysis import diff
from retinue.testing import FunctionModel, call, run_chaos, run_explore, run_multiagent

FILE = "run.jsonl"
pytestmark = pytest.mark.usefixtures("folder")


def shop(ran):
    def buy(tool_context) -> str:
        ran.append("buy")
        state = tool_context.state
        state.add("user:spent", Decimal("1.50"))
        state.setdefault("user:basket", []).append("tea")
        state.setdefault("days", {})[len(state["user:basket"])] = date(2030, 1, 2)
        state["temp:note"] = "wrapped"
        return "Bought"

    till = LlmAgent("till", instruction="{user:spent?} {user:basket?} {temp:note?}", tools=[buy])
    return ChainAgent("shop", sub_agents=[till])


START = {"user:spent": Decimal(1), "user:basket": ["jam"]}
END = {
    "user:spent": Decimal("4.00"),
    "user:basket": ["jam", "tea", "tea"],
    "days": {2: date(2030, 1, 2), 3: date(2030, 1, 2)},
}
buys = FunctionModel(lambda asked: "Done" if asked.messages[-1].role == "tool" else call("buy"))


def test_a_replayed_tool_repeats_its_changes_with_their_types(provider):
    provider.script = [call("buy"), "Done"] * 2
    live = run_multiagent(
        shop(ran := []), input=["One", "Two"], state=START, record=FILE, live_tools=True
    )
    again = run_multiagent(shop(ran), recording=FILE).assert_healthy()
    assert (again, ran) == (live, ["buy"] * 2)
    assert {key: again.state[key] for key in END} == END
    assert json.loads(again.to_json())["state"]["days"]["2"] == "2030-01-02"


async def test_a_shared_key_that_only_a_later_turn_reads_is_replayed(provider, write):
    def instruction(ctx):
        return ctx.state["user:name"] if ctx.message == "Who?" else "Greet"

    runner = Runner(agent := LlmAgent("guide", instruction=instruction))
    await runner.run("Hi", session_id="other", state={"user:name": "Ana"})
    for message in "Hi", "Who?":
        await runner.run(message, session_id="s")
    write(FILE, await runner.session_service.export_session(session_id="s"))
    run_multiagent(agent, recording=FILE).assert_healthy()


def test_a_persona_writes_typed_values():
    crew = {"till": {"default": {"state": {"price": Decimal("2.50")}}}}
    assert run_multiagent(LlmAgent("till"), crew).state == {"price": Decimal("2.50")}


def test_no_crash_counts_an_addition_twice():
    options = {"input": ["One", "Two"], "state": START, "model": buys, "faults": "crash"}
    report = run_chaos(shop([]), rebuild=lambda: shop([]), live_tools=True, **options)
    assert {result.effect for result in report.results} == {"survived", "in doubt"}
    assert "crash:shared:run:2" in [result.fault for result in report.results]
    assert report.healthy and not report.not_compared


def test_branches_that_merge_agree_in_every_order_and_a_conflict_breaks_each():
    def panel(change):
        return ParallelAgent("panel", sub_agents=[FunctionAgent(change, name=n) for n in "ab"])

    def appends(ctx):
        ctx.state["names"].append(ctx.agent.name)
        ctx.state.add("count", Decimal(1))

    def counts(ctx):
        ctx.state["count"] += 1

    state = {"names": [], "count": 0}
    report = run_explore(panel(appends), state=state, patience=60)
    assert (report.healthy, report.baseline.state) == (True, {"names": ["a", "b"], "count": 2})
    report = run_explore(panel(counts), state=state, patience=60)
    assert (report.healthy, report.disagreement) == (False, None)
    assert report.baseline.error.startswith("StateConflict")


async def test_diff_compares_the_values_that_writes_leave():
    async def exported(change):
        runner = Runner(FunctionAgent(change, name="clerk"))
        await runner.run("Go", session_id="s", state={"prices": [1]})
        return await runner.session_service.export_session(session_id="s")

    appended = await exported(lambda ctx: ctx.state["prices"].append(Decimal(2)))
    assert (
        diff(appended, await exported(lambda ctx: ctx.state.update(prices=[1, Decimal(2)]))) is None
    )
    found = diff(appended, await exported(lambda ctx: ctx.state["prices"].append("2")))
    assert found.a.facts["writes"] == [["prices", [1, Decimal(2)], "set"]]
    assert found.path == "writes[0][1][1]"
