"""Model requests, stored as "an earlier request plus these messages", and rebuilt exactly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from retinue.kernel.journal.history import render, starts_with
from retinue.kernel.journal.records import Requested
from retinue.kernel.types.messages import Message, ModelRequest, ToolSpec, Usage

FEW = 3  # The codec writes each message once, so this many take no more room than a base.


class WholeRequest(Struct, frozen=True, gc=False):
    """A stored request with its base filled in. Its messages are as stored, rendered or not."""

    number: int
    instruction: str
    messages: list[Message]
    tools: tuple[ToolSpec, ...]
    output_schema: dict[str, Any] | None


NOTHING = WholeRequest(0, "", [], (), None)


class Requests(Struct, eq=False):
    """The few earlier requests of a session that the next one may build on."""

    latest: WholeRequest = NOTHING
    by_agent: dict[str, WholeRequest] = {}
    by_call: dict[str, WholeRequest] = {}  # By the key of the call that made it, in this run.
    tools: list[ToolSpec] = []
    indexes: dict[str, list[int]] = {}  # In `tools`, by name.

    def copy(self) -> Requests:
        indexes = {name: numbers.copy() for name, numbers in self.indexes.items()}
        by_agent, by_call = self.by_agent.copy(), self.by_call.copy()
        return Requests(self.latest, by_agent, by_call, self.tools.copy(), indexes)

    def shorten(
        self, key: str, agent: str, model: str, request: ModelRequest, usage: Usage, rendered: bool
    ) -> Requested:
        """The shortest record of `request`, if it is the next to be added."""
        last = self.by_agent.get(agent, NOTHING)
        messages, tools, schema = request.messages, tuple(request.tools), request.output_schema
        base = keep = 0
        if len(messages) > FEW:
            for earlier in self.by_call.get(key.rpartition(".")[0], last), self.latest:
                if len(earlier.messages) > keep < (shared := _shared(earlier.messages, messages)):
                    base, keep = earlier.number, shared
        return Requested(
            key=key,
            agent=agent,
            usage=usage,
            model=model,
            base=base,
            keep=keep,
            messages=tuple(messages[keep:]),
            rendered=rendered,
            instruction=None if request.instruction == last.instruction else request.instruction,
            tools=None if tools == last.tools else tuple(map(self._index_or_spec, tools)),
            output_schema=None if schema == last.output_schema else schema or {},
            tool_choice=request.tool_choice,
        )

    def add(self, record: Requested) -> None:
        call, last = record.key.rpartition(".")[0], self.by_agent.get(record.agent, NOTHING)
        messages = list(record.messages)
        if record.keep:
            bases = {r.number: r for r in (self.by_call.get(call, last), last, self.latest)}
            messages = bases[record.base].messages[: record.keep]
            messages += record.messages
        schema = record.output_schema
        self.latest = self.by_agent[record.agent] = WholeRequest(
            number=self.latest.number + 1,
            instruction=last.instruction if record.instruction is None else record.instruction,
            messages=messages,
            tools=last.tools if record.tools is None else tuple(map(self._spec, record.tools)),
            output_schema=last.output_schema if schema is None else schema or None,
        )
        if len(messages) > FEW:
            self.by_call[call] = self.latest

    def rebuild(self, record: Requested, *, as_sent: bool = True) -> ModelRequest:
        """What the model was sent for the record that was added last, or else what was stored."""
        whole, renders = self.latest, as_sent and not record.rendered
        return ModelRequest(
            instruction=whole.instruction,
            messages=render(record.agent, whole.messages) if renders else whole.messages,
            tools=list(whole.tools),
            output_schema=whole.output_schema,
            tool_choice=record.tool_choice,
        )

    def _index_or_spec(self, tool: ToolSpec) -> ToolSpec | int:
        return next((n for n in self.indexes.get(tool.name, ()) if self.tools[n] == tool), tool)

    def _spec(self, tool: ToolSpec | int) -> ToolSpec:
        if isinstance(tool, int):
            return self.tools[tool]
        self.indexes.setdefault(tool.name, []).append(len(self.tools))
        self.tools.append(tool)
        return tool


def _shared(old: list[Message], new: Sequence[Message]) -> int:
    """How many messages the two start with in common."""
    if not starts_with(new, old):
        pairs = enumerate(zip(old, new, strict=False))
        return next((n for n, (a, b) in pairs if a != b), len(new))
    # Later requests are compared with `old` too, which is fast only for the very same objects.
    if old and old[0] is not new[0]:
        old[:] = new[: len(old)]
    return len(old)
