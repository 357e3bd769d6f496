"""Reading sessions and runs for a user."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Literal, NamedTuple, TypeVar, cast

from retinue.kernel import (
    Media,
    Pending,
    RunLog,
    RunStart,
    RunStatus,
    SessionError,
    SessionLog,
    clock,
    media_in,
)
from retinue.runner import Runner, RunResult
from retinue.runner.result import read_conversation
from retinue.server.errors import NotFound
from retinue.server.roots import Roots
from retinue.server.users import EventView, UserView
from retinue.sessions import Header, Session, items
from retinue.sessions.feed import Feed
from retinue.sessions.items import MessageItem, StopItem
from retinue.sessions.names import check_name
from retinue.sessions.service import UNFINISHED
from retinue.sessions.store import Item, Selection

V = TypeVar("V")


class Recent(dict[Hashable, V]):
    """A cache of the `size` entries that were set last."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __setitem__(self, key: Hashable, value: V) -> None:
        self.pop(key, None)
        super().__setitem__(key, value)
        if len(self) > self._size:
            del self[next(iter(self))]


class StoredRun(NamedTuple):
    """A run of a session, and its `number` there. Only the `latest` can be resumed."""

    log: RunLog
    number: int
    status: RunStatus | Literal["queued"]
    latest: bool


class Awaiting(NamedTuple):
    """A session, the root of its latest run, and what that run awaits."""

    header: Header
    agent: str
    pending: list[Pending]


class SessionReader:
    """A method that takes a user's `view` gives only what that user may see.

    Another user's session is `NotFound`, but a reviewer may read one that awaits them.
    `runs` and `latest_run` give whole journals: pass what you take from them through the view.
    """

    def __init__(self, roots: Roots) -> None:
        self.roots, self.sessions, self.app_name = roots, roots.sessions, roots.app_name
        # Any root can read any run or send any signal: a run's own adds only the output's type.
        first = roots.outlines[-1]
        self._any_root = Runner(first, app_name=self.app_name, session_service=self.sessions)
        self._awaiting = Recent[Awaiting](100_000)  # By uid.

    async def find(self, view: UserView, session_id: str) -> Header | None:
        """The header of a session that the user may read."""
        header = await self._lookup(session_id)
        if header is None or header.user_id == view.id:
            return header
        with suppress(SessionError):
            if view.reviews and view.is_reviewing(await self.latest_run(header), header.user_id):
                return header
        return None

    async def header(self, view: UserView, session_id: str) -> Header:
        if (header := await self.find(view, session_id)) is None:
            raise no_session(session_id)
        return header

    async def own_header(self, owner: str, session_id: str) -> Header:
        if (header := await self._lookup(session_id)) is None or header.user_id != owner:
            raise no_session(session_id)
        return header

    async def session(self, view: UserView, session_id: str) -> Session:
        owner = (await self.header(view, session_id)).user_id
        session = await self.sessions.get_session(
            app_name=self.app_name, user_id=owner, session_id=session_id
        )
        if session is None:
            raise no_session(session_id)
        return view.session(session)

    async def inbox(self, view: UserView, after: str, limit: int) -> list[Awaiting]:
        """The user's sessions that await a decision. A reviewer gets what they may decide."""

        def theirs(awaiting: Awaiting) -> list[Pending]:
            owner, now = awaiting.header.user_id, clock.time()
            pending = [p for p in awaiting.pending if not p.expires_at or p.expires_at > now]
            return [
                view.pending(p, owner)
                for p in pending
                if not view.reviews or view.decides(p, owner)
            ]

        page = partial(
            self.sessions.store.headers,
            self.app_name,
            user_id=None if view.reviews else view.id,
            statuses=(*UNFINISHED, "cancelled"),
            selection=Selection(pending=True),
        )
        found, size = list[Awaiting](), limit
        while headers := await page(after=after and check_name("after", after), limit=size):
            for header in headers:
                # No index serves a reviewer's function, so what it has passed over is remembered.
                known = self._awaiting.get(header.uid)
                if known and known.header == header and not theirs(known):
                    continue
                if pending := theirs(awaiting := await self._read_awaiting(header)):
                    found.append(awaiting._replace(pending=pending))
                if len(found) == limit:
                    return found
            after, size = headers[-1].id, min(4 * size, 5000)
        return found

    async def _read_awaiting(self, header: Header) -> Awaiting:
        if not (log := await self.sessions.logs.read(header)):
            return Awaiting(header, "", [])
        run = log.run()
        is_live = run.stop is None and header.status != "crashed"
        # An effect that is under way is not in doubt.
        pending = [item for item in run.pending() if not (is_live and item.kind == "in_doubt")]
        awaiting = Awaiting(header, run.start.agent, pending)
        if header.status != "running":
            self._awaiting[header.uid] = awaiting
        return awaiting

    async def runs(
        self, header: Header, run_id: str | None = None, *, first: int = 0
    ) -> tuple[SessionLog, list[StoredRun]]:
        """A session's log, with its runs from number `first`, or only `run_id` if it has it."""
        log = await self.sessions.read(header)
        # Another process may have resumed a crashed run while the rows were read.
        crashed = header.status == "crashed" and await self._lookup(header.id) == header
        read = partial(stored_run, log, crashed=crashed)
        if run_id is None:
            return log, await asyncio.to_thread(list, map(read, range(len(log))[first:]))
        return log, [] if (number := log.find(run_id)) is None else [read(number)]

    async def latest_run(self, header: Header) -> RunLog:
        if not (log := await self.sessions.read(header)):
            raise SessionError(f"Session {header.id!r} has no run to resume. Send a message.")
        return log.run()

    async def unbegun(self, header: Header, run_id: str) -> StoredRun | None:
        """A message that has no run of its own, since it is queued or was withdrawn."""
        store, item = self.sessions.store, await self._message(header, run_id)
        outcome = item and items.outcome_of(item)
        if item is None or (outcome and not outcome.failure):
            return None
        text = "" if outcome else cast(MessageItem, items.content_of(item)).text
        is_withdrawn = outcome or await store.item(header, StopItem.prefix + run_id)
        log = RunLog.of(RunStart(run_id, text, item.time, agent=item.agent))
        return StoredRun(log, -1, "cancelled" if is_withdrawn else "queued", True)

    @asynccontextmanager
    async def follow(self, view: UserView, session_id: str) -> AsyncIterator[Feed]:
        """Enter this before `start` or `resume`, to miss none of the run's transient events."""
        header = await self.find(view, session_id) if view.reviews else None
        owner = header.user_id if header else view.id
        async with self.sessions.follow(
            app_name=self.app_name, user_id=owner, session_id=session_id
        ) as feed:
            if not view.inspects:
                feed.select = EventView(view, owner).select
            yield feed

    async def result(self, view: UserView, session_id: str, run_id: str | None = None) -> RunResult:
        """A run as it stands, by default the latest."""
        owner = (await self.header(view, session_id)).user_id
        await read_conversation(result := await self._result(owner, session_id, run_id))
        return view.result(result, owner)

    async def files(self, view: UserView, session_id: str, run: RunLog) -> list[Media]:
        if not media_in(run.done.values()):
            return []
        return (await self.result(view, session_id, run.id)).media

    async def _result(self, user: str, session_id: str, run_id: str | None) -> RunResult:
        """A steering message gives the run that read it."""
        read = partial(self._any_root.result, session_id, user_id=user)
        with suppress(SessionError):
            return await read(run_id)
        header = await self.own_header(user, session_id)
        if run_id and (run := await self.unbegun(header, run_id)):
            return RunResult(cast(RunStatus, run.status), "", None, "", [], session_id, run_id)
        item = await self._message(header, run_id or "")
        outcome = item and items.outcome_of(item)
        try:
            return await read(outcome.run_id if outcome else run_id)
        except SessionError as error:
            raise NotFound(error.message) from None

    async def _message(self, header: Header, run_id: str) -> Item | None:
        if not run_id.isprintable():
            return None
        return await self.sessions.store.item(header, MessageItem.prefix + run_id)

    async def _lookup(self, session_id: str) -> Header | None:
        return await self.sessions.store.header(self.app_name, check_name("session id", session_id))


def stored_run(log: SessionLog, number: int, *, crashed: bool = False) -> StoredRun:
    run, latest = log.run(number), number == len(log) - 1
    unstopped: RunStatus = "crashed" if crashed else "running"
    status = run.status if run.stop else unstopped if latest else "interrupted"
    return StoredRun(run, number, status, latest)


def no_session(session_id: str) -> NotFound:
    return NotFound(f"You have no session {session_id!r}. Check the id, or use another.")
