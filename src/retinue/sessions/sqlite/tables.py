"""Reading and writing the tables. Each function that writes runs inside a transaction.

A row of `batches` holds the records of one commit, a line each. Its `place` is the session's
number times 2**32, plus how many records the session then had, so a session is one range of keys.
"""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Mapping, Sequence
from sqlite3 import Connection
from typing import Any
from zlib import crc32

from retinue.kernel import StoreError
from retinue.sessions.sqlite.file import SETTLED, UNSETTLED
from retinue.sessions.sqlite.leases import is_alive, this_system
from retinue.sessions.store import (
    Batch,
    Header,
    Lease,
    changed,
    check_rewrite,
    lost,
    owner,
    rewritten,
)

SPAN = 2**32
HEADER = "app_name, user_id, id, uid, status, run_id, updated, token, system, pid, renewed"
THE_SESSION = "app_name = ? AND id = ? AND uid = ?"
RESTORE = "Nothing was changed. Restore the file from a backup, or the session from an export."


def create(
    db: Connection, header: Header, rows: Sequence[bytes], publish: Mapping[str, bytes | None]
) -> bool:
    inserted = db.execute(
        "INSERT INTO sessions (app_name, id, uid, user_id, status, run_id, updated, records)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (app_name, id) DO NOTHING",
        (
            *_key(header),
            *(header.user_id, header.status, header.run_id, header.last_update_time, len(rows)),
        ),
    )
    if not (inserted.rowcount and inserted.lastrowid):
        return False
    _add(db, header, inserted.lastrowid * SPAN + len(rows), rows)
    _publish(db, header, publish)
    return True


def header(db: Connection, app_name: str, session_id: str) -> Header | None:
    query = f"SELECT {HEADER} FROM sessions WHERE app_name = ? AND id = ?"
    row = db.execute(query, (app_name, session_id)).fetchone()
    return _shown(row) if row else None


def headers(
    db: Connection,
    app_name: str,
    user_id: str | None,
    statuses: Collection[str] | None,
    after: str,
    limit: int | None,
) -> list[Header]:
    source, where, values = "sessions", "app_name = ? AND id > ?", [app_name, after]
    if user_id is not None:
        where += " AND user_id = ?"
        values.append(user_id)
    if statuses is not None:
        where += f" AND status IN ({','.join('?' * len(statuses))})"
        values += statuses
        if statuses and set(statuses).isdisjoint(SETTLED):
            source, where = "sessions INDEXED BY sessions_unsettled", f"{where} AND {UNSETTLED}"
    query = f"SELECT {HEADER} FROM {source} WHERE {where} ORDER BY id LIMIT ?"
    most = -1 if limit is None else min(limit, SPAN)
    return [_shown(row) for row in db.execute(query, [*values, most]).fetchall()]


def rows(db: Connection, header: Header, start: int) -> list[bytes] | None:
    # One row for the lot: beside a busy loop, each costs a wait for the interpreter's lock.
    # JSON never holds the bytes 30 and 31.
    found = db.execute(
        "SELECT number, records, (SELECT CAST(group_concat("
        "   place || char(31) || checksum || char(31) || lines, char(30)) AS BLOB) FROM batches"
        f"  WHERE place > number * {SPAN} + ? AND place < (number + 1) * {SPAN}"
        f") FROM sessions WHERE {THE_SESSION}",
        (start, *_key(header)),
    ).fetchone()
    if found is None:
        return None
    number, records, batches = found
    read: list[bytes] = []
    for batch in batches.split(b"\x1e") if batches else ():
        place, _, rest = batch.partition(b"\x1f")
        checksum, _, data = rest.partition(b"\x1f")
        if not place.isdigit() or checksum != b"%d" % _checksum(header.uid, int(place), data):
            raise _damaged(header, start + len(read), "does not match its checksum")
        lines, wanted = data.split(b"\n"), int(place) - number * SPAN - start - len(read)
        if not 0 < wanted <= len(lines):
            raise _damaged(header, start + len(read), "is missing")
        read += lines[-wanted:]
    if len(read) != max(records - start, 0):
        raise _damaged(header, min(records, start + len(read)), "is missing or uncounted")
    return read


def shared(db: Connection, app_name: str, user_id: str) -> dict[str, bytes]:
    found = db.execute(
        "SELECT key, checksum, CAST(value AS BLOB) FROM shared"
        " WHERE app_name = ? AND user_id IN ('', ?)",
        (app_name, user_id),
    ).fetchall()
    for key, checksum, value in found:
        if checksum != _checksum(key, 0, value):
            raise StoreError(
                f"The value of {key!r} in app {app_name!r} is damaged: it does not match its "
                f"checksum. The file was probably edited, or the disk is failing. {RESTORE}"
            )
    return {key: value for key, _, value in found}


def acquire(db: Connection, header: Header, token: int) -> tuple[Lease, int] | None:
    """The lease and the session's number, if it is free."""
    query = f"SELECT number, fence, {HEADER} FROM sessions WHERE {THE_SESSION}"
    row = db.execute(query, _key(header)).fetchone()
    if row is None or is_alive(*row[-4:]):
        return None
    number, fence = row[0], row[1] + 1
    db.execute(
        "UPDATE sessions SET fence = ?, token = ?, system = ?, pid = ?, renewed = ?, cancelled = 0"
        " WHERE number = ?",
        (fence, token, this_system(), os.getpid(), time.time(), number),
    )
    try:
        values = shared(db, header.app_name, header.user_id)
    except StoreError:
        values = None  # Only those who need them are refused, so the session can still be erased.
    return Lease(_header(row[2:]), fence, values), number


def append(db: Connection, lease: Lease, batch: Batch) -> None:
    number, records, status = _fenced(db, lease)
    for key, expected in batch.expect.items():
        found = db.execute(
            "SELECT CAST(value AS BLOB) FROM shared WHERE app_name = ? AND user_id = ? AND key = ?",
            (lease.header.app_name, owner(lease.header, key), key),
        ).fetchone()
        if (found[0] if found else None) != expected:
            raise changed(lease)
    if batch.rewrite:
        check_rewrite(lease, batch, records)
        _rewrite(db, lease.header, number, batch.rewrite)
    records += len(batch.rows)
    _add(db, lease.header, number * SPAN + records, batch.rows)
    db.execute(
        "UPDATE sessions SET records = ?, run_id = ?, updated = ? WHERE number = ?",
        (records, batch.run_id, batch.time, number),
    )
    if status != batch.status:  # Even an equal value would rewrite a page of the index.
        db.execute("UPDATE sessions SET status = ? WHERE number = ?", (batch.status, number))
    _publish(db, lease.header, batch.publish)


def release(db: Connection, lease: Lease) -> None:
    db.execute(
        "UPDATE sessions SET token = NULL, system = NULL, pid = NULL, renewed = NULL"
        f" WHERE {THE_SESSION} AND fence = ?",
        (*_key(lease.header), lease.fence),
    )


def delete(db: Connection, lease: Lease) -> None:
    number = _fenced(db, lease)[0]
    db.execute("DELETE FROM sessions WHERE number = ?", (number,))
    db.execute(
        "DELETE FROM batches WHERE place > ? AND place < ?", (number * SPAN, (number + 1) * SPAN)
    )


def flag_cancel(db: Connection, header: Header) -> None:
    db.execute(
        f"UPDATE sessions SET cancelled = 1 WHERE {THE_SESSION} AND run_id = ? AND token NOT NULL",
        (*_key(header), header.run_id),
    )


def _fenced(db: Connection, lease: Lease) -> tuple[int, int, str]:
    """The session's number, count of records and status, if nobody has taken it since `lease`."""
    row: tuple[int, int, str] | None = db.execute(
        f"SELECT number, records, status FROM sessions WHERE {THE_SESSION} AND fence = ?",
        (*_key(lease.header), lease.fence),
    ).fetchone()
    if row is None:
        raise lost(lease)
    return row


def _add(db: Connection, header: Header, place: int, rows: Sequence[bytes]) -> None:
    if rows:
        data = b"\n".join(rows)
        db.execute(
            "INSERT INTO batches VALUES (?, ?, CAST(? AS TEXT))",
            (place, _checksum(header.uid, place, data), data),
        )


def _rewrite(db: Connection, header: Header, number: int, rewrite: Mapping[int, bytes]) -> None:
    done = 0
    for row in sorted(rewrite):
        if row >= done:
            place, checksum, data = db.execute(
                "SELECT place, checksum, CAST(lines AS BLOB) FROM batches WHERE place > ?"
                " ORDER BY place LIMIT 1",
                (number * SPAN + row,),
            ).fetchone()
            if checksum != _checksum(header.uid, place, data):
                raise _damaged(header, row, "does not match its checksum")
            done = place - number * SPAN
            db.execute("DELETE FROM batches WHERE place = ?", (place,))
            _add(db, header, place, [rewritten(data, done, rewrite)])


def _publish(db: Connection, header: Header, values: Mapping[str, bytes | None]) -> None:
    for key, value in values.items():
        where = header.app_name, owner(header, key), key
        if value is None:
            db.execute("DELETE FROM shared WHERE app_name = ? AND user_id = ? AND key = ?", where)
        else:
            db.execute(
                "REPLACE INTO shared VALUES (?, ?, ?, ?, CAST(? AS TEXT))",
                (*where, _checksum(key, 0, value), value),
            )


def _checksum(name: str, place: int, data: bytes) -> int:
    """It covers where the data belongs too, so that a row in the wrong place is noticed."""
    return crc32(data, crc32(f"{name} {place}".encode()))


def _damaged(header: Header, intact: int, fact: str) -> StoreError:
    return StoreError(
        f"Session {header.id!r} is damaged: the commit that holds record {intact + 1} {fact}. "
        f"The file was probably edited or copied while in use, or the disk is failing. {RESTORE}"
    )


def _key(header: Header) -> tuple[str, str, str]:
    return header.app_name, header.id, header.uid


def _header(row: Sequence[Any]) -> Header:
    return Header(**dict(zip(Header.__struct_fields__, row, strict=False)))


def _shown(row: Sequence[Any]) -> Header:
    header = _header(row)
    crashed = header.status == "running" and not is_alive(*row[-4:])
    return header.replace(status="crashed") if crashed else header
