"""Making, holding, adding to and erasing sessions. All but `keep` run inside a transaction."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Mapping, Sequence
from sqlite3 import Connection

from msgspec.structs import astuple

from retinue.kernel import StoreError
from retinue.sessions.commits import damaged, rewritten, to_header
from retinue.sessions.leases import KeptLease, is_alive, this_system
from retinue.sessions.sqlite import inbox, search
from retinue.sessions.sqlite.slots import erase, fill_slot, with_room
from retinue.sessions.sqlite.tables import (
    HEADER,
    MISMATCH,
    SPAN,
    THE_SESSION,
    checksum_of,
    key_of,
    places,
    shared,
)
from retinue.sessions.store import (
    Batch,
    Header,
    Item,
    Lease,
    changed,
    check_rewrite,
    due_after,
    lost,
    owner,
    recency,
)
from retinue.sessions.usage import UsageTotal

THE_KEY = "app_name = ? AND user_id = ? AND key = ?"
RELEASED = "token = NULL, system = NULL, pid = NULL, renewed = NULL"
FENCED = "records, sent, status, due, due_for, recency, pending"
OURS = "number = ? AND fence = ? AND token = ?"

Fenced = tuple[int, int, str, float | None, str, float, int]


class SqliteLease(KeptLease):
    row: Fenced  # As the holder last left it. A sender or a rollback may have changed it since.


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
        (
            *astuple(header),
            len(rows),
            claim,
            len(items),
            unclosed,
            recency(header.status, header.last_update_time),
        ),
    )
    if not (inserted.rowcount and inserted.lastrowid):
        return False
    _add(db, header, inserted.lastrowid * SPAN + len(rows), rows)
    _publish(db, header, publish)
    add_runs(db, inserted.lastrowid, runs)
    search.add_terms(db, inserted.lastrowid, terms)
    for each in items:
        inbox.add(db, header, inserted.lastrowid, each)
    return True


def acquire(db: Connection, header: Header, kept: SqliteLease) -> Lease | None:
    row = db.execute(
        f"SELECT number, fence + 1, unclosed, EXISTS (SELECT 1 FROM shared_keys AS keys"
        "  WHERE keys.app_name = sessions.app_name AND keys.user_id IN ('', sessions.user_id)"
        f"), {FENCED}, {HEADER} FROM sessions WHERE {THE_SESSION}",
        key_of(header),
    ).fetchone()
    if row is None or is_alive(*row[-4:]):
        return None
    kept.number, kept.fence, unclosed, has_keys = row[:4]
    kept.row = row[4:11]
    db.execute(
        "UPDATE sessions SET fence = fence + 1, token = ?, system = ?, pid = ?, renewed = ?,"
        " cancelled = 0 WHERE number = ?",
        (kept.token, this_system(), os.getpid(), time.time(), kept.number),
    )
    try:
        values = shared(db, header.app_name, header.user_id) if has_keys else {}
    except StoreError:
        values = None  # A run then meets the damage, but the session can still be erased.
    return Lease(to_header(row[11:]), kept.fence, values, kept.row[0], kept.row[1], unclosed)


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


def append(db: Connection, lease: Lease, kept: SqliteLease, batch: Batch) -> bool:
    header, number = lease.header, kept.number
    if batch.expect or batch.rewrite:
        records = _fenced(db, lease, kept)[0]
        _check_expected(db, lease, batch.expect)
        check_rewrite(lease, batch, records)
        _rewrite(db, header, number, batch.rewrite)
    while not _update_session(db, kept, batch):
        kept.row = _fenced(db, lease, kept)
    records, sent = kept.row[:2]
    _add(db, header, number * SPAN + records, batch.rows)
    if batch.close:
        inbox.close(db, header, number, batch.close)
    _publish(db, header, batch.publish)
    add_runs(db, number, batch.runs)
    if batch.reindex:
        search.erase_terms(db, number)
    search.add_terms(db, number, batch.terms)
    for usage in batch.usage:
        add_usage(db, header.app_name, batch.time, usage)
    return sent != batch.seen


def _update_session(db: Connection, kept: SqliteLease, batch: Batch) -> bool:
    """Note `batch` in the session's row, if that is still `kept.row` and has the lease's token."""
    records, sent = (old := kept.row)[:2]
    status, pending = batch.status, batch.pending or batch.status == "running"
    indexed = status, *due_after(batch, sent), recency(status, batch.time), pending
    changes = "records = ?1, run_id = ?2, updated = ?3, cancelled = cancelled AND run_id = ?2"
    values: list[object] = [records + len(batch.rows), batch.run_id, batch.time]
    if indexed != old[2:]:  # Even an equal value would rewrite a page of an index.
        changes += ", status = ?, due = ?, due_for = ?, recency = ?, pending = ?"
        values += indexed
    if batch.last:
        changes += f", {RELEASED}"
    query = f"UPDATE sessions SET {changes} WHERE {OURS} AND ({FENCED}) IS (?, ?, ?, ?, ?, ?, ?)"
    if not db.execute(query, [*values, kept.number, kept.fence, kept.token, *old]).rowcount:
        return False
    kept.row = records + len(batch.rows), sent, *indexed
    return True


def _check_expected(db: Connection, lease: Lease, expect: Mapping[str, bytes | None]) -> None:
    for key, expected in expect.items():
        found = db.execute(
            f"SELECT CAST(value AS BLOB) FROM shared WHERE {THE_KEY}",
            (lease.header.app_name, owner(lease.header, key), key),
        ).fetchone()
        if (found[0] if found else None) != expected:
            raise changed(lease)


def release(db: Connection, kept: KeptLease) -> None:
    db.execute(
        f"UPDATE sessions SET {RELEASED} WHERE {OURS}", (kept.number, kept.fence, kept.token)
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
    # Rows that were moved may have left names in unused space, so these pages are filled afresh.
    # The rows of `usage` never move.
    for table in "sessions", "shared_keys":
        db.execute(f"CREATE TABLE remaining AS SELECT * FROM {table}")
        db.execute(f"DELETE FROM {table}")
        db.execute(f"INSERT INTO {table} SELECT * FROM remaining")
        db.execute("DROP TABLE remaining")


def flag_cancel(db: Connection, header: Header) -> None:
    db.execute(
        f"UPDATE sessions SET cancelled = 1 WHERE {THE_SESSION} AND run_id = ? AND token NOT NULL",
        (*key_of(header), header.run_id),
    )


def add_commit(db: Connection, place: int, checksum: int, lines: bytes) -> None:
    row = place, checksum, fill_slot(db, lines), len(lines)
    db.execute("INSERT INTO commits VALUES (?, ?, ?, ?)", row)


def add_key(db: Connection, where: Sequence[str], checksum: int, value: bytes) -> None:
    row = *where, checksum, fill_slot(db, with_room(value)), len(value)
    db.execute("INSERT INTO shared_keys VALUES (?, ?, ?, ?, ?, ?)", row)


def add_runs(db: Connection, number: int, runs: Sequence[str]) -> None:
    for run in runs:
        db.execute("INSERT OR IGNORE INTO runs VALUES (?, ?)", (number, run))


def add_usage(db: Connection, app_name: str, time: float, usage: UsageTotal) -> None:
    row = app_name, time, *astuple(usage)
    db.execute("INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


def _fenced(db: Connection, lease: Lease, kept: KeptLease) -> Fenced:
    """What a write needs of the session's row, if nobody has taken the session since `lease`."""
    query = f"SELECT {FENCED} FROM sessions WHERE {OURS}"
    row: Fenced | None = db.execute(query, (kept.number, kept.fence, kept.token)).fetchone()
    if row is None:
        raise lost(lease)
    return row


def _add(db: Connection, header: Header, place: int, rows: Sequence[bytes]) -> None:
    if rows:
        data = b"\n".join(rows)
        add_commit(db, place, checksum_of(header.uid, place, data), data)


def _rewrite(db: Connection, header: Header, number: int, rewrite: Mapping[int, bytes]) -> None:
    done = 0
    for row in sorted(rewrite):
        if row >= done:
            place, checksum, data = db.execute(
                "SELECT place, checksum, CAST(lines AS BLOB) FROM batches WHERE place > ?"
                " ORDER BY place LIMIT 1",
                (number * SPAN + row,),
            ).fetchone()
            if checksum != checksum_of(header.uid, place, data):
                raise damaged(header, MISMATCH)
            done = place - number * SPAN
            erase(db, "commits WHERE place = ?", place)
            _add(db, header, place, [rewritten(data, done, rewrite)])


def _publish(db: Connection, header: Header, values: Mapping[str, bytes | None]) -> None:
    for key, value in values.items():
        where = header.app_name, owner(header, key), key
        erase(db, f"shared_keys WHERE {THE_KEY}", *where)
        if value is not None:
            add_key(db, where, checksum_of(key, 0, value), value)
