"""What a store must do: keep rows in order, let one writer add to them, and keep an inbox.

A store knows nothing of what the rows mean. `SessionService` does the rest, once for every store.
"""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from retinue.kernel import RunStart, StoreError, Value, clock
from retinue.sessions.usage import UsageTotal

FINAL = ("new", "ok")  # The statuses of a session with nothing to resume or decide.
# The statuses of a session that may be pruned, unless a decision is awaited.
ERASABLE = (*FINAL, "blocked", "cancelled", "failed", "interrupted")
AT_ONCE = 0.0  # The `due` of a session whose run is under way, or was cut short.
COARSE = 60  # The seconds to which `recency` rounds the time of a running session.

_listeners: dict[tuple[str, str, str], list[Callable[[bytes], None]]] = {}
_listening = threading.Lock()


class Header(Value, frozen=True, kw_only=True, gc=False):
    """A session as a listing shows it.

    `status` is "new", or that of run `run_id`, its latest: "running", "ok", "paused",
    "waiting", "failed", "interrupted" or "cancelled". A store reports "crashed" for "running" with
    no live holder. `uid` tells a session from an earlier one that had the same id.

    From the time `due`, if there is one, the session may have work for the root agent `due_for`.
    If that is "", any scheduler may look.
    """

    app_name: str
    user_id: str
    id: str
    uid: str
    status: str = "new"
    run_id: str = ""
    last_update_time: float = 0.0
    due: float | None = None
    due_for: str = ""


class Item(Value, frozen=True, gc=False):
    """An entry of an inbox. `data` and `outcome` are JSON, and `digest` tells a repeat.

    The store sets `number`, which counts the session's items from 1, and the `time` of sending.
    An item is open until it has an `outcome`. The store then erases its `data`, and keeps the rest.
    """

    id: str
    data: str
    digest: str
    agent: str = ""
    not_before: float = 0.0
    number: int = 0
    time: float = 0.0
    outcome: str | None = None


class Selection(Value, frozen=True, kw_only=True):
    """The sessions that have all of `terms`, and were updated from `since` to before `until`.

    With `newest_first` they come by `last_update_time`, though a running one may count as up to a
    minute newer than it is. With `pending`, a store may leave out those whose last batch was
    neither "running" nor `pending`.
    """

    terms: Collection[str] = ()
    since: float = -math.inf
    until: float = math.inf
    newest_first: bool = False
    pending: bool = False


EVERY = Selection()


class Lease(Value, frozen=True):
    """The right to write one session. `fence` grows each time that the session is acquired.

    Two optional fields each save a run one call: `shared` is what `Store.shared` would give, and
    `count` is how many rows the session has. `sent` counts the items that it has ever had, and
    `unclosed` those that are open.
    """

    header: Header
    fence: int
    shared: Mapping[str, bytes] | None = None
    count: int | None = None
    sent: int = 0
    unclosed: int = 0


class Batch(Value, frozen=True):
    """What one commit stores, all or nothing.

    `status`, `run_id` and `time` go to the header. `publish` sets `user:` keys for the session's
    user and `app:` keys for its app, as JSON; None deletes one. With `sync`, the batch must
    survive a power cut; without, the death of the process. After the `last`, the lease is released,
    which a store may do in the same commit.

    `expect` gives the bytes that shared keys must hold at the moment of the commit, or None for
    a key that must be absent. If one differs, nothing is stored, the lease is kept even after the
    `last`, and `SharedChanged` is raised. `rewrite` replaces rows of earlier commits, by their
    number from 0, and the store keeps no copy of what they held.

    `runs` has a key for each run that these rows start, for `Store.copies`. `usage` is what their
    model requests used, for `Store.usage`, if the rows are encoded. `pending` says that the run has
    stopped and awaits a decision, for a `Selection`, and for a store that erases sessions itself.

    `close` gives open items their outcomes, by id. `due` and `due_for` go to the header, if the
    writer has `seen` as many items as were sent. If not, the session is due by `time`, for "".

    `terms` are added to those by which a `Selection` finds the session. They are words with no
    space or ASCII sign, compared whole. With `reindex`, the store first erases those that it had.
    """

    rows: Sequence[Any]
    status: str
    run_id: str
    time: float
    publish: Mapping[str, bytes | None] = {}
    sync: bool = False
    last: bool = False
    expect: Mapping[str, bytes | None] = {}
    rewrite: Mapping[int, bytes] = {}
    runs: Sequence[str] = ()
    usage: Sequence[UsageTotal] = ()
    pending: bool = False
    close: Mapping[str, str] = {}
    seen: int = 0
    due: float | None = None
    due_for: str = ""
    terms: Collection[str] = ()
    reindex: bool = False


class SharedChanged(StoreError):
    """A shared key did not hold what `Batch.expect` said. Read it again, and send a new batch."""


class Store(ABC):
    """A store serves any thread and event loop, and never blocks a loop.

    Rows are bytes: JSON on one line. Every failure is a `StoreError`. Names are case-sensitive,
    and sort by code point.
    """

    location: str  # Two stores over the same data have the same location.
    durable = True  # False if it ends with its process, so that no step need wait for a commit.
    in_process = False  # True only for a store that never waits, and keeps records unencoded.

    @abstractmethod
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
        """Store a new session, all or nothing. `publish`, `runs` and `terms` are as in a `Batch`.

        `items` are its inbox, numbered from 1, with their times and outcomes.
        Return False if its app has that id already, or any session of any app has that `claim`.
        """

    @abstractmethod
    async def header(self, app_name: str, session_id: str) -> Header | None: ...

    @abstractmethod
    async def rows(self, header: Header, start: int = 0) -> Sequence[Any] | None:
        """The committed rows from number `start` on, or None if that session is gone."""

    @abstractmethod
    async def shared(self, app_name: str, user_id: str) -> Mapping[str, bytes]:
        """The published `app:` keys of the app, and `user:` keys of the user in it."""

    @abstractmethod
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
        """The sessions whose id sorts above `after`, by id. "running" selects "crashed" too.

        `selection` narrows them before the `limit` applies, and may change their order.
        """

    @abstractmethod
    async def copies(self, run: str) -> list[Header]:
        """The sessions, of any app, that were given the key `run` among their `runs`."""

    @abstractmethod
    async def usage(self, app_name: str, since: float) -> list[UsageTotal]:
        """The `usage` of the app's batches from time `since` on, those of deleted sessions too.

        Entries with the same user, agent and model may come added up, or apart.
        """

    @abstractmethod
    async def acquire(self, header: Header, on_cancel: Callable[[], None]) -> Lease | None:
        """Take the session now, or return None if it is held or gone.

        The store keeps the lease alive, even while the holder's loop is blocked, and frees it
        within 10 s of the holder's death. The store calls `on_cancel`, from any thread, within a
        second of `flag_cancel`, or when it finds the lease lost. Its header is the current one.
        """

    @abstractmethod
    def append(self, lease: Lease, batch: Batch) -> Awaitable[bool]:
        """Commit `batch`, and say whether more items were sent than it has `seen`.

        If the lease was released or lost, raise and store nothing.
        """

    @abstractmethod
    def release(self, lease: Lease) -> Awaitable[None]:
        """Free the session. This never raises, and does nothing if the lease was lost."""

    @abstractmethod
    async def delete(self, lease: Lease, *, unless_sent_to: bool = False) -> bool:
        """Erase the session, its inbox and its terms. If the lease was released or lost, raise.

        With `unless_sent_to`, spare it and return False if an item has come since it was acquired.
        """

    @abstractmethod
    async def delete_user(self, app_name: str, user_id: str) -> None:
        """Erase the user's `user:` keys in the app, and make "" the `user` of their usage."""

    async def purge(self) -> None:  # noqa: B027
        """Remove the copies of erased data that the store's logs still hold."""

    @abstractmethod
    async def flag_cancel(self, header: Header) -> None:
        """Tell the present holder to cancel, if the latest run is still `header.run_id`."""

    @abstractmethod
    async def send(self, header: Header, item: Item, limit: int) -> Item | None:
        """Add `item` to the inbox, safe from a power cut, and return it as it is stored.

        If the session has had its id, change nothing and return that item. Return None if the
        session is gone, or has `limit` open items. The header then changes as `after_send` says.
        """

    @abstractmethod
    async def items(self, header: Header, after: int = 0, *, closed: bool = False) -> list[Item]:
        """The open items that follow number `after`, in order. With `closed`, those too."""

    @abstractmethod
    async def item(self, header: Header, item_id: str) -> Item | None: ...

    @abstractmethod
    async def due(self, app_name: str, agents: Collection[str], limit: int) -> list[Header]:
        """The sessions with no live holder that are due for `agents` or "", longest due first.

        Schedulers ask several times a second, so it must not scan those that are not due.
        """

    async def now(self) -> float:
        """The time by which items and deadlines are due, in seconds since the epoch."""
        return clock.time()

    async def announce(self, app_name: str, session_id: str, news: bytes) -> None:
        """Pass `news`, a line of JSON, to whoever listens to the session now.

        News is not stored and may be lost, but keeps its order. By default it stays in the process.
        """
        for receive in _listeners.get((self.location, app_name, session_id), ()):
            receive(news)

    @asynccontextmanager
    async def listen(
        self, app_name: str, session_id: str, receive: Callable[[bytes], None]
    ) -> AsyncIterator[None]:
        """Call `receive`, from any thread, with what is announced while the block lasts."""
        key = self.location, app_name, session_id
        with _listening:
            _listeners[key] = [*_listeners.get(key, ()), receive]
        try:
            yield
        finally:
            with _listening:
                others = _listeners[key].copy()
                others.remove(receive)
                if others:
                    _listeners[key] = others
                else:
                    del _listeners[key]

    async def close(self) -> None:  # noqa: B027
        """Free connections and threads. A later call opens them again."""


def run_key(start: RunStart) -> str:
    """What every copy of a run has in common, and no other run."""
    return start.salt + start.run_id


def owner(header: Header, key: str) -> str:
    """The user whose shared key this is, or "" if it is the app's."""
    return header.user_id if key.startswith("user:") else ""


def recency(status: str, time: float) -> float:
    """What `newest_first` sorts by. A run's commits seldom change it, and so spare its index."""
    return (time // COARSE + 1) * COARSE if status == "running" else time


def after_send(header: Header, item: Item) -> Header:
    """The header of a session once it has been sent `item`, which has its number and time."""
    due, due_for = max(item.time, item.not_before), ""
    if item.agent in ("", header.due_for):
        due_for = header.due_for
    elif header.status == "new" and item.number == 1:
        due_for = item.agent
    due = due if header.due is None else min(header.due, due)
    return header.replace(last_update_time=item.time, due=due, due_for=due_for)


def due_after(batch: Batch, sent: int) -> tuple[float | None, str]:
    """The `due` and `due_for` that `batch` leaves in a session that has had `sent` items."""
    if sent == batch.seen:
        return batch.due, batch.due_for
    return batch.time if batch.due is None else min(batch.due, batch.time), ""


def check_rewrite(lease: Lease, batch: Batch, count: int) -> None:
    """Refuse to rewrite a row that is not among the `count` that are stored."""
    for number in batch.rewrite:
        if not 0 <= number < count:
            raise StoreError(
                f"Session {lease.header.id!r} has {count} rows, so row {number} cannot be "
                "rewritten. Nothing was stored. Number the rows of earlier commits from 0."
            )


def changed(lease: Lease) -> SharedChanged:
    return SharedChanged(
        f"Another session changed a user: or app: key that session {lease.header.id!r} had read, "
        "so this commit stored nothing. Read the key again."
    )


def lost(lease: Lease) -> StoreError:
    """The refusal of a writer whose lease has ended."""
    return StoreError(
        f"This writer no longer holds session {lease.header.id!r}, so it stored nothing more. Its "
        "process was probably suspended for so long that another took the session over. Read the "
        "session to see where it stands."
    )
