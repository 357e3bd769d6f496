"""The items that sessions are sent, and which sessions are due."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from psycopg.errors import UniqueViolation

from retinue.kernel import clock
from retinue.sessions.commits import to_header
from retinue.sessions.leases import EXPIRE, has_exited
from retinue.sessions.postgres.schema import AGE, DURABLE, HEADER, Connection
from retinue.sessions.postgres.tables import HERE, THE_SESSION, ask, key_of
from retinue.sessions.store import (
    AT_ONCE,
    Header,
    Item,
)

ITEM = "id, data, digest, agent, not_before, position, time, outcome"
NOW = "(date_part('epoch', now()) + %(offset)s)"  # The offset is that of a test's virtual clock.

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


async def send(db: Connection, header: Header, new: Item, limit: int) -> Item | None:
    values = key_of(header) | {"item": new.id, "data": new.data, "digest": new.digest}
    values |= {"agent": new.agent, "not_before": new.not_before}
    with suppress(UniqueViolation):  # Another sender of that id came first.
        for number, at in await ask(db, SEND, values | {"limit": limit, "offset": clock.offset}):
            return new.replace(number=number, time=at)
    return await item(db, header, new.id)


async def items(db: Connection, header: Header, after: int, closed: bool) -> list[Item]:
    where = "position > %(value)s" + " AND outcome IS NULL" * (not closed)
    return await _items(db, header, where, after)


async def item(db: Connection, header: Header, item_id: str) -> Item | None:
    return next(iter(await _items(db, header, "id = %(value)s", item_id)), None)


async def due(db: Connection, app_name: str, agents: Collection[str], limit: int) -> list[Header]:
    values = {"app": app_name, "agents": list({*agents, ""}), "system": db.system}
    holders = await ask(
        db,
        "SELECT DISTINCT pid FROM retinue.sessions WHERE app_name = %(app)s"
        f" AND due_for = ANY(%(agents)s::text[]) AND due = {AT_ONCE}"
        f" AND token IS NOT NULL AND {HERE}",
        values,
    )
    dead = [pid for (pid,) in holders if has_exited(pid)]
    more = {"dead": dead, "limit": min(limit, 2**62), "offset": clock.offset}
    found = map(to_header, await ask(db, DUE, values | more))
    return [each.replace(status="crashed") if each.status == "running" else each for each in found]


async def now(db: Connection) -> float:
    return float((await ask(db, f"SELECT {NOW}", {"offset": clock.offset}))[0][0])


async def _items(db: Connection, header: Header, where: str, value: object) -> list[Item]:
    query = (
        f"SELECT {ITEM} FROM retinue.inbox WHERE {where} AND session ="
        f" (SELECT number FROM retinue.sessions WHERE {THE_SESSION}) ORDER BY position"
    )
    return [Item(*row) for row in await ask(db, query, key_of(header) | {"value": value})]
