"""What the PostgreSQL store costs, and whether it bears a crowd: python benchmarks/postgres.py

It starts a server of its own, which syncs to disk. It reads the server's CPU time from Linux's
/proc. It exits with 1 if a run of the crowd fails, or more connections are opened than allowed.
"""

import asyncio
import os
import random
import string
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from retinue import LlmAgent, Model, ModelResponse, Runner
from retinue.testing import FunctionModel, call
from tests.postgres.server import MISSING, Postgres, sql

QUESTION, RESULT, REPLY = 41, 200, 221  # Characters in each message.
DELTAS = 20
RUNS, AT_ONCE = 1000, 20
CROWD, POOL_SIZE = 1000, 20
TABLES = "sessions", "batches", "shared", "runs", "usage"
CONNECTIONS = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'retinue'"
rng = random.Random(0)


def text(length):
    """Never the same twice, since a repeated text would be stored once."""
    return "".join(rng.choices(string.ascii_lowercase + "     ", k=length))


async def refund(order: int) -> str:
    """Refund an order."""
    return text(RESULT)


class Clerk(Model):
    """Calls the tool, then replies in pieces. Each answer takes `seconds`."""

    def __init__(self, seconds, meeting=None):
        self.seconds, self.meeting = seconds, meeting
        self.caller = FunctionModel(lambda _: call("refund", order=rng.randrange(10_000)))

    async def generate(self, request, ctx):
        if request.messages[-1].role != "tool":
            if self.meeting:
                await self.meeting.wait()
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


async def per_run(server, *, submitted):
    """A typical run in a new session: two model calls and a tool with an effect."""
    url = server.database()
    async with Runner(desk(Clerk(0.2)), session_service=url) as runner:

        async def work(runs):
            for _ in range(runs):
                if submitted:
                    await (await runner.submit(text(QUESTION))).result()
                else:
                    await runner.run(text(QUESTION))

        await asyncio.gather(*(work(2) for _ in range(AT_ONCE)))
        before = totals(server, url)
        await asyncio.gather(*(work(RUNS // AT_ONCE) for _ in range(AT_ONCE)))
        after = totals(server, url)
    print(f"For each of {RUNS:,} runs, {'submitted' if submitted else 'awaited'}:")
    for name in before:
        print(f"{(after[name] - before[name]) / RUNS:9.1f} {name}")


async def crowd(server):
    """No model answers until every run has asked, so all hold their sessions at once."""
    url, most = server.database(), 0
    agent = desk(Clerk(1.0, asyncio.Barrier(CROWD)))
    async with Runner(agent, session_service=f"{url}?pool_size={POOL_SIZE}") as runner:

        async def one():
            return await (await runner.submit(text(QUESTION))).result()

        began, runs = time.monotonic(), asyncio.gather(*(one() for _ in range(CROWD)))
        while not (await asyncio.wait([runs], timeout=0.25))[0]:
            most = max(most, (await asyncio.to_thread(sql, url, CONNECTIONS))[0][0])
        seconds = time.monotonic() - began
        runs.result()
    ((done,),) = sql(url, "SELECT count(*) FROM retinue.sessions WHERE status = 'ok'")
    print(f"{done:,} of {CROWD:,} concurrent runs ended in {seconds:.1f} s, on {most} connections.")
    return done == CROWD and most <= POOL_SIZE


async def main():
    with Postgres(fsync="on", shared_buffers="128MB") as server:
        print(f"PostgreSQL {sql(server.url(), 'SHOW server_version')[0][0]}")
        borne = await crowd(server)
        await per_run(server, submitted=False)
        await per_run(server, submitted=True)
    return borne


if __name__ == "__main__":
    sys.exit(MISSING or not asyncio.run(main()))
