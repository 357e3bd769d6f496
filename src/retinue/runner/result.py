"""What a run gives back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic

from msgspec import Struct

from retinue.kernel import (
    TEMP,
    BaseAgent,
    BranchState,
    Done,
    Event,
    Journal,
    LiveEvents,
    Media,
    Message,
    Output,
    Pending,
    Requested,
    RunStatus,
    SessionLog,
    Usage,
    Wait,
    detached,
    media_in,
    reply_of,
    shared_values,
    total,
    visible,
)
from retinue.sessions import Header, SessionService


class ResultSource(Struct):
    """What the large parts of a result are copied from, if they are ever read."""

    values: Mapping[str, Any] = {}
    shared: Mapping[str, bytes] = {}
    messages: Sequence[Message] = ()
    requests: Sequence[Requested] = ()
    over: bool = False
    events: LiveEvents | None = None
    finished: Sequence[Done] = ()
    first: int = 0  # The index of the run's own message.
    unread: tuple[SessionLog, int] | None = None  # The run whose `values` and `messages` are owed.


@dataclass(repr=False)
class RunResult(Generic[Output]):
    """A run that is "ok", "paused", "waiting" or "blocked".

    An error's `.result` is "failed" or "cancelled", and has that error's `error` and `error_code`.
    `agent` names who replied. `pending` is what people must decide, and `waits` the times and
    signals that the run waits for. Times are seconds since the epoch. Its JSON form holds the
    fields, without state, messages, media, events or usage.
    """

    status: RunStatus
    text: str
    output: Output
    agent: str
    pending: list[Pending]
    session_id: str
    run_id: str
    error: str | None = None
    error_code: str | None = None
    warnings: list[str] = field(default_factory=list)
    started_at: float = 0.0
    ended_at: float | None = None
    waits: list[Wait] = field(default_factory=list)
    _source = ResultSource()

    @cached_property
    def state(self) -> dict[str, Any]:
        source = self._whole_source()
        state, over = visible({**shared_values(source.shared), **source.values}), source.over
        return {k: v for k, v in state.items() if not (over and k.startswith(TEMP))}

    @cached_property
    def messages(self) -> list[Message]:
        """The session's whole conversation."""
        return detached(self._whole_source().messages)

    @cached_property
    def media(self) -> list[Media]:
        """The files that the run's tools and agents made, at any depth, in the order declared."""
        return list(media_in(self._source.finished))

    @cached_property
    def events(self) -> list[Event]:
        """The events of the call that gave this result."""
        return self._source.events.read() if self._source.events else []

    @cached_property
    def usage(self) -> Usage:
        """What the run used, over all its resumes."""
        return total(request.usage for request in self._source.requests)

    @property
    def usage_by_agent(self) -> dict[str, Usage]:
        """What each agent's own model calls used."""
        return _summed((request.agent, request.usage) for request in self._source.requests)

    @property
    def usage_by_model(self) -> dict[str, Usage]:
        return _summed(share for request in self._source.requests for share in request.by_model)

    def _whole_source(self) -> ResultSource:
        # This coroutine yields only to give other tasks a turn, so it needs no event loop.
        for _ in read_conversation(self).__await__():
            pass
        return self._source

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_source": self._whole_source()}

    def __str__(self) -> str:
        if self.status in ("ok", "blocked"):
            return self.text
        awaited = [f"{item.kind} {item.id}: {item.prompt}" for item in self.pending]
        awaited += [f"for {wait}" for wait in self.waits]
        return f"<{self.status} {self.error or '; '.join(awaited)}>"

    def __repr__(self) -> str:
        return f"RunResult(status={self.status!r}, text={self.text!r}, agent={self.agent!r})"


def result_of(
    journal: Journal,
    status: RunStatus,
    agents: dict[str, BaseAgent],
    outcome: tuple[BranchState, list[Message]] | None = None,
    events: LiveEvents | None = None,
) -> RunResult:
    """The result of the journal's latest run. A live run knows its `outcome` already."""
    run = journal.run
    assert run is not None
    state, messages = outcome or journal.outcome()
    reply, stop = reply_of(run if status in ("ok", "blocked") else None, agents), run.stop
    # An effect that is under way is not in doubt.
    pending = [item for item in run.pending() if status != "running" or item.kind != "in_doubt"]
    result = RunResult(
        status=status,
        text=reply.text,
        output=reply.output,
        agent=reply.agent or (pending[0].agent if pending else ""),
        pending=pending,
        session_id=journal.session_id,
        run_id=run.id,
        error=(stop and stop.error) or None,
        error_code=stop.failure.code if stop and stop.failure else None,
        warnings=list(run.warnings),
        started_at=run.start.time,
        ended_at=stop.time if stop else None,
        waits=run.waits() if run.awaited else [],
    )
    result._source = ResultSource(
        journal.shared.values | state.values,
        journal.shared.stored,
        messages,
        run.requests.copy(),
        run.over,
        events,
        () if status == "blocked" else list(run.done.values()),
        len(journal.messages) - 1,
    )
    return result


async def read_result(
    service: SessionService, header: Header, run_id: str | None, agents: dict[str, BaseAgent]
) -> RunResult:
    """A run as it stands. Earlier runs are decoded only if its state or messages are read."""
    log, number, status = await service.read_run(header, run_id)
    alone = Journal(header.id)
    alone.run = log.run(number)
    alone.shared.stored = await service.store.shared(header.app_name, header.user_id)
    result = result_of(alone, status, agents, (alone.start_state(), []))
    result._source.unread = log, number
    return result


async def read_conversation(result: RunResult) -> None:
    """Prepare the result's state and messages, which in a long session would block the loop."""
    if unread := (source := result._source).unread:
        journal = await unread[0].journal(unread[1])
        journal.shared.stored = source.shared
        state, source.messages = journal.outcome()
        source.values = journal.shared.values | state.values
        source.first, source.unread = len(journal.messages) - 1, None


def messages_of_run(result: RunResult) -> list[Message]:
    """The conversation from the run's own message on, at no cost for what came before."""
    source = result._whole_source()
    return detached(source.messages[source.first :])


def _summed(shares: Iterable[tuple[str, Usage]]) -> dict[str, Usage]:
    sums: dict[str, Usage] = {}
    for name, usage in shares:
        if usage.requests:
            sums[name] = sums.get(name, Usage()) + usage
    return sums
