"""Everything that can be done with sessions, written once for every store."""

from __future__ import annotations

import math
import os
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

import msgspec

from retinue.kernel import (
    SHARED,
    TEMP,
    RunLog,
    RunStatus,
    Seed,
    SessionError,
    SessionLog,
    UsageError,
    Write,
    checked,
    clock,
    first_values,
    shared_values,
)
from retinue.sessions import creating, erasing, export, items, listing, tasks
from retinue.sessions.feed import Feed
from retinue.sessions.forks import forked
from retinue.sessions.items import ItemOutcome, Signal, SignalItem
from retinue.sessions.listing import PAGE, Moment, check_page, timestamp
from retinue.sessions.location import open_store
from retinue.sessions.locks import SessionLocks
from retinue.sessions.logs import LogCache
from retinue.sessions.names import check_name, check_names, new_header, new_id
from retinue.sessions.session import Session, session_of
from retinue.sessions.store import (
    ERASABLE,
    Header,
    Selection,
    Store,
)
from retinue.sessions.terms import query_terms
from retinue.sessions.transcripts import records_of
from retinue.sessions.usage import GROUPS, UsageTotal, summed

UNFINISHED = ("running", "paused", "failed", "interrupted")


class SessionService:
    """The sessions in `store`: a SQLite path, a postgresql:// URL, a `Store`, or else memory.

    A session's id is unique in its app, and it belongs to the user who made it. A writer waits up
    to `wait` seconds for a session that another holds, and then raises `SessionBusy`. Reading,
    forking and exporting never wait.
    """

    def __init__(self, store: Store | str | os.PathLike[str] | None = None, *, wait: float = 60.0):
        if not (isinstance(wait, int | float) and wait >= 0):
            raise UsageError(f"wait is {wait!r}. Give a number of seconds from 0 up.")
        self.store = open_store(store)
        self.wait = wait
        self.locks = SessionLocks(self.store)
        self.logs = LogCache(self.store)

    async def create_session(
        self,
        *,
        app_name: str = "app",
        user_id: str = "user",
        session_id: str | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> Session:
        """Make a session. An id that is taken is an error, and that session is left as it is."""
        writes = state_writes(state)
        own = [write for write in writes if not write.key.startswith((*SHARED, TEMP))]
        publish = first_values(writes)
        header = new_header(app_name, user_id, session_id)
        return await creating.create(
            self.store, header, [Seed(own, tuple(publish))] if own or publish else [], publish
        )

    async def get_session(
        self, *, app_name: str = "app", user_id: str = "user", session_id: str
    ) -> Session | None:
        """The session, or None if this user has none with that id."""
        header = await self._find(app_name, user_id, session_id)
        return await self._session(header) if header else None

    async def list_sessions(
        self,
        *,
        app_name: str = "app",
        user_id: str | None = None,
        query: str = "",
        status: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        newest_first: bool = False,
        after: str = "",
        limit: int | None = None,
    ) -> list[Header]:
        """The sessions of one user or all, by id. For the next page, pass the last id as `after`.

        Ids that Retinue makes sort by age.

        Args:
            query: Whole words that must all be among the user's messages and the replies, in at
                most 500 characters. Case, accents and punctuation are ignored. In scripts that join
                words, such as Chinese, each pair of neighbouring characters is matched. The first
                100,000 characters of a message are searched, and only what an end user may see.
            status: One that a `Session` can have.
            since: The earliest `last_update_time`: a time, an age, or seconds since the epoch.
            until: The time before which it must lie.
            newest_first: Sort the sessions of `user_id` by that time. Page with `until`.
        """
        selection = Selection(
            terms=query_terms("" if query is None else query),
            since=timestamp(since),
            until=math.inf if until is None else timestamp(until, "until"),
            newest_first=newest_first,
        )
        if query and query.strip() and not selection.terms:
            selection = selection.replace(until=-math.inf)  # No session is found by punctuation.
        return await listing.page(self.store, app_name, user_id, status, after, limit, selection)

    async def list_tasks(
        self, *, app_name: str = "app", user_id: str = "user", session_id: str
    ) -> list[Header]:
        """The sessions of this one's background tasks, oldest first. A "new" one is queued."""
        found = await tasks.tasks_of(self.store, await self.require(app_name, user_id, session_id))
        withdrawn = [task for task in found if task.status == "new" and not tasks.is_open(task)]
        return [task.replace(status="cancelled") if task in withdrawn else task for task in found]

    async def list_pending(
        self,
        *,
        app_name: str = "app",
        user_id: str | None = None,
        after: str = "",
        limit: int | None = None,
    ) -> list[Session]:
        """The sessions that have something `pending`: an inbox, paged as `list_sessions` is."""
        check_page(app_name, user_id, after, limit)
        found: list[Session] = []
        statuses, selection = (*UNFINISHED, "cancelled"), Selection(pending=True)
        async for header in listing.each(self.store, app_name, user_id, statuses, after, selection):
            if len(found) == limit:
                break
            if header.status == "cancelled" and not await erasing.awaits(self.logs, header):
                continue  # Most do not, and this decodes only their last run.
            if (session := await self._session(header)) and session.pending:
                found.append(session)
        return found

    async def list_signals(
        self, *, app_name: str = "app", user_id: str = "user", session_id: str
    ) -> list[Signal]:
        """The signals that no wait has taken, oldest first."""
        found = await self.store.items(await self.require(app_name, user_id, session_id))
        return [items.signal_of(item) for item in found if item.id.startswith(SignalItem.prefix)]

    async def delete_signals(
        self,
        name: str | None = None,
        *,
        app_name: str = "app",
        user_id: str = "user",
        session_id: str,
    ) -> int:
        """Erase the signals of that name, or all, that no wait has taken. Returns how many.

        It waits until no run holds the session, and spares a signal that is about to wake one.
        """
        header = await self.require(app_name, user_id, session_id)
        async with self.locks.writer(header, self.wait) as writer:
            awaited = {id for id, _ in writer.inbox.signals().values()}
            found = [
                id for id, signal in writer.inbox.of(SignalItem) if name in (None, signal.name)
            ]
            for id in (unwanted := set(found) - awaited):
                writer.inbox.close(id, ItemOutcome())
            await writer.commit_inbox()
        await self.store.purge()
        return len(unwanted)

    @asynccontextmanager
    async def follow(
        self, *, app_name: str = "app", user_id: str = "user", session_id: str
    ) -> AsyncIterator[Feed]:
        """The session's events, past and live, whichever process runs it.

        The session need not exist yet. To miss no delta, enter the block before you submit a run.
        """
        check_names(app_name, user_id, session_id)
        async with Feed(self.logs, app_name, user_id, session_id).opened() as feed:
            yield feed

    async def delete_session(
        self, *, app_name: str = "app", user_id: str = "user", session_id: str
    ) -> bool:
        """Erase the session and its tasks once no run holds it. Returns whether there was one.

        Its `user:` and `app:` keys stay. On SQLite, if another program keeps a transaction open for
        30 s, the session is deleted but `StoreError` is raised. A later call removes the copies.
        """
        header = await self._find(app_name, user_id, session_id)
        erased = header is not None and await self._erase(header)
        await self.store.purge()  # Even with no session: an earlier call may have failed here.
        return erased

    async def delete_user(self, user_id: str, *, app_name: str = "app") -> list[str]:
        """Erase the user's sessions, once no run holds them, and `user:` keys. Returns the ids.

        What the user's requests used stays in the totals, under the user "".
        """
        check_name("app_name", app_name)
        check_name("user_id", user_id)
        erased = []
        while page := await self.store.headers(app_name, user_id=user_id, limit=PAGE):
            for header in page:  # A task goes with its parent, which comes before it.
                if await self._erase(header) or tasks.parent_of(header.id) in erased:
                    erased.append(header.id)
        await self.store.delete_user(app_name, user_id)
        await self.store.purge()
        return erased

    async def fork_session(
        self,
        *,
        app_name: str = "app",
        user_id: str = "user",
        session_id: str,
        at: str | None = None,
        new_session_id: str | None = None,
    ) -> Session:
        """Copy the session as at the end of a finished run, by default its latest.

        `at` names that run, or else a step, as "KEY" or "RUN/KEY". A resume of the copy then goes
        on from just before that step, and asks before it repeats an effect of the original's,
        even an idempotent one: `Retry()` repeats it, and `Answer(...)` does not. The copy has none
        of the original's approvals or inbox, and shares its `user:` and `app:` keys.
        """
        log = await self.read(await self.require(app_name, user_id, session_id))
        records = await forked(log, at, new_id())
        return await creating.create(
            self.store, new_header(app_name, user_id, new_session_id), records, {}
        )

    async def export_session(
        self, *, app_name: str = "app", user_id: str = "user", session_id: str
    ) -> str:
        """The whole session as JSON lines, with its inbox and the shared keys that it used."""
        header = await self.require(app_name, user_id, session_id)
        inbox = await self.store.items(header, closed=True)
        while True:  # An item that a run takes between the reads would be there twice, or never.
            log, earlier = await self.read(header), inbox
            if (inbox := await self.store.items(header, closed=True)) == earlier:
                break
        journal, stored = await log.journal(), await self.store.shared(app_name, user_id)
        used = {*journal.shared.known, *journal.shared.values, *journal.outcome()[0].values}
        stored = {key: stored[key] for key in sorted(used & stored.keys())}
        shared_values(stored)  # It reports a damaged value.
        shared = {key: msgspec.json.decode(value) for key, value in stored.items()}
        return export.dump(header, log.records(), shared, inbox)

    async def import_session(
        self,
        text: str | bytes,
        *,
        app_name: str | None = None,
        user_id: str | None = None,
        session_id: str | None = None,
    ) -> Session:
        """Store an export, under its own names unless others are given.

        Nothing is replaced: a taken id is an error, a `user:` key that has a value keeps it, and no
        `app:` key is set. A second copy of an unfinished run or a queued message is refused, until
        the first is deleted. One store cannot see another, so after a move, delete the original.
        """
        cover, rows = export.parse(text)
        header = new_header(
            app_name or cover.app_name,
            user_id or cover.user_id,
            session_id or cover.id,
            may_be_task=session_id in (None, cover.id),
        )
        return await creating.create_from_export(self.store, header, cover, rows)

    async def import_messages(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        app_name: str = "app",
        user_id: str = "user",
        session_id: str | None = None,
    ) -> Session:
        """Store a conversation in Chat Completions form, with a run for each message of the user.

        Any agent can continue it, and reads the imported answers and tool calls as its own.
        """
        header = new_header(app_name, user_id, session_id)
        return await creating.create(self.store, header, records_of(messages, header.uid), {})

    async def prune_sessions(
        self, *, older_than: timedelta, app_name: str = "app", user_id: str | None = None
    ) -> list[str]:
        """Erase the sessions unused for that long, but none that is held or crashed.

        One that waits, awaits a decision, or has a message to answer or an open task is spared too.
        One whose run failed or was interrupted is not. Returns the ids.
        """
        if not isinstance(older_than, timedelta) or older_than < timedelta(0):
            raise UsageError(f"older_than is {older_than!r}. Give an age: timedelta(days=30).")
        check_page(app_name, user_id, "", None)
        cutoff, erased = clock.time() - older_than.total_seconds(), []
        async for header in listing.each(self.store, app_name, user_id, ERASABLE):
            is_old = header.last_update_time <= cutoff
            if is_old and await erasing.prune(self.locks, self.logs, header):
                erased.append(header.id)
        await self.store.purge()
        return erased

    async def usage(
        self,
        *,
        since: Moment | None = None,
        by: Sequence[str] = GROUPS,
        app_name: str = "app",
        user_id: str | None = None,
    ) -> list[UsageTotal]:
        """What the model requests of one user or all have used, with no journal read.

        A request counts once, in the store where it was made, even after its session is deleted.

        Args:
            since: A time, an age, or seconds since the epoch. By default, all time.
            by: Any of "user", "agent" and "model". Each combination has a total.
        """
        groups = (by,) if isinstance(by, str) else by
        if not isinstance(groups, Collection) or any(group not in GROUPS for group in groups):
            raise UsageError(f"by is {by!r:.80}. Give any of {GROUPS}, or () for one total.")
        check_page(app_name, user_id, "", None)
        found = await self.store.usage(app_name, timestamp(since))
        return summed([part for part in found if user_id in (None, part.user)], groups)

    async def close(self) -> None:
        """Free the store's connections. This is optional, and a later call opens them again."""
        await self.store.close()

    async def start(self, app_name: str, user_id: str) -> Header:
        """The header of a new session, with an id of our own."""
        header = new_header(app_name, user_id, None)
        await self.store.create(header, [], {})
        return header

    async def require(
        self, app_name: str, user_id: str, session_id: str, *, create: bool = False
    ) -> Header:
        """The header of a session that must be this user's, made first if `create` allows."""
        check_names(app_name, user_id, session_id)
        header = await self.store.header(app_name, session_id)
        if header is None and create:
            header = new_header(app_name, user_id, session_id)
            if not await self.store.create(header, [], {}):
                header = await self.store.header(app_name, session_id)
        if header is None:
            raise SessionError(
                f"There is no session {session_id!r} in app {app_name!r}. Check the id, the app "
                "name and the store; sessions in memory end with their process."
            )
        if header.user_id != user_id:
            raise SessionError(
                f"Session {session_id!r} does not belong to user {user_id!r}. "
                "Name the user who made it, or use another session id.",
                user_id=user_id,
            )
        return header

    async def move(self, header: Header, session_id: str) -> Header:
        """Give another id to a session whose runs are over, and to which nobody sends."""
        inbox, log = await self.store.items(header, closed=True), await self.read(header)
        moved = new_header(header.app_name, header.user_id, session_id)
        await creating.create(self.store, moved, list(log.records()), {}, inbox)
        await self._erase(header)
        return await items.current(self.store, moved)

    async def read(self, header: Header) -> SessionLog:
        """The session's runs, steps and events, as they stand now."""
        if (log := await self.logs.read(header)) is None:
            raise SessionError(f"Session {header.id!r} was deleted meanwhile.")
        return log

    async def read_run(
        self, header: Header, run_id: str | None
    ) -> tuple[SessionLog, int, RunStatus]:
        """The session's log, and the number and status of a run, by default the latest."""
        log = await self.read(header)
        number = len(log) - 1 if run_id is None else log.find(run_id)
        if number is None or number < 0:
            which = "yet" if run_id is None else f"{run_id!r:.80}"
            raise SessionError(f"Session {header.id!r} has no run {which}. Check the ids.")
        if (run := log.run(number)).stop:
            return log, number, run.status
        if number < len(log) - 1:
            return log, number, "interrupted"
        crashed = (await self._current(header, run)).status == "crashed"
        return log, number, "crashed" if crashed else "running"

    async def _find(self, app_name: str, user_id: str, session_id: str) -> Header | None:
        check_names(app_name, user_id, session_id)
        header = await self.store.header(app_name, session_id)
        return header if header and header.user_id == user_id else None

    async def _erase(self, header: Header) -> bool:
        return await erasing.erase(self.locks, self.logs, header, self.wait)

    async def _session(self, header: Header) -> Session | None:
        try:
            journal = await (await self.read(header)).journal()
        except SessionError:
            return None
        header = await self._current(header, journal.run)
        return session_of(journal, header, await self.store.shared(header.app_name, header.user_id))

    async def _current(self, header: Header, run: RunLog | None) -> Header:
        if run is None or (run.id, run.status) == (header.run_id, header.status):
            return header
        # A writer came after the header was read, or there is none and the run has crashed.
        now = await self.store.header(header.app_name, header.id) or header
        crashed = run.status == "running" and now.status == "crashed"
        return now.replace(status="crashed" if crashed else run.status)


def state_writes(state: Mapping[str, Any] | None) -> list[Write]:
    if state is None:
        return []
    if not isinstance(state, Mapping):
        raise UsageError(f"state must be a dict, not {type(state).__name__}.")
    return checked(state.items())
