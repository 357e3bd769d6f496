"""Stores that fail, callers that race, and what a follower is told of runs that end badly."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest

from retinue import (
    AgentError,
    Answer,
    FunctionAgent,
    FunctionTool,
    Runner,
    SessionError,
    SessionService,
    StoreError,
    UsageError,
)
from retinue.sessions import MemoryStore
from retinue.sessions.locks import CACHED
from retinue.sessions.sqlite import SqliteStore
from retinue.testing import call
from tests.sessions.agents import Gate, counter
from tests.sessions.test_feed import told
from tests.support.parts import llm


def endings(events):
    return [(e.kind, e.agent, e.status) for e in events if e.kind in ("agent_end", "run_end")]


async def test_memory_by_sqlites_name_makes_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with Runner(counter, session_service=":memory:") as runner:
        assert [(await runner.run("Add", session_id="s")).text for _ in range(2)] == ["1", "2"]
    assert list(tmp_path.iterdir()) == []


async def test_state_that_is_no_dict_is_refused(service):
    with pytest.raises(UsageError, match="state must be a dict, not list"):
        await service.create_session(state=[("tier", "gold")])
    assert await service.list_sessions() == []


async def test_any_error_of_a_store_stops_the_run_before_its_effect(path):
    class Buggy(SqliteStore):
        async def append(self, lease, batch):
            raise KeyError("a bug")

    paid, store = [], Buggy(path)
    payer = FunctionAgent(lambda ctx: ctx.step("pay", paid.append, 5), name="payer")
    with pytest.raises(StoreError, match="'s' was not stored: KeyError"):
        await Runner(payer, session_service=store).run("Pay", session_id="s")
    await store.close()
    assert paid == []


async def test_a_session_that_is_deleted_while_it_is_read_is_gone():
    class Raced(MemoryStore):
        async def rows(self, header, start=0):
            await SessionService(self).delete_session(session_id=header.id)
            return await super().rows(header, start)

    service = SessionService(Raced())
    for id in "ab":
        await service.create_session(session_id=id)
    assert await service.get_session(session_id="a") is None
    with pytest.raises(SessionError, match="'b' was deleted meanwhile"):
        await service.export_session(session_id="b")


async def test_pruning_spares_a_session_that_was_used_since_it_was_listed():
    class Raced(MemoryStore):
        async def headers(self, *args, **options):
            listed = await super().headers(*args, **options)
            for header in listed:
                await Runner(counter, session_service=self).run("Add", session_id=header.id)
            return listed

    service = SessionService(Raced())
    await service.create_session(session_id="s")
    assert await service.prune_sessions(older_than=timedelta(0)) == []
    assert (await service.get_session(session_id="s")).state == {"count": 1}


async def test_a_run_may_run_another_session_of_its_store(service):
    async def add():
        return (await Runner(counter, session_service=service).run("Add", session_id="inner")).text

    outer = FunctionAgent(lambda ctx: ctx.step("add", add), name="outer")
    assert (await Runner(outer, session_service=service).run("Go", session_id="outer")).text == "1"


async def test_more_sessions_than_a_runner_remembers_each_keep_their_count():
    runner, ids = Runner(counter), [str(number) for number in range(CACHED + 1)]
    for turn in "123":
        assert {(await runner.run("Add", session_id=id)).text for id in ids} == {turn}


async def test_a_long_session_is_told_whole(service):
    async def busy(ctx):
        for _ in range(600):
            await ctx.call(quick)

    async def nothing(ctx):
        pass

    quick = FunctionAgent(nothing)
    await Runner(FunctionAgent(busy), session_service=service).run("Go", session_id="s")
    events = await told(service)
    assert [event.seq for event in events] == list(range(1, 2 * 602 + 1))
    assert events[-1].status == "ok"


async def test_following_ends_when_what_it_waits_for_is_cancelled(service):
    await Runner(counter, session_service=service).run("Add", session_id="s")
    until = asyncio.get_running_loop().create_future()
    async with service.follow(session_id="s") as feed:
        asyncio.get_running_loop().call_soon(until.cancel)
        assert [event async for event in feed.events(until=until)] == await told(service)


async def test_a_crashed_run_is_told_as_interrupted_once_it_goes_on(service):
    gate = Gate()
    runner = Runner(gate.agent, session_service=service)
    job = await runner.submit("Go", session_id="live")
    await gate.reached.wait()
    export = await service.export_session(session_id="live")
    gate.opened.set()
    await job.result()
    await service.delete_session(session_id="live")
    assert (await service.import_session(export, session_id="s")).status == "crashed"

    await runner.resume("s")
    assert endings(await told(service)) == [
        ("agent_end", "gate", "cancelled"),
        ("run_end", "gate", "interrupted"),
        ("agent_end", "gate", "paused"),
        ("run_end", "gate", "paused"),
    ]


async def test_a_step_that_an_interruption_left_in_doubt_is_told_as_pending(service):
    gate = Gate()
    job = await Runner(gate.agent, session_service=service).submit("Go", session_id="s")
    await gate.reached.wait()
    await job.stop()
    pending = [event.pending for event in await told(service) if event.kind == "pending"]
    assert [item.kind for item in pending] == ["in_doubt"]
    assert pending == (await service.get_session(session_id="s")).pending


async def test_an_agent_that_a_timeout_cut_short_is_told_as_cancelled(service):
    async def hang(ctx):
        await asyncio.Event().wait()

    async def consult(tool_context):
        return (await tool_context.call(FunctionAgent(hang), "Well?")).text

    tool = FunctionTool(consult, read_only=True, reentrant=True, timeout=0.05)
    desk = llm("desk", call("consult"), "No answer", tools=[tool])
    await Runner(desk, session_service=service).run("Go", session_id="s")
    assert endings(await told(service)) == [
        ("agent_end", "hang", "cancelled"),
        ("agent_end", "desk", "ok"),
        ("run_end", "desk", "ok"),
    ]


async def test_a_stray_cancellation_is_a_failure_both_live_and_retold(service):
    async def stray(ctx):
        raise asyncio.CancelledError

    async def desk(ctx):
        with suppress(AgentError):
            await ctx.call(FunctionAgent(stray))

    result = await Runner(FunctionAgent(desk), session_service=service).run("Go", session_id="s")
    expected = [("agent_end", "stray", "failed"), ("agent_end", "desk", "ok")]
    assert endings(result.events)[:2] == endings(await told(service))[:2] == expected


async def test_an_agent_that_a_resume_never_reaches_again_ends_before_its_caller(service):
    async def asker(ctx):
        return await ctx.ask("Sure?")

    async def clerk(ctx):
        return await ctx.call(ctx.deps["next"])

    async def desk(ctx):
        with suppress(AgentError):
            await ctx.call(FunctionAgent(clerk))

    runner = Runner(FunctionAgent(desk), session_service=service)
    paused = await runner.run("Go", session_id="s", deps={"next": FunctionAgent(asker)})
    await runner.resume("s", {paused.pending[0].id: Answer("Yes")}, deps={})
    assert endings(await told(service))[-4:] == [
        ("agent_end", "asker", "cancelled"),
        ("agent_end", "clerk", "failed"),
        ("agent_end", "desk", "ok"),
        ("run_end", "desk", "ok"),
    ]


async def test_a_follower_that_joins_late_gets_no_delta_of_what_is_stored_already():
    class Slow(MemoryStore):
        async def announce(self, *news):
            held_back.append(news)

    held_back, store = [], Slow()
    service = SessionService(store)
    job = await Runner(llm("desk", "Hi"), session_service=service).submit("Go", session_id="s")
    await job.result()
    assert any(b"text_delta" in news for *_, news in held_back)
    async with service.follow(session_id="s") as feed:
        for news in [("app", "s", b'{"of":"a later version"}'), *held_back]:
            await MemoryStore.announce(store, *news)
        await asyncio.sleep(0)
        assert [event async for event in feed.events()] == await told(service)
