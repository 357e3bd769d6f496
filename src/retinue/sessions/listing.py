"""Pages of sessions, and the checks on what selects them."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Collection
from datetime import datetime, timedelta
from functools import partial
from typing import get_args

from retinue._util.checks import check_count
from retinue.kernel import (
    RunStatus,
    UsageError,
    choices,
    clock,
)
from retinue.sessions.names import check_names
from retinue.sessions.store import (
    EVERY,
    Header,
    Selection,
    Store,
)

PAGE = 500
STATUSES = ("new", *get_args(RunStatus))

Moment = datetime | timedelta | float


async def each(
    store: Store,
    app_name: str,
    user_id: str | None,
    statuses: Collection[str],
    after: str = "",
    selection: Selection = EVERY,
    first_page: int | None = None,
) -> AsyncIterator[Header]:
    """The selected sessions, read a page at a time. A caller that needs few says so."""
    select = partial(store.headers, app_name, user_id=user_id, statuses=statuses)
    limit = None if selection.newest_first else first_page or PAGE  # That order has no `after`.
    while page := await select(after=after, limit=limit, selection=selection):
        for header in page:
            yield header
        if limit is None or len(page) < limit:
            break
        after, limit = page[-1].id, min(2 * limit, PAGE)


async def page(
    store: Store,
    app_name: str,
    user_id: str | None,
    status: str | None,
    after: str,
    limit: int | None,
    selection: Selection,
) -> list[Header]:
    check_page(app_name, user_id, after, limit)
    if status not in (None, *STATUSES):
        raise UsageError(f"No session is {status!r:.80}. {choices(str(status), STATUSES)}")
    if selection.newest_first and (after or user_id is None):
        raise UsageError(
            "newest_first sorts one user's sessions. Give a user_id, and page with until "
            "instead of after."
        )
    if status not in ("running", "crashed"):
        statuses = None if status is None else [status]
        select = partial(store.headers, app_name, user_id=user_id, statuses=statuses)
        return await select(after=after, limit=limit, selection=selection)
    found: list[Header] = []
    selection = selection.replace(pending=True)  # So that a store need not pass over failed runs.
    # A store selects these two together.
    async for header in each(store, app_name, user_id, ["running"], after, selection, limit):
        if header.status == status:
            found.append(header)
        if limit is not None and len(found) >= limit:
            break
    return found[:limit]


def check_page(app_name: str, user_id: str | None, after: str, limit: int | None) -> None:
    check_names(app_name, "all" if user_id is None else user_id, "first" if after == "" else after)
    check_count("limit", limit, least=0, optional=True)


def timestamp(moment: object, name: str = "since") -> float:
    match moment:
        case None:
            return -math.inf
        case datetime():
            return moment.timestamp()
        case timedelta() if moment >= timedelta(0):
            return clock.time() - moment.total_seconds()
        case int() | float() if math.isfinite(moment):
            return float(moment)
    raise UsageError(f"{name} is {moment!r:.80}. Give a datetime, or an age: timedelta(days=30).")
