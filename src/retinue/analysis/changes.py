"""Where two plain values differ."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple

from msgspec import UNSET


class ValueChange(NamedTuple):
    """At the end of `keys`, one value has `a` and the other `b`. A missing side is `UNSET`."""

    keys: tuple[Any, ...]
    a: Any
    b: Any

    @property
    def path(self) -> str:
        """The keys as text, such as `said[0].text`."""
        names = (
            f".{key}" if isinstance(key, str) and key and key.isprintable() else f"[{key!r}]"
            for key in self.keys
        )
        return "".join(names).removeprefix(".")


def common_start(a: Sequence[object], b: Sequence[object]) -> int:
    """How many items the two begin with in common."""
    if b[: len(a)] == a:
        return len(a)
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))


def changes(a: Any, b: Any, keys: tuple[Any, ...] = ()) -> Iterator[ValueChange]:
    """Each innermost place at which `a` and `b` differ, in order. 1, 1.0 and True all differ."""
    if a is b:
        return
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        a, b = dict(enumerate(a)), dict(enumerate(b))
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            yield from changes(a.get(key, UNSET), b.get(key, UNSET), (*keys, key))
    elif type(a) is not type(b) or a != b:
        yield ValueChange(keys, a, b)
