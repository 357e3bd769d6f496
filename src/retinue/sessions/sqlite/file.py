"""The database file: opening it, watching it, and saying what is wrong with it."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from retinue._util.store_files import StoreFiles, identity
from retinue.kernel import FORMAT, StoreError
from retinue.sessions.sqlite import schema
from retinue.sessions.upgrade import newer_format

PATIENCE = 30.0  # How long to wait for another process's transaction.

MAX_LOG = 16 << 20  # The log is folded into the file at this size, which waits for the disk twice.

SETTINGS = f"""
PRAGMA synchronous = NORMAL;
PRAGMA fullfsync = ON;  -- On macOS a plain fsync stops at the drive's cache.
PRAGMA secure_delete = ON;
PRAGMA wal_autocheckpoint = 0;  -- Only `_checkpoint` is safe beside other writers.
PRAGMA journal_size_limit = {MAX_LOG};  -- So that a larger file means a longer log.
"""

# Closing any descriptor of a file drops every POSIX lock that the process has on it. So only
# SQLite opens a file that exists, and no connection is made while one is being created.
_creating = threading.Lock()


class Database:
    """One connection to the store at `path`, made on demand.

    SQLite goes on writing to a file that was deleted or replaced, and reports success. So `commit`
    looks at the files first, and once one is lost nothing works until `reset`.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._files = StoreFiles(path)
        self._db: sqlite3.Connection | None = None
        self._syncing = False
        self._log_size = 0
        self._folded_at = 0  # The log's size at the latest checkpoint, until the file is cut back.
        self.reset()

    def reset(self) -> None:
        """Accept whatever file is at the path next."""
        self._identity: tuple[int, int] | None = None
        self._lost: str | None = None

    def connect(self, *, sync: bool | None = None) -> sqlite3.Connection:
        if self._db is None and self._identity not in (None, identity(self.path)):
            self._lost = self._lost or self.path
        if self._lost:
            raise _replaced(self._lost)
        if self._db is None:
            self._db = _connect(self.path)
            self._files.opened = {name: identity(name) for name in self._files.names[:3]}
            self._identity = self._files.opened[self.path]
        if sync is not None and sync != self._syncing:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            self._syncing = sync
        return self._db

    def commit(self, db: sqlite3.Connection) -> None:
        log, log_size = self._files.names[1], self._check_files()
        db.commit()
        # If anything but SQLite emptied the log, this commit went behind a header of zeros. The
        # log is the one file on which SQLite takes no lock, so opening it is safe.
        if not log_size or log_size < self._log_size:
            with open(log, "rb") as opened_log:
                if opened_log.read(4) == bytes(4):
                    raise self._lose(log)
        self._log_size = log_size

    def fold_long_log(self) -> None:
        """Checkpoint if the latest commit found the log long. A failure leaves it for later."""
        if self._log_size <= MAX_LOG:
            self._folded_at = 0
        # While a reader keeps the log from starting over, trying after each commit would be slow.
        elif self._db is not None and self._log_size > self._folded_at + MAX_LOG // 16:
            with suppress(sqlite3.Error, StoreError):
                self._check_files()
                _checkpoint(self._db, self.path)
                self._folded_at = self._log_size

    def empty_log(self, db: sqlite3.Connection) -> bool:
        self._check_files()
        return _empty_log(db, self.path)

    def disconnect(self) -> None:
        """The last connection to close folds the log into the file, even a log with no name."""
        db, self._db, self._syncing = self._db, None, False
        if db is not None:
            with suppress(sqlite3.Error):
                db.close()
        self._files.opened = {}

    def _check_files(self) -> int:
        """The size of the log. Raises unless the files at the path are those that are open."""
        log, log_size = self._files.names[1], 0
        for name, opened in self._files.opened.items():
            try:
                found = os.stat(name)
            except OSError:
                raise self._lose(name) from None
            if (found.st_dev, found.st_ino) != opened:
                raise self._lose(name)
            if name is log:
                log_size = found.st_size
        return log_size

    def _lose(self, name: str) -> StoreError:
        self._lost = name
        return _replaced(name)


def _connect(path: str) -> sqlite3.Connection:
    """Open the store at `path`, making it if the file is missing or empty."""
    with _creating, suppress(FileExistsError):
        # SQLite gives the -wal and -shm files the mode of this one.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    if not os.path.isfile(path) or os.path.getsize(path) == 1:  # SQLite takes one byte for none.
        raise _no_database(path)
    uri = Path(path).as_uri()
    # A first look that cannot write: an ordinary connection would recover or checkpoint another
    # program's file. The look takes no lock, so what it fails to read is left to the next.
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"{uri}?mode=ro&immutable=1", uri=True)) as look,
    ):
        _check(look, path)
    db = _open(path)
    try:
        db.executescript(SETTINGS)
        if not _check(db, path):
            _create(db, path)
        if db.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
            raise StoreError(
                f"SQLite cannot keep a write-ahead log for {path}. It is probably on a network "
                "drive. Move it to a local disk."
            )
        if _check(db, path) < FORMAT:  # This read also makes the -wal and -shm files.
            _upgrade(db, path)
    except BaseException:
        db.close()
        raise
    return db


def _open(path: str) -> sqlite3.Connection:
    uri = f"{Path(path).as_uri()}?mode=rw"
    return sqlite3.connect(
        uri, uri=True, timeout=0.02, isolation_level=None, check_same_thread=False
    )


def _create(db: sqlite3.Connection, path: str) -> None:
    # Before the switch to WAL, so that the application id is in the file itself from the start.
    db.execute("BEGIN IMMEDIATE")
    if db.execute("SELECT 1 FROM sqlite_master").fetchone():
        _check(db, path)  # Another process came first.
    else:
        schema.create(db)
    db.execute("COMMIT")


def _upgrade(db: sqlite3.Connection, path: str) -> None:
    began = time.time()
    while True:
        try:
            db.execute("BEGIN IMMEDIATE")
            break
        except sqlite3.Error as error:
            # Another process's upgrade may take long, but it keeps writing to the log.
            quiet = time.time() - max(began, os.path.getmtime(f"{path}-wal"))
            if not is_busy(error) or quiet > PATIENCE:
                raise
    with db:
        if _check(db, path) == FORMAT:
            return
        backfill = schema.upgrade(db, path)
    _empty_log(db, path)
    backfill.finish()


def _check(db: sqlite3.Connection, path: str) -> int:
    """The store's format, or 0 for an empty file. Raises if the file is anything else."""
    if db.execute("PRAGMA page_count").fetchone() == (0,):
        return 0
    if db.execute("PRAGMA application_id").fetchone() != (schema.APPLICATION_ID,):
        raise StoreError(
            f"{path} is a SQLite database, but not one of Retinue's. It probably belongs to "
            "another program, and was not changed. Give sessions a file of their own."
        )
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT:
        raise newer_format(path, version)
    return int(version)


def _checkpoint(db: sqlite3.Connection, path: str) -> bool:
    """Copy the log into the file, and say whether readers let all of it be copied.

    Before SQLite 3.51.3, if a writer starts the log over just as a checkpoint begins, new commits
    are marked as copied, and lost (sqlite.org/wal.html, "The WAL-Reset Bug"). A connection cannot
    checkpoint inside a transaction, so a second one holds the write lock meanwhile.
    """
    with closing(_open(path)) as guard:
        guard.execute("BEGIN IMMEDIATE")
        busy, pages, copied = db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
    return not busy and pages == copied


def _empty_log(db: sqlite3.Connection, path: str) -> bool:
    """Fold the write-ahead log into the file and cut it to nothing, unless it is in use."""
    try:
        with closing(_open(path)) as guard:
            if not _checkpoint(db, path):
                return False
            # TRUNCATE wants the write lock for itself, and goes on without it if another has it.
            # A reader closes that race: one that uses the log keeps it from starting over, and one
            # that needs only the file keeps the checkpoint from marking anything as copied.
            guard.execute("BEGIN")
            guard.execute("PRAGMA user_version").fetchall()
            return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
    except sqlite3.Error as error:
        if not is_busy(error):
            raise
        return False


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


def _replaced(name: str) -> StoreError:
    return StoreError(
        f"{name} was deleted, emptied or replaced while in use, so nothing more is stored, and "
        "recent commits may be lost. Either a program removed it, or code in this process opened "
        "the database as a plain file, which drops SQLite's locks. Stop every process that uses "
        "the store, and start them again."
    )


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
