"""SQLite at its limits, beside other processes, and on other systems."""

import asyncio
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from retinue import Runner, SessionService, StoreError
from retinue.sessions import leases
from retinue.sessions.names import new_header
from retinue.sessions.sqlite import worker
from tests.sessions.agents import Gate
from tests.sessions.test_sqlite import add, posix, sql


@pytest.fixture
def on_connect(monkeypatch):
    """Gives each new connection that may write to a function."""

    def install(prepare):
        connect = sqlite3.connect

        def prepared(name, **options):
            db = connect(name, **options)
            if str(name).endswith("mode=rw"):
                prepare(db)
            return db

        monkeypatch.setattr(sqlite3, "connect", prepared)

    return install


@pytest.mark.parametrize(
    ("limit", "told"),
    [
        (lambda db: db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 50_000), "Keep large values in files"),
        (lambda db: db.execute("PRAGMA max_page_count = 1"), "disk is probably full"),
    ],
    ids=["too big", "full"],
)
async def test_a_write_past_a_limit_says_which_and_spoils_nothing(
    path, stored, on_connect, limit, told
):
    await add(path)
    on_connect(limit)
    with pytest.raises(StoreError, match=told):
        await stored.create_session(session_id="big", state={"scan": "x" * 100_000})
    assert [header.id for header in await stored.list_sessions()] == ["s"]
    assert (await stored.get_session(session_id="s")).state == {"count": 1}


async def test_a_name_that_the_file_system_refuses(tmp_path):
    with pytest.raises(StoreError, match="Check the path"):
        await add(tmp_path / ("x" * 300))


def test_a_path_with_a_nul_in_it():
    with pytest.raises(StoreError, match="cannot be a file"):
        SessionService("desk\0.db")


@posix
async def test_a_drive_with_no_shared_memory_is_refused(path, monkeypatch):
    connect = sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda name, **options: connect(f"{name}&vfs=unix-dotfile", **options)
    )
    with pytest.raises(StoreError, match=r"network drive\. Move it to a local disk"):
        await add(path)


async def test_a_file_that_another_program_takes_at_the_last_moment_is_left_to_it(path, on_connect):
    def come_first(statement):
        if statement == "BEGIN IMMEDIATE":
            sql(path, "CREATE TABLE notes (text)")

    on_connect(lambda db: db.set_trace_callback(come_first))
    with pytest.raises(StoreError, match="not one of Retinue's"):
        await add(path)
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT name FROM sqlite_master").fetchall() == [("notes",)]


async def test_writes_that_do_not_fit_one_transaction_go_in_the_next(stored, monkeypatch):
    monkeypatch.setattr(worker, "SLICE", -1)
    ids = [f"s{number}" for number in range(9)]
    async with asyncio.timeout(60):
        made = [stored.store.create(new_header("app", "user", id), [], {}) for id in ids]
        assert await asyncio.gather(*made) == [True] * 9
    monkeypatch.undo()
    assert [header.id for header in await stored.list_sessions()] == ids


@posix
async def test_a_run_keeps_its_session_while_its_process_forks(path, stored):
    gate = Gate()
    job = await Runner(gate.agent, session_service=stored).submit("Go", session_id="s")
    await gate.reached.wait()
    # With a `preexec_fn`, the hooks of a fork run.
    subprocess.run([sys.executable, "-c", ""], preexec_fn=os.getpid, check=True)
    assert (await stored.get_session(session_id="s")).status == "running"
    gate.opened.set()
    assert (await job.result()).text == "through"
    assert await add(path) == "1"


@pytest.mark.parametrize(
    ("platform", "status"),
    [pytest.param("darwin", "crashed", marks=posix), ("win32", "running")],
)
async def test_a_dead_holder_is_known_on_macos_and_left_to_expire_on_windows(
    path, stored, monkeypatch, platform, status
):
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        pass
    gate = Gate()
    job = await Runner(gate.agent, session_service=stored).submit("Go", session_id="live")
    await gate.reached.wait()
    export = await stored.export_session(session_id="live")
    await job.stop()
    await stored.delete_session(session_id="live")
    await stored.import_session(export, session_id="s")

    monkeypatch.setattr(leases, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(leases, "this_system", leases.this_system.__wrapped__)  # Not the cached.
    monkeypatch.setattr(leases, "EXPIRE", 600)
    holder = f"token = 1, system = '{leases.this_system()}', pid = {dead.pid}"
    sql(path, f"UPDATE sessions SET {holder}, renewed = {time.time()} WHERE id = 's'")
    assert (await stored.get_session(session_id="s")).status == status
    sql(path, "UPDATE sessions SET renewed = 0")
    assert (await stored.get_session(session_id="s")).status == "crashed"
