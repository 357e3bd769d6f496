"""Model requests, stored as "an earlier request plus these", and rebuilt exactly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from retinue.kernel.journal.history import render
from retinue.kernel.journal.records import Requested
from retinue.kernel.types.messages import Message, ModelRequest, ToolSpec, Usage


class Sent(Struct, frozen=True, gc=False):
    """A stored request made whole. Its messages are as stored, rendered or not."""

    number: int
    model: str
    instruction: str
    messages: list[Message]
    tools: Sequence[ToolSpec]
    output_schema: dict[str, Any] | None

    @property
    def request(self) -> ModelRequest:
        return ModelRequest(
            instruction=self.instruction,
            messages=self.messages,
            tools=list(self.tools),
            output_schema=self.output_schema,
        )


FEW = 3  # A store spells each message out once, so this many are as short as a base.
NOTHING = Sent(0, "", "", [], (), None)


class Requests(Struct, eq=False):
    """The few earlier requests of a session that the next one may build on."""

    latest: Sent = NOTHING
    by_agent: dict[str, Sent] = {}
    by_call: dict[str, Sent] = {}
    tools: list[ToolSpec] = []
    places: dict[str, list[int]] = {}

    def record(
        self, key: str, agent: str, model: str, request: ModelRequest, usage: Usage, rendered: bool
    ) -> Requested:
        """Add `request`, whose list of messages is kept, and return its shortest record."""
        last = self.by_agent.get(agent, NOTHING)
        messages: list[Message] = request.messages  # type: ignore[assignment]
        instruction, tools, schema = request.instruction, request.tools, request.output_schema
        base, keep, call = 0, 0, None
        if len(messages) > FEW:
            call = key.rpartition(".")[0]
            for sent in self.by_call.get(call, last), self.latest:
                if len(sent.messages) > keep < (shared := _shared(sent.messages, messages)):
                    base, keep = sent.number, shared
        listed = None
        if tools is not last.tools and (tools := tuple(tools)) != last.tools:
            listed = tuple(map(self._place, tools))
        sent = Sent(self.latest.number + 1, model, instruction, messages, tools, schema)
        self.latest = self.by_agent[agent] = sent
        if call is not None:
            self.by_call[call] = sent
        return Requested(
            key,
            agent,
            usage,
            None if model == last.model else model,
            base,
            keep,
            tuple(messages[keep:] if keep else messages),
            rendered,
            None if instruction == last.instruction else instruction,
            listed,
            None if schema == last.output_schema else schema or {},
        )

    def add(self, record: Requested) -> None:
        """Add a request that was read back."""
        call, last = record.key.rpartition(".")[0], self.by_agent.get(record.agent, NOTHING)
        messages = list(record.messages)
        if record.keep:
            bases = {s.number: s for s in (self.by_call.get(call, last), last, self.latest)}
            messages = [*bases[record.base].messages[: record.keep], *messages]
        self.latest = self.by_agent[record.agent] = Sent(
            self.latest.number + 1,
            last.model if record.model is None else record.model,
            last.instruction if record.instruction is None else record.instruction,
            messages,
            last.tools if record.tools is None else tuple(map(self._tool, record.tools)),
            last.output_schema if record.output_schema is None else record.output_schema or None,
        )
        if len(messages) > FEW:
            self.by_call[call] = self.latest

    def rebuild(self, record: Requested) -> ModelRequest:
        """What the model was sent, for the record that was added last."""
        request = self.latest.request
        if record.rendered:
            return request
        return request.replace(messages=render(record.agent, request.messages))

    def _place(self, tool: ToolSpec) -> ToolSpec | int:
        """Its place if the session has it. Else it gets one, and is spelled out this once."""
        for place in self.places.get(tool.name, ()):
            if self.tools[place] == tool:
                return place
        return self._tool(tool)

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
