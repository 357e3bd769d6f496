"""The search index.

The terms that a commit adds lie in a slot, so they are erased as records are. `postings` only says
which sessions are worth a look. SQLite moves its rows, and may leave copies, so a row holds no text
and no more than 20 bits of a term's hash. FTS5 would keep a deleted session's terms until a merge.

A posting is one integer: the session's block, the hash, and the session's place in its block. The
postings of a block are neighbours, so a commit writes few pages, and a search seeks once a block.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from sqlite3 import Connection
from zlib import crc32

import msgspec

from retinue.sessions.sqlite.slots import erase, fill_slot
from retinue.sessions.store import Selection

BLOCK = 16  # Sessions.
HASHES = 2**20
BLOCK_SPAN = BLOCK * HASHES
COMMON = 10_000  # With this many sessions, a term is cheaper to check than to list.
FEW = 500  # Candidates that are cheaper to check than to narrow further.
MAX_LISTED = 4  # The terms of one query whose sessions are listed.

SCHEMA = """
CREATE TABLE terms (
    session INTEGER NOT NULL,
    slot INTEGER NOT NULL,
    PRIMARY KEY (session, slot)
) WITHOUT ROWID;
CREATE TABLE postings (posting INTEGER PRIMARY KEY);
"""

SESSIONS_WITH = f"""
WITH RECURSIVE blocks (start) AS (
    SELECT ?1 UNION ALL SELECT start + {BLOCK_SPAN} FROM blocks
    WHERE start + {BLOCK_SPAN} <= (SELECT max(posting) FROM postings)
)
SELECT json_group_array(posting / {BLOCK_SPAN} * {BLOCK} + posting % {BLOCK}) FROM (
    SELECT posting FROM blocks CROSS JOIN postings
    WHERE posting >= start AND posting < start + {BLOCK} LIMIT {COMMON}
)
"""
IS_POSTED = f"""EXISTS (
    SELECT 1 FROM postings WHERE posting = number / {BLOCK} * {BLOCK_SPAN} + number % {BLOCK} + ?
)"""
HAS_TERMS = """NOT EXISTS (SELECT 1 FROM json_each(?) AS wanted WHERE NOT EXISTS (
    SELECT 1 FROM terms JOIN slots USING (slot)
    WHERE session = number AND instr(data, CAST(' ' || wanted.value || ' ' AS BLOB))
))"""


def add_terms(db: Connection, number: int, terms: Collection[str]) -> None:
    if terms:
        slot = fill_slot(db, f" {' '.join(terms)} ".encode())
        db.execute("INSERT INTO terms VALUES (?, ?)", (number, slot))
        db.execute(
            "INSERT OR IGNORE INTO postings SELECT ? + value FROM json_each(?)",
            (number // BLOCK * BLOCK_SPAN + number % BLOCK, str(sorted(map(_offset, terms)))),
        )


def erase_terms(db: Connection, number: int) -> None:
    erase(db, "terms WHERE session = ?", number)
    start = number // BLOCK * BLOCK_SPAN
    db.execute(
        f"DELETE FROM postings WHERE posting >= ? AND posting < ? AND posting % {BLOCK} = ?",
        (start, start + BLOCK_SPAN, number % BLOCK),
    )


def conditions(db: Connection, selection: Selection) -> list[tuple[str, object]]:
    """What a row of `sessions` must meet, cheapest first. Each condition has one parameter."""
    found: list[tuple[str, object]] = []
    candidates: set[int] | None = None
    for term in sorted(selection.terms, key=len, reverse=True)[:MAX_LISTED]:
        if candidates is None or len(candidates) > FEW:
            (listed,) = db.execute(SESSIONS_WITH, [_offset(term)]).fetchone()
            if len(numbers := msgspec.json.decode(listed)) < COMMON:
                candidates = set(numbers) if candidates is None else candidates & set(numbers)
            else:
                found.append((IS_POSTED, _offset(term)))
    if candidates is not None:
        # The plus keeps the planner on the index that gives the order, so a limit ends the work.
        found.insert(0, ("+number IN (SELECT value FROM json_each(?))", str(list(candidates))))
    if selection.since > -math.inf:
        found.append(("updated >= ?", selection.since))
    if selection.until < math.inf:
        found.append(("updated < ?", selection.until))
    if selection.terms:
        found.append((HAS_TERMS, msgspec.json.encode(list(selection.terms)).decode()))
    return found


def _offset(term: str) -> int:
    """Where the postings of `term` begin in each block."""
    return crc32(term.encode()) % HASHES * BLOCK
