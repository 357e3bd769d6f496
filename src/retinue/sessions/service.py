"""Everything that can be done with sessions, written once for every store."""

from __future__ import annotations

import os
import re
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any

import msgspec

from retinue.kernel import (
    Journal,
    Record,
    RunStatus,
    Seed,
    SessionBusy,
    SessionError,
    SessionLog,
    UsageError,
    Write,
    checked,
    choices,
    encode_all,
)
from retinue.sessions import export
from retinue.sessions.feed import Feed
from retinue.sessions.locks import SessionLocks, agrees
from retinue.sessions.memory import MemoryStore
from retinue.sessions.session import SHARED, Session, decoded, published, session_of
from retinue.sessions.store import Header, Store

MAX_ID = 256
REMOTE = re.compile(r"^([A-Za-z][\w+.-]+):/|\w\w://|(?i:\bpassword\s*=)")  # No path of a file.
UNFINISHED = ("running", "paused", "failed", "interrupted")


class SessionService:
    """The sessions in `store`: a SQLite path, a postgresql:// URL, a `Store`, or else memory.

    A session's id is unique in its app, and it belongs to the user who made it. A writer waits up
    to `wait` seconds for a session that another holds.
    """

    def __init__(self, store: Store | str | os.PathLike[str] | None = None, *, wait: float = 60.0):
        if not (isinstance(wait, int | float) and wait >= 0):
            raise UsageError(f"wait is {wait!r}. Give a number of seconds from 0 up.")
        self.store = _open(store)
        self.wait = wait
        self.locks = SessionLocks(self.store)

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
        own = [write for write in writes if not write.key.startswith((*SHARED, "temp:"))]
        publish = published(writes, {write.key: write.value for write in writes})
        header = new_header(app_name, user_id, session_id)
        return await self._create(header, [Seed(own)] if own else [], publish)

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
        after: str = "",
        limit: int | None = None,
    ) -> list[Header]:
        """The sessions of one user or all, by id. For the next page, pass the last id as `after`.

        Ids that Retinue makes sort by age.
        """
        _check_page(app_name, user_id, after, limit)
        return await self.store.headers(app_name, user_id=user_id, after=after, limit=limit)

    async def list_pending(
        self,
        *,
        app_name: str = "app",
        user_id: str | None = None,
        after: str = "",
        limit: int | None = None,
    ) -> list[Session]:
        """The sessions that have something `pending`: an inbox. It pages as `list_sessions`."""
        _check_page(app_name, user_id, after, limit)
        found: list[Session] = []
        async for header in self._each(app_name, user_id, UNFINISHED, after):
            if len(found) == limit:
                break
            if (session := await self._session(header)) and session.pending:
                found.append(session)
        return found

    @asynccontextmanager
    async def follow(
        self, *, app_name: str = "app", user_id: str = "user", session_id: str
    ) -> AsyncIterator[Feed]:
        """The session's events, past and live, whichever process runs it.

        It need not exist yet: enter the block before you submit a run, to miss none of its deltas.
        """
        _check_names(app_name, user_id, session_id)
        async with Feed(self.store, app_name, user_id, session_id).opened() as feed:
            yield feed

    async def delete_session(
        self, *, app_name: str = "app", user_id: str = "user", session_id: str
    ) -> bool:
        """Erase the session once no run holds it. Returns whether there was one."""
        header = await self._find(app_name, user_id, session_id)
        if header is None:
            return False
        try:
            async with self.locks.lease(header, self.wait) as lease:
                await self.store.delete(lease)
                self.locks.forget(header)
        except SessionBusy:
            raise
        except SessionError:
            return False  # Another caller erased it first.
        return True

    async def fork_session(
        self,
        *,
        app_name: str = "app",
        user_id: str = "user",
        session_id: str,
        at: str | None = None,
        new_session_id: str | None = None,
    ) -> Session:
        """Copy the session as at the end of the finished run `at`, by default its latest."""
        header = await self.require(app_name, user_id, session_id)
        log = await self.read(header)
        number = len(log) - 1 if at is None else log.find(at)
        while at is None and number is not None and number >= 0 and not log.run(number).over:
            number -= 1
        if number is None or (number >= 0 and not log.run(number).over):
            finished = [run.id for run in log.runs() if run.over]
            raise SessionError(
                f"Session {session_id!r} has no finished run {at!r}. {choices(at or '', finished)}"
            )
        records = list(log.records(0, log.end_of(number)))
        return await self._create(new_header(app_name, user_id, new_session_id), records, {})

    async def export_session(
        self, *, app_name: str = "app", user_id: str = "user", session_id: str
    ) -> str:
        """The whole session as JSON lines, with the `user:` and `app:` keys that it reads."""
        header = await self.require(app_name, user_id, session_id)
        log = await self.read(header)
        shared = decoded(await self.store.shared(app_name, user_id))
        return export.dump(header, log.records(), shared)

    async def import_session(
        self,
        text: str | bytes,
        *,
        app_name: str | None = None,
        user_id: str | None = None,
        session_id: str | None = None,
    ) -> Session:
        """Store an export, under its own names unless others are given.

        It replaces nothing: a taken id is an error, and a shared key that has a value keeps it.
        """
        cover, rows = export.parse(text)
        header = new_header(
            app_name or cover.app_name, user_id or cover.user_id, session_id or cover.id
        )
        records = list(SessionLog(rows, cover.id).records())
        present = await self.store.shared(header.app_name, header.user_id)
        publish = {
            key: msgspec.json.encode(value)
            for key, value in cover.shared.items()
            if key.startswith(SHARED) and key not in present
        }
        return await self._create(header, records, publish)

    async def prune_sessions(
        self, *, older_than: timedelta, app_name: str = "app", user_id: str | None = None
    ) -> list[str]:
        """Erase the sessions unused for that long, but none with an unfinished run. Returns ids."""
        if not isinstance(older_than, timedelta) or older_than < timedelta(0):
            raise UsageError(f"older_than is {older_than!r}. Give an age: timedelta(days=30).")
        _check_page(app_name, user_id, "", None)
        cutoff, erased = time.time() - older_than.total_seconds(), []
        async for header in self._each(app_name, user_id, ("new", "ok", "cancelled"), ""):
            if header.last_update_time <= cutoff:
                with suppress(SessionBusy):
                    async with self.locks.lease(header, 0) as lease:
                        if lease.header == header:  # No run came in between.
                            await self.store.delete(lease)
                            self.locks.forget(header)
                            erased.append(header.id)
        return erased

    async def close(self) -> None:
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
        _check_names(app_name, user_id, session_id)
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
                "Name the user who made it, or use another session id."
            )
        return header

    async def read(self, header: Header) -> SessionLog:
        """The session's runs, steps and events, as they stand now."""
        rows = await self.store.rows(header)
        if rows is None:
            raise SessionError(f"Session {header.id!r} was deleted meanwhile.")
        return SessionLog(rows, header.id)

    async def read_run(self, header: Header, run_id: str | None) -> tuple[Journal, RunStatus]:
        """The journal up to the end of a run, by default the latest, and that run's status."""
        log = await self.read(header)
        number = len(log) - 1 if run_id is None else log.find(run_id)
        if number is None or number < 0:
            which = "yet" if run_id is None else f"{run_id!r:.80}"
            raise SessionError(f"Session {header.id!r} has no run {which}. Check the ids.")
        journal = await log.journal(number)
        assert journal.run is not None
        if journal.run.stop:
            return journal, journal.run.status
        if number < len(log) - 1:
            return journal, "interrupted"
        crashed = (await self._current(header, journal)).status == "crashed"
        return journal, "crashed" if crashed else "running"

    async def _find(self, app_name: str, user_id: str, session_id: str) -> Header | None:
        _check_names(app_name, user_id, session_id)
        header = await self.store.header(app_name, session_id)
        return header if header and header.user_id == user_id else None

    async def _session(self, header: Header) -> Session | None:
        try:
            journal = await (await self.read(header)).journal()
        except SessionError:
            return None
        header = await self._current(header, journal)
        return session_of(journal, header, await self.store.shared(header.app_name, header.user_id))

    async def _current(self, header: Header, journal: Journal) -> Header:
        run = journal.run
        if run is None or agrees(journal, header):
            return header
        # A writer came after the header was read, or there is none and the run has crashed.
        now = await self.store.header(header.app_name, header.id) or header
        crashed = run.status == "running" and now.status == "crashed"
        return now.replace(status="crashed" if crashed else run.status)

    async def _create(
        self, header: Header, records: Sequence[Record], publish: Mapping[str, bytes | None]
    ) -> Session:
        journal = await SessionLog(records, header.id).journal()
        if run := journal.run:
            header = header.replace(status=run.status, run_id=run.id)
        rows = records if self.store.in_process else encode_all(records)
        if not await self.store.create(header, rows, publish):
            raise SessionError(
                f"Session {header.id!r} exists already in app {header.app_name!r}. "
                "Give another id, or delete that session first."
            )
        if header.status == "running":
            header = header.replace(status="crashed")
        return session_of(journal, header, await self.store.shared(header.app_name, header.user_id))

    async def _each(
        self, app_name: str, user_id: str | None, statuses: Collection[str], after: str
    ) -> AsyncIterator[Header]:
        while page := await self.store.headers(
            app_name, user_id=user_id, statuses=statuses, after=after, limit=500
        ):
            for header in page:
                yield header
            after = page[-1].id


def new_id() -> str:
    """An id that cannot be guessed, and sorts by age."""
    return ((time.time_ns() // 1_000_000).to_bytes(6) + os.urandom(8)).hex()[1:]


def new_header(app_name: str, user_id: str, session_id: str | None) -> Header:
    uid = new_id()
    check_name("app_name", app_name)
    check_name("user_id", user_id)
    session_id = uid if session_id is None else check_name("session_id", session_id)
    return Header(
        app_name=app_name, user_id=user_id, id=session_id, uid=uid, last_update_time=time.time()
    )


def state_writes(state: Mapping[str, Any] | None) -> list[Write]:
    if state is None:
        return []
    if not isinstance(state, Mapping):
        raise UsageError(f"state must be a dict, not {type(state).__name__}.")
    return [checked(key, value) for key, value in state.items()]


def _check_names(app_name: str, user_id: str, session_id: str) -> None:
    check_name("app_name", app_name)
    check_name("user_id", user_id)
    check_name("session_id", session_id)


def check_name(kind: str, name: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_ID and name.isprintable()):
        raise UsageError(
            f"{name!r:.80} cannot be a {kind}. Give a line of 1 to {MAX_ID} characters."
        )
    return name


def _check_page(app_name: str, user_id: str | None, after: str, limit: int | None) -> None:
    _check_names(app_name, "all" if user_id is None else user_id, "first" if after == "" else after)
    if limit is not None and (type(limit) is not int or limit < 0):
        raise UsageError(f"limit is {limit!r}. Give a whole number from 0 up, or None for all.")


def _open(store: Store | str | os.PathLike[str] | None) -> Store:
    if store is None:
        return MemoryStore()
    if isinstance(store, Store):
        return store
    # A URL may hold a password, so no more than its scheme is shown.
    if not isinstance(store, str | os.PathLike) or not os.fspath(store):
        shown = repr(store) if isinstance(store, str | int) else f"A {type(store).__name__}"
        raise UsageError(
            f"{shown} is no place for sessions. Give a postgresql:// URL, the path of a SQLite "
            "file, a SessionService, or None for memory."
        )
    if re.match(r"(?i)postgres(ql)?:/", os.fspath(store)):
        from retinue.sessions.postgres import PostgresStore

        return PostgresStore(os.fspath(store))
    if remote := REMOTE.search(os.fspath(store)):
        kind = f"{remote[1]}:// URLs" if remote[1] else "a connection string of this form"
        raise UsageError(
            f"There is no store for {kind}. Give a URL that starts with postgresql://, or for "
            "SQLite a plain path: 'desk.db'."
        )
    if os.fspath(store) == ":memory:":
        return MemoryStore()
    from retinue.sessions.sqlite import SqliteStore

    return SqliteStore(store)
