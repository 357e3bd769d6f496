"""Runs with effects, approvals, signals, timers and queues, while each part is killed in turn."""

import asyncio
import os
import time
from collections import Counter
from datetime import timedelta

import pytest

from retinue import Allow, Answer, Retry, StoreError
from tests.postgres.server import Postgres, sql
from tests.temporal import agents
from tests.temporal.conftest import names
from tests.temporal.servers import AGENTS, MISSING, Cluster, Temporal

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(MISSING), reason=MISSING or "")]

WHOLE = bool(os.environ.get("RETINUE_TEST_WHOLE"))
RUNS, AT_ONCE, MAX_KILLS = (2000, 300, 10_000) if WHOLE else (40, 15, 5)
BETWEEN_KILLS = 4


class Soak:
    def __init__(self, cluster):
        self.cluster = cluster
        self.finished = 0
        self.counts = Counter()
        self._room = asyncio.Semaphore(AT_ONCE)
        self._restarting = asyncio.Lock()

    async def order(self, client, number):
        """See one run through, as a person would who looks a doubt up in the ledger."""
        async with self._room:
            id = f"order-{number}"
            job = await client.enqueue(f"{number} {self.cluster.folder}", session_id=id)
            for scan in "a", "a", "b", "a", "b":
                await client.signal(id, "scan", scan, id=scan)
            for text in "one", "two", "one":
                await client.enqueue(text, session_id=id, run_id=text)
            await client.enqueue("late", session_id=id, run_id="late", at=timedelta(seconds=2))
            while (result := await client.wait(id, job.run_id)).status == "paused":
                (item,) = result.pending
                effect, decision = f"{item.tool}-{number}", Allow()
                if item.kind == "in_doubt":
                    happened = effect in names(self.cluster.folder)
                    decision = Answer(effect) if happened else Retry()
                self.counts[type(decision).__name__] += 1
                await self.decide(client, id, {item.id: decision})
            said = [message.text for message in (await client.wait(id, "late")).messages]
        self.finished += 1
        assert said[1] == f"reserve-{number} charge-{number} ['a', 'b']"
        assert said[2:] == ["one", "re: one", "two", "re: two", "late", "re: late"]

    async def decide(self, client, id, decisions):
        try:
            await client.submit_resume(id, decisions)
        except StoreError:  # The database or Temporal was away. The caller looks again.
            self.counts["retried decisions"] += 1

    async def start_workers(self, count):
        command = "worker", f"{AGENTS}:shop", "--slots", 30
        workers = [self.cluster.start(*command) for _ in range(count)]
        for worker in workers:
            await asyncio.to_thread(worker.expect, "Taking runs")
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
        async with self._restarting:
            print(f"\nA restart after {self.finished} runs")
            await asyncio.to_thread(restart)


async def test_every_message_is_answered_once_and_in_order_and_no_effect_is_done_twice(tmp_path):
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
            tasks.create_task(soak.restart(0.2, lambda: postgres.restart(crash=True)))
            tasks.create_task(soak.restart(0.4, temporal.restart))
            tasks.create_task(soak.restart(0.6, temporal.wipe))
            for number in range(RUNS):
                tasks.create_task(soak.order(client, number))
        stored = sql(
            cluster.db, "SELECT app_name, status, count(*) FROM retinue.sessions GROUP BY 1, 2"
        )

    print(f"\n{RUNS} runs in {time.monotonic() - began:.0f} s: {dict(soak.counts)}")
    effects = [f"{tool}-{number}" for tool in ("reserve", "charge") for number in range(RUNS)]
    assert Counter(names(tmp_path)) == Counter(effects)
    assert stored == [("app", "ok", RUNS)]
    assert soak.counts["kills"] and soak.counts["Allow"] >= RUNS
