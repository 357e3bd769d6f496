"""One suite for every store and every scheduler.

To add a scheduler, put a function in `SCHEDULERS` that keeps some runners served during a block.
"""

import asyncio
import os
from contextlib import asynccontextmanager

import pytest

from retinue import FunctionAgent, Runner, SessionService
from retinue.runner import Scheduler
from retinue.sessions import MemoryStore
from retinue.testing import VirtualClock
from tests.postgres.server import MISSING, Postgres


@asynccontextmanager
async def embedded(*runners, max_runs=100):
    scheduler = Scheduler(runners, max_runs=max_runs)
    running = asyncio.create_task(scheduler.run())
    try:
        yield
    finally:
        await scheduler.stop()
        await running


SCHEDULERS = {"embedded": embedded}


@pytest.fixture(params=SCHEDULERS)
def serving(request):
    return SCHEDULERS[request.param]


@pytest.fixture(scope="package")
def postgres():
    if MISSING:
        pytest.skip(MISSING)
    with Postgres() as server:
        yield server.url()


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def place(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres")
    return MemoryStore() if request.param == "memory" else tmp_path / "inbox.db"


@pytest.fixture
def app():
    """The tests share one PostgreSQL database, so each has an app of its own."""
    return f"app-{os.urandom(4).hex()}"


@pytest.fixture
async def make(place, app):
    """Makes runners that share nothing but the stored data, as those of several processes do."""
    runners = []

    def make(agent, **options):
        agent = FunctionAgent(agent, name="desk") if callable(agent) else agent
        runners.append(
            Runner(agent, app_name=app, session_service=SessionService(place), **options)
        )
        return runners[-1]

    yield make
    for runner in runners:
        await runner.close()
        await runner.session_service.close()


@pytest.fixture
def clock():
    with VirtualClock() as clock:
        yield clock
