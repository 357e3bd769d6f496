"""The refunds that the shop has paid, in the SQLite file that DESK_LEDGER names."""

import os
import sqlite3
from contextlib import closing

SCHEMA = "CREATE TABLE IF NOT EXISTS refunds (number TEXT PRIMARY KEY, dollars INTEGER)"


def path() -> str:
    return os.environ.get("DESK_LEDGER") or "ledger.db"


def pay(order: str, dollars: int) -> None:
    """An order has one row at most, so two approved requests for one refund pay it once."""
    with closing(sqlite3.connect(path())) as db, db:
        db.execute(SCHEMA)
        db.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?)", (order, dollars))


def payments() -> dict[str, int]:
    """The dollars paid back, by order."""
    if not os.path.exists(path()):
        return {}
    with closing(sqlite3.connect(path())) as db:
        db.execute(SCHEMA)
        return dict(db.execute("SELECT number, dollars FROM refunds"))
