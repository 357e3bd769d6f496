"""What a run gives back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from retinue.kernel.events import Event
from retinue.kernel.messages import Message, Usage
from retinue.kernel.pending import Pending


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
    events: list[Event]
    session_id: str
    run_id: str
    error: str | None = None
    _spent: Sequence[tuple[str, str, Usage]] = ()

    @property
    def usage_by_agent(self) -> dict[str, Usage]:
        """What each agent's own model calls used."""
        return _sums((agent, usage) for agent, _, usage in self._spent)

    @property
    def usage_by_model(self) -> dict[str, Usage]:
        return _sums((model, usage) for _, model, usage in self._spent)

    def __str__(self) -> str:
        if self.status == "ok":
            return self.text
        waits = "; ".join(f"{item.kind} {item.id}: {item.prompt}" for item in self.pending)
        return f"<{self.status} {self.error or waits}>"

    def __repr__(self) -> str:
        return f"RunResult(status={self.status!r}, text={self.text!r}, agent={self.agent!r})"


def _sums(parts: Iterable[tuple[str, Usage]]) -> dict[str, Usage]:
    sums: dict[str, Usage] = {}
    for name, usage in parts:
        sums[name] = sums[name] + usage if name in sums else usage
    return sums
