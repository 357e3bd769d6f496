"""The tables: making them, and upgrading those of format 1."""

from __future__ import annotations

from sqlite3 import Connection

from retinue.kernel import FORMAT
from retinue.sessions.commits import CUT_SHORT, NOT_FINAL, PENDING
from retinue.sessions.sqlite import search, tables, writes
from retinue.sessions.store import AT_ONCE
from retinue.sessions.upgrade import Backfill

APPLICATION_ID = int.from_bytes(b"Rtnu")

SESSIONS = f"""
CREATE TABLE sessions (
    number INTEGER PRIMARY KEY,
    app_name TEXT NOT NULL,
    user_id TEXT NOT NULL,
    id TEXT NOT NULL,
    uid TEXT NOT NULL,
    status TEXT NOT NULL,
    run_id TEXT NOT NULL,
    updated REAL NOT NULL,
    records INTEGER NOT NULL,
    fence INTEGER NOT NULL DEFAULT 0,
    token INTEGER,
    system TEXT,
    pid INTEGER,
    renewed REAL,
    cancelled INTEGER NOT NULL DEFAULT 0,
    UNIQUE (app_name, id)
);
CREATE INDEX sessions_by_user ON sessions (app_name, user_id, id);
PRAGMA application_id = {APPLICATION_ID};
"""

FORMAT_2 = f"""
DROP INDEX IF EXISTS sessions_unsettled;
CREATE INDEX sessions_not_final ON sessions (app_name, id) WHERE {NOT_FINAL};
ALTER TABLE sessions ADD pending INTEGER NOT NULL DEFAULT 1;
CREATE INDEX sessions_pending ON sessions (app_name, id) WHERE {PENDING};
ALTER TABLE sessions ADD claim TEXT;
CREATE UNIQUE INDEX sessions_by_claim ON sessions (claim) WHERE claim NOT NULL;
CREATE TABLE slots (slot INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE free_slots (
    size INTEGER NOT NULL,
    slot INTEGER NOT NULL,
    PRIMARY KEY (size, slot)
) WITHOUT ROWID;
CREATE TABLE commits (
    place INTEGER PRIMARY KEY,
    checksum INTEGER NOT NULL,
    slot INTEGER NOT NULL,
    size INTEGER NOT NULL
);
CREATE TABLE shared_keys (
    app_name TEXT NOT NULL,
    user_id TEXT NOT NULL,
    key TEXT NOT NULL,
    checksum INTEGER NOT NULL,
    slot INTEGER NOT NULL,
    size INTEGER NOT NULL,
    PRIMARY KEY (app_name, user_id, key)
) WITHOUT ROWID;
CREATE TABLE runs (
    session INTEGER NOT NULL,
    run TEXT NOT NULL,
    PRIMARY KEY (session, run)
) WITHOUT ROWID;
CREATE INDEX runs_by_key ON runs (run);
CREATE TABLE usage (
    app_name TEXT NOT NULL,
    time REAL NOT NULL,
    user_id TEXT NOT NULL,
    agent TEXT NOT NULL,
    model TEXT NOT NULL,
    requests INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL,
    reasoning_tokens INTEGER NOT NULL,
    known_cost REAL NOT NULL,
    unpriced INTEGER NOT NULL,
    estimated INTEGER NOT NULL
);
ALTER TABLE sessions ADD due REAL;
ALTER TABLE sessions ADD due_for TEXT NOT NULL DEFAULT '';
ALTER TABLE sessions ADD sent INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD unclosed INTEGER NOT NULL DEFAULT 0;
UPDATE sessions SET due = {AT_ONCE} WHERE {CUT_SHORT};
CREATE INDEX sessions_due ON sessions (app_name, due_for, due) WHERE due NOT NULL;
CREATE TABLE inbox (
    session INTEGER NOT NULL,
    id TEXT NOT NULL,
    digest TEXT NOT NULL,
    agent TEXT NOT NULL,
    not_before REAL NOT NULL,
    position INTEGER NOT NULL,
    time REAL NOT NULL,
    closed INTEGER NOT NULL,
    checksum INTEGER NOT NULL,
    slot INTEGER NOT NULL,
    size INTEGER NOT NULL,
    PRIMARY KEY (session, id)
) WITHOUT ROWID;
CREATE INDEX inbox_open ON inbox (session, position) WHERE NOT closed;
ALTER TABLE sessions ADD recency REAL NOT NULL DEFAULT 0;
UPDATE sessions SET recency = updated;
CREATE INDEX sessions_by_recency ON sessions (app_name, user_id, recency);
{search.SCHEMA}
CREATE VIEW batches AS SELECT place, checksum, CAST(substr(data, 1, size) AS TEXT) AS lines
FROM commits LEFT JOIN slots USING (slot);
CREATE VIEW shared AS SELECT app_name, user_id, key, checksum,
CAST(substr(data, 1, size) AS TEXT) AS value FROM shared_keys LEFT JOIN slots USING (slot);
PRAGMA user_version = {FORMAT};
"""

# A process of format 1 that is still running writes to the two views, which were its tables.
FORMAT_2 += "".join(
    f"CREATE TRIGGER no_{verb}_{view} INSTEAD OF {verb} ON {view} BEGIN SELECT RAISE(ABORT, "
    "'it is intact, but has format 2 now. Upgrade Retinue, and restore no backup'); END;\n"
    for view in ("batches", "shared")
    for verb in ("insert", "delete")
)


def create(db: Connection) -> None:
    _run(db, SESSIONS + FORMAT_2)


def upgrade(db: Connection, path: str) -> Backfill:
    """Records keep their bytes and checksums, so what was damaged is still reported."""
    _run(db, "ALTER TABLE batches RENAME TO batches_1;\nALTER TABLE shared RENAME TO shared_1;\n")
    _run(db, FORMAT_2)
    backfill = Backfill(path, db.execute("SELECT count(*) FROM sessions").fetchone()[0])
    sessions = db.execute("SELECT number, app_name, user_id FROM sessions ORDER BY number")
    for number, app_name, user_id in sessions:
        its_rows = f"FROM batches_1 WHERE {tables.places(number)}"
        found = db.execute(f"SELECT place, checksum, CAST(lines AS BLOB) {its_rows}").fetchall()
        db.execute(f"DELETE {its_rows}")  # Now, so that the copies reuse the pages.
        for place, checksum, lines in found:
            writes.add_commit(db, place, checksum, lines)
        runs, usage, terms = backfill.read(user_id, [lines for _, _, lines in found])
        writes.add_runs(db, number, runs)
        search.add_terms(db, number, terms)
        for time, entry in usage:
            writes.add_usage(db, app_name, time, entry)
    shared = db.execute(
        "SELECT app_name, user_id, key, checksum, CAST(value AS BLOB) FROM shared_1"
    )
    for *where, checksum, value in shared:
        writes.add_key(db, where, checksum, value)
    _run(db, "DROP TABLE batches_1;\nDROP TABLE shared_1")
    return backfill


def _run(db: Connection, script: str) -> None:
    for statement in script.split(";\n"):  # `executescript` would end the transaction.
        db.execute(statement)
