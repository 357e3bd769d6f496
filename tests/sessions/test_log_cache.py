"""A service that has read a long session before gives what a new service would."""

import pickle
import random
import shutil

import pytest

from retinue import (
    AgentError,
    Answer,
    FunctionAgent,
    LlmAgent,
    Runner,
    SessionError,
    SessionService,
)
from retinue.kernel.journal.codec import Codec
from retinue.testing import FunctionModel, call


def counting_rows(service, monkeypatch):
    fetched, rows = [], service.store.rows

    async def counted(header, start=0):
        found = await rows(header, start)
        fetched.extend(found or ())
        return found

    monkeypatch.setattr(service.store, "rows", counted)
    return fetched


async def note(ctx):
    ctx.state["seen"] = [*ctx.state.get("seen", []), ctx.message]
    ctx.state["user:turns"] = ctx.state.get("user:turns", 0) + 1
    if ctx.message == "ask":
        ctx.state["temp:code"] = "a secret that must not outlast its run"
        await ctx.ask("Go on?")
    return f"Noted, as one of many: {ctx.message}"


async def test_every_result_is_right_in_any_order_while_another_service_writes(tmp_path):
    db, rng, live = tmp_path / "s.db", random.Random(0), []
    async with (
        Runner(FunctionAgent(note), session_service=db) as writer,
        Runner(FunctionAgent(note), session_service=db) as reader,
    ):
        for turn in range(50):
            live.append(await writer.run(f"message {turn}", session_id="s"))
            for was in live[-1], rng.choice(live):
                now = await reader.result("s", was.run_id)
                assert (now.text, now.messages, now.state) == (was.text, was.messages, was.state)
        await writer.session_service.delete_session(session_id="s")
        with pytest.raises(SessionError):
            await reader.result("s")


async def test_rows_that_another_service_rewrites_are_read_again(tmp_path):
    db = tmp_path / "s.db"
    async with (
        Runner(FunctionAgent(note), session_service=db) as writer,
        Runner(FunctionAgent(note), session_service=db) as reader,
    ):
        for message in [*"abcdef", "ask"]:
            await writer.run(message, session_id="s")
        assert "a secret" in await reader.session_service.export_session(session_id="s")
        await writer.cancel("s")
        for message in "ghi":
            await writer.run(message, session_id="s")
        assert "a secret" not in await reader.session_service.export_session(session_id="s")


@pytest.mark.parametrize("later", [0, 1, 2, 5])
async def test_a_restored_backup_is_noticed(tmp_path, later):
    db, service = tmp_path / "s.db", SessionService(tmp_path / "s.db")

    async def say(messages):
        await service.close()
        async with Runner(FunctionAgent(note), session_service=db) as writer:
            for message in messages:
                await writer.run(message, session_id="s")
        seen = (await service.get_session(session_id="s")).state["seen"]
        await service.close()
        return "".join(seen)

    await say("abcde")
    shutil.copy(db, tmp_path / "backup")
    assert await say("fg") == "abcdefg"
    shutil.copy(tmp_path / "backup", db)
    assert await say("x" * later) == "abcde" + "x" * later


async def test_a_read_fetches_only_the_latest_runs(tmp_path, monkeypatch):
    def look(n: int) -> str:
        """Look."""
        return "found"

    model = FunctionModel(lambda r: "Done." if r.messages[-1].role == "tool" else call("look", n=1))
    agent, counts = LlmAgent(name="a", tools=[look], model=model), []
    async with Runner(agent, session_service=tmp_path / "s.db") as runner:
        fetched = counting_rows(runner.session_service, monkeypatch)
        for turns in 5, 40:
            runs = [(await runner.run("Go.", session_id="s")).run_id for _ in range(turns)]
            await runner.result("s")
            fetched.clear()
            assert (await runner.result("s", runs[0])).text == "Done."
            async with runner.session_service.follow(session_id="s") as feed:
                assert [event async for event in feed.events(after=feed.last)] == []
            counts.append(len(fetched))
    assert counts[0] == counts[1] > 0


async def test_an_inbox_reads_no_failed_run_that_awaits_nothing(tmp_path, monkeypatch):
    async def down(ctx):
        await ctx.ask("Go on?")
        raise ValueError("The provider is down.")

    async with Runner(FunctionAgent(down), session_service=tmp_path / "s.db") as runner:
        paused = await runner.run("Go.", session_id="s")
        service = runner.session_service
        assert [session.id for session in await service.list_pending()] == ["s"]
        with pytest.raises(AgentError):
            await runner.resume("s", {paused.pending[0].id: Answer("yes")})
        fetched = counting_rows(service, monkeypatch)
        assert (await service.list_pending(), fetched) == ([], [])


async def test_a_first_read_of_a_result_decodes_no_other_run(stored, monkeypatch):
    async def count(ctx):
        ctx.state["n"] = ctx.state.get("n", 0) + 1
        return str(ctx.state["n"])

    runner = Runner(FunctionAgent(count), session_service=stored)
    results = [await runner.run("Count", session_id="s") for _ in range(30)]
    decoded, decode = [], Codec.decode
    monkeypatch.setattr(Codec, "decode", lambda *args: decoded.append(args) or decode(*args))
    reader = Runner(runner.agent, session_service=SessionService(stored.store))
    early, latest = await reader.result("s", results[4].run_id), await reader.result("s")
    assert (early.text, latest.text) == ("5", "30")
    assert len(decoded) < 12

    await stored.delete_session(session_id="s")
    for read, live in (early, results[4]), (pickle.loads(pickle.dumps(latest)), results[-1]):
        assert (read.state, read.messages) == (live.state, live.messages)
