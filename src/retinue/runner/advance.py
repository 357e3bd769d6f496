"""Doing what is due in a session: one item of its inbox, or one resume of its run."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress

from retinue.kernel import (
    BaseAgent,
    Failure,
    Limits,
    RetinueError,
    RunCancelled,
    RunStart,
    SessionError,
    StoreError,
    checked,
    get_logger,
)
from retinue.runner import lifecycle
from retinue.runner.decisions import decide, expire
from retinue.sessions.items import ItemOutcome, MessageItem, ResumeItem, StopItem
from retinue.sessions.names import new_id
from retinue.sessions.store import AT_ONCE
from retinue.sessions.tasks import ticket_of
from retinue.sessions.unfinished import goes_on
from retinue.sessions.writer import SessionWriter

logger = get_logger("retinue.worker")


class NothingRun(Exception):
    """The session had no work for this agent, or the item that was due has been refused."""


class DueStep:
    """The next work in a session for the root `agent`, whose system has `agents`."""

    def __init__(self, agent: str, agents: Mapping[str, BaseAgent], guards_input: bool) -> None:
        self._agent = agent
        self._guards_input = guards_input
        self._agents = agents
        self._item_id: str | None = None

    async def admit(self, writer: SessionWriter) -> str | None:
        """Choose the work, and give its item's id if it has one.

        If there is no work, store when there will be, and raise `NothingRun`.
        """
        inbox, run = writer.inbox, writer.journal.run
        await inbox.read()
        for item_id, stop in inbox.of(StopItem):
            inbox.close(item_id, ItemOutcome(stop.run_id))
            if stop.resumable:
                await lifecycle.interrupt(writer, stop.run_id)
            else:
                await lifecycle.cancel(writer, stop.run_id, self._agents)
        if run and run.was_cut_short and not goes_on(run) and writer.lease.header.due == AT_ONCE:
            logger.warning(
                "The run in session %r crashed on each of its last resumes and got no further, so "
                "it may be the cause. It is left as it is: resume or cancel it.",
                writer.session_id,
            )
        time, agent, self._item_id = inbox.next_work()
        if time is None or time > inbox.now() or agent not in ("", self._agent):
            await writer.commit_inbox()
            raise NothingRun
        return self._item_id

    async def prepare(self, writer: SessionWriter) -> None:
        """Record the start of the work, and close its item in the same commit."""
        if self._item_id is None:
            return await lifecycle.resume(writer, {}, None, "", None, self._agents)
        inbox, item = writer.inbox, writer.inbox.open[self._item_id].content
        id = self._item_id.removeprefix(item.prefix)
        try:
            if isinstance(item, MessageItem):
                inbox.close(self._item_id, ItemOutcome(id))
                start = _start_of(item, id)
                is_guarded = self._guards_input and item.reply and not ticket_of(start)
                start = start.replace(held=is_guarded)
                return await lifecycle.begin(writer, start, reply=item.reply)
            assert isinstance(item, ResumeItem)
            inbox.close(self._item_id, ItemOutcome(item.run_id))
            _check_latest(writer, item)
            limits = Limits(**item.limits) if item.limits else None  # type: ignore[arg-type]
            await lifecycle.resume(writer, item.decisions, limits, id, item.by, self._agents)
        except StoreError:
            raise
        except RetinueError as error:
            inbox.close(self._item_id, ItemOutcome(failure=Failure.of(error)))
            await writer.commit_inbox()
            raise NothingRun from None
        if inbox.closed:  # The resume of a finished run records nothing.
            await writer.commit_inbox()


async def take_decisions(
    writer: SessionWriter, agents: Mapping[str, BaseAgent], stopped_at: Collection[str]
) -> None:
    """Record what has been decided for a live run, which has `stopped_at` these pending ids.

    A resume that does more, such as changing a limit, stays in the inbox until the run stops.
    """
    inbox, run = writer.inbox, writer.journal.run
    assert run is not None
    if not (stopped_at or inbox.open):
        return
    rows = writer.journal.rows
    for item_id, item in inbox.of(ResumeItem):
        under_way = {pending.id for pending in run.pending()}.difference(stopped_at)
        if item.decisions and not item.limits and under_way.isdisjoint(item.decisions):
            try:
                _check_latest(writer, item)
                id = item_id.removeprefix(item.prefix)
                decide(writer, item.decisions, id, item.by, agents)
                inbox.take(item_id)
            except RetinueError as error:
                inbox.close(item_id, ItemOutcome(failure=Failure.of(error)))
    expire(writer, inbox.now())
    with suppress(StoreError):  # The run's next commit meets the store's failure too.
        if writer.journal.rows > rows:
            await writer.commit(sync=True)
        elif inbox.closed:
            await writer.commit_inbox()


async def stop_asked_for(writer: SessionWriter) -> RunCancelled | None:
    """The error with which items in the inbox want the live run stopped. They are then closed."""
    run = writer.journal.run
    assert run is not None
    if writer.inbox.is_behind:
        with suppress(StoreError):  # The run's next commit meets the store's failure too.
            await writer.inbox.read()
    stops = [(id, stop) for id, stop in writer.inbox.of(StopItem) if stop.run_id == run.id]
    for item_id, _ in stops:
        writer.inbox.take(item_id)
    if not stops:
        return None
    if all(stop.resumable for _, stop in stops):
        return RunCancelled(lifecycle.INTERRUPTED, code="interrupted")
    return RunCancelled(lifecycle.CANCELLED)


def _start_of(item: MessageItem, run_id: str) -> RunStart:
    return RunStart(
        run_id=run_id,
        message=item.text,
        time=0,
        writes=checked(item.state.items()),
        media=item.media,
        agent=item.agent,
        salt=new_id(),
        queued=True,
        data=item.data,
        task_id=item.task_id,
        caller=item.caller,
    )


def _check_latest(writer: SessionWriter, item: ResumeItem) -> None:
    if writer.journal.run and writer.journal.run.id != item.run_id:
        raise SessionError(
            f"Session {writer.session_id!r} has gone on to a later run, so run {item.run_id!r} was "
            "not resumed. Read the session to see where it stands."
        )
