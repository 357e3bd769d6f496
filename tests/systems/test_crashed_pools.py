"""A pool's process is killed before and after each write, and another takes the team to its end."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from retinue.pool import Room
from tests.systems.pool_team import NAMES, new_pool
from tests.systems.scale import WHOLE
from tests.systems.world import World

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork and SIGKILL.")

SAMPLE = 2  # Crash points for each team, unless the matrix is run whole.


@pytest.fixture(scope="module")
def spawn():
    """Runs a job in a new process, and gives its exit code."""
    command = [sys.executable, "-W", "error", "-m", "tests.systems.pool_team"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as parent:

        def spawn(kind, folder, kill_after=None):
            job = [kind, str(folder / "pool.db"), str(folder / "world.log"), kill_after]
            print(json.dumps(job), file=parent.stdin, flush=True)
            return int(parent.stdout.readline())

        yield spawn


async def outcome(kind, folder):
    world = World(folder / "world.log")
    async with new_pool(kind, folder / "pool.db", world) as pool:
        found = {"transcript": Room(pool, id="debate").transcript, "paid": len(world.notes("paid"))}
        for name in NAMES:
            session = await pool.session_service.get_session(session_id=name)
            found[name] = session.status, [(m.role, m.text) for m in session.messages]
    return found


@pytest.mark.parametrize("kind", ["relay", "send_message"])
async def test_a_killed_team_ends_as_an_undisturbed_one(kind, spawn, tmp_path, record_property):
    assert spawn(kind, tmp_path) == 0
    expected = await outcome(kind, tmp_path)
    assert (len(expected["transcript"]), expected["paid"]) == (7 if kind == "relay" else 0, 1)
    assert all(expected[name][0] == "ok" for name in NAMES)

    (moments,) = World(tmp_path / "world.log").notes("moments")
    crashes = 0
    for moment in range(moments) if WHOLE else Random(kind).sample(range(moments), SAMPLE):
        (folder := tmp_path / str(moment)).mkdir()
        code = spawn(kind, folder, moment)
        assert code in (0, -signal.SIGKILL), f"It failed before moment {moment}."
        crashes += bool(code)
        assert spawn(kind, folder) == 0, f"It could not go on from moment {moment}."
        assert await outcome(kind, folder) == expected, f"It was killed at moment {moment}."
    assert crashes
    record_property("crash points on SQLite", crashes)
