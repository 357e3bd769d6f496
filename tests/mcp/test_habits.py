"""What servers do at the edges of the specification, and beyond them."""

import asyncio
import base64
import json
import sys
from pathlib import Path

import pytest

from retinue import Allow, FunctionTool, McpServer, RetinueError, Runner
from retinue.testing import call, run_multiagent
from retinue.tools.mcp import connection, transports
from tests.mcp.test_tools import offered
from tests.support.parts import llm, of_kind, results, run


def raw(options=None, **habits):
    command = [sys.executable, "-S", Path(__file__).with_name("raw.py"), json.dumps(habits)]
    return McpServer("raw", command=command, **options or {})


def listing(*names, cursor=None, **fields):
    tools = [{"name": name, "inputSchema": {"type": "object"}, **fields} for name in names]
    return {"tools": tools, "nextCursor": cursor}


async def use(server, *script):
    async with server:
        agent = llm("a", *script, "Done", tools=[server])
        return agent, await run(agent)


def text(value):
    return {"type": "text", "text": value}


async def test_structured_content_is_read_unless_it_only_repeats():
    data = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()
    image = {"type": "image", "data": data, "mimeType": "image/png"}
    table = {"uri": "file:///a/b%20c.csv", "blob": "YSxi", "mimeType": "text/csv"}
    label = "a file (image/png, 9 bytes)"
    cases = [
        ([text("Found 1.")], {"count": 1}, 'Found 1.\n{"count": 1}'),
        ([text('{\n"a": 1, "b": 2}')], {"a": 1, "b": 2}, '{\n"a": 1, "b": 2}'),
        ([text("3")], {"result": 3}, "3"),
        ([text("a"), text("b")], {"result": ["a", "b"]}, "a\nb"),
        ([text("")], {"content": ""}, ""),
        ([image], {"content": [image]}, [f"Attached: {label}"]),
        ([image], {"png": data, "dpi": 9}, [{"png": label, "dpi": 9}, f"Attached: {label}"]),
        ([{"type": "resource", "resource": table}], {}, ["Attached: b c.csv (text/csv, 3 bytes)"]),
    ]
    answers = [{"result": {"content": c, "structuredContent": s}} for c, s, _ in cases]
    _, result = await use(raw(), [call("get", answer=answer) for answer in answers])
    assert [event.output for event in of_kind(result, "tool_executed")] == [c[2] for c in cases]
    assert result.media[-1].content == b"a,b"


@pytest.mark.parametrize("declares", [False, True])
async def test_a_list_that_changes_is_followed_and_replayed(declares):
    pay = FunctionTool(lambda: "Paid", name="pay", requires_approval=True)
    script = [call("get", add="fresh"), [call("fresh"), call("fresh")], call("pay")]
    async with raw({"read_only": True}, declares=declares) as server:
        first = Runner(llm("a", *script, tools=[pay, server]))
        (pending,) = (await first.run("Go", session_id="s")).pending

    gone = llm("a", "Done", tools=[pay, McpServer("raw", command=["absent"], read_only=True)])
    await Runner(gone, session_service=first.session_service).resume("s", {pending.id: Allow()})
    assert results(gone) == ["get", "fresh", "fresh", "Paid"]
    assert offered(gone) == ["pay", "fresh", "get"]


async def test_a_list_that_changes_between_calls_to_other_tools_is_followed():
    async with raw(declares=True, grows=True) as server:
        agent = llm("a", call("wait"), "Done", tools=[FunctionTool(lambda: 1, name="wait"), server])
        await run(agent)
    assert [len(request.tools) for request in agent.model.requests] == [2, 3]


def test_a_recording_has_the_list_as_it_changed(tmp_path):
    def agent(server):
        return llm("a", call("get", add="fresh"), call("fresh"), "Done", tools=[server])

    file, server = tmp_path / "run.jsonl", raw()
    run_multiagent(agent(server), input="Go", record=file, live_tools=True).assert_healthy()
    asyncio.run(server.close())
    gone = agent(McpServer("raw", command=["absent"]))
    run_multiagent(gone, recording=file).assert_healthy()
    assert results(gone) == ["get", "fresh"]


async def test_a_tools_function_may_give_a_server():
    async with raw(hello={"instructions": "Get first."}) as server:
        agent = llm("a", call("get", add="more"), call("more"), "Ok", tools=lambda ctx: [server])
        await run(agent)
    assert results(agent) == ["get", "more"] and "Get first." in agent.model.requests[0].instruction


async def test_instructions_and_descriptions_reach_the_model_up_to_a_limit():
    schema = {"type": "object", "properties": {"description": {"description": "y" * 20_000}}}
    pages = {"null": listing("get", description="x" * 20_000, inputSchema=schema)}
    agent, _ = await use(raw(pages=pages, hello={"instructions": "Get first." + "z" * 20_000}))
    (request,) = agent.model.requests
    note = request.tools[0].parameters["properties"]["description"]["description"]
    for words in request.instruction, request.tools[0].description, note:
        assert 10_000 < len(words) < 10_200 and "[Cut after 10,000 of 20,0" in words
    assert "'raw' says this about its tools:\nGet first." in request.instruction


@pytest.mark.parametrize(
    ("second", "names"),
    [({'""': listing("b")}, ["a", "b"]), ({'""': listing("a", cursor="")}, ["a"]), ({}, ["a"])],
)
async def test_an_empty_cursor_is_followed_unless_it_meant_the_end(second, names):
    agent, _ = await use(raw(pages={"null": listing("a", cursor=""), **second}))
    assert offered(agent) == names


async def test_names_are_kept_apart_and_a_task_is_not_offered():
    page = listing("files.read", "files_read")
    page["tools"] += listing("slow", execution={"taskSupport": "required"})["tools"]
    async with raw(pages={"null": page}) as server:
        await run(agent := llm("a", "Hi", tools=[server]))
        derived, plain = agent.model.requests[0].tools
        await run(agent := llm("a", [call(derived.name), call(plain.name)], "Hi", tools=[server]))
    assert (plain.name, derived.description) == ("files_read", "files.read")
    assert results(agent) == ["files.read", "files_read"]


async def test_an_invalid_list_says_where():
    with pytest.raises(RetinueError, match=r"not valid MCP: tools\.0\.name"):
        await use(raw(pages={"null": {"tools": [{}]}}))


@pytest.mark.parametrize("probe", ["exits", "ignored"])
async def test_a_child_that_does_not_know_the_newer_greeting_works(probe, monkeypatch):
    monkeypatch.setattr(connection, "PROBE_TIMEOUT", 0.2 if probe == "ignored" else 30)
    agent, _ = await use(raw(probe=probe), call("get"))
    assert results(agent) == ["get"]


async def test_progress_is_an_event_and_a_page_to_open_is_named():
    page = {"mode": "url", "url": "https://shop.example/login?a=1", "message": "Log in"}
    refusal = {"error": {"code": -32042, "message": "Log in", "data": {"elicitations": [page]}}}
    half = call("get", progress={"progress": 0.5, "total": 1, "message": "Half"})
    agent, result = await use(raw(), half, *[call("get", answer=refusal)] * 2)
    assert [(e.text, e.done, e.total) for e in of_kind(result, "progress")] == [("Half", 50, 100)]
    assert [page["url"] in said for said in results(agent)] == [False, True, True]


async def test_an_endless_line_is_refused_and_the_next_call_has_a_new_child(
    monkeypatch, short_grace
):
    monkeypatch.setattr(transports, "MAX_ANSWER", 2**20)
    agent, _ = await use(raw(), call("get", endless=True), call("get"))
    assert "a line of over 1 MiB" in results(agent)[0] and results(agent)[1] == "get"
