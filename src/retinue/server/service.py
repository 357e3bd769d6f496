"""What every protocol shares: the roots, the sessions, and the rules for starting a run."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from retinue.kernel import (
    HIDDEN,
    Decision,
    Media,
    Pending,
    RetinueError,
    RunExists,
    RunLog,
    RunStatus,
    SessionBusy,
    SessionError,
    SessionLog,
    SessionPaused,
    choices,
    digest,
)
from retinue.runner import Runner, RunResult
from retinue.runner.job import Dispatcher
from retinue.server.errors import (
    BadRequest,
    Forbidden,
    KeyReused,
    NotFound,
    ShuttingDown,
    TooLarge,
    logger,
)
from retinue.server.jobs import Jobs, RunHandle, Submit
from retinue.server.recovery import CUT_SHORT, Recovery, should_resume
from retinue.server.users import EventView, UserView
from retinue.sessions import Header, Session, SessionService
from retinue.sessions.feed import Feed
from retinue.sessions.service import check_name, state_writes

MAX_MESSAGE = 4 << 20
POLL = 0.25


class StoredRun(NamedTuple):
    """A run of a session, and its `number` there. Only the `latest` can be resumed."""

    log: RunLog
    number: int
    status: RunStatus
    latest: bool


class RunService:
    """A method that takes a user's `view` gives only what that user may see.

    Another user's session is `NotFound`, but a reviewer may read and resume one that awaits them.
    `runs` and `latest_run` give whole journals: pass what you take from them through the view.

    A refusal is a `RetinueError`, and `errors.status_of` gives its HTTP status. `secured` says
    that requests need credentials, and `many_users` that these tell users apart.
    """

    def __init__(
        self,
        dispatchers: Mapping[str, Dispatcher],
        session_service: SessionService,
        *,
        app_name: str,
        deps: Any,
        max_runs: int,
        secured: bool,
        many_users: bool,
    ) -> None:
        self.dispatchers = dispatchers
        self.sessions = session_service
        self.app_name = app_name
        self.secured = secured
        self.many_users = many_users
        self.jobs = Jobs(max_runs)
        self._deps = {} if deps is None else {"deps": deps}
        self._gates: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._recovery: Recovery | None = None

    def root(self, name: str | None = None) -> Dispatcher:
        """The dispatcher of the root `name`, which may be left out if there is only one."""
        if name is None and len(self.dispatchers) == 1:
            return next(iter(self.dispatchers.values()))
        if name is None:
            listed = choices("", self.dispatchers)
            raise BadRequest(f"This server has several agents, so name one as 'agent'. {listed}")
        if name not in self.dispatchers:
            raise NotFound(f"No agent {name!r:.200} is served. {choices(name, self.dispatchers)}")
        return self.dispatchers[name]

    async def header(self, view: UserView, session_id: str) -> Header:
        """The header of a session that the user may read."""
        check_name("session id", session_id)
        header = await self.sessions.store.header(self.app_name, session_id)
        if header and header.user_id == view.id:
            return header
        if header and view.reviews:
            with suppress(SessionError):
                if view.is_reviewing(await self.latest_run(header), header.user_id):
                    return header
        raise _no_session(session_id)

    async def own_header(self, owner: str, session_id: str) -> Header:
        if (header := await self._find(owner, session_id)) is None:
            raise _no_session(session_id)
        return header

    async def session(self, view: UserView, session_id: str) -> Session:
        owner = (await self.header(view, session_id)).user_id
        return view.session(await self._session(owner, session_id))

    async def inbox(self, view: UserView, after: str, limit: int) -> list[Session]:
        """The user's sessions that await a decision. A reviewer gets what they may decide."""
        page = partial(self.sessions.list_pending, app_name=self.app_name, limit=limit)
        if not view.reviews:
            return [*map(view.session, await page(user_id=view.id, after=after))]
        found: list[Session] = []
        while len(found) < limit and (sessions := await page(after=after)):
            for session in sessions:
                if theirs := [p for p in session.pending if view.decides(p, session.user_id)]:
                    found.append(view.session(session.replace(pending=theirs)))
            after = sessions[-1].id
        return found[:limit]

    async def fork(self, view: UserView, session_id: str, at: str | None) -> Session:
        await self.own_header(view.id, session_id)
        if at is not None:
            await self._result(view.id, session_id, at)
        names = {"app_name": self.app_name, "user_id": view.id, "session_id": session_id}
        return view.session(await self.sessions.fork_session(**names, at=at))

    async def runs(
        self, header: Header, run_id: str | None = None
    ) -> tuple[SessionLog, list[StoredRun]]:
        """A session's log, with all of its runs, or only with `run_id` if it has that run."""
        log = await self.sessions.read(header)
        # Another process may have resumed a crashed run while the rows were read.
        crashed = (
            header.status == "crashed" and await self._find(header.user_id, header.id) == header
        )

        def read(number: int) -> StoredRun:
            run, latest = log.run(number), number == len(log) - 1
            unstopped: RunStatus = "crashed" if crashed else "running"
            status = run.status if run.stop else unstopped if latest else "interrupted"
            return StoredRun(run, number, status, latest)

        if run_id is None:
            return log, await asyncio.to_thread(list, map(read, range(len(log))))
        return log, [] if (number := log.find(run_id)) is None else [read(number)]

    async def latest_run(self, header: Header) -> RunLog:
        if not (log := await self.sessions.read(header)):
            raise SessionError(f"Session {header.id!r} has no run to resume. Send a message.")
        return log.run()

    @asynccontextmanager
    async def follow(self, view: UserView, session_id: str) -> AsyncIterator[Feed]:
        """Enter this before `start` or `resume`, to miss none of the run's transient events."""
        owner = view.id
        if view.reviews:
            with suppress(NotFound):  # The session may be about to be made.
                owner = (await self.header(view, session_id)).user_id
        async with self.sessions.follow(
            app_name=self.app_name, user_id=owner, session_id=session_id
        ) as feed:
            if not view.inspects:
                feed.select = EventView(view, owner).select
            yield feed

    async def result(self, view: UserView, session_id: str, run_id: str | None = None) -> RunResult:
        """A run as it stands, by default the latest."""
        owner = (await self.header(view, session_id)).user_id
        return view.result(await self._result(owner, session_id, run_id), owner)

    async def start(
        self,
        view: UserView,
        session_id: str,
        message: str,
        *,
        agent: str | None = None,
        state: Mapping[str, Any] | None = None,
        media: Sequence[Media] = (),
        run_id: str | None = None,
        key: str | None = None,
    ) -> RunHandle:
        """Begin a run, and make the session if need be. `agent` defaults to the session's last.

        With an idempotency `key`, a repeat gets the first request's run. With a `run_id` of the
        caller's, a repeat raises `RunExists`.
        """
        user = view.id
        _check_input(view, message, state or {}, media)
        if key is not None:
            # The id holds both digests, so the journal alone can tell a retry from a misuse.
            body = [message, agent, sorted(state_writes(state)), [m.data for m in media]]
            run_id = f"{digest([session_id, key], 10)}-{digest(body)}"
        async with self._gate(user, session_id):
            header = await self._find(user, session_id)
            if header and (run_id is not None or (agent is None and len(self.dispatchers) > 1)):
                session = await self._session(user, session_id)
                if key is not None and run_id and _is_retry(run_id, session.runs):
                    return self.watch(view, session_id, run_id)
                if run_id in session.runs:
                    raise RunExists(f"Session {session_id!r} has had run {run_id!r} already.")
                if agent is None and session.agent in self.dispatchers:
                    agent = session.agent
            submit = partial(self.root(agent).submit, message, session_id=session_id, user_id=user)
            submit = partial(submit, run_id=run_id, state=state, media=media, **self._deps)
            _check_free(header)
            try:
                return _shown(await self._add(user, session_id, submit), view, user)
            except SessionPaused as error:
                raise _paused(session_id, [view.pending(p, user) for p in error.pending]) from None
            except RunExists:  # Another server took the same request a moment ago.
                if key is None or run_id is None:
                    raise
                return self.watch(view, session_id, run_id)

    async def resume(
        self,
        view: UserView,
        session_id: str,
        decisions: Mapping[str, Decision] | None = None,
        request_id: str | None = None,
    ) -> RunHandle:
        """Go on with the latest run, as its owner.

        A request that repeats a `request_id`, or only decisions that were made, is a retry. It
        gets the run as it goes on, and decides nothing.
        """
        user = (await self.header(view, session_id)).user_id
        if user != view.id and not decisions:
            raise Forbidden("A reviewer resumes a run by deciding. Name what you decide.")
        async with self._gate(user, session_id):
            header = await self.own_header(user, session_id)
            run = await self.latest_run(header)
            for item in (*run.pending(), *(asked.pending for asked in run.asked.values())):
                if decisions and item.id in decisions:
                    view.check_decides(item, decisions[item.id], user)
            made = [_same(run.decisions.get(id), one) for id, one in (decisions or {}).items()]
            if (made and all(made)) or any(r.request_id == request_id for r in run.resumes):
                return self.watch(view, session_id, run.id)
            _check_free(header)
            waiting = [item.id for item in run.pending()]
            for id in decisions or ():
                if id not in (*waiting, *run.decisions, *run.asked):
                    raise NotFound(f"{id!r:.80} is not a pending id. {choices('', waiting)}")
            submit = partial(
                self.root(run.start.agent or None).submit_resume, session_id, decisions
            )
            submit = partial(submit, user_id=user, request_id=request_id, by=view.id, **self._deps)
            try:
                return _shown(await self._add(user, session_id, submit), view, user)
            except RunExists:  # Another server took the same request a moment ago.
                return self.watch(view, session_id, run.id)

    async def cancel(self, view: UserView, session_id: str) -> tuple[bool, list[Pending]]:
        """End the session's run. Gives whether there was one, and the effects left in doubt."""
        session = await self._session(view.id, session_id)
        root = self.dispatchers.get(session.agent) or next(iter(self.dispatchers.values()))
        ended = await root.cancel(session_id, user_id=view.id)
        if not session.runs:
            return ended, []
        result = await self.result(view, session_id, session.runs[-1])
        return ended, result.pending if result.status == "cancelled" else []

    async def delete(self, view: UserView, session_id: str) -> None:
        async with self._gate(view.id, session_id):
            _check_free(await self.own_header(view.id, session_id))
            await self.sessions.delete_session(
                app_name=self.app_name, user_id=view.id, session_id=session_id
            )

    def watch(self, view: UserView, session_id: str, run_id: str) -> RunHandle:
        """A handle for a run that began earlier, in whatever process."""

        async def result() -> RunResult:
            owner = (await self.header(view, session_id)).user_id
            return view.result(await self._await_run(owner, session_id, run_id), owner)

        return RunHandle(session_id, run_id, result)

    async def catch_up(self, header: Header) -> None:
        """If start-up is about to resume this session, do it now, for a client that follows it."""
        if header.status in CUT_SHORT and self._recovery and self._recovery.covers(header.id):
            with suppress(RetinueError):
                await self._resume_cut_short(header)

    def open(self) -> None:
        """Begin, once, to resume the runs that were cut short, in the background."""
        if self._recovery is None:
            self._recovery = Recovery(self.sessions.store, self.app_name, self._resume_cut_short)

    async def drain(self, seconds: float, skip_grace: Callable[[], bool] = bool) -> None:
        """End the recovery, and drain the jobs."""
        self.jobs.draining = True
        if self._recovery is not None:
            await self._recovery.stop()
        await self.jobs.drain(seconds, skip_grace)

    def reopen(self) -> None:
        """As `open`, and after a drain too: tests enter one app many times."""
        if self.jobs.draining:
            self.jobs.draining, self._recovery = False, None
        self.open()

    async def _session(self, user: str, session_id: str) -> Session:
        session = await self.sessions.get_session(
            app_name=self.app_name, user_id=user, session_id=session_id
        )
        if session is None:
            raise _no_session(session_id)
        return session

    async def _result(self, user: str, session_id: str, run_id: str | None) -> RunResult:
        # Any root can read any run: the run's own root adds only the output's type.
        reader = next(iter(self.dispatchers.values()))
        try:
            return await reader.result(session_id, run_id, user_id=user)
        except SessionError as error:
            raise NotFound(error.message) from None

    def _gate(self, user: str, session_id: str) -> asyncio.Lock:
        """A lock held from reading a session until its run begins, so one of two requests wins."""
        return self._gates.setdefault((user, session_id), asyncio.Lock())

    async def _find(self, user: str, session_id: str) -> Header | None:
        """None if the id is free. Another user's session is `NotFound`."""
        check_name("session id", session_id)
        header = await self.sessions.store.header(self.app_name, session_id)
        if header and header.user_id != user:
            raise _no_session(session_id)
        return header

    async def _add(self, user: str, session_id: str, submit: Submit) -> RunHandle:
        try:
            return await self.jobs.add(submit, partial(self._result, user, session_id))
        except SessionError:
            await self.own_header(user, session_id)  # Another user may have taken the id meanwhile.
            raise

    async def _await_run(self, user: str, session_id: str, run_id: str) -> RunResult:
        while (header := await self.own_header(user, session_id)).run_id == run_id:
            if header.status in CUT_SHORT:
                if handle := await self._resume_cut_short(header):
                    return await handle.result()
                root = self.dispatchers.get((await self._session(user, session_id)).agent)
                if wait := getattr(root, "wait", None):
                    with suppress(RetinueError):  # Another worker takes the run over.
                        await wait(session_id, run_id, user_id=user)
                header = await self.own_header(
                    user, session_id
                )  # Another server may have resumed it.
            if header.status != "running":
                break
            if self.jobs.draining and not self.jobs.local:
                raise ShuttingDown("The server is shutting down. Ask again when it is back.")
            await asyncio.sleep(POLL)
        return await self._result(user, session_id, run_id)

    async def _resume_cut_short(self, header: Header) -> RunHandle | None:
        """Resume the run if it is still cut short, and is this server's to resume."""
        user, session_id = header.user_id, header.id
        async with self._gate(user, session_id):
            header = await self.own_header(user, session_id)
            if header.status not in CUT_SHORT:
                return None
            run = await self.latest_run(header)
            root = self.dispatchers.get(run.start.agent)  # Workers resume their own runs.
            if not (isinstance(root, Runner) and should_resume(run, session_id)):
                return None
            submit = partial(root.submit_resume, session_id, user_id=user, **self._deps)
            handle = await self._add(user, session_id, submit)
        logger.info("Resumed the %s run in session %r.", header.status, session_id)
        return handle


def _check_input(
    view: UserView, message: str, state: Mapping[str, Any], media: Sequence[Media]
) -> None:
    if not (message.strip() or media):
        raise BadRequest("The message is empty. Say something, or attach media.")
    if len(message) > MAX_MESSAGE:
        raise TooLarge(f"The message is over {MAX_MESSAGE:,} characters. Send a part of it.")
    # A runner would open a path, and a file with only a name is probably meant as one.
    if not all(isinstance(item, Media) and item.data for item in media):
        raise BadRequest("Media must be sent as content. The server reads no path or URL.")
    for name in state:
        if name.startswith(HIDDEN):
            raise BadRequest(f"The state key {name!r:.80} is Retinue's own. Use another.")
        view.check_sets(name)


def _shown(handle: RunHandle, view: UserView, owner: str) -> RunHandle:
    async def result() -> RunResult:
        return view.result(await handle.result(), owner)

    return RunHandle(handle.session_id, handle.run_id, result)


def _paused(session_id: str, pending: list[Pending]) -> SessionPaused:
    """The runner's own error quotes each prompt, and so the arguments of each call."""
    return SessionPaused(
        f"Session {session_id!r} awaits a decision, so it takes no new message. Resume it with "
        f"one, or cancel it. Pending: {', '.join(item.id for item in pending)}",
        pending=pending,
    )


def _no_session(session_id: str) -> NotFound:
    return NotFound(f"You have no session {session_id!r}. Check the id, or use another.")


def _check_free(header: Header | None) -> None:
    if header and header.status == "running":
        raise SessionBusy(
            f"Session {header.id!r} is busy with run {header.run_id!r}. "
            "Try again when that has ended, or cancel it."
        )


def _is_retry(run_id: str, runs: Sequence[str]) -> bool:
    key = run_id.partition("-")[0]
    if run_id not in runs and any(other.startswith(f"{key}-") for other in runs):
        raise KeyReused(
            "This idempotency key came with another request in this session, so nothing was run. "
            "Use a new key for each message."
        )
    return run_id in runs


def _same(made: Decision | None, asked: Decision) -> bool:
    return made == asked and digest(made) == digest(asked)  # To ==, true is 1.
