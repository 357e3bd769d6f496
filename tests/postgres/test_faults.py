"""Connections that break at the worst moment, and a server that restarts."""

import asyncio
from itertools import count
from queue import SimpleQueue

import pytest

from retinue import FunctionAgent, Runner, SessionService, StoreError
from retinue.sessions import Batch, SharedChanged
from retinue.sessions.names import new_header
from tests.postgres.server import PASSWORD, sql

POOL = "retinue.sessions.postgres.pool"


def batch(*rows, **publish):
    return Batch(rows, "running", "r1", 2.5, {f"app:{key}": publish[key] for key in publish})


async def held(store, on_cancel=lambda: None):
    header = new_header("app", "user", "s")
    assert await store.create(header, [b"0"], {})
    return header, await store.acquire(header, on_cancel)


def payer(paid, between=None):
    async def pay(ctx):
        for number in range(3):
            await ctx.step("pay", paid.append, number)
            if between:
                await ctx.step("between", between, idempotent=True)
        ctx.state.add("user:paid", 1)
        return "paid"

    return FunctionAgent(pay)


async def test_a_commit_whose_answer_was_lost_is_stored_once(proxied, proxy):
    header, lease = await held(proxied)
    proxy.once("answer lost", b"marked")
    await proxied.append(lease, batch(b'"marked"', b"2"))
    await proxied.append(lease, batch(b"3"))
    await proxied.release(lease)
    assert (proxy.faults, await proxied.rows(header)) == (1, [b"0", b'"marked"', b"2", b"3"])


async def test_a_commit_that_arrives_after_its_repeat_changes_nothing(proxied, proxy):
    header, lease = await held(proxied)
    proxy.once("held back", b"marked")
    await proxied.append(lease, batch(b'"marked"', key=b"1"))
    await proxied.append(lease, batch(b"2", key=b"2"))
    proxy.deliver()
    await proxied.append(lease, batch(b"3"))
    await proxied.release(lease)
    assert await proxied.rows(header) == [b"0", b'"marked"', b"2", b"3"]
    assert await proxied.shared("app", "user") == {"app:key": b"2"}


@pytest.mark.parametrize("rows", [[], [b"1"]])
async def test_a_repeated_commit_does_not_conflict_with_itself(proxied, proxy, rows):
    header, lease = await held(proxied)
    proxy.once("answer lost", b"marked")
    await proxied.append(lease, batch(*rows, key=b'"marked"').replace(expect={"app:key": None}))
    await proxied.release(lease)
    assert (proxy.faults, await proxied.rows(header)) == (1, [b"0", *rows])


@pytest.mark.parametrize("fault", ["answer lost", "held back"])
async def test_a_refused_commit_stays_refused(proxied, proxy, open_store, fault):
    header, lease = await held(proxied)
    proxy.once(fault, b"marked")
    with pytest.raises(SharedChanged):
        await proxied.append(lease, batch(b'"marked"').replace(expect={"app:key": b"1"}))
    await open_store().create(new_header("app", "user", "other"), [], {"app:key": b"1"})
    if fault == "held back":
        proxy.deliver()
    await proxied.append(lease, batch(b"1"))
    await proxied.release(lease)
    assert (proxy.faults, await proxied.rows(header)) == (1, [b"0", b"1"])


async def test_a_silent_connection_is_replaced(proxied, proxy, monkeypatch):
    header, lease = await held(proxied)
    monkeypatch.setattr(f"{POOL}.ANSWER", 0.5)
    proxy.once("swallowed", b"marked")
    await proxied.append(lease, batch(b'"marked"'))
    await proxied.release(lease)
    assert (proxy.faults, await proxied.rows(header)) == (1, [b"0", b'"marked"'])


async def test_no_lost_answer_disturbs_a_session_from_its_making_to_its_end(proxied, proxy, url):
    service = SessionService(proxied, wait=0)
    for struck in count():
        user, paid, statements = f"user {struck}", [], count()

        def fault(message, struck=struck, statements=statements):
            ours = b"E\0\0\0\t" in message  # The protocol's Execute.
            return "answer lost" if ours and next(statements) == struck else None

        await service.list_sessions()
        proxy.fault, proxy.faults = fault, 0
        await service.create_session(user_id=user, session_id="s", state={"a": 1})
        runner = Runner(payer(paid), session_service=service)
        result = await runner.run("Pay", user_id=user, session_id="s")
        session = await service.get_session(user_id=user, session_id="s")
        assert (result.text, paid, len(session.runs)) == ("paid", [0, 1, 2], 1)
        assert (session.status, session.state) == ("ok", {"a": 1, "user:paid": 1})
        assert await service.delete_session(user_id=user, session_id="s")
        if not proxy.faults:
            break
    assert struck > 15
    assert sql(url, "SELECT count(*) FROM retinue.batches") == [(0,)]


@pytest.mark.parametrize("crash", [False, True], ids=["shut down", "crashed"])
async def test_a_restart_in_the_middle_of_runs_loses_nothing(crash, server, url, open_store):
    # A crash would lose the latest commits, were this setting obeyed.
    sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    ledgers, arrived, stopped = [[] for _ in range(20)], asyncio.Semaphore(0), asyncio.Event()
    service = SessionService(open_store())

    async def between():
        arrived.release()
        await stopped.wait()

    runs = asyncio.gather(
        *(Runner(payer(paid, between), session_service=service).run("Pay") for paid in ledgers)
    )
    for _ in ledgers:
        await arrived.acquire()
    await asyncio.to_thread(server.stop, crash=crash)
    stopped.set()
    await asyncio.to_thread(server.start)

    reader = SessionService(open_store())
    for result in await runs:
        session = await reader.get_session(session_id=result.session_id)
        assert (session.status, session.messages) == ("ok", result.messages)
    assert (ledgers, session.state) == ([[0, 1, 2]] * 20, {"user:paid": 20})


async def test_a_run_that_a_long_outage_stopped_can_be_resumed(server, open_store, monkeypatch):
    paid = []

    def between():
        if paid == [0]:
            paid.append("outage")
            monkeypatch.setattr(f"{POOL}.PATIENCE", 0.1)
            monkeypatch.setattr("retinue.sessions.postgres.store.EXPIRE", 0.1)
            server.stop()

    runner = Runner(payer(paid, between), session_service=open_store())
    try:
        with pytest.raises(StoreError, match="Once it is back, resume the run") as caught:
            await runner.run("Pay", session_id="s")
    finally:
        monkeypatch.undo()
        server.start()
    assert PASSWORD not in str(caught.value)
    assert ((await runner.resume("s")).text, paid) == ("paid", [0, "outage", 1, 2])


async def test_a_writer_stops_if_the_database_went_back_in_time(open_store, url):
    store = open_store()
    header, lease = await held(store)
    await store.append(lease, batch(b"1"))
    sql(
        url,
        "DELETE FROM retinue.batches WHERE records = 2;"
        " UPDATE retinue.sessions SET records = 1, records_2 = 1, serial = 0",
    )
    with pytest.raises(StoreError, match="went back to a backup"):
        await store.append(lease, batch(b"2"))
    await store.release(lease)
    assert await store.rows(header) == [b"0"]


async def test_a_listener_hears_again_after_its_connection_broke(proxied, proxy, open_store):
    heard, sender = SimpleQueue(), open_store()
    async with proxied.listen("app", "s", heard.put), asyncio.timeout(60):
        await sender.announce("app", "s", b"before")
        assert await asyncio.to_thread(heard.get, timeout=60) == b"before"
        proxy.cut()
        while heard.empty():
            await sender.announce("app", "s", b"after")
            await asyncio.sleep(0.02)
    assert heard.get() == b"after"


async def test_a_cancel_reaches_a_holder_whose_connections_broke(proxied, proxy, open_store):
    told = SimpleQueue()
    header, lease = await held(proxied, lambda: told.put("cancel"))
    proxy.cut()
    await open_store().flag_cancel(header)
    assert await asyncio.to_thread(told.get, timeout=60) == "cancel"
    await proxied.release(lease)
