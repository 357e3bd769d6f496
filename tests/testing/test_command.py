"""`retinue multiagent run`: its flags, lines, files and exit codes."""

import json
from pathlib import Path

import pytest

from tests.support.command import retinue
from tests.support.in_process import retinue as in_process

CREW = {
    "researcher": {"facts": {"research": "three papers"}},
    "writer": {"facts": {"write": "a clean draft"}, "script": ["once more"]},
}
CODE = """
import threading
from concurrent.futures import ThreadPoolExecutor
from retinue import ChainAgent, FunctionAgent, FunctionTool, LlmAgent
from retinue.testing import ScriptedModel, call, call_tool, delegate

def run(payload):
    found = call_tool("delegate", {"to": "researcher", "message": f"research: {payload['topic']}"})
    return {"story": call_tool("agent.writer", {"task": f"write: {found['reply']}"})["reply"]}

def astray():
    delegate("reseacher", "look")
    raise ValueError("no story\\nat all")

def noisy():
    print("thinking")
    return delegate("\\x1b[2Jwriter\\nmultiagent: x", "\\x1b[31mred")

def stuck():
    with ThreadPoolExecutor() as pool:
        pool.submit(threading.Event().wait)

def shout(ctx):
    return ctx.message.upper()

def pay() -> str:
    return "Paid"

chain = ChainAgent(name="desk", sub_agents=[LlmAgent(name="researcher"), LlmAgent(name="writer")])
loud = FunctionAgent(shout, name="writer")
till = LlmAgent(
    name="till",
    model=ScriptedModel([call("pay")]),
    tools=[FunctionTool(pay, requires_approval=True, return_direct=True)],
)
number = 7
"""
RUN = ["--orchestrator", "my_pkg.crew:run", "--counterparties", "crew.json"]
TOPIC = ["--input", '{"topic": "tides"}']


@pytest.fixture(autouse=True)
def project(write):
    write("my_pkg/__init__.py", "")
    write("my_pkg/crew.py", CODE)
    write("crew.json", {"counterparties": CREW})


def of(name, *more):
    return ["--agent", f"my_pkg.crew:{name}", "--counterparties", "crew.json", *more]


@pytest.mark.parametrize("crew", [CREW, {"counterparties": CREW}])
def test_a_healthy_run_prints_its_lines_and_saves_its_report(crew, multiagent, write):
    write("crew.json", crew)
    code, out, _ = multiagent(*RUN, *TOPIC, "--expect", "draft", "--out", "new/report.json")

    assert code == 0
    assert out.splitlines() == [
        "multiagent: orchestrator my_pkg.crew:run -> HEALTHY",
        "multiagent: -> researcher     'research: tides' => 'three papers'",
        "multiagent: -> writer         'write: three papers' => 'a clean draft'",
        "multiagent: 2 delegation(s), goal_met=True -> HEALTHY",
        "multiagent: report -> new/report.json",
    ]
    report = json.loads(Path("new/report.json").read_text())
    assert report["messages"][0] == {
        "frm": "orchestrator",
        "to": "researcher",
        "message": "research: tides",
        "reply": "three papers",
        "unknown": False,
    }
    expected = {
        "orchestrator": "my_pkg.crew:run",
        "verdict": "healthy",
        "counterparties": ["researcher", "writer"],
        "reached": ["researcher", "writer"],
        "unreached": [],
        "unknown_agents": [],
        "delegations": 2,
        "final_output": {"story": "a clean draft"},
        "goal_met": True,
        "error": None,
    }
    assert {key: report[key] for key in expected} == expected


def test_the_command_in_the_source_gives_the_result_there(multiagent, write):
    source = Path(__file__).parents[3] / "shared/sources/system-testing.txt"
    if not source.exists():
        pytest.skip("../shared is absent")
    text = source.read_text()
    write("crew.json", text[text.index('{\n  "counterparties"') : text.index("The verdict\n")])
    _, _, topic = text.partition("--input '")
    code, out, _ = multiagent(*RUN, "--input", topic.partition("'")[0], "--expect", "draft")

    theirs = [line[2:].split() for line in text.splitlines() if line.startswith("# multiagent")]
    ours = [line.split() for line in out.splitlines()]
    assert (code, len(ours)) == (0, len(theirs))
    assert [ours[n] for n in (0, 1, 3)] == [theirs[n] for n in (0, 1, 3)]
    # What the orchestrator says to the writer is its own, and the source does not show its code.
    assert (ours[2][:3], ours[2][-4:]) == (theirs[2][:3], theirs[2][-4:])


def test_a_broken_run_exits_with_9_and_still_saves_its_report(multiagent):
    code, out, err = multiagent(*of("astray", "--out", "report.json"))

    assert code == 9
    assert out.splitlines()[:-1] == [
        "multiagent: orchestrator my_pkg.crew:astray -> BROKEN",
        "multiagent: !! reseacher      'look' => (unknown agent)",
        "multiagent: unreached sub-agent(s): researcher, writer",
        "multiagent: unknown agent(s): reseacher",
        "multiagent: orchestrator errored - ValueError: no story",
        "multiagent: at all",
        "multiagent: 1 delegation(s), goal_met=False -> BROKEN",
    ]
    assert "in astray" in err
    assert json.loads(Path("report.json").read_text())["final_output"] is None


@pytest.mark.parametrize("given", ["research it", '"research it"'])
def test_an_agent_takes_plain_text_or_a_json_string(given, multiagent):
    code, out, _ = multiagent(*of("chain", "-i", given, "--json"))
    assert (code, json.loads(out)["messages"][0]["message"]) == (0, "research it")


def test_a_real_agent_serves_beside_personas(multiagent):
    code, out, _ = multiagent(*RUN, *TOPIC, "--real", "my_pkg.crew:loud", "--json")
    assert (code, json.loads(out)["final_output"]) == (0, {"story": "WRITE: THREE PAPERS"})


def test_approve_lets_a_run_go_on(multiagent):
    assert multiagent(*of("till", "--approve", "--live-tools", "--expect", "paid")).code == 0


def test_the_messages_as_mermaid(multiagent):
    assert multiagent(*RUN, *TOPIC, "--mermaid").out.splitlines()[:6] == [
        "sequenceDiagram",
        "    participant a0 as orchestrator",
        "    participant a1 as researcher",
        "    participant a2 as writer",
        "    a0->>a1: research#58; tides",
        "    a1-->>a0: three papers",
    ]


def test_standard_output_holds_only_the_report_and_obeys_nobody():
    done = retinue("multiagent", "run", *of("noisy"))
    assert (done.returncode, done.stderr) == (9, "thinking\n")
    assert "\x1b" not in done.stdout
    assert len(done.stdout.splitlines()) == 5


def test_the_command_ends_after_a_timeout_though_a_worker_is_stuck():
    done = retinue("multiagent", "run", *of("stuck", "--timeout", "0.5"))
    assert (done.returncode, "TimeoutError" in done.stdout) == (9, True)


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ([*RUN, "--recording", "gone.jsonl"], "Cannot read the recording 'gone.jsonl'"),
        ([*RUN, "--recording", "crew.json"], "neither an exported session nor"),
        ([*RUN[:3], "gone.json"], "Cannot read the crew file 'gone.json'"),
        ([*RUN, "--input", '{"topic": }'], "line 1 column 11"),
        ([*RUN, "--timeout", "0"], "seconds above 0"),
        ([*RUN, "--record", "crew.json/x"], "Cannot record to"),
        ([*RUN, "--json", "--mermaid"], "Give one of"),
        (of("rum"), "Did you mean 'run'?"),
        (of("number"), "not an agent or a function"),
        (of("astray", "-i", "1"), "cannot be called with the input"),
        (of("chain", "--real", "my_pkg.crew:loud"), "--real is for a function"),
        (["--agent", "nowhere:run"], "There is no module 'nowhere'"),
        (["--agent", "faulty:run"], "importing it raised ZeroDivisionError"),
    ],
)
def test_bad_input_is_exit_2_and_no_verdict(args, said, multiagent, write):
    write("faulty.py", "1 / 0")
    code, out, err = multiagent(*args)
    assert code == 2
    assert said in err
    assert "multiagent:" not in out


@pytest.mark.parametrize("command", ["check", "graph", "multiagent run", "chaos", "explore"])
def test_a_file_that_runs_at_import_reaches_no_live_model(command, provider, write):
    code = "from retinue import *\nagent = LlmAgent('poet')\nRunner(agent).run_sync('Hi')\n"
    flags = [] if command in ("check", "graph") else ["-i", "Hi", "--agent"]
    ran = in_process(*command.split(), *flags, write("eager.py", code))
    assert (ran.code, provider.requests) == (2, [])
    assert "asks a live model when it is imported" in ran.err
