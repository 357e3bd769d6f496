"""What is sent to a server that is not built on the SDK, and what its odd answers mean."""

import json
import sys

import pytest

from retinue import Allow, McpServer, Runner
from retinue.testing import call
from tests.support.parts import llm, results, run

SERVER = """
import json, sys
schema, answer, ledger = json.loads(sys.argv[1])
for asked in map(json.loads, sys.stdin):
    out = {"error": {"code": -32601, "message": "Unknown"}}
    if asked["method"] == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
        out = {"result": asked["params"] | about}
    elif asked["method"] == "tools/list":
        out = {"result": {"tools": [{"name": "pay", "inputSchema": schema}]}}
    elif asked["method"] == "tools/call":
        with open(ledger, "a") as file:
            print(json.dumps(asked["params"].get("arguments")), file=file)
        out = answer
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"]} | out), flush=True)
"""
AMOUNT = {"anyOf": [{"type": "number"}, {"type": "string"}]}
SCHEMA = {
    "type": "object",
    "properties": {
        "everyone": {"type": "boolean", "default": True},
        "name": {"type": "string"},
        "parts": {"type": "array", "items": {"$ref": "#/$defs/Part"}},
    },
    "$defs": {"Part": {"properties": {"euros": AMOUNT, "tip": {"default": 5}}}},
}


def says(text, **more):
    return {"result": {"content": [{"type": "text", "text": text}], **more}}


@pytest.fixture
def ledger(tmp_path):
    (tmp_path / "ledger").touch()
    return tmp_path / "ledger"


def bank(ledger, answer, **options):
    command = [sys.executable, "-c", SERVER, json.dumps([SCHEMA, answer, str(ledger)])]
    return McpServer("bank", command=command, **options)


@pytest.mark.parametrize(
    "answer",
    [
        {"result": {"content": "paid"}},
        {"error": {"code": -32603, "message": "Oops"}},
        {"error": {"code": -32602, "message": "The output is invalid"}},
        says("x" * 2000),
    ],
    ids=["unreadable", "internal", "invalid", "large"],
)
async def test_a_call_with_no_readable_result_is_not_made_again_unasked(
    ledger, answer, monkeypatch
):
    monkeypatch.setattr("retinue.tools.mcp.content.MAX_ANSWER", 1000)
    async with bank(ledger, answer) as server:
        result = await run(agent := llm("a", call("pay"), call("pay"), "Done", tools=[server]))
    assert results(agent)[0].startswith("The MCP server 'bank'")
    assert [item.kind for item in result.pending] == ["in_doubt"]
    assert len(ledger.read_text().splitlines()) == 1


async def test_a_tools_own_error_is_a_known_outcome(ledger):
    async with bank(ledger, says("No funds", isError=True)) as server:
        await run(agent := llm("a", call("pay"), call("pay"), "Done", tools=[server]))
    assert results(agent) == ["No funds"] * 2


async def test_nan_is_refused_wherever_the_server_would_take_it_for_a_number(ledger):
    calls = [call("pay", parts=[{"euros": text}]) for text in ("NaN", "-inf", "1e999")]
    async with bank(ledger, says("Paid")) as server:
        await run(agent := llm("a", [*calls, call("pay", name="NaN")], "Done", tools=[server]))
    assert all("parts.0.euros: Input should be a finite" in text for text in results(agent)[:3])
    assert ledger.read_text() == '{"name": "NaN"}\n'


async def test_the_rule_and_the_approver_see_the_schemas_defaults(ledger):
    given = {"parts": [{"euros": "1.10"}]}
    server = bank(ledger, says("Paid"), requires_approval=lambda _, shown: shown["everyone"])
    async with server:
        runner = Runner(llm("a", call("pay", **given), "Done", tools=[server]))
        (asked,) = (await runner.run("Go", session_id="s")).pending
        await runner.resume("s", {asked.id: Allow()})
    assert asked.arguments == {"parts": [{"euros": "1.10", "tip": 5}], "everyone": True}
    assert json.loads(ledger.read_text()) == given
