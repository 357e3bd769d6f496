"""Sessions share commits, and none of them shares another's fate."""

import asyncio

import pytest

from retinue import Runner, StoreError
from retinue.sessions.names import new_header
from tests.postgres.server import sql
from tests.postgres.test_faults import batch, held, payer


async def hold_many(store, count, on_cancel=lambda: None):
    headers = [new_header("app", "user", f"s{number}") for number in range(count)]
    for header in headers:
        await store.create(header, [], {})
    leases = await asyncio.gather(*(store.acquire(header, on_cancel) for header in headers))
    await store.acquire(new_header("app", "user", "absent"), on_cancel)  # Writes now gather.
    return leases


def append_all(store, leases, **fields):
    batches = [batch(b'"marked %s"' % each.header.id.encode()).replace(**fields) for each in leases]
    return [
        asyncio.ensure_future(store.append(*pair)) for pair in zip(leases, batches, strict=True)
    ]


@pytest.fixture
def together(monkeypatch):
    """A store that holds many sessions commits only once all of them have written."""
    monkeypatch.setattr("retinue.sessions.jobs.PACE", 60)
    monkeypatch.setattr("retinue.sessions.jobs.MANY", 10)


async def test_busy_sessions_share_commits(open_store, url):
    runner = Runner(payer([]), session_service=open_store())
    await asyncio.gather(*(runner.run("Pay", user_id=f"user{number}") for number in range(30)))
    counts = "SELECT count(*), count(DISTINCT xmin::text) FROM retinue.batches"
    ((batches, commits),) = sql(url, counts)
    assert commits < batches / 2


async def test_a_session_that_writes_alone_waits_for_no_other(open_store, together):
    store = open_store()
    others = await hold_many(store, 9)
    _, lease = await held(store)
    async with asyncio.timeout(30):
        for _ in range(3):
            await store.append(lease, batch(b"1"))
    await asyncio.gather(*map(store.release, [lease, *others]))


@pytest.mark.parametrize("fault", ["answer lost", "held back"])
@pytest.mark.parametrize("last", [False, True])
async def test_a_shared_commit_is_stored_once(proxied, proxy, together, fault, last):
    leases = await hold_many(proxied, 10)
    proxy.once(fault, b"marked")
    await asyncio.gather(*append_all(proxied, leases, last=last))
    if fault == "held back":
        proxy.deliver()
    for lease in leases:
        await proxied.release(lease)
        assert await proxied.rows(lease.header) == [b'"marked %s"' % lease.header.id.encode()]
    assert proxy.faults == 1


async def test_a_locked_row_a_lost_lease_and_a_refused_row_fail_alone(open_store, url, together):
    import psycopg

    store = open_store()
    leases = await hold_many(store, 10)
    sql(url, "UPDATE retinue.sessions SET fence = fence + 1 WHERE id = 's1'")
    sql(url, "ALTER TABLE retinue.batches ADD CHECK (lines <> '\"marked s2\"')")
    with psycopg.connect(url) as shell:
        shell.execute("SELECT FROM retinue.sessions WHERE id = 's0' FOR UPDATE")
        locked, taken, refused, *others = append_all(store, leases)
        async with asyncio.timeout(15):
            await asyncio.gather(*others)
        assert not locked.done()
    await locked
    for failed, fact in (taken, "no longer holds"), (refused, "check constraint"):
        with pytest.raises(StoreError, match=fact):
            await failed
    await asyncio.gather(*map(store.release, leases))
    assert [len(await store.rows(each.header)) for each in leases] == [1, 0, 0, *[1] * 7]


@pytest.mark.parametrize("stored", [True, False])
async def test_a_last_commit_learns_its_fate_after_a_successor_has_written(
    proxied, proxy, open_store, url, stored, monkeypatch
):
    told, rival = [], open_store()
    header, lease = await held(proxied, lambda: told.append("cancel"))
    monkeypatch.setattr("retinue.sessions.postgres.pool.backoff", lambda *_: iter([1.0, 0.1, 0.1]))
    proxy.once("answer lost" if stored else "held back", b"marked")
    last = asyncio.ensure_future(proxied.append(lease, batch(b'"marked"').replace(last=True)))
    async with asyncio.timeout(30):
        while not proxy.faults:
            await asyncio.sleep(0.005)
        if not stored:
            sql(url, "UPDATE retinue.sessions SET token = NULL")
        while not (successor := await rival.acquire(header, lambda: None)):
            await asyncio.sleep(0.005)
    await rival.append(successor, batch(b'"later"').replace(last=True))
    (outcome,) = await asyncio.gather(last, return_exceptions=True)
    await proxied.release(lease)
    rows = await rival.rows(header)
    if isinstance(outcome, StoreError):
        assert (stored, rows) == (False, [b"0", b'"later"'])
    else:
        assert (told, rows) == ([], [b"0", b'"marked"', b'"later"'])
