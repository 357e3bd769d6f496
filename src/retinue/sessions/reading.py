"""A session's rows, read into a journal."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import msgspec

from retinue.kernel import (
    Journal,
    Message,
    Pending,
    Record,
    StoreError,
    Value,
    Write,
    detached,
    visible,
)
from retinue.sessions.codec import Codec
from retinue.sessions.store import Header

SHARED = ("user:", "app:")
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Session(Value, frozen=True, kw_only=True):
    """A session as it was when it was read. Changing it changes nothing that is stored.

    `status` is "new", "running", "crashed", or how the latest run stopped. `runs` holds the id
    of each run, oldest first, and `agent` names the root of the latest.
    """

    id: str
    app_name: str
    user_id: str
    status: str
    state: dict[str, Any]
    messages: list[Message]
    pending: list[Pending]
    runs: list[str]
    last_update_time: float
    agent: str = ""


class Reading:
    """The first `count` rows of the session `uid`, folded. More can be added."""

    def __init__(self, uid: str, *, encoded: bool) -> None:
        self.uid = uid
        self.count = 0
        self.journal = Journal()
        self.codec = Codec() if encoded else None
        self.ends: dict[str, int | None] = {}  # run id: how many rows it ends after, once over

    def add(self, record: Record) -> None:
        self.journal.add(record)
        self.count += 1
        if turn := self.journal.turn:
            self.ends[turn.start.run_id] = self.count if turn.stop and turn.over else None

    async def read(self, rows: Sequence[Any], session_id: str) -> list[Record]:
        records = []
        for row in rows:
            try:
                records.append(self.codec.decode(row) if self.codec else row)
                self.add(records[-1])
            except DAMAGE as error:
                raise damaged(self.count, session_id, error) from error
            if not self.count % 1000:
                await asyncio.sleep(0)
        return records

    def agrees_with(self, header: Header) -> bool:
        turn = self.journal.turn
        latest = (turn.start.run_id, turn.status) if turn else ("", "new")
        return latest == (header.run_id, header.status)

    def session(self, header: Header, shared: Mapping[str, bytes]) -> Session:
        turn = self.journal.turn
        scope, messages = self.journal.outcome()
        ended = SHARED if turn and not turn.over else (*SHARED, "temp:")
        values = {key: value for key, value in scope.values.items() if not key.startswith(ended)}
        own = self.unpublished() if turn and not turn.over else {}
        values |= decoded({**shared, **own})
        pending = turn.pending() if turn else []
        if header.status == "running":  # Its steps under way are not in doubt.
            pending = [item for item in pending if item.kind != "in_doubt"]
        return Session(
            id=header.id,
            app_name=header.app_name,
            user_id=header.user_id,
            status=header.status,
            state=visible(values),
            messages=detached(messages),
            pending=pending,
            runs=list(self.ends),
            last_update_time=header.last_update_time,
            agent=turn.start.agent if turn else "",
        )

    def unpublished(self) -> dict[str, bytes | None]:
        """The `user:` and `app:` keys that the latest run wrote."""
        assert self.journal.turn is not None
        scope, _ = self.journal.outcome()
        return published(self.journal.turn.start.writes + scope.changes, scope.values)


def damaged(row: int, session_id: str, error: Exception) -> StoreError:
    return StoreError(
        f"Record {row + 1} of session {session_id!r} is damaged ({error}). "
        "Nothing was changed. Restore the session from a backup or an export."
    )


def published(writes: Sequence[Write], values: Mapping[str, Any]) -> dict[str, bytes | None]:
    """The shared keys among `writes`, each with its final value as a store takes it."""
    keys = [key for key in dict.fromkeys(map(itemgetter(0), writes)) if key.startswith(SHARED)]
    return {key: msgspec.json.encode(values[key]) if key in values else None for key in keys}


def decoded(shared: Mapping[str, bytes | None]) -> dict[str, Any]:
    try:
        return {k: msgspec.json.decode(v) for k, v in sorted(shared.items()) if v is not None}
    except msgspec.DecodeError as error:
        raise StoreError(
            f"A user: or app: value in the store is damaged ({error}). Restore it from a backup."
        ) from error
