"""The form in which state and steps' results are kept.

A frozen value never changes, so versions of it share their unchanged parts, and branches share it
whole. Users get copies.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn, SupportsIndex

import msgspec

from retinue.kernel.types.errors import StateError
from retinue.kernel.types.jsonable import (
    MAX_NESTING,
    MAX_PARTS,
    TOO_DEEP,
    TOO_LARGE,
    TYPED,
    check_size,
    fix_surrogates,
    key_text,
    rank,
    simplify,
    to_jsonable,
)
from retinue.kernel.types.typed import as_stored


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise StateError(
        "This part of a large state value is read-only, because compiled code such as heapq took "
        "it out directly. Change a copy.deepcopy of it."
    )


class FrozenList(list[Any]):
    """`parts` counts the items at every depth. `depth` is no less than its nesting."""

    __slots__ = ("depth", "parts")
    parts: int
    depth: int

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return list, (list(self),)


class FrozenDict(dict[Any, Any]):
    __slots__ = ("depth", "parts")
    parts: int
    depth: int

    pop = popitem = clear = update = setdefault = _refuse
    __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return dict, (dict(self),)


class Lent:
    """A copy whose frozen parts can be taken as they are, through the methods of its base type."""

    __slots__ = ()


FROZEN = frozenset({FrozenList, FrozenDict})
_SCALARS = frozenset({type(None), int, bool})


def freeze(value: Any) -> Any:
    """`value` as it is kept: its JSON form, but with the `TYPED` values and keys that it has.

    Raises `StateError` if it has no such form, or is past a limit.
    """
    if type(value) is str:
        return fix_surrogates(value)
    if type(value) in _SCALARS or type(value) in FROZEN:
        return value
    check_size(value)
    return check_limits(_freeze(value, 0))


def refreeze(value: Any) -> Any:
    """`freeze` for a value from a store, which must open whatever its size."""
    return _freeze(value, 0)


def check_limits(frozen: Any) -> Any:
    if type(frozen) in FROZEN and (frozen.parts > MAX_PARTS or frozen.depth > MAX_NESTING + 1):
        raise StateError(TOO_LARGE if frozen.parts > MAX_PARTS else TOO_DEEP)
    return frozen


def _freeze(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _SCALARS or kind in FROZEN:
        return value
    if kind is str or kind is float:
        return to_jsonable(value)
    if isinstance(value, TYPED):
        try:
            return as_stored(value)
        except ValueError as error:
            raise StateError(f"{value!r:.80} has no JSON form") from error
    if depth > MAX_NESTING:
        raise StateError(TOO_DEEP)
    if isinstance(value, dict):
        items = dict.items(value) if isinstance(value, Lent) else value.items()
        frozen = FrozenDict({freeze_key(key): _freeze(item, depth + 1) for key, item in items})
        check_keys(frozen, len(value))
        return _measured(frozen, frozen.values())
    if isinstance(value, list | tuple | set | frozenset):
        each = list.copy(value) if isinstance(value, list) else value
        parts = [_freeze(item, depth + 1) for item in each]
        if isinstance(value, set | frozenset):  # A set's own order differs between processes.
            parts.sort(key=lambda item: rank(to_jsonable(item)))
        return _measured(FrozenList(parts), parts) if parts else _EMPTY
    return _freeze(_as_data(value), depth + 1)


def _as_data(value: Any) -> Any:
    """An object, such as a dataclass or a pydantic model, as lists and dicts."""
    try:
        if hasattr(value, "model_dump"):
            return _with_types(simplify(value), value.model_dump(by_alias=True))
        if hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
            return {name: getattr(value, name) for name in simplify(value, TYPED)}
        return simplify(value, TYPED)
    except (TypeError, ValueError, RecursionError) as error:
        raise StateError(f"a value of type {type(value).__name__} has no JSON form") from error


def _with_types(data: Any, python: Any) -> Any:
    """A model's JSON dump, with the typed values and number keys of its Python dump."""
    if isinstance(python, TYPED) and type(data) is str:
        return python
    if type(data) is list and isinstance(python, list | tuple) and len(data) == len(python):
        return list(map(_with_types, data, python))
    if type(data) is dict and isinstance(python, dict) and len(data) == len(python):
        return {
            key if isinstance(key, (int, float, *TYPED)) else text: _with_types(data[text], item)
            for text, (key, item) in zip(data, python.items(), strict=True)
        }
    return data


def freeze_key(key: Any) -> Any:
    if type(key) is str:
        return fix_surrogates(key)
    if type(key := _freeze(key, 0)) in FROZEN:
        raise StateError("it has a key that is neither text nor a number")
    return key


def check_keys(value: dict[Any, Any], count: int) -> None:
    """Refuse a dict whose JSON form would not have `count` keys."""
    keys = value if {*map(type, value)} <= {str} else {*map(key_text, value)}
    if len(keys) < count:
        raise StateError("two of its keys are the same once they are text")


def _measured(frozen: Any, items: Iterable[Any]) -> Any:
    frozen.parts, frozen.depth = len(frozen), 1
    for item in items:
        if type(item) in FROZEN:
            frozen.parts += item.parts
            frozen.depth = max(frozen.depth, item.depth + 1)
    return frozen


_EMPTY = _measured(FrozenList(), ())
_copy = partial(msgspec.to_builtins, builtin_types=TYPED)
_encode = msgspec.json.encode


def thaw(value: Any) -> Any:
    """A whole copy of a kept value, in ordinary lists and dicts."""
    return _copy(value) if isinstance(value, list | dict) else value


def same(one: Any, other: Any) -> bool:
    """Whether two values are equal in type and order too: `==` takes 1, 1.0 and True for one."""
    if one is other:
        return True
    try:
        return bool(one == other) and (type(one) is str or _encode(one) == _encode(other))
    except (TypeError, ValueError, ArithmeticError):  # A key that is None, or a NumPy array.
        return repr(one) == repr(other)
