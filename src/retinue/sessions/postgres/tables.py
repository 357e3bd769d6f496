"""Reading and writing the tables.

Each write is one statement, so it takes one round trip, and no suspended process keeps a lock.
Every write is safe to repeat. A row of `batches` holds the records of one commit, a line each,
and how many records the session then had.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from hashlib import blake2b
from typing import Any
from zlib import crc32

import msgspec
from psycopg.errors import UniqueViolation

from retinue.kernel import StoreError, clock
from retinue.sessions.commits import NOT_FINAL, PENDING, rewritten, rows_of, to_header
from retinue.sessions.leases import EXPIRE, RENEW, KeptLease, has_exited, is_alive, this_system
from retinue.sessions.postgres import search
from retinue.sessions.postgres.committer import Committer
from retinue.sessions.postgres.schema import AGE, DURABLE, HEADER, USER, Connection
from retinue.sessions.store import (
    AT_ONCE,
    FINAL,
    Batch,
    Header,
    Item,
    Lease,
    Selection,
    lost,
    owner,
)
from retinue.sessions.usage import AMOUNTS, UsageTotal

Row = tuple[Any, ...]

MAX_COMMIT = 512 << 20  # Near 1 GB the server hangs up, which would look like an outage.

ITEM = "id, data, digest, agent, not_before, position, time, outcome"
NOW = "(date_part('epoch', now()) + %(offset)s)"  # The offset is that of a test's virtual clock.
# Clones of a machine share a name, so a process id counts only from the same address too.
HERE = "system = %(system)s AND address IS NOT DISTINCT FROM inet_client_addr()"
HOLDER = f"token, {HERE}, pid, {AGE}"
THE_SESSION = "app_name = %(app)s AND id = %(id)s AND uid = %(uid)s"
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

# The lock on the session's row numbers its items in the order of their commits.
SEND = f"""
WITH session AS (
    UPDATE retinue.sessions SET sent = sent + 1, unclosed = unclosed + 1, updated = {NOW},
    due = least(due, greatest({NOW}, %(not_before)s)),
    due_for = CASE WHEN %(agent)s IN ('', due_for) THEN due_for
        WHEN status = 'new' AND sent = 0 THEN %(agent)s ELSE '' END
    WHERE {THE_SESSION} AND unclosed < %(limit)s
    AND NOT EXISTS (SELECT FROM retinue.inbox WHERE session = number AND inbox.id = %(item)s)
    RETURNING number, sent, updated, {DURABLE}
)
INSERT INTO retinue.inbox
SELECT number, %(item)s, %(data)s, %(digest)s, %(agent)s, %(not_before)s, sent, updated FROM session
RETURNING position, time
"""

# Asked for each agent by itself, so that the index gives the order and no backlog is sorted.
DUE = f"""
SELECT found.* FROM unnest(%(agents)s::text[]) AS served (agent), LATERAL (
    SELECT {HEADER} FROM retinue.sessions
    WHERE app_name = %(app)s AND due_for = agent AND due <= {NOW}
    AND (token IS NULL OR {AGE} >= {EXPIRE} OR {HERE} AND pid = ANY(%(dead)s::bigint[]))
    ORDER BY due LIMIT %(limit)s
) AS found ORDER BY due LIMIT %(limit)s
"""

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

    fence = records = 0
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
    values = _key(header) | {"lines": _text(header, rows, publish)}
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
    return bool(await _ask(db, query, values))


async def exists(db: Connection, header: Header) -> bool:
    return bool(await _ask(db, f"SELECT 1 FROM retinue.sessions WHERE {THE_SESSION}", _key(header)))


async def header(db: Connection, app_name: str, session_id: str) -> Header | None:
    found = await _headers(db, "app_name = %(app)s AND id = %(id)s", app=app_name, id=session_id)
    return found[0] if found else None


async def headers(
    db: Connection,
    app_name: str,
    user_id: str | None,
    statuses: Collection[str] | None,
    after: str,
    limit: int | None,
    selection: Selection,
) -> list[Header]:
    where = "app_name = %(app)s AND id > %(after)s"
    if user_id is not None:
        where += f" AND {USER} = {USER.replace('user_id', '%(user)s')} AND user_id = %(user)s"
    if statuses is not None:
        where += " AND status = ANY(%(statuses)s::text[])"
        if set(statuses).isdisjoint(FINAL):
            where += f" AND {NOT_FINAL}"
    if selection.pending:
        where += f" AND {PENDING}"
    values: dict[str, Any] = {"app": app_name, "after": after, "user": user_id}
    values["statuses"] = list(statuses or ())
    values["limit"] = None if limit is None else min(limit, 2**62)
    order = "recency DESC, number DESC" if selection.newest_first else "id"
    where = await search.narrowed(db, where, order, values, selection)
    return await _headers(db, f"{where} ORDER BY {order} LIMIT %(limit)s", **values)


async def copies(db: Connection, run: str) -> list[Header]:
    where = "number IN (SELECT session FROM retinue.runs WHERE run = %(run)s)"
    return await _headers(db, where, run=run)


async def usage(db: Connection, app_name: str, since: float) -> list[UsageTotal]:
    sums = [f"sum({name}){'' if name == 'known_cost' else '::bigint'}" for name in AMOUNTS]
    found = await _ask(
        db,
        f"SELECT user_id, agent, model, {', '.join(sums)} FROM retinue.usage"
        " WHERE app_name = %(app)s AND time >= %(since)s GROUP BY 1, 2, 3",
        {"app": app_name, "since": since},
    )
    return [UsageTotal(*row) for row in found]


async def rows(db: Connection, header: Header, start: int) -> list[bytes] | None:
    found = await _ask(
        db,
        "SELECT sessions.records, batches.records, lines FROM retinue.sessions"
        " LEFT JOIN retinue.batches ON session = number AND batches.records > %(start)s"
        f" WHERE {THE_SESSION} ORDER BY batches.records",
        _key(header) | {"start": start},
    )
    commits = [(end, lines) for _, end, lines in found if lines is not None]
    return rows_of(header, commits, start, found[0][0]) if found else None


async def shared(db: Connection, app_name: str, user_id: str) -> dict[str, bytes]:
    found = await _ask(
        db,
        "SELECT key, value FROM retinue.shared"
        " WHERE app_name = %(app)s AND user_id IN ('', %(user)s) ORDER BY user_id, key",
        {"app": app_name, "user": user_id},
    )
    return {key.decode(): value for key, value in found}


async def acquire(committer: Committer, header: Header, kept: PostgresLease) -> Lease | None:
    """The lease, if the session is free. `kept` is then filled in."""
    job = _key(header) | {"token": kept.token, "pid": os.getpid()}
    taken = await committer.write(header.uid, job)
    if not taken and (dead := await committer.pool.run(partial(_dead_holder, header))):
        taken = await committer.write(header.uid, job | {"dead": dead})
    if not taken:
        return None
    kept.number, kept.fence, kept.records, kept.serial, sent, unclosed = taken[-6:]
    fields = dict(zip(Header.__struct_fields__, taken, strict=False))
    current = msgspec.convert(fields, Header, strict=False)  # JSON has no infinity but as text.
    return Lease(current, kept.fence, None, kept.records, sent, unclosed)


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
    stored, sent = True, await committer.write(header.uid, job, text, **arrays)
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
    return bool(await _ask(db, statement, _ours(kept) | {"sent": sent}))


async def is_held(db: Connection, kept: PostgresLease) -> bool:
    return bool(await _ask(db, f"SELECT 1 FROM retinue.sessions WHERE {OURS}", _ours(kept)))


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
        _key(header) | {"run": header.run_id},
    )


async def send(db: Connection, header: Header, new: Item, limit: int) -> Item | None:
    values = _key(header) | {"item": new.id, "data": new.data, "digest": new.digest}
    values |= {"agent": new.agent, "not_before": new.not_before}
    with suppress(UniqueViolation):  # Another sender of that id came first.
        for number, at in await _ask(db, SEND, values | {"limit": limit, "offset": clock.offset}):
            return new.replace(number=number, time=at)
    return await item(db, header, new.id)


async def items(db: Connection, header: Header, after: int, closed: bool) -> list[Item]:
    where = "position > %(value)s" + " AND outcome IS NULL" * (not closed)
    return await _items(db, header, where, after)


async def item(db: Connection, header: Header, item_id: str) -> Item | None:
    return next(iter(await _items(db, header, "id = %(value)s", item_id)), None)


async def due(db: Connection, app_name: str, agents: Collection[str], limit: int) -> list[Header]:
    values = {"app": app_name, "agents": list({*agents, ""}), "system": db.system}
    holders = await _ask(
        db,
        "SELECT DISTINCT pid FROM retinue.sessions WHERE app_name = %(app)s"
        f" AND due_for = ANY(%(agents)s::text[]) AND due = {AT_ONCE}"
        f" AND token IS NOT NULL AND {HERE}",
        values,
    )
    dead = [pid for (pid,) in holders if has_exited(pid)]
    more = {"dead": dead, "limit": min(limit, 2**62), "offset": clock.offset}
    found = map(to_header, await _ask(db, DUE, values | more))
    return [each.replace(status="crashed") if each.status == "running" else each for each in found]


async def now(db: Connection) -> float:
    return float((await _ask(db, f"SELECT {NOW}", {"offset": clock.offset}))[0][0])


async def _items(db: Connection, header: Header, where: str, value: object) -> list[Item]:
    query = (
        f"SELECT {ITEM} FROM retinue.inbox WHERE {where} AND session ="
        f" (SELECT number FROM retinue.sessions WHERE {THE_SESSION}) ORDER BY position"
    )
    return [Item(*row) for row in await _ask(db, query, _key(header) | {"value": value})]


async def _dead_holder(header: Header, db: Connection) -> int | None:
    query = f"SELECT {HOLDER} FROM retinue.sessions WHERE {THE_SESSION}"
    holder = await _ask(db, query, _key(header) | {"system": db.system})
    return holder[0][0] if holder and _has_ended(holder[0]) else None


async def _verdict(db: Connection, lease: Lease, job: dict[str, Any]) -> tuple[bool, int]:
    """Whether a commit that had no answer is stored, and how many items the session has had."""
    if job["last"]:
        query = (
            "SELECT sent FROM retinue.sessions JOIN retinue.batches ON session = number"
            " WHERE number = %(number)s AND batches.records = %(after)s AND lines = %(lines)b"
        )
        for (sent,) in await _ask(db, query, job):
            return True, sent
    query = f"SELECT sent, records, serial, refused FROM retinue.sessions WHERE {OURS}"
    if not (found := await _ask(db, query, job)):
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
    found = await _ask(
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


async def _headers(db: Connection, where: str, **values: Any) -> list[Header]:
    query = f"SELECT {HEADER}, {HOLDER} FROM retinue.sessions WHERE {where}"
    values["system"] = db.system
    found = await _ask(db, query, values)
    # A holder that is gone by now may have finished its run since the rows were read.
    if ended := {row[-4] for row in found if row[4] == "running" and _has_ended(row)}:
        found = await _ask(db, query, values)
    return [
        to_header(row).replace(status="crashed")
        if row[4] == "running" and (row[-4] is None or row[-4] in ended or row[-1] >= EXPIRE)
        else to_header(row)
        for row in found
    ]


async def _ask(db: Connection, query: str, values: Mapping[str, Any]) -> list[Row]:
    return await (await db.execute(query, values, binary=True)).fetchall()


def _has_ended(row: Row) -> bool:
    """Whether the holder was on this machine, and is certainly gone."""
    token, here, pid, _ = row[-4:]
    return bool(token is not None and here and not is_alive(token, this_system(), pid, time.time()))


def _key(header: Header) -> dict[str, Any]:
    return {"app": header.app_name, "id": header.id, "uid": header.uid}


def _ours(kept: PostgresLease) -> dict[str, Any]:
    return {"number": kept.number, "fence": kept.fence, "token": kept.token}
