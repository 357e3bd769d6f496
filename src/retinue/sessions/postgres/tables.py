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
from functools import cached_property
from hashlib import blake2b
from typing import Any
from zlib import crc32

import msgspec
from psycopg.errors import UniqueViolation

from retinue.kernel import StoreError, clock
from retinue.sessions.commits import NOT_FINAL, rewritten, rows_of, to_header
from retinue.sessions.leases import EXPIRE, RENEW, KeptLease, has_exited, is_alive, this_system
from retinue.sessions.postgres.schema import USER, Connection
from retinue.sessions.store import AT_ONCE, FINAL, Batch, Header, Item, Lease, lost, owner
from retinue.sessions.usage import AMOUNTS, UsageTotal

Row = tuple[Any, ...]

MAX_COMMIT = 512 << 20  # Near 1 GB the server hangs up, which would look like an outage.

# Nobody could renew while the server was down, so its start counts as a renewal. `abs`, so that a
# clock that is set back does not keep a dead holder's lease.
AGE = (
    "least(abs(date_part('epoch', now() - renewed)),"
    " abs(date_part('epoch', now() - pg_postmaster_start_time())))"
)
HEADER = "app_name, user_id, id, uid, status, run_id, updated, due, due_for"
ITEM = "id, data, digest, agent, not_before, position, time, outcome"
NOW = "(date_part('epoch', now()) + %(offset)s)"  # The offset is that of a test's virtual clock.
# Clones of a machine share a name, so a process id counts only from the same address too.
HOLDER = (
    f"token, CASE WHEN address IS NOT DISTINCT FROM inet_client_addr() THEN system END, pid, {AGE}"
)
HERE = "system = %(system)s AND address IS NOT DISTINCT FROM inet_client_addr()"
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
USAGE = """, used AS (
    INSERT INTO retinue.usage
    SELECT entry.* FROM session, json_populate_recordset(NULL::retinue.usage, %(usage)s) AS entry
)"""
REWRITE = """, rewritten AS (
    UPDATE retinue.batches SET lines = new.lines
    FROM session, unnest(%(ends)b::bigint[], %(rewritten)b::bytea[]) AS new (records, lines)
    WHERE batches.session = number AND batches.records = new.records
)"""
ITEMS = """, inboxed AS (
    INSERT INTO retinue.inbox SELECT number, item.*
    FROM session, json_to_recordset(%(items)s) AS item (
        id text, data text, digest text, agent text, not_before float8, position bigint,
        time float8, outcome text
    )
)"""
CLOSE = """, closed AS (
    UPDATE retinue.inbox SET data = '', outcome = given.outcome
    FROM session, unnest(%(closed)b::text[], %(outcomes)b::text[]) AS given (id, outcome)
    WHERE inbox.session = number AND inbox.id = given.id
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
    RETURNING number, sent, updated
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
) -> bool:
    values = _contents(header, rows, publish, {})
    values |= {"user": header.user_id, "status": header.status, "count": len(rows)}
    values |= {"run": header.run_id, "time": header.last_update_time}
    values |= {"runs": list(runs), "claim": claim, "due": header.due, "for": header.due_for}
    values |= {"sent": len(items), "unclosed": sum(item.outcome is None for item in items)}
    inbox = [msgspec.structs.asdict(item) | {"position": item.number} for item in items]
    values["items"] = msgspec.json.encode(inbox).decode()
    clauses = (ADD if rows else "") + (RUNS if runs else "") + (ITEMS if items else "")
    query = f"""WITH session AS (
        INSERT INTO retinue.sessions ({HEADER}, records, records_2, claim, sent, unclosed) VALUES (
            %(app)s, %(user)s, %(id)s, %(uid)s, %(status)s, %(run)s, %(time)s,
            %(due)s, %(for)s, %(count)s, %(count)s, %(claim)s, %(sent)s, %(unclosed)s
        ) ON CONFLICT DO NOTHING RETURNING number, records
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
) -> list[Header]:
    where = "app_name = %(app)s AND id > %(after)s"
    if user_id is not None:
        where += f" AND {USER} = {USER.replace('user_id', '%(user)s')} AND user_id = %(user)s"
    if statuses is not None:
        where += " AND status = ANY(%(statuses)s::text[])"
        if set(statuses).isdisjoint(FINAL):
            where += f" AND {NOT_FINAL}"
    return await _headers(
        db,
        f"{where} ORDER BY id LIMIT %(limit)s",
        app=app_name,
        after=after,
        user=user_id,
        statuses=list(statuses or ()),
        limit=None if limit is None else min(limit, 2**62),
    )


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


async def acquire(db: Connection, header: Header, kept: PostgresLease) -> Lease | None:
    """The lease, if the session is free. `kept` is then filled in."""
    statement = (
        "UPDATE retinue.sessions SET token = %(token)s, renewed = now(), system = %(system)s,"
        " address = inet_client_addr(), pid = %(pid)s,"
        " fence = fence + (token IS DISTINCT FROM %(token)s)::int,"
        " cancelled = cancelled AND token IS NOT DISTINCT FROM %(token)s"
        f" WHERE {THE_SESSION}"
        f" AND (token IS NULL OR token IN (%(token)s, %(dead)s) OR {AGE} >= {EXPIRE})"
        f" RETURNING {HEADER}, number, fence, records, serial, sent, unclosed"
    )
    values = _key(header) | {"token": kept.token, "system": this_system(), "pid": os.getpid()}
    taken = await _ask(db, statement, values | {"dead": kept.token})
    if not taken:
        holder = await _ask(
            db, f"SELECT {HOLDER} FROM retinue.sessions WHERE {THE_SESSION}", values
        )
        if holder and _has_ended(holder[0]):
            taken = await _ask(db, statement, values | {"dead": holder[0][0]})
    if not taken:
        return None
    kept.number, kept.fence, kept.records, kept.serial, sent, unclosed = taken[0][-6:]
    return Lease(to_header(taken[0]), kept.fence, None, kept.records, sent, unclosed)


async def keep(db: Connection, leases: Sequence[PostgresLease]) -> None:
    """Renew the leases that are due, and tell the holders that are cancelled or replaced."""
    by_token = {kept.token: kept for kept in leases}
    # As text, which costs a tenth of what psycopg takes to adapt a list.
    arrays = [kept.number for kept in leases], by_token
    found = await db.execute(KEEP, [f"{{{','.join(map(str, each))}}}" for each in arrays])
    for (token,) in await found.fetchall():
        by_token[token].cancel()


async def append(db: Connection, lease: Lease, kept: PostgresLease, batch: Batch) -> bool:
    """Whether `batch` was stored, which it is unless a shared key differs from what it expects.

    Either verdict uses up a serial number, so a repeat does nothing, however late it arrives.
    """
    values = _ours(kept) | _contents(lease.header, batch.rows, batch.publish, batch.expect)
    values |= {"before": kept.records, "after": kept.records + len(batch.rows)}
    values |= {"status": batch.status, "run": batch.run_id, "time": batch.time}
    values |= {"serial": kept.serial + 1, "closing": len(batch.close)}
    values |= {"seen": batch.seen, "due": batch.due, "for": batch.due_for}
    query, due = "WITH", f"{OURS} AND records = %(before)s AND serial = %(serial)s - 1"
    if batch.publish or batch.expect:
        query += f"""
            locked AS MATERIALIZED (SELECT FROM retinue.sessions WHERE {due} FOR UPDATE),
            verdict AS MATERIALIZED (SELECT {PUBLISH} FROM locked),
            refusal AS (
                UPDATE retinue.sessions SET serial = %(serial)s, refused = true
                WHERE number = %(number)s AND NOT (TABLE verdict)
            ),"""
        due = "number = %(number)s AND (TABLE verdict)"
    query += f""" session AS (
        UPDATE retinue.sessions SET records = %(after)s, records_2 = %(after)s, run_id = %(run)s,
        status = %(status)s, updated = %(time)s, renewed = now(),
        serial = %(serial)s, refused = false, unclosed = unclosed - %(closing)s,
        cancelled = cancelled AND run_id = %(run)s,
        due = least(%(due)s::float8, CASE WHEN sent <> %(seen)s THEN %(time)s END),
        due_for = CASE WHEN sent = %(seen)s THEN %(for)s ELSE '' END
        WHERE {due} RETURNING number, records, sent
    ){ADD if batch.rows else ""}"""
    if batch.runs:
        query += RUNS
        values["runs"] = list(batch.runs)
    if batch.usage:
        query += USAGE
        whose = {"app_name": values["app"], "time": batch.time, "user_id": lease.header.user_id}
        entries = [msgspec.structs.asdict(usage) | whose for usage in batch.usage]
        values["usage"] = msgspec.json.encode(entries).decode()
    if batch.rewrite:
        query += REWRITE
        values |= await _rewritten(db, kept, batch.rewrite)
    if batch.close:
        query += CLOSE
        values |= {"closed": list(batch.close), "outcomes": list(batch.close.values())}
    found = await _ask(db, f"{query} SELECT sent FROM session", values)
    if not (stored := bool(found)):
        query = f"SELECT sent, records, serial, refused FROM retinue.sessions WHERE {OURS}"
        if not (found := await _ask(db, query, values)):
            raise lost(lease)
        ((_, records, serial, refused),) = found
        stored = not refused
        if (records, serial) != (values["after" if stored else "before"], values["serial"]):
            raise StoreError(
                f"Session {lease.header.id!r} has {records} records, and this writer stored "
                f"{kept.records}, so it stored nothing more. The database probably went back to a "
                "backup or a lagging standby. Read the session to see where it stands."
            )
    kept.records, kept.serial = values["after" if stored else "before"], values["serial"]
    kept.missed = found[0][0] != batch.seen
    return stored


async def release(db: Connection, kept: PostgresLease) -> None:
    await db.execute(
        "UPDATE retinue.sessions SET token = NULL, renewed = NULL, system = NULL, address = NULL,"
        f" pid = NULL WHERE {OURS}",
        _ours(kept),
    )


async def delete(db: Connection, kept: PostgresLease, sent: int | None) -> bool:
    """Erase the session, unless `sent` is given and it has had more items. Its inbox cascades."""
    statement = (
        f"WITH session AS (DELETE FROM retinue.sessions WHERE {OURS}"
        " AND sent = coalesce(%(sent)s, sent) RETURNING number), erased AS"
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
    await db.execute(f"DELETE FROM retinue.shared {theirs}", values)
    await db.execute(f"UPDATE retinue.usage SET user_id = '' {theirs}", values)


async def flag_cancel(db: Connection, header: Header) -> None:
    await db.execute(
        f"UPDATE retinue.sessions SET cancelled = true WHERE {THE_SESSION}"
        " AND run_id = %(run)s AND token IS NOT NULL",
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
    values = {"app": app_name, "agents": list({*agents, ""}), "system": this_system()}
    holders = await _ask(
        db,
        "SELECT DISTINCT pid FROM retinue.sessions WHERE app_name = %(app)s"
        f" AND due_for = ANY(%(agents)s::text[]) AND due = {AT_ONCE} AND {HERE}",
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


def _contents(
    header: Header,
    rows: Sequence[bytes],
    publish: Mapping[str, bytes | None],
    expect: Mapping[str, bytes | None],
) -> dict[str, Any]:
    """The parameters of ADD and PUBLISH."""
    if (size := sum(map(len, [*rows, *filter(None, publish.values())]))) > MAX_COMMIT:
        raise StoreError(
            f"Session {header.id!r} would store {size:,} bytes at once, and the limit is "
            f"{MAX_COMMIT:,}. Nothing was stored. Keep large data in files, and their names here."
        )
    values = _key(header) | {"lines": b"\n".join(rows)}
    if keys := list({**publish, **expect}):
        owners = [owner(header, key) for key in keys]
        digests = [blake2b(key.encode(), digest_size=16).digest() for key in keys]
        # An owner's keys share 16 locks, since the server's table of locks is small.
        locks = {
            crc32(f"{header.app_name} {who}".encode()) << 16 | digest[0] % 16
            for who, digest in zip(owners, digests, strict=True)
        }
        values |= {
            "locks": sorted(locks),  # Writers that lock in one order never deadlock.
            "owners": owners,
            "digests": digests,
            "keys": [key.encode() for key in keys],
            "checks": [key in expect for key in keys],
            "olds": [expect.get(key) for key in keys],
            "writes": [key in publish for key in keys],
            "news": [publish.get(key) for key in keys],
        }
    return values


async def _rewritten(
    db: Connection, kept: PostgresLease, rewrite: Mapping[int, bytes]
) -> dict[str, Any]:
    """The parameters of REWRITE. Only the holder changes these rows, so they may be read first."""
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
    token, system, pid, _ = row[-4:]
    return token is not None and not is_alive(token, system, pid, time.time())


def _key(header: Header) -> dict[str, Any]:
    return {"app": header.app_name, "id": header.id, "uid": header.uid}


def _ours(kept: PostgresLease) -> dict[str, Any]:
    return {"number": kept.number, "fence": kept.fence, "token": kept.token}
