"""A session's runs as the Studio shows them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from retinue.kernel import (
    HIDDEN,
    Allow,
    Answer,
    BranchState,
    Decision,
    Deny,
    Exited,
    Journal,
    Message,
    Pending,
    Requested,
    RunLog,
    SessionLog,
    StepLog,
    ToolCall,
    Usage,
    WarningRecord,
    Write,
    ancestors,
    apply_done,
    as_text,
    difference,
    digest,
    visible,
)
from retinue.server.reading import StoredRun
from retinue.server.users import UserView

PREVIEW = 120  # Characters of a result that a row holds. Its step has all of it.
RECENT = 100  # Messages of a request that are shown until all are asked for.
UNJUDGED = "A guard has not passed this yet, so it is withheld."
SOURCES = {"reconcile": "the tool's own check", "expiry": "its deadline"}
KINDS = {"call": "agent", "ask": "question"}


class TreeRow(Struct, omit_defaults=True):
    """A step in a run's tree. Times are ms of running time, and usage includes the rows below.

    Two rows with the same `mark` did the same thing with the same outcome.
    """

    key: str
    kind: str
    name: str
    status: str
    depth: int
    text: str = ""
    mark: str = ""
    agent: str = ""
    parallel: bool = False
    has_children: bool = False
    began: int | None = None
    ended: int | None = None
    usage: Usage = Usage()


def summary(run: StoredRun, view: UserView) -> dict[str, Any]:
    log = run.log
    return {
        "id": log.id,
        "agent": log.start.agent,
        "message": log.message,
        "status": run.status,
        "ms": max([round(log.seconds * 1000), *(done.ended for done in log.done.values())]),
        "usage": log.usage if view.inspects else None,
        "reply": view.text(log),
        "error": view.error(log.stop.error, run.status, log.id) if log.stop else "",
    }


def card(run: RunLog, shown: Pending, view: UserView, owner: str) -> dict[str, Any]:
    """How an item stands for the user, and who decided it, if they may know that."""
    if record := run.decided.get(shown.id):
        # The user was shown the whole of a doubt only if it is theirs to decide.
        is_theirs = shown.kind == "in_doubt" and shown.tool and view.decides(shown, owner)
        if not (is_theirs or shown.id in view.decisions(run, owner)):
            return {"pending": shown, "state": "closed", "outcome": "Decided"}
        return {
            "pending": shown,
            "state": "closed",
            "outcome": _verdict(shown, record.decision),
            "decision": record.decision,
            "by": SOURCES.get(record.source, record.by),
            "time": record.time,
        }
    if item := next((item for item in run.pending() if item.id == shown.id), None):
        return {"pending": shown, "state": "open", "decides": view.decides(item, owner)}
    return {"pending": shown, "state": "closed", "outcome": "Never decided"}


def _verdict(item: Pending, decision: Decision) -> str:
    in_doubt = item.kind == "in_doubt"
    match decision:
        case Allow():
            return "Approved" if decision.arguments is None else "Approved with edits"
        case Answer():
            return f"{'It took effect' if in_doubt else 'Answered'}: {as_text(decision.value)}"
        case Deny():
            word = "Given up, and it may have taken effect" if in_doubt else "Denied"
            return f"{word}: {decision.note}" if decision.note else word
    return "Run again"


def is_unjudged(run: RunLog, key: str | None = None) -> bool:
    """Whether a guard has yet to pass what the step at `key` holds, or what any step does."""
    keys = run.called if key is None else [key, *ancestors(key)]
    return not run.admitted or any(
        k in run.called and run.called[k].guarded and (k not in run.done or run.done[k].failure)
        for k in keys
    )


def tree_rows(run: StoredRun) -> list[TreeRow]:
    """The call tree, in declared order. A branch is no row: its agent is marked instead."""
    log = run.log
    rows: list[tuple[TreeRow, TreeRow | None]] = []
    nearest: dict[str, TreeRow | None] = {"": None}  # The row at or above each step.
    reached = {"": 0}  # By step, the latest time that is known within it.
    since = log.resumes[-1].time if log.resumes else log.start.time
    now = round(1000 * (log.seconds + time.time() - since))
    for step in log.steps().values():
        parent = nearest[step.key] = nearest[step.parent]
        reached[step.key] = reached[step.parent] if step.began is None else step.began
        if step.kind != "branch" and step.ended is not None:
            reached[step.parent] = step.ended
        if step.kind not in ("branch", "timeout"):
            depth = parent.depth + 1 if parent else 0
            row = nearest[step.key] = _row(step, run.status, depth, is_unjudged(log, step.key))
            if row.status == "running":  # A step's times are stored only when it ends.
                row.began, row.ended = reached[step.key], max(now, reached[step.key])
            rows.append((row, parent))
    for row, parent in reversed(rows):
        if parent:  # An agent that is under way, or that crashed, has no times of its own.
            parent.usage += row.usage
            parent.has_children = True
            parent.began = min(_known(parent.began, row.began), default=None)
            parent.ended = max(_known(parent.ended, row.ended), default=None)
    return [row for row, _ in rows]


def step_detail(run: StoredRun, key: str, earlier: Journal, whole: bool) -> dict[str, Any] | None:
    """All that is known of one row, if the run has it. `earlier` has the runs before."""
    row = next((row for row in tree_rows(run) if row.key == key), None)
    if row is None:
        return None
    step, state = run.log.steps()[key], BranchState({})
    if is_unjudged(run.log, key):
        return {"row": row, "path": step.path, "error": row.text, "withheld": UNJUDGED}
    exits = (r for r in run.log.records if isinstance(r, Exited) and r.key == key)
    if key in run.log.done:
        apply_done(run.log, run.log.done[key], state, None)
    facts: dict[str, Any] = {
        "row": row,
        "path": step.path,
        "message": step.message,
        "requests": [*_requests(earlier, run.log, key, whole)],
        "warnings": [r.text for r in run.log.records if type(r) is WarningRecord and r.key == key],
        "writes": [_plain(write) for write in state.changes if not write.key.startswith(HIDDEN)],
        "asked": [
            {"prompt": item.prompt, "outcome": _verdict(item, made) if made else "Not decided"}
            for item, made in step.asked
        ],
        "earlier": [
            {"error": f"{r.failure.type_name}: {r.failure.message}", "ms": r.ended - r.began}
            for r in exits
            if r.failure and r.failure is not step.failure
        ],
    }
    if step.call:  # The arguments that the tool ran with if they are stored, else the model's.
        given = step.call.arguments if step.call.raw is None else step.call.raw
        facts["arguments"] = step.attempts[-1].arguments if step.attempts else given
    if step.failure:
        facts["error"] = _outcome(step)
    elif step.status == "ok" and step.kind == "call":
        facts["reply"] = step.result.text
    elif step.messages and step.kind in ("model", "tool"):
        facts["response"] = _shown(step.messages[-1])
    elif step.status == "ok":
        facts["result"] = step.result
    elif run.log.stop and row.status == "failed":
        facts["error"] = run.log.stop.error
    return facts


def _requests(journal: Journal, run: RunLog, key: str, whole: bool) -> Iterator[dict[str, Any]]:
    """What the model at `key` was sent. Unless it is to be `whole`, a long request is `cut`."""
    for record in run.records:
        journal.add(record)
        if type(record) is Requested and record.key == key:
            request = journal.requests.rebuild(record, as_sent=False)
            messages = request.messages
            # A message of the user's separates no call from its result.
            turns = (n for n in range(len(messages) - RECENT, 0, -1) if messages[n].role == "user")
            messages = messages[(cut := 0 if whole else next(turns, 0)) :]
            if not record.rendered:
                messages = journal.views.render(record.agent, messages)
            fields = msgspec.to_builtins(request.replace(messages=[]))
            yield fields | {"messages": [*map(_shown, messages)], "cut": cut > 0}


async def state_detail(log: SessionLog, run: StoredRun) -> dict[str, Any]:
    """The state after a run, and what the run changed."""
    if is_unjudged(run.log):
        return {"withheld": UNJUDGED}
    journal = await log.journal(run.number)
    before, after = (
        visible(journal.shared.values | values)
        for values in (journal.values, journal.outcome()[0].values)
    )
    return {"writes": difference(before, after), "state": after}


def _plain(write: Write) -> tuple[str, Any, str]:
    """A patch of one step to a whole value as what it does: set, append or delete."""
    match write:
        case Write(key, [["set" | "append" | "delete" as how, *value]], "patch" | "replace"):
            return key, value[0] if value else None, how
    return write


def _row(step: StepLog, run_status: str, depth: int, is_withheld: bool) -> TreeRow:
    kind = KINDS.get(step.kind, step.kind)
    outcome = "" if is_withheld and not step.failure else _outcome(step)
    is_error = step.kind == "tool" and step.status == "ok" and step.result.is_error
    status = "failed" if is_error else step.status or run_status
    return TreeRow(
        key=step.key,
        kind=kind,
        name=step.name or kind,
        status=status,
        depth=depth,
        text=outcome[:PREVIEW],
        mark=digest([str(step.operation), status, outcome]),
        agent=step.path[-1] if step.path else "",
        parallel=step.parallel,
        began=step.began,
        ended=step.ended,
        usage=step.usage,
    )


def _known(*times: int | None) -> list[int]:
    return [time for time in times if time is not None]


def _outcome(step: StepLog) -> str:
    """What a step ended with, as text."""
    if step.failure:
        return f"{step.failure.type_name}: {step.failure.message}"
    if step.result is None:
        return ""
    if step.kind == "call":
        return f"→ {step.result.transfer}" if step.result.transfer else step.result.text
    if step.kind == "model":
        return " ".join(filter(None, [step.result.text, *map(_signature, step.result.tool_calls)]))
    return step.result.text if step.kind == "tool" else as_text(step.result)


def _signature(call: ToolCall) -> str:
    arguments = (f"{name}={msgspec.json.encode(v).decode()}" for name, v in call.arguments.items())
    return f"{call.name}({', '.join(arguments)})"


def _shown(message: Message) -> dict[str, Any]:
    """`message`, with each image or PDF by its label and not its megabytes."""
    shown: dict[str, Any] = msgspec.to_builtins(message.replace(media=()))
    return shown | {"media": [item.label for item in message.media]} if message.media else shown
