"""Reading a long session again, at the cost of its latest runs."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from retinue.kernel import SessionLog
from retinue.sessions.store import Header, Store

MIN_RUNS = 4  # A shorter session is read whole.
MAX_SESSIONS = 256
MAX_BYTES = 32 << 20  # Of rows. The session that was read last is kept whatever its size.
RECORD_BYTES = 256  # What a row counts for in a store that encodes nothing.


class LogCache:
    """Every read asks the store, so none is stale, whichever process has written.

    Only the rows of a session's latest run are ever rewritten. A read fetches those again, with
    the run before them, which differs only if a backup has been restored.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._logs: dict[str, tuple[SessionLog, int]] = {}  # By uid, each with its size.
        self._size = 0
        self._lock = threading.Lock()

    async def read(self, header: Header) -> SessionLog | None:
        """The session as it stands, for the caller to keep, or None if it is gone."""
        known, size = self._logs.get(header.uid, (None, 0))
        if known:
            start = known.span(-2).start
            rows = await self.store.rows(header, start)
            if rows and (log := known.updated(start, rows)):
                self._keep(header, log, size - _size(known.rows[start:]) + _size(rows))
                return log
            self.forget(header)
        if (rows := await self.store.rows(header)) is None:
            return None
        if len(log := SessionLog(rows, header.id)) >= MIN_RUNS:
            self._keep(header, log, _size(rows))
        return log

    def forget(self, header: Header) -> None:
        with self._lock:
            self._drop(header.uid)

    def _keep(self, header: Header, log: SessionLog, size: int) -> None:
        with self._lock:
            self._drop(header.uid)
            while self._logs and (self._size + size > MAX_BYTES or len(self._logs) >= MAX_SESSIONS):
                self._drop(next(iter(self._logs)))
            self._logs[header.uid] = log.copy(), size
            self._size += size

    def _drop(self, uid: str) -> None:
        self._size -= self._logs.pop(uid, (None, 0))[1]


def _size(rows: Sequence[Any]) -> int:
    return sum(len(row) if isinstance(row, bytes) else RECORD_BYTES for row in rows)
