"""What a run gives back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec import Struct

from retinue.kernel import (
    BaseAgent,
    BranchState,
    Event,
    EventLog,
    Journal,
    Message,
    Pending,
    Reply,
    Usage,
    detached,
    to_jsonable,
    total,
    visible,
)
from retinue.kernel.engine import outputs

_NO_REPLY = Reply()


class Source(Struct):
    """What the rest of a result is copied from when it is first read. It grows with the session."""

    values: Mapping[str, Any] = {}
    messages: Sequence[Message] = ()
    spent: Sequence[Any] = ()  # As `Turn.spent`.
    over: bool = False
    log: EventLog | None = None


@dataclass(repr=False)
class RunResult:
    """A run that is "ok" or "paused". The `.result` of an error is "failed" or "cancelled".

    `agent` names who replied. `error` is the message of what stopped it, if it is neither ok nor
    paused. Its JSON form holds the fields, without state, messages, events or usage.
    """

    status: str
    text: str
    output: Any
    agent: str
    pending: list[Pending]
    session_id: str
    run_id: str
    error: str | None = None
    _source = Source()

    @cached_property
    def state(self) -> dict[str, Any]:
        state, over = visible(self._source.values), self._source.over
        return {k: v for k, v in state.items() if not (over and k.startswith("temp:"))}

    @cached_property
    def messages(self) -> list[Message]:
        """The session's whole conversation."""
        return detached(self._source.messages)

    @cached_property
    def events(self) -> list[Event]:
        """Those of the call that gave this result."""
        return [] if self._source.log is None else self._source.log.read()

    @cached_property
    def usage(self) -> Usage:
        """What the run used, over all its resumes."""
        return total(spent[2::3]) if (spent := self._source.spent) else Usage()

    @property
    def usage_by_agent(self) -> dict[str, Usage]:
        """What each agent's own model calls used."""
        return _sums(self._source.spent[::3], self._source.spent[2::3])

    @property
    def usage_by_model(self) -> dict[str, Usage]:
        return _sums(self._source.spent[1::3], self._source.spent[2::3])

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
    outcome: tuple[BranchState, list[Message]] | None = None,
) -> RunResult:
    """The result of the journal's latest run. A live run knows its `outcome` already."""
    turn, reply = journal.turn, _NO_REPLY
    assert turn is not None
    scope, messages = outcome or journal.outcome()
    stop, over, pending = turn.stop, turn.over, []
    if stop and status == "ok":
        last = max([effect for effect in stop.effects if type(effect) is int])
        reply = outputs.load(turn.done[str(last)], agents, {})
    for item in () if over else turn.pending():
        if status != "running" or item.kind != "in_doubt":  # Under way, it is not in doubt.
            pending.append(item.replace(arguments=to_jsonable(item.arguments)))
    result = RunResult(
        status,
        reply.text,
        reply.output,
        reply.agent or (pending[0].agent if pending else ""),
        pending,
        session_id,
        turn.start.run_id,
        (stop and stop.error) or None,
    )
    result._source = Source(scope.values, messages, turn.spent.copy(), over)
    return result


def _sums(names: Iterable[str], usages: Iterable[Usage]) -> dict[str, Usage]:
    sums: dict[str, Usage] = {}
    for name, usage in zip(names, usages, strict=True):
        sums[name] = sums[name] + usage if name in sums else usage
    return sums
