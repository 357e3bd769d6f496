"""The `user:` and `app:` keys: how a store holds one, and what a run has seen of them."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import msgspec

from retinue.kernel.journal.patches import MISSING, apply, diff
from retinue.kernel.journal.records import BLIND, Record, SharedListed, SharedRead, Stamped, Write
from retinue.kernel.types.errors import StoreError
from retinue.kernel.types.jsonable import digest
from retinue.kernel.types.typed import join_types, split_types

SHARED = ("user:", "app:")
VERSION = "retinue:version"

_reading = threading.Lock()  # Sync tools read the state from threads.


class SharedValue(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A shared key as a store holds it. A deleted key has no `value`, and still has its `time`.

    `time` is when its latest write was made. `version` grows with each write that is published.
    `replaced` is the last version that ignored the value before it, and `shifted` the last that
    moved the items of a list.
    """

    version: float = msgspec.field(name=VERSION)
    time: float = 0.0
    replaced: float = 0.0
    shifted: float = 0.0
    value: msgspec.Raw = msgspec.Raw()
    types: Any = None

    @classmethod
    def decode(cls, stored: bytes | None) -> SharedValue:
        try:
            if stored and VERSION.encode() in stored and VERSION in _members(stored):
                return msgspec.json.decode(stored, type=cls)
        except ValueError as error:
            raise _damaged(error) from error
        return cls(version=0.0, value=msgspec.Raw(stored or b""))  # Format 1 has the bare value.

    def read(self) -> Any:
        """The value, in ordinary lists and dicts."""
        try:
            if not len(self.value):
                return MISSING
            return join_types(msgspec.json.decode(self.value), self.types)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise _damaged(error) from error

    def holding(self, value: Any) -> bytes:
        """The stored form of `value`, with these times and versions."""
        if value is MISSING:
            return msgspec.json.encode(self)
        data, types = split_types(value)
        encoded = msgspec.Raw(msgspec.json.encode(data))
        return msgspec.json.encode(msgspec.structs.replace(self, value=encoded, types=types))


def _members(stored: bytes) -> Mapping[str, Any]:
    is_object = stored.lstrip().startswith(b"{")
    return msgspec.json.decode(stored, type=dict[str, msgspec.Raw]) if is_object else {}


def _damaged(error: Exception) -> StoreError:
    return StoreError(
        f"A user: or app: value in the store is damaged ({error}). Restore it from a backup."
    )


def after(earlier: float) -> float:
    """The time of day, or just past `earlier` if another machine's clock is ahead."""
    return max(time.time(), earlier + 1e-6)


def shared_values(stored: Mapping[str, bytes]) -> dict[str, Any]:
    """The values in what `Store.shared` gives. That of a deleted key is `MISSING`."""
    return {key: SharedValue.decode(stored[key]).read() for key in sorted(stored)}


class SharedKeys:
    """What a session's latest run has seen of the shared keys.

    A key is taken from `stored` when it is first read, and recorded then, so that replay finds the
    same value and the journal holds no other.
    """

    def __init__(self) -> None:
        self.stored: Mapping[str, bytes] = {}  # As the store had them at the start or resume.
        self.known: dict[str, Any] = {}  # As earlier runs left them. A read is a patch to this.
        self.values: dict[str, Any] = {}
        self.versions: dict[str, float] = {}
        self.listed: tuple[str, ...] | None = None
        self.stamps: dict[tuple[str, str, str], Stamped] = {}
        self.unrecorded: deque[Record] = deque()  # Any thread adds, and the run's loop records.

    def for_next_run(self) -> SharedKeys:
        following = SharedKeys()
        following.stored, following.known = self.stored, self.known
        return following

    def add(self, record: SharedRead | SharedListed | Stamped) -> None:
        if isinstance(record, Stamped):
            self.stamps[record.name, record.before, record.digest] = record
        elif isinstance(record, SharedListed):
            self.listed = record.names
        elif record.name not in self.values:
            self.versions[record.name] = record.version
            self.values[record.name] = apply(self.known.get(record.name, MISSING), record.patch)

    def _note(self, record: SharedRead | SharedListed | Stamped) -> None:
        self.unrecorded.append(record)
        self.add(record)

    def _stored(self, key: str) -> SharedValue:
        visible = self.listed is None or key in self.listed
        return SharedValue.decode(self.stored.get(key) if visible else None)

    def read(self, key: str) -> None:
        """Put `key` among the `values`."""
        if key not in self.values:
            with _reading:
                if key not in self.values:
                    stored = self._stored(key)
                    patch = diff(self.known.get(key, MISSING), stored.read(), limited=False)
                    self._note(SharedRead(key, patch, stored.version))

    def has(self, key: str) -> bool:
        """Whether `key` has a value. This is no read."""
        if key in self.values:
            return self.values[key] is not MISSING
        return bool(len(self._stored(key).value))

    def may_delete(self, key: str) -> bool:
        """Whether `key` has a value, or had one when an earlier attempt at the run deleted it."""
        return self.has(key) or (key not in self.values and any(key in at for at in self.stamps))

    def names(self) -> list[str]:
        """The keys that have values. Only their names are recorded."""
        with _reading:
            if self.listed is None:
                keys = sorted({*self.stored, *self.values})
                self._note(SharedListed(tuple(filter(self.has, keys))))
        return list(filter(self.has, self.listed or ()))

    def stamp(self, write: Write, value: Any, before: str) -> None:
        """Note the time of a write, unless an earlier attempt at the run made the same one."""
        key, made = write.key, ""
        if write.how in BLIND:
            made = digest([] if value is MISSING else [split_types(value)])
        if (key, before, made) not in self.stamps:
            time = after(SharedValue.decode(self.stored.get(key)).time)
            self._note(Stamped(key, before, made, time))
