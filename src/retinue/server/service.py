"""The rules for starting, resuming and ending a run, which every protocol shares."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import count
from time import monotonic
from typing import Any

from retinue._util.backoff import backoff
from retinue.kernel import (
    Caller,
    Decision,
    Media,
    Pending,
    RetinueError,
    RunExists,
    RunLog,
    SessionBusy,
    SessionError,
    SessionPaused,
    StoreError,
    choices,
    digest,
    fix_surrogates,
    to_jsonable,
)
from retinue.runner import RunResult, lifecycle
from retinue.runner.decisions import refuse_used
from retinue.runner.queued import InboxClient, resume_item
from retinue.server.errors import BadRequest, Forbidden, KeyReused, NotFound, ShuttingDown
from retinue.server.inputs import NO_CALLER, check_input
from retinue.server.jobs import Jobs, RunHandle, Submit
from retinue.server.reading import Recent, SessionReader, no_session
from retinue.server.roots import Roots
from retinue.server.users import UserView
from retinue.sessions import Header, Session
from retinue.sessions.items import MessageItem, StopItem, has_other_text
from retinue.sessions.service import state_writes
from retinue.sessions.unfinished import goes_on
from retinue.tools.workspace import MANY_USERS


class RunService(SessionReader):
    """A refusal is a `RetinueError`, and `errors.status_of` gives its HTTP status.

    `secured` says that requests need credentials, and `many_users` that these tell users apart.
    """

    def __init__(self, roots: Roots, *, max_runs: int, secured: bool, many_users: bool) -> None:
        super().__init__(roots)
        self.secured = secured
        self.many_users = many_users
        self.jobs = Jobs(max_runs, roots)
        self._inbox = InboxClient(self.sessions)
        self._queued_keys = Recent[tuple[int, str, set[str]]](256)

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
        check_input(view, message, state or (), media, caller or NO_CALLER)
        if key is not None:
            body = [agent, sorted(state_writes(state)), [m.data for m in media]]
            run_id = await self._keyed_id(session_id, key, message, body, caller)
        if self.many_users:
            state = {**(state or {}), MANY_USERS: True}
        options: dict[str, Any] = {"session_id": session_id, "user_id": user, "run_id": run_id}
        options |= {"state": state, "media": media} | ({"caller": caller} if caller else {})

        async def attempt() -> RunHandle:
            header = await self._lookup(session_id)
            if header and header.user_id != user:
                raise no_session(session_id)
            # A runner that gets the session refuses a repeat by itself.
            if header and run_id and (key is not None or is_queued or header.status != "ok"):
                await self._check_is_new(header, run_id, is_keyed=key is not None)
            name = await self._last_root(header) if agent is None else agent
            sender, deps = await self.roots.sender_for(view, session_id, header, name, agent)
            if not is_queued:
                _check_free(header, even_waiting=True)
                submit = partial(sender.submit, message, **options, **deps)
                return await self._add(view, user, session_id, submit)
            if not hasattr(sender, "enqueue"):
                raise BadRequest("This agent's dispatcher has no queue. Send a plain message.")
            self.jobs.check_open()
            job = await sender.enqueue(message, at=at, steer=steer, **options)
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

    async def _keyed_id(
        self, session_id: str, key: str, message: str, body: Sequence[object], caller: Caller | None
    ) -> str:
        """A digest of the key and one of the request, so the store tells a retry from a misuse."""
        if caller:
            bare = caller.replace(context="", history=())  # A guard may erase these too.
            body = [*body, to_jsonable(bare if self.roots.guards_input else caller)]
        first = digest([session_id, key], 10)
        return await self.id_for(
            session_id, message, lambda text: f"{first}-{digest([text, *body])}"
        )

    async def id_for(self, session_id: str, text: str, make: Callable[[object], str]) -> str:
        """The id that `make` derives from a message's `text`, by which any server knows a retry.

        A guard may erase the text, and such an id would let anyone test guesses at it. So under a
        guard `make` gets its length, and the store tells messages of one length apart.
        """
        if not self.roots.guards_input:
            return make(text)
        ids = (make([len(text), number]) for number in count())
        run_id, header = next(ids), await self._lookup(session_id)
        if header and (log := await self.sessions.logs.read(header)) is not None:
            text = fix_surrogates(text)
            while has_other_text(log, await self._message(header, run_id), run_id, text):
                run_id = next(ids)
        return run_id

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

        is_repeat = partial(_is_repeat, decisions or {}, request_id)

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
                refuse_used(run, decisions)
                content = resume_item(run.id, decisions, by=view.id)
                await self.jobs.wait((await self._inbox.send(header, content, request_id)).taken())
                return self.watch(view, session_id, run.id)
            _check_free(header)
            root = run.start.agent or None
            sender, deps = await self.roots.sender_for(view, session_id, header, root)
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
        is_named = name in view.user.signals
        if not (is_named or view.inspects):
            raise Forbidden(
                f"A run trusts a signal, so this user may not send {name!r:.80}. It needs a user "
                "whose signals name it, or who inspects."
            )
        header = await self._lookup(session_id)
        reaches_all = is_named or view.user.approves == "all"
        if header is None or not (reaches_all or header.user_id == view.id):
            raise no_session(session_id)
        await self._any_root.signal(session_id, name, payload, id=id, user_id=header.user_id)

    async def withdraw(self, view: UserView, session_id: str, run_id: str) -> None:
        """Take back a queued message. If its run has begun meanwhile, that is cancelled."""
        await self._inbox.send(await self.own_header(view.id, session_id), StopItem(run_id), run_id)

    async def cancel(self, view: UserView, session_id: str) -> tuple[bool, list[Pending]]:
        """End the session's run. Gives whether there was one, and the effects left in doubt."""
        header = await self.own_header(view.id, session_id)
        root = self.roots.dispatchers.get(await self._last_root(header) or "")
        root = root or next(iter(self.roots.dispatchers.values()), self._any_root)
        ended = await root.cancel(session_id, user_id=view.id)
        if not header.run_id:
            return ended, []
        result = await self.result(view, session_id, header.run_id)
        return ended, result.pending if result.status == "cancelled" else []

    async def fork(self, view: UserView, session_id: str, at: str | None) -> Session:
        header = await self.own_header(view.id, session_id)
        if self.roots.pool and await self.roots.pool.is_agent(header):
            view.check_inspects("A fork would add an agent to the pool.")
        # Only a user who inspects knows a run's steps, and may fork at one: "RUN/KEY".
        if at is not None and not (view.inspects and "/" in at):
            await self._result(view.id, session_id, at)
        names = {"app_name": self.app_name, "user_id": view.id, "session_id": session_id}
        return view.session(await self.sessions.fork_session(**names, at=at))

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
            run, roots = await self.latest_run(header), self.roots
            if goes_on(run) and (run.start.agent in roots.dispatchers or roots.pooled(header.id)):
                return self.watch(view, header.id, run.id)
        return None

    async def _last_root(self, header: Header | None) -> str | None:
        """The root that the session used last, if there are several and it is one of them."""
        if header is None or len(self.roots.dispatchers) < 2:
            return None
        log = await self.sessions.logs.read(header)
        name = (log.start_of(-1).agent if log else "") or header.due_for
        return name if name in self.roots.dispatchers else None

    async def _check_is_new(self, header: Header, run_id: str, *, is_keyed: bool) -> None:
        log, key = await self.sessions.logs.read(header), _key_of(run_id)
        runs = log.run_ids() if log else []
        was_queued = not is_keyed or key in await self._keys_sent(header)
        if run_id in runs or (was_queued and await self._message(header, run_id)):
            raise lifecycle.run_exists(header.id, run_id)
        if is_keyed and (was_queued or any(other.startswith(key) for other in runs)):
            raise KeyReused(
                "This idempotency key came with another request in this session, so nothing was "
                "run. Use a new key for each message."
            )

    async def _keys_sent(self, header: Header) -> set[str]:
        """The keys of the messages that the session's inbox has had. Only new items are read."""
        after, last, keys = self._queued_keys.get(header.uid, (0, "", set()))
        sent = await self.sessions.store.items(header, after, closed=True)
        if last and not (sent and sent[0].id == last):  # A backup has been restored.
            sent, keys = await self.sessions.store.items(header, closed=True), set()
        keys.update(_key_of(item.id.removeprefix(MessageItem.prefix)) for item in sent)
        if sent:
            self._queued_keys[header.uid] = sent[-1].number - 1, sent[-1].id, keys
        return keys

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


def _paused(session_id: str, pending: list[Pending]) -> SessionPaused:
    """The runner's own error quotes each prompt, and so the arguments of each call."""
    return SessionPaused(
        f"Session {session_id!r} awaits a decision, so it takes no new message. Resume it with "
        f"one, or cancel it. Pending: {', '.join(item.id for item in pending)}",
        pending=pending,
    )


def _check_free(header: Header | None, *, even_waiting: bool = False) -> None:
    if header and (header.status == "running" or (even_waiting and header.status == "waiting")):
        raise SessionBusy(
            f"Session {header.id!r} is busy with run {header.run_id!r}. Try again when that has "
            'ended, cancel it, or send a message with "queue": true.',
            run_id=header.run_id,
        )


def _key_of(run_id: str) -> str:
    return run_id.partition("-")[0] + "-"


def _is_repeat(decisions: Mapping[str, Decision], request_id: str | None, run: RunLog) -> bool:
    made = {id: run.decisions.get(id) for id in decisions}
    if made and made == decisions and digest(made) == digest(decisions):  # To ==, true is 1.
        return True
    return request_id in [r.request_id for r in run.resumes] + [
        d.request_id for d in run.decided.values()
    ]
