"""Values that JSON would turn into text: decimals, dates, times, durations, UUIDs and dict keys.

They are stored as plain JSON with their types listed beside it, so no data can pass for a tag.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from retinue.kernel.types.jsonable import TYPED

_PARSERS: dict[str, Callable[[str], Any]] = {
    "Decimal": Decimal,
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": lambda text: msgspec.convert(text, timedelta),
    "UUID": UUID,
}
_PLAIN = frozenset({str, int, float, bool, type(None)})


def split_types(value: Any) -> tuple[Any, Any]:
    """Plain JSON for `value`, and the types that `join_types` needs, which are None if it has none.

    The types of a list or dict are a dict, by index or key. A dict that has a key other than text
    is stored as a list of pairs, and its types as a list around those of the pairs.
    """
    with suppress(TypeError, ArithmeticError):  # Most values have none, and this finds so fast.
        if msgspec.to_builtins(value, str_keys=True) == value:
            return value, None
    return _split(value)


def _split(value: Any) -> tuple[Any, Any]:
    if type(value) in _PLAIN:
        return value, None
    if isinstance(value, TYPED):
        return _spell(value)
    if isinstance(value, dict) and any(type(key) is not str for key in value):
        pairs, inner = _split(list(value.items()))
        return pairs, [inner]
    data, types = value, {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) not in _PLAIN:
            plain, inner = _split(item)
            if inner is not None:
                if data is value:
                    data = dict(value) if isinstance(value, dict) else list(value)
                data[key], types[str(key)] = plain, inner
    return data, types or None


def join_types(data: Any, types: Any) -> Any:
    """The value that `split_types` took apart."""
    if types is None:
        return data
    if type(types) is str:
        return _parse(data, types)
    if type(types) is list:
        return dict(join_types(data, types[0]))
    value = data.copy()
    for key, inner in types.items():
        at = key if type(value) is dict else int(key)
        value[at] = join_types(value[at], inner)
    return value


def as_stored(value: Any) -> Any:
    """An instance of one of `TYPED`, or of a subclass, as a store will give it back."""
    return _parse(*_spell(value))


def _spell(value: Any) -> tuple[str, str]:
    """The text of `value`, and the name of its type, followed by that of its time zone if any."""
    name = next(kind.__name__ for kind in TYPED if isinstance(value, kind))
    if isinstance(value, timedelta):
        return msgspec.to_builtins(timedelta(value.days, value.seconds, value.microseconds)), name
    if not isinstance(value, date | time):
        return str(value), name
    zone = getattr(getattr(value, "tzinfo", None), "key", None)
    return value.isoformat(), f"{name} {zone}" if zone else name


def _parse(text: str, kind: str) -> Any:
    name, _, zone = kind.partition(" ")
    try:
        value = _PARSERS[name](text)
    except ArithmeticError as error:
        raise ValueError(f"{text!r:.80} is no {name}") from error
    if zone:
        from zoneinfo import ZoneInfo

        # Where the zone is unknown or its rules have changed, the offset still gives the instant.
        with suppress(LookupError, OSError):
            for fold in (0, 1):
                zoned = value.replace(tzinfo=ZoneInfo(zone), fold=fold)
                if zoned.utcoffset() == value.utcoffset():
                    return zoned
    return value
