"""Servers that will not start, hang, die and come back."""

import asyncio
import gc
import os
import signal
import subprocess
import sys

import pytest

from retinue import Answer, RetinueError, Retry, RunCancelled, Runner
from retinue.testing import call
from retinue.tools.mcp import McpServer
from tests.mcp.harness import alive
from tests.support.parts import llm, results, run
from tests.support.processes import eventually

pytestmark = pytest.mark.skipif(os.name == "nt", reason="processes are probed with signals")


async def failure(server):
    with pytest.raises(RetinueError) as caught:
        await run(llm("clerk", tools=[server]))
    return str(caught.value)


async def test_a_program_that_is_missing_or_exits_is_explained():
    missing = await failure(McpServer("shop", command=["no-such-program"]))
    assert "The MCP server 'shop' (no-such-program) did not start" in missing

    code = "import os, sys; sys.exit('Bad key ' + os.environ['KEY'])"
    server = McpServer("shop", command=[sys.executable, "-c", code], env={"KEY": "hush-hush"})
    assert (await failure(server)).endswith("Its last output: Bad key ***")


async def test_a_program_that_never_answers_is_stopped(shop, short_grace, system_programs):
    command = ["sh", "-c", 'echo started $$ > "$0"; exec sleep 600', shop.log]
    server = McpServer("shop", command=command, connect_timeout=0.3)
    assert "did not answer within its connect_timeout of 0.3 s" in await failure(server)
    assert not any(map(alive, shop.pids("started")))

    shop.log.write_text("")
    running = asyncio.create_task(run(llm("clerk", tools=[McpServer("shop", command=command)])))
    await eventually(lambda: shop.count("started"))
    running.cancel()
    await asyncio.wait([running])
    assert not alive(*shop.pids("started"))


async def test_a_wrong_address_or_key_is_explained(web):
    assert "often ends in /mcp" in await failure(web.http("/nowhere"))
    refused = await failure(web.http("/mcp?key=hush-hush", headers={"Authorization": "expired"}))
    assert "HTTP 401" in refused and "hush" not in refused
    forgot = await failure(web.http(headers=lambda ctx: {"Authorization": ctx.deps["token"]}))
    assert "raised TypeError" in forgot and "deps=" in forgot


async def test_a_child_that_dies_is_started_again_and_only_a_safe_call_is_repeated(shop):
    async def kill():
        os.kill(pid := shop.pids("started")[-1], signal.SIGKILL)
        await eventually(lambda: not alive(pid))
        await asyncio.sleep(0.1)  # Its pipe closes on another loop.

    async with shop.stdio(idempotent=["flaky"]) as server:
        script = [call("flaky"), call("kill"), call("wait"), "Done"]
        runner = Runner(agent := llm("clerk", *script, tools=[server, kill]))
        running = asyncio.create_task(runner.run("Go", session_id="s"))
        await eventually(lambda: shop.count("wait") or running.done())
        await kill()

        (doubt,) = (await running).pending
        assert (doubt.kind, doubt.tool) == ("in_doubt", "wait")
        assert (await runner.resume("s")).pending == [doubt]
        await runner.resume("s", {doubt.id: Answer("It happened")})
    assert results(agent)[::2] == ["flaky done", "It happened"]
    assert [shop.count(what) for what in ("flaky", "wait", "started")] == [2, 1, 3]


async def test_a_web_server_killed_mid_call_leaves_it_in_doubt_until_it_is_back(shop):
    shop.start()
    try:
        agents = [
            llm("clerk", call("wait"), call("pay"), "Done", tools=[shop.http(path)])
            for path in ("/mcp", "/old")
        ]
        runners = [Runner(agent) for agent in agents]
        running = asyncio.gather(*(runner.run("Go", session_id="s") for runner in runners))
        await eventually(lambda: shop.count("wait") == 2)
        shop.kill()
        doubts = [result.pending[0] for result in await running]
        assert [doubt.kind for doubt in doubts] == ["in_doubt"] * 2

        await runners[0].resume("s", {doubts[0].id: Retry()})
        assert all("cannot be reached" in text for text in results(agents[0]))
        shop.start()
        await runners[1].resume("s", {doubts[1].id: Answer("It happened")})
        assert results(agents[1]) == ["It happened", "pay done"]
        assert shop.count("wait") == 2
    finally:
        shop.kill()


async def test_a_call_to_a_forgotten_session_goes_to_a_new_one(web):
    def forget():
        web.log.write_text("forget 0\n")

    agent = llm("clerk", call("forget"), call("pay"), "Done", tools=[web.http("/old"), forget])
    await run(agent)
    assert (results(agent)[1], web.count("pay")) == ("pay done", 1)


async def test_a_gateway_error_is_a_doubt_unless_the_tool_is_safe(web):
    result = await run(llm("clerk", call("pay"), tools=[web.http("/gateway")]))
    assert (result.pending[0].kind, web.count("forwarded")) == ("in_doubt", 1)

    agent = llm("clerk", call("pay"), "Sorry", tools=[web.http("/gateway", read_only=True)])
    await run(agent)
    assert "gave no answer: HTTP 502" in results(agent)[0] and web.count("forwarded") == 3


async def test_a_call_past_its_deadline_is_a_doubt_and_a_hung_connection_is_replaced(web):
    server = web.http(timeout=0.3, connect_timeout=2)
    runner = Runner(agent := llm("clerk", call("wait"), call("pay"), "Done", tools=[server]))
    (doubt,) = (await runner.run("Go", session_id="s")).pending
    assert doubt.kind == "in_doubt"

    web.log.write_text("stall 0\n")
    server.timeout = None
    await runner.resume("s", {doubt.id: Answer("It happened")})
    assert (results(agent)[1], web.count("stalled"), web.count("pay")) == ("pay done", 1, 1)


@pytest.mark.parametrize("path", ["stdio", "/mcp", "/old"])
async def test_a_cancellation_reaches_the_server(shop, web, path):
    shop, server = (shop, shop.stdio()) if path == "stdio" else (web, web.http(path))
    async with server:
        runner = Runner(llm("clerk", call("wait"), call("pay"), "Done", tools=[server]))
        before = asyncio.all_tasks()
        running = asyncio.create_task(runner.run("Go", session_id="s"))
        await eventually(lambda: shop.count("wait"))
        await runner.cancel("s")
        with pytest.raises(RunCancelled):
            await running
        await eventually(lambda: shop.count("cancelled"))
        assert asyncio.all_tasks() == before
        assert (await runner.run("Again", session_id="s")).text == "Done"
    assert shop.pids("pay") == shop.pids("wait")


async def test_a_server_that_nobody_refers_to_is_stopped(shop):
    await run(llm("clerk", "Hi", tools=[shop.stdio()]))
    (pid,) = shop.pids("started")
    async with asyncio.timeout(60):
        while alive(pid):
            gc.collect()
            await asyncio.sleep(0.3)
    assert shop.pids("started") == [pid]


def test_a_program_that_closes_nothing_leaves_no_process(shop):
    code = """
import sys
import mcp.client.stdio
from retinue import LlmAgent, Runner
from retinue.testing import ScriptedModel, call
from retinue.tools.mcp import McpServer

mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT = 0.05
server = McpServer("shop", command=sys.argv[1:], timeout=0.3)
model = ScriptedModel([call("freeze")])
print(Runner(LlmAgent("clerk", tools=[server]), model=model).run_sync("Go").status)
"""
    command = [sys.executable, "-W", "error", "-c", code, *shop.command]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("paused\n", "")
    assert not alive(*shop.pids("started"))
