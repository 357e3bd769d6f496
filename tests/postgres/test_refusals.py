"""A server that refuses a write, leases that end badly, and news with several listeners."""

import asyncio
from queue import SimpleQueue

import pytest

from retinue import StoreError
from retinue.sessions.postgres.relay import MAX_NEWS
from tests.postgres.server import sql
from tests.postgres.test_faults import POOL, batch, held

FULL_DISK = """
CREATE FUNCTION full_disk() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
CREATE TRIGGER full_disk BEFORE INSERT ON retinue.batches EXECUTE FUNCTION full_disk()
"""


async def test_a_writer_that_met_a_full_disk_leaves_no_gap_once_there_is_room(open_store, url):
    store = open_store()
    header, lease = await held(store)
    sql(url, FULL_DISK)
    with pytest.raises(StoreError, match="Make room, then resume the run"):
        await store.append(lease, batch(b"1"))
    sql(url, "DROP FUNCTION full_disk CASCADE")
    with pytest.raises(StoreError, match="no longer holds session 's'"):
        await store.append(lease, batch(b"2"))
    await store.release(lease)
    assert await store.rows(header) == [b"0"]


async def test_a_holder_that_was_replaced_cannot_delete(open_store, url):
    store = open_store()
    header, lease = await held(store)
    sql(url, "UPDATE retinue.sessions SET fence = fence + 1, token = 1")
    with pytest.raises(StoreError, match="no longer holds session 's'"):
        await store.delete(lease)
    await store.release(lease)
    assert await store.rows(header) == [b"0"]


async def test_a_format_table_with_no_version_is_not_taken_for_ours(open_store, url):
    await open_store().headers("app")
    sql(url, "DELETE FROM retinue.format")
    with pytest.raises(StoreError, match="Another program made it"):
        await open_store().headers("app")


async def test_in_an_outage_a_queue_of_calls_fails_together(proxied, proxy, monkeypatch):
    await proxied.header("app", "s")
    monkeypatch.setattr(f"{POOL}.PATIENCE", 0.1)
    monkeypatch.setattr(f"{POOL}.ANSWER", 0.3)
    proxy.fault = lambda message: "swallowed" if b"marked" in message else None
    calls = [proxied.header("app", "marked") for _ in range(60)]
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(error) for error in errors} == {StoreError}
    assert proxy.faults < 60  # Most never waited for a connection of their own to time out.


async def test_a_listener_that_leaves_takes_no_other_with_it(open_store):
    store, sender, stays, leaves = open_store(), open_store(), SimpleQueue(), SimpleQueue()
    async with store.listen("app", "s", stays.put):
        async with store.listen("app", "s", leaves.put):
            pass
        await sender.announce("app", "s", b"news")
        assert await asyncio.to_thread(stays.get, timeout=60) == b"news"
    assert leaves.empty()


async def test_news_too_large_to_send_reaches_only_its_own_store(open_store):
    sender, other, near, far = open_store(), open_store(), SimpleQueue(), SimpleQueue()
    large = b"x" * (MAX_NEWS + 1)
    async with sender.listen("app", "s", near.put), other.listen("app", "s", far.put):
        for news in large, b"small":
            await sender.announce("app", "s", news)
        assert await asyncio.to_thread(far.get, timeout=60) == b"small"
    assert [near.get_nowait(), near.get_nowait()] == [large, b"small"]
