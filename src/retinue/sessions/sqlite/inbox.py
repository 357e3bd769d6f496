"""The items that sessions are sent, and which sessions are due."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from sqlite3 import Connection

from retinue.kernel import clock
from retinue.sessions.commits import damaged, to_header
from retinue.sessions.leases import EXPIRE, has_exited, this_system
from retinue.sessions.sqlite.slots import erase, fill_slot
from retinue.sessions.sqlite.tables import (
    HEADER,
    SPAN,
    THE_SESSION,
    checksum_of,
    key_of,
    shown,
)
from retinue.sessions.store import (
    AT_ONCE,
    Header,
    Item,
    after_send,
    recency,
)


def send(db: Connection, header: Header, new: Item, limit: int) -> Item | None:
    query = f"SELECT number, sent, unclosed, {HEADER} FROM sessions WHERE {THE_SESSION}"
    row, earlier = db.execute(query, key_of(header)).fetchone(), item(db, header, new.id)
    if earlier or row is None or row[2] >= limit:
        return earlier
    new = new.replace(number=row[1] + 1, time=clock.time())
    header = after_send(to_header(row[3:]), new)
    add(db, header, row[0], new)
    db.execute(
        "UPDATE sessions SET sent = sent + 1, unclosed = unclosed + 1, updated = ?, due = ?,"
        " due_for = ?, recency = ? WHERE number = ?",
        (
            header.last_update_time,
            header.due,
            header.due_for,
            recency(header.status, header.last_update_time),
            row[0],
        ),
    )
    return new


def items(db: Connection, header: Header, after: int, closed: bool) -> list[Item]:
    source = "inbox" if closed else "inbox INDEXED BY inbox_open"
    return _items(db, header, source, "position > ?" + " AND NOT closed" * (not closed), after)


def item(db: Connection, header: Header, item_id: str) -> Item | None:
    return next(iter(_items(db, header, "inbox", "id = ?", item_id)), None)


def due(db: Connection, app_name: str, agents: Collection[str], limit: int) -> list[Header]:
    names = [*agents, ""]
    theirs = f"app_name = ? AND due_for IN ({','.join('?' * len(names))})"
    source, here = f"sessions INDEXED BY sessions_due WHERE {theirs}", this_system()
    query = f"SELECT DISTINCT pid FROM {source} AND due = {AT_ONCE} AND system = ?"
    holders = db.execute(query, [app_name, *names, here]).fetchall()
    dead = ",".join(str(pid) for (pid,) in holders if has_exited(pid))
    found = db.execute(
        f"SELECT {HEADER} FROM {source} AND due <= ? AND (token IS NULL"
        f" OR abs(? - renewed) >= {EXPIRE} OR system = ? AND pid IN ({dead})) ORDER BY due LIMIT ?",
        [app_name, *names, clock.time(), time.time(), here, min(limit, SPAN)],
    )
    return [shown(row) for row in found.fetchall()]


def add(db: Connection, header: Header, number: int, item: Item) -> None:
    """The item's slot holds its data, or once it is closed, its outcome."""
    data = (item.data if item.outcome is None else item.outcome).encode()
    row = number, item.id, item.digest, item.agent, item.not_before, item.number, item.time
    checksum = checksum_of(header.uid + item.id, item.number, data)
    db.execute(
        "INSERT INTO inbox VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (*row, item.outcome is not None, checksum, fill_slot(db, data), len(data)),
    )


def _items(db: Connection, header: Header, source: str, where: str, value: object) -> list[Item]:
    found = []
    read = db.execute(
        "SELECT id, digest, agent, not_before, position, time, closed, checksum,"
        f" substr(data, 1, size) FROM {source} LEFT JOIN slots USING (slot) WHERE {where}"
        f" AND session = (SELECT number FROM sessions WHERE {THE_SESSION}) ORDER BY position",
        (value, *key_of(header)),
    )
    for id, *fields, closed, checksum, data in read.fetchall():
        stored = Item(id, "", *fields)
        if data is None or checksum != checksum_of(header.uid + id, stored.number, data):
            raise damaged(header, "an item of its inbox does not match its checksum")
        found.append(stored.replace(**{"outcome" if closed else "data": data.decode()}))
    return found


def close(db: Connection, header: Header, number: int, outcomes: Mapping[str, str]) -> None:
    for item_id, outcome in outcomes.items():
        (closing,) = _items(db, header, "inbox", "id = ?", item_id)
        erase(db, "inbox WHERE session = ? AND id = ?", number, item_id)
        add(db, header, number, closing.replace(outcome=outcome))
    query = "UPDATE sessions SET unclosed = unclosed - ? WHERE number = ?"
    db.execute(query, (len(outcomes), number))
