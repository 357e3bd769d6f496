"""What a second worker adds, and what a run costs a cluster: python benchmarks/workers.py

It starts servers of its own, and reads CPU times from Linux's /proc. It exits with 1 if two
workers finish fewer than 1.7 times as many runs as one.
"""

import asyncio
import os
import random
import string
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from retinue import LlmAgent, Model, ModelResponse
from retinue.testing import FunctionModel, call
from tests.postgres.server import Postgres, sql
from tests.temporal.servers import MISSING, Cluster, Temporal

SLOTS, SECONDS = 3, 30  # Few slots, so that they bound the rate and the machine's CPU does not.
RUNS, AT_ONCE = 500, 10
QUESTION, RESULT, REPLY = 41, 200, 221  # Characters in each message.
DELTAS = 20
TABLES = "sessions", "batches", "shared", "runs", "usage"
FINISHED = "SELECT count(*) FROM retinue.sessions WHERE app_name = 'app' AND status = 'ok'"
rng = random.Random(0)


def text(length):
    """Never the same twice, since a repeated text would be stored once."""
    return "".join(rng.choices(string.ascii_lowercase + "     ", k=length))


async def refund(order: int) -> str:
    """Refund an order."""
    return text(RESULT)


class Clerk(Model):
    """Calls the tool, then replies in pieces. Each answer takes `seconds`."""

    def __init__(self, seconds):
        self.seconds = seconds
        self.caller = FunctionModel(lambda _: call("refund", order=rng.randrange(10_000)))

    async def generate(self, request, ctx):
        if request.messages[-1].role != "tool":
            await asyncio.sleep(self.seconds)
            return await self.caller.generate(request, ctx)
        reply = text(REPLY)
        for piece in range(DELTAS):
            await asyncio.sleep(self.seconds / DELTAS)
            ctx.emit(reply[piece * REPLY // DELTAS : (piece + 1) * REPLY // DELTAS])
        return ModelResponse(reply)


def desk(model):
    return LlmAgent("desk", instruction="Keep it short.", model=model, tools=[refund])


def server_seconds(server):
    """The CPU time of the server's processes, living and ended."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = path.read_text().rpartition(") ")[2].split()
        except OSError:
            continue
        if server.process.pid in (int(path.parent.name), int(fields[1])):
            ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def totals(server, url):
    sizes = " + ".join(f"pg_total_relation_size('retinue.{table}')" for table in TABLES)
    rows = " + ".join(f"(SELECT count(*) FROM retinue.{table})" for table in TABLES)
    queries = {
        "rows": rows,
        "bytes of journal": "coalesce(sum(length(lines)), 0) FROM retinue.batches",
        "bytes of tables and indexes": sizes,
        "bytes of write-ahead log": "pg_current_wal_lsn() - '0/0'",
    }
    found = {"ms of client CPU": time.process_time() * 1000}
    found["ms of server CPU"] = server_seconds(server) * 1000
    return found | {name: float(sql(url, f"SELECT {q}")[0][0]) for name, q in queries.items()}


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
    """Two model calls and a tool with an effect, submitted to a worker and waited for."""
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
