"""A database of format 1 is upgraded whole or not at all."""

import asyncio
import signal

import psycopg
import pytest

from retinue import LlmAgent, RetinueError, SessionService
from retinue.testing import ScriptedModel, backtest_async
from tests.postgres.server import sql
from tests.sessions.test_upgrade import SAMPLES, SESSIONS, check_backfill


@pytest.fixture
def old(url):
    sql(url, (SAMPLES / "postgres.sql").read_text(encoding="utf-8"))
    return url


async def test_an_upgrade_is_killed_and_then_many_stores_start_at_once(old, spawn, open_store):
    assert spawn("upgrade", old, SESSIONS - 1).wait(60) == -signal.SIGKILL
    assert sql(old, "SELECT version, to_regclass('retinue.usage') FROM retinue.format") == [
        (1, None)
    ]
    listings = await asyncio.gather(*(open_store().headers("app") for _ in range(6)))
    assert listings == [listings[0]] * 6 != [[]] * 6
    await check_backfill(SessionService(open_store()))


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE retinue.sessions SET records = records + 1",
        "INSERT INTO retinue.sessions (app_name, user_id, id, uid, status, run_id, updated,"
        " records) VALUES ('app', 'user', 'new', 'uid', 'new', '', 0, 0)",
    ],
)
async def test_a_process_of_format_1_can_write_no_more(old, open_store, statement):
    await open_store().headers("app")
    with pytest.raises(psycopg.IntegrityError, match="upgrade Retinue"):
        sql(old, statement)


async def test_a_backtest_does_not_upgrade_its_source(old):
    with pytest.raises(RetinueError, match="format"):
        await backtest_async(LlmAgent("desk", model=ScriptedModel([])), old)
    assert sql(old, "SELECT version FROM retinue.format") == [(1,)]
