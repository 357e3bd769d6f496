"""Runs, read from the journal and shown as tasks. A context is a session, and a task is a run."""

from __future__ import annotations

import re
from urllib.parse import quote, unquote

from a2a.types import (
    Artifact,
    Message,
    Part,
    Role,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
)
from a2a.utils.constants import TERMINAL_TASK_STATES

from retinue.kernel import (
    Decided,
    Record,
    Resumed,
    RunEnded,
    RunLog,
    RunStart,
    RunStop,
    as_text,
    digest,
    events,
    to_jsonable,
)
from retinue.server.a2a import parts
from retinue.sessions.store import Header, Store

REPLY = "reply"
ENDS = {
    "ok": TaskState.TASK_STATE_COMPLETED,
    "failed": TaskState.TASK_STATE_FAILED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
}


def task_id(session_id: str, run_id: str) -> str:
    """A task's id names its session and its run, so any server finds it with no index."""
    return f"{quote(session_id, safe='')}:{quote(run_id, safe='')}"


def split_id(task_id: str) -> tuple[str, str]:
    session_id, _, run_id = task_id.partition(":")
    return unquote(session_id), unquote(run_id)


def run_id_for(message_id: str, *about: object) -> str:
    """A run's id that keeps the message's.

    Tools' idempotency keys derive from it, so `about` must tell it from every other session's.
    """
    kept = message_id[:200] if message_id.isprintable() else ""
    return f"{digest([message_id, *about], 12)}.{kept}"


class TaskView:
    """One run, over all its resumes."""

    def __init__(self, session_id: str, turn: RunLog) -> None:
        self.turn = turn
        self.session_id = session_id
        self.id = turn.start.run_id
        self.task_id = task_id(session_id, self.id)
        self.status = "running"
        self.time = turn.start.time
        self.reply = ""
        self._seconds = 0.0
        self.stops = 0
        self._decided: list[Decided] = []

    def add(self, record: Record) -> None:
        if isinstance(record, Resumed):
            self.status, self.time = "running", record.time
        elif isinstance(record, RunStop):
            self.time += record.seconds - self._seconds
            self.status, self._seconds, self.stops = record.status, record.seconds, self.stops + 1
        elif isinstance(record, Decided):
            self._decided.append(record)

    @property
    def state(self) -> TaskState:
        if self.status in ENDS:
            return ENDS[self.status]
        if self.status == "closed":
            return TaskState.TASK_STATE_FAILED
        if self.status != "running" and self.turn.pending():
            return TaskState.TASK_STATE_INPUT_REQUIRED
        return TaskState.TASK_STATE_WORKING  # If it was cut short, the next server resumes it.

    @property
    def over(self) -> bool:
        return self.state in TERMINAL_TASK_STATES

    @property
    def waits(self) -> bool:
        return self.state == TaskState.TASK_STATE_INPUT_REQUIRED

    @property
    def stamp(self) -> int:
        """When its state last changed, in milliseconds."""
        return round(self.time * 1000)

    def task(self) -> Task:
        status = TaskStatus(state=self.state, message=self._remark())
        status.timestamp.FromMilliseconds(self.stamp)
        return Task(
            id=self.task_id,
            context_id=self.session_id,
            status=status,
            artifacts=[_artifact(self.reply)] if self.reply else [],
            history=self._history(),
        )

    def working(self) -> Task:
        """The task as a stream first shows it, however far it has got since it was submitted."""
        task = self.task()
        task.status.state = TaskState.TASK_STATE_WORKING
        task.status.ClearField("message")
        task.ClearField("artifacts")
        return task

    def _remark(self) -> Message | None:
        if self.waits:
            pending = self.turn.pending()
            message = self._message(f"status.{self.stops}", parts.question(pending))
            # The arguments go as text, since protobuf would round their large numbers.
            listed = [{"id": p.id, "kind": p.kind, "text": parts.question([p])} for p in pending]
            message.metadata.update({"pending": listed})
            return message
        if self.state == TaskState.TASK_STATE_FAILED:
            error = self.turn.stop.error if self.turn.stop else ""
            return self._message("failure", error or "A later message took this task's place.")
        return None

    def _history(self) -> list[Message]:
        history = [self._message("message", self.turn.start.message, Role.ROLE_USER)]
        if given := re.fullmatch(r"[0-9a-f]{24}\.(.+)", self.id):
            history[0].message_id = given[1]
        for decided in self._decided:
            if asked := self.turn.asked.get(decided.id):
                history.append(self._message(decided.id, parts.question([asked.pending])))
            answer = to_jsonable(decided.decision)
            text = as_text(answer.get("value", answer["type"]))
            history.append(self._message(f"{decided.id}.answer", text, Role.ROLE_USER))
        return history

    def _message(self, name: str, text: str, role: Role = Role.ROLE_AGENT) -> Message:
        return Message(
            message_id=digest([self.task_id, name], 12),
            task_id=self.task_id,
            context_id=self.session_id,
            role=role,
            parts=[Part(text=text)],
        )


def _artifact(text: str) -> Artifact:
    return Artifact(artifact_id=REPLY, name=REPLY, parts=[Part(text=text)])


async def read_runs(store: Store, header: Header) -> list[TaskView]:
    """The session's runs, oldest first."""
    reading = Reading(header.uid, encoded=not store.in_process)
    story, runs = Story(), list[TaskView]()
    for record in await reading.read(await store.rows(header) or (), header.id):
        told = story.tell(record)
        if isinstance(record, RunStart) and story.journal.turn:
            if runs and not runs[-1].over:
                runs[-1].status = "closed"
            runs.append(TaskView(header.id, story.journal.turn))
        elif runs:
            runs[-1].add(record)
            if told and isinstance(end := told[-1][1], RunEnded):
                runs[-1].reply = end.text
    if runs and (last := runs[-1]).id == header.run_id:
        if last.status == header.status == "cancelled":  # Its record holds no time of day.
            last.time = header.last_update_time
        elif last.status == "running" and header.status == "crashed":
            # Another process may have taken it up while the rows were read.
            now = await store.header(header.app_name, header.id)
            last.status = "crashed" if now == header else "running"
    return runs


class ReplyStream:
    """Streams whoever speaks in the conversation into the one artifact.

    Nobody knows which speech is the reply until the run ends, so each replaces the one before it.
    Delegations and parallel branches are not shown.
    """

    def __init__(self, run: TaskView) -> None:
        self._ids = run.task_id, run.session_id
        self._hidden: set[str] = set()
        self._heard = False  # Whether the speech under way was followed from its start.
        self._key: str | None = None
        self._shown: list[str] = []

    def update_for(self, event: events.Event, *, past: bool) -> TaskArtifactUpdateEvent | None:
        if isinstance(event, events.AgentStart) and (event.parallel or event.message is not None):
            self._hidden.add(event.key)
        if past or _under(event.key, self._hidden):
            return None
        if isinstance(event, events.AgentStart | events.ModelStart | events.ModelRetry):
            self._heard, self._key = True, None
        if not (isinstance(event, events.TextDelta) and event.text and self._heard):
            return None
        if not (append := event.key == self._key):
            self._key, self._shown = event.key, []
        self._shown.append(event.text)
        return self._update(event.text, append=append, last=False)

    def finish(self, reply: str) -> TaskArtifactUpdateEvent | None:
        """The update that leaves a client with exactly `reply`, whatever it missed."""
        shown = "".join(self._shown)
        if shown and reply.startswith(shown):
            return self._update(reply.removeprefix(shown), append=True, last=True)
        return self._update(reply, append=False, last=True) if shown or reply else None

    def _update(self, text: str, *, append: bool, last: bool) -> TaskArtifactUpdateEvent:
        task, context = self._ids
        return TaskArtifactUpdateEvent(
            task_id=task,
            context_id=context,
            artifact=_artifact(text),
            append=append,
            last_chunk=last,
        )


def _under(key: str, places: set[str]) -> bool:
    while key and key not in places:
        key = key.rpartition(".")[0]
    return bool(key)
