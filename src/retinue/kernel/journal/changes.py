"""Repeating what a run did to the state and the conversation, from its records alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from retinue.kernel.journal.records import (
    Change,
    Done,
    Write,
    child_key,
)
from retinue.kernel.journal.run_log import RunLog
from retinue.kernel.journal.state import BranchState
from retinue.kernel.types.messages import Message


def apply_done(run: RunLog, done: Done, state: BranchState, messages: list[Message] | None) -> None:
    """Repeat the changes of finished work. With no `messages`, it spoke in private."""
    _apply(run, done.key, done.changes, state, messages, {})


def apply_run(run: RunLog, state: BranchState, messages: list[Message]) -> None:
    """Repeat all that the run did, as far as it got."""
    if run.stop and run.stop.status == "ok":
        _apply(run, "", run.stop.changes, state, messages, {})
        return
    children: dict[str, int] = {}  # How many each position has had.
    for key in {*run.called, *run.done, *run.wrote, *run.forks, *run.cut_short}:
        while key:
            key, _, number = key.rpartition(".")
            children[key] = max(children.get(key, 0), int(number) + 1)
    _apply(run, "", range(children.get("", 0)), state, messages, children)
    _apply(run, "", run.partial_writes.values(), state, messages, {})
    if run.status == "blocked":
        messages.append(Message("assistant", run.reply.text, run.start.agent))


def _apply(
    run: RunLog,
    key: str,
    changes: Iterable[Change],
    state: BranchState,
    messages: list[Message] | None,
    unfinished: Mapping[str, int],
) -> None:
    merged = 0  # The children before this number were branches, and have been applied.
    for change in changes:
        if isinstance(change, Write):
            state.apply(change)
        elif not isinstance(change, int):
            if messages is not None:
                messages.append(run.as_run(change) if run.edits else change)
        elif change >= merged:
            child = child_key(key, change)
            for write in run.wrote.get(child, ()):
                state.apply(write)
            if not (forks := run.forks.get(child)):
                _apply_child(run, child, state, messages, unfinished)
                continue
            merged = change + forks[-1].branches
            branches = [state.fork(state.reducers) for _ in range(change, merged)]
            for number, branch in enumerate(branches, change):
                _apply_child(run, child_key(key, number), branch, messages, unfinished)
            run.clashed.update(state.join(branches, skip=forks[-1].reduced))
            for write in (write for fork in forks for write in fork.writes):
                state.apply(write)


def _apply_child(
    run: RunLog,
    key: str,
    state: BranchState,
    messages: list[Message] | None,
    unfinished: Mapping[str, int],
) -> None:
    if done := run.done.get(key):
        apply_done(run, done, state, None if done.private else messages)
    elif key in unfinished or key in run.cut_short:
        called, start = run.called.get(key), len(messages or ())
        private = called and called.private
        said = [run.cut_short[key]] if key in run.cut_short else []
        changes: list[Change] = [*range(unfinished.get(key, 0)), *said]
        _apply(run, key, changes, state, None if private else messages, unfinished)
        if messages and called and called.guarded:  # No guard has passed what it said so far.
            messages[start:] = [
                each.replace(text="") if each.role == "assistant" else each
                for each in messages[start:]
            ]
