"""The CPU that Retinue and its peers spend on a user's turn, streamed and stored.

`make bench-peers` installs the peers, and runs this.
"""

import argparse
import asyncio
import json
import os
import sqlite3
import sys
from collections import defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from subprocess import PIPE

from benchmarks import conversations, tables
from benchmarks.stores import CHOICES, databases
from tests.postgres.server import sql

from .provider import Provider
from .script import WARM_UP, Script, replies

ROOT = Path(__file__).parents[2]
ENTRIES = {
    "floor": "No framework",
    "retinue": "Retinue",
    "openai_agents": "OpenAI Agents",
    "langgraph": "LangGraph",
    "pydantic_ai": "Pydantic AI with DBOS",
}
PEERS = {path.stem for path in Path(__file__).with_name("pins").iterdir()}
# An entry's whole environment: no keys, no proxies and no telemetry.
ENVIRONMENT = {
    "PATH": os.defpath,
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


def sqlite_totals(path):
    with closing(sqlite3.connect(path)) as db:
        names = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        rows = sum(db.execute(f'SELECT count(*) FROM "{name}"').fetchone()[0] for (name,) in names)
        pages, size = (db.execute(f"PRAGMA page_{n}").fetchone()[0] for n in ("count", "size"))
    return {"rows": rows, "bytes": pages * size}


def postgres_totals(url):
    """Each transaction that writes takes the next id."""
    names = sql(url, "SELECT relid::regclass::text FROM pg_stat_user_tables")
    rows = sum(sql(url, f"SELECT count(*) FROM {name}")[0][0] for (name,) in names)
    ((size, commits),) = sql(url, "SELECT pg_database_size(current_database()), txid_current()")
    return {"rows": rows, "bytes": size, "commits": commits}


TOTALS = {"SQLite": sqlite_totals, "PostgreSQL": postgres_totals}


async def play(python, totals, **task):
    """The entry's CPU time, and what it added to each of `totals()`, after its warm-up."""

    async def tell(message):
        child.stdin.write(json.dumps(message).encode() + b"\n")
        if not (answer := await child.stdout.readline()):
            await child.wait()
            sys.exit(f"{ENTRIES[task['name']]} did not finish. Its error is above.")
        return json.loads(answer)

    options = {"cwd": ROOT, "env": ENVIRONMENT, "stdin": PIPE, "stdout": PIPE}
    child = await asyncio.create_subprocess_exec(python, "-m", "benchmarks.peers.player", **options)
    await tell(task)
    before = totals()
    seconds = await tell("go")
    await child.wait()
    return {"ms": seconds * 1000} | {key: total - before[key] for key, total in totals().items()}


async def compare(recorded, pythons, stores, options):
    """For each entry and store, the figures of each round, for one turn."""
    script, found = Script(recorded), defaultdict(list)
    turns, calls = sum(map(len, script.conversations)), len(replies(script.conversations))
    print(f"{len(script.conversations)} conversations, {turns} turns, {calls} model calls\n")
    calls += len(replies(script.conversations[:WARM_UP]))
    provider = Provider(script, options.pace / 1000)
    cells = [(name, store) for store in stores for name in pythons]
    async with provider.serving() as url:
        for name, store in cells * options.rounds:
            db, provider.answered = stores[store](), 0
            totals = partial(TOTALS[store], db)
            spent = await play(pythons[name], totals, name=name, recorded=recorded, url=url, db=db)
            if provider.faults or provider.answered != calls:
                sys.exit(f"{ENTRIES[name]} did not make the script's requests: {provider.faults}")
            if spent["rows"] < turns:
                sys.exit(f"{ENTRIES[name]} stored less than a row for each turn.")
            found[name, store].append({key: total / turns for key, total in spent.items()})
            print(f"{name}, {store}: {spent['ms'] / turns:.1f} ms", file=sys.stderr)
    return found


def report(found, names, stores):
    def middle(name, store, key, unit=1):
        return tables.number(median(figures[key] for figures in found[name, store]) / unit)

    def times_retinue(name, store):
        rounds = zip(found[name, store], found["retinue", store], strict=True)
        return f"{median(theirs['ms'] / ours['ms'] for theirs, ours in rounds):.2f}"

    columns = []
    for store in stores:
        columns += [
            (f"{store}: CPU, ms", partial(middle, store=store, key="ms")),
            ("Times Retinue's", partial(times_retinue, store=store)),
            ("KiB", partial(middle, store=store, key="bytes", unit=1024)),
        ]
    if "PostgreSQL" in stores:
        columns.append(("Commits", partial(middle, store="PostgreSQL", key="commits")))
    tables.heading("For a user's turn", *(title for title, _ in columns))
    for name in names:
        tables.row(ENTRIES[name], *(cell(name) for _, cell in columns))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("conversations", nargs="?", help='JSON lines, each with "messages"; by default made up')
    add("--count", type=int, default=100, help="the most conversations to play")
    add("--beside", nargs="*", choices=sorted({*ENTRIES} - {"retinue"}), help="by default all")
    add("--store", choices=CHOICES, help="by default both")
    add("--rounds", type=int, default=3, help="a figure is their median")
    add("--pace", type=float, default=5, help="milliseconds between deltas")
    add("--envs", type=Path, default=ROOT / "build/peers", help="the peers' environments")
    options = parser.parse_args()
    if min(options.count, options.rounds) < 1:
        parser.error("--count and --rounds must be at least 1.")
    wanted = ENTRIES if options.beside is None else ["retinue", *options.beside]
    pythons = {name: sys.executable for name in ENTRIES if name in wanted}
    for name in PEERS & {*pythons}:
        pythons[name] = options.envs.absolute() / name / "bin/python"
        if not pythons[name].exists():
            sys.exit(f"There is no {pythons[name]}. Run make bench-peers.")
    path = options.conversations
    recorded = conversations.read(path) if path else conversations.make_up(options.count)

    with databases(options.store, autovacuum="off") as stores:
        found = asyncio.run(compare(recorded[: options.count], pythons, stores, options))
    report(found, pythons, stores)


if __name__ == "__main__":
    main()
