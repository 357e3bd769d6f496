"""The JSON form of a value: what state holds, and what a result is read back from."""

from __future__ import annotations

import math
from collections.abc import Callable
from hashlib import blake2b
from itertools import repeat
from typing import Any

import msgspec

from retinue.kernel.types.errors import StateError

MAX_NESTING = 100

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
        raise StateError(f"it is nested more than {MAX_NESTING} deep, or contains itself")
    depth = _depth + 1
    if isinstance(value, dict):
        copy = {}
        for key, item in value.items():
            key = key if type(key) is str and key.isascii() else _key(key)
            copy[key] = to_jsonable(item, lenient, depth)
        if len(copy) < len(value):
            raise StateError("two of its keys are the same once they are text")
        return copy
    if isinstance(value, (list, tuple)):
        return [*map(to_jsonable, value, repeat(lenient), repeat(depth))]
    if isinstance(value, (set, frozenset)):  # A set's own order differs between processes.
        return sorted(map(to_jsonable, value, repeat(lenient), repeat(depth)), key=_rank)
    try:
        simpler = _simplify(value)
    except (TypeError, ValueError, RecursionError) as error:
        if lenient:
            return fix_surrogates(str(value))
        what = repr(value) if kind is float else f"a value of type {kind.__name__}"
        raise StateError(f"{what} has no JSON form") from error
    return to_jsonable(simpler, lenient, depth)


# A fresh copy of a value that is plain already, at a tenth of the cost.
copy_json: Callable[[Any], Any] = msgspec.to_builtins


def _simplify(value: Any) -> Any:
    if type(value) is float or isinstance(value, bytes | bytearray | memoryview | type):
        raise TypeError
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    return msgspec.to_builtins(value, enc_hook=_unknown, builtin_types=(bytes, bytearray))


def _unknown(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return _simplify(value)
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        return value.tolist()
    if isinstance(value, str):
        return "".join(value)
    raise TypeError


def _key(key: Any) -> str:
    key = to_jsonable(key)
    if isinstance(key, list | dict):
        raise StateError("it has a key that is neither text nor a number")
    return as_text(key)


def _rank(item: Any) -> tuple[float, str]:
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
    """Text as it is, and any other plain value as JSON."""
    if type(data) is str:
        return data
    return msgspec.json.format(msgspec.json.encode(data), indent=0).decode()


def digest(data: Any, size: int = 6) -> str:
    """A short fingerprint of a plain value, whatever the order of its keys."""
    return blake2b(_sorted_json(data), digest_size=size).hexdigest()
