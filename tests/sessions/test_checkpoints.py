"""The write-ahead log stays short, and no writer can start it over during a checkpoint."""

import asyncio
import os
import sqlite3
from contextlib import closing

import pytest

from retinue.sessions import Batch
from retinue.sessions.names import new_header
from retinue.sessions.sqlite import SqliteStore, file

LIMIT = 200_000
ROW = b'"%s"' % (b"x" * 20_000)


@pytest.fixture(autouse=True)
def short_log(monkeypatch):
    monkeypatch.setattr(file, "SETTINGS", file.SETTINGS.replace(str(file.MAX_LOG), str(LIMIT)))
    monkeypatch.setattr(file, "MAX_LOG", LIMIT)


@pytest.fixture
def at_checkpoint(monkeypatch):
    """Functions that are called with a checkpoint's statement, just before SQLite runs it."""
    watchers, connect = [], sqlite3.connect

    def trace(statement):
        for watch in watchers if "wal_checkpoint" in statement else ():
            watch(statement)

    def traced(*args, **options):
        db = connect(*args, **options)
        db.set_trace_callback(trace)
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    return watchers


async def fill(store, name, commits):
    header = new_header("app", "user", name)
    await store.create(header, [], {})
    lease = await store.acquire(header, lambda: None)
    for _ in range(commits):
        await store.append(lease, Batch([ROW], "running", "run", 0))
    await store.release(lease)
    return header


async def test_no_writer_can_commit_while_the_log_is_folded(path, at_checkpoint):
    def try_to_write(statement):
        with closing(sqlite3.connect(path, timeout=0)) as rival:
            try:
                rival.execute("BEGIN IMMEDIATE")
                attempts.append("let in")
            except sqlite3.OperationalError as error:
                attempts.append(str(error))

    attempts, store = [], SqliteStore(path)
    at_checkpoint.append(try_to_write)
    header = await fill(store, "s", 300)  # Past the size at which SQLite would checkpoint itself.
    assert os.path.getsize(f"{path}-wal") < 2 * LIMIT
    assert (set(attempts), await store.rows(header)) == ({"database is locked"}, [ROW] * 300)
    await store.close()


async def test_sqlite_makes_no_checkpoint_of_its_own(path, monkeypatch):
    monkeypatch.setattr(file, "MAX_LOG", 1 << 40)
    store = SqliteStore(path)
    await fill(store, "s", 300)
    assert os.path.getsize(path) < 300 * len(ROW) / 10
    await store.close()


async def test_a_purge_marks_nothing_as_copied_once_a_rival_has_started_the_log_over(
    path, at_checkpoint
):
    def intrude(statement):
        if "TRUNCATE" in statement and not seen:
            with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as rival:
                seen.append("intruding")
                rival.execute("UPDATE sessions SET run_id = 'rival'")
                seen.append(rival.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()[2])

    seen, store = [], SqliteStore(path)
    await fill(store, "s", 2)
    at_checkpoint.append(intrude)
    await store.purge()
    assert (seen, os.path.getsize(f"{path}-wal")) == (["intruding", 0], 0)
    assert (await store.header("app", "s")).run_id == "rival"
    await store.close()


async def test_a_reader_delays_the_folding_and_no_commit(path):
    store = SqliteStore(path)
    await fill(store, "first", 1)
    with closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM sessions").fetchall()
        await fill(store, "second", 40)
        assert os.path.getsize(f"{path}-wal") > 4 * LIMIT
    await fill(store, "third", 5)
    assert os.path.getsize(f"{path}-wal") < 2 * LIMIT
    await store.close()


async def test_stores_that_write_fold_and_purge_at_once_lose_nothing(path):
    async def work(store, name):
        headers = []
        for turn in range(5):
            headers.append(await fill(store, f"{name} {turn}", 10))
            await store.purge()
        return headers

    stores = [SqliteStore(path) for _ in range(4)]
    filled = await asyncio.gather(*(work(store, name) for name, store in enumerate(stores)))
    for store in stores:
        await store.close()
    for header in sum(filled, []):  # noqa: RUF017
        assert await stores[0].rows(header) == [ROW] * 10
    await stores[0].close()
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
