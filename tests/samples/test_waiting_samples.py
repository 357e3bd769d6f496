"""What format 2 stored with work ahead of it is carried on to its end, and no effect repeats."""

import importlib.util
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from retinue import Allow, SessionService
from retinue.pool import Room
from retinue.testing import VirtualClock, run_multiagent
from tests.postgres.server import MISSING, Postgres, sql

FOLDER = Path(__file__).parent / "format-2"
STATUSES = {
    "Alice": "ok",
    "Bob": "paused",
    "Carol": "new",
    "background": "ok",
    "background~task-1-0.1": "paused",
    "queued": "new",
    "room:office": "ok",
    "signal": "waiting",
    "timer": "waiting",
}


@pytest.fixture
def waiting():
    spec = importlib.util.spec_from_file_location("waiting", FOLDER / "waiting.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def clock(waiting):
    """A day before every deadline, whatever the clock of the machine that made the samples said."""
    with VirtualClock() as clock:
        clock.advance(waiting.LATER - timedelta(days=1))
        yield clock


async def said(waiting, service, session_id):
    session = await service.get_session(app_name=waiting.APP, session_id=session_id)
    return [message.text for message in session.messages]


async def finish_signal(waiting, service):
    async with waiting.runner(waiting.PARCEL, service) as runner:
        (wait,) = (await runner.result("signal")).waits
        assert (wait.name, wait.until) == ("delivered", waiting.LATER.timestamp())
        await runner.signal("signal", "rated", {"stars": 5}, id="early")  # A repeat is dropped.
        await runner.signal("signal", "delivered", "DHL")
        assert (await runner.wait("signal")).run_id == "behind"
    expected = ["Wait", "Delivered by DHL: 5 stars", "Thanks", "Noted: Thanks, for Inês"]
    assert await said(waiting, service, "signal") == expected
    assert await service.list_signals(app_name=waiting.APP, session_id="signal") == []
    assert waiting.done == ["close"]


async def finish_timers(waiting, service, clock):
    async with waiting.runner(waiting.PARCEL, service) as runner:
        assert await runner.advance("timer") == waiting.LATER.timestamp()
        await runner.advance("queued")
        assert await said(waiting, service, "queued") == ["first", "Noted: first, for None"]
        clock.advance(timedelta(days=3))
        due = await service.store.due(waiting.APP, ["parcel"], 10)
        assert {"timer", "queued"} <= {header.id for header in due}
        assert (await runner.wait("timer")).text == "Delivered by nobody: 5 stars"
        assert (await runner.wait("queued")).text == "Noted: second, for None"


async def finish_task(waiting, service):
    async with waiting.runner(waiting.DESK, service) as runner:
        (task,) = await service.list_tasks(app_name=waiting.APP, session_id="background")
        (item,) = (await runner.result(task.id)).pending
        await runner.resume(task.id, {item.id: Allow()})
        assert (await runner.wait("background")).text == "@Carol It is paid."


async def finish_room(waiting, service):
    async with waiting.pool(service) as pool:
        await pool.resume_all()
        bob = await service.get_session(app_name=waiting.APP, session_id="Bob")
        await pool.get("Bob").decide(bob.pending[0].id, Allow())
        await pool.wait()
        lines = [line.text for line in Room(pool, id="office").transcript]
    assert lines[:3] == ["@Alice Begin.", "@Bob A refund, please", "@Bob Are you there?"]
    assert sorted(lines[3:]) == ["@Carol It is paid.", "Bob here.", "Thank you."]


async def finish_all(waiting, place, clock):
    service = SessionService(place)
    try:
        headers = await service.list_sessions(app_name=waiting.APP)
        assert {header.id: header.status for header in headers} == STATUSES
        await finish_signal(waiting, service)
        await finish_timers(waiting, service, clock)
        await finish_task(waiting, service)
        await finish_room(waiting, service)
        assert waiting.done == ["close", "close", "refund", "refund"]
        headers = await service.list_sessions(app_name=waiting.APP)
        assert {(header.status, header.due) for header in headers} == {("ok", None)}
    finally:
        await service.close()


async def test_a_sqlite_file(waiting, clock, tmp_path):
    await finish_all(waiting, shutil.copy(FOLDER / "sessions.sqlite", tmp_path), clock)


@pytest.mark.slow
@pytest.mark.skipif(bool(MISSING), reason=MISSING or "")
async def test_a_postgres_dump(waiting, clock):
    with Postgres() as server:
        url = server.database()
        sql(url, (FOLDER / "postgres.sql").read_text(encoding="utf-8"))
        await finish_all(waiting, url, clock)


async def test_an_export(waiting, clock):
    service = SessionService()
    await service.import_session((FOLDER / "waiting-export.jsonl").read_bytes())
    await finish_signal(waiting, service)


def test_a_recording(waiting):
    report = run_multiagent(waiting.PARCEL, recording=FOLDER / "waiting-recording.jsonl")
    assert report.assert_healthy().final_output == "Delivered by DHL: 4 stars"
