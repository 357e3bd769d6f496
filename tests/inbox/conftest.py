"""One suite for every store and every scheduler."""

import asyncio
import os
from contextlib import asynccontextmanager
from functools import partial

import pytest

from retinue import FunctionAgent, Runner, SessionService
from retinue.runner import Scheduler
from retinue.sessions import MemoryStore
from retinue.testing import VirtualClock
from tests.postgres.server import MISSING, Postgres
from tests.temporal import servers


@asynccontextmanager
async def embedded(*runners, max_runs=100):
    scheduler = Scheduler(runners, max_runs=max_runs)
    running = asyncio.create_task(scheduler.run())
    try:
        yield
    finally:
        await scheduler.stop()
        await running


@asynccontextmanager
async def on_temporal(address, *runners, max_runs=100):
    from temporalio.client import Client

    from retinue.temporal import Worker

    client, queue = await Client.connect(address), os.urandom(8).hex()
    worker = Worker(runners, temporal=client, task_queue=queue, slots=max_runs, drain=0)
    running = asyncio.create_task(worker.run())
    try:
        yield
    finally:
        worker.stop()
        await running


def pytest_collection_modifyitems(items):
    """Temporal's workers take no store in memory, so that pair is no test."""

    def is_possible(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        return (chosen.get("serving"), chosen.get("place")) != ("temporal", "memory")

    items[:] = filter(is_possible, items)


@pytest.fixture(params=["embedded", "temporal"])
def serving(request):
    """Keeps some runners served during a block."""
    if request.param == "embedded":
        return embedded
    return partial(on_temporal, request.getfixturevalue("temporal"))


@pytest.fixture(scope="package")
def temporal():
    if servers.MISSING:
        pytest.skip(servers.MISSING)
    with servers.Temporal() as server:
        yield server.address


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
