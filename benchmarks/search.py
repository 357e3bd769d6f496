"""How soon a search answers among 100,000 sessions: python benchmarks/search.py [sqlite|postgres]

One user has all the sessions. Each has 60 words, drawn from 50,000 by Zipf's law, and a word of its
own. A few thousand are stored one by one, and SQL copies those. It exits with 1 if one is slow.
"""

import asyncio
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import closing
from itertools import accumulate
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from retinue import SessionService
from retinue.sessions import Header
from retinue.sessions.sqlite import search
from tests.postgres.server import MISSING, Postgres, sql

STORED, COPIES = 2_000, 50  # STORED is a whole number of SQLite's blocks.
MAX_SECONDS = 0.2
WORDS = [f"w{rank}" for rank in range(1, 50_001)]
WEIGHTS = list(accumulate(1 / rank for rank in range(1, 50_001)))
SEARCHES = {
    "no query": {},
    "a word that none has": {"query": "absent"},
    "a rare word": {"query": "own1234"},
    "a word that 5% have": {"query": "w100"},
    "a word that nearly all have": {"query": "w1"},
    "a rare and a common word": {"query": "w1 own1234"},
    "five common words": {"query": "w3 w7 w12 w20 w30"},
    "a word and a status": {"query": "w1", "status": "failed"},
    "a word and a time": {"query": "w1", "since": 900, "until": 910},
}
COPIED = "app_name, user_id, status, run_id, updated, records"


async def fill(service):
    rng = random.Random(1)

    async def some(first):
        for n in range(first, STORED, 16):
            header = Header(app_name="app", user_id="user", id=f"s{n}", uid=f"u{n}")
            header = header.replace(status="ok" if n % 100 else "failed", last_update_time=n)
            terms = {*rng.choices(WORDS, cum_weights=WEIGHTS, k=60), f"own{n}"}
            await service.store.create(header, [], {}, terms=terms)

    await asyncio.gather(*map(some, range(16)))
    await service.close()


def copy_sqlite(path):
    with closing(sqlite3.connect(path)) as db, db:
        ((slots,),) = db.execute("SELECT max(slot) FROM slots")
        db.execute("CREATE TEMP TABLE first AS SELECT posting FROM postings")
        for copy in range(1, COPIES):
            shift = copy * STORED
            db.execute(
                f"INSERT INTO sessions (number, id, uid, recency, {COPIED}) SELECT number + ?1,"
                f" id || '-' || ?1, uid || '-' || ?1, recency, {COPIED} FROM sessions"
                " WHERE number <= ?2",
                (shift, STORED),
            )
            db.execute(
                "INSERT INTO slots SELECT slot + ?, data FROM slots WHERE slot <= ?",
                (copy * slots, slots),
            )
            db.execute(
                "INSERT INTO terms SELECT session + ?, slot + ? FROM terms WHERE session <= ?",
                (shift, copy * slots, STORED),
            )
            step = shift // search.BLOCK * search.BLOCK_SPAN
            db.execute("INSERT INTO postings SELECT posting + ? FROM first", [step])


def copy_postgres(url):
    copies = f"generate_series({STORED}, {STORED * (COPIES - 1)}, {STORED}) AS shift"
    sql(
        url,
        f"INSERT INTO retinue.sessions (number, id, uid, records_2, {COPIED})"
        " OVERRIDING SYSTEM VALUE SELECT number + shift, id || '-' || shift, uid || '-' || shift,"
        f" records_2, {COPIED} FROM retinue.sessions, {copies}",
    )
    ((index,),) = sql(url, "SELECT pg_get_indexdef('retinue.terms_by_term'::regclass)")
    sql(url, "DROP INDEX retinue.terms_by_term")
    sql(
        url, f"INSERT INTO retinue.terms SELECT session + shift, terms FROM retinue.terms, {copies}"
    )
    sql(url, index)
    sql(url, "ANALYZE")  # As the server soon would.


async def measure(name, place, copy):
    service, slowest = SessionService(place), 0.0
    await fill(service)
    copy(place)
    print(f"{name}, {STORED * COPIES:,} sessions, median ms for 50: by id, newest first (found)")
    for about, options in SEARCHES.items():
        medians = []
        for order in {}, {"newest_first": True, "user_id": "user"}:
            times = []
            for _ in range(5):
                start = time.perf_counter()
                found = await service.list_sessions(limit=50, **options, **order)
                times.append(time.perf_counter() - start)
            medians.append(statistics.median(times))
        slowest = max(slowest, *medians)
        print(f"  {about:30}{medians[0] * 1000:6.0f}{medians[1] * 1000:6.0f}  ({len(found)})")
    await service.close()
    return slowest


async def main(stores):
    slowest = []
    if "sqlite" in stores:
        with tempfile.TemporaryDirectory() as folder:
            slowest.append(await measure("SQLite", f"{folder}/search.db", copy_sqlite))
    if "postgres" in stores:
        if MISSING:
            sys.exit(MISSING)
        with Postgres() as server:
            slowest.append(await measure("PostgreSQL", server.database(), copy_postgres))
    return max(slowest) > MAX_SECONDS


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1:] or ["sqlite", "postgres"])))
