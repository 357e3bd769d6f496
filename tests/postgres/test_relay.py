"""News reaches other stores, and no role that lacks rights on the tables."""

import asyncio

import psycopg

from retinue.sessions.postgres.relay import channel_of
from tests.postgres.server import sql


async def test_a_role_without_rights_hears_nothing(open_store, server, url):
    sql(url, "CREATE ROLE outsider LOGIN PASSWORD 'x' IN ROLE pg_monitor")
    outside = f"postgresql://outsider:x@127.0.0.1:{server.port}/{url.rpartition('/')[2]}"
    sender, follower, heard = open_store(), open_store(), asyncio.Queue()
    loop = asyncio.get_running_loop()

    def receive(news):
        loop.call_soon_threadsafe(heard.put_nowait, news)

    with psycopg.connect(outside, autocommit=True) as db:
        db.execute(f"LISTEN {channel_of('app', 's')}")
        async with follower.listen("app", "s", receive):
            statements = db.execute("SELECT query FROM pg_stat_activity WHERE usename = 'retinue'")
            assert "LISTEN retinue_" not in repr(statements.fetchall())
            await sender.announce("app", "s", b"reply")
            assert await asyncio.wait_for(heard.get(), 20) == b"reply"
        assert list(db.notifies(timeout=0.05)) == []
