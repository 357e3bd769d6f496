"""Reading and writing the tables. Each function that writes runs inside a transaction.

A row of `commits` stands for the records of one commit, a line each. Its `place` is the session's
number times 2**32, plus how many records the session then had, so a session is one range of keys.
"""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Mapping, Sequence
from sqlite3 import Connection
from typing import Any
from zlib import crc32

from msgspec.structs import astuple

from retinue.kernel import StoreError, clock
from retinue.sessions.commits import NOT_FINAL, PENDING, damaged, rewritten, rows_of, to_header
from retinue.sessions.leases import EXPIRE, KeptLease, has_exited, is_alive, this_system
from retinue.sessions.sqlite import search
from retinue.sessions.sqlite.slots import erase, fill_slot
from retinue.sessions.store import (
    AT_ONCE,
    FINAL,
    Batch,
    Header,
    Item,
    Lease,
    Selection,
    after_send,
    changed,
    check_rewrite,
    due_after,
    lost,
    owner,
    recency,
)
from retinue.sessions.usage import AMOUNTS, UsageTotal

SPAN = 2**32
USAGE_PAGE = 50_000  # The rows that one query adds up, while every other job waits.
HEADER = "app_name, user_id, id, uid, status, run_id, updated, due, due_for"
HEADER += ", token, system, pid, renewed"
THE_SESSION = "app_name = ? AND id = ? AND uid = ?"
THE_KEY = "app_name = ? AND user_id = ? AND key = ?"
RELEASED = "token = NULL, system = NULL, pid = NULL, renewed = NULL"
MISMATCH = "a commit does not match its checksum"

Fenced = tuple[int, int, str, float | None, str, float, int]


def create(
    db: Connection,
    header: Header,
    rows: Sequence[bytes],
    publish: Mapping[str, bytes | None],
    runs: Sequence[str],
    claim: str | None,
    items: Sequence[Item],
    terms: Collection[str],
) -> bool:
    unclosed = sum(item.outcome is None for item in items)
    inserted = db.execute(
        "INSERT INTO sessions (app_name, user_id, id, uid, status, run_id, updated, due, due_for,"
        " records, claim, sent, unclosed, recency)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        (*astuple(header), len(rows), claim, len(items), unclosed, _recency(header)),
    )
    if not (inserted.rowcount and inserted.lastrowid):
        return False
    _add(db, header, inserted.lastrowid * SPAN + len(rows), rows)
    _publish(db, header, publish)
    add_runs(db, inserted.lastrowid, runs)
    search.add_terms(db, inserted.lastrowid, terms)
    for each in items:
        _add_item(db, header, inserted.lastrowid, each)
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
    return [_shown(row) for row in db.execute(query, [*values, most]).fetchall()]


def copies(db: Connection, run: str) -> list[Header]:
    query = f"SELECT {HEADER} FROM runs JOIN sessions ON number = session WHERE run = ?"
    return [_shown(row) for row in db.execute(query, (run,)).fetchall()]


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
        (start, *_key(header)),
    ).fetchone()
    if found is None:
        return None
    number, records, batches = found
    commits = []
    for batch in batches.split(b"\x1e") if batches else ():
        place, _, rest = batch.partition(b"\x1f")
        checksum, _, lines = rest.partition(b"\x1f")
        if not place.isdigit() or checksum != b"%d" % _checksum(header.uid, int(place), lines):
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
        if value is None or checksum != _checksum(key, 0, value):
            raise StoreError(
                f"The value of {key!r} in app {app_name!r} is damaged: it does not match its "
                f"checksum. The file was probably edited, or the disk is failing. Restore it."
            )
    return {key: value for key, _, value in found}


def acquire(db: Connection, header: Header, kept: KeptLease) -> Lease | None:
    query = (
        f"SELECT number, fence, records, sent, unclosed, {HEADER} FROM sessions WHERE {THE_SESSION}"
    )
    row = db.execute(query, _key(header)).fetchone()
    if row is None or is_alive(*row[-4:]):
        return None
    kept.number, fence = row[0], row[1] + 1
    db.execute(
        "UPDATE sessions SET fence = ?, token = ?, system = ?, pid = ?, renewed = ?, cancelled = 0"
        " WHERE number = ?",
        (fence, kept.token, this_system(), os.getpid(), time.time(), kept.number),
    )
    try:
        values = shared(db, header.app_name, header.user_id)
    except StoreError:
        values = None  # A run then meets the damage, but the session can still be erased.
    return Lease(to_header(row[5:]), fence, values, *row[2:5])


def keep(db: Connection, leases: Sequence[KeptLease], *, renew: bool) -> None:
    """Tell the holders that are cancelled or replaced, and if asked, renew every lease."""
    numbers = ",".join(str(kept.number) for kept in leases)
    tokens = ",".join(str(kept.token) for kept in leases)
    ours = f"number IN ({numbers}) AND token IN ({tokens})"
    query = f"SELECT group_concat(token) FROM sessions WHERE {ours} AND NOT cancelled"
    undisturbed = set((db.execute(query).fetchone()[0] or "").split(","))
    for kept in leases:
        if str(kept.token) not in undisturbed:
            kept.cancel()
    if renew:
        db.execute(f"UPDATE sessions SET renewed = ? WHERE {ours}", [time.time()])


def append(db: Connection, lease: Lease, kept: KeptLease, batch: Batch) -> bool:
    number, (records, sent, *indexed) = kept.number, _fenced(db, lease, kept)
    for key, expected in batch.expect.items():
        found = db.execute(
            f"SELECT CAST(value AS BLOB) FROM shared WHERE {THE_KEY}",
            (lease.header.app_name, owner(lease.header, key), key),
        ).fetchone()
        if (found[0] if found else None) != expected:
            raise changed(lease)
    if batch.rewrite:
        check_rewrite(lease, batch, records)
        _rewrite(db, lease.header, number, batch.rewrite)
    records += len(batch.rows)
    _add(db, lease.header, number * SPAN + records, batch.rows)
    changes = "records = ?1, run_id = ?2, updated = ?3, cancelled = cancelled AND run_id = ?2"
    values = [records, batch.run_id, batch.time, number]
    # Even an equal value would rewrite a page of an index.
    new = [batch.status, *due_after(batch, sent), recency(batch.status, batch.time)]
    new.append(batch.pending or batch.status == "running")
    if indexed != new:
        changes += ", status = ?5, due = ?6, due_for = ?7, recency = ?8, pending = ?9"
        values += new
    if batch.last:
        changes += f", {RELEASED}"
    db.execute(f"UPDATE sessions SET {changes} WHERE number = ?4", values)
    if batch.close:
        _close(db, lease.header, number, batch.close)
    _publish(db, lease.header, batch.publish)
    add_runs(db, number, batch.runs)
    if batch.reindex:
        search.erase_terms(db, number)
    search.add_terms(db, number, batch.terms)
    for usage in batch.usage:
        add_usage(db, lease.header.app_name, batch.time, usage)
    return sent != batch.seen


def release(db: Connection, kept: KeptLease) -> None:
    db.execute(
        f"UPDATE sessions SET {RELEASED} WHERE number = ? AND token = ?", (kept.number, kept.token)
    )


def delete(db: Connection, lease: Lease, kept: KeptLease, unless_sent_to: bool) -> bool:
    if _fenced(db, lease, kept)[1] != lease.sent and unless_sent_to:
        return False
    number = kept.number
    db.execute("DELETE FROM sessions WHERE number = ?", (number,))
    db.execute("DELETE FROM runs WHERE session = ?", (number,))
    erase(db, f"commits WHERE {places(number)}")
    erase(db, "inbox WHERE session = ?", number)
    search.erase_terms(db, number)
    return True


def delete_user(db: Connection, app_name: str, user_id: str) -> None:
    theirs = "WHERE app_name = ? AND user_id = ?"
    erase(db, f"shared_keys {theirs}", app_name, user_id)
    db.execute(f"UPDATE usage SET user_id = '' {theirs}", (app_name, user_id))


def flag_cancel(db: Connection, header: Header) -> None:
    db.execute(
        f"UPDATE sessions SET cancelled = 1 WHERE {THE_SESSION} AND run_id = ? AND token NOT NULL",
        (*_key(header), header.run_id),
    )


def send(db: Connection, header: Header, new: Item, limit: int) -> Item | None:
    query = f"SELECT number, sent, unclosed, {HEADER} FROM sessions WHERE {THE_SESSION}"
    row, earlier = db.execute(query, _key(header)).fetchone(), item(db, header, new.id)
    if earlier or row is None or row[2] >= limit:
        return earlier
    new = new.replace(number=row[1] + 1, time=clock.time())
    header = after_send(to_header(row[3:]), new)
    _add_item(db, header, row[0], new)
    db.execute(
        "UPDATE sessions SET sent = sent + 1, unclosed = unclosed + 1, updated = ?, due = ?,"
        " due_for = ?, recency = ? WHERE number = ?",
        (header.last_update_time, header.due, header.due_for, _recency(header), row[0]),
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
    return [_shown(row) for row in found.fetchall()]


def places(number: int) -> str:
    """The condition that selects the commits of the session `number`."""
    return f"place > {number * SPAN} AND place < {(number + 1) * SPAN}"


def add_commit(db: Connection, place: int, checksum: int, lines: bytes) -> None:
    row = place, checksum, fill_slot(db, lines), len(lines)
    db.execute("INSERT INTO commits VALUES (?, ?, ?, ?)", row)


def add_key(db: Connection, where: Sequence[str], checksum: int, value: bytes) -> None:
    row = *where, checksum, fill_slot(db, value), len(value)
    db.execute("INSERT INTO shared_keys VALUES (?, ?, ?, ?, ?, ?)", row)


def add_runs(db: Connection, number: int, runs: Sequence[str]) -> None:
    for run in runs:
        db.execute("INSERT OR IGNORE INTO runs VALUES (?, ?)", (number, run))


def add_usage(db: Connection, app_name: str, time: float, usage: UsageTotal) -> None:
    row = app_name, time, *astuple(usage)
    db.execute("INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


def _add_item(db: Connection, header: Header, number: int, item: Item) -> None:
    """The item's slot holds its data, or once it is closed, its outcome."""
    data = (item.data if item.outcome is None else item.outcome).encode()
    row = number, item.id, item.digest, item.agent, item.not_before, item.number, item.time
    checksum = _checksum(header.uid + item.id, item.number, data)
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
        (value, *_key(header)),
    )
    for id, *fields, closed, checksum, data in read.fetchall():
        stored = Item(id, "", *fields)
        if data is None or checksum != _checksum(header.uid + id, stored.number, data):
            raise damaged(header, "an item of its inbox does not match its checksum")
        found.append(stored.replace(**{"outcome" if closed else "data": data.decode()}))
    return found


def _close(db: Connection, header: Header, number: int, outcomes: Mapping[str, str]) -> None:
    for item_id, outcome in outcomes.items():
        (closing,) = _items(db, header, "inbox", "id = ?", item_id)
        erase(db, "inbox WHERE session = ? AND id = ?", number, item_id)
        _add_item(db, header, number, closing.replace(outcome=outcome))
    query = "UPDATE sessions SET unclosed = unclosed - ? WHERE number = ?"
    db.execute(query, (len(outcomes), number))


def _fenced(db: Connection, lease: Lease, kept: KeptLease) -> Fenced:
    """What a write needs of the session's row, if nobody has taken the session since `lease`."""
    row: Fenced | None = db.execute(
        "SELECT records, sent, status, due, due_for, recency, pending FROM sessions"
        " WHERE number = ? AND token = ? AND fence = ?",
        (kept.number, kept.token, lease.fence),
    ).fetchone()
    if row is None:
        raise lost(lease)
    return row


def _add(db: Connection, header: Header, place: int, rows: Sequence[bytes]) -> None:
    if rows:
        data = b"\n".join(rows)
        add_commit(db, place, _checksum(header.uid, place, data), data)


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
                raise damaged(header, MISMATCH)
            done = place - number * SPAN
            erase(db, "commits WHERE place = ?", place)
            _add(db, header, place, [rewritten(data, done, rewrite)])


def _publish(db: Connection, header: Header, values: Mapping[str, bytes | None]) -> None:
    for key, value in values.items():
        where = header.app_name, owner(header, key), key
        erase(db, f"shared_keys WHERE {THE_KEY}", *where)
        if value is not None:
            add_key(db, where, _checksum(key, 0, value), value)


def _checksum(name: str, place: int, data: bytes) -> int:
    """A CRC of `data` and of where it belongs, so that a row in the wrong place is noticed."""
    return crc32(data, crc32(f"{name} {place}".encode()))


def _recency(header: Header) -> float:
    return recency(header.status, header.last_update_time)


def _key(header: Header) -> tuple[str, str, str]:
    return header.app_name, header.id, header.uid


def _shown(row: Sequence[Any]) -> Header:
    header = to_header(row)
    crashed = header.status == "running" and not is_alive(*row[-4:])
    return header.replace(status="crashed") if crashed else header
