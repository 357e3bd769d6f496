"""One request of a crew to a model, as an agent that a test can run, replay or replace."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from retinue.kernel import (
    BaseAgent,
    InvocationContext,
    Message,
    ModelChoice,
    ModelRequest,
    ModelResponse,
    ToolCall,
    digest,
)
from retinue.models.turns import as_object
from retinue.testing.foreign.routes import addressee
from retinue.testing.models import FunctionModel
from retinue.testing.replay.recording import PERSONA


class RequestAgent(BaseAgent):
    """Asks `model` what the crew's agent `name` asked. `allowed` are the crew's allowed tools."""

    allow_cutoff = True  # The crew is told of the cut, and does with it what it would.

    def __init__(
        self, name: str, request: ModelRequest, model: ModelChoice, allowed: Collection[str]
    ) -> None:
        super().__init__("member")
        self.name = name  # A crew may have a "user", which no real agent may be called.
        self.request = request.replace(messages=[_as_own(name, m) for m in request.messages])
        self.model = model
        self.allowed = allowed

    async def run(self, ctx: InvocationContext) -> str:
        return (await ctx.generate(self.request, allow_cutoff=True)).text

    async def play(self, ctx: InvocationContext, text: str, transfer: str | None) -> str:
        """Answer as a persona does, in the form that the request asks for."""
        response = ModelResponse(text)
        if transfer is not None:
            response = ModelResponse(text, [self._handoff(transfer)])
        elif (data := as_object(text)) is not None and (tool := self._output_tool()):
            response = ModelResponse("", [ToolCall(tool, data)])
        model = FunctionModel(lambda _: response, name=PERSONA)
        return (await ctx.generate(self.request, model=model)).text

    def _handoff(self, to: str) -> ToolCall:
        for tool in self.request.tools:
            required = tool.parameters.get("required", [])
            for call in ToolCall(tool.name), ToolCall(tool.name, dict.fromkeys(required[:1], to)):
                if addressee(call, [to]) == to:
                    return call
        return ToolCall(f"transfer_to_{to}")

    def _output_tool(self) -> str | None:
        """The tool through which the request wants data, as some frameworks have it given."""
        choice = self.request.tool_choice
        if choice != "required":
            return None if choice == "none" else choice
        offered = [tool.name for tool in self.request.tools]
        candidates = [name for name in offered if name in self.allowed] or offered
        return candidates[-1] if len(candidates) == 1 else None


def comparable(request: ModelRequest, opaque: Mapping[str, object]) -> ModelRequest:
    """`request` without what differs from process to process: its ids, and its order of tools.

    Each reply gets back the reasoning that `opaque` holds under the id of its first call.
    """
    ids: dict[str, str] = {}
    messages: list[Message] = []
    for message in request.messages:
        calls: list[ToolCall] = []
        for call in message.tool_calls:
            ids[call.id] = digest([len(messages), len(calls)])[:9]
            calls.append(call.replace(id=ids[call.id]))
        kept = opaque.get(message.tool_calls[0].id) if calls else None
        answers = ids.get(message.call_id, message.call_id)
        messages.append(message.replace(tool_calls=tuple(calls), call_id=answers, opaque=kept))
    return request.replace(messages=messages, tools=sorted(request.tools, key=lambda t: t.name))


def _as_own(name: str, message: Message) -> Message:
    return message if message.role == "user" else message.replace(agent=name)
