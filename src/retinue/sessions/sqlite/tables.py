"""Reading the tables.

A row of `commits` stands for the records of one commit, a line each. Its `place` is the session's
number times 2**32, plus how many records the session then had, so a session is one range of keys.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from sqlite3 import Connection
from typing import Any
from zlib import crc32

from retinue.kernel import StoreError
from retinue.sessions.commits import NOT_FINAL, PENDING, damaged, rows_of, to_header
from retinue.sessions.leases import is_alive
from retinue.sessions.sqlite import search
from retinue.sessions.store import (
    FINAL,
    Header,
    Selection,
)
from retinue.sessions.usage import AMOUNTS, UsageTotal

SPAN = 2**32
USAGE_PAGE = 50_000  # The rows that one query adds up, while every other job waits.
HEADER = "app_name, user_id, id, uid, status, run_id, updated, due, due_for"
HEADER += ", token, system, pid, renewed"
THE_SESSION = "app_name = ? AND id = ? AND uid = ?"
MISMATCH = "a commit does not match its checksum"


def header(db: Connection, app_name: str, session_id: str) -> Header | None:
    query = f"SELECT {HEADER} FROM sessions WHERE app_name = ? AND id = ?"
    row = db.execute(query, (app_name, session_id)).fetchone()
    return shown(row) if row else None


def headers(
    db: Connection,
    app_name: str,
    user_id: str | None,
    statuses: Collection[str] | None,
    after: str,
    limit: int | None,
    selection: Selection,
) -> list[Header]:
    source, where, order = "sessions", "app_name = ?", "id"
    values: list[object] = [app_name]
    if selection.newest_first:
        order = "recency DESC, number DESC"
    if after:
        where += " AND id > ?"
        values.append(after)
    if user_id is not None:
        where += " AND user_id = ?"
        values.append(user_id)
    if statuses is not None:
        where += f" AND status IN ({','.join('?' * len(statuses))})"
        values += statuses
        if statuses and set(statuses).isdisjoint(FINAL):
            source, where = "sessions INDEXED BY sessions_not_final", f"{where} AND {NOT_FINAL}"
    if selection.pending:
        source, where = "sessions INDEXED BY sessions_pending", f"{where} AND {PENDING}"
    for condition, value in search.conditions(db, selection):
        where += f" AND {condition}"
        values.append(value)
    query = f"SELECT {HEADER} FROM {source} WHERE {where} ORDER BY {order} LIMIT ?"
    most = -1 if limit is None else min(limit, SPAN)
    return [shown(row) for row in db.execute(query, [*values, most]).fetchall()]


def copies(db: Connection, run: str) -> list[Header]:
    query = f"SELECT {HEADER} FROM runs JOIN sessions ON number = session WHERE run = ?"
    return [shown(row) for row in db.execute(query, (run,)).fetchall()]


def usage(db: Connection, app_name: str, since: float, page: int) -> list[UsageTotal] | None:
    """The totals of one page of the table, or None past its end."""
    first = page * USAGE_PAGE
    if not db.execute("SELECT 1 FROM usage WHERE rowid > ? LIMIT 1", (first,)).fetchall():
        return None
    found = db.execute(
        f"SELECT user_id, agent, model, {', '.join(f'sum({name})' for name in AMOUNTS)} FROM usage"
        " WHERE rowid > ? AND rowid <= ? AND app_name = ? AND time >= ? GROUP BY 1, 2, 3",
        (first, first + USAGE_PAGE, app_name, since),
    )
    return [UsageTotal(*row) for row in found.fetchall()]


def rows(db: Connection, header: Header, start: int) -> list[bytes] | None:
    # One result row for the lot: beside a busy loop, each row waits for the interpreter's lock.
    # JSON never holds the bytes 30 and 31.
    found = db.execute(
        "SELECT number, records, (SELECT CAST(group_concat("
        "   place || char(31) || checksum || char(31) || lines, char(30)) AS BLOB) FROM batches"
        f"  WHERE place > number * {SPAN} + ? AND place < (number + 1) * {SPAN}"
        f") FROM sessions WHERE {THE_SESSION}",
        (start, *key_of(header)),
    ).fetchone()
    if found is None:
        return None
    number, records, batches = found
    commits = []
    for batch in batches.split(b"\x1e") if batches else ():
        place, _, rest = batch.partition(b"\x1f")
        checksum, _, lines = rest.partition(b"\x1f")
        if not place.isdigit() or checksum != b"%d" % checksum_of(header.uid, int(place), lines):
            raise damaged(header, MISMATCH)
        commits.append((int(place) - number * SPAN, lines))
    return rows_of(header, commits, start, records)


def shared(db: Connection, app_name: str, user_id: str) -> dict[str, bytes]:
    found = db.execute(
        "SELECT key, checksum, CAST(value AS BLOB) FROM shared"
        " WHERE app_name = ? AND user_id IN ('', ?)",
        (app_name, user_id),
    ).fetchall()
    for key, checksum, value in found:
        if value is None or checksum != checksum_of(key, 0, value):
            raise StoreError(
                f"The value of {key!r} in app {app_name!r} is damaged: it does not match its "
                f"checksum. The file was probably edited, or the disk is failing. Restore it."
            )
    return {key: value for key, _, value in found}


def places(number: int) -> str:
    """The condition that selects the commits of the session `number`."""
    return f"place > {number * SPAN} AND place < {(number + 1) * SPAN}"


def checksum_of(name: str, place: int, data: bytes) -> int:
    """A CRC of `data` and of where it belongs, so that a row in the wrong place is noticed."""
    return crc32(data, crc32(f"{name} {place}".encode()))


def key_of(header: Header) -> tuple[str, str, str]:
    return header.app_name, header.id, header.uid


def shown(row: Sequence[Any]) -> Header:
    header = to_header(row)
    crashed = header.status == "running" and not is_alive(*row[-4:])
    return header.replace(status="crashed") if crashed else header
