"""The JSON form of a value: what a model, a template or an HTTP client is shown."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from hashlib import blake2b
from itertools import repeat
from typing import Any
from uuid import UUID

import msgspec

from retinue.kernel.types.errors import StateError

MAX_NESTING = 100
MAX_PARTS = 500_000
TOO_DEEP = f"it is nested more than {MAX_NESTING} deep, or contains itself"
TOO_LARGE = f"it has more than {MAX_PARTS:,} parts, or contains itself"

# JSON has only text for these. `datetime` comes before `date`, of which it is a subclass.
TYPED = (Decimal, datetime, date, time, timedelta, UUID)

_SCALARS = frozenset({type(None), int, bool})
_sorted_json = msgspec.json.Encoder(order="sorted").encode


def to_jsonable(value: Any, lenient: bool = False, _depth: int = 0) -> Any:
    """A fresh copy of `value` made of dicts, lists, text, numbers, booleans and None.

    What has no JSON form raises `StateError`, or with `lenient` becomes its `str`.
    """
    kind = type(value)
    if kind is str:
        return value if value.isascii() else fix_surrogates(value)
    if kind in _SCALARS or (kind is float and math.isfinite(value)):
        return value
    if _depth > MAX_NESTING:
        raise StateError(TOO_DEEP)
    depth = _depth + 1
    if isinstance(value, dict):
        copy = {}
        for key, item in value.items():
            key = key if type(key) is str and key.isascii() else key_text(key)
            copy[key] = to_jsonable(item, lenient, depth)
        if len(copy) < len(value):
            raise StateError("two of its keys are the same once they are text")
        return copy
    if isinstance(value, (list, tuple)):
        return [*map(to_jsonable, value, repeat(lenient), repeat(depth))]
    if isinstance(value, (set, frozenset)):  # A set's own order differs between processes.
        return sorted(map(to_jsonable, value, repeat(lenient), repeat(depth)), key=rank)
    try:
        simpler = simplify(value)
    except (TypeError, ValueError, RecursionError) as error:
        if lenient:
            return fix_surrogates(str(value))
        what = repr(value) if kind is float else f"a value of type {kind.__name__}"
        raise StateError(f"{what} has no JSON form") from error
    return to_jsonable(simpler, lenient, depth)


def check_size(value: Any) -> None:
    """Raise `StateError` if `value` has more than `MAX_PARTS` parts. Nothing is copied.

    A part is an item of a list or a dict, at any depth. One that is shared counts each time.
    """
    room, waiting = MAX_PARTS, [value]
    while waiting:
        value = waiting.pop()
        if type(value) is str or type(value) in _SCALARS:
            continue
        if hasattr(value, "tolist") and type(size := getattr(value, "size", None)) is int:
            room -= size if getattr(value, "ndim", 1) else 0
            parts: Collection[Any] = ()
        else:
            room -= len(parts := _parts(value))
        if room < 0:
            raise StateError(TOO_LARGE)
        waiting += list.__iter__(parts) if isinstance(parts, list) else parts


def _parts(value: Any) -> Collection[Any]:
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    if is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in fields(value)]
    return getattr(value, "__dict__", {}).values() if hasattr(value, "model_dump") else ()


# A fresh copy of a value that is plain already, at a tenth of the cost.
copy_json: Callable[[Any], Any] = msgspec.to_builtins


def simplify(value: Any, keep: tuple[type, ...] = ()) -> Any:
    """An object as builtin data, or a `TypeError`. Parts of the types in `keep` are left alone."""
    if type(value) is float or isinstance(value, bytes | bytearray | memoryview | type):
        raise TypeError
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    return msgspec.to_builtins(value, enc_hook=_unknown, builtin_types=(bytes, bytearray, *keep))


def _unknown(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return simplify(value)
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        return value.tolist()
    if isinstance(value, str):
        return "".join(value)
    raise TypeError


def key_text(key: Any) -> str:
    """What JSON makes of a dict's key."""
    key = to_jsonable(key)
    if isinstance(key, list | dict):
        raise StateError("it has a key that is neither text nor a number")
    return as_text(key)


def rank(item: Any) -> tuple[float, str]:
    """Sorts the JSON forms of a set's items."""
    return (item, "") if type(item) in (int, float) else (math.inf, as_text(item))


def fix_surrogates(text: str) -> str:
    """`text` with each lone surrogate replaced, since no store or provider accepts one."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def as_text(data: Any) -> str:
    """Text as it is, a date or the like as its text, and any other plain value as JSON."""
    if type(data) is str:
        return data
    if type(data) in TYPED:
        return str(msgspec.to_builtins(data))
    try:
        encoded = msgspec.json.encode(data)
    except TypeError:  # msgspec takes no None or boolean as a key.
        encoded = msgspec.json.encode(to_jsonable(data))
    return msgspec.json.format(encoded, indent=0).decode()


def digest(data: Any, size: int = 6) -> str:
    """A short fingerprint of a plain value, whatever the order of its keys."""
    return blake2b(_sorted_json(data), digest_size=size).hexdigest()
