"""How both databases keep rows: the lines of each commit, and the count of rows after it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from retinue.kernel import StoreError
from retinue.sessions.store import FINAL, Header

NOT_FINAL = f"status NOT IN {FINAL}"  # A query must spell it as the partial index does.
PENDING = f"{NOT_FINAL} AND pending"  # The column also holds while running, and until a commit.
CUT_SHORT = "status IN ('running', 'interrupted')"  # An upgrade has schedulers look at these.


def to_header(row: Sequence[Any]) -> Header:
    """The header whose fields are the first columns of `row`."""
    return Header(**dict(zip(Header.__struct_fields__, row, strict=False)))


def rows_of(
    header: Header, commits: Iterable[tuple[int, bytes]], start: int, count: int
) -> list[bytes]:
    """The rows from `start` on, of a session that should have `count`."""
    read: list[bytes] = []
    for end, lines in commits:
        rows, wanted = lines.split(b"\n"), end - start - len(read)
        if not 0 < wanted <= len(rows):
            raise damaged(header, f"record {start + len(read) + 1} is missing")
        read += rows[-wanted:]
    if len(read) != max(count - start, 0):
        raise damaged(header, f"it has {start + len(read)} records, and should have {count}")
    return read


def rewritten(lines: bytes, end: int, rewrite: Mapping[int, bytes]) -> bytes:
    rows = lines.split(b"\n")
    return b"\n".join(rewrite.get(n, row) for n, row in enumerate(rows, end - len(rows)))


def damaged(header: Header, fact: str) -> StoreError:
    return StoreError(
        f"Session {header.id!r} is damaged: {fact}. The store was probably edited, or copied while "
        "in use, or the disk is failing. Nothing was changed. Restore the store from a backup, or "
        "the session from an export."
    )
