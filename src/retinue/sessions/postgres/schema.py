"""The tables: making them, and upgrading those of format 1."""

from __future__ import annotations

import asyncio
from typing import Any

import psycopg
from msgspec.structs import astuple
from psycopg import errors

from retinue.kernel import FORMAT, StoreError
from retinue.sessions.commits import CUT_SHORT, NOT_FINAL, PENDING
from retinue.sessions.leases import EXPIRE
from retinue.sessions.postgres import search
from retinue.sessions.store import AT_ONCE
from retinue.sessions.upgrade import Backfill, newer_format


class Connection(psycopg.AsyncConnection[tuple[Any, ...]]):
    pooled: bool  # Whether each transaction may reach another of the server's processes.
    system: str  # What a lease that is taken through this connection says of its machine.


HEADER = "app_name, user_id, id, uid, status, run_id, updated, due, due_for"

# Nobody could renew while the server was down, so its start counts as a renewal. `abs`, so that a
# clock that is set back does not keep a dead holder's lease.
AGE = (
    "least(abs(date_part('epoch', now() - renewed)),"
    " abs(date_part('epoch', now() - pg_postmaster_start_time())))"
)

# Every write evaluates this, since a pooler keeps no setting beyond a transaction.
DURABLE = (
    "CASE current_setting('synchronous_commit')"
    " WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"
)

# Three names of the greatest length would not fit in an entry of an index. The user comes
# first there, or a planner with no statistics might read that whole index to find one id.
USER = "left(user_id, 64)"

# The server ends the transaction of a process that is suspended, so its locks do not last.
ALONE = f"""
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT {DURABLE};
SET LOCAL statement_timeout = 0;
SET LOCAL idle_in_transaction_session_timeout = '60s';
SELECT pg_advisory_xact_lock({int.from_bytes(b"Rtnu")});
SET LOCAL lock_timeout = '5s'
"""

FORMAT_1 = f"""
DO $$ BEGIN
IF EXISTS (SELECT FROM pg_tables WHERE schemaname = 'retinue' AND tablename = 'format') THEN
    RETURN;
END IF;
IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'retinue') THEN
    CREATE SCHEMA retinue;
END IF;
CREATE TABLE retinue.sessions (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    updated float8 NOT NULL,
    records bigint NOT NULL,
    fence bigint NOT NULL DEFAULT 0,
    app_name text COLLATE "C" NOT NULL,
    user_id text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    uid text NOT NULL,
    status text NOT NULL,
    run_id text NOT NULL,
    token bigint,
    renewed timestamptz,
    system text,
    address inet,
    pid bigint,
    cancelled boolean NOT NULL DEFAULT false,
    UNIQUE (app_name, id)
) WITH (fillfactor = 80);
CREATE INDEX sessions_by_user ON retinue.sessions ({USER}, app_name, id);
CREATE TABLE retinue.batches (
    session bigint NOT NULL,
    records bigint NOT NULL,
    lines bytea NOT NULL,
    PRIMARY KEY (session, records)
);
CREATE TABLE retinue.shared (
    app_name text COLLATE "C" NOT NULL,
    user_id text COLLATE "C" NOT NULL,
    digest bytea NOT NULL,
    key bytea NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (app_name, user_id, digest)
);
CREATE TABLE retinue.format (version integer PRIMARY KEY);
INSERT INTO retinue.format VALUES (1);
END $$
"""

# A process of format 1 that is still running changes `records` without `records_2`, and is refused.
# Unlike a statement, `publish` reads afresh once it has its locks, which cover absent keys too.
FORMAT_2 = f"""
ALTER TABLE retinue.sessions ADD records_2 bigint, ADD claim text,
    ADD pending boolean NOT NULL DEFAULT true,
    ADD serial bigint NOT NULL DEFAULT 0, ADD refused boolean NOT NULL DEFAULT false,
    ADD due float8, ADD due_for text COLLATE "C" NOT NULL DEFAULT '',
    ADD sent bigint NOT NULL DEFAULT 0, ADD unclosed bigint NOT NULL DEFAULT 0;
UPDATE retinue.sessions SET records_2 = records, due = CASE WHEN {CUT_SHORT} THEN {AT_ONCE} END;
ALTER TABLE retinue.sessions ADD CONSTRAINT "the store has format 2 now: upgrade Retinue"
    CHECK (records_2 IS NOT DISTINCT FROM records);
DROP INDEX IF EXISTS retinue.sessions_unsettled;
CREATE INDEX sessions_not_final ON retinue.sessions (app_name, id) WHERE {NOT_FINAL};
CREATE INDEX sessions_pending ON retinue.sessions (app_name, id) WHERE {PENDING};
CREATE UNIQUE INDEX sessions_by_claim ON retinue.sessions (claim) WHERE claim IS NOT NULL;
CREATE INDEX sessions_due ON retinue.sessions (app_name, due_for, due) WHERE due IS NOT NULL;
CREATE TABLE retinue.inbox (
    session bigint REFERENCES retinue.sessions ON DELETE CASCADE,
    id text COLLATE "C",
    data text NOT NULL,
    digest text NOT NULL,
    agent text NOT NULL,
    not_before float8 NOT NULL,
    position bigint NOT NULL,
    time float8 NOT NULL,
    outcome text,
    PRIMARY KEY (session, id)
);
CREATE INDEX inbox_open ON retinue.inbox (session, position) WHERE outcome IS NULL;
CREATE TABLE retinue.runs (session bigint, run text, PRIMARY KEY (session, run));
CREATE INDEX runs_by_key ON retinue.runs (run);
CREATE TABLE retinue.usage (
    app_name text COLLATE "C" NOT NULL,
    time float8 NOT NULL,
    user_id text COLLATE "C" NOT NULL,
    agent text NOT NULL,
    model text NOT NULL,
    requests bigint NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    cache_write_tokens bigint NOT NULL,
    reasoning_tokens bigint NOT NULL,
    known_cost float8 NOT NULL,
    unpriced bigint NOT NULL,
    estimated bigint NOT NULL
);
CREATE INDEX usage_by_time ON retinue.usage (app_name, time);
{search.SCHEMA};
CREATE INDEX sessions_by_recency ON retinue.sessions ({USER}, app_name, recency, number);
CREATE FUNCTION retinue.publish(
    app text, locks bigint[], owners text[], digests bytea[], keys bytea[],
    checks boolean[], olds bytea[], writes boolean[], news bytea[]
) RETURNS boolean LANGUAGE plpgsql AS $body$ BEGIN
    PERFORM pg_advisory_xact_lock(id) FROM unnest(locks) AS id;
    IF EXISTS (
        SELECT FROM unnest(owners, digests, checks, olds) AS k (owner, digest, checked, old)
        WHERE checked AND k.old IS DISTINCT FROM (
            SELECT value FROM retinue.shared
            WHERE app_name = app AND user_id = owner AND digest = k.digest
        )
    ) THEN
        RETURN false;
    END IF;
    DELETE FROM retinue.shared
    USING unnest(owners, digests, writes, news) AS k (owner, digest, written, value)
    WHERE written AND k.value IS NULL
    AND app_name = app AND user_id = owner AND shared.digest = k.digest;
    INSERT INTO retinue.shared SELECT app, owner, digest, key, value
    FROM unnest(owners, digests, keys, news) AS k (owner, digest, key, value)
    WHERE value IS NOT NULL
    ON CONFLICT (app_name, user_id, digest) DO UPDATE SET value = excluded.value;
    RETURN true;
END $body$;
UPDATE retinue.format SET version = 2
"""

# What a commit does to its session's row.
APPEND = """
UPDATE retinue.sessions SET records = job.after, records_2 = job.after, run_id = job.run,
    status = job.status, updated = job.time, renewed = now(),
    serial = job.serial, refused = false, cancelled = cancelled AND run_id = job.run,
    token = CASE WHEN NOT job.last THEN token END,
    unclosed = unclosed - job.closing, pending = job.pending OR job.status = 'running',
    due = least(job.due::float8, CASE WHEN sent <> job.seen THEN job.time END),
    due_for = CASE WHEN sent = job.seen THEN job.due_for ELSE '' END
WHERE number = job.number AND fence = job.fence AND token = job.token
AND records = job.before AND serial = job.serial - 1
"""

# Takes leases and appends to sessions, any number of them in one commit. Each job gets an answer,
# which is null if it changed nothing. The arguments after `texts` belong to a job that comes alone.
# Only a procedure can choose its own isolation, and the server keeps its plans behind a pooler too.
WRITE = f"""
CREATE PROCEDURE retinue.write(
    INOUT answers text, jobs json, several boolean, machine text, texts bytea,
    ends bigint[] = NULL, rewritten bytea[] = NULL,
    locks bigint[] = NULL, owners text[] = NULL, digests bytea[] = NULL, keys bytea[] = NULL,
    checks boolean[] = NULL, olds bytea[] = NULL, writes boolean[] = NULL, news bytea[] = NULL
) LANGUAGE plpgsql AS $body$
DECLARE
    job record;
    answer json;
    answered json[] := ARRAY[]::json[];
    setting text;
    taken retinue.sessions;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    setting := {DURABLE};
    IF several THEN  -- A row that is locked must not hold up the other jobs.
        setting := set_config('lock_timeout', '100ms', true);
    END IF;
    FOR job IN SELECT * FROM json_to_recordset(jobs) AS (
        app text, id text, uid text, token bigint, dead bigint, pid bigint,
        number bigint, fence bigint, serial bigint, before bigint, after bigint,
        status text, run text, time float8, seen bigint, due float8, due_for text, last boolean,
        start integer, size integer, closing integer, pending boolean,
        runs text[], usage json, closed text[], outcomes text[], terms text[], reindex boolean
    ) LOOP
        IF job.number IS NULL THEN
            setting := set_config('extra_float_digits', '3', true);
            UPDATE retinue.sessions SET token = job.token, renewed = now(), system = machine,
                address = inet_client_addr(), pid = job.pid,
                fence = fence + (token IS DISTINCT FROM job.token)::int,
                cancelled = cancelled AND token IS NOT DISTINCT FROM job.token
            WHERE app_name = job.app AND id = job.id AND uid = job.uid
            AND (token IS NULL OR token IN (job.token, job.dead) OR {AGE} >= {EXPIRE})
            RETURNING * INTO taken;
            -- A statement of its own sees the keys that the last holder published as it left.
            SELECT json_build_array(
                {HEADER}, number, fence, records, serial, sent, unclosed, EXISTS (
                    SELECT FROM retinue.shared AS keys
                    WHERE keys.app_name = taken.app_name AND keys.user_id IN ('', taken.user_id)
                )
            ) INTO answer FROM (SELECT taken.*) AS session WHERE number IS NOT NULL;
            answered := array_append(answered, answer);
            CONTINUE;
        END IF;
        IF locks IS NOT NULL THEN
            PERFORM FROM retinue.sessions
            WHERE number = job.number AND fence = job.fence AND token = job.token
            AND records = job.before AND serial = job.serial - 1 FOR UPDATE;
            IF FOUND THEN
                IF NOT retinue.publish(
                    job.app, locks, owners, digests, keys, checks, olds, writes, news
                ) THEN
                    UPDATE retinue.sessions SET serial = job.serial, refused = true
                    WHERE number = job.number;
                END IF;
            END IF;
        END IF;
        {APPEND}
        RETURNING to_json(sent) INTO answer;
        answered := array_append(answered, answer);
        CONTINUE WHEN answer IS NULL;
        IF job.after > job.before THEN
            INSERT INTO retinue.batches
            VALUES (job.number, job.after, substr(texts, job.start, job.size));
        END IF;
        IF job.runs IS NOT NULL THEN
            INSERT INTO retinue.runs SELECT job.number, unnest(job.runs) ON CONFLICT DO NOTHING;
        END IF;
        IF job.usage IS NOT NULL THEN
            INSERT INTO retinue.usage
            SELECT * FROM json_populate_recordset(NULL::retinue.usage, job.usage);
        END IF;
        {search.ADD_TERMS.strip()}
        IF job.closed IS NOT NULL THEN
            UPDATE retinue.inbox SET data = '', outcome = given.outcome
            FROM unnest(job.closed, job.outcomes) AS given (id, outcome)
            WHERE session = job.number AND inbox.id = given.id;
        END IF;
        IF ends IS NOT NULL THEN
            UPDATE retinue.batches SET lines = given.lines
            FROM unnest(ends, rewritten) AS given (records, lines)
            WHERE session = job.number AND batches.records = given.records;
        END IF;
    END LOOP;
    answers := to_json(answered);
END $body$
"""

JOURNALS = """
SELECT number, app_name, user_id,
    ARRAY(SELECT lines FROM retinue.batches WHERE session = number ORDER BY batches.records)
FROM retinue.sessions WHERE number > %s ORDER BY number LIMIT 20
"""


async def is_current(db: Connection, location: str) -> bool:
    """Whether the tables are there, in today's format. Raises if they are newer, or not ours."""
    try:
        found = await db.execute("SELECT max(version) FROM retinue.format")
    except errors.UndefinedTable:
        return False
    ((version,),) = await found.fetchall()
    if type(version) is not int:
        raise foreign(location)
    if version > FORMAT:
        raise newer_format(location, version)
    return version == FORMAT


async def upgrade(db: Connection, location: str) -> None:
    """Make or upgrade the tables in one transaction, unless another connection just has."""
    async with db.transaction(), db.cursor() as cursor:
        await db.execute(ALONE)
        await db.execute(FORMAT_1)
        if await is_current(db, location):
            return
        await db.execute(FORMAT_2)
        await db.execute(WRITE)
        ((total,),) = await (await db.execute("SELECT count(*) FROM retinue.sessions")).fetchall()
        backfill, number = Backfill(location, total), 0
        while page := await (await db.execute(JOURNALS, [number], binary=True)).fetchall():
            run_rows, usage_rows, term_rows = [], [], []
            for number, app_name, user_id, commits in page:
                # In a thread, since this loop renews the leases of other stores.
                runs, usage, terms = await asyncio.to_thread(backfill.read, user_id, commits)
                run_rows += [(number, run) for run in runs]
                usage_rows += [(app_name, time, *astuple(each)) for time, each in usage]
                term_rows += [(number, list(terms))] if terms else []
            for table, rows in ("runs", run_rows), ("usage", usage_rows), ("terms", term_rows):
                async with cursor.copy(f"COPY retinue.{table} FROM STDIN") as copy:
                    for row in rows:
                        await copy.write_row(row)
    backfill.finish()


def foreign(location: str) -> StoreError:
    return StoreError(
        f"The schema `retinue` in {location} does not hold Retinue's tables. Another program made "
        "it, or a table was dropped. Nothing was changed. Use another database, or restore it."
    )
