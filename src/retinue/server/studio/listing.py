"""A user's sessions, newest first, each named by its first message."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from retinue.kernel import SessionError, StoreError, digest
from retinue.pool.stored import ROOM
from retinue.server.reading import Recent
from retinue.server.service import RunService
from retinue.sessions import Header
from retinue.sessions.service import UNFINISHED
from retinue.sessions.tasks import parent_of, ticket_of

TITLE = 120  # Characters.
MAX_COUNTED = 100  # Sessions that await a decision.
KEPT = 20_000  # Entries in each cache.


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
        self._first_runs = Recent[tuple[FirstRun, Header | None]](KEPT)
        self._waiting = Recent[tuple[int, int]](KEPT)  # By user: a list's hash, and the count.

    async def latest(self, user: str, limit: int, **search: Any) -> dict[str, Any]:
        """Its cost grows with `limit` alone. `search` narrows it as it does `list_sessions`."""
        service = self._service
        select = partial(service.sessions.list_sessions, app_name=service.app_name, user_id=user)
        headers = await select(newest_first=True, limit=limit + 1, **search)
        newest = [header for header in headers[:limit] if not parent_of(header.id)]
        first_runs = {header.uid: await self.first_run(header) for header in newest}
        eldest = {first_runs[uid].origin: uid for uid in sorted(first_runs, reverse=True)}
        sessions = [
            {
                "id": header.id,
                "room": header.id.removeprefix(ROOM) if self._is_room(header) else None,
                "status": header.status,
                "updated": header.last_update_time,
                "fork": bool(first.origin) and eldest[first.origin] != header.uid,
                **first._asdict(),
            }
            for header, first in zip(newest, first_runs.values(), strict=True)
        ]
        # A session that pauses or goes on becomes the newest, so an idle tab need not count again.
        stamp = hash(tuple(headers))
        counted_at, waiting = self._waiting.get(user, (None, 0))
        if search or counted_at != stamp:
            waiting = len(await select(status="paused", limit=MAX_COUNTED))
            self._waiting[user] = stamp, waiting
        return {"sessions": sessions, "more": len(headers) > limit, "waiting": waiting}

    def _is_room(self, header: Header) -> bool:
        return self._service.roots.pool is not None and header.id.startswith(ROOM)

    async def tasks(self, header: Header) -> list[dict[str, str]]:
        names = {"app_name": header.app_name, "user_id": header.user_id, "session_id": header.id}
        return [
            {
                "id": task.id,
                "status": "queued" if task.status == "new" else task.status,
                "title": (await self.first_run(task)).title,
            }
            for task in await self._service.sessions.list_tasks(**names)
        ]

    async def first_run(self, header: Header) -> FirstRun:
        first, read_at = self._first_runs.get(header.uid, (FirstRun(), header))
        if self._is_room(header):
            return FirstRun(header.id.removeprefix(ROOM), "room")
        if pooled := self._service.roots.pooled(header.id):
            return FirstRun(pooled.id, pooled.template_id, header.uid)
        if header.status == "new" or (first.origin and read_at in (None, header)):
            return first
        with suppress(StoreError, SessionError):  # A damaged session must not hide the others.
            log = await self._service.sessions.read(header)
            start = log.start_of(0)
            message = log.run(0).message if start.held else start.message
            if ticket := ticket_of(start):
                message = ticket.tool
            first = FirstRun(message[:TITLE], start.agent, digest([start.run_id, start.time]))
            # Until the first run is over, a guard may replace its message.
            is_open = len(log) == 1 and header.status in (*UNFINISHED, "crashed")
            self._first_runs[header.uid] = first, header if is_open else None
        return first
