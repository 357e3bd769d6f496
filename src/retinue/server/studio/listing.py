"""A user's sessions, newest first, each named by its first message."""

from __future__ import annotations

import heapq
from contextlib import suppress
from typing import Any, NamedTuple

from retinue.kernel import SessionError, StoreError, digest
from retinue.server.service import RunService
from retinue.sessions import Header
from retinue.sessions.service import UNFINISHED

TITLE = 120  # Characters.
KEPT = 20_000  # First runs in the cache.


class FirstRun(NamedTuple):
    """How a session began. A fork has the `origin` of the session that it copies."""

    title: str = ""
    agent: str = ""
    origin: str = ""


class Listing:
    """The page polls the list, so first runs, which are fixed once over, are cached."""

    def __init__(self, service: RunService) -> None:
        self._service = service
        # By uid. With a header, an entry holds only while the session has that header.
        self._first_runs: dict[str, tuple[FirstRun, Header | None]] = {}

    async def latest(self, user: str, limit: int, query: str) -> dict[str, Any]:
        service = self._service
        headers = await service.sessions.list_sessions(app_name=service.app_name, user_id=user)
        newest = heapq.nlargest(limit, headers, key=lambda h: (h.last_update_time, h.uid))
        first_runs = {header.uid: await self.first_run(header) for header in newest}
        eldest = {first_runs[uid].origin: uid for uid in sorted(first_runs, reverse=True)}
        sessions = [
            {
                "id": header.id,
                "status": header.status,
                "updated": header.last_update_time,
                "fork": bool(first.origin) and eldest[first.origin] != header.uid,
                **first._asdict(),
            }
            for header, first in zip(newest, first_runs.values(), strict=True)
        ]
        waiting = sum(header.status == "paused" for header in headers)
        return {"sessions": sessions, "more": len(headers) > limit, "waiting": waiting}

    async def first_run(self, header: Header) -> FirstRun:
        first, read_at = self._first_runs.get(header.uid, (FirstRun(), header))
        if header.status == "new" or (first.origin and read_at in (None, header)):
            return first
        if len(self._first_runs) >= KEPT:
            self._first_runs.clear()
        with suppress(StoreError, SessionError):  # A damaged session must not hide the others.
            log = await self._service.sessions.read(header)
            start = log.start_of(0)
            message = log.run(0).message if start.held else start.message
            first = FirstRun(message[:TITLE], start.agent, digest([start.run_id, start.time]))
            # Until the first run is over, a guard may replace its message.
            is_open = len(log) == 1 and header.status in (*UNFINISHED, "crashed")
            self._first_runs[header.uid] = first, header if is_open else None
        return first
