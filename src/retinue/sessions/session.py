"""A session as its users see it, and the keys that it shares with others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from retinue.kernel import (
    Journal,
    Message,
    Pending,
    RunStatus,
    StoreError,
    Value,
    Write,
    detached,
    visible,
)
from retinue.sessions.store import Header

SHARED = ("user:", "app:")


class Session(Value, frozen=True, kw_only=True):
    """A session as it was when it was read. Changing it changes nothing that is stored.

    `status` is "new", "running", "crashed", or how the latest run stopped. `runs` holds the id
    of each run, oldest first, and `agent` names the root of the latest.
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


def session_of(journal: Journal, header: Header, shared: Mapping[str, bytes]) -> Session:
    run = journal.run
    unfinished = run is not None and not run.over
    state, messages = journal.outcome()
    elsewhere = SHARED if unfinished else (*SHARED, "temp:")
    values = {key: value for key, value in state.values.items() if not key.startswith(elsewhere)}
    values |= decoded({**shared, **(unpublished(journal) if unfinished else {})})
    pending = run.pending() if run else []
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
    )


def unpublished(journal: Journal) -> dict[str, bytes | None]:
    """The `user:` and `app:` keys that the latest run wrote."""
    assert journal.run is not None
    state, _ = journal.outcome()
    return published(journal.run.start.writes + state.changes, state.values)


def published(writes: Sequence[Write], values: Mapping[str, Any]) -> dict[str, bytes | None]:
    """The shared keys among `writes`, each with its final value as a store takes it."""
    keys = dict.fromkeys([write.key for write in writes if write.key.startswith(SHARED)])
    return {key: msgspec.json.encode(values[key]) if key in values else None for key in keys}


def decoded(shared: Mapping[str, bytes | None]) -> dict[str, Any]:
    try:
        return {k: msgspec.json.decode(v) for k, v in sorted(shared.items()) if v is not None}
    except msgspec.DecodeError as error:
        raise StoreError(
            f"A user: or app: value in the store is damaged ({error}). Restore it from a backup."
        ) from error
