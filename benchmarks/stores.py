"""Throwaway databases, on SQLite and on a PostgreSQL server of our own."""

import sys
import tempfile
from contextlib import ExitStack, contextmanager
from itertools import count

from tests.postgres.server import MISSING, Postgres

CHOICES = "sqlite", "postgres"


@contextmanager
def databases(only=None, **settings):
    """For each store's name, a function that gives a new database. `settings` are PostgreSQL's."""
    if MISSING and only == "postgres":
        sys.exit(MISSING)
    if MISSING and not only:
        print(f"PostgreSQL is left out. {MISSING}", file=sys.stderr)
    with ExitStack() as stack:
        stores = {}
        if only != "postgres":
            folder, numbers = stack.enter_context(tempfile.TemporaryDirectory()), count()
            stores["SQLite"] = lambda: f"{folder}/{next(numbers)}.db"
        if only != "sqlite" and not MISSING:
            stores["PostgreSQL"] = stack.enter_context(Postgres(**settings)).database
        yield stores
