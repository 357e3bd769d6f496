"""Behind PgBouncer in transaction mode, where no two statements need meet the same backend."""

import asyncio
import signal
import socket
from dataclasses import replace
from queue import SimpleQueue

import pytest

from retinue import FunctionAgent, LlmAgent, Runner, SessionService, StoreError
from retinue.runner import Scheduler
from retinue.sessions import SharedChanged
from retinue.testing.conformance import CHECKS
from tests.postgres.pooler import NO_POOLER, PgBouncer
from tests.postgres.server import PASSWORD, sql
from tests.postgres.test_faults import batch, held, payer
from tests.postgres.test_processes import successor, take_over
from tests.sessions.tally import survive_kills
from tests.sessions.test_feed import Speller
from tests.sessions.test_upgrade import SAMPLES, SESSIONS, check_backfill

pytestmark = pytest.mark.skipif(bool(NO_POOLER), reason=str(NO_POOLER))

# A deferred trigger runs as its transaction commits, so it sees the setting that counts.
WITNESS = """
CREATE TABLE witnessed (setting text);
CREATE FUNCTION witness() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO witnessed VALUES (current_setting('synchronous_commit'));
    RETURN NULL;
END $$;
""" + "".join(
    f"CREATE CONSTRAINT TRIGGER witness AFTER INSERT OR UPDATE {columns} OR DELETE"
    f" ON retinue.{table} INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION witness();"
    for table, columns in [("sessions", "OF token, cancelled, sent"), ("shared", "")]
)


@pytest.fixture(scope="module")
def pooler(server):
    settings = {"pool_mode": "transaction", "default_pool_size": 3, "server_round_robin": 1}
    with PgBouncer(server, **settings) as pooler:
        yield pooler


@pytest.fixture(scope="module")
def strict(server, pooler):
    """A database for many tests, whose own settings are the worst for the store."""
    url = server.database()
    for setting in "default_transaction_isolation = serializable", "extra_float_digits = -5":
        sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}")
    return pooler.before(url)


@pytest.fixture
def pooled(pooler, url):
    return pooler.before(url)


@pytest.mark.parametrize("check", CHECKS)
async def test_the_store_conforms(check, strict):
    from retinue.sessions.postgres import PostgresStore

    await check(lambda: PostgresStore(strict))


async def test_forty_runs_outlast_the_death_of_the_pooler_and_of_its_backends(
    pooler, pooled, url, open_store
):
    ledgers, arrived, back = [[] for _ in range(40)], asyncio.Semaphore(0), asyncio.Event()
    services = [SessionService(open_store(pooled)) for _ in range(2)]

    async def between():
        arrived.release()
        await back.wait()

    runs = asyncio.gather(
        *(
            Runner(payer(paid, between), session_service=services[number % 2]).run("Pay")
            for number, paid in enumerate(ledgers)
        )
    )
    for _ in ledgers:
        await arrived.acquire()
    pooler.kill()
    back.set()
    await asyncio.to_thread(pooler.start)
    await arrived.acquire()
    others = "datname = current_database() AND pid <> pg_backend_pid()"
    assert sql(url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")

    for result in await runs:
        session = await services[0].get_session(session_id=result.session_id)
        assert (session.status, session.messages) == ("ok", result.messages)
    assert (ledgers, session.state) == ([[0, 1, 2]] * 40, {"user:paid": 40})


async def test_every_write_waits_for_the_disk_and_leaves_no_setting(pooled, url, open_store):
    sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    store = open_store(pooled)
    await store.headers("app")
    sql(url, WITNESS)
    runner = Runner(payer([]), session_service=store)
    await runner.run("Pay", session_id="paid")
    await runner.enqueue("Pay again", session_id="paid")
    header, lease = await held(store)
    await store.flag_cancel(header)
    await store.release(lease)
    await runner.session_service.delete_user("user")
    assert sql(url, "SELECT DISTINCT setting FROM witnessed") == [("on",)]
    left = (
        "SELECT current_setting('synchronous_commit'), count(*) FROM (SELECT FROM pg_settings"
        " WHERE source = 'session' AND name ~ 'isolation|commit|timeout|digits'"
        " AND name <> 'transaction_isolation'"
        " UNION ALL SELECT FROM pg_prepared_statements"
        " UNION ALL SELECT FROM pg_locks WHERE locktype = 'advisory') AS state"
    )
    assert [sql(pooled, left) for _ in range(3)] == [[("off", 0)]] * 3


async def test_a_commit_that_waited_for_a_key_reads_it_afresh(url, pooled, open_store):
    import psycopg

    name = url.rpartition("/")[2]
    sql(url, f"ALTER DATABASE {name} SET default_transaction_isolation = 'repeatable read'")
    store = open_store(pooled)
    _, lease = await held(store)
    await store.append(lease, batch(b"1", key=b"1"))
    with psycopg.connect(url) as rival:
        rival.execute("SELECT FROM retinue.sessions FOR UPDATE")
        rival.execute("UPDATE retinue.shared SET value = '2'")
        late = asyncio.ensure_future(
            store.append(lease, batch(b"2").replace(expect={"app:key": b"1"}))
        )
        async with asyncio.timeout(60):
            while not sql(url, "SELECT 1 FROM pg_locks WHERE NOT granted"):
                await asyncio.sleep(0.01)
    with pytest.raises(SharedChanged):
        await late
    await store.release(lease)


async def test_an_upgrade_is_killed_and_then_many_stores_start_at_once(
    pooled, url, spawn, open_store
):
    sql(url, (SAMPLES / "postgres.sql").read_text(encoding="utf-8"))
    name = url.rpartition("/")[2]
    sql(url, f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    assert spawn("upgrade", pooled, SESSIONS - 1).wait(60) == -signal.SIGKILL
    listings = await asyncio.gather(*(open_store(pooled).headers("app") for _ in range(6)))
    assert listings == [listings[0]] * 6 != [[]] * 6
    await check_backfill(SessionService(open_store(pooled)))


async def test_a_holder_is_judged_by_its_process_id_only_on_its_own_machine(
    pooled, spawn, open_store, tmp_path, monkeypatch
):
    child = spawn("hold", pooled, tmp_path / "ledger")
    assert child.hear() == "ready"
    service = SessionService(open_store(pooled), wait=0)
    assert (await service.get_session(session_id="s")).status == "running"
    with monkeypatch.context() as clone:  # The same boot id, another address, and no such process.
        clone.setattr(socket.socket, "getsockname", lambda _: ("127.0.0.2", 1))
        clone.setattr("retinue.sessions.leases.has_exited", lambda pid: True)
        assert (await open_store(pooled).header("app", "s")).status == "running"
    child.kill()
    child.wait()
    assert await take_over(successor(service, tmp_path / "ledger")) == "held"


async def test_a_follower_elsewhere_gets_every_stored_event_and_one_here_gets_deltas_too(
    pooled, open_store, caplog
):
    async def kinds(feed, until):
        return [event.kind async for event in feed.events(until=until)]

    gate = asyncio.Event()
    runner = Runner(LlmAgent("a", model=Speller("abc", gate)), session_service=open_store(pooled))
    elsewhere = open_store(pooled)
    elsewhere._server.address = replace(elsewhere._server.address, location="another process")
    async with (
        SessionService(elsewhere).follow(session_id="s") as far,
        SessionService(open_store(pooled)).follow(session_id="s") as near,
        asyncio.timeout(60),
    ):
        listening = "SELECT * FROM pg_listening_channels() AS name WHERE name !~ '_.{16}$'"
        assert [sql(pooled, listening) for _ in range(3)] == [[]] * 3
        job = await runner.submit("Spell", session_id="s")
        here, there = asyncio.create_task(kinds(near, job.result())), []
        async for event in far.events():
            there.append(event.kind)
            gate.set()
    assert (await here).count("text_delta") == 3
    assert there == [kind for kind in await here if kind not in ("model_start", "text_delta")]
    assert "text deltas from other processes do not arrive" in caplog.text


async def test_a_scheduler_answers_what_another_store_enqueues(pooled, open_store):
    heard = asyncio.Queue()
    agent = FunctionAgent(lambda ctx: heard.put(ctx.message), name="desk")
    scheduler = Scheduler([Runner(agent, session_service=open_store(pooled))])
    serving = asyncio.create_task(scheduler.run())
    sender = Runner(agent, session_service=open_store(pooled))
    async with asyncio.timeout(60):
        for text in "one", "two":
            await sender.enqueue(text, session_id="s")
            assert await heard.get() == text
    await scheduler.stop()
    await serving


async def test_news_passes_to_a_listener_in_session_mode(server, url, pooled, open_store, caplog):
    heard = SimpleQueue()
    with PgBouncer(server, pool_mode="session") as by_session:
        store = open_store(by_session.before(url))
        async with store.listen("app", "s", heard.put):
            await open_store(pooled).announce("app", "s", b"news")
            assert await asyncio.to_thread(heard.get, timeout=60) == b"news"
        await store.close()
    assert not caplog.records


async def test_a_wrong_url_is_explained_at_once(pooled, open_store):
    for wrong in pooled.replace(PASSWORD, "wrong"), pooled + "_not":
        with pytest.raises(StoreError, match="database, user and password"):
            await open_store(wrong).headers("app")


@pytest.mark.slow
async def test_processes_that_are_killed_at_random_count_exactly(pooled, spawn):
    await survive_kills(SessionService(pooled), lambda *args: spawn("tally", pooled, *args))
