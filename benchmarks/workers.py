"""What a second worker adds, and what a run costs a cluster: python benchmarks/workers.py

It starts servers of its own, and reads CPU times from Linux's /proc. It exits with 1 if two
workers finish fewer than 1.7 times as many runs as one.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.postgres import QUESTION, Clerk, desk, server_seconds, text, totals
from retinue import LlmAgent, Model, ModelResponse
from tests.postgres.server import Postgres, sql
from tests.temporal.servers import MISSING, Cluster, Temporal

SLOTS, SECONDS = 3, 30  # Few slots, so that they bound the rate and the machine's CPU does not.
RUNS, AT_ONCE = 500, 10
FINISHED = "SELECT count(*) FROM retinue.sessions WHERE app_name = 'app' AND status = 'ok'"


class Slow(Model):
    async def generate(self, request, ctx):
        await asyncio.sleep(1)
        return ModelResponse("Done.")


slow = LlmAgent("slow", model=Slow())
typical = desk(Clerk(0.2))


def start_worker(cluster, name, slots):
    worker = cluster.start("worker", f"{__file__}:{name}", "--slots", slots)
    worker.expect("Taking runs")
    return worker


async def finished(cluster, workers):
    """How many runs of a backlog end within `SECONDS`, once every worker has begun on it."""
    async with cluster.client(slow) as client:
        for _ in range(workers * SLOTS * (SECONDS + 15)):
            await client.enqueue("Go")
    starting = [
        cluster.start("worker", f"{__file__}:slow", "--slots", SLOTS) for _ in range(workers)
    ]
    for worker in starting:
        worker.expect(": ok")
    before = sql(cluster.db, FINISHED)[0][0]
    await asyncio.sleep(SECONDS)
    count = sql(cluster.db, FINISHED)[0][0] - before
    print(f"{workers} worker(s) of {SLOTS} slots finished {count} runs in {SECONDS} s.")
    return count


async def per_run(cluster, postgres, temporal):
    """The run of benchmarks/postgres.py, submitted to a worker and waited for."""
    from temporalio.client import Client

    worker = start_worker(cluster, "typical", AT_ONCE)

    def figures():
        others = {"ms of worker CPU": worker, "ms of Temporal's CPU": temporal}
        found = {name: server_seconds(server) * 1000 for name, server in others.items()}
        return found | totals(postgres, cluster.db)

    async with cluster.client(typical) as client:

        async def work(runs):
            for _ in range(runs):
                job = await client.submit(text(QUESTION))
                await job.result()

        await asyncio.gather(*(work(2) for _ in range(AT_ONCE)))
        before = figures()
        await asyncio.gather(*(work(RUNS // AT_ONCE) for _ in range(AT_ONCE)))
        after = figures()
        first, *_ = await client.session_service.list_sessions(limit=1)
    print(f"For each of {RUNS} runs:")
    for name in before:
        print(f"{(after[name] - before[name]) / RUNS:9.1f} {name.replace('server', 'PostgreSQL')}")
    handle = (await Client.connect(temporal.address)).get_workflow_handle(f"retinue-{first.uid}")
    info = (await handle.describe()).raw_info
    print(f"{info.history_length:9} events in Temporal, of {info.history_size_bytes} bytes in all")


async def measure(work, *, durable):
    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres(fsync="on", shared_buffers="128MB") as postgres,
        Temporal(durable=durable) as temporal,
        Cluster(Path(folder), postgres.database(), temporal.address) as cluster,
    ):
        return await work(cluster, postgres, temporal)


async def main():
    one = await measure(lambda cluster, *_: finished(cluster, 1), durable=False)
    two = await measure(lambda cluster, *_: finished(cluster, 2), durable=False)
    print(f"Two workers finish {two / one:.2f} times as many as one.")
    await measure(per_run, durable=True)
    return two >= 1.7 * one


if __name__ == "__main__":
    sys.exit(MISSING or not asyncio.run(main()))
