import asyncio
import os
from contextlib import asynccontextmanager
from uuid import uuid4

import pytest

from tests.postgres.server import Postgres
from tests.support.processes import eventually
from tests.temporal.agents import marks
from tests.temporal.servers import MISSING, Cluster, Temporal, environment


@pytest.fixture(autouse=True)
def own_settings(monkeypatch):
    wanted = environment()
    for name in os.environ.keys() - wanted:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", wanted["TEMPORAL_CONFIG_FILE"])


@pytest.fixture(scope="package")
def servers():
    if MISSING:
        pytest.skip(MISSING)
    with Postgres() as postgres, Temporal() as temporal:
        yield postgres, temporal


@pytest.fixture
def cluster(servers, tmp_path):
    """A database and a task queue of the test's own, with no worker yet."""
    postgres, temporal = servers
    with Cluster(tmp_path, postgres.database(), temporal.address, uuid4().hex) as cluster:
        yield cluster


@asynccontextmanager
async def working(cluster, *agents, **options):
    """A worker in this process."""
    from retinue import Runner, SessionService
    from retinue.temporal import Worker

    service = SessionService(cluster.db)
    runners = [Runner(agent, session_service=service) for agent in agents]
    options = {"temporal": cluster.address, "task_queue": cluster.task_queue, "drain": 0} | options
    worker = Worker(runners, **options)
    running = asyncio.create_task(worker.run())
    try:
        yield worker
    finally:
        worker.stop()
        await running
        await service.close()


async def at_gate(folder, times=1):
    """Wait until the gate has been reached that often. Returns the last process that did."""
    pids = lambda: [pid for name, pid in marks(folder) if name == "gate"]  # noqa: E731
    return (await eventually(lambda: pids()[times - 1 :]))[0]


def names(folder):
    return [name for name, _ in marks(folder)]
