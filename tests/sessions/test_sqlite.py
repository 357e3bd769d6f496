"""The file: how it is made, kept and refused."""

import asyncio
import json
import os
import random
import re
import shutil
import sqlite3
import sys
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest

from retinue import Allow, Runner, SessionService, StoreError
from retinue.sessions import Batch
from retinue.sessions.sqlite import file as sqlite_file
from retinue.sessions.sqlite import worker
from tests.sessions.agents import Gate, counter, desk

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and limits")


def sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


async def add(path, session_id="s", **options):
    async with Runner(counter, session_service=path) as runner:
        return (await runner.run("Add", session_id=session_id, **options)).text


async def refused(path, fact):
    """The file is refused with `fact`, and nothing in its folder changes."""
    before = contents(path.parent)
    with pytest.raises(StoreError, match=fact):
        await add(path)
    assert contents(path.parent) == before


async def test_format_1_always_opens_and_resumes(path):
    sql(path, (Path(__file__).parent / "format-1.sql").read_text(encoding="utf-8"))
    paid = []
    async with Runner(desk(paid.append), session_service=path) as runner:
        (session,) = await runner.session_service.list_pending()
        result = await runner.resume("s", {session.pending[0].id: Allow()})
    assert (result.text, paid, result.usage.requests) == ("Paid 5", [5], 2)
    assert result.state == {"orders": [7, 8], "user:name": "Inês", "app:currency": "EUR"}
    asked = [message.text for message in result.messages if message.role == "user"]
    assert asked == ["Refund order 7, which never arrived", "@desk and order 8"]


@posix
async def test_the_files_are_for_their_owner_alone(path, stored):
    await stored.create_session()
    modes = {file.name: file.stat().st_mode & 0o777 for file in path.parent.iterdir()}
    assert modes == {"desk.db": 0o600, "desk.db-wal": 0o600, "desk.db-shm": 0o600}


async def test_a_relative_path_stays_where_it_was(tmp_path, monkeypatch):
    name = "café #1 100%.db"
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    async with Runner(counter, session_service=name) as runner:
        monkeypatch.chdir("elsewhere")
        await runner.run("Add", session_id="s")
    assert await add(tmp_path / name) == "2"
    assert os.listdir() == []


async def test_an_empty_file_becomes_a_store(path):
    path.touch()
    assert await add(path) == "1"


async def test_the_thread_ends_on_close_or_when_idle(path, stored, monkeypatch):
    before = set(threading.enumerate())
    await stored.create_session(session_id="s")
    await stored.close()
    assert set(threading.enumerate()) <= before
    assert await stored.get_session(session_id="s")
    (thread,) = set(threading.enumerate()) - before
    monkeypatch.setattr(worker, "IDLE", 0)
    thread.join(60)
    assert list(path.parent.iterdir()) == [path]


async def test_closing_does_not_disturb_a_run(stored):
    gate = Gate()
    run = asyncio.create_task(Runner(gate.agent, session_service=stored).run("Hi"))
    await gate.reached.wait()
    await stored.close()
    gate.opened.set()
    assert (await run).text == "through"


async def test_only_an_approval_and_the_start_of_an_effect_are_synced(stored, monkeypatch):
    statements, connect = [], sqlite3.connect

    def traced(*args, **options):
        db = connect(*args, **options)
        db.set_trace_callback(statements.append)
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    runner = Runner(desk(lambda amount: statements.append("paid")), session_service=stored)
    paused = await runner.run("Refund", session_id="s")
    await runner.resume("s", {paused.pending[0].id: Allow()})
    synced, syncing = [], False
    for statement in statements:
        if "PRAGMA synchronous" in statement:
            syncing = "FULL" in statement
        elif syncing and (rows := re.search(r"x'(\w+)'", statement)):
            synced.append(json.loads(bytes.fromhex(rows[1]).splitlines()[0])["is"])
        elif statement == "paid" or (syncing and statement == "COMMIT"):
            synced.append(statement)
    assert synced == ["decide", "COMMIT", "invoke", "COMMIT", "paid"]


async def test_a_locked_file_holds_up_writes_but_neither_reads_nor_the_loop(
    path, stored, monkeypatch
):
    await stored.create_session(session_id="old")
    with closing(sqlite3.connect(path)) as db:
        db.execute("BEGIN IMMEDIATE")
        waiting = asyncio.create_task(stored.create_session(session_id="patient"))
        assert await stored.get_session(session_id="old")
        monkeypatch.setattr(sqlite_file, "PATIENCE", 0.05)
        with pytest.raises(StoreError, match=r"locked.*kept a transaction open"):
            await stored.create_session(session_id="hasty")
        assert not waiting.done()
    await waiting
    assert [header.id for header in await stored.list_sessions()] == ["old", "patient"]


async def test_a_refused_write_spoils_none_that_shares_its_commit(path, stored):
    for id in "abc":
        await stored.create_session(session_id=id)
    store, headers = stored.store, await stored.list_sessions()
    leases = [await store.acquire(header, lambda: None) for header in headers]
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE sessions SET fence = fence + 1 WHERE id = 'b'")
        appends = [store.append(lease, Batch([b"1"], "ok", "r", 0.0)) for lease in leases]
        outcomes = asyncio.gather(*appends, return_exceptions=True)
        await stored.get_session(session_id="a")
    assert [isinstance(outcome, StoreError) for outcome in await outcomes] == [False, True, False]
    assert [await store.rows(header) for header in headers] == [[b"1"], [], [b"1"]]
    for lease in leases:
        await store.release(lease)


async def test_busy_sessions_gather_their_writes_and_a_read_waits_for_none(stored, monkeypatch):
    monkeypatch.setattr("retinue.sessions.jobs.PACE", 60)
    for id in "abcdefgh":
        await stored.create_session(session_id=id)
    store, batch = stored.store, Batch([b"1"], "ok", "r", 0.0)
    first, *others = [await store.acquire(h, lambda: None) for h in await stored.list_sessions()]
    async with asyncio.timeout(30):
        for _ in range(3):  # A session that writes alone waits for no other.
            await store.append(first, batch)
        gathered = [store.append(lease, batch) for lease in others]
        assert not (await asyncio.wait(gathered, timeout=0.05))[0]
        assert await store.rows(first.header) == [b"1"] * 3
        await asyncio.gather(*gathered)
    for lease in first, *others:
        await store.release(lease)


async def test_a_deleted_session_leaves_no_text_in_the_file(path, stored):
    await stored.create_session(session_id="s", state={"card": "4111-secret" * 1000})
    await stored.close()
    assert b"4111-secret" in path.read_bytes()
    await stored.delete_session(session_id="s")
    await stored.close()
    assert b"4111-secret" not in path.read_bytes()


async def test_a_runner_notices_that_a_backup_was_restored(path, stored):
    runner = Runner(counter, session_service=stored)
    await add(path)
    backup = path.read_bytes()
    assert (await runner.run("Add", session_id="s")).text == "2"
    await stored.close()
    path.write_bytes(backup)
    assert (await runner.run("Add", session_id="s")).text == "2"
    assert await add(path) == "3"


@pytest.mark.parametrize("data", [b"\n", b"notes", b'{"retinue":1}\n' * 999])
async def test_a_file_that_is_no_database(path, data):
    path.write_bytes(data)
    await refused(path, "is not a SQLite database")


@pytest.mark.parametrize("setting", ["", "PRAGMA journal_mode = WAL", "PRAGMA application_id = 7"])
async def test_another_programs_database(path, setting):
    sql(path, f"{setting}; CREATE TABLE sessions (id); INSERT INTO sessions VALUES (1)")
    await refused(path, "not one of Retinue's")


@posix
async def test_another_programs_database_that_it_left_with_a_log(path, tmp_path):
    with closing(sqlite3.connect(tmp_path / "live")) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (text)")
        shutil.copy(tmp_path / "live", path)
        shutil.copy(tmp_path / "live-wal", f"{path}-wal")
    await refused(path, "not one of Retinue's")


async def test_a_newer_format(path):
    await add(path)
    sql(path, "PRAGMA user_version = 99")
    await refused(path, "has format 99.*Upgrade Retinue")


async def test_a_file_cut_short(path):
    await add(path)
    os.truncate(path, path.stat().st_size // 2)
    await refused(path, "probably damaged.*backup")


async def test_a_folder_as_the_path(path):
    path.mkdir()
    await refused(path, "is a folder")


async def test_a_missing_folder_is_not_made_and_works_once_it_is(tmp_path):
    service = SessionService(tmp_path / "data" / "desk.db")
    with pytest.raises(StoreError, match=r"There is no folder .*data\. Create it"):
        await service.create_session()
    (tmp_path / "data").mkdir()
    assert (await service.create_session()).status == "new"
    await service.close()


@posix
@pytest.mark.parametrize("exists", [False, True])
async def test_a_read_only_folder(spawn, exists):
    with tempfile.TemporaryDirectory() as name:  # Other users cannot enter pytest's own.
        folder, path = Path(name), Path(name, "desk.db")
        if exists:
            await add(path)
            path.chmod(0o666)
        folder.chmod(0o555)
        before, said = contents(folder), spawn("as_a_plain_user", path).last_word()
        assert said.startswith("StoreError") and "read-only for this user" in said
        assert contents(folder) == before


@posix
def test_a_run_resumes_once_the_disk_is_freed(spawn, path):
    failure, status, still_full, reply, done = spawn("fill_the_disk", path).last_word()
    assert failure.startswith("StoreError") and "disk is probably full" in failure
    assert "disk is probably full" in still_full
    assert (status, reply) == ("crashed", "finished")
    assert done == [0, 1, 2, 2, 3, 4]  # Only the step whose result was refused runs again.


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE slots SET data = replace(data, 'count', 'mount')",
        "UPDATE slots SET data = x'ff1e00' WHERE slot = (SELECT min(slot) FROM commits)",
        "DELETE FROM slots WHERE slot = (SELECT max(slot) FROM commits)",
        "DELETE FROM commits WHERE place = (SELECT min(place) FROM commits)",
        "DELETE FROM commits WHERE place IN (SELECT place FROM batches WHERE lines LIKE '%think%')",
        "DELETE FROM commits WHERE place = (SELECT max(place) FROM commits)",
        "DELETE FROM commits",
        "UPDATE commits SET place = place + 1 WHERE place = (SELECT max(place) FROM commits)",
        "DELETE FROM slots WHERE slot IN (SELECT slot FROM shared_keys)",
        "UPDATE sessions SET records = records - 1",
        "UPDATE slots SET data = '2' WHERE slot IN (SELECT slot FROM shared_keys)",
    ],
)
async def test_damage_is_reported_and_spares_other_sessions(path, stored, damage):
    await add(path, state={"user:level": 1})
    sql(path, damage)

    def dump():
        with closing(sqlite3.connect(path)) as db:
            return db.execute("SELECT place, hex(lines) FROM batches").fetchall()

    before = dump()
    for use in stored.get_session(session_id="s"), stored.export_session(session_id="s"), add(path):
        with pytest.raises(StoreError, match=r"is damaged.*Restore"):
            await use
    assert dump() == before
    assert await add(path, "other", user_id="bob") == "1"
    assert await stored.delete_session(session_id="s")


async def test_a_flipped_bit_never_changes_what_a_session_says(path, stored):
    await add(path, state={"note": "hello"})
    session = await stored.get_session(session_id="s")
    await stored.close()
    whole, rng, noticed = path.read_bytes(), random.Random(1), 0
    for place in rng.sample([n for n in range(4096, len(whole)) if whole[n]], 100):
        data = bytearray(whole)
        data[place] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        try:
            if read := await stored.get_session(session_id="s"):
                assert (read.state, read.messages) == (session.state, session.messages)
                assert read.status == "ok"
        except StoreError:
            noticed += 1
        await stored.close()
    assert noticed > 50


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork.")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_a_parent_keeps_its_lease_and_writes_on_after_a_fork(stored):
    store = stored.store
    lease = await store.acquire(await stored.start("app", "user"), lambda: None)
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    await store.append(lease, Batch([b"1"], "ok", "r", 0.0, last=True))
    assert await store.rows(lease.header) == [b"1"]
