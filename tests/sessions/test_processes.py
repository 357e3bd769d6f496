"""One writer per session, among real processes on one file."""

import asyncio
import os
import signal
import sqlite3
import sys
from contextlib import closing
from datetime import timedelta

import pytest

from retinue import Runner, SessionBusy, SessionPaused, SessionService
from retinue.sessions import leases
from tests.sessions.agents import counter, desk

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX processes")


@pytest.fixture
def ledger(tmp_path):
    (tmp_path / "ledger").touch()
    return tmp_path / "ledger"


def together(children):
    assert [child.hear() for child in children] == ["ready"] * len(children)
    for child in children:
        child.go()
    return [child.last_word() for child in children]


async def until_crashed(service):
    async with asyncio.timeout(60):
        while (await service.get_session(session_id="s")).status != "crashed":
            await asyncio.sleep(0.02)


async def test_eight_processes_make_one_file_and_count_to_200(spawn, path, stored):
    counts = together([spawn("count", path, 25) for _ in range(8)])
    assert sorted(count for each in counts for count in each) == list(range(1, 201))
    assert (await stored.get_session(session_id="s")).state == {"count": 200}


async def test_two_processes_that_give_the_same_approval_pay_once(spawn, path, stored, ledger):
    paused = await Runner(desk(pytest.fail), session_service=stored).run("Refund", session_id="s")
    approvers = [spawn("approve", path, ledger, paused.pending[0].id) for _ in range(2)]
    winner, loser = sorted(together(approvers))
    assert ledger.read_text() == "5\n"
    assert winner == "Paid 5"
    assert "has been used already" in loser


async def test_cancel_stops_a_run_in_another_process(spawn, path, stored, ledger):
    holder, runner = (
        spawn("hold", path, ledger, "awaiting"),
        Runner(counter, session_service=stored),
    )
    holder.hear()
    assert await runner.cancel("s") is True
    assert holder.last_word() == "RunCancelled: The run was cancelled."
    assert (await stored.get_session(session_id="s")).status == "cancelled"
    assert (await runner.run("Add", session_id="s")).text == "1"


async def test_a_holder_whose_loop_is_blocked_keeps_its_session(spawn, path, ledger, monkeypatch):
    monkeypatch.setattr(leases, "EXPIRE", 2.0)
    holder, service = spawn("hold", path, ledger), SessionService(path, wait=3)
    holder.hear()
    with pytest.raises(SessionBusy):
        await Runner(counter, session_service=service).run("Add", session_id="s")
    holder.go()
    assert holder.last_word() == "held"
    await service.close()


@posix
@pytest.mark.parametrize("reaped", [True, False] if sys.platform == "linux" else [True])
async def test_a_killed_holder_is_known_to_be_dead(
    spawn, path, stored, ledger, monkeypatch, reaped
):
    monkeypatch.setattr(leases, "EXPIRE", 3600)
    holder, runner = spawn("hold", path, ledger), Runner(counter, session_service=stored)
    holder.hear()
    assert await stored.list_pending() == []
    holder.kill()
    holder.wait() if reaped else os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)

    (session,) = await stored.list_pending()
    assert (session.status, session.pending[0].kind) == ("crashed", "in_doubt")
    assert await stored.prune_sessions(older_than=timedelta(0)) == []
    with pytest.raises(SessionPaused):
        await runner.run("Add", session_id="s")
    assert await runner.cancel("s") is True
    assert (await runner.run("Add", session_id="s")).text == "1"


async def test_a_holder_in_another_container_is_judged_by_its_renewals_alone(
    spawn, path, stored, ledger, monkeypatch
):
    assert leases.EXPIRE < 10
    monkeypatch.setattr(leases, "this_system", lambda: "where its process id means nothing")
    monkeypatch.setattr(leases, "EXPIRE", 3600)
    holder = spawn("hold", path, ledger)
    holder.hear()
    holder.kill()
    holder.wait()
    assert (await stored.get_session(session_id="s")).status == "running"
    monkeypatch.setattr(leases, "EXPIRE", 0.2)
    await until_crashed(stored)


@posix
async def test_a_stopped_holder_that_wakes_writes_nothing(spawn, path, stored, ledger, monkeypatch):
    monkeypatch.setattr(leases, "EXPIRE", 0.3)
    holder, runner = spawn("hold", path, ledger), Runner(counter, session_service=stored)
    holder.hear()
    with closing(sqlite3.connect(path)) as db:
        db.execute("BEGIN IMMEDIATE")  # So that it is not stopped in the middle of a renewal.
        holder.send_signal(signal.SIGSTOP)
        os.waitpid(holder.pid, os.WUNTRACED)
    await runner.cancel("s")
    await runner.run("Add", session_id="s")
    before = await stored.export_session(session_id="s")

    holder.go()
    holder.send_signal(signal.SIGCONT)
    assert holder.last_word().startswith("StoreError: This writer no longer holds session 's'")
    assert await stored.export_session(session_id="s") == before
    assert ledger.read_text() == ""


@posix
def test_parent_and_child_share_a_runner_after_fork(spawn, path):
    assert spawn("fork", path).last_word() == "5"


def test_a_process_that_never_closes_its_store_ends_quietly_with_one_file(spawn, path):
    assert together([spawn("count", path, 2)]) == [[1, 2]]
    assert list(path.parent.iterdir()) == [path]
