"""The pytest plugin, in a project of its own."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest
from retinue import ChainAgent, FunctionAgent, LlmAgent, Message, ModelRequest, Runner
from retinue.models import ChatCompletionsModel
from retinue.models.local import LocalModel
from retinue.testing import ScriptedModel

poet = LlmAgent(name="poet")
desk = ChainAgent(name="desk", sub_agents=[LlmAgent(name="scout"), poet])

def test_recorded(system_test):
    system_test(desk, "crew.yaml", input="Tides", expect="OK").assert_healthy()

def test_replaced(system_test, personas):
    crew = personas("crew.yaml", poet={"default": "A verse"})
    system_test(desk, crew, input="Tides").assert_order("poet", "scout")

def test_scripted():
    assert Runner(poet, model=ScriptedModel(["Hi"])).run_sync("Hi").text == "Hi"

def test_swallowed():
    with pytest.raises(Exception):
        Runner(poet).run_sync("Hi")

@pytest.mark.parametrize("kind", ["hosted", "local"])
def test_direct(kind, tmp_path):
    (file := tmp_path / "empty.gguf").touch()
    model = ChatCompletionsModel("m") if kind == "hosted" else LocalModel(str(file))

    async def ask(ctx):
        request = ModelRequest(instruction="", messages=[Message("user", "Hi")])
        await model.generate(request, ctx)

    with pytest.raises(Exception):
        Runner(FunctionAgent(ask)).run_sync("Hi")

@pytest.mark.live_models
def test_exempt():
    assert Runner(poet).run_sync("Hi").text == "OK"
"""


def pytest_in_a_child(*args):
    command = [sys.executable, "-m", "pytest", "-p", "retinue", "-rA", "--strict-markers", *args]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False).stdout


def test_a_project_records_replays_and_guards(provider, write):
    write("tests/test_desk.py", TESTS)
    write("tests/crew.yaml", "scout:\n  default: Two tables\n")
    write("pytest.ini", "[pytest]\nretinue_no_live_models = true\n")

    assert "1 passed" in pytest_in_a_child("--retinue-record", "-k", "test_recorded")
    assert Path("tests/recordings/test_desk/test_recorded.jsonl").exists()

    out = pytest_in_a_child()
    for name in "recorded", "scripted", "exempt":
        assert f"PASSED tests/test_desk.py::test_{name}" in out
    assert "FAILED tests/test_desk.py::test_replaced" in out
    assert "-> poet           'Tides' => 'A verse'" in out
    assert "ERROR tests/test_desk.py::test_swallowed - Failed: 'poet' asked the live model" in out
    for kind in "hosted", "local":
        assert f"::test_direct[{kind}] - Failed: 'ask' asked the live model" in out
    assert len(provider.requests) == 2  # One to record, and the exempt one.


def test_it_adds_nothing_to_a_test_that_does_not_ask(request):
    assert request.config.pluginmanager.has_plugin("retinue")
    assert not {"no_live_models", "_retinue_guard"} & set(request.fixturenames)
