"""What a run's writes make of the shared keys, which other sessions may have changed meanwhile."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from retinue.kernel.journal import patches
from retinue.kernel.journal.patches import MISSING, Clash
from retinue.kernel.journal.records import BLIND, Write
from retinue.kernel.journal.run_log import RunLog
from retinue.kernel.journal.shared import SHARED, SharedValue, after
from retinue.kernel.journal.state import BranchState, NetChange
from retinue.kernel.types.errors import StateConflict
from retinue.kernel.types.frozen import refreeze, same
from retinue.kernel.types.jsonable import digest
from retinue.kernel.types.typed import split_types


class SharedChange(NetChange):
    """`base` is what the run read, at `version`. `time` is when the change was made."""

    base: Any
    version: float
    time: float
    time_is_known: bool

    def onto(self, stored: SharedValue) -> bytes | None:
        """The key's new stored form, or None if it stays as it is. Raises `Clash`."""
        version = after(stored.version)
        new = SharedValue(
            version=version,
            time=max(stored.time, self.time),
            replaced=stored.replaced,
            shifted=stored.shifted,
        )
        if self.is_blind:
            new.replaced = version
            return None if self._is_outdated(stored) else new.holding(self.value)
        if same(self.base, self.value):
            return None
        if any(how == "patch" and patches.shifts(patch) for _, patch, how in self.writes):
            new.shifted = version
        return new.holding(self._merged(stored))

    def _is_outdated(self, stored: SharedValue) -> bool:
        if self.time_is_known or stored.version:
            return stored.time > self.time
        return not same(self.base, stored.read())  # Format 1 kept no times.

    def _merged(self, stored: SharedValue) -> Any:
        base, theirs = self.base, stored.read()
        if same(base, theirs):
            return self.value
        if self.only_adds:
            try:
                return self.add_to(theirs)
            except ValueError:
                raise Clash([0, 1]) from None
        if theirs is not MISSING:
            theirs = refreeze(theirs)
        if stored.replaced > self.version:
            if (value := self.append_to(theirs, base)) is MISSING:
                raise Clash([0, 1])
            return value
        if base is MISSING and self.appends_text:
            base = ""
        return patches.merge(
            base, {0: theirs, 1: self.value}, shifted=stored.shifted > self.version
        )


SharedChanges = dict[str, SharedChange]


def shared_changes(run: RunLog, state: BranchState) -> SharedChanges:
    """What `run`, which left `state`, has to publish. After a `StateConflict` that is nothing."""
    assert state.shared is not None
    failure = run.stop.failure if run.stop else None
    if run.settled or (failure and failure.code == StateConflict.code):
        return {}
    writes: dict[str, list[Write]] = {}
    for write in (*run.start.writes, *state.changes):
        if write.key.startswith(SHARED):
            writes.setdefault(write.key, []).append(write)
    changes, shared = {}, state.shared
    for key, own in writes.items():
        value, base = state.get(key), shared.values.get(key, MISSING)
        if run.start.inherited and not any(write.how in BLIND for write in own):
            base, own = _since_fork(base, own, list(run.start.inherited))
            if not own:
                continue
        stamps = [stamp for stamp in shared.stamps.values() if stamp.name == key]
        # A replacement counts from when it was made, whatever was done to the new value later.
        times = [stamp.time for stamp in stamps if stamp.digest] or [s.time for s in stamps]
        changes[key] = SharedChange(
            writes=own,
            value=value,
            base=base,
            version=shared.versions.get(key, 0.0),
            time=max(times, default=run.start.time),
            time_is_known=bool(times),
        )
    return changes


def shared_digests(writes: Iterable[Write]) -> tuple[str, ...]:
    """What a fork that begins with `writes` has `inherited`."""
    return tuple(_digest(write) for write in writes if write.key.startswith(SHARED))


def _digest(write: Write) -> str:
    return digest([write.key, write.how, split_types(write.value)])


def _since_fork(base: Any, writes: list[Write], inherited: list[str]) -> tuple[Any, list[Write]]:
    """A key's value where the fork began, and the fork's own writes to it."""
    state, own = BranchState({writes[0].key: base}), []
    for write in writes:
        if (made := _digest(write)) in inherited:
            inherited.remove(made)
            state.apply(write)
        else:
            own.append(write)
    return state.get(writes[0].key), own


def published(
    changes: SharedChanges, stored: Mapping[str, bytes]
) -> tuple[dict[str, bytes], list[str]]:
    """The keys to set in a store that holds `stored`, and those whose change conflicts."""
    values, conflicts = {}, []
    for key, change in changes.items():
        try:
            if value := change.onto(SharedValue.decode(stored.get(key))):
                values[key] = value
        except Clash:
            conflicts.append(key)
    return values, conflicts


def first_values(writes: Iterable[Write]) -> dict[str, bytes]:
    """The stored form of the shared keys that a session is created with."""
    now = after(0.0)
    stamped = SharedValue(version=now, time=now, replaced=now)
    return {key: stamped.holding(value) for key, value, _ in writes if key.startswith(SHARED)}
