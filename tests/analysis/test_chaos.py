import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from uuid import uuid4

import pytest

from retinue import (
    AgentError,
    Allow,
    BaseFilter,
    ChainAgent,
    FunctionAgent,
    FunctionTool,
    LlmAgent,
    ModelError,
    ParallelAgent,
    Retry,
    Runner,
    ToolError,
    UsageError,
)
from retinue.testing import FunctionModel, ScriptedModel, call, call_tool, delegate
from retinue.testing.chaos import run_chaos
from tests.support.in_process import again, retinue


def effects(report):
    return {result.fault: result.effect for result in report.results}


def says(name, text="Fine", **options):
    return LlmAgent(name, model=FunctionModel(lambda request: text), **options)


def test_a_crash_at_every_write_repeats_no_effect():
    paid = []

    def pay(tool_context) -> str:
        paid.append(tool_context.idempotency_key)
        return "Paid"

    def build():
        tool = FunctionTool(pay, requires_approval=True)
        return LlmAgent("till", model=ScriptedModel([call("pay"), "Thanks"]), tools=[tool])

    report = run_chaos(
        build(),
        rebuild=build,
        faults="crash",
        live_tools=True,
        decide=lambda p: Allow() if p.kind == "approval" else None,
    )
    assert effects(report) == {
        "crash:start:run:1": "survived",
        "crash:ask:0.1:1": "survived",
        "crash:end:run:1": "survived",
        "crash:resumption:run:1": "survived",
        "crash:start:0.1:1": "survived",
        "crash:end:0.1:1": "in doubt",
        "crash:end:0.2:1": "survived",
        "crash:end:run:2": "survived",
    }
    assert report.healthy
    assert len(set(paid)) == len(paid) == len(report.results) + 2


def test_every_turn_is_crashed():
    report = run_chaos(says("echo"), input=["One", "Two"], faults="outage")
    assert set(effects(report).values()) == {"survived"}
    assert "outage:end:0.0:2" in effects(report)


def test_a_request_that_a_crash_changes_is_a_finding():
    def build():
        kept = []
        note = FunctionAgent(lambda ctx: kept.append("tea"), name="note")
        model = ScriptedModel(["Tea it is"])
        waiter = LlmAgent("waiter", model=model, instruction=lambda ctx: f"Bring {kept}")
        return ChainAgent("cafe", sub_agents=[note, waiter])

    (found,) = run_chaos(build(), rebuild=build, faults="crash").findings
    assert found.breaks and found.after["error"].startswith("ReplayMiss")


def test_a_miss_after_a_fault_is_not_judged():
    def look() -> str:
        return "Sunny"

    agent = LlmAgent("forecast", model=ScriptedModel([call("look"), "Sunny"]), tools=[look])
    report = run_chaos(agent, faults="tool-error", strict=True, live_tools=True)
    assert effects(report) == {"tool-error:look:1": "not judged"}
    assert report.healthy


class Catching(BaseFilter):
    def __init__(self, instead):
        self.instead = instead

    async def model(self, ctx, request, call_next):
        try:
            return await call_next(request)
        except ModelError as error:
            return await call_next(request) if self.instead is None else self.instead.format(error)


@pytest.mark.parametrize(
    ("filters", "effect", "breaks"),
    [
        ([], "failed", False),
        ([Catching(None)], "recovered", False),
        ([Catching("Sorry: {}")], "reported", False),
        ([Catching("Try later")], "changed", False),
        ([Catching("Fine")], "swallowed", True),
    ],
)
def test_what_becomes_of_a_model_error(filters, effect, breaks):
    agent = says("nurse", filters=filters)
    (result,) = run_chaos(agent, faults="model-error").results
    assert (result.effect, result.breaks) == (effect, breaks)
    strict = run_chaos(agent, faults="model-error", strict=True)
    assert strict.healthy is (effect not in ("changed", "swallowed"))


def test_a_fault_that_never_reaches_the_model_is_not_judged():
    class Cached(BaseFilter):
        async def model(self, ctx, request, call_next):
            return "Fine"

    report = run_chaos(says("nurse", filters=[Cached()]), faults="model-error")
    assert effects(report) == {"model-error:nurse:1": "not judged"}


def test_agent_code_that_tries_again_has_recovered():
    async def insist(ctx):
        try:
            return await ctx.call("nurse", "Well?")
        except AgentError:
            return await ctx.call("nurse", "Well?")

    nurse = LlmAgent("nurse", model=ScriptedModel(["Fine"]))
    report = run_chaos(FunctionAgent(insist, sub_agents=[nurse]), faults="model-error")
    assert effects(report) == {"model-error:nurse:1": "recovered"}


@pytest.mark.parametrize(
    ("options", "decision", "effect"),
    [({}, None, "in doubt"), ({}, Retry(), "recovered"), ({"idempotent": True}, None, "recovered")],
)
def test_a_model_that_repeats_an_effect_that_raised(options, decision, effect):
    def pay() -> str:
        return "Paid"

    model = FunctionModel(
        lambda asked: "Done" if asked.messages[-1].text == "Paid" else call("pay")
    )
    agent = LlmAgent("till", model=model, tools=[FunctionTool(pay, **options)])
    report = run_chaos(
        agent, faults="tool-error", decide=lambda _: decision, strict=True, tools={"pay": pay}
    )
    assert (effects(report), report.healthy) == ({"tool-error:pay:1": effect}, True)


def test_a_function_that_catches_a_tools_error_may_try_again():
    def insist():
        try:
            return call_tool("pay", live=lambda: "Paid")
        except ToolError:
            return call_tool("pay", live=lambda: "Paid")

    assert effects(run_chaos(insist, faults="tool-error", live_tools=True)) == {
        "tool-error:pay:1": "recovered"
    }


def test_a_cut_reply_fails_and_so_must_not_be_swallowed():
    async def careless(ctx):
        with suppress(AgentError):
            await ctx.call("nurse")
        return "Fine"

    assert effects(run_chaos(says("nurse"), faults="cut-stream")) == {
        "cut-stream:nurse:1": "failed"
    }
    agent = FunctionAgent(careless, sub_agents=[says("nurse")])
    (result,) = run_chaos(agent, faults="cut-stream").results
    assert (result.effect, result.breaks) == ("swallowed", True)


def test_the_seed_decides_the_cut_and_the_sample():
    text = "A long enough answer to be cut in many places"
    panel = ParallelAgent(
        "panel", sub_agents=[says(name, text, allow_cutoff=True) for name in "abc"]
    )

    def tried(seed):
        report = run_chaos(panel, faults=["cut-stream", "garbage"], max_faults=4, seed=seed)
        assert report.notes == [f"tried 4 of 6 faults, picked by seed {seed}"]
        return report.results

    assert tried(1) == tried(1) != tried(2)
    (cut,) = run_chaos(panel, faults="cut-stream:b@0.1:1").results
    assert text.startswith(cut.after["output"]["b"]) and cut.after["output"]["b"] != text


def test_what_differs_from_run_to_run_is_left_out():
    async def stamp(ctx):
        ctx.state["id"] = await ctx.step("id", uuid4, idempotent=True)
        return "Stamped"

    report = run_chaos(FunctionAgent(stamp), live_tools=True)
    assert set(effects(report).values()) == {"survived", "failed"}
    assert report.notes == ["state 'id' not compared, as it differs between two like runs"]


def test_a_test_that_cannot_be_repeated_is_broken():
    stock = ["last one"]
    report = run_chaos(FunctionAgent(lambda ctx: stock.pop(), name="shop"))
    assert (report.verdict, report.results) == ("broken", [])
    assert "IndexError" in report.notes[0]


def test_a_function_with_threads_or_runs_of_its_own_raises_no_false_alarm():
    def late(to, seconds):
        time.sleep(seconds)  # So that it is still to come when an earlier call meets an outage.
        return delegate(to, "Hello")

    def threads():
        with ThreadPoolExecutor() as pool:
            return list(pool.map(late, "abc", [0, 0, 0.02]))

    def runs():
        return Runner(LlmAgent("a")).run_sync("Hello").text

    crew = {name: {"script": [name]} for name in "abc"}
    assert run_chaos(threads, crew).healthy
    report = run_chaos(runs, crew)
    assert effects(report) == {"empty:a:1": "changed", "garbage:a:1": "changed"}
    assert report.notes[0].startswith("no crashes")


def test_bad_options():
    with pytest.raises(UsageError, match="Did you mean 'tool-error'"):
        run_chaos(says("a"), faults=["tool_error"])
    with pytest.raises(UsageError, match="Give rebuild="):
        run_chaos(says("a"), faults="crash")
    with pytest.raises(UsageError, match="max_faults is -1"):
        run_chaos(says("a"), max_faults=-1)


SYSTEM = """
from retinue import ChainAgent, FunctionAgent
from chaos_till import till

def count(ctx):
    till.append(ctx.message)

agent = ChainAgent("shop", sub_agents=[
    FunctionAgent(count), FunctionAgent(lambda ctx: repr(till), name="it's $(late)")
])
"""


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chaos_till.py").write_text("till = []")
    (tmp_path / "my shop.py").write_text(SYSTEM)
    ran = retinue(
        "chaos", "--agent", "my shop.py", "-i", "--a\n\x1b[2J'", "--out", "out/report.json"
    )
    assert ran.code == 9
    assert all(line.isprintable() for line in ran.out.split("\n"))

    saved = json.loads((tmp_path / "out/report.json").read_text())
    assert saved["notes"] == []  # The module that it imports began afresh in each run.
    printed = [
        line.partition("reproduce: ")[2] for line in ran.out.split("\n") if "reproduce" in line
    ]
    assert len(printed) == 4
    for command in printed:
        (result,) = again(command, "--json").json()["results"]
        assert result in saved["results"]


def test_a_run_that_is_broken_anyway_is_not_disturbed(tmp_path):
    (path := tmp_path / "live.py").write_text("from retinue import LlmAgent\nagent = LlmAgent('a')")
    ran = retinue("chaos", "--orchestrator", path)
    assert ran.code == 9
    assert "left alone\nchaos:   error: ReplayMiss" in ran.out
    assert ran.out.endswith("0 faults -> BROKEN\n")
    assert retinue("chaos", "--orchestrator", path, "--recording", tmp_path / "none").code == 2


@pytest.mark.parametrize(
    ("command", "code", "verdict"),
    [("explore", 0, "HEALTHY"), ("chaos", 0, "HEALTHY"), ("chaos --strict", 9, "BROKEN")],
)
def test_it_says_when_the_output_was_not_compared(command, code, verdict, tmp_path):
    file = tmp_path / "ticket.py"
    file.write_text(
        "from uuid import uuid4\nfrom retinue import FunctionAgent\n"
        "agent = FunctionAgent(lambda ctx: uuid4().hex, name='ticket')\n"
    )
    args = [*command.split(), "--agent", file, "-i", "Go"]
    ran, data = retinue(*args), retinue(*args, "--json").json()
    assert ran.code == code and ran.out.endswith(f"; output not compared -> {verdict}\n")
    assert data["not_compared"] == ["output"]
    assert data["notes"][0].startswith("output not compared")


def test_a_report_prints_its_findings_and_a_broken_baseline():
    async def publish(ctx):
        await ctx.call("reviewer", "May this go out?")
        return "Published."

    agent = FunctionAgent(publish, sub_agents=[LlmAgent(name="reviewer")])
    crew = {"reviewer": {"default": "APPROVE"}}
    assert str(run_chaos(agent, crew, faults=["empty"])).splitlines() == [
        "chaos: BROKEN: publish > reviewer returns nothing: swallowed (empty:reviewer:1)",
        "chaos: 1 fault(s) -> BROKEN",
    ]
    assert "missed expectation(s): 'Held'" in str(run_chaos(agent, crew, expect=["Held"]))


def test_a_persona_keeps_its_line_when_a_resume_asks_in_another_order():
    orders = itertools.cycle(["ab", "ba"])

    def unordered():
        return sorted(name + delegate(name, "Hello") for name in next(orders))

    assert run_chaos(unordered, {"a": {"script": ["1"]}, "b": {"script": ["2"]}}).healthy
