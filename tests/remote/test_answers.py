"""What comes back from a remote, and how it is shown."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

from retinue import Runner
from tests.support.parts import of_kind, run

WAYS = ["", "/rest", "/polled", "/old"]


def shown(result):
    return [event.text for event in of_kind(result, "text_delta")]


@pytest.mark.parametrize("way", WAYS)
async def test_text_that_is_sent_three_times_shows_once(remote, way):
    result = await run(remote(way, output_key="forecast"), "pieces")
    assert result.text == "".join(shown(result)) == "It is sunny."
    assert result.state == {"forecast": "It is sunny."}
    assert [(m.agent, m.text) for m in result.messages[1:]] == [("weather", "It is sunny.")]


async def test_pieces_stream_as_they_come_and_progress_is_not_the_answer(remote):
    result = await run(remote(), "pieces")
    assert shown(result) == ["It ", "is ", "sunny", "."]
    assert [event.text for event in of_kind(result, "reasoning_delta")] == ["Looking."]


async def test_a_replaced_artifact_keeps_its_place_and_only_its_last_form(remote):
    result = await run(remote(), "revise")
    assert result.text == "Final\n\nSources"
    assert shown(result) == ["Draft", "\n\nSources", "\n\nFinal"]


def test_a_first_piece_may_append_to_nothing():
    types = pytest.importorskip("a2a.types", reason="needs the a2a extra")
    from retinue.agents.remote.conversation import SendResult
    from retinue.agents.remote.progress import RemoteTask

    # The SDK's own server refuses to send this, but others do.
    deltas = []
    progress = RemoteTask(SendResult(), deltas.append)
    for text in ("a", "b"):
        artifact = {"artifact_id": "1", "parts": [{"text": text}]}
        progress.take(types.StreamResponse(artifact_update={"artifact": artifact, "append": True}))
    assert (deltas, progress.conclude().text) == (["a", "b"], "ab")


@pytest.mark.parametrize(
    ("word", "text"),
    [("direct", "No task needed."), ("status", "Only a status."), ("remark", "Only a remark.")],
)
async def test_an_answer_needs_no_artifact(remote, word, text):
    result = await run(remote(), word)
    assert [result.text] == shown(result) == [text]


async def test_a_direct_reply_from_a_remote_that_cannot_stream(remote):
    assert (await run(remote("/polled"), "direct")).text == "No task needed."


async def test_data_and_files_become_lines_of_text(remote):
    result = await run(remote(), "files")
    assert [file.content for file in result.media] == [b"123"]
    assert result.text.splitlines() == [
        "Found:",
        '{"order": 7, "price": 1.5}',
        "https://example.com/a.pdf",
        "[file: 3 bytes]",
    ]


async def test_a_task_completed_in_silence_warns(remote):
    result = await run(remote(), "nothing")
    assert (result.status, result.text) == ("ok", "")
    assert "said nothing" in of_kind(result, "warning")[0].text


async def test_initialize_fills_only_an_empty_description(remote):
    agents = [remote(), remote(description="Mine."), remote("/.well-known/agent-card.json")]
    for agent in agents:
        await agent.initialize()
    assert [a.description for a in agents] == ["Knows the weather.", "Mine.", "Knows the weather."]


def test_one_agent_serves_several_loops_and_threads(remote):
    runner = Runner(remote())
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: asyncio.run(runner.run(f"{n}")), range(8))
        assert [result.text for result in results] == [f"echo: {n}" for n in range(8)]
    assert runner.run_sync("9").text == "echo: 9"
    gc.collect()  # A connection that was left open would warn here, and so fail.


@pytest.mark.parametrize("word", ["pieces", "direct", "ask"])
async def test_no_task_outlives_the_run(remote, word):
    before = asyncio.all_tasks()
    await run(remote(), word)
    assert asyncio.all_tasks() == before
