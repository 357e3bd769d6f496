"""SQLite's WAL-reset bug, provoked for real on the versions that have it."""

import sqlite3
import threading
import time
from contextlib import ExitStack, closing, suppress

import pytest

from retinue.sessions.sqlite import file

TABLES = """
PRAGMA journal_mode = WAL;
CREATE TABLE ballast (data);
CREATE TABLE commits (data);
WITH RECURSIVE counted (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < 20000)
INSERT INTO ballast SELECT zeroblob(3900) FROM counted;
"""


def loses_commits(path, checkpoint):
    """A checkpoint that finds the log changed first unmaps the file, which widens the race."""

    def connect():
        db = sqlite3.connect(path, isolation_level=None, timeout=60, check_same_thread=False)
        db.executescript("PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = 0")
        return stack.enter_context(closing(db))

    def write(delay):
        time.sleep(delay)
        for _ in range(50):
            writer.execute("INSERT INTO commits VALUES (randomblob(3000))")

    with ExitStack() as stack:
        mapped, writer = connect(), connect()
        writer.executescript(TABLES)
        mapped.execute("PRAGMA busy_timeout = 20")
        mapped.execute("PRAGMA mmap_size = 1000000000")
        try:
            for turn in range(20):
                writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                mapped.execute("SELECT sum(length(data)) FROM ballast").fetchall()
                writer.execute("UPDATE ballast SET data = randomblob(3900) WHERE rowid <= 20")
                writer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
                rival = threading.Thread(target=write, args=[turn % 5 / 10_000])
                rival.start()
                with suppress(sqlite3.OperationalError):  # The rival has the write lock.
                    checkpoint(mapped, str(path))
                rival.join()
                writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                (found,) = connect().execute("SELECT count(hex(data)) FROM commits").fetchone()
                if found != 50 * (turn + 1):
                    return True
        except sqlite3.DatabaseError:
            return True
    return False


@pytest.mark.slow
def test_the_race_that_ruins_a_plain_checkpoint_spares_the_stores(tmp_path):
    def plain(db, path):
        db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    assert not loses_commits(tmp_path / "folded.db", file._checkpoint)
    assert not loses_commits(tmp_path / "emptied.db", file._empty_log)
    if not loses_commits(tmp_path / "plain.db", plain):
        pytest.xfail("This SQLite is fixed, or the race did not happen, so that proved nothing.")
