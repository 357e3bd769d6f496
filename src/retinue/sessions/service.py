"""Everything that can be done with sessions, written once for every store."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any, get_args

import msgspec

from retinue._util.checks import check_count
from retinue.kernel import (
    SHARED,
    TEMP,
    Journal,
    Record,
    RunLog,
    RunStart,
    RunStatus,
    Seed,
    SessionBusy,
    SessionError,
    SessionLog,
    StoreError,
    UsageError,
    Write,
    checked,
    choices,
    clock,
    digest,
    encode_all,
    first_values,
    shared_values,
)
from retinue.sessions import export, items, tasks
from retinue.sessions.feed import Feed
from retinue.sessions.forks import forked
from retinue.sessions.items import MessageItem
from retinue.sessions.locks import SessionLocks, agrees
from retinue.sessions.logs import LogCache
from retinue.sessions.memory import MemoryStore
from retinue.sessions.session import Session, session_of
from retinue.sessions.store import (
    ERASABLE,
    EVERY,
    FINAL,
    Header,
    Item,
    Lease,
    Selection,
    Store,
    run_key,
)
from retinue.sessions.terms import query_terms, terms_in
from retinue.sessions.transcripts import records_of
from retinue.sessions.usage import GROUPS, UsageTotal, summed

MAX_ID = 256
PAGE = 500
REMOTE = re.compile(
    r"^([A-Za-z][\w+.-]+):/|\w\w://|(?i:\bpassword\s*=)"
)  # No file has such a path.
UNFINISHED = ("running", "paused", "failed", "interrupted")
STATUSES = ("new", *get_args(RunStatus))

Moment = datetime | timedelta | float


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
        return await self._create(
            header, [Seed(own, tuple(publish))] if own or publish else [], publish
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
            query: Words that must all be among the user's messages and the replies.
            since: The earliest `last_update_time`: a time, an age, or seconds since the epoch.
            until: The time before which it must lie.
            newest_first: Sort the sessions of `user_id` by that time. Page with `until`.
        """
        _check_page(app_name, user_id, after, limit)
        if status not in (None, *STATUSES):
            raise UsageError(f"No session is {status!r:.80}. {choices(str(status), STATUSES)}")
        if newest_first and (after or user_id is None):
            raise UsageError(
                "newest_first sorts one user's sessions. Give a user_id, and page with until "
                "instead of after."
            )
        selection = Selection(
            terms=query_terms("" if query is None else query),
            since=_timestamp(since),
            until=math.inf if until is None else _timestamp(until, "until"),
            newest_first=newest_first,
        )
        if query and query.strip() and not selection.terms:
            return []  # It is all punctuation, which no session is found by.
        select = partial(
            self.store.headers, app_name, user_id=user_id, after=after, selection=selection
        )
        if status in ("running", "crashed"):  # A store selects these two together.
            return [one for one in await select(statuses=["running"]) if one.status == status][
                :limit
            ]
        return await select(statuses=None if status is None else [status], limit=limit)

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
        _check_page(app_name, user_id, after, limit)
        found: list[Session] = []
        statuses, selection = (*UNFINISHED, "cancelled"), Selection(pending=True)
        async for header in self._each(app_name, user_id, statuses, after, selection):
            if len(found) == limit:
                break
            if header.status == "cancelled" and not await self._awaits(header):
                continue  # Most do not, and this decodes only their last run.
            if (session := await self._session(header)) and session.pending:
                found.append(session)
        return found

    @asynccontextmanager
    async def follow(
        self, *, app_name: str = "app", user_id: str = "user", session_id: str
    ) -> AsyncIterator[Feed]:
        """The session's events, past and live, whichever process runs it.

        The session need not exist yet. To miss no delta, enter the block before you submit a run.
        """
        _check_names(app_name, user_id, session_id)
        async with Feed(self.logs, app_name, user_id, session_id).opened() as feed:
            yield feed

    async def delete_session(
        self, *, app_name: str = "app", user_id: str = "user", session_id: str
    ) -> bool:
        """Erase the session and its tasks once no run holds it. Returns whether there was one."""
        header = await self._find(app_name, user_id, session_id)
        erased = header is not None and await self._erase(header, self.wait)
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
                if await self._erase(header, self.wait) or tasks.parent_of(header.id) in erased:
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
        on from just before that step, and asks before it repeats an effect of the original's.
        """
        log = await self.read(await self.require(app_name, user_id, session_id))
        records = await forked(log, at, new_id())
        return await self._create(new_header(app_name, user_id, new_session_id), records, {})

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
        `app:` key is set. A second copy of an unfinished run or a queued message is refused.
        """
        cover, rows = export.parse(text)
        header = new_header(
            app_name or cover.app_name,
            user_id or cover.user_id,
            session_id or cover.id,
            may_be_task=session_id in (None, cover.id),
        )
        records = list(SessionLog(rows, cover.id).records())
        present = await self.store.shared(header.app_name, header.user_id)
        publish = {
            key: msgspec.json.encode(value)
            for key, value in cover.shared.items()
            if key.startswith("user:") and key not in present
        }
        queued = _message_keys(item for item in cover.inbox or () if item.outcome is None)
        if queued and not await self.store.header(header.app_name, header.id):
            await self._refuse_sent_again(cover, queued)
        claim = queued[0] if queued else None
        return await self._create(header, records, publish, cover.inbox or (), claim)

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
        return await self._create(header, records_of(messages, header.uid), {})

    async def prune_sessions(
        self, *, older_than: timedelta, app_name: str = "app", user_id: str | None = None
    ) -> list[str]:
        """Erase the sessions unused for that long, but none that is held or crashed.

        One that waits, awaits a decision, or has a message to answer or an open task is spared too.
        Returns the ids.
        """
        if not isinstance(older_than, timedelta) or older_than < timedelta(0):
            raise UsageError(f"older_than is {older_than!r}. Give an age: timedelta(days=30).")
        _check_page(app_name, user_id, "", None)
        cutoff, erased = clock.time() - older_than.total_seconds(), []
        async for header in self._each(app_name, user_id, ERASABLE, ""):
            if header.last_update_time <= cutoff and await self._is_erasable(header):
                with suppress(SessionBusy):
                    if await self._erase(header, 0, unchanged=True):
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
        _check_page(app_name, user_id, "", None)
        found = await self.store.usage(app_name, _timestamp(since))
        return summed([part for part in found if user_id in (None, part.user)], groups)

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

    async def move(self, header: Header, session_id: str) -> Header:
        """Give another id to a session whose runs are over, and to which nobody sends."""
        inbox, log = await self.store.items(header, closed=True), await self.read(header)
        moved = new_header(header.app_name, header.user_id, session_id)
        await self._create(moved, list(log.records()), {}, inbox)
        await self._erase(header, self.wait)
        return await items.current(self.store, moved)

    async def read(self, header: Header) -> SessionLog:
        """The session's runs, steps and events, as they stand now."""
        if (log := await self.logs.read(header)) is None:
            raise SessionError(f"Session {header.id!r} was deleted meanwhile.")
        return log

    async def read_run(self, header: Header, run_id: str | None) -> tuple[Journal, RunStatus]:
        """The journal up to the end of a run, by default the latest, and that run's status."""
        log = await self.read(header)
        number = len(log) - 1 if run_id is None else log.find(run_id)
        if number is None or number < 0:
            which = "yet" if run_id is None else f"{run_id!r:.80}"
            raise SessionError(f"Session {header.id!r} has no run {which}. Check the ids.")
        journal = await log.journal(number)
        journal.shared.stored = await self.store.shared(header.app_name, header.user_id)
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

    async def _erase(self, header: Header, wait: float, *, unchanged: bool = False) -> bool:
        """Delete the session, unless it is gone, or must be `unchanged` and has been used since."""
        self.locks.forget(header)  # So that a run which queues behind this is told of the deletion.
        try:
            async with self.locks.lease(header, wait) as lease:
                if unchanged and (lease.header != header or await self._has_message(lease)):
                    return False
                if not await self._erase_tasks(header, wait, spare_open=unchanged):
                    return False
                if not await self.store.delete(lease, unless_sent_to=unchanged):
                    return False
                self.locks.forget(header)
                self.logs.forget(header)
        except SessionBusy:
            raise
        except SessionError:
            return False
        return True

    async def _erase_tasks(self, parent: Header, wait: float, *, spare_open: bool) -> bool:
        found = await tasks.tasks_of(self.store, parent)
        if any(map(tasks.is_open, found)):
            if spare_open:
                return False
            await tasks.stop_tasks(self.store, parent)
        for task in found:
            await self._erase(task, wait)
        return True

    async def _has_message(self, lease: Lease) -> bool:
        items = await self.store.items(lease.header) if lease.unclosed else ()
        return any(item.id.startswith(MessageItem.prefix) for item in items)

    async def _is_erasable(self, header: Header) -> bool:
        try:
            return header.status in FINAL or not await self._awaits(header)
        except StoreError:  # A damaged session may await anything, and must not end the pruning.
            return False

    async def _awaits(self, header: Header) -> bool:
        log = await self.logs.read(header)
        return bool(log and ((run := log.run()).pending() or run.is_owed))

    async def _refuse_second_copy(self, run: RunLog) -> None:
        for first in await self.store.copies(run_key(run.start)):
            log = SessionLog(await self.store.rows(first) or (), first.id)
            number = log.find(run.id)
            if number is None:
                continue  # That session was deleted meanwhile.
            # A run that a newer message closed goes no further. Unless it went beyond this copy
            # first, resuming the copy repeats nothing.
            closed = number < len(log) - 1 and not log.run(number).over
            if not closed or run.pending() or _progress(log.run(number)) != _progress(run):
                raise _second_copy(run, f"session {first.id!r} in app {first.app_name!r}")

    async def _refuse_sent_again(self, cover: export.ExportHeader, queued: list[str]) -> None:
        original = await self.store.header(cover.app_name, cover.id)
        own = _message_keys(await self.store.items(original, closed=True)) if original else []
        for key in queued:
            for first in [original] if original and key in own else await self.store.copies(key):
                raise _second_message(f"session {first.id!r} in app {first.app_name!r}")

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
        self,
        header: Header,
        records: Sequence[Record],
        publish: Mapping[str, bytes | None],
        inbox: Sequence[Item] = (),
        message_claim: str | None = None,
    ) -> Session:
        journal = await SessionLog(records, header.id).journal()
        if run := journal.run:
            header = header.replace(status=run.status, run_id=run.id)
        if (run and (run.is_suspended or run.goes_on)) or any(i.outcome is None for i in inbox):
            header = header.replace(
                due=header.last_update_time
            )  # Whoever looks works out the rest.
        claim = run_key(run.start) if run and not run.over else None
        taken = await self.store.header(header.app_name, header.id) if claim else None
        if run and claim and not taken:
            await self._refuse_second_copy(run)
        rows = records if self.store.in_process else encode_all(records)
        runs = [run_key(record) for record in records if isinstance(record, RunStart)]
        runs += _message_keys(inbox)
        claim = claim or message_claim
        terms = () if tasks.parent_of(header.id) else terms_in(journal.outcome()[1])
        # The claim decides between imports that race.
        if taken or not await self.store.create(header, rows, publish, runs, claim, inbox, terms):
            if claim and not await self.store.header(header.app_name, header.id):
                if run and not run.over:
                    raise _second_copy(run, "another import")
                raise _second_message("another import")
            raise SessionError(
                f"Session {header.id!r} exists already in app {header.app_name!r}. "
                "Give another id, or delete that session first."
            )
        if header.status == "running":
            header = header.replace(status="crashed")
        return session_of(journal, header, await self.store.shared(header.app_name, header.user_id))

    async def _each(
        self,
        app_name: str,
        user_id: str | None,
        statuses: Collection[str],
        after: str,
        selection: Selection = EVERY,
    ) -> AsyncIterator[Header]:
        while page := await self.store.headers(
            app_name,
            user_id=user_id,
            statuses=statuses,
            after=after,
            limit=PAGE,
            selection=selection,
        ):
            for header in page:
                yield header
            after = page[-1].id


def new_id() -> str:
    """An id that cannot be guessed, and sorts by age."""
    return ((time.time_ns() // 1_000_000).to_bytes(6) + os.urandom(8)).hex()[1:]


def new_header(
    app_name: str, user_id: str, session_id: str | None, *, may_be_task: bool = False
) -> Header:
    uid = new_id()
    check_name("app_name", app_name)
    check_name("user_id", user_id)
    session_id = uid if session_id is None else check_name("session_id", session_id)
    if tasks.parent_of(session_id) and not may_be_task:  # It would get its parent's files and deps.
        raise UsageError(
            f"{session_id!r} has the form of a background task's id, so no session was made. "
            f"Use an id without {tasks.MARK!r}."
        )
    return Header(
        app_name=app_name, user_id=user_id, id=session_id, uid=uid, last_update_time=clock.time()
    )


def state_writes(state: Mapping[str, Any] | None) -> list[Write]:
    if state is None:
        return []
    if not isinstance(state, Mapping):
        raise UsageError(f"state must be a dict, not {type(state).__name__}.")
    return checked(state.items())


def _check_names(app_name: str, user_id: str, session_id: str) -> None:
    check_name("app_name", app_name)
    check_name("user_id", user_id)
    check_name("session_id", session_id)


def check_name(kind: str, name: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_ID and name.isprintable()):
        unseen = [f"U+{ord(c):04X}" for c in str(name)[:MAX_ID] if not c.isprintable()]
        fix = f"Give a line of 1 to {MAX_ID} characters."
        if unseen:
            fix = f"It holds {unseen[0]}, which does not print. Remove that, or encode the id."
        raise UsageError(f"{name!r:.80} cannot be a {kind}. {fix}")
    return name


def _check_page(app_name: str, user_id: str | None, after: str, limit: int | None) -> None:
    _check_names(app_name, "all" if user_id is None else user_id, "first" if after == "" else after)
    check_count("limit", limit, least=0, optional=True)


def _timestamp(moment: object, name: str = "since") -> float:
    match moment:
        case None:
            return -math.inf
        case datetime():
            return moment.timestamp()
        case timedelta() if moment >= timedelta(0):
            return clock.time() - moment.total_seconds()
        case int() | float() if math.isfinite(moment):
            return float(moment)
    raise UsageError(f"{name} is {moment!r:.80}. Give a datetime, or an age: timedelta(days=30).")


def _progress(run: RunLog) -> tuple[int, int]:
    """How many effects a run has started, and how many decisions it has had."""
    return sum(map(len, run.effects.attempts.values())), len(run.decisions)


def _second_copy(run: RunLog, holder: str) -> SessionError:
    return SessionError(
        f"Run {run.id!r} is unfinished in the export, and this store has it already, through "
        f"{holder}. A second copy could repeat its effects and approvals, so nothing was imported. "
        "Use the first copy, or delete it and import again."
    )


def _message_keys(inbox: Iterable[Item]) -> list[str]:
    """What every copy of each message has in common, and no other message."""
    messages = (item for item in inbox if item.id.startswith(MessageItem.prefix))
    return [digest([item.id, item.digest, item.time], size=16) for item in messages]


def _second_message(holder: str) -> SessionError:
    return SessionError(
        f"The export has a queued message that this store has already, through {holder}. It would "
        "be run twice, so nothing was imported. Use the first copy, or delete it and import again."
    )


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
