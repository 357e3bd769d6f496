"""A run's call tree, with all that its records say about each position."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from retinue.kernel.journal.records import (
    Asked,
    Attempt,
    Awaited,
    Called,
    Done,
    Exited,
    Invoked,
    Operation,
    OperationKind,
    Record,
    Reentered,
    Requested,
    Resumed,
    Transferred,
    Unrouted,
    Write,
    Wrote,
    ancestors,
    is_within,
    key_order,
)
from retinue.kernel.journal.results import last_message, stored_reply, tool_result
from retinue.kernel.types.events import StepStatus
from retinue.kernel.types.failure import Failure
from retinue.kernel.types.messages import (
    UNUSED,
    Message,
    ModelResponse,
    ToolCall,
    ToolResult,
    Usage,
)
from retinue.kernel.types.pending import Decision, Pending, Wait

MODEL = Operation("model")

OfStep = Called | Invoked | Attempt | Asked | Awaited | Requested | Exited | Done


class StepLog(Struct, kw_only=True):
    """One verb of a run: a call of an agent, model or tool, a branch, a step, an ask or a wait.

    `status` is None while it is under way, or if nothing says how it stopped. `result` is a
    `Reply`, a `ModelResponse`, a `ToolResult` or plain data, by its kind. `message` is a
    delegation's. `messages` and `writes` are its own, without those of the steps below it.
    """

    key: str
    operation: Operation
    parent: str = ""  # The key of the nearest step above it.
    path: tuple[str, ...] = ()
    status: StepStatus | None = None
    private: bool = False
    parallel: bool = False
    message: str | None = None
    began: int | None = None
    ended: int | None = None
    model: str = ""
    usage: Usage = UNUSED
    call: ToolCall | None = None
    proposed: ToolCall | None = None  # The call as it was before any person edited it.
    attempts: list[Attempt] = []
    asked: list[tuple[Pending, Decision | None]] = []
    wait: Wait | None = None
    transfer: str | None = None
    unknown_agents: list[str] = []
    result: Any = None
    failure: Failure | None = None
    messages: list[Message] = []
    writes: list[Write] = []

    @property
    def task_id(self) -> str | None:
        """The background task to which this step handed its tool call."""
        is_answered = isinstance(self.result, ToolResult) and not self.result.is_error
        return self.result.details.get("task_id") if is_answered else None

    @property
    def kind(self) -> OperationKind:
        return self.operation.kind

    @property
    def name(self) -> str:
        """The name of its agent, tool, step or model."""
        return self.model or self.operation.name


def steps_of(records: Iterable[Record], decisions: Mapping[str, Decision]) -> dict[str, StepLog]:
    """The steps of one run by their keys, in declared order."""
    steps: dict[str, StepLog] = {}
    notes: list[Transferred | Unrouted] = []
    exited: dict[str, StepLog] = {}
    wrote: dict[str, tuple[Write, ...]] = {}
    done: dict[str, Done] = {}
    for record in records:
        if isinstance(record, Resumed | Reentered):  # Whatever has no result is entered again.
            branch = record.key if isinstance(record, Reentered) else None
            for key in [key for key in exited if branch is None or is_within(key, branch)]:
                step = exited.pop(key)
                step.status = step.failure = None
        elif isinstance(record, Wrote):
            wrote[record.before] = record.writes
        elif isinstance(record, Transferred | Unrouted):
            notes.append(record)
        elif isinstance(record, OfStep):
            operation = MODEL if isinstance(record, Requested) else record.operation
            key = record.key
            if key not in steps or steps[key].operation != operation:  # Failed code may be mended.
                steps[key] = StepLog(key=key, operation=operation)
            _add(steps[key], record, decisions)
            if isinstance(record, Exited):
                exited[key] = steps[key]
            elif isinstance(record, Done):
                exited.pop(key, None)
                done[key] = record
    for before in sorted(wrote, key=key_order, reverse=True):
        key, _, number = before.rpartition(".")
        if key in steps and (key not in done or int(number) in done[key].changes):
            steps[key].writes[:0] = wrote[before]
    steps = {key: steps[key] for key in sorted(steps, key=key_order)}
    for step in steps.values():
        if parent := _nearest(steps, ancestors(step.key)):
            step.parent, step.path = parent.key, parent.path + step.path
            if step.status is None and parent.status is not None:
                step.status = "cancelled"
    for note in notes:
        if owner := _nearest(steps, [note.key, *ancestors(note.key)]):
            if isinstance(note, Transferred):
                owner.transfer = note.target
            else:
                owner.unknown_agents.append(note.name)
    return steps


def _nearest(steps: Mapping[str, StepLog], keys: list[str]) -> StepLog | None:
    return next((steps[key] for key in keys if key in steps), None)


def _add(step: StepLog, record: Record, decisions: Mapping[str, Decision]) -> None:
    match record:
        case Called():
            step.path = (*record.above, record.operation.name)
            step.private, step.parallel = record.private, record.parallel
            step.message = record.message
        case Invoked():
            step.call, step.proposed = record.call, step.proposed or record.call
        case Attempt():
            step.attempts.append(record)
        case Asked():
            step.asked.append((record.pending, decisions.get(record.pending.id)))
        case Awaited():
            step.wait = record.wait
        case Requested():
            step.model, step.usage = record.model, step.usage + record.usage
        case Exited():
            step.status, step.failure = record.status, record.failure
        case Done():
            step.failure, step.private = record.failure, record.private
            step.status = status_of(record)
            step.result = None if record.failure else _result(record, step)
            step.messages = [change for change in record.changes if isinstance(change, Message)]
            step.writes = [change for change in record.changes if isinstance(change, Write)]
    if isinstance(record, Exited | Done):
        step.began = record.began if step.began is None else step.began
        step.ended = record.ended


def status_of(done: Done) -> StepStatus:
    if done.failure is None:
        return "ok"
    return "cancelled" if done.failure.timed_out else "failed"


def _result(done: Done, step: StepLog) -> Any:
    match done.operation.kind:
        case "call" | "branch":
            return stored_reply(done)
        case "tool":
            return tool_result(done)
        case "model":
            answer = last_message(done)
            finish: Any = done.result or "stop"
            return ModelResponse(
                answer.text, answer.tool_calls, step.usage, finish, answer.opaque, step.model
            )
    return done.result
