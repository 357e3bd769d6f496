"""Records to and from rows of JSON, with each fact written once.

One reply appears in a message, a result, a state key and later requests. So a message (any object
with a "role"), or a text of 24 characters or more, is spelled out the first time, and is "@n"
after that: the nth such fact to be completed in the session. A text that starts with "@" gets a
second one. A write that only adds to the list or dict last written under its key is
[key, what was added, 0].
"""

from __future__ import annotations

from itertools import islice
from typing import Any

import msgspec

from retinue.kernel import Record, same

MIN_SHARED = 24
Name = str | tuple[bytes] | None

_encode = msgspec.json.encode


class Codec:
    """The rows of one session, which must pass through it in order."""

    def __init__(self) -> None:
        self._facts: list[Any] = []
        self._places: dict[Name, int] = {}
        self._written: dict[str, Any] = {}

    def encode(self, record: Record) -> bytes:
        data = msgspec.to_builtins(record)
        for effects, at in _writes(data):
            key, value, _ = effects[at]
            if type(value) is not str and (added := _added(self._written.get(key), value)):
                effects[at] = key, added, 0
            self._written[key] = value
        return _encode(self._pack(data))

    def decode(self, row: bytes) -> Record:
        data = self._unpack(msgspec.json.decode(row))
        for writes, at in _writes(data):
            key, value, how = writes[at]
            if how == 0:
                old = self._written[key]
                value = old + value if isinstance(old, list) else old | value
                writes[at] = key, value, "set"
            self._written[key] = value
        return msgspec.convert(data, Record)  # type: ignore[no-any-return]

    def _pack(self, value: Any) -> Any:
        kind, name = type(value), _name(value)
        if name in self._places:
            return f"@{self._places[name]}"
        if kind is dict:
            packed = value.copy()
            for key, item in value.items():
                if type(item) is not str or len(item) >= MIN_SHARED or "@" in item:
                    packed[key] = item if type(item) is int else self._pack(item)
        elif kind is str:
            packed = "@" + value if value[:1] == "@" else value
        elif isinstance(value, (list, tuple)):
            packed = [item if type(item) is int else self._pack(item) for item in value]
        else:
            return value
        if name is not None:
            self._remember(name, value)
        return packed

    def _unpack(self, value: Any) -> Any:
        if type(value) is dict:
            value = {key: self._unpack(item) for key, item in value.items()}
        elif type(value) is list:
            value = [self._unpack(item) for item in value]
        elif type(value) is str and value[:1] == "@":
            value = value[1:]
            if value[:1] != "@":
                return self._facts[int(value)]
        self._remember(_name(value), value)
        return value

    def _remember(self, name: Name, fact: Any) -> None:
        if name is not None:
            self._places[name] = len(self._facts)
            self._facts.append(fact)


def _name(value: Any) -> Name:
    """What identifies `value`, if it is a fact to write once."""
    if type(value) is str:
        return value if len(value) >= MIN_SHARED else None
    if type(value) is dict and "role" in value:
        return (_encode(value),)
    return None


def _writes(data: dict[str, Any]) -> list[tuple[list[Any], int]]:
    """Where a record has writes that set a key: each as a list, and a place in it."""
    found = []
    for field in ("shared", "writes", "effects"):
        if field in data:
            data[field] = effects = list(data[field])
            for at, effect in enumerate(effects):
                if isinstance(effect, (list, tuple)) and effect[2] in ("set", 0):
                    found.append((effects, at))
    return found


def _added(old: Any, new: Any) -> Any:
    """What `new` has after all of `old`, if it starts with that."""
    if not old or type(old) is not type(new):
        return None
    if type(old) is list and same(old, new[: len(old)]):
        return new[len(old) :]
    if type(old) is dict and same(old, dict(islice(new.items(), len(old)))):
        return dict(islice(new.items(), len(old), None))
    return None
