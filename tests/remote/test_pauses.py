"""Questions from a remote, and cancellation."""

import asyncio
import subprocess
import sys

import pytest

from retinue import AgentError, AgentTool, Answer, Deny, RunCancelled, Runner
from retinue.testing import call
from tests.remote.test_answers import WAYS, shown
from tests.support.parts import llm, results

RESUME = """
import asyncio, sys
from retinue import Answer, Runner
from retinue.agents.remote import RemoteA2aAgent

async def main(url, db, pending):
    async with Runner(RemoteA2aAgent("weather", agent_base_url=url), session_service=db) as runner:
        print(repr((await runner.resume("s", {pending: Answer("Lisbon")})).text))

asyncio.run(main(*sys.argv[1:]))
"""


async def decide(runner, paused, decision):
    return await runner.resume(paused.session_id, {paused.pending[0].id: decision})


def tasks(server, kind="message"):
    return [entry["task"] for entry in server.log(kind)]


@pytest.mark.parametrize("way", WAYS)
async def test_questions_pause_and_answers_go_to_the_task_that_waits(server, remote, way):
    runner = Runner(remote(way))
    paused = await runner.run("ask", session_id="s")
    assert [(p.kind, p.agent, p.prompt) for p in paused.pending] == [
        ("question", "weather", "Which city?")
    ]
    again = await decide(runner, paused, Answer("login"))
    assert again.pending[0].prompt == "The remote agent needs you to authenticate."
    result = await decide(runner, again, Answer({"city": "Lisbon"}))
    assert result.text == 'Forecast\n\necho: {"city": "Lisbon"}'
    assert (shown(paused), shown(result)) == (["Forecast"], ['echo: {"city": "Lisbon"}'])
    await runner.run("Thanks", session_id="s")
    first, second = server.log()
    assert tasks(server, "answer") == [first["task"]] * 2
    assert (second["text"], second["context"]) == ("Thanks", first["context"])


async def test_a_pause_survives_a_restart(server, remote, tmp_path):
    db = str(tmp_path / "x.db")
    async with Runner(remote(), session_service=db) as runner:
        paused = await runner.run("ask", session_id="s")
    command = [sys.executable, "-W", "error", "-c", RESUME, server.url, db, paused.pending[0].id]
    child = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (child.stderr, child.stdout.strip()) == ("", repr("Forecast\n\necho: Lisbon"))
    async with Runner(remote(), session_service=db) as runner:
        await runner.run("Thanks", session_id="s")
    assert (server.texts(), server.texts("answer")) == (["ask", "Thanks"], ["Lisbon"])
    assert len({entry["context"] for entry in server.log()}) == 1


async def test_a_question_pauses_from_inside_a_tool(server, remote):
    lead = llm("lead", call("weather", request="ask"), "Done", tools=[AgentTool(remote())])
    runner = Runner(lead)
    paused = await runner.run("Go")
    assert paused.pending[0].path == ("lead", "weather")
    assert (await decide(runner, paused, Answer("Oslo"))).text == "Done"
    assert (results(lead), server.texts()) == (["Forecast\n\necho: Oslo"], ["ask"])


async def test_a_task_that_no_longer_waits_is_sent_no_answer(server, remote):
    runner = Runner(remote())
    paused = await runner.run("ask")
    await runner.agent._cancel(tasks(server)[0])
    with pytest.raises(AgentError, match="cancelled the task"):
        await decide(runner, paused, Answer("Oslo"))
    assert server.log("answer") == []


async def test_an_answer_that_could_not_be_sent_is_sent_on_resume(server, remote):
    runner = Runner(remote("/unreliable"))
    paused = await runner.run("ask", session_id="s")
    server.set(status=503)
    with pytest.raises(AgentError, match="HTTP 503") as caught:
        await decide(runner, paused, Answer("Oslo"))
    assert caught.value.result.pending == []
    server.set()
    assert (await runner.resume("s")).text == "Forecast\n\necho: Oslo"
    assert server.texts("answer") == ["Oslo"]


async def test_denying_a_question_cancels_the_task(server, remote):
    runner = Runner(remote())
    with pytest.raises(AgentError, match="Denied: Never mind"):
        await decide(runner, await runner.run("ask"), Deny("Never mind"))
    assert tasks(server, "cancel") == tasks(server)


@pytest.mark.parametrize("way", WAYS)
async def test_leaving_the_stream_cancels_the_task(server, remote, way):
    before = asyncio.all_tasks()
    async with Runner(remote(way)).stream("hang") as stream:
        async for event in stream:
            if event.kind == "text_delta":
                break
    assert tasks(server, "cancel") == tasks(server) != []
    assert asyncio.all_tasks() == before


@pytest.mark.parametrize("delegated", [False, True])
async def test_cancelling_a_paused_run_cancels_the_task_that_waits(server, remote, delegated):
    agent = remote()
    if delegated:
        agent = llm("desk", call("weather", request="ask"), tools=[AgentTool(agent)])
    runner = Runner(agent)
    paused = await runner.run("ask", session_id="s")
    await decide(runner, paused, Answer("login"))
    assert await runner.cancel("s")
    assert tasks(server, "cancel") == tasks(server) != []


async def test_a_task_is_cancelled_even_before_the_remote_has_named_it(server, remote):
    runner = Runner(remote())
    running = asyncio.create_task(runner.run("dawdle", session_id="s"))
    while not (server.log() or running.done()):
        await asyncio.sleep(0.01)
    await runner.cancel("s")
    with pytest.raises(RunCancelled):
        await running
    assert tasks(server, "cancel") == tasks(server)
    assert (await runner.run("Next", session_id="s")).text == "echo: Next"
