"""The copies of frozen values that users get.

A small value is copied whole, into ordinary lists and dicts. For a large one users get subclasses
that copy a part only when it is reached, so that a small change to a large value costs little.
"""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, ValuesView
from itertools import compress, count
from operator import is_not
from sys import getrefcount
from typing import Any, SupportsIndex

from retinue.kernel.types.frozen import FROZEN, FrozenDict, FrozenList, Lent, thaw

COPIED_WHOLE = 1000  # The most parts that a value may have for `lend` to copy all of it at once.
COPIED_TOGETHER = 64  # The items that iteration copies at a time.


def is_large(value: Any) -> bool:
    size = value.parts if type(value) in FROZEN else len(value) if type(value) is str else 0
    return size > COPIED_WHOLE


def lend(value: Any) -> Any:
    """A copy of a frozen value, made only as far as it is used if the value is large."""
    if type(value) not in FROZEN:
        return value
    if value.parts <= COPIED_WHOLE:
        return thaw(value)
    return LazyList(value) if type(value) is FrozenList else LazyDict(value)


def take_back(holder: list[Any], frozen: Any) -> None:
    """Put frozen parts back into the copy `holder[0]`, which equals `frozen`.

    Whatever has been copied must be compared at every verb. A part that nothing else refers to
    cannot change before it is reached again, so it need not stay a copy.
    """
    if (part := _taken_back(holder, 0, frozen)) is frozen:
        holder.clear()
    else:
        holder[0] = part


def _references(holder: Any, at: Any) -> int:
    return getrefcount((list if isinstance(holder, list) else dict).__getitem__(holder, at))


_UNSHARED = _references([[]], 0)


def _taken_back(holder: Any, at: Any, frozen: Any) -> Any:
    """What may stand for `holder[at]`: `frozen`, unless the user holds some part of the copy."""
    is_held = _references(holder, at) > _UNSHARED
    copy = (list if isinstance(holder, list) else dict).__getitem__(holder, at)
    kind: Any = list if type(frozen) is FrozenList else dict
    lazy = LazyList if kind is list else LazyDict
    if type(frozen) not in FROZEN or type(copy) not in (kind, lazy):
        return frozen if type(frozen) not in FROZEN or not is_held else copy
    if is_held and type(copy) is kind:
        return copy  # An ordinary list or dict would hand out frozen parts as they are.
    if kind is list:
        keys = list(compress(count(), map(is_not, frozen, list.__iter__(copy))))
    elif list(copy) != list(frozen):  # A key, such as an enum, is stored in another form.
        return copy
    else:
        keys = list(compress(frozen, map(is_not, frozen.values(), dict.values(copy))))
    parts = {key: _taken_back(copy, key, frozen[key]) for key in keys}
    if not is_held and all(part is frozen[key] for key, part in parts.items()):
        return frozen
    if type(copy) is kind and not is_large(frozen):
        return copy
    result = copy if type(copy) is lazy else lazy(copy)
    for key, part in parts.items():
        result[key] = part
    return result


def overwrite(copy: Any, old: Any, new: Any) -> Any:
    """Turn a copy of `old` into one of `new`, in place as far as may be, so that aliases see it."""
    if old is new:
        return copy
    copy = lend(copy)
    if type(old) is type(new) is FrozenList and isinstance(copy, list):
        for at in compress(count(), map(is_not, old, new)):
            in_place = len(old) <= len(new) and at < len(copy)
            copy[at : at + 1] = [
                overwrite(copy[at], old[at], new[at]) if in_place else lend(new[at])
            ]
        copy[min(len(old), len(new)) :] = map(lend, new[len(old) :])
    elif type(old) is type(new) is FrozenDict and isinstance(copy, dict):
        parts = {
            key: overwrite(dict.__getitem__(copy, key), old[key], part)
            if key in old and key in copy
            else lend(part)
            for key, part in new.items()
        }
        copy.clear()
        copy.update(parts)
    else:
        return lend(new)
    return copy


class LazyList(Lent, list[Any]):
    """A list whose frozen items become copies as they are reached."""

    __slots__ = ()

    def _copy(self, span: slice) -> None:
        """Copy the small items in `span` together, which is much faster than one by one."""
        items = super().__getitem__(span)
        small = [type(item) in FROZEN and item.parts <= COPIED_WHOLE for item in items]
        copies = iter(thaw(list(compress(items, small))))
        self[span] = [next(copies) if due else item for item, due in zip(items, small, strict=True)]

    def __getitem__(self, at: Any) -> Any:
        if type(at) is slice:
            return [self[index] for index in range(*at.indices(len(self)))]
        item = super().__getitem__(at)
        if type(item) in FROZEN:
            item = self[at] = lend(item)
        return item

    def __iter__(self) -> Iterator[Any]:
        for at, item in enumerate(super().__iter__()):
            if type(item) in FROZEN:
                self._copy(slice(at, at + COPIED_TOGETHER))
                yield self[at]
            else:
                yield item

    def __reversed__(self) -> Iterator[Any]:
        return (self[at] for at in reversed(range(len(self))) if at < len(self))

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, list):
            return NotImplemented
        joined = LazyList(list.copy(self))
        joined += list.copy(other)
        return joined

    def __radd__(self, other: Any) -> Any:
        """Copy the items for `plain + lazy`, then let the plain list do the adding."""
        self[:] = list(self)
        return NotImplemented

    def __mul__(self, times: SupportsIndex) -> list[Any]:
        return list(self) * times

    __rmul__ = __mul__

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return list, (list(self),)

    def copy(self) -> list[Any]:
        return list(self)

    def pop(self, at: SupportsIndex = -1) -> Any:
        return lend(super().pop(at))


class LazyDict(Lent, dict[Any, Any]):
    """A dict whose frozen values become copies as they are reached."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        if type(item) in FROZEN:
            item = self[key] = lend(item)
        return item

    def __iter__(self) -> Iterator[Any]:
        # Overriding this makes `dict(lazy)` and `{**lazy}` go through `__getitem__`.
        return super().__iter__()

    def __or__(self, other: Any) -> Any:
        if not isinstance(other, dict):
            return NotImplemented
        joined = LazyDict(super().items())
        joined.update(other)
        return joined

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return dict, (self.copy(),)

    def copy(self) -> dict[Any, Any]:
        return dict(self.items())

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        super().setdefault(key, default)
        return self[key]

    def pop(self, *given: Any) -> Any:
        return lend(super().pop(*given))

    def popitem(self) -> tuple[Any, Any]:
        key, item = super().popitem()
        return key, lend(item)

    def items(self) -> Any:
        return _Items(self)

    def values(self) -> Any:
        return _Values(self)


class _Items(ItemsView[Any, Any]):
    _mapping: LazyDict

    def __reversed__(self) -> Iterator[tuple[Any, Any]]:
        return ((key, self._mapping[key]) for key in reversed(self._mapping))


class _Values(ValuesView[Any]):
    _mapping: LazyDict

    def __reversed__(self) -> Iterator[Any]:
        return (self._mapping[key] for key in reversed(self._mapping))
