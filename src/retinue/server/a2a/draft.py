"""A task's reply while it is being written."""

from __future__ import annotations

from a2a.types import TaskArtifactUpdateEvent

from retinue.kernel import events
from retinue.server.a2a.tasks import TaskView, artifact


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

    def hear(self, event: events.Event, *, past: bool) -> TaskArtifactUpdateEvent | None:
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
            artifact=artifact(text),
            append=append,
            last_chunk=last,
        )


def _under(key: str, places: set[str]) -> bool:
    while key and key not in places:
        key = key.rpartition(".")[0]
    return bool(key)
