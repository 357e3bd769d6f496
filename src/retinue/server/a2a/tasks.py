"""Runs, read from the journal and shown as tasks. A context is a session, and a task is a run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any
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
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

from retinue.kernel import (
    Media,
    Pending,
    SessionError,
    as_text,
    digest,
    to_jsonable,
)
from retinue.server.conversations import Speech
from retinue.server.plain_answers import question
from retinue.server.reading import StoredRun
from retinue.server.service import RunService
from retinue.server.users import UserView
from retinue.sessions import Header

REPLY = "reply"
ENDS = {
    "ok": TaskState.TASK_STATE_COMPLETED,
    "blocked": TaskState.TASK_STATE_REJECTED,
    "failed": TaskState.TASK_STATE_FAILED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
}


def task_id_of(session_id: str, run_id: str) -> str:
    """The id names the session and the run, so any server finds the task with no index."""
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
    """One run, over all its resumes, as A2A shows it to one user."""

    def __init__(self, view: UserView, header: Header, run: StoredRun) -> None:
        self._view = view
        self._owner = header.user_id
        self.files: Sequence[Media] = ()
        self.log = log = run.log
        self.session_id = header.id
        self.task_id = task_id_of(header.id, log.id)
        self.status = run.status
        changed = log.stop or (log.resumes[-1] if log.resumes else log.start)
        self.stamp = round(changed.time * 1000)  # When the state last changed, in milliseconds.
        self.state = TaskState.TASK_STATE_WORKING  # Also if it waits, or was cut short.
        if run.status in ENDS or not run.latest:
            self.state = ENDS.get(run.status, TaskState.TASK_STATE_FAILED)
        elif run.status == "queued":
            self.state = TaskState.TASK_STATE_SUBMITTED
        elif run.status != "running" and log.pending():
            self.state = TaskState.TASK_STATE_INPUT_REQUIRED
        self.over = self.state in TERMINAL_TASK_STATES
        self.waits = self.state == TaskState.TASK_STATE_INPUT_REQUIRED

    async def with_files(self, service: RunService) -> TaskView:
        if self.status == "ok":
            self.files = await service.files(self._view, self.session_id, self.log)
        return self

    def artifacts(self) -> list[Artifact]:
        """The reply, if there is one, and then each file."""
        reply, found = self.log.reply, []
        if not reply.said and (part := _data_part(reply.output)):
            found.append(Artifact(artifact_id=REPLY, name=REPLY, parts=[part]))
        elif text := self._view.text(self.log):
            found.append(_artifact(text))
        for number, file in enumerate(self.files):
            part = Part(raw=file.content, filename=file.name, media_type=file.mime_type)
            found.append(Artifact(artifact_id=f"file-{number}", name=file.name, parts=[part]))
        return found

    def pending(self) -> list[Pending]:
        """What the user may decide comes first, since a text decides the first item."""
        return sorted(self.log.pending(), key=lambda p: not self._view.decides(p, self._owner))

    def task(self) -> Task:
        warnings = self.log.warnings if self._view.inspects else []
        status = TaskStatus(state=self.state, message=self._remark())
        status.timestamp.FromMilliseconds(self.stamp)
        return Task(
            id=self.task_id,
            context_id=self.session_id,
            status=status,
            artifacts=self.artifacts(),
            history=self._history(),
            metadata={"warnings": warnings} if warnings else None,
        )

    def working(self) -> Task:
        """The task as a stream first shows it, however far it has got since it was submitted."""
        task = self.task()
        if self.status != "queued":
            task.status.state = TaskState.TASK_STATE_WORKING
        task.status.ClearField("message")
        task.ClearField("artifacts")
        return task

    def _remark(self) -> Message | None:
        pending, stop = self.pending(), self.log.stop
        if self.state == TaskState.TASK_STATE_FAILED:
            error = stop and self._view.error(stop.error, stop.status, self.log.id)
            message = self._message("failure", error or "A later message took this task's place.")
            if stop and stop.failure:
                message.metadata.update({"error_code": stop.failure.code})
            return message
        if self.status == "blocked":
            return self._message("blocked", self._view.text(self.log))
        if self.status == "waiting" and not self.waits:
            awaited = " and ".join(map(str, self.log.waits()[:5])) if self._view.inspects else ""
            text = f"The task waits for {awaited or 'an event or a time'}, and then goes on."
            return self._message(f"waiting.{len(self.log.resumes)}", text)
        if self.waits:
            message = self._message(f"status.{len(self.log.resumes)}", self._question(pending[0]))
        elif self.status == "cancelled" and pending:
            calls = ", ".join(self._view.pending(p, self._owner).tool or p.id for p in pending)
            text = f"Under way when the task was cancelled, and so in doubt: {calls}."
            message = self._message("in_doubt", text)
        else:
            return None
        # The arguments go as text, since protobuf would round their large numbers.
        listed: list[dict[str, Any]] = [
            {"id": p.id, "kind": p.kind, "text": self._question(p)} for p in pending
        ]
        for entry, item in zip(listed, pending, strict=True):
            if item.for_reviewer:
                entry["for_reviewer"] = True
        message.metadata.update({"pending": listed})
        return message

    def _history(self) -> list[Message]:
        history = [self._message("message", self.log.message, Role.ROLE_USER)]
        if given := re.fullmatch(r"[0-9a-f]{24}\.(.+)", self.log.id):
            history[0].message_id = given[1]
        for id, decision in self._view.decisions(self.log, self._owner).items():
            if asked := self.log.asked.get(id):
                history.append(self._message(id, self._question(asked.pending)))
            answer = to_jsonable(decision)
            text = as_text(answer.get("value", answer["type"]))
            history.append(self._message(f"{id}.answer", text, Role.ROLE_USER))
        return history

    def _question(self, item: Pending) -> str:
        view, owner = self._view, self._owner
        return question(view.pending(item, owner), decides=view.decides(item, owner))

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


def _data_part(output: Any) -> Part | None:
    """An object or a list as data, unless protobuf would change it, as by rounding a number."""
    if not isinstance(output, dict | list | tuple):
        return None
    data = to_jsonable(output)
    try:
        part = ParseDict(
            {"data": data, "mediaType": "application/json"}, Part(), max_recursion_depth=60
        )
    except (ParseError, OverflowError):
        return None
    return part if MessageToDict(part.data) == data else None


async def read_task(
    service: RunService, view: UserView, header: Header, run_id: str
) -> TaskView | None:
    try:
        _, runs = await service.runs(header, run_id)
        run = runs[0] if runs else await service.unbegun(header, run_id)
    except SessionError:  # The session was deleted meanwhile.
        return None
    return run and await TaskView(view, header, run).with_files(service)


def text_update(run: TaskView, text: str, *, append: bool, last: bool) -> TaskArtifactUpdateEvent:
    """Nobody knows which speech is the reply until the run ends, so each replaces the last."""
    return _update(run, _artifact(text), append=append, last=last)


def last_updates(run: TaskView, speech: Speech) -> Iterator[TaskArtifactUpdateEvent]:
    """The updates that leave a client with exactly the run's artifacts, whatever it missed."""
    artifacts = run.artifacts()
    if speech.pieces and not (artifacts and artifacts[0].artifact_id == REPLY):
        artifacts.insert(0, _artifact(""))
    for artifact in artifacts:
        if (rest := speech.rest_of(artifact.parts[0].text)) is not None:
            yield text_update(run, rest, append=True, last=True)
        else:
            yield _update(run, artifact, append=False, last=True)


def _update(run: TaskView, artifact: Artifact, append: bool, last: bool) -> TaskArtifactUpdateEvent:
    return TaskArtifactUpdateEvent(
        task_id=run.task_id,
        context_id=run.session_id,
        artifact=artifact,
        append=append,
        last_chunk=last,
    )
