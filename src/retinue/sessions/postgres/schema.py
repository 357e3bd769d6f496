"""The database: its tables, connecting to it, and saying what is wrong with it."""

from __future__ import annotations

import asyncio
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg import errors

from retinue.kernel import FORMAT, StoreError
from retinue.sessions.postgres.url import Address

Connection = psycopg.AsyncConnection[tuple[Any, ...]]

SETTLED = ("new", "ok", "cancelled")
UNSETTLED = f"status NOT IN {SETTLED}"
# Three names of the greatest length would not fit in an entry of an index. It comes first
# there, or a planner with no statistics might read that whole index to find one id.
USER = "left(user_id, 64)"

# One statement, so a process that is suspended halfway through leaves nothing locked.
SCHEMA = f"""
DO $$ BEGIN
PERFORM pg_advisory_xact_lock({int.from_bytes(b"Rtnu")});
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
CREATE INDEX sessions_unsettled ON retinue.sessions (app_name, id) WHERE {UNSETTLED};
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

# Unlike a statement, `publish` reads afresh once it has its locks, which cover absent keys too.
UPGRADE = f"""
DO $$ BEGIN
PERFORM pg_advisory_xact_lock({int.from_bytes(b"Rtnu")});
IF (SELECT max(version) FROM retinue.format) > 1 THEN
    RETURN;
END IF;
ALTER TABLE retinue.sessions
    ADD serial bigint NOT NULL DEFAULT 0, ADD refused boolean NOT NULL DEFAULT false;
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
UPDATE retinue.format SET version = 2;
END $$
"""

# The statements count on both, whatever the database's own defaults are.
SETTINGS = """
SET default_transaction_isolation = 'read committed';
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off'
"""
VERSION = "SELECT max(version) FROM retinue.format"

# A refused connection has words, and no code.
FULL = re.compile("too many c|connection slots")
NOT_NOW = re.compile(f"the database system is|{FULL.pattern}")


async def connect(address: Address) -> Connection:
    """A connection on which each statement commits. It makes the tables if there are none."""
    db = await Connection.connect(autocommit=True, **address.parameters)
    try:
        with answering(db, 20.0):
            await _prepare(db, address.location)
    except BaseException:
        await db.close()
        raise
    return db


async def _prepare(db: Connection, location: str) -> None:
    if (encoding := db.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
        raise StoreError(
            f"{location} has the encoding {encoding}, which cannot hold every name. "
            "Use a database made with: createdb --encoding UTF8 --template template0"
        )
    await db.execute(SETTINGS)
    try:
        found = await db.execute(VERSION)
    except errors.UndefinedTable:
        await db.execute(SCHEMA)
        found = await db.execute(VERSION)
    ((version,),) = await found.fetchall()
    if type(version) is not int:
        raise _foreign(location)
    if version == 1:
        await db.execute(UPGRADE)
    if version > max(FORMAT, 2):
        raise StoreError(
            f"{location} has format {version}, and this version of Retinue reads up to {FORMAT}. "
            "A newer one wrote it. Upgrade Retinue."
        )


@contextmanager
def answering(db: Connection, seconds: float) -> Iterator[None]:
    """Break the connection if the block lasts too long. A cancellation would wait on the server."""

    def sever() -> None:
        with suppress(OSError, psycopg.Error):
            borrowed = socket.socket(fileno=db.fileno())
            try:
                borrowed.shutdown(socket.SHUT_RDWR)
            finally:
                borrowed.detach()

    timer = asyncio.get_running_loop().call_later(seconds, sever)
    try:
        yield
    finally:
        timer.cancel()


def is_standby(error: Exception) -> bool:
    return isinstance(error, errors.ReadOnlySqlTransaction)


def may_pass(error: Exception, *, reached: bool) -> bool:
    """Whether to try again. A server that was never `reached` more likely has a wrong URL."""
    if not isinstance(error, psycopg.Error):
        return False
    if error.sqlstate is None:
        broken = isinstance(error, psycopg.OperationalError)
        return broken and (reached or bool(NOT_NOW.search(str(error))))
    # A lost connection, a deadlock, a shutdown, a lock's timeout, or a primary that stepped down.
    passing = error.sqlstate.startswith(("08", "40", "57P", "55P03"))
    return passing or (reached and is_standby(error))


def explain(error: Exception, location: str, *, reached: bool) -> StoreError:
    if isinstance(error, StoreError):
        return error
    # Later lines may quote the data.
    fact = " ".join(str(error).partition("\n")[0].split()).rstrip(".")[:400] or repr(error)
    fact = fact.removeprefix("connection failed: ")
    if isinstance(error, errors.DuplicateTable | errors.UndefinedTable | errors.UndefinedColumn):
        return _foreign(location)
    if isinstance(error, errors.InsufficientPrivilege):
        fix = (
            "Let the role create a schema (GRANT CREATE ON DATABASE), or give it the schema "
            "`retinue` and the tables in it."
        )
    elif is_standby(error):
        fix = "It is probably a standby. Give the URL of the primary."
    elif isinstance(error, errors.DiskFull):
        fix = "Nothing stored was lost. Make room, then resume the run."
    elif not isinstance(error, psycopg.OperationalError) or not (
        error.sqlstate is None or may_pass(error, reached=reached)
    ):
        fix = "The server's log may say more."
    elif reached:
        fix = "The server is down, full or out of reach. Once it is back, resume the run."
    else:
        fix = "Check that the server runs, and the URL's host, port, database, user and password."
    return StoreError(f"{location} cannot be used: {fact}. {fix}")


def _foreign(location: str) -> StoreError:
    return StoreError(
        f"The schema `retinue` in {location} does not hold Retinue's tables. Another program made "
        "it, or a table was dropped. Nothing was changed. Use another database, or restore it."
    )
