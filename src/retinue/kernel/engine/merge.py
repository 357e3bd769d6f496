"""Bringing the state and messages of finished branches back to their parent."""

from __future__ import annotations

from retinue.kernel.engine.forks import Fork
from retinue.kernel.engine.frame import Frame
from retinue.kernel.journal.patches import Clash
from retinue.kernel.journal.records import BLIND
from retinue.kernel.journal.state import HIDDEN, BranchState, ReducerFailed, writers_of
from retinue.kernel.types.errors import RetinueError, StateConflict, StateError
from retinue.kernel.types.events import Warned
from retinue.kernel.types.failure import as_agent_error


def merge(parent: Frame, frames: list[Frame], fork: Fork) -> None:
    """A merge that loses a write is no state to go on from, so it ends the run."""
    start = len(parent.messages)
    for frame in frames:
        parent.messages += frame.messages[start:]
    branches = [frame.state for frame in frames]
    if any(branch.changes for branch in branches) or fork.first in parent.run.log.forks:
        if len(branches) > 1:
            _warn_of_replacements(parent, frames, branches)
        if error := _merge_state(parent, frames, branches, fork):
            raise parent.run.abort(error)


def _merge_state(
    parent: Frame, frames: list[Frame], branches: list[BranchState], fork: Fork
) -> RetinueError | None:
    run, state = parent.run, parent.state
    # Branches that changed a key before a resume gave it a reducer made no updates to fold.
    for write in (write for branch in branches for write in branch.changes if fork.reducers):
        if write.how == "patch":
            fork.reducers.pop(write.key, None)
    try:
        clashes = state.join(branches, skip=fork.reducers)
        # A resumed run that stops again may not have reached all the updates in the journal.
        stops = run.aborted or any(frame.halt or frame.pause_is_due for frame in frames)
        if fork.reducers and not (stops and fork.is_replayed):
            fork.finish(branches)
    except ReducerFailed as failure:
        return _reducer_failed(parent, failure)
    if fork.reducers:
        folded = fork.folded()
        for key in {write.key: None for write in folded.changes}:
            state.put(key, folded.get(key))
        state.changes += folded.changes
    return next((_conflict(parent, frames, key, clash) for key, clash in clashes.items()), None)


def _warn_of_replacements(parent: Frame, frames: list[Frame], branches: list[BranchState]) -> None:
    for key, writers in writers_of(branches).items():
        if len(writers) > 1 and key not in branches[0].reducers and not key.startswith(HIDDEN):
            for earlier, later in zip(writers, list(writers)[1:], strict=False):
                if any(write.how in BLIND for write in writers[later]):
                    text = (
                        f"{_both(frames, earlier, later)} both wrote {key!r}, and the later one "
                        "wins. Give the key a reducer, or give each branch a key of its own."
                    )
                    parent.emit(Warned(text))


def _both(frames: list[Frame], one: int, other: int) -> str:
    names = [f"{number + 1} ({frames[number].operation.name})" for number in (one, other)]
    return f"Branch {names[0]} and branch {names[1]}"


def _conflict(parent: Frame, frames: list[Frame], key: str, clash: Clash) -> StateConflict:
    part = "".join(f"[{step!r:.80}]" for step in (key, *clash.path))
    return StateConflict(
        f"{_both(frames, *clash.writers)} both changed state{part}, and keeping one change would "
        "lose the other. Count with state.add, or combine the writes with reducers=. Then send a "
        "new message, since a resume would replay the same changes.",
        path=parent.node.path,
        key=key,
    )


def _reducer_failed(parent: Frame, failure: ReducerFailed) -> StateError:
    assert failure.__cause__ is not None
    cause = as_agent_error(failure.__cause__, parent.node.path)
    failed = StateError(
        f"The reducer of {failure.args[0]!r} failed with {cause.reason}. "
        "Make it take what the branches wrote, then resume.",
        path=parent.node.path,
    )
    failed.__cause__ = cause.__cause__
    return failed
