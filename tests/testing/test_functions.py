"""A plain function as the orchestrator, and the ways in which a tester can misjudge one."""

import asyncio
import json
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from retinue import FunctionAgent, Limits, LlmAgent, Runner, ToolError, UsageError
from retinue.testing import (
    ReplayMiss,
    call_model,
    call_tool,
    delegate,
    delegate_async,
    run_multiagent,
)

CREW = {"writer": {"facts": {"write": "a draft"}, "script": ["one", "two"], "default": "done"}}


def steps(*payloads):
    return {"recording_schema_version": "1.0.0", "steps": [{"payload": p} for p in payloads]}


def test_an_async_function_is_awaited():
    async def run():
        return [await delegate_async("writer", "write"), delegate("writer", "?")]

    async def fail():
        await asyncio.sleep(0)
        raise ValueError("late")

    assert run_multiagent(run, CREW).final_output == ["a draft", "one"]
    assert run_multiagent(lambda: fail(), CREW).error == "ValueError: late"


async def test_a_test_may_itself_be_async():
    assert run_multiagent(lambda: delegate("writer", "write"), CREW).final_output == "a draft"


def test_an_exit_is_an_error():
    async def leave():
        sys.exit(0)

    async def leave_the_loop(ctx):
        sys.exit(0)

    for function in (lambda: sys.exit(0), leave):
        report = run_multiagent(function, CREW)
        assert (report.verdict, report.error) == ("broken", "SystemExit: 0")
    for code in (lambda ctx: sys.exit(0), leave_the_loop):
        assert "exit" in run_multiagent(FunctionAgent(code)).error.lower()


def test_a_generator_that_never_ran_is_not_healthy():
    def run():
        yield delegate("writer", "write")

    assert "is a generator" in run_multiagent(run, CREW).error


def test_a_script_moves_on_once_for_each_message_that_matches_no_fact():
    def run():
        return [delegate("writer", text) for text in ("?", "write", "?", "?")]

    for _ in range(2):
        assert run_multiagent(run, CREW).final_output == ["one", "a draft", "two", "done"]


def test_markers_are_matched_against_values_and_named_when_missed():
    output = {"draft": "", "places": [{"name": 'Le "Café"', "seats": 12}]}
    report = run_multiagent(lambda: output, expect=["draft", 'le "CAFÉ"', "12"])
    assert (report.verdict, report.goal_met, report.missed) == ("broken", False, ["draft"])
    assert "missed expectation(s): 'draft'" in str(report)


def test_an_unknown_agent_breaks_a_run_that_goes_on_and_is_not_reached():
    def run():
        return [call_tool("handoff", {"agent": "Writer"}), call_tool("delegate", {"task": "x"})]

    report = run_multiagent(run, CREW)
    assert report.final_output == [{"__unknown_agent__": "Writer"}, {"__unknown_agent__": ""}]
    assert (report.verdict, report.goal_met, report.error) == ("broken", True, None)
    assert (report.reached, report.unknown_agents) == ([], ["", "Writer"])


def test_unreached_alone_is_healthy():
    report = run_multiagent(lambda: delegate("critic", "Well?"), CREW | {"critic": {}})
    assert (report.verdict, report.unreached) == ("healthy", ["writer"])


def test_an_error_has_its_traceback():
    lines = run_multiagent(lambda: 1 / 0).traceback.splitlines()
    assert lines[1].endswith("in <lambda>")


def test_any_output_can_be_saved():
    looped = []
    looped.append(looped)
    for output, saved in (
        ({"at": range(2), "n": {1}}, {"at": "range(0, 2)", "n": [1]}),
        (
            looped,
            "[[...]]",
        ),
    ):
        report = run_multiagent(lambda output=output: output)
        assert json.loads(report.to_json())["final_output"] == saved


def test_worker_threads_may_delegate():
    def run():
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda n: delegate("writer", f"write {n}"), range(40)))

    report = run_multiagent(run, CREW)
    assert report.final_output == ["a draft"] * 40
    assert {m.message for m in report.messages} == {f"write {n}" for n in range(40)}


@pytest.mark.parametrize("given", [None, {}])
def test_an_empty_input_suits_a_function_with_or_without_a_parameter(given):
    assert run_multiagent(lambda payload: [payload], input=given).final_output == [{}]
    assert run_multiagent(lambda payload=1: payload, input=given).final_output == 1


def test_a_function_that_hangs_times_out_and_can_reach_nobody_afterwards():
    release, refused = threading.Event(), threading.Event()

    def run():
        release.wait()
        try:
            delegate("writer", "write")
        except Exception:
            refused.set()

    report = run_multiagent(run, CREW, timeout=0.2)
    release.set()
    assert report.error == "TimeoutError: it had not finished after 0.2 s"
    assert refused.wait(60)


def test_an_endless_loop_ends_at_a_limit():
    def run():
        while True:
            delegate("writer", "write")

    assert run_multiagent(run, CREW, limits=Limits(calls=20)).error.startswith("LimitExceeded")


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("delegate", {"to": "writer", "message": "write"}),
        ("call_agent", {"target": "writer", "query": "write"}),
        ("handoff", {"name": "writer", "input": "write"}),
        ("agent.writer", {"prompt": "write"}),
        ("transfer_to_agent", {"agent_name": "writer", "message": "write"}),
        ("transfer_to_writer", {"message": "write"}),
        ("delegate_to_member", {"member_name": "writer", "task": "write"}),
        ("task_run", {"agentTemplateId": "writer", "prompt": "write", "description": "-"}),
        ("writer", {"request": "write"}),
    ],
)
def test_each_spelling_of_a_delegation(tool, arguments):
    report = run_multiagent(lambda: call_tool(tool, arguments), CREW)
    assert report.final_output == {"reply": "a draft", "agent": "writer"}


def test_a_recording_of_steps_answers_equal_calls_in_order(write):
    search = {"type": "tool_call", "tool": "web.search", "request": {"n": 1.0, "q": "tides"}}
    model = {"type": "model_call", "provider": "p", "model": "m", "request": {"prompt": "Hi"}}
    recorded = steps(
        {**search, "response": {"hits": 1}},
        {"type": "decision", "label": "go on"},
        {**model, "response": {"text": "Hello"}},
        {**search, "response": None},
    )
    path = write("steps.json", recorded)

    def run(times):
        found = [call_tool("web.search", {"q": "tides", "n": 1}) for _ in range(times)]
        return [*found, call_model("p", "m", {"prompt": "Hi"})]

    report = run_multiagent(run, input=2, recording=path)
    assert report.final_output == [{"hits": 1}, None, {"text": "Hello"}]
    assert "recorded 2 time(s)" in run_multiagent(run, input=3, recording=path).error


@pytest.mark.parametrize("bad", [{"recording_schema_version": "2.0.0"}, {"step": []}, [], "{"])
def test_a_recording_of_another_shape_is_refused(bad, write):
    with pytest.raises(UsageError, match="Cannot use the recording"):
        run_multiagent(lambda: None, recording=write("steps.json", bad))


def test_a_miss_shows_the_request_and_breaks_the_run_even_if_it_is_caught():
    caught = queue.SimpleQueue()

    def run():
        try:
            call_tool("search", {"q": "tides"}, live=caught.put)
        except LookupError as error:
            caught.put(type(error))
            raise

    def swallow():
        with suppress(LookupError):
            call_tool("search", {"q": "tides"})

    for orchestrator in run, swallow:
        report = run_multiagent(orchestrator)
        assert report.error.startswith("ReplayMiss")
        assert '{"q": "tides"}' in report.error
    assert caught.get(timeout=60) is ReplayMiss


def test_a_function_is_recorded_and_replayed(provider, folder):
    provider.script, ran = ["Hello"], []

    def search(q):
        ran.append(q)
        return {"hits": 1 / len(q)}

    def run():
        try:
            call_tool("search", {"q": ""}, live=search)
        except ToolError as error:
            failure = error.message
        asked = {"messages": [{"role": "user", "content": "Hi"}]}
        return [
            failure,
            call_tool("search", {"q": "a"}, live=search),
            call_model("openai", "m", asked),
        ]

    live = run_multiagent(run, record="new/run.jsonl", live_tools=True)
    again = run_multiagent(run, recording="new/run.jsonl")
    expected = ["ZeroDivisionError: division by zero", {"hits": 1.0}, {"text": "Hello"}]
    assert live.final_output == again.final_output == expected
    assert (ran, len(provider.requests)) == (["", "a"], 1)


def test_a_replay_that_fails_without_its_input_shows_the_recorded_one(folder):
    def run(text):
        return text.upper()

    run_multiagent(run, input="tides", record="run.jsonl")
    (note,) = run_multiagent(run, recording="run.jsonl").notes
    assert "recorded with 'tides'" in note
    assert not run_multiagent(run, input=7, recording="run.jsonl").notes


def test_a_function_may_call_a_tool_again_that_raised():
    outcomes = [OSError("down"), "up"]

    def ping():
        if isinstance(outcome := outcomes.pop(0), OSError):
            raise outcome
        return outcome

    def run():
        with suppress(ToolError):
            call_tool("ping", live=ping)
        return call_tool("ping", live=ping)

    report = run_multiagent(run, live_tools=True)
    assert report.final_output == "up"
    assert report.problems == ["the tool ping crashed with OSError: down"]


def test_a_runner_that_the_function_makes_is_under_test_too(provider):
    def run(name):
        return Runner(LlmAgent(name=name)).run_sync("write").text

    assert run_multiagent(run, CREW, input="writer").assert_reached("writer").healthy
    assert run_multiagent(run, CREW, input="poet").error.startswith("ReplayMiss")
    assert not provider.requests
    assert run("writer") == "OK"


def test_delegate_says_where_it_works():
    with pytest.raises(UsageError, match="only while a plain function is under test"):
        delegate("writer", "write")


def test_a_mistyped_option_is_refused():
    with pytest.raises(UsageError, match="Did you mean 'expect'"):
        run_multiagent(lambda: None, expected=["draft"])


def test_a_function_that_outlives_its_timeout_reaches_no_live_model(provider):
    over, said = threading.Event(), queue.Queue()

    def late():
        over.wait()
        said.put(Runner(LlmAgent(name="writer")).run_sync("write").text)

    report = run_multiagent(late, CREW, timeout=0.3)
    over.set()
    assert (report.verdict, said.get(timeout=60), provider.requests) == ("broken", "a draft", [])
