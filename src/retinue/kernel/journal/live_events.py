"""The events of a live run: those that its records stand for, and transient ones in between."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from retinue.kernel.journal.projection import EventProjector
from retinue.kernel.journal.records import BaseRecord, Record
from retinue.kernel.types.events import Event, RunEnded, RunStarted


class LiveEvents:
    """The events since the run began or was resumed, which the last of `earlier` records.

    With no `listener`, records become events only if somebody reads them.
    """

    def __init__(self, earlier: Sequence[Record], listener: Callable[[Event], None] | None) -> None:
        self.listener = listener
        self._earlier = list(earlier[:-1])
        self._unread: list[Record | Event] = []
        self._projector: EventProjector | None = None
        self._events: list[Event] = []
        self._has_started = False
        self.add(earlier[-1])

    def add(self, item: Record | Event) -> None:
        self._unread.append(item)
        if self.listener is not None:
            known = len(self._events)
            for event in self.read()[known:]:
                self.listener(event)

    def read(self) -> list[Event]:
        if self._projector is None:
            self._projector = EventProjector()
            for record in self._earlier:
                self._projector.add(record)
        for item in self._unread:
            if isinstance(item, BaseRecord):
                for _, event in self._projector.add(item):
                    self._keep(event)
            else:
                self._keep(item)
        self._unread.clear()
        return self._events

    def _keep(self, event: Event) -> None:
        # The caller of a run knows when it starts and ends. What precedes the start closes a crash.
        if type(event) is RunStarted:
            self._has_started = True
        elif self._has_started and type(event) is not RunEnded:
            event.seq = len(self._events)
            self._events.append(event)
