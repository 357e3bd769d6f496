"""How these samples were made. Once their format is released, never make them again.

For a new format, copy this file and agents.py to a new folder, and run from the repository's root:

    PYTHONPATH=. .venv/bin/python tests/samples/format-N/make.py
"""

import asyncio
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import agents

from retinue import SessionService
from retinue.testing import run_multiagent
from tests.postgres.server import PROGRAMS, Postgres, sql

HERE = Path(__file__).parent
KILLED_IN = {"doubt": "pay", "crashed": "payer after Paid"}  # A tool's effect, and a model call.
STOPS = "finished", "paused", "doubt"
SESSIONS = [f"{pattern}-{stop}" for pattern in [*agents.PATTERNS, "pool"] for stop in STOPS]
SESSIONS += ["chain-crashed", "graph-crashed", "ledger-crashed"]
SESSIONS += ["remote-finished", "remote-paused"]
# A session's latest lease names the machine.
ANONYMOUS = "SET system = 'elsewhere', pid = 4242 WHERE system IS NOT NULL"


async def play(place, session_id, stop):
    service = SessionService(place)
    async with agents.opened(service, session_id, new=True) as (send, resume):
        result = await send(agents.MESSAGE)
        if stop != "paused":
            result = await agents.finish(result, resume)
    await service.close()
    return result


def play_until_killed(place, session_id):
    def work(what):
        if what == KILLED_IN[stop]:
            os.kill(os.getpid(), signal.SIGKILL)
        print(what, flush=True)

    agents.work, stop = work, session_id.partition("-")[2]
    asyncio.run(play(place, session_id, stop))


async def store(place, session_id):
    """Returns the work that was finished."""
    stop = session_id.partition("-")[2]
    if stop in KILLED_IN:
        child = subprocess.run([sys.executable, __file__, place, session_id], capture_output=True)
        assert child.returncode == -signal.SIGKILL, child.stderr.decode()
        return child.stdout.decode().splitlines()
    agents.done.clear()
    await play(place, session_id, stop)
    return agents.done.copy()


async def fill(place):
    """Store every session, and return what to expect of each: the end of an undisturbed run."""
    expected, service = {}, SessionService(place)
    for session_id in SESSIONS:
        agents.done.clear()
        result = await play(None, session_id, "finished")
        left = Counter(agents.done)
        left -= Counter(await store(place, session_id))
        session = await service.get_session(session_id=session_id)
        expected[session_id] = {
            "status": session.status,
            "pending": [item.kind for item in session.pending],
            "messages": [[m.role, m.agent, m.text] for m in session.messages],
            "left": sorted(left.elements()),
            "text": result.text,
            "output": repr(result.output),
            "agent": result.agent,
            "state": json.loads(json.dumps(result.state, default=repr)),
            "requests": result.usage.requests,
        }
    export = await service.export_session(session_id="ledger-doubt")
    await service.close()
    return expected, export


def make_sqlite():
    path = HERE / "sessions.sqlite"
    assert not path.exists(), "This folder has its samples already."
    expected, export = asyncio.run(fill(path))
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"UPDATE sessions {ANONYMOUS}; VACUUM")
    (HERE / "export.jsonl").write_bytes(export.encode())
    return expected


def make_dump():
    with Postgres() as server:
        url = server.database()
        expected, _ = asyncio.run(fill(url))
        sql(url, f"UPDATE retinue.sessions {ANONYMOUS}")
        command = [PROGRAMS / "pg_dump", "--no-owner", "--no-privileges", "--inserts", url]
        dump = subprocess.check_output(command)
    # Without its comments and psql's own commands, it is plain SQL.
    (HERE / "postgres.sql").write_bytes(re.sub(rb"(?m)^(--.*|\\\w+ .*|)\n", b"", dump))
    return expected


def make_recording():
    report = run_multiagent(
        agents.everything,
        input=agents.MESSAGE,
        state=agents.STATE,
        decide=lambda item: agents.DECISIONS[item.kind],
        record=HERE / "recording.jsonl",
        live_tools=True,
    )
    return report.assert_healthy().final_output


def main():
    sessions = make_sqlite()
    assert make_dump() == sessions
    lines = [
        f"{json.dumps(name)}: {json.dumps(facts, ensure_ascii=False)}"
        for name, facts in (sessions | {"recording": make_recording()}).items()
    ]
    (HERE / "expected.json").write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode())


if __name__ == "__main__":
    play_until_killed(*sys.argv[1:]) if sys.argv[1:] else main()
