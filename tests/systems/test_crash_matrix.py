"""A real process is killed before and after every write to its journal, and another goes on."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path
from random import Random

import pytest

from retinue import SessionService
from retinue.kernel import system
from tests.postgres.server import MISSING, Postgres, sql
from tests.systems.driver import Driver
from tests.systems.queue_driver import QueueDriver
from tests.systems.scale import WHOLE
from tests.systems.trees import PATTERNS, grow
from tests.systems.world import World

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork and SIGKILL.")

SAMPLE = 3  # Crash points for each system, unless the matrix is run whole.
SYSTEMS = {pattern: (1, pattern) for pattern in PATTERNS} | {
    "room": (1, "room"),
    "nested in a parallel": (3, "parallel"),
    "nested in a team": (3, "team"),
    "nested in a graph": (3, "graph"),
}
# Each with the seed at which the search for a fit tree begins.
QUEUED = {"queued chain": (17, "chain"), "queued graph": (0, "graph"), "queued team": (10, "team")}
CASES = [("SQLite", name) for name in SYSTEMS] + [
    ("PostgreSQL", name) for name in (SYSTEMS if WHOLE else Random(0).sample(list(SYSTEMS), 4))
]
CASES += [("SQLite", name) for name in QUEUED]
CASES += [("PostgreSQL", name) for name in (QUEUED if WHOLE else ["queued graph"])]


@pytest.fixture(scope="module")
def postgres():
    if MISSING:
        pytest.skip(MISSING)
    with Postgres() as server:
        yield server


@pytest.fixture
def db(store, tmp_path, request):
    if store == "SQLite":
        return str(tmp_path / "run" / "sessions.db")
    return request.getfixturevalue("postgres").database()


@pytest.fixture(scope="module")
def spawn(remote):
    """Runs a job in a new process, and gives its exit code."""
    command = [sys.executable, "-W", "error", "-m", "tests.systems.victim"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as parent:

        def spawn(tree, db, folder, timing, queued, kill_after=None):
            job = [tree, db, str(folder / "world.log"), remote, timing, kill_after, queued]
            print(json.dumps(job), file=parent.stdin, flush=True)
            return int(parent.stdout.readline())

        yield spawn


async def pick(depth, pattern, folder, remote):
    """The first small tree that pays and runs all its agents, and its undisturbed outcome."""
    for seed in range(5000):
        agent = grow(seed, depth, pattern)
        names = set(system([agent]))
        kinds = {re.split(r"\d", name)[0] for name in names}
        if depth > 1 and not (len(kinds) >= 6 and len(names) <= 11):
            continue
        driver = Driver(agent, World(folder / f"{seed}.log", remote=remote))
        await driver.finish()
        expected = await driver.outcome()
        effects, requests = len(expected["effects"]), expected["requests"].total()
        fit = 2 <= effects <= 4 * depth and (6 <= requests <= 12 * depth or pattern == "remote")
        if fit and names <= driver.entered:
            return (seed, depth, pattern), expected
    raise AssertionError(f"No tree of {pattern} is fit for the matrix.")


async def pick_waiting(first_seed, pattern, folder, remote):
    """The first small tree that sleeps, waits for a signal and is steered, and its outcome."""
    for seed in range(first_seed, 200):
        agent = grow(seed, 2, pattern)
        if len(system([agent])) > 8:
            continue
        driver = QueueDriver(agent, World(folder / f"{seed}.log", pauses=True, remote=remote))
        await driver.finish()
        expected = await driver.outcome()
        if {"sleep", "wait"} <= driver.kinds and driver.was_steered:
            return (seed, 2, pattern), expected
    raise AssertionError(f"No tree of {pattern} is fit for the matrix.")


async def outcome(tree, db, folder):
    store = SessionService(db).store
    try:
        return await Driver(grow(*tree), World(folder / "world.log"), store).outcome()
    finally:
        await store.close()


@pytest.mark.parametrize(("store", "name"), CASES)
async def test_a_killed_run_ends_as_an_undisturbed_one(
    store, name, db, spawn, remote, tmp_path, record_property
):
    if name == "remote" and not remote:
        pytest.skip("It needs the a2a extra.")
    if name in QUEUED:
        tree, expected = await pick_waiting(*QUEUED[name], tmp_path, remote)
    else:
        tree, expected = await pick(*SYSTEMS[name], tmp_path, remote)
    folder = tmp_path / "run"
    doubts = []

    async def crash_at(moment):
        """Returns whether the process was killed: it may make fewer writes than that."""
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        if store == "PostgreSQL" and moment is not None:  # The first run makes the tables.
            sql(db, ";".join(f"DELETE FROM retinue.{t}" for t in ("sessions", "batches", "shared")))
        code = spawn(tree, db, folder, 0, name in QUEUED, moment)
        assert code in (0, -signal.SIGKILL), f"It failed before moment {moment}."
        if code:
            code_after = spawn(tree, db, folder, moment, name in QUEUED)
            assert code_after == 0, f"It could not go on from moment {moment}."
        assert await outcome(tree, db, folder) == expected, f"It was killed at moment {moment}."
        doubts.extend(World(folder / "world.log").notes("doubt"))
        return bool(code)

    await crash_at(None)
    (moments,) = World(folder / "world.log").notes("moments")
    if WHOLE:
        # Concurrent work shares writes, so their number varies. Go on until a process survives.
        crashes = 0
        for moment in count():
            killed = await crash_at(moment)
            crashes += killed
            if not killed and moment >= moments:
                break
        assert set(doubts) == {True, False}, "Crashes must fall on both sides of an effect."
    else:
        crashes = sum([await crash_at(m) for m in Random(name).sample(range(moments), SAMPLE)])
    assert crashes
    record_property(f"crash points on {store}", crashes)
