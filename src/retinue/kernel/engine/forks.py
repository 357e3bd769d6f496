"""The state of a `parallel` whose branches are under way, as the journal must know it."""

from __future__ import annotations

import operator
from bisect import bisect
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal

from retinue.kernel.engine.run import RunContext
from retinue.kernel.journal.patches import MISSING, diff
from retinue.kernel.journal.records import Forked, Write, child_key, key_order
from retinue.kernel.journal.state import BranchState, Reducers, can_add, reduced
from retinue.kernel.types.frozen import FrozenList, check_limits

REFOLDED = 64  # Up to so many records, updates that arrive out of order are folded afresh.


class Fork:
    """Records that the branches must be merged, and what its own reducers have made so far.

    Whoever reads the journal after a crash has no reducers. So each update is folded as soon as it
    is recorded, and the result is recorded with it.
    """

    def __init__(
        self,
        run: RunContext,
        outer: Fork | None,
        first: str,
        branches: int,
        state: BranchState,
        reducers: Reducers,
    ) -> None:
        self.outer = outer
        self.reducers = {key: fn for key, fn in reducers.items() if key not in state.reducers}
        self.first = first
        self.working = self.slots = branches  # How many have yet to stop, and may run at once.
        # Whether the journal may hold updates from an earlier attempt. Format 1 does not say.
        self.is_replayed = first in run.log.forks or run.log.start.shared is not None
        self._run = run
        self._branches = branches
        self._base = state.fork(self.reducers)
        self._folded: BranchState | None = None  # As the records so far have it.
        self._updates: dict[tuple[int, ...], list[Write]] = {}  # By position in the call tree.
        self._in_order: list[Write] | None = None if self.is_replayed else []  # As folded.
        self._appended: dict[str, tuple[list[tuple[int, ...]], list[int]]] = {}  # By state key.
        self._last: tuple[int, ...] = ()

    def note(self, before: str, writes: Sequence[Write]) -> None:
        """A branch is recording `writes`, which it made just `before` that key."""
        if updates := [write for write in writes if write.key in self.reducers]:
            with suppress(Exception):  # A reducer that fails here fails again at the merge.
                self._fold(tuple(key_order(before)), updates)
        must_merge = self._branches > 1 and any(write.how != "set" for write in writes)
        if must_merge and self.first not in self._run.log.forks:
            self._record([])
        if self.outer:
            self.outer.note(before, writes)

    def finish(self, branches: Sequence[BranchState]) -> None:
        """Record what the reducers make of all the updates, in declared order."""
        updates = [w for branch in branches for w in branch.changes if w.key in self.reducers]
        if self._in_order is None or [*map(id, updates)] != [*map(id, self._in_order)]:
            self._refold(updates)

    def folded(self) -> BranchState:
        if self._folded is None:
            self._folded = self._base.fork(self.reducers)
            for record in self._run.log.forks.get(self.first, ()):
                for write in record.writes:
                    self._folded.apply(write)
        return self._folded

    def _fold(self, position: tuple[int, ...], updates: list[Write]) -> None:
        folded = self.folded()
        afresh = position in self._updates
        if self.is_replayed and not self._updates:
            self._updates, afresh = self._recorded_updates(), True
        self._updates[position] = updates
        afresh = afresh or (position < self._last and len(self._updates) <= REFOLDED)
        self._last = max(self._updates) if afresh else max(self._last, position)
        if afresh:
            ordered = [(at, write) for at in sorted(self._updates) for write in self._updates[at]]
            self._in_order, self._appended = None, {}
            for at, write in ordered:
                self._items_behind(at, write)
            self._refold(write for _, write in ordered)
            return
        for update in updates:
            write = self._effect(folded, update, self._items_behind(position, update))
            folded.put(write.key, check_limits(folded.after(write)))
            folded.changes.append(write)
            self._record([write])
            if self._in_order is not None:
                self._in_order.append(update)

    def _items_behind(self, position: tuple[int, ...], update: Write) -> int:
        """Note a list that is appended, and count the items of those that are declared later."""
        if type(update.value) is not FrozenList or self.reducers[update.key] is not operator.add:
            return 0
        positions, counts = self._appended.setdefault(update.key, ([], []))
        positions.insert(at := bisect(positions, position), position)
        counts.insert(at, len(update.value))
        return sum(counts[at + 1 :])

    def _effect(self, folded: BranchState, update: Write, behind: int) -> Write:
        key, value, how = update
        if how != "update":
            return update
        reducer, current = self.reducers[key], folded.get(key)
        if reducer is operator.add and type(value) in (int, Decimal) and can_add(current, value):
            return Write(key, value, "add")  # So it also merges with other sessions.
        if behind and type(current) is FrozenList:
            return Write(key, [["splice", max(len(current) - behind, 0), 0, value]], "patch")
        return Write(key, reduced(reducer, current, value), "patch")

    def _refold(self, updates: Iterable[Write]) -> None:
        folded, afresh = self.folded(), self._base.fork(self.reducers)
        afresh.fold(updates)
        writes = []
        for key, reducer in self.reducers.items():
            old, new = folded.get(key), afresh.get(key)
            if patch := diff(old, new, limited=False):
                is_sum = reducer is operator.add and type(new) is int and type(old) in (int, object)
                amount = new - (0 if old is MISSING else old) if is_sum else None
                writes.append(Write(key, amount, "add") if is_sum else Write(key, patch, "patch"))
                folded.apply(writes[-1])
        if writes:
            self._record(writes)

    def _recorded_updates(self) -> dict[tuple[int, ...], list[Write]]:
        """Those of earlier attempts at the run, which replay may not have reached yet."""
        log, (*above, first) = self._run.log, key_order(self.first)
        found = dict(log.wrote)
        for done in log.done.values():
            children = sum(type(change) is int for change in done.changes)
            own = tuple(change for change in done.changes if type(change) is Write)
            found[child_key(done.key, children)] = own
        updates, depth = {}, len(above)
        for before, writes in found.items():
            if own_writes := [write for write in writes if write.key in self.reducers]:
                at = key_order(before)
                is_below = at[:depth] == above and len(at) > depth + 1
                if is_below and first <= at[depth] < first + self._branches:
                    updates[tuple(at)] = own_writes
        return updates

    def _record(self, writes: list[Write]) -> None:
        self._run.record(Forked(self.first, self._branches, tuple(self.reducers), tuple(writes)))
