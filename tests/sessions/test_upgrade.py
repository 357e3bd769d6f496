"""A store of format 1 is upgraded whole or not at all. The statements here are format 1's own."""

import logging
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from retinue import SessionError, SessionService, StoreError
from retinue.sessions import MemoryStore, Store
from tests.sessions.test_sqlite import posix, sql

SAMPLES = Path(__file__).parents[1] / "samples" / "format-1"
SESSIONS = 45


@pytest.fixture
def old(path):
    return shutil.copy(SAMPLES / "sessions.sqlite", path)


def dump(path):
    with closing(sqlite3.connect(path)) as db:
        return [*db.execute("PRAGMA user_version"), *db.iterdump()]


async def check_backfill(service):
    """The totals are those that the journals give, and the runs are known."""
    requests = 0
    for header in await service.list_sessions():
        export = await service.export_session(session_id=header.id)
        requests += sum(run.usage.requests for run in (await service.read(header)).runs())
        if header.status == "paused":
            with pytest.raises(SessionError, match="second copy"):
                await service.import_session(export, session_id="copy")
    (total,) = await service.usage(by=())
    assert total.requests == requests > 50
    assert await service.usage(since=time.time()) == []


async def test_the_new_tables_are_filled_and_progress_is_logged(old, stored, caplog):
    with caplog.at_level(logging.INFO, "retinue.sessions.upgrade"):
        await check_backfill(stored)
    first, *_, last = [(record.done, record.total) for record in caplog.records]
    assert (first, last) == ((0, SESSIONS), (SESSIONS, SESSIONS))


async def test_a_fork_is_not_counted_and_a_damaged_session_stops_nothing(old, stored, tmp_path):
    untouched = SessionService(shutil.copy(old, tmp_path / "untouched.db"))
    sql(
        old,
        """
        INSERT INTO sessions (number, app_name, user_id, id, uid, status, run_id, updated, records)
        SELECT number + 99, app_name, user_id, id || '!', uid, status, run_id, updated, records
        FROM sessions;
        INSERT INTO batches SELECT place + (99 << 32), 0, lines FROM batches;
        UPDATE batches SET lines = '{"is' WHERE place = (SELECT max(place) FROM batches)
        """,
    )
    assert await stored.usage() == await untouched.usage()
    with pytest.raises(StoreError, match="is damaged"):
        await stored.get_session(session_id="chain-finished!")
    await untouched.close()


@posix
async def test_an_upgrade_that_is_killed_changes_nothing(old, stored, spawn):
    before = dump(old)
    assert spawn("upgrade", old, SESSIONS - 1).wait(60) == -signal.SIGKILL
    assert dump(old) == before
    await check_backfill(stored)


async def test_processes_that_start_together_upgrade_once(old, stored, spawn):
    children = [spawn("count", old, 1) for _ in range(3)]
    for child in children:
        child.hear()
    for child in children:
        child.go()
    assert sorted(child.last_word() for child in children) == [[1], [2], [3]]
    await check_backfill(stored)


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO batches VALUES (1, 2, '{}')",
        "REPLACE INTO shared VALUES ('app', '', 'app:k', 1, '1')",
        "DELETE FROM shared",
        "DELETE FROM batches WHERE place > 0",
    ],
)
async def test_a_process_of_format_1_can_write_no_more(old, stored, statement):
    with closing(sqlite3.connect(old, isolation_level=None)) as db:
        db.execute("SELECT * FROM batches").fetchall()
        await stored.list_sessions()
        with pytest.raises(sqlite3.IntegrityError, match="Upgrade Retinue"):
            db.execute(statement)


def test_a_store_written_for_format_1_is_refused():
    methods = "create header rows shared headers acquire append release delete flag_cancel"
    Mine = type("Mine", (Store,), {name: getattr(MemoryStore, name) for name in methods.split()})
    with pytest.raises(TypeError, match=r"copies.*delete_user.*usage"):
        Mine()
