"""Background tasks, which a command sees through before it ends."""

import json
import sys
from unittest.mock import AsyncMock

import pytest

from retinue.cli.commands.launch import Launch
from retinue.cli.commands.mcp import AgentServer
from tests.support.command import Terminal
from tests.support.in_process import again, retinue

DESK = """
import asyncio
from retinue import FunctionTool, LlmAgent
from retinue.testing import FunctionModel, call

async def refund(how: str):
    "Pay."
    await asyncio.sleep(0.1)
    with open("ledger", "a") as ledger:
        ledger.write("paid")
    return "paid"

def model(request):
    last = request.messages[-1]
    if last.role == "tool":
        return "Asked."
    if "paid" not in last.text:
        return call("refund", how=last.text)
    if any(message.text == "then fail" for message in request.messages):
        raise KeyError("no answer")
    return "It is paid."

tool = FunctionTool(refund, background=True, requires_approval=lambda how: how == "carefully")
agent = LlmAgent("desk", model=FunctionModel(model), tools=[tool])
"""


@pytest.fixture(autouse=True)
def desk(folder):
    (folder / "desk.py").write_text(DESK)


@pytest.mark.parametrize("store", [(), ("--db", "s.db")])
def test_run_does_the_task_and_prints_the_answer_to_its_result(store, folder):
    assert retinue("run", "desk.py", "now", *store)[:2] == (0, "Asked.\nIt is paid.\n")
    assert (folder / "ledger").read_text() == "paid"


def test_a_task_that_pauses_is_decided_by_the_printed_command(folder):
    ran = retinue("run", "desk.py", "carefully", "--db", "s.db", "--json")
    paused = json.loads(ran.out.splitlines()[-1])
    assert (ran.code, paused["status"], (folder / "ledger").exists()) == (3, "paused", False)
    wrong = again(paused["resume"], "--retry", paused["pending"][0]["id"])
    assert wrong.code == 2 and "takes one of --allow, --deny." in wrong.err
    done = again(paused["resume"], "--allow", paused["pending"][0]["id"])
    assert (done.code, json.loads(done.out.splitlines()[-1])["text"]) == (0, "It is paid.")
    assert (folder / "ledger").read_text() == "paid"


def test_a_failure_to_answer_the_result_is_the_commands():
    ran = retinue("run", "desk.py", "then fail")
    assert (ran.code, ran.out) == (1, "Asked.\n") and "no answer" in ran.err


def test_a_terminal_is_asked_about_a_task():
    pytest.importorskip("termios")
    with Terminal("run", "desk.py", "carefully") as terminal:
        terminal.answer("[y]es, [n]o: ", "y")
        assert terminal.wait() == 0
    assert "It is paid." in terminal.text


@pytest.mark.parametrize(
    ("message", "status", "text"),
    [
        ("now", "ok", "It is paid."),
        ("carefully", "paused", "needs approval"),
        ("then fail", "failed", "no answer"),
    ],
)
async def test_an_mcp_call_sees_the_task_through(message, status, text, monkeypatch):
    types = pytest.importorskip("mcp.types")
    monkeypatch.syspath_prepend(".")
    server = AgentServer(Launch(agent="desk.py"))
    del sys.modules[server.runner.agent.tools[0].fn.__module__]
    call = types.CallToolRequestParams(name="desk", arguments={"message": message})
    async with server.runner:
        result = (await server.call_tool(AsyncMock(), call)).structured_content
    assert result["status"] == status
    assert result["text"].startswith("Asked.\n\n") and text in result["text"]
    assert result.get("output") == (text if status == "ok" else None)
