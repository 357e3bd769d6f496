"""Bringing the state and messages of finished branches back to their parent."""

from __future__ import annotations

from retinue.kernel.engine.frame import Frame
from retinue.kernel.journal.records import Write
from retinue.kernel.journal.state import HIDDEN, BranchState, Reducers
from retinue.kernel.types.errors import Abort, StateError
from retinue.kernel.types.events import Warned
from retinue.kernel.types.failure import as_agent_error


def merge(parent: Frame, frames: list[Frame], reducers: Reducers) -> None:
    state, fork = parent.state, len(parent.messages)
    # This verb's own reducers fold aside, so that `state` takes the steps that it takes on replay.
    own = reducers.keys() - state.reducers.keys()
    folded = BranchState({key: state.values[key] for key in own if key in state.values}, reducers)
    writers: dict[str, int] = {}
    abort = None
    for number, frame in enumerate(frames):
        parent.messages += frame.messages[fork:]
        for write in frame.state.changes:
            try:
                state.apply(write)
                if write.key in own:
                    folded.apply(write)
            except Exception as error:
                abort = _reducer_failed(parent, write.key, error)
            key, earlier = write.key, writers.get(write.key, number)
            writers[key] = number
            if earlier != number and key not in reducers and not key.startswith(HIDDEN):
                text = (
                    f"Branch {earlier + 1} ({frames[earlier].operation.name}) and branch "
                    f"{number + 1} ({frame.operation.name}) both wrote {key!r}, and the later one "
                    "wins. Give the key a reducer, or give each branch a key of its own."
                )
                parent.emit(Warned(text))
    for key in writers:
        # A reducer is code, so its result is recorded for those who read the journal without it.
        if key in folded.values:
            state.apply(write := Write(key, folded.values[key]))
            parent.changes.append(write)
    if abort:
        raise abort


def _reducer_failed(parent: Frame, key: str, error: Exception) -> Abort:
    """End the run: a merge that lost an update is no state to go on from, or to replay."""
    path = parent.node.path
    failed = StateError(
        f"The reducer of {key!r} failed with {as_agent_error(error, path).reason}. "
        "Make it take what the branches wrote, then resume.",
        path=path,
    )
    failed.__cause__ = error
    return parent.run.abort(failed)
