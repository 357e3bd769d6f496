"""Many runs with effects and approvals, while every part of the cluster is killed in turn."""

import asyncio
import os
import time
from collections import Counter

import pytest

from retinue import Allow, Answer, Retry
from tests.postgres.server import Postgres, sql
from tests.temporal import agents
from tests.temporal.conftest import names
from tests.temporal.servers import AGENTS, MISSING, Cluster, Temporal

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(MISSING), reason=MISSING or "")]

WHOLE = bool(os.environ.get("RETINUE_TEST_WHOLE"))
RUNS, AT_ONCE, MAX_KILLS = (2000, 300, 10_000) if WHOLE else (60, 30, 5)
BETWEEN_KILLS = 4


class Soak:
    def __init__(self, cluster):
        self.cluster = cluster
        self.finished = 0
        self.counts = Counter()
        self._room = asyncio.Semaphore(AT_ONCE)
        # A worker that starts while a service is away takes it for a wrong setting, and exits.
        self._starting = asyncio.Lock()

    async def order(self, client, number):
        """See one run through, as a person would who looks a doubt up in the ledger."""
        async with self._room:
            job = await client.enqueue(f"{number} {self.cluster.folder}")
            while (result := await job.result()).status == "paused":
                (item,) = result.pending
                effect, decision = f"{item.tool}-{number}", Allow()
                if item.kind == "in_doubt":
                    happened = effect in names(self.cluster.folder)
                    decision = Answer(effect) if happened else Retry()
                self.counts[type(decision).__name__] += 1
                job = await client.submit_resume(job.session_id, {item.id: decision})
        self.finished += 1
        assert result.text == f"reserve-{number} charge-{number}"

    async def start_workers(self, count):
        command = "worker", f"{AGENTS}:shop", "--slots", 30
        async with self._starting:
            workers = [self.cluster.start(*command) for _ in range(count)]
            for worker in workers:
                await asyncio.to_thread(worker.wait_for, "Taking runs")
        return workers

    async def kill_workers(self):
        workers, due = await self.start_workers(3), time.monotonic() + BETWEEN_KILLS
        while self.finished < RUNS * 0.98 and self.counts["kills"] < MAX_KILLS:
            await asyncio.sleep(due - time.monotonic())
            due = time.monotonic() + BETWEEN_KILLS
            for worker in workers:
                assert worker.process.poll() is None, worker.log
            workers.pop(0).kill()
            self.counts["kills"] += 1
            workers += await self.start_workers(1)

    async def restart(self, share, restart):
        while self.finished < RUNS * share:
            await asyncio.sleep(0.05)
        async with self._starting:
            print(f"\nA restart after {self.finished} runs")
            await asyncio.to_thread(restart)


async def test_every_run_finishes_and_no_effect_is_done_twice(tmp_path):
    with (
        Postgres() as postgres,
        Temporal(durable=True) as temporal,
        Cluster(tmp_path, postgres.database(), temporal.address) as cluster,
    ):
        soak, began = Soak(cluster), time.monotonic()
        async with (
            cluster.client(agents.shop) as client,
            asyncio.timeout(600 + RUNS),
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(soak.kill_workers())
            tasks.create_task(soak.restart(0.3, lambda: postgres.restart(crash=True)))
            tasks.create_task(soak.restart(0.6, temporal.restart))
            for number in range(RUNS):
                tasks.create_task(soak.order(client, number))
        stored = sql(
            cluster.db, "SELECT app_name, status, count(*) FROM retinue.sessions GROUP BY 1, 2"
        )

    print(f"\n{RUNS} runs in {time.monotonic() - began:.0f} s: {dict(soak.counts)}")
    effects = [f"{tool}-{number}" for tool in ("reserve", "charge") for number in range(RUNS)]
    assert Counter(names(tmp_path)) == Counter(effects)
    assert stored == [("app", "ok", RUNS)]
    assert soak.counts["kills"] and soak.counts["Allow"] == RUNS
