"""Runs, read from the journal and shown as tasks. A context is a session, and a task is a run."""

from __future__ import annotations

import re
from urllib.parse import quote, unquote

from a2a.types import Artifact, Message, Part, Role, Task, TaskState, TaskStatus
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
    to_jsonable,
)
from retinue.server.a2a import parts
from retinue.sessions.reading import Reading
from retinue.sessions.store import Header, Store
from retinue.sessions.story import Story

REPLY = "reply"
ENDS = {
    "ok": TaskState.TASK_STATE_COMPLETED,
    "failed": TaskState.TASK_STATE_FAILED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
}


def task_id(session_id: str, run_id: str) -> str:
    """It names both, so that any server can find the task with no index."""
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
            artifacts=[artifact(self.reply)] if self.reply else [],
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


def artifact(text: str) -> Artifact:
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
