"""Where the bytes of records, items, terms and shared values lie, so that they can be erased.

When SQLite moves rows between pages, it may leave copies in the pages' unused space, where no
deletion reaches them. So a slot is never deleted or resized, and new ones go at the end, which
moves no row. An erased slot is overwritten with zeros, and reused.
"""

from __future__ import annotations

from sqlite3 import Connection

FREE = "SELECT size, slot FROM free_slots WHERE size BETWEEN ? AND ? LIMIT 1"


def with_room(data: bytes) -> bytes:
    """Up to an eighth to spare, so that a value which keeps growing seldom needs a new slot."""
    step = 1 << max(len(data).bit_length() - 4, 4)
    return data.ljust(len(data) - len(data) % step + step)


def fill_slot(db: Connection, data: bytes) -> int | None:
    sizes = len(data), 2 * len(data) + 16
    query = f"INSERT INTO slots (data) SELECT ? WHERE NOT EXISTS ({FREE})"
    if (added := db.execute(query, (data, *sizes))).rowcount:
        return added.lastrowid
    size, slot = free = db.execute(FREE, sizes).fetchone()
    db.execute("DELETE FROM free_slots WHERE size = ? AND slot = ?", free)
    db.execute("UPDATE slots SET data = ? WHERE slot = ?", (data.ljust(size), slot))
    return int(slot)


def erase(db: Connection, rows: str, *values: object) -> None:
    """Delete `rows`, given as a table and a condition, and clear their slots."""
    theirs = f"WHERE slot IN (SELECT slot FROM {rows})"
    db.execute(f"UPDATE slots SET data = zeroblob(length(data)) {theirs}", values)
    db.execute(f"REPLACE INTO free_slots SELECT length(data), slot FROM slots {theirs}", values)
    db.execute(f"DELETE FROM {rows}", values)
