"""Making, holding, adding to and erasing sessions.

Each write is one statement, so it takes one round trip, and no suspended process keeps a lock.
Every write is safe to repeat.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from hashlib import blake2b
from typing import Any
from zlib import crc32

import msgspec

from retinue.kernel import StoreError
from retinue.sessions.commits import rewritten
from retinue.sessions.leases import RENEW, KeptLease
from retinue.sessions.postgres import search
from retinue.sessions.postgres.committer import Committer
from retinue.sessions.postgres.schema import DURABLE, HEADER, Connection
from retinue.sessions.postgres.tables import HOLDER, THE_SESSION, ask, has_ended, key_of
from retinue.sessions.store import (
    Batch,
    Header,
    Item,
    Lease,
    lost,
    owner,
)

MAX_COMMIT = 512 << 20  # Near 1 GB the server hangs up, which would look like an outage.

OURS = "number = %(number)s AND fence = %(fence)s AND token = %(token)s"

# Clauses that follow a statement named `session`, and do nothing unless it gave a row.
ADD = """, added AS (
    INSERT INTO retinue.batches SELECT number, records, %(lines)b FROM session
)"""
RUNS = """, started AS (
    INSERT INTO retinue.runs SELECT number, unnest(%(runs)b::text[]) FROM session
    ON CONFLICT DO NOTHING
)"""
ITEMS = """, inboxed AS (
    INSERT INTO retinue.inbox SELECT number, item.*
    FROM session, json_to_recordset(%(items)s) AS item (
        id text, data text, digest text, agent text, not_before float8, position bigint,
        time float8, outcome text
    )
)"""

PUBLISH = """retinue.publish(
    %(app)s, %(locks)b::bigint[], %(owners)b::text[], %(digests)b::bytea[], %(keys)b::bytea[],
    %(checks)b::boolean[], %(olds)b::bytea[], %(writes)b::boolean[], %(news)b::bytea[]
)"""


# A row that is locked is being written, which renews it. Waiting for it would hold up the others.
KEEP = f"""
WITH ours AS (SELECT * FROM unnest(%s::bigint[], %s::bigint[]) AS ours (number, token)),
due AS (
    SELECT number FROM retinue.sessions JOIN ours USING (number, token)
    WHERE abs(date_part('epoch', now() - renewed)) > {2 * RENEW} FOR UPDATE OF sessions SKIP LOCKED
),
kept AS (UPDATE retinue.sessions SET renewed = now() WHERE number = ANY(ARRAY(TABLE due)))
SELECT token FROM ours WHERE (
    SELECT token = ours.token AND NOT cancelled FROM retinue.sessions WHERE number = ours.number
) IS NOT TRUE
"""


class PostgresLease(KeptLease):
    """A lease is a mark on the session's row and no lock, so it outlasts a connection."""

    records = 0
    serial = 0  # Of the last commit that the server stored or refused.
    missed = False  # Whether that commit's writer had not seen every item.
    leaving = False  # A commit that ends the lease was sent, so an empty row means no loss.
    in_doubt = False  # A commit failed, so `records` and `serial` may be behind.

    @cached_property
    def writing(self) -> asyncio.Lock:
        return asyncio.Lock()


async def create(
    db: Connection,
    header: Header,
    rows: Sequence[bytes],
    publish: Mapping[str, bytes | None],
    runs: Sequence[str],
    claim: str | None,
    items: Sequence[Item],
    terms: Collection[str],
) -> bool:
    values = key_of(header) | {"lines": _text(header, rows, publish)}
    values |= _shared_arrays(header, publish, {})
    values |= {"user": header.user_id, "status": header.status, "count": len(rows)}
    values |= {"run": header.run_id, "time": header.last_update_time}
    values |= {"runs": list(runs), "claim": claim, "due": header.due, "for": header.due_for}
    values |= {"sent": len(items), "unclosed": sum(item.outcome is None for item in items)}
    inbox = [msgspec.structs.asdict(item) | {"position": item.number} for item in items]
    values["items"] = msgspec.json.encode(inbox).decode()
    clauses = (ADD if rows else "") + (RUNS if runs else "") + (ITEMS if items else "")
    if terms:
        clauses, values["terms"] = clauses + search.FIRST_TERMS, list(terms)
    query = f"""WITH session AS (
        INSERT INTO retinue.sessions ({HEADER}, records, records_2, claim, sent, unclosed) VALUES (
            %(app)s, %(user)s, %(id)s, %(uid)s, %(status)s, %(run)s, %(time)s,
            %(due)s, %(for)s, %(count)s, %(count)s, %(claim)s, %(sent)s, %(unclosed)s
        ) ON CONFLICT DO NOTHING RETURNING number, records, {DURABLE}
    ){clauses} SELECT {PUBLISH if publish else 1} FROM session"""
    return bool(await ask(db, query, values))


async def acquire(committer: Committer, header: Header, kept: PostgresLease) -> Lease | None:
    """The lease, if the session is free. `kept` is then filled in."""
    job = key_of(header) | {"token": kept.token, "pid": os.getpid()}
    taken = await committer.write(job)
    if not taken and (dead := await committer.pool.run(partial(_dead_holder, header))):
        taken = await committer.write(job | {"dead": dead})
    if not taken:
        return None
    kept.number, kept.fence, kept.records, kept.serial, sent, unclosed, has_keys = taken[-7:]
    fields = dict(zip(Header.__struct_fields__, taken, strict=False))
    current = msgspec.convert(fields, Header, strict=False)  # JSON has no infinity but as text.
    return Lease(current, kept.fence, None if has_keys else {}, kept.records, sent, unclosed)


async def keep(db: Connection, leases: Sequence[PostgresLease]) -> None:
    """Renew the leases that are due, and tell the holders that are cancelled or replaced."""
    by_token = {kept.token: kept for kept in leases}
    # As text, which costs a tenth of what psycopg takes to adapt a list.
    arrays = [kept.number for kept in leases], by_token
    found = await db.execute(KEEP, [f"{{{','.join(map(str, each))}}}" for each in arrays])
    for (token,) in await found.fetchall():
        if not by_token[token].leaving:
            by_token[token].cancel()


async def append(committer: Committer, lease: Lease, kept: PostgresLease, batch: Batch) -> bool:
    """Whether `batch` was stored, which it is unless a shared key differs from what it expects.

    Either verdict uses up a serial number, so a repeat does nothing, however late it arrives.
    """
    header, pool = lease.header, committer.pool
    text = _text(header, batch.rows, batch.publish)
    # Once the lease has ended, only its rows can tell a repeat that the commit was stored.
    kept.leaving = batch.last and bool(batch.rows)
    job: dict[str, Any] = _ours(kept)
    job |= {"app": header.app_name, "serial": kept.serial + 1, "last": kept.leaving}
    job |= {"before": kept.records, "after": kept.records + len(batch.rows)}
    job |= {"status": batch.status, "run": batch.run_id, "time": batch.time}
    job |= {
        "closing": len(batch.close),
        "seen": batch.seen,
        "pending": batch.pending,
        "due": batch.due,
        "due_for": batch.due_for,
    }
    if batch.runs:
        job["runs"] = list(batch.runs)
    if batch.usage:
        whose = {"app_name": header.app_name, "time": batch.time, "user_id": header.user_id}
        job["usage"] = [msgspec.structs.asdict(usage) | whose for usage in batch.usage]
    if batch.terms:
        job["terms"] = list(batch.terms)
    if batch.reindex:
        job["reindex"] = True
    if batch.close:
        job |= {"closed": list(batch.close), "outcomes": list(batch.close.values())}
    arrays = _shared_arrays(header, batch.publish, batch.expect)
    if batch.rewrite:
        arrays |= await pool.run(lambda db: _rewritten(db, kept, batch.rewrite))
    stored, sent = True, await committer.write(job, text, **arrays)
    if sent is None:
        stored, sent = await pool.run(lambda db: _verdict(db, lease, job | {"lines": text}))
    kept.records, kept.serial = job["after" if stored else "before"], job["serial"]
    kept.missed, kept.leaving = sent != batch.seen, kept.leaving and stored
    return stored


async def release(db: Connection, kept: PostgresLease) -> None:
    await db.execute(
        "UPDATE retinue.sessions SET token = NULL, renewed = NULL, system = NULL, address = NULL,"
        f" pid = NULL WHERE {OURS} RETURNING {DURABLE}",
        _ours(kept),
    )


async def delete(db: Connection, kept: PostgresLease, sent: int | None) -> bool:
    """Erase the session, unless `sent` is given and it has had more items. The rest cascades."""
    statement = (
        f"WITH session AS (DELETE FROM retinue.sessions WHERE {OURS}"
        f" AND sent = coalesce(%(sent)s, sent) RETURNING number, {DURABLE}), erased AS"
        " (DELETE FROM retinue.batches USING session WHERE batches.session = number),"
        " forgotten AS (DELETE FROM retinue.runs USING session WHERE runs.session = number)"
        " SELECT 1 FROM session"
    )
    return bool(await ask(db, statement, _ours(kept) | {"sent": sent}))


async def is_held(db: Connection, kept: PostgresLease) -> bool:
    return bool(await ask(db, f"SELECT 1 FROM retinue.sessions WHERE {OURS}", _ours(kept)))


async def delete_user(db: Connection, app_name: str, user_id: str) -> None:
    theirs = "WHERE app_name = %(app)s AND user_id = %(user)s"
    values = {"app": app_name, "user": user_id}
    await db.execute(
        f"WITH erased AS (DELETE FROM retinue.shared {theirs}),"
        f" nameless AS (UPDATE retinue.usage SET user_id = '' {theirs}) SELECT {DURABLE}",
        values,
    )


async def flag_cancel(db: Connection, header: Header) -> None:
    await db.execute(
        f"UPDATE retinue.sessions SET cancelled = true WHERE {THE_SESSION}"
        f" AND run_id = %(run)s AND token IS NOT NULL RETURNING {DURABLE}",
        key_of(header) | {"run": header.run_id},
    )


async def _dead_holder(header: Header, db: Connection) -> int | None:
    query = f"SELECT {HOLDER} FROM retinue.sessions WHERE {THE_SESSION}"
    holder = await ask(db, query, key_of(header) | {"system": db.system})
    return holder[0][0] if holder and has_ended(holder[0]) else None


async def _verdict(db: Connection, lease: Lease, job: dict[str, Any]) -> tuple[bool, int]:
    """Whether a commit that had no answer is stored, and how many items the session has had."""
    if job["last"]:
        query = (
            "SELECT sent FROM retinue.sessions JOIN retinue.batches ON session = number"
            " WHERE number = %(number)s AND batches.records = %(after)s AND lines = %(lines)b"
        )
        for (sent,) in await ask(db, query, job):
            return True, sent
    query = f"SELECT sent, records, serial, refused FROM retinue.sessions WHERE {OURS}"
    if not (found := await ask(db, query, job)):
        raise lost(lease)
    ((sent, records, serial, refused),) = found
    if (records, serial) != (job["before" if refused else "after"], job["serial"]):
        raise StoreError(
            f"Session {lease.header.id!r} has {records} records, and this writer stored "
            f"{job['before']}, so it stored nothing more. The database probably went back to a "
            "backup or a lagging standby. Read the session to see where it stands."
        )
    return not refused, sent


def _text(header: Header, rows: Sequence[bytes], publish: Mapping[str, bytes | None]) -> bytes:
    """The lines of a commit. Raises if the commit is too large."""
    if (size := sum(map(len, [*rows, *filter(None, publish.values())]))) > MAX_COMMIT:
        raise StoreError(
            f"Session {header.id!r} would store {size:,} bytes at once, and the limit is "
            f"{MAX_COMMIT:,}. Nothing was stored. Keep large data in files, and their names here."
        )
    return b"\n".join(rows)


def _shared_arrays(
    header: Header, publish: Mapping[str, bytes | None], expect: Mapping[str, bytes | None]
) -> dict[str, Any]:
    """The arguments of `retinue.publish`, if there is a key."""
    if not (keys := list({**publish, **expect})):
        return {}
    owners = [owner(header, key) for key in keys]
    digests = [blake2b(key.encode(), digest_size=16).digest() for key in keys]
    # An owner's keys share 16 locks, since the server's table of locks is small.
    locks = {
        crc32(f"{header.app_name} {who}".encode()) << 16 | digest[0] % 16
        for who, digest in zip(owners, digests, strict=True)
    }
    return {
        "locks": sorted(locks),  # Writers that lock in one order never deadlock.
        "owners": owners,
        "digests": digests,
        "keys": [key.encode() for key in keys],
        "checks": [key in expect for key in keys],
        "olds": [expect.get(key) for key in keys],
        "writes": [key in publish for key in keys],
        "news": [publish.get(key) for key in keys],
    }


async def _rewritten(
    db: Connection, kept: PostgresLease, rewrite: Mapping[int, bytes]
) -> dict[str, Any]:
    """The commits to replace. Only the holder changes these rows, so they may be read first."""
    found = await ask(
        db,
        "SELECT records, lines FROM retinue.batches WHERE session = %(number)s AND records IN ("
        "  SELECT (SELECT min(records) FROM retinue.batches"
        "    WHERE session = %(number)s AND records > n) FROM unnest(%(rows)s::bigint[]) AS n)",
        {"number": kept.number, "rows": list(rewrite)},
    )
    return {
        "ends": [end for end, _ in found],
        "rewritten": [rewritten(lines, end, rewrite) for end, lines in found],
    }


def _ours(kept: PostgresLease) -> dict[str, Any]:
    return {"number": kept.number, "fence": kept.fence, "token": kept.token}
