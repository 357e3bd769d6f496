"""How these samples were made. Once their format is released, never make them again.

For a new format, copy the Python files to a new folder, and run from the repository's root:

    PYTHONPATH=. .venv/bin/python tests/samples/format-N/make.py
"""

import asyncio
import json
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import agents
import waiting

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
    await waiting.begin(service)
    exports = {
        "export.jsonl": await service.export_session(session_id="ledger-doubt"),
        "waiting-export.jsonl": await service.export_session(
            app_name=waiting.APP, session_id="signal"
        ),
    }
    await service.close()
    return expected, exports


def make_sqlite():
    path = HERE / "sessions.sqlite"
    expected, exports = asyncio.run(fill(path))
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"UPDATE sessions {ANONYMOUS}; VACUUM")
    for name, export in exports.items():
        (HERE / name).write_bytes(export.encode())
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


def make_recordings():
    run_multiagent(
        waiting.PARCEL,
        input="Wait",
        signals={"delivered": "DHL", "rated": {"stars": 4}},
        record=HERE / "waiting-recording.jsonl",
        live_tools=True,
    ).assert_healthy()
    report = run_multiagent(
        agents.everything,
        input=agents.MESSAGE,
        state=agents.STATE,
        decide=lambda item: agents.DECISIONS[item.kind],
        record=HERE / "recording.jsonl",
        live_tools=True,
    )
    return report.assert_healthy().final_output


def data_files():
    return [path for path in HERE.iterdir() if path.is_file() and path.suffix != ".py"]


async def format_written():
    service = SessionService()
    export = await service.export_session(session_id=(await service.create_session()).id)
    return json.loads(export.splitlines()[0])["retinue"]


def main():
    assert HERE.name == f"format-{asyncio.run(format_written())}", "That is not today's format."
    for path in data_files():
        path.unlink()
    sessions = make_sqlite()
    assert make_dump() == sessions
    lines = [
        f"{json.dumps(name)}: {json.dumps(facts, ensure_ascii=False)}"
        for name, facts in (sessions | {"recording": make_recordings()}).items()
    ]
    (HERE / "expected.json").write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode())
    host = re.compile(rb"\b%b\b" % re.escape(socket.gethostname().encode()))
    assert not [path.name for path in data_files() if host.search(path.read_bytes())]


if __name__ == "__main__":
    play_until_killed(*sys.argv[1:]) if sys.argv[1:] else main()
