"""Several processes on one database, as several machines would be."""

import asyncio
import signal
import time

import pytest

from retinue import FunctionAgent, Retry, Runner, SessionBusy, SessionService
from tests.postgres.server import sql
from tests.sessions.agents import counter, desk
from tests.sessions.children import write_to
from tests.sessions.tally import survive_kills


def from_another_machine(url):
    sql(url, "UPDATE retinue.sessions SET system = 'elsewhere'")


def successor(store, ledger):
    async def wait():
        pass

    async def holder(ctx):
        await ctx.step("wait", wait)
        await ctx.step("pay", write_to(ledger), "successor")
        return "held"

    return Runner(FunctionAgent(holder), session_service=store)


async def take_over(runner):
    (doubt,) = (await runner.resume("s")).pending
    return (await runner.resume("s", {doubt.id: Retry()})).text


def test_processes_make_the_tables_at_once_and_take_turns(url, spawn):
    children = [spawn("count", url, 5) for _ in range(4)]
    for child in children:
        assert child.hear() == "ready"
    for child in children:
        child.go()
    assert sorted(n for child in children for n in child.last_word()) == list(range(1, 21))


async def test_many_connections_make_the_tables_at_once(open_store):
    found = await asyncio.gather(*(open_store().headers("app") for _ in range(12)))
    assert found == [[]] * 12


def test_a_forked_child_and_its_parent_both_go_on(url, spawn):
    assert spawn("fork", url).last_word() == "5"


async def test_a_cancel_reaches_another_process(url, spawn, open_store, tmp_path):
    child = spawn("hold", url, tmp_path / "ledger", "awaiting")
    assert child.hear() == "ready"
    assert await Runner(counter, session_service=open_store()).cancel("s")
    assert child.last_word().startswith("RunCancelled")


async def test_a_holder_that_dies_on_this_machine_frees_its_session_at_once(
    url, spawn, open_store, tmp_path
):
    child = spawn("hold", url, tmp_path / "ledger")
    assert child.hear() == "ready"
    service = SessionService(open_store(), wait=0)
    assert (await service.get_session(session_id="s")).status == "running"
    child.kill()
    child.wait()
    assert (await service.get_session(session_id="s")).status == "crashed"
    assert await take_over(successor(service, tmp_path / "ledger")) == "held"


@pytest.mark.slow
async def test_a_lease_outlasts_a_blocked_loop_and_not_its_holder(url, spawn, open_store, tmp_path):
    child = spawn("hold", url, tmp_path / "ledger")
    assert child.hear() == "ready"
    from_another_machine(url)
    with pytest.raises(SessionBusy):
        await successor(SessionService(open_store(), wait=12), tmp_path / "ledger").resume("s")
    child.kill()
    assert await take_over(successor(open_store(), tmp_path / "ledger")) == "held"


@pytest.mark.slow
async def test_a_holder_that_wakes_too_late_starts_no_effect(url, spawn, open_store, tmp_path):
    child = spawn("hold", url, tmp_path / "ledger")
    assert child.hear() == "ready"
    child.send_signal(signal.SIGSTOP)
    runner = successor(open_store(), tmp_path / "ledger")
    assert await take_over(runner) == "held"
    before = await runner.session_service.export_session(session_id="s")
    child.send_signal(signal.SIGCONT)
    child.go()
    assert "no longer holds" in child.last_word()
    assert (tmp_path / "ledger").read_text() == "successor\n"
    assert await runner.session_service.export_session(session_id="s") == before


@pytest.mark.slow
async def test_an_outage_longer_than_a_lease_ends_none(server, url, spawn, open_store, tmp_path):
    child = spawn("hold", url, tmp_path / "ledger")
    assert child.hear() == "ready"
    child.send_signal(signal.SIGSTOP)  # So that its rival is the first to come back.
    server.stop()
    time.sleep(9)
    server.start()
    with pytest.raises(SessionBusy):
        await successor(SessionService(open_store(), wait=0), tmp_path / "ledger").resume("s")
    child.send_signal(signal.SIGCONT)
    child.go()
    assert child.last_word() == "held"


async def test_an_approval_given_twice_at_once_pays_once(url, spawn, open_store, tmp_path):
    ledger = tmp_path / "ledger"
    runner = Runner(desk(write_to(ledger)), session_service=open_store())
    (pending,) = (await runner.run("Refund", session_id="s")).pending
    children = [spawn("approve", url, ledger, pending.id) for _ in range(2)]
    for child in children:
        assert child.hear() == "ready"
    for child in children:
        child.go()
    assert [child.last_word() for child in children].count("Paid 5") == 1
    assert ledger.read_text() == "5\n"


async def test_processes_that_are_killed_at_random_count_exactly(url, spawn):
    await survive_kills(SessionService(url), lambda *args: spawn("tally", url, *args))
