"""The database file: its tables, opening it, and saying what is wrong with it."""

from __future__ import annotations

import os
import sqlite3
import threading
from contextlib import closing, suppress
from pathlib import Path

from retinue.kernel import FORMAT, StoreError

APPLICATION_ID = int.from_bytes(b"Rtnu")
SETTLED = ("new", "ok", "cancelled")
UNSETTLED = f"status NOT IN {SETTLED}"

SCHEMA = f"""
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
CREATE INDEX sessions_unsettled ON sessions (app_name, id) WHERE {UNSETTLED};
CREATE TABLE batches (
    place INTEGER PRIMARY KEY,
    checksum INTEGER NOT NULL,
    lines TEXT NOT NULL
);
CREATE TABLE shared (
    app_name TEXT NOT NULL,
    user_id TEXT NOT NULL,
    key TEXT NOT NULL,
    checksum INTEGER NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (app_name, user_id, key)
) WITHOUT ROWID;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT}
"""

SETTINGS = """
PRAGMA synchronous = NORMAL;
PRAGMA fullfsync = ON;  -- On macOS a plain fsync stops at the drive's cache.
PRAGMA secure_delete = ON;
PRAGMA journal_size_limit = 8388608;
"""

# Closing any descriptor of a file drops every POSIX lock that the process has on it. So only
# SQLite opens a file that exists, and no connection is made while one is being created.
_creating = threading.Lock()


def connect(path: str) -> sqlite3.Connection:
    """Open the store at `path`, making it if the file is missing or empty."""
    with _creating, suppress(FileExistsError):
        # SQLite gives the -wal and -shm files the mode of this one.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    if not os.path.isfile(path) or os.path.getsize(path) == 1:  # SQLite takes one byte for none.
        raise _no_database(path)
    uri = Path(path).as_uri()
    # A first look that cannot write: an ordinary connection would recover or checkpoint another
    # program's file. It takes no lock either, so what it fails to read is left to the second.
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"{uri}?mode=ro&immutable=1", uri=True)) as look,
    ):
        _check(look, path)
    db = sqlite3.connect(
        f"{uri}?mode=rw", uri=True, timeout=0.02, isolation_level=None, check_same_thread=False
    )
    try:
        db.executescript(SETTINGS)
        if not _check(db, path):
            _create(db, path)
        if db.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
            raise StoreError(
                f"SQLite cannot keep a write-ahead log for {path}. It is probably on a network "
                "drive. Move it to a local disk."
            )
    except BaseException:
        db.close()
        raise
    return db


def _create(db: sqlite3.Connection, path: str) -> None:
    # Before the switch to WAL, so that the application id is in the file itself from the start.
    db.execute("BEGIN IMMEDIATE")
    if db.execute("SELECT 1 FROM sqlite_master").fetchone():
        _check(db, path)  # Another process came first.
    else:
        for statement in SCHEMA.split(";"):
            db.execute(statement)
    db.execute("COMMIT")


def _check(db: sqlite3.Connection, path: str) -> bool:
    """Whether the store has been made. Raises if the file is anything but that or empty."""
    if db.execute("PRAGMA page_count").fetchone() == (0,):
        return False
    if db.execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
        raise StoreError(
            f"{path} is a SQLite database, but not one of Retinue's. It probably belongs to "
            "another program, and was not changed. Give sessions a file of their own."
        )
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT:
        raise StoreError(
            f"{path} has format {version}, and this version of Retinue reads up to {FORMAT}. "
            "A newer version wrote it, and it was not changed. Upgrade Retinue."
        )
    return True


def empty_log(db: sqlite3.Connection) -> None:
    """Fold the write-ahead log into the file and cut it to nothing: it holds old pages."""
    if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        error = sqlite3.OperationalError("database is locked")
        error.sqlite_errorcode = sqlite3.SQLITE_BUSY
        raise error


def is_busy(error: Exception) -> bool:
    return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def explain(error: Exception, path: str) -> StoreError:
    """`error` as a fact, its likely cause and the fix."""
    if isinstance(error, StoreError):
        return error
    code = _code(error)
    if code == sqlite3.SQLITE_NOTADB:
        explained = _no_database(path)
    else:
        fact = error.strerror if isinstance(error, OSError) else error
        explained = StoreError(f"{path} could not be used: {fact}. {_advice(error, code, path)}")
    explained.__cause__ = error
    return explained


def _advice(error: Exception, code: int, path: str) -> str:
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        return f"There is no folder {folder}. Create it, or correct the path."
    if is_busy(error):
        return (
            "Another process has kept a transaction open, perhaps a SQLite shell or a process "
            "that is suspended. End it or let it go on, then try again."
        )
    if code == sqlite3.SQLITE_TOOBIG:
        return "One session cannot pass 1 GB. Keep large values in files, and store their paths."
    if not os.access(folder, os.W_OK) or (
        os.path.exists(path) and not os.access(path, os.R_OK | os.W_OK)
    ):
        return (
            "The file or its folder is read-only for this user, and SQLite must write to both. "
            "Change their permissions, or choose another folder."
        )
    if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
        return (
            "The disk is probably full, or a quota is used up. What was stored is intact. "
            "Free some space, then resume the run."
        )
    if isinstance(error, OSError) or code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
        return "Check the path, the free space, and the owner of any -wal and -shm files beside it."
    return "The file is probably damaged. Nothing was changed. Restore it from a backup."


def _no_database(path: str) -> StoreError:
    if os.path.isdir(path):
        example = os.path.join(path, "sessions.db")
        return StoreError(f"{path} is a folder, not a database. Name a file, such as {example}.")
    return StoreError(
        f"{path} is not a SQLite database, and was not changed. The path probably names another "
        "file. Correct it, or if this is an exported session, import it."
    )


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
