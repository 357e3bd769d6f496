"""Other clients of the A2A endpoint: Retinue's own, and the SDK's release for 0.3."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from retinue import (
    AgentError,
    Answer,
    ChainAgent,
    Deny,
    FunctionAgent,
    ParallelAgent,
    Retry,
    Runner,
    ToolCall,
)
from retinue.agents.remote import RemoteA2aAgent
from retinue.server import create_app
from tests.server.harness import Command, Served, events
from tests.server.shop import Shop
from tests.support.processes import PATIENCE, eventually, until
from tests.support.provider import Provider

ROOT = Path(__file__).parents[2]
OLD_SDK = "a2a-sdk==0.3.26"
OLD_CLIENT = """
import asyncio, json, sys, uuid, httpx
from a2a.client import ClientConfig, ClientFactory
from a2a.types import Message, TaskIdParams, TaskQueryParams, TextPart

async def send(client, text, task=None):
    message = Message(
        role="user", message_id=uuid.uuid4().hex, task_id=task and task.id,
        parts=[TextPart(text=text)],
    )
    task, _ = [event async for event in client.send_message(message)][-1]
    return task

def show(task):
    text = "".join(p.root.text for a in task.artifacts or () for p in a.parts)
    print(json.dumps([task.status.state.value, text]))
    return task

async def main(url):
    for streaming in False, True:
        async with httpx.AsyncClient(timeout=60) as http:
            config = ClientConfig(streaming=streaming, httpx_client=http)
            client = await ClientFactory.connect(url, config)
            task = show(await send(client, "hello"))
            show(await client.get_task(TaskQueryParams(id=task.id)))
            show(await send(client, "allow", show(await send(client, "refund 7"))))
            show(await client.cancel_task(TaskIdParams(id=(await send(client, "ask")).id)))

asyncio.run(main(sys.argv[1]))
"""


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def server(shop):
    with Served(create_app(shop.agent, token="sesame")) as server:
        server.http.headers["authorization"] = "Bearer sesame"
        yield server
        shop.go.set()


@pytest.fixture
def remote(server):
    headers = {"authorization": "Bearer sesame"}
    return RemoteA2aAgent("far", agent_base_url=server.url, headers=headers)


def statuses(server):
    return [session["status"] for session in server.http.get("/api/sessions").json()["sessions"]]


async def decide(runner, paused, decision):
    return await runner.resume(paused.session_id, {paused.pending[0].id: decision})


async def test_a_conversation_streams_and_keeps_its_context(remote):
    runner = Runner(remote)
    first = await runner.run("hello", session_id="s")
    assert [e.text for e in first.events if e.kind == "text_delta"] == ["Turn", " 1: hello"]
    assert (await runner.run("stumble", session_id="s")).text == "Turn 2: stumble"


async def test_approvals_and_questions_pause_the_caller(remote, shop):
    runner = Runner(remote)
    paused = await runner.run("refund 7 8")
    for answer, order in ("Sure, if it is cheap", 7), ("allow", 8), (True, 8):
        paused = await decide(runner, paused, Answer(answer))
        assert f'Allow refund?\nArguments: {{"order": {order}}}' in paused.pending[0].prompt
        assert paused.pending[0].for_reviewer
    result = await decide(runner, paused, Answer("deny"))
    assert (result.text, shop.refunded) == ("Result: A person denied this call.", [7])
    paused = await runner.run("ask")
    assert (paused.pending[0].prompt, paused.pending[0].for_reviewer) == ("Which city?", False)
    assert (await decide(runner, paused, Answer("Oslo"))).text == "Result: Oslo"


async def test_a_denial_cancels_the_remote_run(remote, server, shop):
    runner = Runner(remote)
    with pytest.raises(AgentError, match="Denied"):
        await decide(runner, await runner.run("refund 7"), Deny())
    assert (statuses(server), shop.refunded) == (["cancelled"], [])


async def test_a_task_that_a_cancelled_run_left_waiting_gives_way(remote, server, shop):
    runner = Runner(remote)
    await runner.run("hello", session_id="s")
    await runner.run("refund 7", session_id="s")
    unaware = FunctionAgent(lambda ctx: "", name=remote.name)
    await Runner(unaware, session_service=runner.session_service).cancel("s")
    assert statuses(server) == ["paused"]
    assert (await runner.run("yes", session_id="s")).text.endswith("yes")
    assert (statuses(server), shop.refunded) == (["ok"], [])


async def test_a_task_that_another_branch_awaits_does_not(remote, server):
    runner = Runner(remote)
    await runner.run("hello", session_id="s")

    async def later(ctx):
        await eventually(lambda: statuses(server) == ["paused"])

    echo = ChainAgent("echo", sub_agents=[FunctionAgent(later), remote])
    twice = ParallelAgent("twice", sub_agents=[remote, echo])
    both = Runner(twice, session_service=runner.session_service)
    with pytest.raises(AgentError, match=r"took no message.*awaits input") as caught:
        await both.run("refund 7", session_id="s")
    assert [pending.kind for pending in caught.value.result.pending] == ["question"]
    assert statuses(server) == ["paused"]


async def test_a_retry_after_a_failure_is_a_new_task(remote, server):
    runner = Runner(remote)
    await runner.run("hello", session_id="s")
    with pytest.raises(AgentError, match="the till is jammed"):
        await runner.run("fail", session_id="s")
    with pytest.raises(AgentError, match="the till is jammed"):
        await decide(runner, await runner.resume("s"), Retry())
    (session,) = server.http.get("/api/sessions").json()["sessions"]
    assert len(server.http.get(f"/api/sessions/{session['id']}").json()["runs"]) == 3


def old_request(method, **params):
    return {"json": {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}}


def old_message(text):
    return {"role": "user", "messageId": "m", "parts": [{"kind": "text", "text": text}]}


def test_in_0_3_a_pause_is_the_final_event(server):
    request = old_request("message/stream", message=old_message("ask"))
    with server.http.stream("POST", "/a2a/shop", **request) as response:
        told = [event["result"] for event in events(response)]
    assert [(e["status"]["state"], e.get("final")) for e in told] == [
        ("working", None),
        ("working", False),
        ("input-required", True),
    ]


def test_a_task_goes_on_after_its_server_is_killed(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import asyncio, os, retinue\n"
        "async def slow(ctx):\n"
        "    while not os.path.exists('go'):\n"
        "        await asyncio.sleep(0.01)\n"
        "    return 'Done'\n"
        "agent = retinue.FunctionAgent(slow)\n"
    )
    with Command("slow.py", "--db", "slow.db", cwd=tmp_path) as server:

        def call(method, **params):
            return server.http.post("/a2a/slow", **old_request(method, **params)).json()["result"]

        task = call("message/send", message=old_message("hi"), configuration={"blocking": False})
        server.kill()
        (tmp_path / "go").touch()
        server.start()
        until(lambda: call("tasks/get", id=task["id"])["status"]["state"] != "working")
        assert call("tasks/get", id=task["id"])["artifacts"][0]["parts"][0]["text"] == "Done"


def test_the_transfer_example_runs_as_it_says(tmp_path):
    def script(body):
        if "Transfer to gardener" in str(body) and "41 degrees" in str(body):
            return ToolCall("transfer_to_agent", {"agent_name": "gardener"})
        return "Open the vents."

    example = ROOT / "examples/transfer_proxy.py"
    with Command(f"{example}:sensors", cwd=tmp_path) as server, Provider(script) as provider:
        ran = subprocess.run(
            [sys.executable, "-m", "retinue", "run", example, "How is the greenhouse?"],
            env={**os.environ, **provider.env, "SENSORS_URL": server.url},
            cwd=tmp_path,
            capture_output=True,
            timeout=PATIENCE,
        )
        assert (ran.returncode, statuses(server)) == (0, ["ok"]), ran.stderr
    assert ran.stdout.strip().endswith(b"Open the vents.")


def test_making_an_app_imports_neither_protocols_library():
    code = (
        "import sys, retinue, retinue.server\n"
        "retinue.server.create_app(retinue.LlmAgent('a'))\n"
        "sys.exit(sorted({'a2a', 'ag_ui'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=PATIENCE)


@pytest.mark.slow
def test_the_sdk_for_0_3(shop, tmp_path):
    python = tmp_path / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", OLD_SDK], check=True, timeout=600)
    with Served(create_app(shop.agent)) as server:
        shown = subprocess.check_output([python, "-c", OLD_CLIENT, server.url], timeout=PATIENCE)
    assert list(map(json.loads, shown.splitlines())) == 2 * [
        ["completed", "Turn 1: hello"],
        ["completed", "Turn 1: hello"],
        ["input-required", ""],
        ["completed", "Result: refunded 7"],
        ["canceled", ""],
    ]
