"""For protocols whose clients hold the conversation: its messages and tools, for a run."""

from __future__ import annotations

from collections.abc import Sequence

from retinue.kernel import IMPORTED, Message, RunLog, ToolCall, ancestors, digest


def as_history(messages: Sequence[Message]) -> tuple[Message, ...]:
    """A client's messages, which any agent reads as its own, with ids that any provider takes."""
    return tuple(
        message.replace(
            agent="" if message.role == "user" else IMPORTED,
            call_id=message.call_id and _own_id(message.call_id),
            tool_calls=tuple(call.replace(id=_own_id(call.id)) for call in message.tool_calls),
        )
        for message in messages
    )


def caller_calls(run: RunLog) -> dict[str, ToolCall]:
    """The run's calls of the caller's own tools, answered or not, by pending id."""
    calls = {}
    for id, asked in run.asked.items():
        if asked.pending.kind == "question" and (name := asked.pending.tool):
            call = run.invoked[ancestors(asked.key)[0]].call
            calls[id] = ToolCall(name, asked.pending.arguments or {}, call.id)
    return calls


def _own_id(id: str) -> str:
    return id if len(id) == 9 and id.isascii() and id.isalnum() else digest(id)[:9]
