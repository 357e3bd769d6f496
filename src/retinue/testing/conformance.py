"""The checks that every `Store` must pass. They need no particular test runner.

    @pytest.mark.parametrize("check", CHECKS)
    def test_my_store(check):
        asyncio.run(check(lambda: MyStore(URL)))

A check takes a function that opens a store, each time over the same data. It works in apps of its
own, so the data need not be empty. What takes the death of a process is left to your own tests.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from retinue.agents import FunctionAgent
from retinue.kernel import Answer, InvocationContext, StoreError
from retinue.runner import Runner
from retinue.sessions import Batch, Header, Item, Lease, Selection, SharedChanged, Store, UsageTotal
from retinue.sessions.usage import GROUPS, summed

__all__ = ["CHECKS"]

Check = Callable[[Callable[[], Store]], Coroutine[Any, Any, None]]
CHECKS: list[Check] = []


class StorePair:
    """Two stores over the same data, as two processes would have, and an unused app name."""

    def __init__(self, store: Store, other: Store) -> None:
        self.store = store
        self.other = other
        self.app = f"conformance-{os.urandom(8).hex()}"

    def header(self, id: str = "s", **fields: Any) -> Header:
        uid = os.urandom(8).hex()
        usual = Header(app_name=self.app, user_id="ann", id=id, uid=uid, last_update_time=1.5)
        return usual.replace(**fields)

    async def create(self, id: str = "s", *rows: bytes, **fields: Any) -> Header:
        header = self.header(id, **fields)
        expect(await self.store.create(header, rows, {}), True, "An unused id is accepted")
        return header

    async def acquire(self, header: Header, on_cancel: Callable[[], None] = lambda: None) -> Lease:
        lease = await self.store.acquire(header, on_cancel)
        if lease is None:
            raise AssertionError("A free session can be acquired, and this one could not.")
        return lease

    async def rows(self, header: Header, start: int = 0) -> list[bytes] | None:
        rows = await self.other.rows(header, start)
        return None if rows is None else list(rows)

    async def send(self, header: Header, id: str, limit: int = 99, **fields: Any) -> Item | None:
        return await self.other.send(header, Item(id, f'"{id} é"', "d", **fields), limit)

    async def inbox(self, header: Header, after: int = 0, closed: bool = False) -> list[str]:
        return [item.id for item in await self.other.items(header, after, closed=closed)]

    async def due(self, *agents: str, limit: int = 99) -> list[str]:
        return [header.id for header in await self.other.due(self.app, agents, limit)]

    async def ids(self, **options: Any) -> list[str]:
        return [header.id for header in await self.other.headers(self.app, **options)]

    async def having(self, *terms: str, **options: Any) -> list[str]:
        return await self.ids(selection=Selection(terms=terms), **options)


def check(body: Callable[[StorePair], Awaitable[None]]) -> Check:
    async def run(open_store: Callable[[], Store]) -> None:
        pair = StorePair(open_store(), open_store())
        try:
            async with asyncio.timeout(60):
                await body(pair)
        finally:
            await pair.store.close()
            await pair.other.close()

    run.__name__ = run.__qualname__ = body.__name__
    CHECKS.append(run)
    return run


def expect(actual: object, expected: object, rule: str) -> None:
    if actual != expected:
        raise AssertionError(f"{rule}: expected {expected!r:.300}, got {actual!r:.300}.")


async def expect_refusal(
    write: Awaitable[object], rule: str, error: type[Exception] = StoreError
) -> None:
    try:
        await write
    except error:
        return
    raise AssertionError(f"{rule}: expected a {error.__name__}, and none was raised.")


def batch(*rows: bytes, status: str = "running", run_id: str = "r1", **fields: Any) -> Batch:
    return Batch(rows, status, run_id, 2.5, **fields)


@check
async def a_session_reads_back_as_it_was_created(t: StorePair) -> None:
    expect(t.other.location, t.store.location, "Stores over the same data have one location")
    expect(await t.other.header(t.app, "s"), None, "An unknown session has no header")
    rows = [b"{}", '{"text":"ação 🙂 \u2028 \\n \\u0000 \'"}'.encode(), b'"%s"' % (b"x" * 2**21)]
    header = await t.create("s", *rows, status="paused", run_id="r1")
    expect(await t.other.header(t.app, "s"), header, "The header is kept")
    expect(await t.rows(header), rows, "Rows are kept byte for byte")
    expect(await t.rows(await t.create("empty")), [], "A session may have no rows")


@check
async def an_id_is_taken_once_in_its_app(t: StorePair) -> None:
    first = await t.create("s", b"1")
    again = t.header("s", user_id="bob")
    expect(await t.other.create(again, [b"2"], {"app:k": b"2"}), False, "A taken id is refused")
    expect(await t.other.header(t.app, "s"), first, "A refused create leaves the header")
    expect(await t.rows(first), [b"1"], "A refused create leaves the rows")
    expect(dict(await t.other.shared(t.app, "bob")), {}, "A refused create publishes nothing")
    await t.create("S")
    await t.create("s", app_name=t.app.upper())
    racing = [store.create(t.header("raced"), [], {}) for store in [t.store, t.other] * 5]
    expect(sum(await asyncio.gather(*racing)), 1, "One of several racing creates wins")


@check
async def rows_are_read_in_order_from_any_start(t: StorePair) -> None:
    rows = [b"%d" % number for number in range(12)]
    header = await t.create("s", *rows[:2])
    await t.create("neighbour", b"-1")
    lease = await t.acquire(header)
    for part in rows[2:3], [], rows[3:8], rows[8:]:
        await t.store.append(lease, batch(*part, sync=len(part) == 5))
    for start in range(len(rows) + 1):
        expect(await t.rows(header, start), rows[start:], f"Rows from {start} on, while held")
    await t.store.release(lease)


@check
async def a_commit_updates_the_header(t: StorePair) -> None:
    header = await t.create()
    lease = await t.acquire(header)
    await t.store.append(lease, batch(b"1"))
    running = header.replace(status="running", run_id="r1", last_update_time=2.5)
    expect(await t.other.header(t.app, "s"), running, "A commit sets status, run and time")
    await t.store.release(lease)
    crashed = running.replace(status="crashed")
    expect(await t.other.header(t.app, "s"), crashed, "Running with no holder is crashed")
    listed = await t.other.headers(t.app, statuses=["running"])
    expect(listed, [crashed], "Asking for running sessions gives crashed ones too")
    lease = await t.acquire(header)
    expect(lease.header, running, "A lease has the current header")
    expect(lease.count in (None, 1), True, "A lease has the current count of rows, or none")
    await t.store.release(lease)


@check
async def listings_sort_by_code_point_and_page(t: StorePair) -> None:
    ids = ["%", "10", "9", "B", "_", "a", "a b", "é", "\uff5e", "🙂"]
    for number, id in reversed(list(enumerate(ids))):
        status = "paused" if number % 3 else "ok"
        await t.create(id, user_id="bob" if number % 2 else "ann", status=status)
    await t.create("elsewhere", app_name=t.app + "2")
    expect(await t.ids(), ids, "An app's sessions sort by code point")
    expect(await t.ids(after="9", limit=3), ids[3:6], "A page starts above `after`")
    expect(await t.ids(limit=0), [], "A limit of 0 gives nothing")
    expect(await t.ids(user_id="bob"), ids[1::2], "A listing can be of one user")
    expect(await t.ids(user_id="Bob"), [], "User ids are case-sensitive")
    expect(await t.ids(statuses=["ok", "new"]), ids[::3], "A listing can be by status")
    expect(await t.ids(statuses=[]), [], "No statuses select nothing")
    found = await t.ids(user_id="ann", statuses=["paused"], after="9", limit=1)
    expect(found, ["_"], "The limit applies after every filter")


@check
async def shared_keys_belong_to_their_app_or_user(t: StorePair) -> None:
    header = t.header()
    await t.store.create(header, [], {"app:a": b"1", "user:u": b'"x"', "user:old": b"null"})
    lease = await t.acquire(header)
    changes = {"app:a": b"[2]", "user:old": None, "app:never": None}
    await t.store.append(lease, batch(b"1", publish=changes))
    await t.store.delete(lease)
    await t.store.release(lease)
    own = {"app:a": b"[2]", "user:u": b'"x"'}
    expect(dict(await t.other.shared(t.app, "ann")), own, "Shared keys outlast their session")
    expect(dict(await t.other.shared(t.app, "bob")), {"app:a": b"[2]"}, "user: keys are private")
    expect(dict(await t.other.shared(t.app + "2", "ann")), {}, "Apps share nothing")


@check
async def a_commit_is_stored_only_if_shared_keys_are_as_it_expects(t: StorePair) -> None:
    header, before = t.header(), {"app:a": b"1", "user:u": b"null"}
    await t.store.create(header, [b"0"], before)
    lease = await t.acquire(header)
    whole = batch(b"1", publish={"app:a": None, "app:b": b"2"}, rewrite={0: b"9"}, last=True)
    for wrong in {"app:a": b"1.0"}, {"user:u": None}, {"app:a": b"1", "user:absent": b"null"}:
        refused = t.store.append(lease, whole.replace(expect=wrong))
        await expect_refusal(refused, f"A commit that expects {wrong} is refused", SharedChanged)
    expect(await t.other.header(t.app, "s"), header, "A refused commit leaves the header")
    expect(await t.rows(header), [b"0"], "A refused commit leaves the rows")
    expect(dict(await t.other.shared(t.app, "ann")), before, "A refused commit publishes nothing")
    expect(await t.other.acquire(header, lambda: None), None, "A refused commit keeps the lease")
    await t.store.append(lease, whole.replace(expect=before | {"app:b": None}))
    await t.store.release(lease)
    after = {"app:b": b"2", "user:u": b"null"}
    expect(dict(await t.other.shared(t.app, "ann")), after, "A commit that is right is stored")


@check
async def racing_writers_that_expect_what_they_read_lose_no_write(t: StorePair) -> None:
    async def count(store: Store, header: Header, keys: list[str]) -> None:
        lease = await store.acquire(header, lambda: None)
        assert lease is not None
        for number in range(5):
            while True:
                shared = await store.shared(t.app, "ann")
                old = {key: shared.get(key) for key in keys}
                new = {key: b"%d" % (int(value or 0) + 1) for key, value in old.items()}
                with suppress(SharedChanged):
                    await store.append(lease, batch(*[b"1"][: number % 2], expect=old, publish=new))
                    break
        await store.release(lease)
        expect(await t.rows(header), [b"1", b"1"], "Each commit is stored once")

    keys = ["app:a", "user:b", "app:c"]
    headers = [await t.create(f"s{number}") for number in range(6)]
    await asyncio.gather(
        *(count(t.store, header, keys) for header in headers[:3]),
        *(count(t.other, header, keys[::-1]) for header in headers[3:]),
    )
    expect(dict(await t.other.shared(t.app, "ann")), dict.fromkeys(keys, b"30"), "No write is lost")


@check
async def a_commit_rewrites_earlier_rows(t: StorePair) -> None:
    rows = [b"%d" % number for number in range(8)]
    header, neighbour = await t.create("s", *rows[:3]), await t.create("neighbour", *rows)
    lease = await t.acquire(header)
    for part in rows[3:4], rows[4:6], rows[6:]:
        await t.store.append(lease, batch(*part))
    for number in -1, 8:
        beyond = t.store.append(lease, batch(b"8", rewrite={1: b"{}", number: b"{}"}))
        await expect_refusal(beyond, "Only a stored row can be rewritten")
    rewrite = {7: b'"longer than it was"', 0: b"{}", 2: b"[]", 3: b"null"}
    await t.store.append(lease, batch(b"8", rewrite=rewrite))
    await t.store.append(lease, batch(rewrite={8: b"true"}, last=True))
    await t.store.release(lease)
    now = [rewrite.get(number, row) for number, row in enumerate(rows)] + [b"true"]
    for start in range(len(now)):
        expect(await t.rows(header, start), now[start:], f"Rewritten rows from {start} on")
    expect(await t.rows(neighbour), rows, "Another session's rows stay")


@check
async def the_copies_of_a_run_are_found_until_they_are_deleted(t: StorePair) -> None:
    run = f"{t.app} run"
    first, copy = await t.create("first"), t.header("copy", app_name=t.app + "2", user_id="bob")
    lease = await t.acquire(first)
    await t.store.append(lease, batch(b"1", status="ok", runs=[run, f"{run} 2"]))
    await t.store.create(copy, [b"1"], {}, [run])
    found = sorted(header.uid for header in await t.other.copies(run))
    expect(found, sorted([first.uid, copy.uid]), "A run is found in every app")
    await t.store.delete(lease)
    await t.store.release(lease)
    await t.create("successor")
    expect(await t.other.copies(run), [copy], "A deleted session is no copy")
    expect(await t.other.copies(f"{run} 2"), [], "A run goes with its last copy")


@check
async def one_session_at_a_time_has_a_claim(t: StorePair) -> None:
    stores, claim = [t.store, t.other] * 3, f"{t.app} claim"
    headers = [t.header(app_name=f"{t.app} {number}") for number in range(6)]
    racing = [s.create(h, [], {}, (), claim) for s, h in zip(stores, headers, strict=True)]
    won = await asyncio.gather(*racing)
    expect(sum(won), 1, "One of several racing claims wins")
    lease = await t.acquire(headers[won.index(True)])
    await t.store.delete(lease)
    await t.store.release(lease)
    expect(await t.other.create(t.header(), [], {}, (), claim), True, "Deleting frees the claim")


@check
async def usage_outlasts_its_session_and_forgets_a_deleted_user(t: StorePair) -> None:
    async def totals(since: float = 0, app_name: str = t.app) -> list[UsageTotal]:
        return summed(await t.other.usage(app_name, since), GROUPS)

    early, late = (
        UsageTotal("ann", "a", "m", 1, 2, 3, 4, 5, 6, 0.5, 7, 8),
        UsageTotal("ann", "b", ""),
    )
    bobs = early.replace(user="bob")
    for usage, time in ([early, early], 2.5), ([late], 3.25), ([bobs], 1.0):
        header = t.header(user_id=str(usage[0].user))
        await t.store.create(header, [], {"user:u": b"1", "app:a": b"2"})
        lease = await t.acquire(header)
        refused = t.store.append(lease, batch(b"1", usage=usage, expect={"app:a": None}))
        await expect_refusal(refused, "A commit that expects another value is refused")
        await t.store.append(lease, batch(b"1", usage=usage).replace(time=time))
        await t.store.delete(lease)
        await t.store.release(lease)
    twice = UsageTotal("ann", "a", "m", 2, 4, 6, 8, 10, 12, 1.0, 14, 16)
    expect(await totals(), [twice, late, bobs], "Usage is that of the stored commits")
    expect(await totals(3.25), [late], "Usage is counted from a time on")
    await t.store.delete_user(t.app + "2", "bob")
    await t.store.delete_user(t.app, "ann")
    await t.store.purge()
    nameless = [twice.replace(user=""), late.replace(user=""), bobs]
    expect(await totals(), nameless, "A deleted user's usage has no user")
    expect(await totals(0, t.app + "2"), [], "Apps share no usage")
    expect(dict(await t.other.shared(t.app, "ann")), {"app:a": b"2"}, "A deleted user has no keys")
    expect(len(await t.other.shared(t.app, "bob")), 2, "Other users keep their keys")


@check
async def a_session_has_one_holder(t: StorePair) -> None:
    header, neighbour = await t.create(), await t.create("neighbour")
    stores = [t.store, t.other] * 5
    leases = await asyncio.gather(*(store.acquire(header, lambda: None) for store in stores))
    won = [(store, lease) for store, lease in zip(stores, leases, strict=True) if lease]
    expect(len(won), 1, "One of several racing writers gets the lease")
    await t.store.release(await t.acquire(neighbour))
    store, first = won[0]
    await store.release(first)
    second = await t.acquire(header)
    expect(second.fence > first.fence, True, "The fence grows with each lease")
    await t.store.release(second)


@check
async def a_former_holder_can_do_nothing(t: StorePair) -> None:
    header = await t.create()
    old = await t.acquire(header)
    await t.store.release(old)
    late = batch(b"1", publish={"app:k": b"1"})
    await expect_refusal(t.store.append(old, late), "A released lease cannot append")
    new = await t.acquire(header)
    await expect_refusal(t.store.append(old, late), "A replaced lease cannot append")
    await expect_refusal(t.store.delete(old), "A replaced lease cannot delete")
    await t.store.release(old)
    expect(await t.other.acquire(header, lambda: None), None, "A stale release frees nothing")
    expect(await t.other.header(t.app, "s"), header, "A refused commit leaves the header")
    expect(dict(await t.other.shared(t.app, "ann")), {}, "A refused commit publishes nothing")
    await t.store.append(new, batch(b"2"))
    expect(await t.rows(header), [b"2"], "Only the holder's rows are stored")
    await t.store.release(new)


@check
async def a_reused_id_is_another_session(t: StorePair) -> None:
    old = await t.create("s", b"1", b"2")
    lease = await t.acquire(old)
    await t.store.delete(lease)
    expect(await t.other.header(t.app, "s"), None, "A deleted session has no header")
    expect(await t.ids(), [], "A deleted session is not listed")
    new = await t.create("s", b"3")
    expect(await t.rows(old), None, "A deleted session has no rows")
    expect(await t.other.acquire(old, lambda: None), None, "A deleted session cannot be acquired")
    current = await t.acquire(new)
    await expect_refusal(t.store.append(lease, batch(b"4")), "An old lease cannot write the new")
    await t.store.release(lease)
    expect(await t.other.acquire(new, lambda: None), None, "An old lease cannot free the new")
    expect(await t.rows(new), [b"3"], "A new session inherits no rows")
    await t.store.release(current)


@check
async def a_cancel_reaches_only_the_holder_of_that_run(t: StorePair) -> None:
    told = {name: threading.Event() for name in ("other run", "later holder", "meant")}
    headers = [await t.create(name, status="paused", run_id="r1") for name in told]
    await t.other.flag_cancel(headers[1])
    leases = [await t.acquire(header, told[header.id].set) for header in headers]
    await t.other.flag_cancel(headers[0].replace(run_id="r0"))
    await t.other.flag_cancel(headers[2])
    await asyncio.to_thread(told["meant"].wait, 10)
    await asyncio.sleep(0.2)
    expect([name for name in told if told[name].is_set()], ["meant"], "The holders that were told")
    await t.store.append(leases[2], batch(b"1", status="cancelled"))
    for lease in leases:
        await t.store.release(lease)


@check
async def items_keep_their_order_and_each_id_is_taken_once(t: StorePair) -> None:
    header, before = await t.create(), await t.store.now()
    lease = await t.acquire(header)
    first = await t.send(header, "b", agent="desk", not_before=7.5)
    time = first.time if first else 0
    expect(first, Item("b", '"b é"', "d", "desk", 7.5, 1, time), "An item is sent with no lease")
    expect(before <= time <= await t.store.now(), True, "An item has the store's time")
    again = await t.store.send(header, Item("b", "2", "other"), 99)
    expect(again, first, "A taken id gives the earlier item")
    await asyncio.gather(*[t.send(header, id, limit=3) for id in "aaaacdef"])
    numbers = [item.number for item in await t.store.items(header)]
    expect(numbers, [1, 2, 3], "Racing senders number their items, and keep to the limit")
    expect(len(await t.inbox(header, 2)), 1, "Items are read from any number")
    expect(await t.send(header, "z", limit=3), None, "A full inbox takes nothing")
    expect(await t.send(header, "b", limit=3), first, "A full inbox still knows its ids")
    expect(await t.other.item(header, "z"), None, "An unknown id has no item")
    expect(await t.store.delete(lease, unless_sent_to=True), False, "A new item spares a session")
    expect(await t.store.delete(lease), True, "A session is deleted with its items")
    await t.store.release(lease)
    expect(await t.send(header, "b"), None, "A deleted session takes no item")
    expect(await t.inbox(await t.create(), closed=True), [], "A new session inherits no items")


@check
async def an_item_is_closed_with_its_commit_and_keeps_its_id(t: StorePair) -> None:
    header = t.header()
    given = [Item("a", "", "d", "", 0.0, 1, 1.5, '"was"'), Item("b", "2", "d", "x", 0.0, 2, 1.5)]
    await t.store.create(header, [], {}, items=given)
    expect(await t.other.items(header, closed=True), given, "A session is created with items")
    lease = await t.acquire(header)
    expect((lease.sent, lease.unclosed), (2, 1), "A lease counts the items")
    refused = batch(b"1", seen=2, close={"b": '"no"'}, expect={"app:k": b"1"})
    await expect_refusal(t.store.append(lease, refused), "The batch is refused", SharedChanged)
    expect(await t.inbox(header), ["b"], "A refused batch closes nothing")
    missed = await t.store.append(lease, batch(seen=2, close={"b": '"é"'}))
    expect((missed, await t.inbox(header)), (False, []), "A batch with no rows closes an item")
    closed = given[1].replace(data="", outcome='"é"')
    expect(await t.send(header, "b"), closed, "A closed item has its outcome and not its data")
    await t.send(header, "c", limit=1)
    expect(await t.store.append(lease, batch(b"1", seen=2)), True, "A commit tells of a new item")
    await t.store.release(lease)
    lease = await t.acquire(header)
    expect((lease.sent, lease.unclosed), (3, 1), "Closed items do not count as open")
    await t.store.release(lease)


@check
async def a_session_is_due_by_its_items_and_its_last_commit(t: StorePair) -> None:
    async def commit(header: Header, **fields: Any) -> None:
        lease = await t.acquire(header)
        await t.store.append(lease, batch(**fields))
        expect(header.id in await t.due("a", "b"), False, "A held session is not due")
        await t.store.release(lease)

    now = await t.store.now()
    timer, later, crashed, sent, _ = [await t.create(id) for id in "tlcsi"]
    await commit(timer, status="waiting", due=now - 5, due_for="a")
    await commit(later, status="waiting", due=now + 999, due_for="a")
    await commit(crashed, due=0.0, due_for="b")
    await t.send(sent, "m", agent="a")
    expect(await t.due("a", "b"), ["c", "t", "s"], "The longest due comes first")
    expect(await t.due("a", "b", limit=2), ["c", "t"], "The list has a limit")
    expect(await t.due("a"), ["t", "s"], "A session is due for its agent")
    expect((await t.other.due(t.app, ["b"], 9))[0].status, "crashed", "Headers are as listed")
    expect(await t.other.due(t.app.upper(), ["a"], 9), [], "A session is due in its app")
    await t.send(later, "m", not_before=now + 99)
    found = await t.other.header(t.app, "l")
    expect(found and (found.due, found.due_for), (now + 99, "a"), "An item brings the time forward")
    await t.send(later, "n", agent="b")
    expect(await t.due("other"), ["l"], "With work for two agents, anyone may look")
    await commit(later, status="waiting", seen=1, due=now + 999, due_for="a")
    expect(await t.due("other"), ["l"], "An item that the writer has not seen stays due")
    await commit(later, status="waiting", seen=2, due_for="a")
    expect(await t.due("a"), ["t", "s"], "An item that the writer has seen may wait")


@check
async def news_reaches_those_who_listen_to_its_session_in_order(t: StorePair) -> None:
    news = [b"1", b"1", '"ação 🙂 \\u0000"'.encode(), b'"%s"' % ("é" * 50_000).encode(), b"2"]
    near, far, others = (SimpleQueue[bytes]() for _ in range(3))

    async def heard(queue: SimpleQueue[bytes], count: int) -> list[bytes]:
        while queue.qsize() < count:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        return [queue.get() for _ in range(queue.qsize())]

    async with t.other.listen(t.app, "S", others.put), t.other.listen(t.app + "2", "s", others.put):
        async with t.store.listen(t.app, "s", near.put), t.other.listen(t.app, "s", far.put):
            for each in news:
                await t.store.announce(t.app, "s", each)
            expect(await heard(near, len(news)), news, "A store hears its own news, once")
            expect(await heard(far, len(news)), news, "Another store hears it whole and in order")
        await t.store.announce(t.app, "s", b"3")
        await t.store.announce(t.app, "S", b"4")
        expect(await heard(others, 1), [b"4"], "News reaches no other session's listeners")
    expect(near.qsize() + far.qsize(), 0, "A listener that has left hears nothing")


@check
async def a_session_is_found_by_its_terms_until_they_are_erased(t: StorePair) -> None:
    first, second = t.header("a"), t.header("b", user_id="bob", status="ok")
    await t.store.create(first, [], {}, terms={"red", "null", "東京"})
    await t.store.create(second, [], {}, terms={"red", "redder", "007"})
    await t.store.create(t.header("c", app_name=t.app + "2"), [], {}, terms={"red"})
    expect(await t.having("red"), ["a", "b"], "A term finds the app's sessions, by id")
    expect(await t.having("red", "null", "東京"), ["a"], "A session must have every term")
    expect([await t.having(term) for term in ("re", "7")], [[], []], "Terms are compared whole")
    expect(await t.having("redder", limit=1), ["b"], "The limit counts the matches")
    for more in {"user_id": "bob"}, {"statuses": ["ok"]}, {"after": "a"}:
        expect(await t.having("red", **more), ["b"], "Terms narrow the other filters")
    lease = await t.acquire(first)
    refused = batch(b"1", terms={"no"}, reindex=True, expect={"app:k": b"1"})
    await expect_refusal(t.store.append(lease, refused), "The batch is refused", SharedChanged)
    expect(await t.having("no"), [], "A refused batch adds no term")
    await t.store.append(lease, batch(b"1", terms={"red", "blue"}))
    expect(await t.having("blue", "東京"), ["a"], "A batch adds to the terms")
    await t.store.append(lease, batch(b"2", terms={"green"}, reindex=True))
    found = [await t.having(term) for term in ("red", "blue", "green")]
    expect(found, [["b"], [], ["a"]], "With reindex, a batch replaces its session's terms")
    await t.store.delete(lease)
    await t.store.release(lease)
    await t.create("a")
    expect(await t.having("green"), [], "A session is deleted with its terms")


@check
async def sessions_that_may_await_a_decision_are_selected(t: StorePair) -> None:
    await t.create("a", status="paused")
    for id, status, pending in ("b", "failed", True), ("c", "running", False):
        lease = await t.acquire(await t.create(id))
        await t.store.append(lease, batch(b"1", status=status, pending=pending))
        await t.store.release(lease)
    found = await t.ids(selection=Selection(pending=True))
    expect(found, ["a", "b", "c"], "A session that is pending, running or imported is selected")


@check
async def sessions_are_selected_and_sorted_by_time(t: StorePair) -> None:
    times = {"a": 1.5, "b": 0.5, "c": 2.0}
    headers = [await t.create(id, last_update_time=time) for id, time in times.items()]
    within, newest = Selection(since=1.5, until=2.0), Selection(newest_first=True)
    expect(await t.ids(selection=within), ["a"], "A span has its start and not its end")
    expect(await t.ids(selection=newest, limit=2), ["c", "a"], "The limit keeps the newest")
    lease = await t.acquire(headers[1])
    await t.store.append(lease, batch(b"1", status="ok"))
    await t.store.release(lease)
    await t.send(headers[0], "m")
    found = await t.ids(selection=newest, user_id="ann")
    expect(found, ["a", "b", "c"], "A commit or an item makes a session the newest")


@check
async def any_name_and_key_is_kept(t: StorePair) -> None:
    def longest() -> str:  # Four bytes a character, which do not compress.
        return "".join(chr(0x20000 + int.from_bytes(os.urandom(2)) % 40_000) for _ in range(256))

    header = t.header(longest(), app_name=longest(), user_id=longest())
    keys = {"app:\0": b"1", "app:'%s\\": b"2", "user:" + longest() + longest(): b"3"}
    expect(await t.store.create(header, [], keys), True, "Names may have 256 characters")
    found = await t.other.headers(header.app_name, user_id=header.user_id)
    expect(found, [header], "Long names are kept")
    found = await t.other.headers(header.app_name, user_id=header.user_id[:-1] + "x")
    expect(found, [], "Long names are compared whole")
    expect(dict(await t.other.shared(header.app_name, header.user_id)), keys, "Any key is kept")


@check
async def a_store_serves_many_threads_and_loops(t: StorePair) -> None:
    header = await t.create()

    async def add(store: Store) -> None:
        for _ in range(10):
            while (lease := await store.acquire(header, lambda: None)) is None:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            await store.append(lease, batch(b"%d" % len(await store.rows(header) or ())))
            await store.release(lease)

    stores = [t.store, t.other] * 2
    await asyncio.gather(*(asyncio.to_thread(asyncio.run, add(store)) for store in stores))
    expect(await t.rows(header), [b"%d" % n for n in range(40)], "Each writer saw all before it")


@check
async def a_closed_store_opens_again(t: StorePair) -> None:
    header = await t.create("s", b"1")
    await t.store.close()
    await t.store.close()
    expect(await t.store.header(t.app, "s"), header, "A store works after close")


@check
async def a_run_paused_through_one_store_resumes_through_another(t: StorePair) -> None:
    paid: list[int] = []

    async def refund(ctx: InvocationContext) -> str:
        await ctx.step("pay", paid.append, 5)
        ctx.state["user:note"] = await ctx.ask("Any note?")
        return "done"

    agent = FunctionAgent(refund)
    first, second = (Runner(agent, app_name=t.app, session_service=s) for s in (t.store, t.other))
    paused = await first.run("Refund", session_id="s")
    inbox = await second.session_service.list_pending(app_name=t.app)
    expect([session.pending for session in inbox], [paused.pending], "The inbox shows the pause")
    result = await second.resume("s", {paused.pending[0].id: Answer("thanks")})
    expect((result.text, paid), ("done", [5]), "The run ends, and its step ran once")
    fresh = await first.session_service.create_session(app_name=t.app)
    expect(fresh.state, {"user:note": "thanks"}, "The run's user: keys were published")
