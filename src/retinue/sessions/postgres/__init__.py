"""Sessions in a PostgreSQL database, which any number of machines may share."""

from retinue.kernel import UsageError

try:
    import psycopg  # noqa: F401
except ImportError as error:
    raise UsageError(
        "A postgresql:// store needs the postgres extra, which is not installed. "
        "In Retinue's checkout, run: pip install '.[postgres]'"
    ) from error

from retinue.sessions.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
