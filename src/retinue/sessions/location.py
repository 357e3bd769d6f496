"""Choosing a store from what the user gave: a path, a URL or a `Store`."""

from __future__ import annotations

import os
import re

from retinue.kernel import (
    UsageError,
)
from retinue.sessions.memory import MemoryStore
from retinue.sessions.store import (
    Store,
)

# No file has such a path.
REMOTE = re.compile(r"^([A-Za-z][\w+.-]+):/|\w\w://|(?i:\bpassword\s*=)")


def open_store(store: Store | str | os.PathLike[str] | None) -> Store:
    if store is None:
        return MemoryStore()
    if isinstance(store, Store):
        return store
    # A URL may hold a password, so no more than its scheme is shown.
    if not isinstance(store, str | os.PathLike) or not os.fspath(store):
        shown = repr(store) if isinstance(store, str | int) else f"A {type(store).__name__}"
        raise UsageError(
            f"{shown} is no place for sessions. Give a postgresql:// URL, the path of a SQLite "
            "file, a SessionService, or None for memory."
        )
    if re.match(r"(?i)postgres(ql)?:/", os.fspath(store)):
        from retinue.sessions.postgres import PostgresStore

        return PostgresStore(os.fspath(store))
    if remote := REMOTE.search(os.fspath(store)):
        kind = f"{remote[1]}:// URLs" if remote[1] else "a connection string of this form"
        raise UsageError(
            f"There is no store for {kind}. Give a URL that starts with postgresql://, or for "
            "SQLite a plain path: 'desk.db'."
        )
    if os.fspath(store) == ":memory:":
        return MemoryStore()
    from retinue.sessions.sqlite import SqliteStore

    return SqliteStore(store)
