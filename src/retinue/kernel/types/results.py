"""What a tool returned, as the data and media that a model reads: whole, or else an error.

Libraries' rows, tables and arrays are known by their attributes, so that none is imported.
"""

from __future__ import annotations

import base64
import dataclasses
import math
import numbers
import os
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Collection,
    Generator,
    Iterable,
    Iterator,
    Sequence,
    Set,
)
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from enum import Enum
from types import SimpleNamespace
from typing import Any

import msgspec

from retinue.kernel.types.errors import StateError, UsageError
from retinue.kernel.types.jsonable import MAX_NESTING, as_text, fix_surrogates, rank
from retinue.kernel.types.media import Media, checked_type

# For all the iterators in one result together, since any of them may be endless.
MAX_ITEMS = 100_000
MAX_BYTES = 32 * 2**20

_SCALARS = frozenset({type(None), int, bool})
_LEAVES = _SCALARS | {str, float}


def read_result(result: Any) -> tuple[Any, tuple[Media, ...]]:
    """The JSON form of `result`, and the media in it. What cannot be read raises `StateError`."""
    if type(result) is str:
        return fix_surrogates(result), ()
    reader = ResultReader(labels_media=True)
    try:
        data = reader.read(result)
    except StateError:
        raise
    except Exception as error:
        raise StateError(f"reading it raised {type(error).__name__}: {error}") from error
    if reader.streams:
        raise StateError("it holds an async iterator. Collect the items in a list")
    return data, tuple(reader.media)


def is_lazy(value: Any, depth: int = 0) -> bool:
    """Whether `value` is or holds something that yields items on demand, such as a cursor."""
    if type(value) in _LEAVES:
        return False
    _check_depth(depth)
    parts: Iterable[Any]
    if isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, (list, tuple, set, frozenset)):
        parts = value
    elif _is_model(value):
        parts = vars(value).values()
    elif (fields := _fields(value)) is not None:
        parts = fields.values()
    else:
        return isinstance(value, Iterable | AsyncIterable) and not isinstance(value, Collection)
    return any(is_lazy(part, depth + 1) for part in parts if type(part) not in _LEAVES)


class ResultReader:
    """Reads one result. An async iterator reads as an empty list, which `finish` then fills.

    A tool that may return iterators calls `drain` in the thread that made them, and then `finish`.
    """

    def __init__(self, *, labels_media: bool = False) -> None:
        self.media: list[Media] = []
        self.streams: list[tuple[AsyncIterable[Any], list[Any], int]] = []
        self.draining = False
        self.abandoned = False  # Another thread sets this to stop the reading.
        self._labels_media = labels_media
        self._drained = False
        self._items = self._bytes = 0

    def drain(self, result: Any) -> Any:
        """`result` itself if nothing in it is lazy, and else its JSON form, with media in place."""
        self._drained = True
        with suppress(StateError):  # `read_result` refuses it later, unless a filter mends it.
            self.draining = is_lazy(result)
        return self.read(result) if self.draining else result

    async def finish(self, result: Any) -> Any:
        """Drain `result`, if that is still to do, and consume its async iterators."""
        if not self._drained:
            result = self.drain(result)
        while self.streams:
            stream, items, depth = self.streams.pop(0)
            try:
                async for item in stream:
                    items.append(self._counted(stream, item, depth))
            finally:
                if isinstance(stream, AsyncGenerator):
                    await stream.aclose()
        return result

    def read(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is str:
            return value if value.isascii() else fix_surrogates(value)
        if kind in _SCALARS:
            return value
        if kind is float:
            return value if math.isfinite(value) else str(value)
        _check_depth(depth)
        depth += 1
        if kind is dict:
            return self._labelled(value.items(), depth)
        if kind is list or kind is tuple:
            return [self.read(item, depth) for item in value]
        if isinstance(value, Media):
            self.media.append(value)
            return f"Attached: {value.label}" if self._labels_media else value
        if (simpler := _simplified(value)) is not value:
            return self.read(simpler, depth)
        if (pairs := _pairs(value)) is not None:
            return self._labelled(pairs, depth)
        if isinstance(value, (list, tuple)):
            return [self.read(item, depth) for item in value]
        if isinstance(value, Set):  # A set's own order differs between processes.
            items = [self.read(item, depth) for item in value]
            return sorted(items, key=rank) if isinstance(value, (set, frozenset)) else items
        return self._opaque(value, depth)

    def _labelled(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> Any:
        """A dict, or a list of pairs if two labels are the same as text, as after a join."""
        read = []
        for key, item in pairs:
            if not (type(key) is str and key.isascii()):
                key = as_text(self.read(key, depth))
            read.append((key, self.read(item, depth)))
        labelled = dict(read)
        return labelled if len(labelled) == len(read) else [list(pair) for pair in read]

    def _opaque(self, value: Any, depth: int) -> Any:
        kind = type(value)
        has_text = kind.__str__ not in (object.__str__, kind.__repr__)
        # The text of a SQLAlchemy query is its SQL, and not its rows.
        has_items = isinstance(value, Iterator | Sequence) or hasattr(kind, "column_descriptions")
        if isinstance(value, Iterable) and (has_items or not has_text):
            try:
                return [self._counted(value, item, depth) for item in value]
            finally:
                if isinstance(value, Generator):
                    value.close()
        if isinstance(value, AsyncIterable):
            items: list[Any] = []
            self.streams.append((value, items, depth))
            return items
        if has_text or isinstance(value, numbers.Number):
            return fix_surrogates(str(value))
        raise StateError(
            f"a value of type {kind.__name__} has neither a JSON form nor a __str__. "
            "Return plain data, a dataclass or a pydantic model"
        )

    def _counted(self, source: Any, item: Any, depth: int) -> Any:
        # A database cursor keeps the names of its columns apart from its rows.
        if type(item) is tuple and hasattr(source, "fetchone") and hasattr(source, "description"):
            names = [column[0] for column in source.description]
            data = self._labelled(zip(names, item, strict=True), depth)
        else:
            data = self.read(item, depth)
        self._items += 1
        self._bytes += len(msgspec.json.encode(data))
        if self._items > MAX_ITEMS or self._bytes > MAX_BYTES or self.abandoned:
            raise StateError(
                f"it yields more than the limit of {MAX_ITEMS:,} items or {MAX_BYTES >> 20} MiB"
            )
        return data


def _simplified(value: Any) -> Any:
    """`value` one step nearer to plain data, or itself if it is of no type that is known here."""
    kind = type(value)
    if isinstance(value, Enum):
        return value.value
    if kind.__name__ in ("NAType", "NaTType") or value is msgspec.UNSET:
        return None
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if kind in (datetime, date, time, timedelta):
        return msgspec.to_builtins(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes | bytearray | memoryview):
        return _from_bytes(bytes(value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, BaseException):
        return f"{kind.__name__}: {value}"
    if _is_model(value):
        # In JSON mode pydantic would consume iterators with no limit, and it refuses media.
        if not is_lazy(value):
            with suppress(ValueError):
                return value.model_dump(mode="json", by_alias=True)
        return value.model_dump(by_alias=True)
    if (fields := _fields(value)) is not None:
        return fields
    if hasattr(kind, "iloc"):
        return _from_pandas(value)
    for method in "to_dicts", "to_pylist":  # The tables of Polars and Arrow.
        if hasattr(kind, method):
            return getattr(value, method)()
    return _from_array(value) if hasattr(kind, "tolist") else value


def _is_model(value: Any) -> bool:
    return hasattr(type(value), "model_dump")


def _fields(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass or its like, by name."""
    kind = type(value)
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        tag = {config.tag_field: config.tag} if config.tag_field else {}
        return tag | {f.encode_name: getattr(value, f.name) for f in msgspec.structs.fields(value)}
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__ if not field.name.startswith("_")]
    elif isinstance(value, SimpleNamespace):
        names = list(vars(value))
    else:
        return None
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _pairs(value: Any) -> list[tuple[Any, Any]] | None:
    """The labels and values of a mapping or a row."""
    kind = type(value)
    if hasattr(kind, "keys") and hasattr(kind, "items"):
        return list(value.items())
    if isinstance(value, Sequence) and hasattr(kind, "_fields"):  # A named tuple, or its like.
        return list(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
        keys = list(value.keys())
        # A sqlite3.Row goes by position, since two of its columns may have one name.
        items = value if isinstance(value, Sequence) else [value[key] for key in keys]
        return list(zip(keys, items, strict=True))
    return None


def _from_bytes(data: bytes) -> Any:
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode()
    with suppress(UsageError):
        if checked_type(data):
            return Media.from_bytes(data)
    return {"base64": base64.b64encode(data).decode()}


def _from_pandas(table: Any) -> dict[str, Any]:
    """A table or series as columns and rows. The index comes first, unless it only counts."""
    if table.ndim == 1:
        table = table.to_frame("value" if table.name is None else table.name)
    index, parts, columns = table.index, [table], list(table.columns)
    if index.names != [None] or list(index) != list(range(len(index))):
        parts.insert(0, index.set_names([*range(index.nlevels)]).to_frame())
        columns[:0] = ["index" if name is None else name for name in index.names]
    rows: list[list[Any]] = [[] for _ in index]
    for part in parts:
        cells = part.astype(object).to_numpy(copy=True)
        cells[part.isna().to_numpy(dtype=bool)] = None
        for row, more in zip(rows, cells.tolist(), strict=True):
            row += more
    return {"columns": columns, "rows": rows}


def _from_array(array: Any) -> Any:
    dtype = getattr(array, "dtype", None)
    if getattr(dtype, "kind", None) in ("M", "m"):  # `tolist` would give counts of nanoseconds.
        return [*array] if array.ndim else str(array)
    if names := getattr(dtype, "names", None):
        return [*array] if array.ndim else {name: array[name] for name in names}
    items = array.tolist()
    return str(array) if type(items) is type(array) else items  # No float holds a long double.


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise StateError(f"it is nested more than {MAX_NESTING} deep, or contains itself")
