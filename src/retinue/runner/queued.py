"""Sending to a session's inbox, and waiting on the store for what comes of it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import count
from math import inf
from typing import Any

from retinue.kernel import (
    SHUTDOWN,
    BaseAgent,
    Decision,
    Limits,
    RetinueError,
    RunCancelled,
    RunLog,
    SessionError,
    UsageError,
    clock,
    events,
    fix_surrogates,
)
from retinue.runner.decisions import refuse_repeat, refuse_used, storable
from retinue.runner.result import RunResult, result_of
from retinue.runner.scheduler import POLL, Scheduler, found_held
from retinue.runner.task import Listener, RunTask
from retinue.sessions import Feed, Header, SessionService, Store, items, tasks
from retinue.sessions.items import ItemOutcome, MessageItem, ResumeItem, StopItem
from retinue.sessions.names import new_id
from retinue.sessions.unfinished import goes_on

FIRST_PAUSE = 0.01


class SessionWatch:
    """A waiter's view of a session. With a `scheduler`, it begins the work that is due.

    `own` is the last work that it did itself, once that has ended.
    """

    def __init__(
        self, store: Store, header: Header, scheduler: Scheduler | None, deps: Any
    ) -> None:
        self.header = header
        self.own: RunTask | None = None
        self.changed = asyncio.Event()
        self._store = store
        self._scheduler = scheduler
        self._deps = deps
        self._task: RunTask | None = None
        self._was_held = False
        self._left = inf  # The seconds until the session is due.
        self._pause = FIRST_PAUSE
        self._noticed: object = None

    @property
    def is_live(self) -> bool:
        return self._task is not None or self.header.status == "running"

    @property
    def is_due(self) -> bool:
        return self._left <= 0

    def has_news(self) -> bool:
        """Whether the session has changed since this was last asked."""
        before, self._noticed = self._noticed, (self.header, self.is_due)
        return before != self._noticed

    async def look(self) -> None:
        self.changed.clear()
        clock.waiters[self], self._was_held = 0, False
        if self._task and self._task.task.done():
            self.own, self._task = self._task, None
            self._was_held = found_held(self.own)
        before, self.header = self.header, await items.current(self._store, self.header)
        due = None if self.is_live else self.header.due
        self._left = inf if due is None else due - await self._store.now()
        self._pause = min(2 * self._pause, POLL) if self.header == before else FIRST_PAUSE

    async def look_again(self) -> None:
        """Look once the session may have changed."""
        if self._scheduler and not self._task:
            if self._scheduler.is_draining:
                raise RunCancelled("The runner was closed during the wait.", code=SHUTDOWN)
            if self.is_due and not self._was_held:
                self._task = self._scheduler.start(self.header, self._deps)
            if self._task:
                self._task.task.add_done_callback(lambda _: self.changed.set())
        if not (self.is_live or self.is_due):
            clock.waiters[self] = clock.time() + self._left
        pause = self._pause if self.is_due else min(self._pause, self._left)
        with suppress(TimeoutError):
            async with asyncio.timeout(clock.pause(pause)):
                await self.changed.wait()
        if clock.is_virtual and not self.changed.is_set():
            clock.skip(min(clock.waiters.copy().values()) - clock.time())
        await self.look()


class InboxClient:
    """With a `scheduler`, a caller who waits does the work that nobody else does.

    Without one it needs nothing but the store. `agents` give results their typed outputs.
    """

    def __init__(
        self,
        service: SessionService,
        agents: dict[str, BaseAgent] | None = None,
        scheduler: Scheduler | None = None,
    ) -> None:
        self.service = service
        self.agents = agents or {}
        self.scheduler = scheduler

    async def send(
        self,
        header: Header,
        content: MessageItem | ResumeItem | StopItem,
        id: str | None = None,
        *,
        at: float = 0.0,
        deps: Any = None,
    ) -> QueuedJob:
        """Store `content`. `deps` serve a run only if waiting for the job is what does the work."""
        id, store = id or new_id(), self.service.store
        await items.send(store, header, content, id, at)
        run_id = id if isinstance(content, MessageItem) else content.run_id
        if isinstance(content, StopItem):
            # A holder that begins the run after this learns of the item from its first commit.
            await store.flag_cancel(header.replace(run_id=run_id))
        return QueuedJob(self, header, content.prefix + id, run_id, deps)

    async def job_of(self, header: Header, run_id: str) -> QueuedJob:
        """The job of a run that has begun, or of a message that was sent, by whoever."""
        job = QueuedJob(self, header, MessageItem.prefix + run_id, run_id, None)
        was_sent = await self.service.store.item(header, MessageItem.prefix + run_id)
        if (await self.service.read(header)).find(run_id) is not None:
            job._outcome = ItemOutcome(run_id)
        elif not was_sent:
            raise SessionError(f"Session {header.id!r} has no run {run_id!r:.80}. Check the ids.")
        return job

    async def wait(self, header: Header, deps: Any = None) -> RunResult:
        """The latest run's result, once that has ended or needs a person, and nothing is due."""
        later = await self._scheduled_message(header)
        if later:
            await QueuedJob(self, header, later, "", deps).taken()
        while True:
            if busy := await self._busy_tasks(header):
                following = [self._follow_task(task, header, deps) for task in busy]
                await asyncio.gather(self._settle(header, deps), *following)
            watch = await self._settle(header, deps)
            # A task sends its result before it ends, so the parent is read after its tasks.
            is_quiet = not await self._busy_tasks(header)
            if is_quiet and await items.current(self.service.store, header) == watch.header:
                return await self.result(watch, watch.header.run_id or None)

    async def _settle(self, header: Header, deps: Any) -> SessionWatch:
        async with self.watching(header, deps) as watch:
            while watch.is_live or watch.is_due or _is_not_done(watch.header):
                await watch.look_again()
        return watch

    async def _busy_tasks(self, header: Header) -> list[Header]:
        """The session's tasks that go on with no person's help."""
        found = await tasks.tasks_of(self.service.store, header)
        now = await self.service.store.now() if found else 0.0
        return [
            task
            for task in found
            if task.status in ("running", "waiting") or (task.due is not None and task.due <= now)
        ]

    async def _follow_task(self, task: Header, parent: Header, deps: Any) -> None:
        with suppress(SessionError):  # The task was deleted meanwhile.
            await self._settle(task, deps)
        await self._settle(parent, deps)

    async def _scheduled_message(self, header: Header) -> str | None:
        """The next message for later that was sent since the last run ended, if none is due."""
        if header.due is None or header.status not in ("ok", "blocked", "failed", "cancelled"):
            return None
        found, now = await self.service.store.items(header), await self.service.store.now()
        messages = [item for item in found if item.id.startswith(MessageItem.prefix)]
        if not messages or any(item.not_before <= now for item in messages):
            return None
        stop = (await self.service.read(header)).run().stop
        fresh = [item for item in messages if stop and item.time >= stop.time]
        return min(fresh, key=lambda item: item.not_before).id if fresh else None

    async def result(self, watch: SessionWatch, run_id: str | None) -> RunResult:
        """What `run` would have returned or raised for a run that has stopped."""
        log, number, status = await self.service.read_run(watch.header, run_id)
        run = log.run(number)
        if watch.own and watch.own.stop is not None and watch.own.stop == run.stop:
            return watch.own.task.result()  # It has the events, and an error's traceback.
        journal, header = await log.journal(number), watch.header
        journal.shared.stored = await self.service.store.shared(header.app_name, header.user_id)
        result = result_of(journal, status, self.agents)
        if status in ("ok", "paused", "waiting", "blocked"):
            return result
        error = _error_of(run)
        error.result, result.error, result.error_code = result, str(error), error.code
        raise error

    @asynccontextmanager
    async def watching(self, header: Header, deps: Any) -> AsyncIterator[SessionWatch]:
        self.service.locks.refuse_if_mine(header)
        scheduler = None if self.scheduler and self.scheduler.is_draining else self.scheduler
        watch = SessionWatch(self.service.store, header, scheduler, deps)
        try:
            async with items.woken(self.service.store, header.app_name, header.id, watch.changed):
                await watch.look()
                yield watch
        finally:
            clock.waiters.pop(watch, None)


class QueuedJob:
    """An item of an inbox, and the run that comes of it, in whichever process.

    Once a steering message has been taken, `run_id` is that of the run that read it.
    """

    def __init__(
        self, client: InboxClient, header: Header, item_id: str, run_id: str, deps: Any
    ) -> None:
        self.session_id = header.id
        self.run_id = run_id
        self._client = client
        self.header = header
        self._item_id = item_id
        self._deps = deps
        self._outcome: ItemOutcome | None = None

    async def taken(self) -> None:
        """Wait until a run has the item, or raise why it was refused or withdrawn."""
        async with self._client.watching(self.header, self._deps) as watch:
            while not await self.is_taken():
                await watch.look_again()

    async def result(self, *, through_waits: bool = False) -> RunResult:
        """Wait for what `run` would return or raise. Giving up the wait does not stop the run.

        With `through_waits`, a run that waits for a signal or a time has not stopped.
        """
        async with self._client.watching(self.header, self._deps) as watch:
            while not (await self.is_taken() and await self._has_stopped(watch, through_waits)):
                await watch.look_again()
        if self._item_id.startswith(ResumeItem.prefix):
            log = await self._client.service.read(watch.header)
            run = log.run(log.find(self.run_id) or 0)
            if refusal := run.refusal_of(self._item_id.removeprefix(ResumeItem.prefix)):
                raise refusal.error()
        return await self._client.result(watch, self.run_id)

    async def stop(self) -> None:
        """Interrupt the run, which can be resumed. A message that has not begun is withdrawn."""
        with suppress(RetinueError):
            await self.is_taken()
        client, store = self._client, self._client.service.store
        stopping = await client.send(self.header, StopItem(self.run_id, resumable=True))
        header = await items.current(store, self.header)
        is_live = (header.status, header.run_id) == ("running", self.run_id)
        if is_live and not client.service.locks.is_mine(header):
            await stopping.taken()

    async def withdraw(self) -> None:
        """As `stop`, but an item that was refused stops nothing: its run is someone else's."""
        await self.is_taken()
        await self.stop()

    async def is_taken(self) -> bool:
        if self._outcome is None:
            item = await self._client.service.store.item(self.header, self._item_id)
            self._outcome = items.outcome_of(item) if item else None
        if self._outcome is None:
            return False
        if self._outcome.failure:
            raise self._outcome.failure.error()
        self.run_id = self._outcome.run_id
        return True

    async def _has_stopped(self, watch: SessionWatch, through_waits: bool) -> bool:
        """Whether the run stays as it is for now."""
        header, is_latest = watch.header, watch.header.run_id == self.run_id
        if (watch.is_live and is_latest) or not watch.has_news():
            return False
        if (run := (await self._client.service.read(header)).run()).id != self.run_id:
            return True
        if run.stop is None and not (is_latest and header.status == "crashed"):
            return False
        if through_waits and run.status == "waiting":
            return False
        return not (goes_on(run) or (run.is_suspended and watch.is_due))


def resume_item(
    run_id: str,
    decisions: Mapping[str, Decision],
    limits: Limits | None = None,
    by: str | None = None,
) -> ResumeItem:
    """The arguments of `resume` as they are stored. Whoever takes the item checks the rest."""
    for id, decision in decisions.items():
        if not (isinstance(id, str) and isinstance(decision, Decision)):
            raise UsageError(
                f"{id!r:.80}: {decision!r:.80} is no decision. Give a pending id, and Allow(), "
                "Deny(...), Answer(...) or Retry()."
            )
    stored = {fix_surrogates(id): storable(id, each) for id, each in decisions.items()}
    return ResumeItem(run_id, stored, limits.changes() if limits else {}, by)


async def hand_over(
    client: InboxClient,
    content_for: Callable[[str], ResumeItem],
    request_id: str | None,
    deps: Any,
    header: Header,
    begun: Callable[[str, str], None],
    listener: Listener,
) -> RunResult | None:
    """Send decisions to the run that holds the session, if a run does, and see it to its stop."""
    service = client.service
    service.locks.refuse_if_mine(header)
    if (header := await items.current(service.store, header)).status != "running":
        return None
    log, number, _ = await service.read_run(header, header.run_id)
    journal = await log.journal(number)
    assert journal.run is not None
    content = content_for(header.run_id)
    refuse_repeat(journal, request_id or "")
    refuse_used(journal.run, content.decisions)
    async with AsyncExitStack() as stack:
        if listener:
            feed = Feed(service.logs, header.app_name, header.user_id, header.id)
            await stack.enter_async_context(feed.opened())
        job = await client.send(header, content, request_id, deps=deps)
        await job.taken()
        begun(header.id, job.run_id)
        if listener:
            numbers = count()
            async for event in feed.events(after=feed.last, run_id=job.run_id, until=job.result()):
                if not isinstance(event, events.RunStarted | events.RunEnded):
                    event.seq = next(numbers)
                    listener(event)
    return await job.result()


def _is_not_done(header: Header) -> bool:
    """Whether the session's run waits, or its first message is yet to be answered."""
    return header.status == "waiting" or (header.status == "new" and header.due is not None)


def _error_of(run: RunLog) -> RetinueError:
    if run.stop and run.stop.failure and run.stop.error:
        return run.stop.failure.error()
    return RunCancelled(
        f"Run {run.id!r} was cut short, and nothing resumes it: it crashed again and again, or a "
        "later message closed it. Read the workers' logs, then resume it or send a new message.",
        code="interrupted",
    )
