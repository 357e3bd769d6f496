"""Sessions in a PostgreSQL database, which any number of machines may share."""

from retinue._util.extras import needs_extra

with needs_extra("postgres", "A postgresql:// store"):
    from retinue.sessions.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
