"""Reading the tables.

A row of `batches` holds the records of one commit, a line each, and how many records the session
then had.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from typing import Any

from retinue.sessions.commits import NOT_FINAL, PENDING, rows_of, to_header
from retinue.sessions.leases import EXPIRE, is_alive, this_system
from retinue.sessions.postgres import search
from retinue.sessions.postgres.schema import AGE, HEADER, USER, Connection
from retinue.sessions.store import (
    FINAL,
    Header,
    Selection,
)
from retinue.sessions.usage import AMOUNTS, UsageTotal

Row = tuple[Any, ...]

# Clones of a machine share a name, so a process id counts only from the same address too.
HERE = "system = %(system)s AND address IS NOT DISTINCT FROM inet_client_addr()"
HOLDER = f"token, {HERE}, pid, {AGE}"
THE_SESSION = "app_name = %(app)s AND id = %(id)s AND uid = %(uid)s"


async def exists(db: Connection, header: Header) -> bool:
    return bool(
        await ask(db, f"SELECT 1 FROM retinue.sessions WHERE {THE_SESSION}", key_of(header))
    )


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
    found = await ask(
        db,
        f"SELECT user_id, agent, model, {', '.join(sums)} FROM retinue.usage"
        " WHERE app_name = %(app)s AND time >= %(since)s GROUP BY 1, 2, 3",
        {"app": app_name, "since": since},
    )
    return [UsageTotal(*row) for row in found]


async def rows(db: Connection, header: Header, start: int) -> list[bytes] | None:
    found = await ask(
        db,
        "SELECT sessions.records, batches.records, lines FROM retinue.sessions"
        " LEFT JOIN retinue.batches ON session = number AND batches.records > %(start)s"
        f" WHERE {THE_SESSION} ORDER BY batches.records",
        key_of(header) | {"start": start},
    )
    commits = [(end, lines) for _, end, lines in found if lines is not None]
    return rows_of(header, commits, start, found[0][0]) if found else None


async def shared(db: Connection, app_name: str, user_id: str) -> dict[str, bytes]:
    found = await ask(
        db,
        "SELECT key, value FROM retinue.shared"
        " WHERE app_name = %(app)s AND user_id IN ('', %(user)s) ORDER BY user_id, key",
        {"app": app_name, "user": user_id},
    )
    return {key.decode(): value for key, value in found}


async def _headers(db: Connection, where: str, **values: Any) -> list[Header]:
    query = f"SELECT {HEADER}, {HOLDER} FROM retinue.sessions WHERE {where}"
    values["system"] = db.system
    found = await ask(db, query, values)
    # A holder that is gone by now may have finished its run since the rows were read.
    if ended := {row[-4] for row in found if row[4] == "running" and has_ended(row)}:
        found = await ask(db, query, values)
    return [
        to_header(row).replace(status="crashed")
        if row[4] == "running" and (row[-4] is None or row[-4] in ended or row[-1] >= EXPIRE)
        else to_header(row)
        for row in found
    ]


async def ask(db: Connection, query: str, values: Mapping[str, Any]) -> list[Row]:
    return await (await db.execute(query, values, binary=True)).fetchall()


def has_ended(row: Row) -> bool:
    """Whether the holder was on this machine, and is certainly gone."""
    token, here, pid, _ = row[-4:]
    return bool(token is not None and here and not is_alive(token, this_system(), pid, time.time()))


def key_of(header: Header) -> dict[str, Any]:
    return {"app": header.app_name, "id": header.id, "uid": header.uid}
