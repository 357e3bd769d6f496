"""The way into the engine: the call tree of one run, from its start or a resume to its stop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from retinue.kernel.engine import calls, outputs
from retinue.kernel.engine.context import FrameContext
from retinue.kernel.engine.frame import Frame
from retinue.kernel.engine.retracting import amend
from retinue.kernel.engine.run import RunContext, RunSettings, TakeDecisions, Writer
from retinue.kernel.interfaces import BaseAgent
from retinue.kernel.journal.publishing import SharedChanges, shared_changes
from retinue.kernel.journal.records import Operation, RunStop, Withdrawn, ancestors, now
from retinue.kernel.journal.retraction import unjudged
from retinue.kernel.journal.run_log import RunLog
from retinue.kernel.journal.state import BranchState
from retinue.kernel.types.errors import (
    AgentError,
    BadEdit,
    Blocked,
    ReplayMismatch,
    RetinueError,
    RunCancelled,
    Suspend,
)
from retinue.kernel.types.events import Event, ModelRetry, ModelStart, Status, TextDelta
from retinue.kernel.types.failure import Failure, as_agent_error
from retinue.kernel.types.jsonable import fix_surrogates
from retinue.kernel.types.messages import Message, Reply
from retinue.kernel.types.secrets import mask

CUT_SHORT = "[This reply was cut short.]"
ROOT = Operation("call")
ENDED = RunCancelled("The run has ended.")


class CallTree:
    """Runs the root agent against the latest run in the journal of `writer`.

    To resume is to do the same again: each verb that has its result in the journal gives that.
    """

    def __init__(
        self,
        settings: RunSettings,
        writer: Writer,
        deps: Any,
        listener: Callable[[Event], None] | None,
        take_decisions: TakeDecisions,
    ) -> None:
        self._run = run = RunContext(settings, writer, deps, listener, FrameContext, take_decisions)
        messages = run.journal.conversation()
        self._root = Frame(
            run=run,
            parent=None,
            key="",
            operation=ROOT,
            node=settings.root,
            task=asyncio.current_task(run.loop),
            state=run.journal.start_state(),
            messages=messages,
            message=messages[-1],
            model=settings.model,
            rules=settings.rules,
        )
        self._first_record = len(run.log.records)
        self.events = run.events
        self.limits = run.limits

    @property
    def agents(self) -> dict[str, BaseAgent]:
        """The system's agents, and those that were made during the run."""
        return self._run.agents

    def abort(self, error: RetinueError) -> None:
        """Let no more work start. To stop work under way, cancel the task that runs the tree."""
        self._run.abort(error)

    def drain(self, error: RetinueError) -> None:
        """Abort with `error` when an effect is next about to start."""
        self._run.draining = error

    async def run(self) -> BaseException | None:
        """Run until the root agent replies, or else return what stopped it."""
        run, agent = self._run, self._root.node.agent
        try:
            await calls.call(self._root, agent, None)
            return None
        except BaseException as error:
            if run.aborted:
                return run.aborted.error
            return as_agent_error(error, (agent.name,)) if isinstance(error, Exception) else error

    def shared_changes(self) -> SharedChanges:
        """What the run has to publish, once its root agent has replied."""
        self._run.record_reads()
        return shared_changes(self._run.log, self._root.state)

    def stop(self, error: BaseException | None) -> Status:
        """Record how the run stopped, given what `run` returned. It takes no record after that."""
        run, status = self._run, _status_of(error)
        failed = error is not None and status not in ("paused", "blocked")
        for retraction in run.retractions:
            amend(run, retraction, "", checks_under=None)
        if error is not None:
            status = self._leave_unfinished(status, error)
        record = RunStop(
            status=status,
            seconds=run.elapsed_ms() / 1000,
            changes=self._root.changes if error is None else [],
            error=mask(fix_surrogates(str(error))) if failed else "",
            failure=Failure.of(error) if error is not None and failed else None,
            time=now(),
            reply=fix_surrogates(error.reply) if isinstance(error, Blocked) else "",
            cut_short=self._cut_short() if isinstance(error, RunCancelled) else {},
        )
        run.record(record)
        run.abort(ENDED)
        run.ended = True
        run.events.close()
        run.log.counted = run.events.counted
        if run.awaiting_verdict:
            stands = not run.log.withholds
            for use in run.awaiting_verdict:
                use(stands)
        return status

    def _leave_unfinished(self, status: Status, error: BaseException) -> Status:
        """Record what a run with no reply takes back, and give its status."""
        run, log = self._run, self._run.log
        for amendment in unjudged(log) if status in ("cancelled", "blocked") else ():
            run.record(amendment)
        if log.decided and (ids := self._not_accepted(error)):
            run.record(Withdrawn(ids, Failure.of(error) if isinstance(error, BadEdit) else None))
        is_waiting = status == "paused" and log.open_waits() and not log.pending()
        return "waiting" if is_waiting else status

    def _cut_short(self) -> dict[str, Message]:
        """By key, the text that was streamed to the user and that no result holds."""
        log, pieces = self._run.log, dict[str, list[TextDelta]]()
        speakers = set(log.called)
        for event in self.events.read() if log.admitted else ():
            if isinstance(event, ModelStart | ModelRetry):
                pieces.pop(event.key, None)
                if isinstance(event, ModelStart) and not event.private:
                    speakers.add(event.key)
            elif isinstance(event, TextDelta) and event.text and event.key in speakers:
                pieces.setdefault(event.key, []).append(event)
        said = {}
        for key, deltas in pieces.items():
            if not log.is_closed(key) and log.invoked.keys().isdisjoint(ancestors(key)):
                text = fix_surrogates("".join(delta.text for delta in deltas))
                said[key] = Message("assistant", f"{text}\n\n{CUT_SHORT}", deltas[0].agent)
        return said

    def _not_accepted(self, error: BaseException | None) -> tuple[str, ...]:
        """The decisions that replay refused, or that changed code kept it from reaching."""
        log = self._run.log
        if isinstance(error, ReplayMismatch | BadEdit):
            return tuple(log.unused_decisions())
        if not isinstance(error, AgentError):
            return ()
        latest = log.records[self._first_record :]
        reached = {getattr(record, "key", None) for record in latest}
        return tuple(id for id, key in log.unused_decisions().items() if key not in reached)

    def outcome(self) -> tuple[BranchState, list[Message]]:
        """What `Journal.outcome` gives once the run is "ok", without going over its records."""
        earlier = self._run.journal.messages
        return self._root.state, earlier + self._root.messages[len(earlier) :]


def reply_of(log: RunLog | None, agents: dict[str, BaseAgent]) -> Reply:
    """The reply of a run that is "ok" or "blocked", with its typed output. Another's is empty."""
    if log and log.status == "blocked":
        return log.reply
    return outputs.load(done, agents, {}) if log and (done := log.last_call) else Reply()


def _status_of(error: BaseException | None) -> Status:
    if error is None:
        return "ok"
    if isinstance(error, Suspend | BadEdit):
        return "paused"
    if isinstance(error, Blocked):
        return "blocked"
    if isinstance(error, RunCancelled):
        return "cancelled" if error.code == RunCancelled.code else "interrupted"
    return "failed" if isinstance(error, RetinueError) else "interrupted"
