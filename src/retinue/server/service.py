"""What every protocol shares: the roots, the sessions, and the rules for starting a run."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from functools import partial
from time import monotonic
from typing import Any, Literal, NamedTuple, cast

from retinue._util.backoff import backoff
from retinue.kernel import (
    HIDDEN,
    BaseAgent,
    Caller,
    Decision,
    Media,
    Pending,
    RetinueError,
    RunExists,
    RunLog,
    RunStart,
    RunStatus,
    SessionBusy,
    SessionError,
    SessionLog,
    SessionPaused,
    StoreError,
    choices,
    digest,
    system,
    to_jsonable,
)
from retinue.pool import PooledAgent
from retinue.pool.serving import ServedPool
from retinue.runner import Runner, RunResult, lifecycle
from retinue.runner.job import Dispatcher
from retinue.runner.queued import InboxClient, resume_item
from retinue.server.errors import (
    BadRequest,
    Forbidden,
    KeyReused,
    NotFound,
    ShuttingDown,
    TooLarge,
)
from retinue.server.jobs import Jobs, RunHandle, Submit
from retinue.server.users import EventView, UserView
from retinue.sessions import Header, Session, SessionService, items
from retinue.sessions.feed import Feed
from retinue.sessions.items import MessageItem, StopItem
from retinue.sessions.service import check_name, state_writes
from retinue.sessions.store import Item

MAX_MESSAGE = 4 << 20
MAX_ATTACHMENTS = 100
MAX_CALLER_TOOLS = 128


class StoredRun(NamedTuple):
    """A run of a session, and its `number` there. Only the `latest` can be resumed."""

    log: RunLog
    number: int
    status: RunStatus | Literal["queued"]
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
        pool: ServedPool | None = None,
    ) -> None:
        self.dispatchers = dispatchers
        agents = [root.agent for root in dispatchers.values()]
        used = {b.identity for a in agents for b in system(a.uses()).values() if b is not a}
        roots = [agent.name for agent in agents if agent.identity not in used]
        self.default = roots[0] if len(roots) == 1 else None  # The only one that no other uses.
        self.pool = pool
        self.sessions = session_service
        self.app_name = app_name
        self.secured = secured
        self.many_users = many_users
        runners = [root for root in dispatchers.values() if isinstance(root, Runner)]
        self.jobs = Jobs(max_runs, runners, deps)
        self._deps = {} if deps is None else {"deps": deps}
        self._inbox = InboxClient(session_service)
        self._senders: dict[str, Any] = {
            **dispatchers,
            **{r.agent.name: _sender(r) for r in runners},
        }
        # Any root can read any run or send any signal: a run's own adds only the output's type.
        first = pool.outline if pool else next(iter(dispatchers.values())).agent
        self._reader = Runner(first, app_name=app_name, session_service=session_service)

    def root(self, name: str | None = None) -> Dispatcher:
        """The dispatcher of the root `name`, which may be left out if there is a `default`."""
        name = self.default if name is None else name
        if name is None and not self.dispatchers:
            raise NotFound("A pooled agent's session has the agent's id. /api/agents lists them.")
        if name is None:
            listed = choices("", self.dispatchers)
            raise BadRequest(f"This server has several agents, so name one as 'agent'. {listed}")
        if name not in self.dispatchers:
            raise _no_agent(name, self.dispatchers)
        return self.dispatchers[name]

    def pooled(self, name: str | None) -> PooledAgent | None:
        """The pooled agent `name`, unless a root has that name."""
        if self.pool is None or name is None or name in self.dispatchers:
            return None
        return self.pool.pool.get(name)

    def agent(self, name: str | None) -> BaseAgent:
        """The root `name`, or that of the pooled agent `name`."""
        pooled = self.pooled(name)
        return (pooled.runner if pooled else self.root(name)).agent

    def name_of(self, name: str | None, view: UserView) -> str:
        """The name under which the user reaches the root or pooled agent `name`."""
        agent = self.pooled(name)
        if agent and agent.user_id != view.id:
            raise _no_agent(agent.id, self.dispatchers)
        return agent.id if agent else self.root(name).agent.name

    def is_run_of(self, name: str, session_id: str, run: RunLog) -> bool:
        return session_id == name if self.pooled(name) else run.start.agent == name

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
        header = await self.own_header(view.id, session_id)
        if self.pool and not view.inspects and await self.pool.is_agent(header):
            raise Forbidden("A fork would add an agent to the pool. It needs a user who inspects.")
        # Only a user who inspects knows a run's steps, and may fork at one: "RUN/KEY".
        if at is not None and not (view.inspects and "/" in at):
            await self._result(view.id, session_id, at)
        names = {"app_name": self.app_name, "user_id": view.id, "session_id": session_id}
        return view.session(await self.sessions.fork_session(**names, at=at))

    async def runs(
        self, header: Header, run_id: str | None = None, *, first: int = 0
    ) -> tuple[SessionLog, list[StoredRun]]:
        """A session's log, with its runs from number `first`, or only `run_id` if it has it."""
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
        log = RunLog(RunStart(run_id, text, item.time, agent=item.agent))
        return StoredRun(log, -1, "cancelled" if is_withdrawn else "queued", True)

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
        queue: bool = False,
        steer: bool = False,
        at: datetime | float | None = None,
        caller: Caller | None = None,
    ) -> RunHandle:
        """Begin a run, and make the session if need be. `agent` defaults to the session's last.

        With `queue`, `steer` or `at`, the message goes to the inbox, as with `Runner.enqueue`.
        With an idempotency `key`, a repeat gets the first request's run. With a `run_id` of the
        caller's, a repeat raises `RunExists`.
        """
        user, is_queued = view.id, queue or steer or at is not None
        check_input(view, message, state or {}, media)
        if caller:
            _check_caller(view, caller)
        if key is not None:
            # The id holds both digests, so the store alone can tell a retry from a misuse.
            body = [message, agent, sorted(state_writes(state)), [m.data for m in media]]
            body += [to_jsonable(caller)] if caller else []
            run_id = f"{digest([session_id, key], 10)}-{digest(body)}"
        options: dict[str, Any] = {"session_id": session_id, "user_id": user, "run_id": run_id}
        options |= {"caller": caller} if caller else {}

        async def attempt() -> RunHandle:
            header, name = await self._find(user, session_id), agent
            if header and run_id is not None:
                used = await self._run_ids(header)
                if key is not None:
                    _check_key(run_id, used)
                if run_id in used:
                    raise lifecycle.run_exists(session_id, run_id)
            if header and name is None and len(self.dispatchers) > 1:
                log = await self.sessions.logs.read(header)
                name = (log.start_of(-1).agent if log else "") or header.due_for
                name = name if name in self.dispatchers else None
            sender, deps = await self._sender_for(view, session_id, header, name, agent)
            if not is_queued:
                _check_free(header, even_waiting=True)
                submit = partial(sender.submit, message, state=state, media=media, **options)
                return await self._add(view, user, session_id, partial(submit, **deps))
            if not hasattr(sender, "enqueue"):
                raise BadRequest("This agent's dispatcher has no queue. Send a plain message.")
            self.jobs.check_open()
            job = await sender.enqueue(
                message, state=state, media=media, at=at, steer=steer, **options
            )
            return self.watch(view, session_id, job.run_id)

        try:
            return await self._until_leased(attempt)
        except SessionPaused as error:
            raise _paused(session_id, [view.pending(p, user) for p in error.pending]) from None
        except RunExists:
            if key is None or run_id is None:
                raise
            return self.watch(view, session_id, run_id)
        except SessionError:
            await self.own_header(user, session_id)  # Another user may have taken the id meanwhile.
            raise

    async def resume(
        self,
        view: UserView,
        session_id: str,
        decisions: Mapping[str, Decision] | None = None,
        request_id: str | None = None,
    ) -> RunHandle:
        """Go on with the latest run, as its owner. If other branches run, it takes the decisions.

        A request that repeats a `request_id`, or only decisions that were made, is a retry. It
        gets the run as it goes on, and decides nothing.
        """
        user = (await self.header(view, session_id)).user_id
        if user != view.id and not decisions:
            raise Forbidden("A reviewer resumes a run by deciding. Name what you decide.")

        def is_repeat(run: RunLog) -> bool:
            made = [_same(run.decisions.get(id), one) for id, one in (decisions or {}).items()]
            requests = [each.request_id for each in run.resumes]
            requests += [each.request_id for each in run.decided.values()]
            return bool(made and all(made)) or request_id in requests

        async def attempt() -> RunHandle:
            header = await self.own_header(user, session_id)
            run = await self.latest_run(header)
            for item in (*run.pending(), *(asked.pending for asked in run.asked.values())):
                if decisions and item.id in decisions:
                    view.check_decides(item, decisions[item.id], user)
            if is_repeat(run):
                return self.watch(view, session_id, run.id)
            waiting = [item.id for item in run.pending()]
            for id in decisions or ():
                if id not in (*waiting, *run.decisions, *run.asked):
                    raise NotFound(f"{id!r:.80} is not a pending id. {choices('', waiting)}")
            if decisions and header.status == "running":
                self.jobs.check_open()
                lifecycle.refuse_used(run, decisions)
                content = resume_item(run.id, decisions, by=view.id)
                await self.jobs.wait((await self._inbox.send(header, content, request_id)).taken())
                return self.watch(view, session_id, run.id)
            _check_free(header)
            sender, deps = await self._sender_for(view, session_id, header, run.start.agent or None)
            submit = partial(sender.submit_resume, session_id, decisions, user_id=user)
            submit = partial(submit, request_id=request_id, by=view.id, **deps)
            return await self._add(view, user, session_id, submit)

        try:
            return await self._until_leased(attempt)
        except SessionError:  # The same request may have been taken a moment ago.
            run = await self.latest_run(await self.own_header(user, session_id))
            if not is_repeat(run):
                raise
            return self.watch(view, session_id, run.id)

    async def signal(
        self, view: UserView, session_id: str, name: str, payload: Any, id: str | None
    ) -> None:
        view.check_signals()
        header = await self.sessions.store.header(
            self.app_name, check_name("session id", session_id)
        )
        if header is None or not (header.user_id == view.id or view.user.approves == "all"):
            raise _no_session(session_id)
        await self._reader.signal(session_id, name, payload, id=id, user_id=header.user_id)

    async def withdraw(self, view: UserView, session_id: str, run_id: str) -> None:
        """Take back a queued message. If its run has begun meanwhile, that is cancelled."""
        await self._inbox.send(await self.own_header(view.id, session_id), StopItem(run_id), run_id)

    async def cancel(self, view: UserView, session_id: str) -> tuple[bool, list[Pending]]:
        """End the session's run. Gives whether there was one, and the effects left in doubt."""
        session = await self._session(view.id, session_id)
        root = self.dispatchers.get(session.agent) or next(
            iter(self.dispatchers.values()), self._reader
        )
        ended = await root.cancel(session_id, user_id=view.id)
        if not session.runs:
            return ended, []
        result = await self.result(view, session_id, session.runs[-1])
        return ended, result.pending if result.status == "cancelled" else []

    async def delete(self, view: UserView, session_id: str) -> None:
        _check_free(await self.own_header(view.id, session_id))
        await self.sessions.delete_session(
            app_name=self.app_name, user_id=view.id, session_id=session_id
        )

    def watch(self, view: UserView, session_id: str, run_id: str) -> RunHandle:
        """A handle for a queued message, or for a run that began earlier, in whatever process."""

        async def result() -> RunResult:
            header = await self.header(view, session_id)
            try:
                found = await self.jobs.wait((await self._inbox.job_of(header, run_id)).result())
            except (StoreError, ShuttingDown):
                raise
            except RetinueError:  # The stored result says what became of the run.
                found = await self._result(header.user_id, session_id, run_id)
            return view.result(found, header.user_id)

        return RunHandle(session_id, run_id, result)

    async def takeover(self, view: UserView, header: Header) -> RunHandle | None:
        """The session's run, if that was cut short and is about to be resumed."""
        if header.status in ("crashed", "interrupted") and header.due is not None:
            run = await self.latest_run(header)
            if run.goes_on and (run.start.agent in self.dispatchers or self.pooled(header.id)):
                return self.watch(view, header.id, run.id)
        return None

    async def drain(self, seconds: float, skip_grace: Callable[[], bool] = bool) -> None:
        """Take no more runs and start no effect. Work under way has `seconds` to finish."""
        pools = [self.pool.drain(seconds, skip_grace)] if self.pool else []
        await asyncio.gather(self.jobs.drain(seconds, skip_grace), *pools)

    async def _sender_for(
        self,
        view: UserView,
        session_id: str,
        header: Header | None,
        root: str | None,
        asked_for: str | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """What begins a run in the session, and its `deps`. A pooled agent's session is its own."""
        if self.pool and header and (agent := await self.pool.agent_of(header)):
            if asked_for not in (None, agent.id, agent.template_id):
                raise BadRequest(f"This session is the agent {agent.id!r}. Use another session.")
            return _sender(agent.runner), {"deps": self.pool.pool.deps}
        if agent := self.pooled(root or (None if self.dispatchers else session_id)):
            if self.name_of(agent.id, view) == session_id:
                await agent.session()  # This says that the session has been erased.
            raise BadRequest(
                f"The agent {agent.id!r} has one conversation, and its id is the agent's own. "
                "Give that as the session, thread or context."
            )
        return self._senders[self.root(root).agent.name], self._deps

    async def _session(self, user: str, session_id: str) -> Session:
        session = await self.sessions.get_session(
            app_name=self.app_name, user_id=user, session_id=session_id
        )
        if session is None:
            raise _no_session(session_id)
        return session

    async def _result(self, user: str, session_id: str, run_id: str | None) -> RunResult:
        """A steering message gives the run that read it."""
        read = partial(self._reader.result, session_id, user_id=user)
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

    async def _run_ids(self, header: Header) -> list[str]:
        """The ids of the session's runs, and of the messages that it has been sent."""
        sent = [item.id for item in await self.sessions.store.items(header, closed=True)]
        prefix, log = MessageItem.prefix, await self.sessions.logs.read(header)
        runs = log.run_ids() if log else []
        return [*runs, *(id.removeprefix(prefix) for id in sent if id.startswith(prefix))]

    async def _find(self, user: str, session_id: str) -> Header | None:
        """None if the id is free. Another user's session is `NotFound`."""
        check_name("session id", session_id)
        header = await self.sessions.store.header(self.app_name, session_id)
        if header and header.user_id != user:
            raise _no_session(session_id)
        return header

    async def _add(self, view: UserView, owner: str, session_id: str, submit: Submit) -> RunHandle:
        handle = await self.jobs.add(submit, partial(self._result, owner, session_id))

        async def result() -> RunResult:
            return view.result(await handle.result(), owner)

        return RunHandle(handle.session_id, handle.run_id, result)

    async def _until_leased(self, attempt: Callable[[], Awaitable[RunHandle]]) -> RunHandle:
        """The lease decides between requests. A loser looks again, and finds the winner's run."""
        deadline, pauses = monotonic() + self.sessions.wait, backoff(0.002, 0.1)
        while True:
            try:
                return await attempt()
            except SessionBusy as error:
                if "run_id" in error.details or monotonic() > deadline:
                    raise
            await asyncio.sleep(next(pauses))


def _sender(runner: Runner) -> Runner:
    """A copy of `runner` that does not wait for a session which another holds."""
    sender = copy.copy(runner)
    sender.session_service = copy.copy(runner.session_service)
    sender.session_service.wait = 0
    sender.inbox = InboxClient(runner.session_service)
    return sender


def check_input(
    view: UserView, message: str, state: Mapping[str, Any], media: Sequence[Media]
) -> None:
    if not (message.strip() or media):
        raise BadRequest("The message is empty. Say something, or attach media.")
    if len(message) > MAX_MESSAGE:
        raise TooLarge(f"The message is over {MAX_MESSAGE:,} characters. Send a part of it.")
    _check_attachments(media)
    # A runner would open a path, and a file with only a name is probably meant as one.
    if not all(isinstance(item, Media) and item.data for item in media):
        raise BadRequest("Media must be sent as content. The server reads no path or URL.")
    for name in state:
        if name.startswith(HIDDEN):
            raise BadRequest(f"The state key {name!r:.80} is Retinue's own. Use another.")
        view.check_sets(name)


def _check_attachments(media: Sequence[Media]) -> None:
    if len(media) > MAX_ATTACHMENTS:
        raise BadRequest(f"A message may have {MAX_ATTACHMENTS} attachments. Send fewer at once.")


def _check_caller(view: UserView, caller: Caller) -> None:
    if len(caller.tools) > MAX_CALLER_TOOLS:
        raise BadRequest(f"A request may bring {MAX_CALLER_TOOLS} tools. Offer fewer.")
    if not all(tool.name for tool in caller.tools):
        raise BadRequest("A tool in the request has no name. Give each one.")
    for message in caller.history:
        _check_attachments(message.media)
    for key in caller.cleared:
        view.check_sets(key)


def _paused(session_id: str, pending: list[Pending]) -> SessionPaused:
    """The runner's own error quotes each prompt, and so the arguments of each call."""
    return SessionPaused(
        f"Session {session_id!r} awaits a decision, so it takes no new message. Resume it with "
        f"one, or cancel it. Pending: {', '.join(item.id for item in pending)}",
        pending=pending,
    )


def _no_agent(name: str, served: Iterable[str]) -> NotFound:
    return NotFound(f"No agent {name!r:.200} is served. {choices(name, served)}")


def _no_session(session_id: str) -> NotFound:
    return NotFound(f"You have no session {session_id!r}. Check the id, or use another.")


def _check_free(header: Header | None, *, even_waiting: bool = False) -> None:
    if header and (header.status == "running" or (even_waiting and header.status == "waiting")):
        raise SessionBusy(
            f"Session {header.id!r} is busy with run {header.run_id!r}. Try again when that has "
            'ended, cancel it, or send a message with "queue": true.',
            run_id=header.run_id,
        )


def _check_key(run_id: str, runs: Sequence[str]) -> None:
    key = run_id.partition("-")[0]
    if run_id not in runs and any(other.startswith(f"{key}-") for other in runs):
        raise KeyReused(
            "This idempotency key came with another request in this session, so nothing was run. "
            "Use a new key for each message."
        )


def _same(made: Decision | None, asked: Decision) -> bool:
    return made == asked and digest(made) == digest(asked)  # To ==, true is 1.
