"""Changes to frozen values: finding one, applying one, and merging several.

A patch is a list of steps, which apply in order:

    ["set", value]                  replace the value
    ["delete"]                      remove the value
    ["append", items or text]       add to the end of a list or a text
    ["splice", at, count, items]    replace `count` items of a list
    ["edit", index or key, patch]   change one part of a list or a dict
    ["delete", key]                 remove one part of a dict
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import compress, count, islice
from operator import is_not, ne
from typing import Any

from retinue.kernel.types.errors import StateError
from retinue.kernel.types.frozen import (
    FROZEN,
    FrozenDict,
    FrozenList,
    Lent,
    check_keys,
    freeze,
    freeze_key,
    refreeze,
    same,
)
from retinue.kernel.types.jsonable import MAX_PARTS, TOO_LARGE, key_text

Patch = list[list[Any]]

MISSING: Any = object()  # The value of a key that has none.
MOVES_SOUGHT = 16  # How many of a list's changed items are looked for at other indexes.


def diff(old: Any, new: Any, *, limited: bool = True) -> Patch:
    """The patch from the frozen value `old` to `new`, which is any value that can be frozen."""
    if new is MISSING:
        return [] if old is MISSING else [["delete"]]
    return _Differ(MAX_PARTS if limited else math.inf).compare(old, new)


class _Differ:
    """Freezes only what is new, and no more in all than one value may hold."""

    def __init__(self, room: float) -> None:
        self._room = room

    def compare(self, old: Any, new: Any) -> Patch:
        if old is new:
            return []
        if type(old) is FrozenList and isinstance(new, list):
            return self._lists(old, list.copy(new))
        if type(old) is FrozenDict and isinstance(new, dict) and _is_plain(new):
            return self._dicts(old, new)
        new = self._freeze(new)
        if type(old) is type(new) and type(new) in FROZEN:  # It was a tuple, a model or the like.
            self._room += new.parts
            return self.compare(old, new)
        if type(old) is type(new) is str and len(new) > len(old) and new.startswith(old):
            return [["append", new[len(old) :]]]
        return [] if type(old) is type(new) and same(old, new) else [["set", new]]

    def _freeze(self, value: Any) -> Any:
        frozen = refreeze(value) if self._room == math.inf else freeze(value)
        self._room -= _parts(frozen)
        if self._room < 0:
            raise StateError(TOO_LARGE)
        return frozen

    def _edits(self, parts: Iterable[tuple[Any, Any, Any]]) -> Patch:
        return [["edit", at, patch] for at, old, new in parts if (patch := self.compare(old, new))]

    def _append(self, items: list[Any]) -> Patch:
        return [["append", self._freeze(items)]] if items else []

    def _lists(self, old: list[Any], new: list[Any]) -> Patch:
        changed, extra = _changed(old, new), len(new) - len(old)
        if not changed and extra >= 0:
            return self._append(new[len(old) :])
        start = changed[0] if changed else len(new)
        if extra or len(changed) > 1:
            end, removed, put = _splice(old, new, start)
            if extra < 0 or len(put) + len(end) < len(changed) + extra or _moved(old, new, changed):
                return [["splice", start, removed, self._freeze(put)], *self._append(end)]
        return self._edits((at, old[at], new[at]) for at in changed) + self._append(new[len(old) :])

    def _dicts(self, old: dict[Any, Any], new: dict[Any, Any]) -> Patch:
        keys, values = list(dict.keys(new)), list(dict.values(new))
        if keys[: len(old)] == list(old):
            before, patch = list(old.values()), []
        else:  # A key that is out of its old order is deleted and set again.
            remaining = iter(old)
            kept = next((at for at, key in enumerate(keys) if key not in remaining), len(keys))
            before, staying = [old[key] for key in keys[:kept]], set(keys[:kept])
            patch = [["delete", key] for key in old if key not in staying]
        patch += self._edits((keys[at], before[at], values[at]) for at in _changed(before, values))
        added = [freeze_key(key) for key in keys[len(before) :]]
        # Checking every key is slow where many are numbers, so look first for a sign of a clash.
        if any(type(key) is str or key_text(key) in new for key in added):
            check_keys(dict.fromkeys(keys[: len(before)] + added), len(keys))
        news = zip(added, values[len(before) :], strict=True)
        return patch + self._edits((key, MISSING, value) for key, value in news)


def _is_plain(value: dict[Any, Any]) -> bool:
    """Whether the methods of `dict` give its order. Those of an `OrderedDict` may not."""
    return type(value) in (dict, FrozenDict) or isinstance(value, Lent)


def _changed(old: list[Any], new: list[Any]) -> list[int]:
    """The indexes at which two lists differ, as far as the shorter goes."""
    suspects = list(compress(count(), map(is_not, old, new)))
    if len(suspects) > MOVES_SOUGHT:  # Most are copies. Comparing them together is much faster.
        with suppress(TypeError, ValueError, ArithmeticError):
            unequal = list(compress(count(), map(ne, old, new)))
            rest = new[: len(old)]
            for at in unequal:
                rest[at] = old[at]
            if same(old[: len(new)], rest):
                return unequal
    return [at for at in suspects if not same(old[at], new[at])]


def _splice(old: list[Any], new: list[Any], start: int) -> tuple[list[Any], int, list[Any]]:
    """How to get `new` by one splice at `start`: what to append, the count, and the items."""
    olds, news = old[start:], new[start:]
    differing = _changed(olds[::-1], news[::-1])
    common = differing[0] if differing else min(len(olds), len(news))
    if common < len(news):  # Items may have left a queue at `start` while others joined its end.
        dropped = next((at for at in range(1, len(olds)) if same(olds[at], news[0])), 0)
        kept = len(olds) - dropped
        if dropped and common < kept <= len(news) and not _changed(olds[dropped:], news):
            return news[kept:], dropped, []
    return [], len(olds) - common, news[: len(news) - common]


def _moved(old: list[Any], new: list[Any], changed: list[int]) -> bool:
    """Whether an item stands where another did. Numbers and flags recur by chance, so not those."""
    arrived = [new[at] for at in changed] + new[len(old) :]
    for at in changed[:MOVES_SOUGHT]:
        if isinstance(old[at], str | list | dict) and any(same(old[at], item) for item in arrived):
            return True
    return False


def _parts(value: Any) -> int:
    return value.parts if type(value) in FROZEN else 0


def apply(value: Any, patch: Patch) -> Any:
    """`value` after `patch`, sharing every part that the patch leaves alone.

    A step that does not fit the value is skipped, so that a journal stays readable even if its
    agent wrote something else when it was resumed.
    """
    if not patch or patch == [["delete"]]:
        return MISSING if patch else value
    if patch[0][0] == "set":
        return refreeze(patch[0][1])
    if type(value) not in FROZEN:
        if patch[0][0] == "append" and type(text := patch[0][1]) is str:
            return text if value is MISSING else value + text if type(value) is str else value
        return value
    # The copy is this function's alone, so it may be changed through the methods of the base type.
    result = type(value)(value)
    result.parts, result.depth = value.parts, value.depth
    for kind, *given in patch:
        if type(result) is FrozenDict:
            if kind in ("edit", "delete"):
                _change_entry(result, *given)
        elif kind == "edit":
            if type(at := given[0]) is int and at < len(result):
                _replace(result, at, 1, [apply(result[at], given[1])])
        elif kind == "splice":
            _replace(result, *given)
        elif kind == "append" and isinstance(given[0], list):
            _replace(result, len(result), 0, given[0])
    return result


def _replace(result: FrozenList, at: int, removed: int, items: list[Any]) -> None:
    items = refreeze(items)
    _account(result, result[at : at + removed], items)
    list.__setitem__(result, slice(at, at + removed), items)


def _change_entry(result: FrozenDict, key: Any, patch: Patch | None = None) -> None:
    old = result.get(key, MISSING)
    new = MISSING if patch is None else apply(old, patch)
    _account(result, [] if old is MISSING else [old], [] if new is MISSING else [new])
    if new is MISSING:
        dict.pop(result, key, None)
    else:
        dict.__setitem__(result, key, new)


def _account(result: FrozenList | FrozenDict, gone: list[Any], come: list[Any]) -> None:
    result.parts += len(come) - len(gone) + sum(map(_parts, come)) - sum(map(_parts, gone))
    result.depth = max([result.depth, *[item.depth + 1 for item in come if type(item) in FROZEN]])


def shifts(patch: Patch) -> bool:
    """Whether `patch` may leave an index of some list standing for another item."""
    return any(step[0] == "splice" or (step[0] == "edit" and shifts(step[2])) for step in patch)


class Clash(Exception):
    """The two `writers` both changed the part at `path`."""

    def __init__(self, writers: Iterable[int], path: Sequence[Any] = ()) -> None:
        self.writers = sorted(islice(writers, 2))
        self.path = path


def merge(base: Any, versions: dict[int, Any], *, shifted: bool = False) -> Any:
    """`base` with the changes of all its `versions`, which are by writer. Raises `Clash`.

    With `shifted`, an index that two versions both have may stand for different items.
    """
    return _merge(base, versions, (), shifted)


def _merge(base: Any, versions: dict[int, Any], path: tuple[Any, ...], shifted: bool) -> Any:
    versions = {writer: value for writer, value in versions.items() if not same(base, value)}
    if len(versions) < 2:
        return next(iter(versions.values()), base)
    kind, *others = {type(value) for value in versions.values()}
    if base is MISSING and kind in FROZEN:  # Each began a list or a dict, so each added to none.
        base = refreeze([] if kind is FrozenList else {})
    if not others and type(base) is kind:
        if kind is FrozenDict:
            return _merge_dicts(base, versions, path, shifted)
        if kind is FrozenList:
            return _merge_lists(base, versions, path, shifted)
        if kind is str and all(text.startswith(base) for text in versions.values()):
            return base + "".join(text[len(base) :] for text in versions.values())
    raise Clash(versions, path)


def _merge_dicts(base: Any, versions: dict[int, Any], path: tuple[Any, ...], shifted: bool) -> Any:
    parts: dict[Any, dict[int, Any]] = {}
    for writer, value in versions.items():
        for _, key, *_ in diff(base, value, limited=False):
            parts.setdefault(key, {})[writer] = value.get(key, MISSING)
    patch: Patch = []
    for key, values in parts.items():
        value = _merge(base.get(key, MISSING), values, (*path, key), shifted)
        patch.append(["delete", key] if value is MISSING else ["edit", key, [["set", value]]])
    return apply(base, patch)


def _merge_lists(base: Any, versions: dict[int, Any], path: tuple[Any, ...], shifted: bool) -> Any:
    parts: dict[int, dict[int, Any]] = {}
    splices: dict[int, list[Any]] = {}
    appends: Patch = []
    for writer, value in versions.items():
        for step in diff(base, value, limited=False):
            if step[0] == "edit":
                parts.setdefault(step[1], {})[writer] = value[step[1]]
            elif step[0] == "splice":
                splices[writer] = step
            else:
                appends.append(step)
    touched = [(writer, at, at + 1) for at, values in parts.items() for writer in values]
    for writer, (_, at, removed, items) in splices.items():
        # A splice that changes the length moves every item after it.
        end = at + removed if removed == len(items) else len(base)
        for other, first, last in touched:
            if first < end and at < last:
                raise Clash([other, writer], (*path, max(at, first)))
        touched.append((writer, at, end))
    patch: Patch = []
    for at, values in parts.items():
        if shifted and len(values) > 1:
            raise Clash(values, (*path, at))
        patch.append(["edit", at, [["set", _merge(base[at], values, (*path, at), shifted)]]])
    return apply(base, patch + sorted(splices.values(), key=lambda step: -step[1]) + appends)
