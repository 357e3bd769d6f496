"""The state of one branch, and how those of several join. Values are frozen, so a fork is cheap."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from msgspec import Struct

from retinue.kernel.journal import patches
from retinue.kernel.journal.patches import MISSING, Clash, Patch
from retinue.kernel.journal.records import BLIND, Write
from retinue.kernel.journal.shared import SHARED, SharedKeys
from retinue.kernel.types.frozen import FrozenList, check_limits, refreeze, same, thaw
from retinue.kernel.types.lending import lend

Reducers = Mapping[str, Callable[[Any, Any], Any]]

# Keys with this prefix are the framework's own notes. Listings and results leave them out.
HIDDEN = "retinue:"
NUMBERS = (int, float, Decimal)


class ReducerFailed(Exception):
    """The reducer of a key raised the error that is this one's cause."""


class BranchState(Struct, eq=False):
    """`values` as this branch sees them, and the `changes` that it hands back when it merges.

    A shared key is among `values` only once it is written, and is `MISSING` there if deleted.
    """

    values: dict[str, Any]
    shared: SharedKeys | None = None
    reducers: Reducers = {}
    borrowed: bool = False  # Whether other branches have these very `values`, until it writes.
    changes: list[Write] = []

    def fork(self, reducers: Reducers) -> BranchState:
        self.borrowed = True
        return type(self)(self.values, self.shared, reducers, borrowed=True)

    def get(self, key: str) -> Any:
        if key in self.values or self.shared is None:
            return self.values.get(key, MISSING)
        return self.shared.values.get(key, MISSING)

    def put(self, key: str, value: Any) -> None:
        if self.borrowed:
            self.values, self.borrowed = self.values.copy(), False
        if value is MISSING and not key.startswith(SHARED):
            self.values.pop(key, None)
        else:
            self.values[key] = value

    def after(self, write: Write) -> Any:
        """The value that `write` would leave."""
        key, value, how = write
        if how == "set":
            return value if type(value) is str else refreeze(value)
        if how == "delete":
            return MISSING
        current = self.get(key)
        if how == "add":
            return added(current, value) if can_add(current, value) else current
        if how != "update":
            return patches.apply(current, value)
        if key not in self.reducers:
            return current  # The parallel that owns the reducer records what it makes.
        return check_limits(patches.apply(current, reduced(self.reducers[key], current, value)))

    def apply(self, write: Write) -> None:
        self.put(write.key, self.after(write))
        self.changes.append(write)

    def fold(self, updates: Iterable[Write]) -> None:
        for update in updates:
            try:
                self.apply(update)
            except Exception as error:
                raise ReducerFailed(update.key) from error

    def join(self, branches: Sequence[BranchState], skip: Collection[str]) -> dict[str, Clash]:
        """Take in the changes of `branches`. A key whose changes clash keeps its value."""
        clashes = {}
        for key, writers in writers_of(branches).items():
            writes = [write for own in writers.values() for write in own]
            if key in self.reducers:
                self.fold(writes)
            elif key in skip:
                continue
            elif len(writers) == 1:
                self.put(key, branches[min(writers)].get(key))
                self.changes += writes
            else:
                nets = {n: NetChange(own, branches[n].get(key)) for n, own in writers.items()}
                try:
                    self.put(key, _joined(self.get(key), nets))
                    self.changes += writes
                except Clash as clash:
                    clashes[key] = clash
        return clashes


class NetChange(Struct):
    """All the `writes` of one branch or run to one key, and the `value` that they left."""

    writes: list[Write]
    value: Any

    @property
    def is_blind(self) -> bool:
        return any(write.how in BLIND for write in self.writes)

    @property
    def only_adds(self) -> bool:
        return all(write.how == "add" or write[1:] == ([], "patch") for write in self.writes)

    @property
    def appends_text(self) -> bool:
        """Whether it began by appending, as `state.get(key, "") + text` does to a missing key."""
        _, patch, how = self.writes[0]
        return how == "patch" and bool(patch) and patch[0][0] == "append"

    def append_to(self, value: Any, base: Any) -> Any:
        """`value` with what this appended to `base`, or `MISSING` if it did more than append."""
        if base is MISSING:
            base = "" if self.appends_text else refreeze([])
        match patches.diff(base, self.value, limited=False):
            case [["append", _]] | [] as patch if type(value) is type(base):
                return patches.apply(value, patch)
        return MISSING

    def add_to(self, value: Any) -> Any:
        """`value` with the amounts added. Raises `ValueError` if it is no such number."""
        for _, amount, how in self.writes:
            if how == "add":
                if not can_add(value, amount):
                    raise ValueError
                value = added(value, amount)
        return value


def writers_of(branches: Sequence[BranchState]) -> dict[str, dict[int, list[Write]]]:
    """By key, the writes of each branch that has any, by the index of the branch."""
    found: dict[str, dict[int, list[Write]]] = {}
    for number, branch in enumerate(branches):
        for write in branch.changes:
            found.setdefault(write.key, {}).setdefault(number, []).append(write)
    return found


def _joined(base: Any, nets: dict[int, NetChange]) -> Any:
    last_blind = max((n for n, net in nets.items() if net.is_blind), default=-1)
    later = {n: net for n, net in nets.items() if n > last_blind}
    changers = {n: net for n, net in later.items() if not net.only_adds}
    versions = {n: net.value for n, net in changers.items() if not same(base, net.value)}
    if last_blind >= 0 and not same(base, value := nets[last_blind].value):
        for number in versions:
            if (value := changers[number].append_to(value, base)) is MISSING:
                raise Clash([last_blind, number])
    elif base is MISSING and len(versions) > 1 and all(changers[n].appends_text for n in versions):
        value = patches.merge("", versions)
    else:
        value = patches.merge(base, versions)
    for number, net in later.items():  # Amounts come last, so that no change undoes one.
        if net.only_adds:
            try:
                value = net.add_to(value)
            except ValueError:
                raise Clash([number, next(n for n in nets if n != number)]) from None
    return value


def can_add(current: Any, amount: Any) -> bool:
    kinds = {int if current is MISSING else type(current), type(amount)}
    return kinds.issubset(NUMBERS) and kinds != {float, Decimal}


def added(current: Any, amount: Any) -> Any:
    return amount if current is MISSING else current + amount


def reduced(reducer: Callable[[Any, Any], Any], current: Any, update: Any) -> Patch:
    """What `reducer` does to `current`. The first update to a missing key becomes its value."""
    update = refreeze(update)
    if current is MISSING:
        return [["set", update]]
    if reducer is operator.add and type(current) is type(update) is FrozenList:
        return [["append", update]]
    return patches.diff(current, reducer(lend(current), lend(update)))


def listed(values: Mapping[str, Any]) -> list[str]:
    """The keys that users see. Shared ones come last and sorted, as timing decides their order."""
    keys = [k for k, value in values.items() if value is not MISSING and not k.startswith(HIDDEN)]
    return sorted(keys, key=lambda key: key if key.startswith(SHARED) else "")


def visible(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `values` that a user may keep and change."""
    return {key: thaw(values[key]) for key in listed(values)}


def difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Write]:
    """The writes of whole values that turn `old` into `new`."""
    gone = [Write(key, None, "delete") for key in old if key not in new]
    return gone + [Write(k, v) for k, v in new.items() if k not in old or not same(old[k], v)]
