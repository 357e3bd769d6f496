"""A session as its users see it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from retinue.kernel import (
    SHARED,
    TEMP,
    Journal,
    Message,
    Pending,
    RunStatus,
    Value,
    Wait,
    clock,
    detached,
    published,
    shared_values,
    visible,
)
from retinue.sessions.store import Header


class Session(Value, frozen=True, kw_only=True):
    """A session as it was when it was read. Changing it changes nothing that is stored.

    `status` is "new", "running", "crashed", or how the latest run stopped. `runs` holds the id
    of each run, oldest first, and `agent` names the root of the latest. `waits` are the times and
    signals that it waits for.
    """

    id: str
    app_name: str
    user_id: str
    status: Literal["new", RunStatus]
    state: dict[str, Any]
    messages: list[Message]
    pending: list[Pending]
    runs: list[str]
    last_update_time: float
    agent: str = ""
    waits: list[Wait] = []


def session_of(journal: Journal, header: Header, shared: Mapping[str, bytes]) -> Session:
    run = journal.run
    unfinished = run is not None and not run.over
    state, messages = journal.outcome()
    elsewhere = SHARED if unfinished else (*SHARED, TEMP)
    values = {key: value for key, value in state.values.items() if not key.startswith(elsewhere)}
    own = published(journal.unpublished(state), shared)[0] if run and unfinished else {}
    values |= shared_values({**shared, **own})
    pending = run.pending() if run else []
    pending = [item for item in pending if not item.expires_at or item.expires_at > clock.time()]
    if header.status == "running":  # Effects that are under way are not in doubt.
        pending = [item for item in pending if item.kind != "in_doubt"]
    return Session(
        id=header.id,
        app_name=header.app_name,
        user_id=header.user_id,
        status=header.status,  # type: ignore[arg-type]
        state=visible(values),
        messages=detached(messages),
        pending=pending,
        runs=list(journal.run_ids),
        last_update_time=header.last_update_time,
        agent=run.start.agent if run else "",
        waits=run.waits() if run else [],
    )
