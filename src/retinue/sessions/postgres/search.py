"""The search index: one row of terms for each session, which goes when the session does."""

from __future__ import annotations

import math
from typing import Any

from psycopg import AsyncConnection

from retinue.sessions.store import COARSE, Selection

FIRST = 500  # Sessions.
HAS_TERMS = "(SELECT terms @> %(terms)s::text[] FROM retinue.terms WHERE session = number)"

# A commit that fills the index's pending list empties it, and a short list keeps that pause short.
SCHEMA = f"""
ALTER TABLE retinue.sessions ADD recency float8 GENERATED ALWAYS AS (
    CASE WHEN status = 'running' THEN (floor(updated / {COARSE}) + 1) * {COARSE} ELSE updated END
) STORED;
CREATE TABLE retinue.terms (
    session bigint PRIMARY KEY REFERENCES retinue.sessions ON DELETE CASCADE,
    terms text[] COLLATE "C" NOT NULL
);
CREATE INDEX terms_by_term ON retinue.terms USING gin (terms) WITH (gin_pending_list_limit = 256);
CREATE FUNCTION retinue.sessions_with(wanted text[]) RETURNS SETOF bigint
LANGUAGE sql STABLE SET enable_seqscan = off SET work_mem = '32MB' SET jit = off
AS $body$ SELECT session FROM retinue.terms WHERE terms @> wanted $body$
"""

# A part of the procedure `retinue.write`.
ADD_TERMS = """
        IF job.reindex THEN
            DELETE FROM retinue.terms WHERE session = job.number;
        END IF;
        IF job.terms IS NOT NULL THEN
            INSERT INTO retinue.terms AS known VALUES (job.number, job.terms)
            ON CONFLICT (session) DO UPDATE SET terms = known.terms || ARRAY(
                SELECT unnest(excluded.terms) EXCEPT SELECT unnest(known.terms)
            ) WHERE EXISTS (SELECT unnest(excluded.terms) EXCEPT SELECT unnest(known.terms));
        END IF;
"""

# A clause that follows a statement named `session`.
FIRST_TERMS = """, indexed AS (
    INSERT INTO retinue.terms SELECT number, %(terms)b::text[] FROM session
)"""


async def narrowed(
    db: AsyncConnection[Any], where: str, order: str, values: dict[str, Any], selection: Selection
) -> str:
    """`where`, with the conditions of `selection`. Their parameters are added to `values`.

    The index lists every match in the store, which is slow for a common word. So the first
    sessions in `order` are read directly, which is enough if they fill the limit or are all.
    """
    values |= {"terms": list(selection.terms), "since": selection.since, "until": selection.until}
    if selection.since > -math.inf:
        where += " AND updated >= %(since)s"
    if selection.until < math.inf:
        where += " AND updated < %(until)s"
    if not selection.terms:
        return where
    first = await db.execute(
        f"SELECT count(*), array_agg(number) FILTER (WHERE {HAS_TERMS}) FROM ("
        f"SELECT number FROM retinue.sessions WHERE {where} ORDER BY {order} LIMIT {FIRST}) AS s",
        values,
    )
    ((count, matches),) = await first.fetchall()
    values["matches"] = matches or []
    if count < FIRST or len(values["matches"]) >= (values["limit"] or math.inf):
        return f"{where} AND number = ANY(%(matches)s::bigint[])"
    # As a test on each row, the matches are hashed once, and an index gives the order.
    return f"{where} AND (number IN (SELECT retinue.sessions_with(%(terms)s::text[]))) IS TRUE"
