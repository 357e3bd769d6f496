"""The state of one branch. Stored values are never changed or handed out, so a fork is cheap."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from retinue.kernel.journal.records import Write
from retinue.kernel.types.jsonable import copy_json, to_jsonable

Reducers = Mapping[str, Callable[[Any, Any], Any]]

# Keys with this prefix are the framework's own notes. Listings and results leave them out.
HIDDEN = "retinue:"


class BranchState(Struct, eq=False):
    """`values` as this branch sees them, and the `changes` that it hands back when it merges."""

    values: dict[str, Any]
    reducers: Reducers = {}
    shared: bool = False  # Whether other branches have these very `values`, until it writes.
    changes: list[Write] = []

    def apply(self, write: Write) -> None:
        key, value, how = write
        if self.shared:
            self.values, self.shared = self.values.copy(), False
        if how == "set":
            self.values[key] = value
        elif how == "delete":
            self.values.pop(key, None)
        elif key not in self.reducers:
            pass  # The parallel that owns the reducer has recorded the folded value.
        elif key in self.values:
            self.values[key] = _fold(self.reducers[key], self.values[key], value)
        else:
            self.values[key] = value
        self.changes.append(write)


def _fold(reducer: Callable[[Any, Any], Any], current: Any, update: Any) -> Any:
    """What `reducer` makes of the two. It shares with `current` the items that it leaves alone."""
    if reducer in (operator.add, operator.or_) and type(current) is type(update) in (list, dict):
        return reducer(current, update)  # These change neither, and make plain data of plain data.
    folded = reducer(copy_json(current), copy_json(update))
    if type(current) is type(folded) is list and same(current, folded[: len(current)]):
        return current + to_jsonable(folded[len(current) :])
    return to_jsonable(folded)


def visible(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `values` that a user may keep and change."""
    return {key: copy_json(value) for key, value in values.items() if not key.startswith(HIDDEN)}


def difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Write]:
    """The writes that turn `old` into `new`."""
    gone = [Write(key, None, "delete") for key in old if key not in new]
    return gone + [Write(k, v) for k, v in new.items() if k not in old or not same(old[k], v)]


def same(one: Any, other: Any) -> bool:
    # `==` alone would take 1, 1.0 and True for one value.
    return one is other or (one == other and repr(one) == repr(other))
