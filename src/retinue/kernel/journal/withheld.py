"""The events that wait for a filter's verdict, so that none shows what the filter replaces."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from retinue.kernel.journal.history import copies
from retinue.kernel.journal.records import ancestors
from retinue.kernel.journal.results import last_message, stored_reply, tool_result
from retinue.kernel.journal.run_log import RunLog
from retinue.kernel.types import events
from retinue.kernel.types.events import Event
from retinue.kernel.types.jsonable import copy_json


class Withheld:
    """Goes by the run's records alone, so a live run and a stored one give the same events."""

    def __init__(self, run: RunLog) -> None:
        self._run = run
        self._opening: list[Event] = []  # From the run's start, until its message is admitted.
        self._holding: set[str] = set()  # The agents under way whose reply a hook may replace.
        self._held: list[Event] = []
        self._unjudged: set[str] = set()  # The keys of held events whose hook did not return.

    def sift(self, made: Iterable[Event]) -> Iterator[Event]:
        """What may be published now, of the events `made` and those that waited."""
        run = self._run
        if run.admitted:
            yield from self._open()
        for event in made:
            if isinstance(event, events.Waiting | events.RunEnded):
                yield from self._open()
                yield event
            elif isinstance(event, events.RunStarted) and not (run.admitted or event.resumed):
                self._opening.append(event)
            elif run.is_checking(event.key):
                continue
            elif self._opening:
                self._opening += list(self._under_hooks(event))
            else:
                yield from self._under_hooks(event)

    def _open(self) -> list[Event]:
        opening, self._opening = self._opening, []
        if opening and isinstance(started := opening[0], events.RunStarted):
            started.message = self._run.message
        return opening

    def _under_hooks(self, event: Event) -> Iterator[Event]:
        key = event.key
        if isinstance(event, events.AgentStart) and self._run.called[key].held:
            self._holding.add(key)
        elif isinstance(event, events.AgentEnd) and key in self._holding:
            self._holding.remove(key)
            if event.status != "ok":
                self._unjudged |= {each.key for each in self._held if key in ancestors(each.key)}
            yield from self._release([each for each in self._held if not self._is_held(each.key)])
        if self._is_held(key) and self._may_be_the_reply(event):
            self._held.append(event)
            return
        if isinstance(event, events.ToolCalled):
            yield from self._release([each for each in self._held if _only_calls(each, event)])
        yield event

    def _is_held(self, key: str) -> bool:
        return not self._holding.isdisjoint(ancestors(key))

    def _may_be_the_reply(self, event: Event) -> bool:
        if not isinstance(event, events.ToolCalled | events.ToolExecuted):
            return isinstance(event, events.ModelEnd | events.AgentEnd)
        if isinstance(event, events.ToolExecuted):
            actions = tool_result(self._run.done[event.key]).actions
            if actions and actions.skip_summarization:
                return True
        return self._run.invoked[event.key].is_reply

    def _release(self, due: list[Event]) -> list[Event]:
        released = set(map(id, due))
        self._held = [event for event in self._held if id(event) not in released]
        for event in due:
            self._bring_up_to_date(event)
        self._unjudged.difference_update(event.key for event in due)
        return due

    def _bring_up_to_date(self, event: Event) -> None:
        """Give `event` what its record holds by now, or nothing if no hook has judged that."""
        done = self._run.done.get(event.key)
        if event.key in self._unjudged or (done and done.failure):
            done = None
        match event:
            case events.ModelEnd():
                answer = last_message(done) if done else None
                event.text = answer.text if answer else ""
                event.tool_calls = copies(answer.tool_calls) if answer else ()
            case events.AgentEnd(status="ok"):
                event.text = stored_reply(done).text if done else ""
            case events.ToolCalled():
                call = self._run.invoked[event.key].call
                event.arguments = copy_json(call.arguments) if done else {}
            case events.ToolExecuted():
                result = tool_result(done) if done else None
                event.text, event.output = (result.text, result.output) if result else ("", None)


def _only_calls(event: Event, called: events.ToolCalled) -> bool:
    """Whether `event` is the model's answer that made the call, and has no text."""
    if not isinstance(event, events.ModelEnd) or event.text:
        return False
    return any(call.id == called.call_id for call in event.tool_calls)
