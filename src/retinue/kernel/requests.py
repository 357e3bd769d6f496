"""Model requests, stored as "an earlier request plus these", and rebuilt exactly."""

from __future__ import annotations

from typing import NamedTuple

from retinue.kernel.history import render
from retinue.kernel.messages import Message, ModelRequest, ToolSpec, Usage
from retinue.kernel.records import Requested


class Sent(NamedTuple):
    """A stored request made whole. Its messages are as stored, rendered or not."""

    number: int
    model: str
    request: ModelRequest


NOTHING = Sent(0, "", ModelRequest(messages=[], tools=[]))


class Requests:
    """The few earlier requests of a session that the next one may build on."""

    def __init__(self) -> None:
        self.latest = NOTHING
        self.by_agent: dict[str, Sent] = {}
        self.by_call: dict[str, Sent] = {}
        self.tools: list[ToolSpec] = []
        self.places: dict[str, list[int]] = {}

    def record(
        self, key: str, agent: str, model: str, request: ModelRequest, usage: Usage, rendered: bool
    ) -> Requested:
        """The shortest record of `request`."""
        messages, tools = list(request.messages), list(request.tools)
        base, keep = 0, 0
        for sent in self._bases(key, agent):
            shared = _shared(sent.request.messages, messages)  # type: ignore[arg-type]
            if shared > keep:
                base, keep = sent.number, shared
        _, last_model, last = self.by_agent.get(agent, NOTHING)
        schema = request.output_schema
        return Requested(
            key,
            agent,
            usage,
            None if model == last_model else model,
            base,
            keep,
            messages[keep:],
            rendered,
            None if request.instruction == last.instruction else request.instruction,
            None if tools == last.tools else [self._place(tool) for tool in tools],
            None if schema == last.output_schema else schema or {},
        )

    def add(self, record: Requested) -> None:
        _, model, last = self.by_agent.get(record.agent, NOTHING)
        messages = record.messages
        if record.keep:
            bases = {sent.number: sent for sent in self._bases(record.key, record.agent)}
            messages = [*bases[record.base].request.messages[: record.keep], *messages]
        schema = last.output_schema if record.output_schema is None else record.output_schema
        request = ModelRequest(
            instruction=last.instruction if record.instruction is None else record.instruction,
            messages=messages,
            tools=last.tools if record.tools is None else [self._tool(t) for t in record.tools],
            output_schema=schema or None,
        )
        sent = Sent(
            self.latest.number + 1, model if record.model is None else record.model, request
        )
        self.latest = self.by_agent[record.agent] = sent
        self.by_call[record.key.rpartition(".")[0]] = sent

    def rebuild(self, record: Requested) -> ModelRequest:
        """What the model was sent, for the record that was added last."""
        request = self.latest.request
        if record.rendered:
            return request
        return request.replace(messages=render(record.agent, request.messages))

    def _bases(self, key: str, agent: str) -> tuple[Sent, ...]:
        own = self.by_call.get(key.rpartition(".")[0]) or self.by_agent.get(agent, NOTHING)
        return (own,) if own is self.latest else (own, self.latest)

    def _place(self, tool: ToolSpec) -> ToolSpec | int:
        return next((n for n in self.places.get(tool.name, ()) if self.tools[n] == tool), tool)

    def _tool(self, tool: ToolSpec | int) -> ToolSpec:
        if isinstance(tool, int):
            return self.tools[tool]
        self.places.setdefault(tool.name, []).append(len(self.tools))
        self.tools.append(tool)
        return tool


def _shared(old: list[Message], new: list[Message]) -> int:
    """How many messages the two start with in common."""
    if new[: len(old)] == old:
        return len(old)
    return next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), len(new))
