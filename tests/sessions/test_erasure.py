"""What is deleted leaves no byte behind."""

import asyncio
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import timedelta

import pytest

from retinue import FunctionAgent, Runner, SessionBusy, SessionService, StoreError, UsageError
from retinue.sessions import Batch
from retinue.sessions.names import new_header
from retinue.sessions.sqlite import file
from tests.sessions.agents import Gate, asker, counter


def on_disk(path):
    """The bytes of all the store's files. Reading them in this process would drop its locks."""
    code = "import sys; sys.stdout.buffer.writelines(open(n, 'rb').read() for n in sys.argv[1:])"
    return subprocess.check_output([sys.executable, "-c", code, *path.parent.glob("desk.db*")])


async def test_interleaved_sessions_leave_no_copies_in_each_others_pages(stored, path):
    """Had SQLite moved their text between pages, about one session in 200 would leave some."""
    store, rng, live, gone = stored.store, random.Random(1), {}, set()

    def text(number):
        return b"<%d>" % number * rng.choice([3, 10, 30, 100, 300, 1000])

    async def begin(number):
        header = new_header("app", f"[{number}]" * 12, None)
        await store.create(header, [text(number)], {"user:note": text(number)})
        live[number] = await store.acquire(header, lambda: None)

    async def end(number):
        lease = live.pop(number)
        await store.delete(lease)
        await store.delete_user("app", lease.header.user_id)
        await store.release(lease)
        gone.add(number)

    for first in range(0, 1000, 100):
        await asyncio.gather(*map(begin, range(first, first + 100)))
        writes = [(live[n], [text(n)]) for n in rng.choices(list(live), k=700)]
        await asyncio.gather(*(store.append(at, Batch(rows, "ok", "r", 0)) for at, rows in writes))
        await asyncio.gather(*map(end, rng.sample(list(live), 70)))
    await store.purge()
    for text_or_name in rb"<(\d+)><\1>", rb"\[(\d+)]\[\1]":
        assert {int(number) for number in re.findall(text_or_name, on_disk(path))} == set(live)
    await asyncio.gather(*map(store.release, live.values()))


async def test_a_rewritten_row_and_a_replaced_value_are_gone_at_once(stored, path):
    store, header = stored.store, new_header("app", "user", "s")
    await store.create(header, [b'"kept"', b'"old row"'], {"user:k": b'"old value"'})
    lease = await store.acquire(header, lambda: None)
    assert b"old row" in on_disk(path)
    await store.append(lease, Batch([], "ok", "r", 0, {"user:k": b"1"}, rewrite={1: b"1"}))
    assert re.findall(rb"kept|old row|old value", on_disk(path)) == [b"kept"]
    await store.release(lease)


async def test_the_space_of_what_is_erased_is_used_again(stored, path):
    store, header = stored.store, new_header("app", "user", "s")
    await store.create(header, [], {})
    lease = await store.acquire(header, lambda: None)
    for size in range(100, 30_000, 100):
        await store.append(lease, Batch([], "ok", "r", 0, {"app:growing": b"1" * size}))
    await store.release(lease)
    await stored.close()
    assert path.stat().st_size < 20 * size


async def test_a_reader_that_stays_delays_the_erasure_and_no_writer(stored, path, monkeypatch):
    await stored.create_session(session_id="s", state={"card": "4111-secret"})
    with closing(sqlite3.connect(path)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM batches").fetchall()
        monkeypatch.setattr(file, "PATIENCE", 0.05)
        with pytest.raises(StoreError, match=r"copies remain.*delete again"):
            await stored.delete_session(session_id="s")
        monkeypatch.undo()
        again = asyncio.create_task(stored.delete_session(session_id="s"))
        await stored.create_session(session_id="other")
        assert not again.done()
        reader.execute("COMMIT")
        await again
        assert b"4111-secret" not in on_disk(path)


async def test_deleting_beside_other_processes_that_read_and_write(stored, path, spawn):
    others = [spawn("count", path, 60) for _ in range(2)]
    for other in others:
        other.hear()
        other.go()
    for number in range(5):
        await stored.create_session(session_id="secret", state={"card": f"4111-{number}-secret"})
        await stored.delete_session(session_id="secret")
        assert b"4111-" not in on_disk(path)
    assert max(max(other.last_word()) for other in others) == 120


async def test_a_user_is_erased_from_one_app_and_nobody_else_is(service, path):
    runner, other_app = (
        Runner(counter, app_name=app, session_service=service) for app in ("app", "b")
    )
    for session_id in "st":
        state = {"user:passport": "X1234567", "app:motd": "Hi"}
        await runner.run("I am X1234567", user_id="ann", session_id=session_id, state=state)
    await runner.run("Hi", user_id="bob", session_id="bob's", state={"user:tier": "tin"})
    await other_app.run("Hi", user_id="ann", session_id="s", state={"user:tier": "gold"})
    await Runner(asker, session_service=service).run("X1234567?", user_id="ann", session_id="t")
    assert await service.delete_user("ann") == ["s", "t"]
    assert b"X1234567" not in on_disk(path)
    assert [header.id for header in await service.list_sessions()] == ["bob's"]
    for names, state in [
        ({"user_id": "ann"}, {"app:motd": "Hi"}),
        ({"user_id": "bob"}, {"app:motd": "Hi", "user:tier": "tin"}),
        ({"user_id": "ann", "app_name": "b"}, {"user:tier": "gold"}),
    ]:
        assert (await service.create_session(**names)).state == state
    assert await service.delete_user("nobody") == []
    for nobody in "", None:
        with pytest.raises(UsageError, match="cannot be a user_id"):
            await service.delete_user(nobody)


async def test_a_run_under_way_leaves_no_key_behind_its_deleted_user(service):
    gate = Gate()

    @FunctionAgent
    async def late(ctx):
        await gate.run(ctx)
        ctx.state["user:passport"] = "X1234567"

    job = await Runner(late, session_service=service).submit("Go", session_id="s")
    await gate.reached.wait()
    with pytest.raises(SessionBusy):
        await SessionService(service.store, wait=0).delete_user("user")
    deleting = asyncio.create_task(service.delete_user("user"))
    gate.opened.set()
    assert ((await job.result()).status, await deleting) == ("ok", ["s"])
    assert (await service.create_session()).state == {}


@pytest.mark.parametrize("how", ["interrupted", "cancelled"])
async def test_pruning_spares_a_stopped_run_only_while_it_awaits_a_decision(service, path, how):
    for session_id in "doubt", "idle":
        gate = Gate()

        async def idle(ctx, gate=gate):
            await gate.wait()

        agent = gate.agent if session_id == "doubt" else FunctionAgent(idle)
        runner = Runner(agent, session_service=service)
        job = await runner.submit(f"The {session_id} one", session_id=session_id)
        await gate.reached.wait()
        await (job.stop() if how == "interrupted" else runner.cancel(session_id))
    await Runner(counter, session_service=service).run("Add", session_id="ok")
    assert [(each.id, each.status) for each in await service.list_pending()] == [("doubt", how)]
    assert await service.prune_sessions(older_than=timedelta(0)) == ["idle", "ok"]
    assert b"The idle one" not in on_disk(path)


async def test_a_rewrite_does_not_give_a_damaged_commit_a_new_checksum(stored, path):
    store, header = stored.store, new_header("app", "user", "s")
    await store.create(header, [b'"kept"', b'"old row"'], {})
    lease = await store.acquire(header, lambda: None)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE slots SET data = CAST(replace(data, 'kept', 'lost') AS BLOB)")
    with pytest.raises(StoreError, match="checksum"):
        await store.append(lease, Batch([], "ok", "r", 0, rewrite={1: b"1"}))
    await store.release(lease)
