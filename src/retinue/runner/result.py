"""What a run gives back."""

from __future__ import annotations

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

    def __str__(self) -> str:
        if self.status == "ok":
            return self.text
        waits = "; ".join(f"{item.kind} {item.id}: {item.prompt}" for item in self.pending)
        return f"<{self.status} {self.error or waits}>"

    def __repr__(self) -> str:
        return f"RunResult(status={self.status!r}, text={self.text!r}, agent={self.agent!r})"
