"""Rare inputs to imports, the inbox, reading and recall."""

import sqlite3
from contextlib import closing

import pytest

from retinue import FunctionAgent, RetinueError, Runner, SessionService, StoreError
from retinue.sessions import logs
from retinue.sessions.memory import MemoryStore


def echo(ctx):
    return ctx.message


async def test_an_imported_part_of_an_unknown_type_is_refused():
    message = {"role": "user", "content": [{"type": "hologram"}]}
    with pytest.raises(RetinueError, match="hologram"):
        await SessionService().import_messages([message])


async def test_an_imported_link_stays_text_and_odd_arguments_stay_raw():
    link = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    call = {"id": "c", "function": {"name": "look", "arguments": "[1]"}}
    session = await SessionService().import_messages(
        [
            {"role": "user", "content": [link]},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "No"},
            {"role": "assistant", "content": "Sorry"},
        ]
    )
    asked, called = session.messages[:2]
    assert (asked.text, asked.media) == ("https://example.com/a.png", ())
    assert (called.tool_calls[0].arguments, called.tool_calls[0].raw) == ({}, "[1]")


async def test_an_item_past_the_limit_of_size_is_refused(monkeypatch):
    monkeypatch.setattr("retinue.sessions.items.MAX_ITEM", 1 << 20)
    runner = Runner(FunctionAgent(echo), session_service=MemoryStore())
    with pytest.raises(RetinueError, match="an item of an inbox has at most 1 "):
        await runner.enqueue("x" * (2 << 20), session_id="s")


async def test_sessions_read_the_same_once_they_have_left_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_SESSIONS", 1)
    async with Runner(FunctionAgent(echo), session_service=tmp_path / "s.db") as runner:
        for name in "ab":
            for turn in range(30):
                await runner.run(f"{name}{turn}", session_id=name)
        assert [(await runner.result(name)).text for name in "abab"] == ["a29", "b29"] * 2


async def test_recall_ranks_a_session_with_every_word_first():
    async def remember(ctx):
        found = await ctx.search_memory(ctx.message[1:]) if ctx.message[0] == "?" else []
        return str([each["session_id"] for each in found])

    runner = Runner(FunctionAgent(remember))
    await runner.run("The blue kettle", session_id="both")
    await runner.run("A kettle", session_id="one")
    assert (await runner.run("?blue kettle", session_id="q")).text == "['both', 'one']"
    assert (await runner.run("?teapot", session_id="q")).text == "[]"


async def test_a_damaged_item_of_an_inbox_is_named(tmp_path):
    async with Runner(FunctionAgent(echo), session_service=tmp_path / "s.db") as runner:
        await runner.enqueue("Hello", session_id="s")
        with closing(sqlite3.connect(tmp_path / "s.db")) as db, db:
            db.execute("UPDATE inbox SET checksum = checksum + 1")
        with pytest.raises(StoreError, match="an item of its inbox does not match its checksum"):
            await runner.advance("s")


async def test_a_search_with_several_words_that_are_all_common(tmp_path, monkeypatch):
    monkeypatch.setattr("retinue.sessions.sqlite.search.COMMON", 2)
    async with Runner(FunctionAgent(echo), session_service=tmp_path / "s.db") as runner:
        for name, text in enumerate(["red kettle", "red cup", "blue kettle", "red kettle lid"]):
            await runner.run(text, session_id=str(name))
        found = await runner.session_service.list_sessions(query="kettle red")
    assert [header.id for header in found] == ["0", "3"]


async def test_recall_puts_an_older_session_with_every_word_before_newer_ones(monkeypatch):
    monkeypatch.setattr("retinue.sessions.recall.LATEST", 1)

    async def remember(ctx):
        found = await ctx.search_memory("blue kettle") if ctx.message == "?" else []
        return found[0]["session_id"] if found else "Noted"

    runner = Runner(FunctionAgent(remember))
    for name, text in ("both", "A blue kettle"), ("blue", "A blue cup"), ("kettle", "A kettle"):
        await runner.run(text, session_id=name)
    assert (await runner.run("?")).text == "both"


async def test_releasing_a_lease_again_does_not_free_its_next_holders(tmp_path):
    service = SessionService(tmp_path / "s.db")
    store, header = service.store, await service.require("app", "user", "s", create=True)
    first = await store.acquire(header, lambda: None)
    await store.release(first)
    second = await store.acquire(header, lambda: None)
    await store.release(first)
    assert await store.acquire(header, lambda: None) is None
    await store.release(second)
    await service.close()
