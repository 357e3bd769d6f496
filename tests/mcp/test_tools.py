"""A server's tools are an agent's tools."""

import asyncio
import json

import pytest

from retinue import Allow, BaseFilter, LlmAgent, Permission, RetinueError, Runner, TeamAgent
from retinue.testing import FunctionModel, ScriptedModel, call, run_multiagent
from retinue.tools.mcp import McpServer
from tests.mcp.harness import alive
from tests.support.parts import llm, results, run
from tests.support.processes import python


def offered(agent):
    return [tool.name for tool in agent.model.requests[-1].tools]


def calls_once(name):
    """A model that calls one tool, and replies with its result."""

    def answer(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call(name)

    return FunctionModel(answer)


def test_one_child_serves_every_loop_and_gets_only_the_variables_given(shop, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-ours")
    server = shop.stdio(env={"SHOP_KEY": "theirs"})
    runner = Runner(LlmAgent("clerk", tools=[server]), model=calls_once("whoami"))

    seen = [runner.run_sync("Hi"), asyncio.run(runner.run("Hi")), asyncio.run(runner.run("Hi"))]
    asyncio.run(server.close())

    for result in seen:
        env = json.loads(result.text)
        assert env["SHOP_KEY"] == "theirs" and "OPENAI_API_KEY" not in env
    (pid,) = shop.pids("started")
    assert not alive(pid)


@pytest.mark.parametrize("path", ["/mcp", "/old"])
async def test_every_page_is_listed_and_every_kind_of_result_is_read(web, path):
    calls = [call("add", a=2, b=3), call("files_read"), call("report"), call("fail"), call("photo")]
    agent = llm("clerk", calls, "Done", tools=[web.http(path)])
    result = await run(agent)

    assert len(offered(agent)) == 10 and offered(agent) == sorted(offered(agent))
    *texts, photo = [message for message in result.messages if message.role == "tool"]
    assert [(message.text, message.is_error) for message in texts] == [
        ("5", False),
        ("files.read done", False),
        ('{"sold": 3}', False),
        ("No stock for None", True),
    ]
    assert [media.mime_type for media in photo.media] == ["image/png", "audio/wav"]


async def test_bad_arguments_are_neither_sent_nor_put_to_a_person(web):
    agent = llm("clerk", call("add", a="two"), "Oh", tools=[web.http(requires_approval=True)])
    assert (await run(agent)).status == "ok"
    assert results(agent) == [
        "It does not fit the schema. a: 'two' is not of type 'integer'; "
        "the value: 'b' is a required property"
    ]
    assert web.count("add") == 0


async def test_a_prefix_settles_a_clash_and_only_narrows_the_list(web):
    def pay(): ...

    with pytest.raises(RetinueError, match=r"two tools named 'pay'.*prefix="):
        await run(llm("clerk", tools=[pay, web.http()]))

    server = web.http(prefix="shop_", only=["pay"])
    model = ScriptedModel([[call("shop_pay"), call("shop_add")], "Done"])
    team = TeamAgent("team", model=model, members=[llm("member")], tools=[pay, server])
    await run(team)
    assert offered(team) == ["delegate_to_member", "pay", "shop_pay"]
    assert results(team)[0] == "pay done" and "There is no tool" in results(team)[1]


@pytest.mark.parametrize("option", ["only", "requires_approval", "read_only", "idempotent"])
async def test_a_mistyped_name_fails_the_run(web, option):
    with pytest.raises(RetinueError, match=f"no tool 'pya', which {option}= names.*pay"):
        await run(llm("clerk", tools=[web.http(**{option: ["pya"]})]))


@pytest.mark.parametrize("rule", [True, ["pay"], lambda name, arguments: arguments["euros"] > 20])
async def test_an_approved_call_runs_once_after_a_restart(web, rule, tmp_path):
    def runner(*script):
        agent = llm("clerk", *script, tools=[web.http(requires_approval=rule)])
        return Runner(agent, session_service=tmp_path / "shop.db")

    async with runner(call("pay", euros=80)) as first:
        (pending,) = (await first.run("Pay", session_id="s")).pending
    assert (pending.tool, pending.arguments, web.count("pay")) == ("pay", {"euros": 80}, 0)
    async with runner("Paid") as second:
        assert (await second.resume("s", {pending.id: Allow()})).text == "Paid"
    assert web.count("pay") == 1


async def test_a_resume_replays_finished_calls_with_no_server(web):
    def clerk(server, *script):
        return llm("clerk", *script, tools=[server], permission=Permission("approval"))

    reads = [call("add", a=1, b=1), call("add", a=2, b=2)]
    first = Runner(clerk(web.http(trust_annotations=True), [*reads, call("pay")]))
    (pending,) = (await first.run("Pay", session_id="s")).pending

    gone = clerk(McpServer("shop", command=["no-such-program"], trust_annotations=True), "Sorry")
    second = Runner(gone, session_service=first.session_service)
    await second.resume("s", {pending.id: Allow()})
    assert results(gone)[:2] == ["2", "4"] and "did not start" in results(gone)[2]


@pytest.mark.parametrize(
    ("options", "allowed"),
    [({}, False), ({"trust_annotations": True}, True), ({"read_only": ["add"]}, True)],
)
async def test_only_the_user_can_call_a_tool_read_only(web, options, allowed):
    agent = llm("clerk", call("add", a=1, b=1), "Done", tools=[web.http(**options)])
    await run(agent, filters=[Permission("readonly")])
    assert web.count("add") == allowed
    assert not agent.read_only


@pytest.mark.parametrize("only", [None, ["pay"]])
async def test_a_permission_may_name_a_tool_of_a_server(web, only):
    agent = llm("clerk", call("shop_pay"), "Sorry", tools=[web.http(prefix="shop_", only=only)])
    await run(agent, filters=[Permission(deny_tools=["shop_pay"])])
    assert "Permission denied" in results(agent)[0] and web.count("pay") == 0


def test_a_mistyped_permission_is_refused_if_the_tools_are_known():
    agent = LlmAgent("clerk", tools=[McpServer("shop", command=["a"], only=["pay"])])
    with pytest.raises(RetinueError, match="Did you mean 'pay'"):
        Runner(agent, filters=[Permission(deny_tools=["pya"])])


async def test_filters_wrap_each_call(web):
    class Double(BaseFilter):
        async def tool(self, ctx, request, call_next):
            return 2 * await call_next(request)

    agent = llm("clerk", call("add", a=1, b=2), "Done", tools=[web.http(filters=[Double()])])
    await run(agent.with_tools([]), filters=[Double()])
    assert results(agent) == ["3333"]


@pytest.mark.parametrize("path", ["/mcp", "/old"])
async def test_each_user_has_their_own_headers_and_none_is_stored(web, path, tmp_path):
    async def headers(ctx):
        return {"Authorization": f"Bearer hush-hush-{ctx.deps}"}

    server, users = web.http(path, headers=headers), ["ann", "bob", "cy"] * 2
    agent = LlmAgent("clerk", model=calls_once("whoami"), tools=[server])
    async with server, Runner(agent, session_service=tmp_path / "shop.db") as runner:
        ran = await asyncio.gather(*(runner.run("Hi", user_id=u, deps=u) for u in users))
        agent.model.fn = calls_once("fail").fn
        echoed = await runner.run("Hi", deps="ann")

    assert [result.text for result in ran] == users
    assert echoed.text == "No stock for Bearer ***"
    assert b"hush" not in b"".join(file.read_bytes() for file in tmp_path.glob("shop.db*"))


async def test_a_session_stores_the_list_once(web, tmp_path):
    agent = llm("clerk", "One", "Two", "Three", tools=[web.http()])
    async with Runner(agent, session_service=tmp_path / "shop.db") as runner:
        for _ in range(3):
            await runner.run("Hi", session_id="s")
    assert (tmp_path / "shop.db").read_bytes().count(rb"\"name\":\"whoami\"") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either command="),
        ({"command": ["a"], "url": "http://localhost"}, "either command="),
        ({"command": ["a"], "headers": {}}, "either command="),
        ({"command": "python server.py"}, "must be a list"),
        ({"command": ["a"], "env": {"KEY": None}}, "'KEY' is not text"),
        ({"url": "localhost:8000"}, "not an HTTP URL"),
        ({"url": "http://localhost", "headers": {"a": "b\nc"}}, "not one line"),
        ({"command": ["a"], "only": "pay"}, "Give a list"),
        ({"command": ["a"], "timeout": 0}, "above 0"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(RetinueError, match=message):
        McpServer("shop", **options)


def test_two_servers_of_one_agent_need_two_names():
    with pytest.raises(RetinueError, match="two servers named 'shop'"):
        LlmAgent("clerk", tools=[McpServer("shop", command=[word]) for word in "ab"])


def test_the_sdk_is_not_needed_until_a_run_and_its_absence_is_explained():
    code = """
import sys
sys.modules["mcp"] = None
from retinue import LlmAgent, Runner
from retinue.tools.mcp import McpServer
Runner(LlmAgent("clerk", tools=[McpServer("shop", command=["a"])])).run_sync("Hi")
"""
    ran = python(code)
    assert ran.stderr.endswith("In Retinue's checkout, run: pip install '.[mcp]'\n")


def test_a_replay_needs_no_server(web, tmp_path):
    def clerk(server):
        return LlmAgent("clerk", tools=[server], model=calls_once("whoami"))

    file, server = tmp_path / "run.jsonl", web.http()
    live = run_multiagent(clerk(server), input="Hi", record=file, live_tools=True).assert_healthy()
    asyncio.run(server.close())
    gone = McpServer("shop", command=[tmp_path / "gone"])
    assert run_multiagent(clerk(gone), recording=file) == live
