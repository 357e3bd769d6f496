"""The events of a live run: those that its records stand for, and transient ones in between."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from retinue.kernel.journal.projection import EventProjector
from retinue.kernel.journal.records import Record
from retinue.kernel.types.events import Event, RunEnded, RunStarted


class LiveEvents:
    """The events since a run last began or was resumed. `records` are the run's, and still grow.

    With no `listener`, records become events only if somebody reads them.
    """

    def __init__(self, records: Sequence[Record], listener: Callable[[Event], None] | None) -> None:
        self.listener = listener
        self._records = records
        self._earlier = len(records)
        self._projected = 0
        self._transient: deque[tuple[int, Event]] = deque()  # Each after that many records.
        self._projector: EventProjector | None = None
        self._events: list[Event] = []

    def add(self, event: Event) -> None:
        if self.listener is None:
            self._transient.append((len(self._records), event))
            return
        if self._projected < len(self._records):
            self.tell()
        self._keep(event)
        self.listener(event)

    def tell(self) -> None:
        """Give the listener the events that it has not had."""
        known = len(self._events)
        for event in self.read()[known:]:
            if self.listener is not None:
                self.listener(event)

    def close(self) -> None:
        """Take no later record, such as those of a resume."""
        self.listener, self._records = None, list(self._records)

    @property
    def counted(self) -> tuple[int, int]:
        """How many records have become events, and the session's number for the last event."""
        return self._projected, self._projector.seq if self._projector else 0

    def read(self) -> list[Event]:
        while self._transient:
            position, event = self._transient.popleft()
            self._project(position)
            self._keep(event)
        self._project(len(self._records))
        return self._events

    def _project(self, stop: int) -> None:
        while self._projected < stop:
            self._projector = self._projector or EventProjector()
            made = self._projector.add(self._records[self._projected])
            self._projected += 1
            for _, event in made:
                # The caller of a run knows when it starts and ends, and has had what came before.
                if type(event) is RunStarted and self._projected <= self._earlier:
                    self._events.clear()
                elif type(event) not in (RunStarted, RunEnded):
                    self._keep(event)

    def _keep(self, event: Event) -> None:
        event.seq = len(self._events)
        self._events.append(event)
