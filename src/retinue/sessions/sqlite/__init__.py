"""Sessions in one SQLite file, which the processes of one machine may share."""

from retinue.sessions.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
