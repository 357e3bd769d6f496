"""Each planted mistake is caught by its command, and no command objects to its mended twin."""

import json
import runpy
from pathlib import Path

import pytest

from tests.support.in_process import again, retinue

HERE = Path(__file__).parent
CHECK = {
    "misspelt_key": "misspelt-key",
    "read_beside_writer": "early-read",
    "one_key_two_branches": "parallel-write",
    "exit_inside_delegation": "endless-cycle",
    "tool_named_as_built_in": "tool-clash",
    "nobody_hands_off": "unreachable",
}
RUN = {
    "unknown_colleague": "unknown agent(s): author",
    "critique_as_answer": "missed expectation(s): 'Bread'",
    "passed_back_and_forth": "billing -> desk -> billing",
    "label_with_no_edge": "returned 'Urgent'",
}
CHAOS = {
    "id_outside_a_step": ({"crash", "outage"}, "changed", "ReplayMismatch"),
    "charge_outside_a_step": ({"outage"}, "changed", "You paid 60 euros"),
    "result_kept_in_a_global": ({"crash"}, "changed", "That is 0 euros"),
    "paid_whatever_happened": ({"tool-error"}, "swallowed", "the tool refund"),
    "silence_as_consent": ({"empty", "garbage"}, "swallowed", "reviewer returns"),
}
EXPLORE = {
    "shared_scratch": "Lima has snow",
    "last_seat": "Sold out",
    "gathered_as_they_finish": "Once, at last. then,",
}
# What stands in for the agents of the systems that `check` catches, when their twins are run.
STAND_INS = {
    "misspelt_key": ["writer", "editor"],
    "read_beside_writer": ["research", "summary"],
    "one_key_two_branches": ["style", "safety"],
    "exit_inside_delegation": ["writer", "critic"],
    "tool_named_as_built_in": ["desk"],
    "nobody_hands_off": ["sales"],
}


@pytest.fixture
def flags(tmp_path):
    def flags(name, twin):
        names = runpy.run_path(str(HERE / f"{name}.py"))
        lines = {"critic": {"text": "Good.", "escalate": True}}
        crew = {agent: {"default": lines.get(agent)} for agent in STAND_INS.get(name, ())}
        (path := tmp_path / "crew.json").write_text(json.dumps(names.get("CREW", crew)))
        expect = ["--expect", names["EXPECT"]] if "EXPECT" in names else []
        system = ["--orchestrator", f"{HERE / name}.py:{twin}", "--counterparties", path]
        return [*system, *expect, "--live-tools"]

    return flags


def test_every_system_is_listed():
    files = {path.stem for path in HERE.glob("*.py")} - {"__init__", "test_gallery"}
    assert files == {*CHECK, *RUN, *CHAOS, *EXPLORE}


@pytest.mark.parametrize("name", CHECK)
def test_check_catches(name):
    ran = retinue("check", f"{HERE / name}.py:broken", "--strict", "--json")
    assert ran.code == 1
    assert [finding["rule"] for finding in ran.json()["findings"]] == [CHECK[name]]


@pytest.mark.parametrize("name", RUN)
def test_multiagent_run_catches(name, flags):
    ran = retinue("multiagent", "run", *flags(name, "broken"))
    assert ran.code == 9
    assert RUN[name] in ran.out


@pytest.mark.parametrize("name", CHAOS)
def test_chaos_catches_and_its_command_reproduces(name, flags):
    kinds, effect, shown = CHAOS[name]
    ran = retinue("chaos", *flags(name, "broken"), "--json")
    breaking = [result for result in ran.json()["results"] if result["breaks"]]
    assert ran.code == 9 and ran.json()["baseline"]["verdict"] == "healthy"
    assert {result["fault"].partition(":")[0] for result in breaking} == kinds
    assert {result["effect"] for result in breaking} == {effect}

    once = again(breaking[0]["command"])
    assert once.code == 9 and shown in once.out
    assert once.out.endswith(f"1 fault: 1 {effect} -> BROKEN\n")


@pytest.mark.parametrize("name", EXPLORE)
def test_explore_catches_and_its_command_reproduces(name, flags):
    ran = retinue("explore", *flags(name, "broken"), "--patience", 60, "--json")
    found = ran.json()["disagreement"]
    assert ran.code == 9
    assert EXPLORE[name] in str(found["b"]["outcome"])
    assert again(found["command"], "--json").json()["disagreement"] == found


@pytest.mark.parametrize("name", [*CHECK, *RUN, *CHAOS, *EXPLORE])
def test_a_mended_twin_raises_no_alarm(name, flags):
    commands = [["multiagent", "run"], ["chaos"], ["explore", "--patience", 60]]
    runs = [retinue(*command, *flags(name, "mended")) for command in commands]
    if name != "unknown_colleague":  # A plain function has no structure to check.
        runs.append(retinue("check", f"{HERE / name}.py:mended", "--strict"))
    assert [ran.out + ran.err for ran in runs if ran.code] == []
