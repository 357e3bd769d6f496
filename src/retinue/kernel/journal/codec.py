"""Records to and from rows of JSON, with each fact written once.

One reply appears in a message, a result, a state key and later requests. So a message (any object
with a "role"), or a text of 24 characters or more, is a *fact*: the first row that needs it lists
it under "facts", and every use of it is a reference. "@7.2" is fact 2 of row 7, and "@.2" is fact 2
of the same row. A text that starts with "@" gets a second one. A row can therefore be decoded with
only the rows that it names.

Where a record has decimals, dates or the like, the row lists them as "typed". The writes to `temp:`
keys are under "temp", where nothing refers to them, so that they can be erased.

An amendment is the row of the record that it brings, led by "amends". The run's rows before it may
be rewritten, each to stand alone, so no later row refers to their facts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from retinue.kernel.journal.format1 import Format1Decoder
from retinue.kernel.journal.records import (
    FORMAT,
    TEMP,
    WRITES_FIELDS,
    Amended,
    Decided,
    Done,
    Record,
    RunStart,
    SharedRead,
    Write,
)
from retinue.kernel.types.errors import StoreError
from retinue.kernel.types.jsonable import TYPED
from retinue.kernel.types.typed import join_types, split_types

Row = bytes | Record  # A store in this process keeps records as they are.

MIN_SHARED = 24
ROW_START = b'{"v":%d,' % FORMAT
RUN_STARTS = (ROW_START + b'"is":"run"', b'{"is":"run"')

_encode = msgspec.json.encode


class Codec:
    """The rows of one session. Unless they are decoded in order, give it all the `rows`."""

    def __init__(self, rows: Sequence[Any] = ()) -> None:
        self._rows = rows
        self._facts: dict[str, Any] = {}  # By reference.
        self._references: dict[str | bytes, str] = {}  # By what identifies the fact.
        self._tables: dict[str, list[Any]] = {}  # The facts of rows that were only referred to.
        self._format1: Format1Decoder | None = None
        self._older = 0  # How many of the references were there when the latest run began.

    def encode_all(self, records: Iterable[Record]) -> list[bytes]:
        """The rows of a new session that holds `records`."""
        return [self.encode(record, number) for number, record in enumerate(records)]

    def encode(self, record: Record, number: int) -> bytes:
        """Row `number` of the session. The rows before it have passed through this codec."""
        facts: list[Any] = []
        if type(record) is Amended:
            self._forget_run()
            older, row = self._older, self.encode(record.record, number)
            self._older, amends = older, _encode([record.index, record.erases])
            return b'%b"amends":%b,%b' % (ROW_START, amends, row[len(ROW_START) :])
        if type(record) is RunStart:
            self._older = len(self._references)
        record, temp = without_temp(record)
        if _may_have_types(record):
            data, types = split_types(msgspec.to_builtins(record, builtin_types=TYPED))
        else:
            data, types = msgspec.to_builtins(record), None
        data = self._pack(data, f"{number}.", facts)
        if types:
            data["typed"] = types
        if temp:
            data["temp"] = split_types(temp)
        if facts:
            data["facts"] = facts
        return ROW_START + _encode(data)[1:]

    def decode(self, row: Row, number: int) -> Sequence[Record]:
        """What row `number` holds: one record, unless an earlier format implies more."""
        if not isinstance(row, bytes):
            return (row,)
        if not row.startswith(ROW_START):
            self._format1 = self._format1 or Format1Decoder(self._rows)
            return self._format1.decode(row, number)
        data, here = msgspec.json.decode(row), str(number)
        if amends := data.pop("amends", None):
            self._forget_run()
        elif data["is"] == "run":
            self._older = len(self._references)
        for index, packed in enumerate(data.pop("facts", ())):
            fact = self._facts[f"{here}.{index}"] = self._unpack(packed, here)
            self._references[fact if type(fact) is str else _encode(fact)] = f"{here}.{index}"
        types, temp = data.pop("typed", None), data.pop("temp", None)
        data = join_types(self._unpack(data, here), types)
        for index, write in join_types(*temp) if temp else ():
            data["changes" if "changes" in data else "writes"][index] = write
        record = msgspec.convert(data, Record)
        return (Amended(amends[0], record, amends[1]) if amends else record,)

    def _forget_run(self) -> None:
        while len(self._references) > self._older:
            self._references.popitem()

    def _pack(self, parts: Any, row: str, facts: list[Any]) -> Any:
        """A copy of the dict or list `parts`, with references in place of its facts."""
        is_dict = type(parts) is dict
        packed = parts.copy() if is_dict else list(parts)
        for at, part in parts.items() if is_dict else enumerate(parts):
            kind = type(part)
            if kind is str:
                if len(part) >= MIN_SHARED:
                    packed[at] = self._refer(part, part, row, facts)
                elif part[:1] == "@":
                    packed[at] = "@" + part
            elif kind is dict and "role" in part:
                packed[at] = self._refer(_encode(part), part, row, facts)
            elif kind is dict or isinstance(part, (list, tuple)):
                packed[at] = self._pack(part, row, facts)
        return packed

    def _refer(self, name: str | bytes, fact: Any, row: str, facts: list[Any]) -> str:
        """The reference to `fact`, which joins the row's `facts` if the session lacks it."""
        if name not in self._references:
            if type(fact) is str:
                facts.append("@" + fact if fact[0] == "@" else fact)
            else:
                facts.append(self._pack(fact, row, facts))
            self._references[name] = reference = f"{row}{len(facts) - 1}"
            self._facts[reference] = fact
        reference = self._references[name]
        return "@" + (reference[len(row) - 1 :] if reference.startswith(row) else reference)

    def _unpack(self, value: Any, row: str) -> Any:
        if type(value) is dict:
            return {key: self._unpack(item, row) for key, item in value.items()}
        if type(value) is list:
            return [self._unpack(item, row) for item in value]
        if type(value) is not str or value[:1] != "@":
            return value
        if value[1:2] == "@":
            return value[1:]
        return self._fact(row + value[1:] if value[1:2] == "." else value[1:])

    def _fact(self, reference: str) -> Any:
        if reference not in self._facts:
            row, _, index = reference.partition(".")
            if row not in self._tables:
                self._tables[row] = msgspec.json.decode(self._rows[int(row)])["facts"]
            self._facts[reference] = self._unpack(self._tables[row][int(index)], row)
        return self._facts[reference]


def _may_have_types(record: Record) -> bool:
    if type(record) is Done and record.operation.kind in ("step", "ask", "wait"):
        return True
    if field := WRITES_FIELDS.get(type(record), ""):
        return any(type(c) is Write and type(c.value) is not str for c in getattr(record, field))
    return type(record) in (Decided, SharedRead)


def without_temp(record: Record) -> tuple[Record, list[tuple[int, Write]]]:
    """`record` with None for the value of each `temp:` key, and the writes that held those."""
    field = WRITES_FIELDS.get(type(record), "")
    if not field:
        return record, []
    changes = getattr(record, field)
    temp = [
        (index, change)
        for index, change in enumerate(changes)
        if type(change) is Write and change.key.startswith(TEMP) and change.value is not None
    ]
    if not temp:
        return record, temp
    erased = list(changes)
    for index, write in temp:
        erased[index] = Write(write.key, None)
    return record.replace(**{field: type(changes)(erased)}), temp


def erase_temp(row: Row) -> Row:
    """`row` without its `temp:` values, or `row` itself if it has none."""
    if type(row) is Amended:
        return row.replace(record=erase_temp(row.record))
    if not isinstance(row, bytes):
        return without_temp(row)[0]
    if not (row.startswith(ROW_START) and b'"temp":' in row):
        return row
    members = msgspec.json.decode(row, type=dict[str, msgspec.Raw])
    return row if members.pop("temp", None) is None else _encode(members)


def starts_run(row: Row) -> bool:
    """Whether `row` holds a `RunStart`, found without decoding it."""
    return row.startswith(RUN_STARTS) if isinstance(row, bytes) else type(row) is RunStart


@contextmanager
def reading(session_id: str, number: Callable[[], int]) -> Iterator[None]:
    """Report what a damaged row raises, in decoding or in being used, as a `StoreError`."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, AssertionError) as error:
        raise _damaged(session_id, number(), error) from error
    except RecursionError as error:
        raise _damaged(session_id, number(), error) from None


def _damaged(session_id: str, number: int, error: Exception) -> StoreError:
    return StoreError(
        f"Record {number + 1} of session {session_id!r} is damaged ({error}). "
        "Nothing was changed. Restore the session from a backup or an export."
    )
