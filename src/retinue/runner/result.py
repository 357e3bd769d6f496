"""What a run gives back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct, field

from retinue.kernel import outputs
from retinue.kernel.agent import BaseAgent
from retinue.kernel.data import plain
from retinue.kernel.events import Event, EventLog
from retinue.kernel.history import detached
from retinue.kernel.journal import Journal
from retinue.kernel.messages import Message, Reply, Usage
from retinue.kernel.pending import Pending
from retinue.kernel.scope import Scope, visible


class RunResult(Struct, kw_only=True):
    """A run that is "ok" or "paused". The `.result` of an error is "failed" or "cancelled".

    `agent` names who replied. `messages` is the session's whole conversation. `usage` covers the
    run over all its resumes; `events` only the call that gave this result. `error` is the message
    of what stopped it, if it is neither ok nor paused.
    """

    status: str
    text: str
    output: Any
    agent: str
    state: dict[str, Any]
    messages: list[Message]
    pending: list[Pending]
    usage: Usage
    session_id: str
    run_id: str
    error: str | None = None
    _spent: Sequence[Any] = ()  # As `Turn.spent`.
    _log: EventLog = field(default_factory=EventLog)

    @property
    def events(self) -> list[Event]:
        return self._log.read()

    @events.setter
    def events(self, events: list[Event]) -> None:
        self._log = EventLog()
        self._log.filled = events

    @property
    def usage_by_agent(self) -> dict[str, Usage]:
        """What each agent's own model calls used."""
        return _sums(zip(self._spent[::3], self._spent[2::3], strict=True))

    @property
    def usage_by_model(self) -> dict[str, Usage]:
        return _sums(zip(self._spent[1::3], self._spent[2::3], strict=True))

    def __str__(self) -> str:
        if self.status == "ok":
            return self.text
        waits = "; ".join(f"{item.kind} {item.id}: {item.prompt}" for item in self.pending)
        return f"<{self.status} {self.error or waits}>"

    def __repr__(self) -> str:
        return f"RunResult(status={self.status!r}, text={self.text!r}, agent={self.agent!r})"


def result_of(
    journal: Journal,
    session_id: str,
    status: str,
    agents: Mapping[str, BaseAgent],
    outcome: tuple[Scope, list[Message]] | None = None,
) -> RunResult:
    """The result of the journal's latest run. A live run knows its `outcome` already."""
    turn, reply = journal.turn, Reply()
    assert turn is not None
    scope, messages = outcome or journal.outcome()
    if turn.stop and status == "ok":
        last = max([effect for effect in turn.stop.effects if type(effect) is int])
        reply = outputs.load(turn.done[str(last)], agents, {})
    state, pending = visible(scope.values) if scope.values else {}, []
    if not turn.over:
        for item in turn.pending():
            if status != "running" or item.kind != "in_doubt":  # Under way, it is not in doubt.
                pending.append(item.replace(arguments=plain(item.arguments)))
    elif state:
        state = {key: value for key, value in state.items() if not key.startswith("temp:")}
    return RunResult(
        status=status,
        text=reply.text,
        output=reply.output,
        agent=reply.agent or (pending[0].agent if pending else ""),
        state=state,
        messages=detached(messages),
        pending=pending,
        usage=turn.usage,
        session_id=session_id,
        run_id=turn.start.run_id,
        error=(turn.stop and turn.stop.error) or None,
        _spent=turn.spent.copy(),
    )


def _sums(parts: Iterable[tuple[str, Usage]]) -> dict[str, Usage]:
    sums: dict[str, Usage] = {}
    for name, usage in parts:
        sums[name] = sums[name] + usage if name in sums else usage
    return sums
