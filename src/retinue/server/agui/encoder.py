"""A run's events, encoded as those of AG-UI."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from ag_ui import core as ui

from retinue.kernel import Message, Pending, ToolCall, ancestors, as_text, digest, events
from retinue.server.agui.history import ClientHistory

UiEvent = ui.BaseEvent | dict[str, str]
UiEvents = Iterator[UiEvent]


class AgUiEncoder:
    """Takes each event of one run, in order. What is said within a delegation stays private."""

    def __init__(self, run_id: str, history: ClientHistory) -> None:
        self._run_id = run_id
        self._history = history
        self._sent: dict[str, ui.AssistantMessage | ui.ToolMessage] = {}
        self._private: set[str] = set()
        self._steps: Counter[str] = Counter()
        self._speaking: dict[str, tuple[ui.AssistantMessage, list[str]]] = {}  # By key.
        self._thinking: dict[str, str] = {}  # Message ids, by key.
        self._tries: Counter[str] = Counter()
        self._spoken: set[str] = set()  # The keys at or below which something was said.
        self._calls: set[str] = set()  # The ids of the tool calls that were shown.
        self._answered = {m.tool_call_id for m in history.recent if m.role == "tool"}
        self._call_ids: dict[str, str] = {}  # By the key of the tool's step, and by pending id.

    def encode(self, event: events.Event) -> UiEvents:
        if isinstance(event, events.AgentStart | events.AgentEnd):
            yield from self._agent(event)
        elif self._private and not self._private.isdisjoint(_ancestry(event.key)):
            return
        elif isinstance(event, events.TextDelta) and event.text:
            yield from self._text_delta(event, event.text)
        elif isinstance(event, events.ReasoningDelta) and event.text:
            yield from self._reasoning_delta(event)
        elif isinstance(event, events.ModelRetry):
            yield from self._end_messages(event.key)
        elif isinstance(event, events.ModelEnd):
            yield from self._text_end(event, event.text)
            for call in event.tool_calls:
                yield from self.call(event.key, event.agent, call)
        elif isinstance(event, events.ToolCalled):
            self._call_ids[event.key] = event.call_id
            call = ToolCall(event.tool, event.arguments, event.call_id)
            yield from self.call(event.key, event.agent, call)
        elif isinstance(event, events.Waiting) and event.key in self._call_ids:
            self._call_ids[event.pending.id] = self._call_ids[event.key]
        elif isinstance(event, events.ToolExecuted) and event.call_id in self._calls:
            if event.call_id in self._answered:
                return
            id, text = self._id("result", event.call_id), event.text
            self._sent[id] = ui.ToolMessage(id=id, tool_call_id=event.call_id, content=text)
            yield ui.ToolCallResultEvent(message_id=id, tool_call_id=event.call_id, content=text)

    def call_of(self, pending: Pending) -> str | None:
        """The id of the shown tool call that `pending` is about."""
        return self._call_ids.get(pending.id)

    def close(self) -> UiEvents:
        """End all that is open, as the protocol requires before a run finishes."""
        yield from self._end_messages("")
        for name in +self._steps:
            yield ui.StepFinishedEvent(step_name=name)
        self._steps.clear()

    def finish(self, said: Sequence[Message], *, snapshot: bool) -> UiEvents:
        """Leave the client with what the run `said` in the conversation, and no other text.

        A stream cannot take back a draft that was retried, or a router's aside. A snapshot can.
        """
        texts = {m.text: m.agent for m in said if m.role == "assistant" and m.text}
        messages, known = dict[str, ui.Message](), self._history.recent
        start = max((n for n, m in enumerate(known) if m.role == "user"), default=0)
        shown = {m.content for m in known[start:] if m.role == "assistant"}
        for id, sent in self._sent.items():
            if sent.role == "tool" or sent.tool_calls or sent.content in texts:
                messages[id] = sent
                shown.add(sent.content if sent.role == "assistant" else None)
            else:
                snapshot = True
        for text, agent in texts.items():
            if text not in shown:
                id = self._id("said", text)
                messages[id] = ui.AssistantMessage(id=id, name=agent, content=text)
                yield ui.TextMessageStartEvent(message_id=id, role="assistant", name=agent)
                yield ui.TextMessageContentEvent(message_id=id, delta=text)
                yield ui.TextMessageEndEvent(message_id=id)
        if snapshot or self._history.is_corrected:
            messages = {message.id: message for message in self._history.whole()} | messages
            yield ui.MessagesSnapshotEvent(messages=list(messages.values()))

    def _agent(self, event: events.AgentStart | events.AgentEnd) -> UiEvents:
        # One agent may be active twice at once, and a step's name may not.
        if isinstance(event, events.AgentStart):
            if event.message is not None:
                self._private.add(event.key)
            self._steps[event.agent] += 1
            if self._steps[event.agent] == 1:
                yield ui.StepStartedEvent(step_name=event.agent)
            return
        yield from self._end_messages(event.key)
        if event.key not in self._spoken and self._private.isdisjoint(_ancestry(event.key)):
            yield from self._text_end(event, event.text)
        if self._steps[event.agent]:
            self._steps[event.agent] -= 1
            if not self._steps[event.agent]:
                yield ui.StepFinishedEvent(step_name=event.agent)

    def _text_delta(self, event: events.Event, text: str) -> UiEvents:
        if event.key not in self._speaking:
            yield from self._end_messages(event.key)
            self._tries[event.key] += 1
            id = self._id(event.key, self._tries[event.key])
            self._sent[id] = message = ui.AssistantMessage(id=id, name=event.agent)
            self._speaking[event.key] = message, []
            self._spoken.update(_ancestry(event.key))
            yield ui.TextMessageStartEvent(message_id=id, role="assistant", name=event.agent)
        message, pieces = self._speaking[event.key]
        pieces.append(text)
        # A model of the SDK costs five times as much, and nearly all events are deltas.
        yield {"type": "TEXT_MESSAGE_CONTENT", "messageId": message.id, "delta": text}

    def _text_end(self, event: events.Event, text: str) -> UiEvents:
        """Finish a message whose whole is `text`, of which the deltas may have given any part."""
        shown = "".join(self._speaking[event.key][1]) if event.key in self._speaking else ""
        if not text.startswith(shown):
            yield from self._end_messages(event.key)
            shown = ""
        if rest := text.removeprefix(shown):
            yield from self._text_delta(event, rest)
        yield from self._end_messages(event.key)

    def _reasoning_delta(self, event: events.ReasoningDelta) -> UiEvents:
        if event.key not in self._thinking:
            self._tries["reasoning"] += 1
            id = self._id("reasoning", event.key, self._tries["reasoning"])
            self._thinking[event.key] = id
            yield ui.ReasoningStartEvent(message_id=id)
            yield ui.ReasoningMessageStartEvent(message_id=id, role="reasoning")
        id = self._thinking[event.key]
        yield ui.ReasoningMessageContentEvent(message_id=id, delta=event.text)

    def _end_messages(self, root: str) -> UiEvents:
        """End the messages that are open at or below `root`."""
        for key in [key for key in self._thinking if root in ("", *_ancestry(key))]:
            id = self._thinking.pop(key)
            yield ui.ReasoningMessageEndEvent(message_id=id)
            yield ui.ReasoningEndEvent(message_id=id)
        for key in [key for key in self._speaking if root in ("", *_ancestry(key))]:
            message, pieces = self._speaking.pop(key)
            message.content = "".join(pieces)
            yield ui.TextMessageEndEvent(message_id=message.id)

    def call(self, key: str, agent: str, call: ToolCall) -> UiEvents:
        """Show a call once, though its model announces it and each resume starts it again."""
        if call.id in self._calls:
            return
        id, arguments = call.id, as_text(call.arguments)
        self._calls.add(id)
        parent = self._id(key, self._tries[key] or 1)
        is_new = parent not in self._sent
        message = self._sent.setdefault(parent, ui.AssistantMessage(id=parent, name=agent))
        assert message.role == "assistant"
        function = ui.FunctionCall(name=call.name, arguments=arguments)
        message.tool_calls = [*(message.tool_calls or ()), ui.ToolCall(id=id, function=function)]
        if is_new:  # A call's own events have no place for the name of who makes it.
            yield ui.TextMessageStartEvent(message_id=parent, role="assistant", name=agent)
            yield ui.TextMessageEndEvent(message_id=parent)
        yield ui.ToolCallStartEvent(
            tool_call_id=id, tool_call_name=call.name, parent_message_id=parent
        )
        yield ui.ToolCallArgsEvent(tool_call_id=id, delta=arguments)
        yield ui.ToolCallEndEvent(tool_call_id=id)

    def _id(self, *about: object) -> str:
        return digest([self._run_id, *about], 12)


def _ancestry(key: str) -> list[str]:
    return [key, *ancestors(key)]
