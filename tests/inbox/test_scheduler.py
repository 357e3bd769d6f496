"""Who does the work, and what happens when they die or the store does."""

import asyncio
import logging
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from retinue import (
    FunctionAgent,
    RunCancelled,
    Runner,
    SessionError,
    SessionService,
    StoreError,
    UsageError,
)
from retinue.runner import Scheduler, scheduler
from retinue.sessions import MemoryStore
from tests.inbox.conftest import embedded
from tests.inbox.parts import DAY, Gate, due, echo, reaches, said, session_of, soon
from tests.support.parts import always
from tests.support.processes import Background

ROOT = Path(__file__).parents[2]
DOOMED = """
import asyncio, sys
from retinue import FunctionAgent, Runner

async def desk(ctx):
    await ctx.step("first", lambda: "by the dead")
    print("under way", flush=True)
    await asyncio.sleep(600)

async def main():
    runner = Runner(FunctionAgent(desk), app_name=sys.argv[2], session_service=sys.argv[1])
    await runner.enqueue("a", session_id="s")
    await runner.enqueue("b", session_id="s")
    await runner.work()

asyncio.run(main())
"""


@pytest.mark.parametrize("place", ["sqlite", "postgres"], indirect=True)
async def test_a_live_worker_takes_over_from_a_dead_one(make, serving, place, app, tmp_path):
    runner = make(lambda ctx: ctx.step("first", lambda: "by the living"))
    with Background([sys.executable, "-c", DOOMED, place, app], tmp_path, cwd=ROOT) as doomed:
        await asyncio.to_thread(doomed.expect, "under way")
        assert await due(runner) == []
        async with serving(runner):
            doomed.kill()
            await reaches(runner, "ok", runs=2)
    assert await said(runner) == ["a", "by the dead", "b", "by the living"]


async def test_a_scheduler_serves_its_own_agents_in_the_order_of_their_messages(make, serving):
    a, b, c = [make(always(name, name)) for name in "abc"]
    await c.enqueue("Hi", session_id="theirs")
    for runner in a, b, a, c:
        await runner.enqueue("Hi", session_id="s")
    async with serving(make(a.agent), make(b.agent)):
        await reaches(a, "ok", runs=3)
    assert await a.advance("s") is not None
    assert (await due(a), sorted(await due(c))) == ([], ["s", "theirs"])
    await c.wait("s")
    assert (await said(a))[1::2] == ["a", "b", "a", "c"]


async def test_no_more_runs_go_on_at_once_than_the_limit(make, serving):
    inside, most, full = set(), [], asyncio.Barrier(3)

    async def count(ctx):
        inside.add(ctx.session_id)
        most.append(len(inside))
        await soon(full.wait())
        inside.remove(ctx.session_id)
        return "done"

    runner = make(count)
    jobs = [await runner.enqueue("Go") for _ in range(9)]
    async with serving(runner, max_runs=3):
        for job in jobs:
            await reaches(runner, "ok", job.session_id)
    assert (len(most), max(most)) == (9, 3)


async def test_a_run_that_its_caller_stopped_stays_stopped(make):
    runner = make(lambda ctx: Gate().hold())
    job = await runner.submit("Go", session_id="s")
    assert await runner.advance("s") > await runner.session_service.store.now()
    await job.stop()
    assert (await due(runner), await runner.advance("s")) == ([], None)
    assert (await session_of(runner)).status == "interrupted"


async def test_a_drained_scheduler_finishes_the_effect_under_way_and_starts_no_other(make):
    gate, paid = Gate(), []

    async def two_effects(ctx):
        await ctx.step("first", gate.hold)
        await ctx.step("second", paid.append, 1)
        return "done"

    runner = make(two_effects)
    worker = Scheduler([runner])
    running = asyncio.create_task(worker.run())
    await runner.enqueue("Go", session_id="s")
    await gate.reached()
    worker.drain()
    gate.open()
    await worker.stop(grace=60)
    await soon(running)
    session = await session_of(runner)
    assert (session.status, session.pending, paid) == ("interrupted", [], [])
    assert ((await runner.wait("s")).text, paid) == ("done", [1])


@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_work_ends_with_its_task_or_its_runner_and_leaves_its_runs_due(make, how):
    gate = Gate()
    runner = make(lambda ctx: gate.hold())
    working = asyncio.create_task(runner.work())
    await runner.enqueue("Go", session_id="s")
    await gate.reached()
    working.cancel() if how == "cancel" else await runner.close()
    await soon(asyncio.wait([working]))
    assert (working.cancelled(), await due(runner)) == (how == "cancel", ["s"])


async def test_a_follower_gets_the_deltas_of_a_run_that_a_scheduler_starts(make, serving):
    runner = make(always("desk", "Hello"))
    async with runner.session_service.follow(app_name=runner.app_name, session_id="s") as feed:
        await runner.enqueue("Hi", session_id="s")
        async with serving(make(runner.agent)), asyncio.timeout(60):
            async for event in feed.events(until=asyncio.Event().wait()):
                assert event.kind != "run_end"
                if event.kind == "text_delta":
                    break


class Unreliable(MemoryStore):
    is_away = False

    async def due(self, *args):
        if self.is_away:
            raise StoreError("The store is away.")
        return await super().due(*args)

    async def append(self, lease, batch):
        if self.is_away:
            raise StoreError("The store is away.")
        return await super().append(lease, batch)


async def test_work_goes_on_by_itself_when_the_store_is_back(caplog, monkeypatch, clock):
    monkeypatch.setattr(scheduler, "AFTER_FAILURE", 0.01)
    store, outages = Unreliable(), [True]

    async def desk(ctx):
        store.is_away = bool(outages and outages.pop())
        return await echo(ctx)

    async with Runner(FunctionAgent(desk), session_service=store) as runner:
        await runner.enqueue("Hi", session_id="s")
        working = asyncio.create_task(runner.work())
        while "until the store is back" not in caplog.text:
            await asyncio.sleep(0.005)
        store.is_away = False
        assert (await reaches(runner, "ok")).messages[-1].text == "re: Hi"
    await working


async def test_a_crash_loop_is_capped_and_does_not_block_the_queue(caplog):
    store, tries = Unreliable(), []

    async def poison(ctx):
        tries.append(ctx.message)
        store.is_away = ctx.message == "poison"
        return await echo(ctx)

    runner = Runner(FunctionAgent(poison), session_service=store)
    job = await runner.enqueue("poison", session_id="s")
    for _ in range(6):
        with pytest.raises(StoreError):
            await runner.advance("s")
        store.is_away = False
    with caplog.at_level(logging.WARNING):
        assert await runner.advance("s") is None
    assert "crashed on each" in caplog.text
    with pytest.raises(RunCancelled, match="crashed again and again"):
        await job.result()
    await runner.enqueue("next", session_id="s")
    assert ((await runner.wait("s")).text, tries) == ("re: next", ["poison"] * 6 + ["next"])


async def test_a_direct_run_never_asks_for_the_inbox():
    class NoInbox(MemoryStore):
        items = now = announce = None

    runner = Runner(always("desk", "Hello"), session_service=NoInbox())
    for _ in range(2):
        assert (await runner.run("Hi", session_id="s")).text == "Hello"


async def test_wait_says_when_there_is_nothing_to_wait_for(make):
    runner = make(lambda ctx: ctx.wait_for("go"))
    service, where = runner.session_service, {"app_name": runner.app_name, "session_id": "s"}
    await service.create_session(**where)
    await runner.signal("s", "other")
    with pytest.raises(SessionError, match="no run yet"):
        await runner.wait("s")
    await runner.run("Go", session_id="s")
    waiting = asyncio.create_task(runner.wait("s"))
    await service.delete_session(**where)
    with pytest.raises(SessionError, match=r"deleted|no session"):
        await soon(waiting)


def test_a_scheduler_has_one_store():
    with pytest.raises(UsageError, match="one store"):
        Scheduler([Runner(always(name, "")) for name in "ab"])


async def test_pruning_spares_what_waits_or_has_a_message_to_answer(make, clock):
    runner = make(lambda ctx: ctx.wait_for("go") if ctx.message == "wait" else echo(ctx))
    for session_id in "wait", "queued", "done", "signalled":
        await runner.run(session_id, session_id=session_id)
    await runner.enqueue("Later", session_id="queued", at=timedelta(days=90))
    await runner.signal("signalled", "unheard")
    clock.advance(60 * DAY)
    service, age = runner.session_service, timedelta(days=30)
    assert await service.prune_sessions(older_than=age, app_name=runner.app_name) == [
        "done",
        "signalled",
    ]


async def test_an_export_carries_the_inbox_and_a_fork_does_not(make, clock):
    async def desk(ctx):
        if ctx.message == "wait":
            return f"{await ctx.wait_for('n')} {await ctx.wait_for('n')} {await ctx.sleep(DAY)}"
        return await echo(ctx)

    runner = make(desk)
    service, where = runner.session_service, {"app_name": runner.app_name, "session_id": "s"}
    await runner.run("first", session_id="s")
    await runner.signal("s", "n", 1, id="one")
    await runner.run("wait", session_id="s")
    await runner.signal("s", "n", 2)
    await runner.enqueue("last", session_id="s")
    assert await runner.advance(await runner.fork("s")) is None
    text = await service.export_session(**where)
    await service.delete_session(**where)
    assert await due(runner) == []
    with pytest.raises(StoreError, match="checksum"):
        await service.import_session(text.replace("signal:one", "signal:two"))
    await service.import_session(text)
    await runner.signal("s", "n", 1, id="one")
    await runner.wait("s")
    assert (await said(runner))[2:] == ["wait", "1 2 None", "last", "re: last"]
    assert await service.store.items(await service.require(runner.app_name, "user", "s")) == []


@pytest.mark.parametrize("place", ["sqlite"], indirect=True)
async def test_erased_items_leave_no_bytes_in_the_files(make, place):
    def stored():
        return b"".join(path.read_bytes() for path in place.parent.iterdir())

    runner = make(echo)
    job = await runner.enqueue("Hi", session_id="s", state={"temp:key": "TEMPORARY"})
    await job.result()
    await runner.enqueue("UNREAD " * 999, session_id="s", at=timedelta(days=1))
    await runner.signal("s", "n", "PAYLOAD")
    await runner.session_service.close()
    assert [word in stored() for word in (b"TEMPORARY", b"UNREAD", b"PAYLOAD")] == [0, 1, 1]
    await runner.session_service.delete_user("user", app_name=runner.app_name)
    await runner.session_service.close()
    assert [word in stored() for word in (b"UNREAD", b"PAYLOAD")] == [0, 0]


async def test_a_fork_at_a_step_waits_for_its_resume_and_starts_its_timers_anew(make, clock):
    async def nap(ctx):
        await ctx.sleep(DAY)
        return ""

    runner = make(lambda ctx: ctx.parallel([nap, nap]))
    first, _ = (await (await runner.enqueue("Go", session_id="s")).result()).waits
    clock.advance(DAY / 2)
    fork = await runner.fork("s", at="0.1")
    assert await runner.advance(fork) is None
    assert all(wait.until > first.until + DAY / 4 for wait in (await runner.resume(fork)).waits)


async def test_a_backlog_in_one_app_does_not_starve_another():
    order, service, finished = [], SessionService(), asyncio.Event()

    async def note(ctx):
        order.append(ctx.message)
        if len(order) == 7:
            finished.set()

    runners = [Runner(FunctionAgent(note), app_name=app, session_service=service) for app in "ab"]
    for runner, messages in zip(runners, (5, 2), strict=True):
        for _ in range(messages):
            await runner.enqueue(runner.app_name)
    async with embedded(*runners, max_runs=1):
        await soon(finished.wait())
    assert "".join(order) == "ababaaa"
