"""The session's state, sent to a client as it changes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ag_ui import core as ui

from retinue.kernel import Journal, digest, visible
from retinue.server.agui.inputs import own_state
from retinue.server.users import UserView
from retinue.sessions import Feed


class StateDeltas:
    """Follows one run in `feed`, from `journal` on. `shown` is the state that the client sent."""

    def __init__(
        self, feed: Feed, journal: Journal, view: UserView, run_id: str, shown: Any
    ) -> None:
        self._feed = feed
        self._journal = journal
        self._view = view
        self._run_id = run_id
        self._shown = None if shown is None else own_state(shown)
        self._rows = 0  # How many had been read at the last look.

    def news(self) -> list[ui.BaseEvent]:
        journal, rows = self._journal, self._feed.log.rows
        if self._rows == len(rows):
            return []
        for record in self._feed.log.records(journal.rows):
            journal.add(record)
        self._rows = journal.rows = len(rows)
        run = journal.run
        if run is None or run.id != self._run_id or not run.admitted:
            return []
        if any(called.guarded and not run.is_closed(key) for key, called in run.called.items()):
            return []  # The state may hold text that a guard has yet to pass.
        before = self._shown
        self._shown = now = own_state(self._view.state(visible(journal.outcome()[0].values)))
        if before is None:
            return [ui.StateSnapshotEvent(snapshot=now)] if now else []
        delta = list(_patch(before, now))
        return [ui.StateDeltaEvent.model_validate({"delta": delta})] if delta else []


def _patch(before: dict[str, Any], now: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A JSON Patch that replaces whole keys, so it holds whatever a client did within one."""
    for key in before.keys() - now.keys():
        yield {"op": "remove", "path": _pointer(key)}
    for key, value in now.items():
        if key not in before or digest(before[key]) != digest(value):
            yield {"op": "add", "path": _pointer(key), "value": value}


def _pointer(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")
