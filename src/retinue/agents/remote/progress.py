"""One remote task, pieced together from the events and snapshots that tell of it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from a2a.types import Artifact, Message, Part, StreamResponse, Task, TaskState, TaskStatus
from google.protobuf.json_format import MessageToDict

from retinue.agents.remote.conversation import SendResult
from retinue.kernel import Event, Media, ReasoningDelta, UsageError, as_text, received_media

Emit = Callable[[Event | str], None]

QUESTIONS = {
    TaskState.TASK_STATE_INPUT_REQUIRED: "The remote agent needs more input.",
    TaskState.TASK_STATE_AUTH_REQUIRED: "The remote agent needs you to authenticate.",
}
FAILURES = {
    TaskState.TASK_STATE_FAILED: "failed the task",
    TaskState.TASK_STATE_REJECTED: "rejected the task",
    TaskState.TASK_STATE_CANCELED: "cancelled the task",
}


class RemoteTask:
    """Goes on from `last`, and emits each piece of text once, however often it is repeated."""

    def __init__(self, last: SendResult, emit: Emit) -> None:
        self.context = last.context
        self.task = last.task
        self.named = asyncio.Event()  # The task's id is known, or never will be.
        self.state = TaskState.TASK_STATE_UNSPECIFIED
        self.said = ""  # The text of the latest status, or of a direct reply.
        self._emit = emit
        self._artifacts = {id: [text] for id, text in last.artifacts.items()}
        self._files = dict(last.files)
        self._showing: str | None = None
        self._remarks: dict[str, str] = {}
        self._asked = last.asked
        self._for_reviewer = False

    @property
    def over(self) -> bool:
        return self.state == TaskState.TASK_STATE_COMPLETED or self.state in FAILURES

    @property
    def settled(self) -> bool:
        """Whether the remote has done all that it will do about this message."""
        return self.over or self.state in QUESTIONS

    def take(self, event: StreamResponse) -> None:
        if event.HasField("task"):
            self.take_task(event.task)
        elif event.HasField("message"):
            self.context = event.message.context_id or self.context
            self.state, self.said = TaskState.TASK_STATE_COMPLETED, _said(event.message)
            self._files[""] = _files(event.message.parts)
        elif event.HasField("status_update"):
            self._name(event.status_update.task_id, event.status_update.context_id)
            self._take_status(event.status_update.status)
        elif event.HasField("artifact_update"):
            update = event.artifact_update
            self._name(update.task_id, update.context_id)
            self._take_artifact(update.artifact, update.append)

    def take_task(self, task: Task) -> None:
        self._name(task.id, task.context_id)
        for artifact in task.artifacts:
            self._take_artifact(artifact, append=False)
        # For a moment after it is answered, a task still shows the status that asked, from which
        # a server may have moved the message to the history.
        if self._asked and task.status.state in QUESTIONS:
            time, message_id = _stamp(task.status)
            if time == self._asked[0] and message_id in ("", self._asked[1]):
                return
        self._take_status(task.status)

    def conclude(self) -> SendResult:
        """The outcome of a task that has completed or waits."""
        artifacts = {id: "".join(pieces) for id, pieces in self._artifacts.items()}
        files = {id: found for id, found in self._files.items() if found}
        if self.state in QUESTIONS:
            return SendResult(
                context=self.context,
                question=self.said or QUESTIONS[self.state],
                for_reviewer=self._for_reviewer,
                task=self.task,
                artifacts=artifacts,
                asked=self._asked,
                files=files,
            )
        text = "\n\n".join(text.removesuffix("\n") for text in artifacts.values() if text)
        if not text and (text := self.said or "\n".join(self._remarks.values())):
            self._emit(text)
        return SendResult(text=text, context=self.context, files=files)

    def _name(self, task: str, context: str) -> None:
        self.task, self.context = task or self.task, context or self.context
        self.named.set()

    def _take_status(self, status: TaskStatus) -> None:
        self.state, self.said = status.state, _said(status.message)
        if status.state == TaskState.TASK_STATE_COMPLETED:
            self._files[""] = _files(status.message.parts)
        self._asked = _stamp(status) if status.state in QUESTIONS else None
        self._for_reviewer = status.state in QUESTIONS and _awaits_reviewer(status)
        key = status.message.message_id or self.said
        if status.state == TaskState.TASK_STATE_WORKING and self.said and key not in self._remarks:
            self._remarks[key] = self.said
            self._emit(ReasoningDelta(self.said))

    def _take_artifact(self, artifact: Artifact, append: bool) -> None:
        id = artifact.artifact_id
        self._files[id] = self._files.get(id, ()) * append + _files(artifact.parts)
        pieces = self._artifacts.setdefault(id, [])
        before = pieces[-1] if append and pieces else ""
        new = _content(artifact.parts, midline=before[-1:] not in ("", "\n"))
        if append:
            pieces += [new] if new else []
        else:
            shown, pieces[:] = "".join(pieces), [new]
            if new.strip() == shown.strip():
                return
            if not new.startswith(shown) and self._showing is not None:
                self._showing = f"before {id}"  # A delta cannot be taken back, so start afresh.
            new = new.removeprefix(shown)
        if new:
            self._emit(new if self._showing in (None, id) else f"\n\n{new}")
            self._showing = id


def _awaits_reviewer(status: TaskStatus) -> bool:
    """Whether the remote, if it is Retinue's server, lists more than plain questions."""
    listed = MessageToDict(status.message.metadata).get("pending")
    items = [item for item in listed if isinstance(item, dict)] if isinstance(listed, list) else []
    return any(item.get("kind") != "question" or item.get("for_reviewer") for item in items)


def _stamp(status: TaskStatus) -> tuple[str, str]:
    return status.timestamp.ToJsonString(), status.message.message_id


def _said(message: Message) -> str:
    return "\n".join(_text(part) for part in message.parts)


def _content(parts: Iterable[Part], midline: bool) -> str:
    """Text parts run together, as they are often single tokens. Any other gets its own line."""
    pieces: list[str] = []
    for part in parts:
        text = part.text if part.HasField("text") else "\n" * midline + _text(part) + "\n"
        if text:
            pieces.append(text)
            midline = not text.endswith("\n")
    return "".join(pieces)


def _files(parts: Iterable[Part]) -> tuple[Media, ...]:
    """The parts that are bytes, but for text with no name. One that is too large is left out."""
    files = []
    for part in parts:
        if part.HasField("raw") and (part.filename or not part.media_type.startswith("text/")):
            with suppress(UsageError):
                files.append(received_media(part.raw, part.filename, part.media_type))
    return tuple(files)


def _text(part: Part) -> str:
    if part.HasField("data"):
        return as_text(whole(MessageToDict(part.data)))
    if not part.HasField("raw"):
        return part.text or part.url
    if part.media_type.startswith("text/"):
        return part.raw.decode(errors="replace")
    return f"[{part.filename or 'file'}: {len(part.raw)} bytes]"


def whole(value: Any) -> Any:
    """Protobuf has made every number a float, and an order number should not read 7.0."""
    if isinstance(value, dict):
        return {key: whole(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
