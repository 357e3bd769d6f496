"""What a release stored opens, whole, in every later one, and no finished work runs again.

If one of these fails, mend the source or add a migration. Never change a sample.
"""

import asyncio
import importlib.util
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from retinue import SessionService
from retinue.kernel.journal.records import FORMAT
from retinue.testing import run_multiagent
from tests.postgres.server import MISSING, Postgres, sql

FOLDERS = sorted(Path(__file__).parent.glob("format-*"))


class Sample:
    def __init__(self, folder, agents):
        self.folder, self.agents = folder, agents
        self.sessions = json.loads((folder / "expected.json").read_bytes())
        self.recorded = self.sessions.pop("recording")

    async def check_session(self, service, name):
        expected, done = self.sessions[name], self.agents.done
        session = await service.get_session(session_id=name)
        stored = {
            "status": session.status,
            "pending": [item.kind for item in session.pending],
            "messages": [[m.role, m.agent, m.text] for m in session.messages],
        }
        done.clear()
        async with self.agents.opened(service, name) as (_, resume):
            result = await resume({})
            if session.pending:
                assert (result.pending, done) == (session.pending, []), name
            result = await self.agents.finish(result, resume)
        assert result.status == "ok", name
        assert expected == stored | {
            "left": sorted(done),
            "text": result.text,
            "output": repr(result.output),
            "agent": result.agent,
            "state": json.loads(json.dumps(result.state, default=repr)),
            "requests": result.usage.requests,
        }, name

    async def check_store(self, service):
        headers = await service.list_sessions()
        assert [header.id for header in headers] == sorted(self.sessions)
        assert {header.status for header in headers} == {"ok", "paused", "crashed"}
        inbox = [session.id for session in await service.list_pending()]
        assert inbox == sorted(name for name, facts in self.sessions.items() if facts["pending"])
        found = await service.list_sessions(query=self.agents.MESSAGE)
        assert {h.id for h in found} >= {h.id for h in headers if h.status != "crashed"} != set()
        fresh = await service.create_session()
        assert fresh.state == {"user:name": "Inês", "app:currency": "EUR"}
        for name in self.sessions:
            await self.check_session(service, name)
        logs = [await service.read(header) for header in await service.list_sessions()]
        (total,) = await service.usage(by=())
        assert total.requests == sum(run.usage.requests for log in logs for run in log.runs())

        async with self.agents.opened(service, "chain-finished") as (send, resume):
            await self.agents.finish(await send("And order 8?"), resume)
        async with service.follow(session_id="chain-finished") as feed:
            told = [event.message async for event in feed.events() if event.kind == "run_start"]
        assert (told[0], told[-1]) == (self.agents.MESSAGE, "And order 8?")


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def sample(request, monkeypatch):
    spec = importlib.util.spec_from_file_location("agents", request.param / "agents.py")
    agents = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "agents", agents)  # The journals name its output schema so.
    spec.loader.exec_module(agents)
    return Sample(request.param, agents)


def test_every_format_has_samples():
    assert {folder.name for folder in FOLDERS} == {f"format-{n + 1}" for n in range(FORMAT)}


async def test_a_sqlite_file(sample, tmp_path):
    service = SessionService(shutil.copy(sample.folder / "sessions.sqlite", tmp_path))
    try:
        await sample.check_store(service)
    finally:
        await service.close()


@pytest.mark.slow
@pytest.mark.skipif(bool(MISSING), reason=MISSING or "")
async def test_a_postgres_dump(sample):
    with Postgres() as server:
        url = server.database()
        sql(url, (sample.folder / "postgres.sql").read_text(encoding="utf-8"))
        service = SessionService(url)
        try:
            async with asyncio.timeout(120):  # A server's start renews the killed holders' leases.
                while any(header.status == "running" for header in await service.list_sessions()):
                    await asyncio.sleep(0.25)
            await sample.check_store(service)
        finally:
            await service.close()


async def test_an_export(sample):
    service = SessionService()
    session = await service.import_session((sample.folder / "export.jsonl").read_bytes())
    await sample.check_session(service, session.id)


def test_a_recording(sample):
    report = run_multiagent(sample.agents.everything, recording=sample.folder / "recording.jsonl")
    assert report.assert_healthy().final_output == sample.recorded
    assert set(sample.agents.done) <= {"broken", "reserve", "quote"}  # Steps are not replayed.


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_no_sample_names_a_machine(folder):
    boot_id_or_path = rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12} \d|[\"' ]/\w+/\w|\.py\b"
    for name in "sessions.sqlite", "postgres.sql", *(path.name for path in folder.glob("*.jsonl")):
        data = (folder / name).read_bytes()
        spelt = [bytes.fromhex(digits.decode()) for digits in re.findall(rb"'\\x(\w+)'", data)]
        assert not re.search(boot_id_or_path, b"\n".join([data, *spelt])), name
