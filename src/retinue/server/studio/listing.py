"""A user's sessions, newest first, each named by its first message."""

from __future__ import annotations

import heapq
from typing import Any, NamedTuple

from retinue.kernel import RunStart, StoreError, digest
from retinue.server.hub import Hub
from retinue.sessions import Header
from retinue.sessions.reading import Reading

TITLE = 120  # Characters.
KEPT = 20_000  # Openings.


class Opening(NamedTuple):
    """How a session began. A fork has the `origin` of the session that it copies."""

    title: str = ""
    agent: str = ""
    origin: str = ""


class Listing:
    """The page polls it, so it keeps each opening, which never changes, and reads only headers."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._openings: dict[str, Opening] = {}  # By uid.

    async def latest(self, user: str, limit: int) -> dict[str, Any]:
        hub = self._hub
        headers = await hub.session_service.list_sessions(app_name=hub.app_name, user_id=user)
        newest = heapq.nlargest(limit, headers, key=lambda h: (h.last_update_time, h.uid))
        openings = {header.uid: await self._opening(header) for header in newest}
        eldest = {openings[uid].origin: uid for uid in sorted(openings, reverse=True)}
        sessions = [
            {
                "id": header.id,
                "status": header.status,
                "updated": header.last_update_time,
                "fork": bool(opening.origin) and eldest[opening.origin] != header.uid,
                **opening._asdict(),
            }
            for header, opening in zip(newest, openings.values(), strict=True)
        ]
        waiting = sum(header.status == "paused" for header in headers)
        return {"sessions": sessions, "more": len(headers) > limit, "waiting": waiting}

    async def _opening(self, header: Header) -> Opening:
        if header.status == "new":
            return Opening()
        if header.uid not in self._openings:
            if len(self._openings) >= KEPT:
                self._openings.clear()
            self._openings[header.uid] = await self._read(header)
        return self._openings.get(header.uid, Opening())

    async def _read(self, header: Header) -> Opening:
        store = self._hub.session_service.store
        rows = await store.rows(header) or ()
        try:  # Only a seed can come before the first run.
            first = await Reading(header.uid, encoded=not store.in_process).read(
                rows[:2], header.id
            )
        except StoreError:  # One damaged session must not hide the others.
            return Opening()
        for record in first:
            if isinstance(record, RunStart):
                return Opening(
                    record.message[:TITLE], record.agent, digest([record.run_id, record.time])
                )
        return Opening()
