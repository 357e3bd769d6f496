"""A session as JSON lines: one line about it, then its rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any

import msgspec

from retinue._util.text import decode
from retinue.kernel import FORMAT, Codec, Record, SessionLog, StoreError, UsageError
from retinue.sessions.store import Header, Item


class ExportHeader(msgspec.Struct, kw_only=True):
    """The first line. `records` and `checksum` show whether the rest is whole."""

    retinue: int = FORMAT
    app_name: str
    user_id: str
    id: str
    last_update_time: float
    shared: dict[str, Any]
    records: int
    checksum: str
    inbox: Sequence[Item] | msgspec.UnsetType = msgspec.UNSET


def checksum(shared: dict[str, Any], rows: Sequence[bytes], inbox: Sequence[Item]) -> str:
    lines = [msgspec.json.encode(shared), *rows, *map(msgspec.json.encode, inbox)]
    return blake2b(b"\n".join(lines), digest_size=8).hexdigest()


def dump(
    session: Header, records: Iterable[Record], shared: dict[str, Any], inbox: Sequence[Item] = ()
) -> str:
    rows = Codec().encode_all(records)
    header = ExportHeader(
        app_name=session.app_name,
        user_id=session.user_id,
        id=session.id,
        last_update_time=session.last_update_time,
        shared=shared,
        records=len(rows),
        checksum=checksum(shared, rows, inbox),
        inbox=inbox or msgspec.UNSET,
    )
    return b"\n".join([msgspec.json.encode(header), *rows, b""]).decode()


def read(export: str | bytes) -> SessionLog:
    header, rows = parse(export)
    return SessionLog(rows, header.id)


def parse(export: str | bytes) -> tuple[ExportHeader, list[bytes]]:
    if not isinstance(export, str | bytes):
        raise UsageError(f"An export is text, not {type(export).__name__}. Read the file first.")
    data = export.encode(errors="replace") if isinstance(export, str) else export
    try:
        text = decode(data, "the export")
    except UsageError as error:
        raise StoreError(f"This is no exported session, or was cut short. {error}") from None
    lines = [line for raw in text.encode().splitlines() if (line := raw.strip())]
    try:
        first = msgspec.json.decode(lines[0])
        if first["retinue"] > FORMAT:
            raise StoreError(
                f"The export has format {first['retinue']}, and this version of Retinue reads up "
                f"to {FORMAT}. Upgrade Retinue."
            )
        header, rows = msgspec.convert(first, ExportHeader), lines[1:]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise StoreError(
            "This is not an exported session, or it was cut short in its first line. "
            "Give the text as `retinue sessions export` writes it."
        ) from None
    if len(rows) != header.records:
        raise StoreError(
            f"The export has {len(rows)} records and should have {header.records}. It was probably "
            "cut short or joined to another. Nothing was imported; export the session again."
        )
    if checksum(header.shared, rows, header.inbox or ()) != header.checksum:
        raise StoreError(
            "The export does not match its checksum, so it was cut short or changed. "
            "Nothing was imported; export the session again."
        )
    return header, rows
