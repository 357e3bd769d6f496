"""Moving the requests that format 1 left waiting for workers into their sessions' inboxes.

Format 1 kept each request as a session of one row in an app of its own, and errors in another.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import msgspec

from retinue.kernel import Decision, Media, SessionError, Value, get_logger
from retinue.sessions import items
from retinue.sessions.items import MessageItem, ResumeItem
from retinue.sessions.service import SessionService
from retinue.sessions.store import Header, Store

REQUESTS = "retinue:requests"
ERRORS = "retinue:errors"
BEGUN = "ok"  # The status of a request whose run has begun.

logger = get_logger("retinue.worker")


class StoredRequest(Value, frozen=True):
    """A message, or with none, a resume."""

    agent: str
    app_name: str
    session_id: str
    message: str | None = None
    state: dict[str, Any] = {}
    media: tuple[Media, ...] = ()
    decisions: dict[str, Decision] = {}
    limits: dict[str, int | float | None] | None = None


async def adopt_requests(service: SessionService) -> None:
    """Any number of processes may do this at once: each sends in order, and ids drop repeats."""
    for app_name in REQUESTS, ERRORS:
        for header in await service.store.headers(app_name):
            try:
                if app_name == REQUESTS:
                    await _send(service.store, header)
            except (SessionError, msgspec.DecodeError) as error:
                logger.error("Request %s stays in the app %r: %s", header.id, REQUESTS, error)
                continue
            with suppress(SessionError):  # Another process is deleting it.
                async with service.locks.lease(header, 0) as lease:
                    await service.store.delete(lease)


async def _send(store: Store, header: Header) -> None:
    if not (rows := await store.rows(header)):
        return
    request = msgspec.json.decode(rows[0], type=StoredRequest)
    session = await store.header(request.app_name, request.session_id)
    if session is None or session.uid != header.user_id:
        return
    is_latest = session.run_id == header.run_id
    if header.status != BEGUN and request.message is None:
        resume = ResumeItem(header.run_id, request.decisions, request.limits or {})
        await items.send(store, session, resume, header.id)
    elif header.status != BEGUN and request.message is not None and not is_latest:
        message = MessageItem(request.agent, request.message, request.state, request.media)
        await items.send(store, session, message, header.run_id)
    elif is_latest and session.status == "interrupted":  # A worker drained in the middle of it.
        await items.send(store, session, ResumeItem(header.run_id), header.id)
