"""One run as the rows of a chat: the user's message, then all that the agents say and do.

A row has a `key`, a `kind`, and the key of the row that it stands in as its `parent`. The rows are
made from the events that the user's view lets through, and `take` adds what only the journal tells.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from retinue.kernel import Event, Pending, ancestors, events
from retinue.server.reading import StoredRun
from retinue.server.studio.runs import card, summary
from retinue.server.users import UserView

STOPPED = {
    "crashed": "The process that ran this has ended. What was finished is kept.",
    "interrupted": "This run was interrupted. What was finished is kept.",
}


@dataclass
class ChatColumn:
    """Things said and done in order: a turn's own, a parallel branch's or a delegation's."""

    key: str
    said: set[str] = field(default_factory=set)
    speaker: str | None = None
    lanes: str = ""  # The key of its latest row of branches.
    open_lanes: set[str] = field(default_factory=set)


@dataclass
class ChatSpeaker:
    """One activation of an agent."""

    lanes: set[str] = field(default_factory=set)  # Holds its key for as long as its lane is open.
    said: str | None = None
    has_called: bool = False
    has_handed_off: bool = False


class ChatTurn:
    def __init__(self, start: events.RunStarted, number: int, handoffs: set[str]) -> None:
        self._handoffs = handoffs  # The tools whose calls show as the handoffs that they make.
        self._id, self._agent = start.run_id, start.agent
        self._rows: dict[str, dict[str, Any]] = {}
        self._changed: dict[str, None] = {}
        self._columns = {"": ChatColumn("turn")}  # By the key of the step that each begins at.
        self._speakers: dict[str, ChatSpeaker] = {}
        self._active: dict[str, str] = {}
        self._streaming: set[str] = set()
        self._marks: dict[str, int] = {}  # By model call, how many rows stood before it.
        self._status = "running"
        self._set("turn", kind="turn", id=self._id, number=number, agent=start.agent)
        self._set("turn", message=start.message, task=start.task_id, status="running")
        self._set("footer", kind="footer", parent="turn", latest=True)

    def changes(self) -> list[dict[str, Any]]:
        """The rows that have changed since the last call, each after the row that it stands in."""
        if self._changed and self._status == "running":
            waiting = {above for key in self._active for above in ancestors(key)}
            names = {name: None for key, name in self._active.items() if key not in waiting}
            self._set("footer", working=", ".join(names)[:80])
        changed, self._changed = self._changed, {}
        rows = [self._rows[key] | {"key": key} for key in changed]
        for row in rows:
            row |= {n: f"{self._id} {row[n]}" for n in ("key", "parent", "before") if n in row}
        return rows

    def supersede(self) -> None:
        """A later run has begun, so this one can no longer be resumed."""
        self._set("footer", latest=False)

    def add(self, event: Event) -> None:
        key, agent = event.key, event.agent
        self._set("footer", progress="")
        match event:
            case events.RunStarted():
                self._set_status("running", "")
                for each in [*self._streaming]:  # These models are asked again.
                    self._unsay(each)
            case events.RunEnded(status=status):
                if status == "blocked":
                    self._put("", "blocked", self._agent, kind="speech", text=event.text)
                if status == "ok" and not event.text:
                    text = "There is no reply. Inspect shows what the run did."
                    self._put("", "silence", None, kind="remark", text=text)
                self._set_status(status, event.error)
            case events.AgentStart():
                self._active[key] = agent
                self._start(event)
                self._speakers[key].lanes.add(key)
            case events.AgentEnd():
                self._active.pop(key, None)
                self._end(event)
            case events.ToolCalled() if event.tool not in self._handoffs:
                call = {"tool": event.tool, "arguments": event.arguments, "status": "running"}
                self._put(key, f"tool {key}", agent, kind="tool", **call)
            case events.ToolExecuted() if f"tool {key}" in self._rows:
                status = "failed" if event.is_error else "ok"
                self._set(f"tool {key}", status=status, result=event.text)
            case events.ToolExecuted(is_error=True) | events.Warned():
                self._put(key, f"note {event.seq}", "", kind="note", text=event.text)
            case events.Transfer():
                if key not in self._speakers:  # The agent's reply only says that it handed off.
                    self._owner(key).has_handed_off = True
                self._put(key, f"handoff {key}", None, kind="handoff", names=[agent, event.target])
            case events.Waiting():
                self._ask(key, event.pending)
            case events.Progress(text=text, done=done, total=total):
                self._set("footer", progress=f"{text} · {100 * done // total}%" if total else text)
            case _:
                self._add_of_model(event)

    def _add_of_model(self, event: Event) -> None:
        key, agent = event.key, event.agent
        match event:
            case events.ModelStart():
                self._marks.setdefault(key, len(self._rows))
                self._unsay(key)
                self._streaming.add(key)
            case events.TextDelta() | events.ReasoningDelta():
                kind = "speech" if isinstance(event, events.TextDelta) else "thought"
                # A page that comes in the middle gets the start of the text only with its end.
                start = "" if key in self._streaming else "… "
                self._streaming.add(key)
                text = self._rows.get(f"{kind} {key}", {}).get("text") or start
                self._put(key, f"{kind} {key}", agent, kind=kind, text=text + event.text)
            case events.ModelRetry():
                self._unsay(key)
                self._streaming.add(key)
                if reason := event.reason.removesuffix("."):
                    text = f"{reason}. Trying again in {event.delay:.1f} s."
                    self._put(key, f"retry {key}", "", kind="note", text=text)
            case events.ModelEnd(text=text):
                self._marks.setdefault(key, len(self._rows))
                self._streaming.discard(key)
                if text.strip() or f"speech {key}" in self._rows:
                    self._put(key, f"speech {key}", agent, kind="speech", text=text)
                self._owner(key).said = text
            case events.HistoryShortened(tokens_before=before, tokens_after=after):
                text = f"The request was shortened from about {before:,} to {after:,} tokens."
                self._put(key, f"shortened {key}", "", kind="remark", text=text)

    def take(
        self, run: StoredRun, view: UserView, owner: str, files: list[str], is_final: bool
    ) -> None:
        """Add what the journal tells. Unless it `is_final`, it may be ahead of the events."""
        log, facts = run.log, summary(run, view)
        if is_final and run.status != "running":
            self._set_status(run.status, facts["error"])
        is_settled = self._status == run.status != "running"
        pending = {item.id: item for item in log.pending()} if is_settled else {}
        for item in pending.values():
            self._ask("", view.pending(item, owner))
        for key, row in self._rows.items():
            id = row["pending"].id if row["kind"] == "pending" else None
            # While a run is live, an effect that is under way would read as a doubt.
            if id and (is_settled or id in log.decisions or id in log.asked):
                self._set(key, **card(log, row["pending"], view, owner))
        steps = log.steps() if log.steered else {}
        for key in log.steered.keys() & steps.keys():
            told = [m for m in steps[key].messages if m.steers and owner == view.id]
            later = [*self._rows][self._marks.get(key, len(self._rows)) :]
            for number, message in enumerate(told if key in self._marks else ()):
                if (name := f"steer {key} {number}") not in self._rows:
                    place = {"before": later[0]} if later else {}
                    self._put(key, name, "", kind="said", text=message.text, **place)
        if not is_settled:
            return
        for key, message in log.cut_short.items():
            callers = filter(None, map(log.called.get, [key, *ancestors(key)]))
            if view.inspects or not any(called.private for called in callers):
                self._put(key, f"speech {key}", message.agent, kind="speech", text=message.text)
        waits = log.waits() if view.inspects and run.latest else []
        self._set("footer", ms=facts["ms"], usage=facts["usage"], files=files, waits=waits)

    def _set_status(self, status: str, error: str) -> None:
        self._status = status
        self._set("turn", status=status)
        trouble = error if status == "failed" else STOPPED.get(status, "")
        self._set("footer", status=status, trouble=trouble)

    def _start(self, event: events.AgentStart) -> None:
        key, agent = event.key, event.agent
        if key in self._speakers:  # A resume starts it again.
            return
        speaker = self._speakers[key] = ChatSpeaker()
        self._owner(key).has_called = True
        branch = key.rpartition(".")[0]
        if event.parallel and branch not in self._columns:
            outer = self._column(branch)
            if not outer.open_lanes:
                outer.lanes = f"parallel {key}"
                self._put(branch, outer.lanes, None, kind="parallel")
            speaker.lanes = outer.open_lanes
            self._set(f"lane {key}", kind="lane", parent=outer.lanes)
            self._columns[branch] = ChatColumn(f"lane {key}", outer.said)
            if event.message is None:
                self._name(self._columns[branch], f"lane {key}", agent)
        if event.message is not None:
            name = f"delegation {key}"
            self._put(key, name, None, kind="delegation", agent=agent, text=event.message[:200])
            self._columns[key] = ChatColumn(name, speaker=agent)

    def _end(self, event: events.AgentEnd) -> None:
        key, text = event.key, event.text
        speaker, column = self._speakers.get(key, ChatSpeaker()), self._column(key)
        speaker.lanes.discard(key)
        is_shown = text == speaker.said or (speaker.has_called and text in column.said)
        if text and not (is_shown or event.gathered or speaker.has_handed_off):
            self._put(key, f"reply {key}", event.agent, kind="speech", text=text)
        column.said.add(text)

    def _ask(self, key: str, pending: Pending) -> None:
        if (name := f"pending {pending.id}") in self._rows:
            return
        for each, row in self._rows.items():  # A doubt belongs beside the call that it is about.
            if not key and row.get("tool") == pending.tool and row.get("status") == "running":
                key = each.removeprefix("tool ") if row["kind"] == "tool" else key
        self._put(key, name, pending.agent, kind="pending", pending=pending, state="busy")

    def _unsay(self, key: str) -> None:
        self._streaming.discard(key)
        for name in f"speech {key}", f"thought {key}":
            if name in self._rows:
                self._set(name, text="")

    def _column(self, key: str) -> ChatColumn:
        return next(self._columns[k] for k in (key, *ancestors(key), "") if k in self._columns)

    def _owner(self, key: str) -> ChatSpeaker:
        above = (self._speakers[k] for k in ancestors(key) if k in self._speakers)
        return next(above, ChatSpeaker())

    def _put(self, at: str, key: str, speaker: str | None, /, **fields: Any) -> None:
        """Set a row in the column of the step `at`, under the name of `speaker`.

        After None, the next speaker is named again. "" leaves the last one as it is.
        """
        if key not in self._rows:
            column = self._column(at)
            self._name(column, key, speaker)
            fields["parent"] = column.key
        self._set(key, **fields)

    def _name(self, column: ChatColumn, key: str, speaker: str | None) -> None:
        if speaker and speaker != column.speaker:
            # Live, a thought may come first, which a replay lacks. Both must give the same key.
            name = key.replace("thought ", "speech ", 1)
            self._set(f"speaker {name}", kind="speaker", parent=column.key, agent=speaker)
        if speaker != "":
            column.speaker = speaker

    def _set(self, key: str, /, **fields: Any) -> None:
        row = self._rows.setdefault(key, {})
        if any(name not in row or row[name] != value for name, value in fields.items()):
            row.update(fields)
            self._changed[key] = None
