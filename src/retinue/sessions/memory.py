"""The default store. It lasts as long as the process."""

from __future__ import annotations

import threading
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from heapq import merge
from itertools import islice, takewhile
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from retinue._util.checks import check_count
from retinue.kernel import clock
from retinue.sessions.store import (
    ERASABLE,
    EVERY,
    FINAL,
    Batch,
    Header,
    Item,
    Lease,
    Selection,
    Store,
    after_send,
    changed,
    check_rewrite,
    due_after,
    lost,
    owner,
)
from retinue.sessions.usage import UsageTotal, usage_in


class StoredSession(Struct, gc=False):
    header: Header
    rows: list[Any]
    runs: list[str]
    claim: str | None
    pending: bool
    items: dict[str, Item]
    open: dict[str, Item]
    unindexed: list[Collection[str]]  # The terms of commits, until a search merges them.
    terms: frozenset[str] = frozenset()
    uncounted: list[tuple[float, int, int]] = []  # The time and rows of commits, for `_count`.
    fence: int = 0
    on_cancel: Callable[[], None] | None = None  # Set while the session is held.

    def has_terms(self, terms: Collection[str]) -> bool:
        if self.unindexed:
            self.terms, self.unindexed = self.terms.union(*self.unindexed), []
        return self.terms.issuperset(terms)

    def shown(self) -> Header:
        crashed = self.header.status == "running" and self.on_cancel is None
        return self.header.replace(status="crashed") if crashed else self.header


class MemoryStore(Store):
    """With `max_sessions`, a new session beyond that many erases the longest unused one.

    Its usage goes with it. One that is held, has something due, awaits a decision or has crashed
    is never erased.
    """

    in_process = True

    def __init__(self, *, max_sessions: int | None = None) -> None:
        check_count("max_sessions", max_sessions, optional=True)
        self.durable = type(self) is not MemoryStore  # A subclass may keep its commits somewhere.
        self._max_sessions = max_sessions
        self._idle: OrderedDict[str, Header] = OrderedDict()  # By uid, longest unused first.
        self.location = f"memory {id(self)}"
        self._apps: dict[str, dict[str, StoredSession]] = {}
        self._entries: dict[str, StoredSession] = {}  # By uid.
        self._shared: dict[tuple[str, str], dict[str, bytes]] = {}
        self._usage: dict[tuple[str, str], list[tuple[float, UsageTotal]]] = {}  # By app and uid.
        # Sorted, by app and agent. A session that is held is left out until it is released.
        self._due: dict[tuple[str, str], list[tuple[float, str]]] = {}
        self._lock = threading.Lock()

    async def create(
        self,
        header: Header,
        rows: Sequence[Any],
        publish: Mapping[str, bytes | None],
        runs: Sequence[str] = (),
        claim: str | None = None,
        items: Sequence[Item] = (),
        terms: Collection[str] = (),
    ) -> bool:
        with self._lock:
            sessions = self._apps.setdefault(header.app_name, {})
            claimed = claim and any(entry.claim == claim for entry in self._entries.values())
            if claimed or header.id in sessions:
                return False
            pending = header.status not in FINAL
            entry = StoredSession(header, list(rows), list(runs), claim, pending, {}, {}, [terms])
            for item in items:
                _keep(entry, item)
            self._index(header)
            sessions[header.id] = self._entries[header.uid] = entry
            if publish:
                self._publish(header, publish)
            if self._max_sessions:
                self._make_room(self._max_sessions)
                self._rest(entry)
            return True

    async def header(self, app_name: str, session_id: str) -> Header | None:
        with self._lock:
            entry = self._apps.get(app_name, {}).get(session_id)
            return entry.shown() if entry else None

    async def rows(self, header: Header, start: int = 0) -> Sequence[Any] | None:
        with self._lock:
            entry = self._entries.get(header.uid)
            return entry.rows[start:] if entry else None

    async def shared(self, app_name: str, user_id: str) -> Mapping[str, bytes]:
        with self._lock:
            return self._shared_with(app_name, user_id)

    async def headers(
        self,
        app_name: str,
        *,
        user_id: str | None = None,
        statuses: Collection[str] | None = None,
        after: str = "",
        limit: int | None = None,
        selection: Selection = EVERY,
    ) -> list[Header]:
        with self._lock:
            found = [
                entry.shown()
                for entry in self._apps.get(app_name, {}).values()
                if entry.header.id > after
                and user_id in (None, entry.header.user_id)
                and (statuses is None or entry.header.status in statuses)
                and selection.since <= entry.header.last_update_time < selection.until
                and (not selection.pending or entry.pending or entry.header.status == "running")
                and (not selection.terms or entry.has_terms(selection.terms))
            ]
        if selection.newest_first:
            return sorted(found, key=lambda header: header.last_update_time)[::-1][:limit]
        return sorted(found, key=lambda header: header.id)[:limit]

    async def copies(self, run: str) -> list[Header]:
        with self._lock:
            return [entry.shown() for entry in self._entries.values() if run in entry.runs]

    async def usage(self, app_name: str, since: float) -> list[UsageTotal]:
        with self._lock:
            self._count(self._apps.get(app_name, {}).values())
            return [
                usage
                for (app, _), entries in self._usage.items()
                if app == app_name
                for time, usage in entries
                if time >= since
            ]

    async def acquire(self, header: Header, on_cancel: Callable[[], None]) -> Lease | None:
        with self._lock:
            entry = self._entries.get(header.uid)
            if entry is None or entry.on_cancel is not None:
                return None
            if self._idle:
                self._idle.pop(header.uid, None)
            self._unindex(entry.header)
            entry.fence += 1
            entry.on_cancel = on_cancel
            shared = self._shared_with(header.app_name, header.user_id) if self._shared else {}
            counts = len(entry.rows), len(entry.items), len(entry.open)
            return Lease(entry.header, entry.fence, shared, *counts)

    async def append(self, lease: Lease, batch: Batch) -> bool:
        with self._lock:
            entry = self._held(lease)
            if batch.expect:
                shared = self._shared_with(lease.header.app_name, lease.header.user_id)
                if any(shared.get(key) != value for key, value in batch.expect.items()):
                    raise changed(lease)
            if batch.rewrite:
                check_rewrite(lease, batch, len(entry.rows))
                for number, row in batch.rewrite.items():
                    entry.rows[number] = row
            first = len(entry.rows)
            entry.rows += batch.rows
            entry.uncounted.append((batch.time, first, len(entry.rows)))
            entry.runs += batch.runs
            entry.pending = batch.pending
            if batch.reindex:
                entry.terms, entry.unindexed = frozenset(), []
            entry.unindexed.append(batch.terms)
            if batch.usage:
                entries = self._usage.setdefault((lease.header.app_name, lease.header.uid), [])
                entries += [(batch.time, usage) for usage in batch.usage]
            for item_id, outcome in batch.close.items():
                _keep(entry, entry.open.pop(item_id).replace(data="", outcome=outcome))
            due, due_for = due_after(batch, len(entry.items))
            entry.header = replace(
                entry.header,
                status=batch.status,
                run_id=batch.run_id,
                last_update_time=batch.time,
                due=due,
                due_for=due_for,
            )
            if batch.publish:
                self._publish(lease.header, batch.publish)
            return len(entry.items) != batch.seen

    async def release(self, lease: Lease) -> None:
        with self._lock:
            entry = self._entries.get(lease.header.uid)
            if entry and entry.fence == lease.fence and entry.on_cancel:
                entry.on_cancel = None
                self._index(entry.header)
                if self._max_sessions:
                    self._rest(entry)

    async def delete(self, lease: Lease, *, unless_sent_to: bool = False) -> bool:
        with self._lock:
            entry = self._held(lease)
            if unless_sent_to and len(entry.items) != lease.sent:
                return False
            self._count([entry])
            self._erase(entry.header)
            return True

    async def delete_user(self, app_name: str, user_id: str) -> None:
        with self._lock:
            self._shared.pop((app_name, user_id), None)
            self._count(self._apps.get(app_name, {}).values())
            for (app, _), entries in self._usage.items():
                if app == app_name:
                    entries[:] = [
                        (time, usage.replace(user="") if usage.user == user_id else usage)
                        for time, usage in entries
                    ]

    async def flag_cancel(self, header: Header) -> None:
        with self._lock:
            entry = self._entries.get(header.uid)
            on_cancel = entry.on_cancel if entry and entry.header.run_id == header.run_id else None
        if on_cancel:
            on_cancel()

    async def send(self, header: Header, item: Item, limit: int) -> Item | None:
        with self._lock:
            entry = self._entries.get(header.uid)
            if entry and item.id not in entry.items and len(entry.open) < limit:
                _keep(entry, item := item.replace(number=len(entry.items) + 1, time=clock.time()))
                before, entry.header = entry.header, after_send(entry.header, item)
                if entry.on_cancel is None:
                    self._unindex(before)
                    self._index(entry.header)
                self._idle.pop(header.uid, None)
            return entry.items.get(item.id) if entry else None

    async def items(self, header: Header, after: int = 0, *, closed: bool = False) -> list[Item]:
        with self._lock:
            entry = self._entries.get(header.uid)
            found = (entry.items if closed else entry.open).values() if entry else ()
            return [item for item in found if item.number > after]

    async def item(self, header: Header, item_id: str) -> Item | None:
        with self._lock:
            entry = self._entries.get(header.uid)
            return entry.items.get(item_id) if entry else None

    async def due(self, app_name: str, agents: Collection[str], limit: int) -> list[Header]:
        now = clock.time()
        with self._lock:
            ordered = merge(*[self._due.get((app_name, agent), ()) for agent in {*agents, ""}])
            found = islice(takewhile(lambda e: e[0] <= now, ordered), limit)
            return [self._entries[uid].shown() for _, uid in found]

    def _count(self, entries: Iterable[StoredSession]) -> None:
        """Work out usage from the records. Most programs never ask, so a commit does not."""
        for entry in entries:
            header = entry.header
            for time, first, end in entry.uncounted:
                for usage in usage_in(header.user_id, entry.rows[first:end]):
                    self._usage.setdefault((header.app_name, header.uid), []).append((time, usage))
            entry.uncounted.clear()

    def _index(self, header: Header) -> None:
        if header.due is not None:
            ordered = self._due.setdefault((header.app_name, header.due_for), [])
            insort(ordered, (header.due, header.uid))

    def _unindex(self, header: Header) -> None:
        if header.due is not None:
            ordered = self._due[header.app_name, header.due_for]
            del ordered[bisect_left(ordered, (header.due, header.uid))]

    def _shared_with(self, app_name: str, user_id: str) -> dict[str, bytes]:
        return self._shared.get((app_name, ""), {}) | self._shared.get((app_name, user_id), {})

    def _rest(self, entry: StoredSession) -> None:
        if entry.header.status in ERASABLE and entry.header.due is None and not entry.pending:
            self._idle[entry.header.uid] = entry.header

    def _make_room(self, most: int) -> None:
        while self._idle and len(self._entries) > most:
            _, header = self._idle.popitem(last=False)
            self._erase(header)
            self._usage.pop((header.app_name, header.uid), None)

    def _erase(self, header: Header) -> None:
        del self._apps[header.app_name][header.id], self._entries[header.uid]

    def _held(self, lease: Lease) -> StoredSession:
        entry = self._entries.get(lease.header.uid)
        if entry is None or entry.fence != lease.fence or entry.on_cancel is None:
            raise lost(lease)
        return entry

    def _publish(self, header: Header, values: Mapping[str, bytes | None]) -> None:
        for key, value in values.items():
            shared = self._shared.setdefault((header.app_name, owner(header, key)), {})
            if value is None:
                shared.pop(key, None)
            else:
                shared[key] = value


def _keep(entry: StoredSession, item: Item) -> None:
    entry.items[item.id] = item
    if item.outcome is None:
        entry.open[item.id] = item
