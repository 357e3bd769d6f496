"""The faults of `chaos`: a store that loses a write, and a filter that spoils one call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from random import Random
from typing import Any, NamedTuple

from retinue.analysis.runs import name_in
from retinue.kernel import (
    AgentRequest,
    Asked,
    Attempt,
    Done,
    InvocationContext,
    ModelError,
    ModelRequest,
    ModelResponse,
    Record,
    Reply,
    RunStart,
    RunStop,
    StoreError,
    ToolError,
    ToolRequest,
    digest,
)
from retinue.sessions.memory import MemoryStore
from retinue.sessions.store import Batch, Lease
from retinue.testing.bench import AskModel, Steady, frames
from retinue.testing.models import ScriptedModel
from retinue.testing.recording import CALL_MODEL
from retinue.testing.replay import swap_model, swap_tool

INJECTED = "fault injected by chaos"
RAISED = ("model-error", "tool-error")
CRASHES = ("crash", "outage")
KINDS = (*CRASHES, *RAISED, "cut-stream", "empty", "garbage")
GARBAGE = (
    "qzx vlorp 0x7f mnnn",
    '{"result": [{"id": ',
    "<html><body><h1>502 Bad Gateway</h1></body></html>",
    "the the the the the the the the",
    "\ufffd\ufffd\ufffd null NaN",
)


class Fault(NamedTuple):
    """One thing to do to a run, at a `place` that is named alike in every trial."""

    kind: str
    place: str
    what: str
    delegated: bool = False  # Whether it spoils a reply that is all that its caller gets.

    @property
    def id(self) -> str:
        return f"{self.kind}:{self.place}"


class FailingStore(MemoryStore):
    """Loses the write at the place of `fault`. `writes` says what each one held, by its place."""

    def __init__(self, fault: Fault | None = None) -> None:
        super().__init__()
        self.place = fault.place if fault and fault.kind in CRASHES else None
        self.struck = False
        self.writes: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    async def append(self, lease: Lease, batch: Batch) -> None:
        # A write goes by the record that asked for it, since its number would depend on timing.
        name, held = _describe(batch.rows[-1])
        self._counts[name] += 1
        place = f"{name}:{self._counts[name]}"
        self.writes[place] = held
        if place == self.place:
            self.struck = True
            raise StoreError(f"The write was lost: {INJECTED}.")
        await super().append(lease, batch)


def _describe(record: Record) -> tuple[str, str]:
    if isinstance(record, Done | Attempt):
        verb, name = record.what.partition(" ")[0], name_in(record.what)
        step = {"model": "a model call", "ask": "a question", "call": name}.get(verb)
        edge = "end" if isinstance(record, Done) else "start"
        return f"{edge}:{record.key}", f"the {edge} of {step or f'the {verb} {name}'}"
    if isinstance(record, Asked):
        return f"ask:{record.key}", "a question"
    edge = {RunStart: "start", RunStop: "end"}.get(type(record), "resumption")
    return f"{edge}:run", f"the {edge} of the run"


class Saboteur(Steady):
    """Injects `fault`, once. `faults` are all that this trial would have had room for."""

    def __init__(self, fault: Fault | None = None, seed: int = 0) -> None:
        self.fault = fault
        self.random = Random(f"{seed} {fault and fault.id}")
        self.struck = False
        self.faults: list[Fault] = []
        self.calls: Counter[tuple[str, str]] = Counter()
        self.heard: set[tuple[str, str]] = set()  # Each agent, with a digest of what it was told.
        self._counts: Counter[tuple[str, str]] = Counter()
        self._entered: dict[tuple[str, str], str] = {}

    async def agent(
        self,
        ctx: InvocationContext,
        request: AgentRequest,
        call_next: Callable[[AgentRequest], Awaitable[Reply]],
    ) -> Reply | str:
        frame, agent = ctx._frame, request.agent
        self.heard.add((agent.name, digest([message.text for message in ctx.messages])))
        is_root = ctx.session_id == self.session_id and frame.key == "0"
        if is_root or agent.output_schema is not None:  # A typed reply is validated, or fails.
            return await call_next(request)
        # After a pause it is entered again, and that is the same call.
        if (call := (ctx.run_id, frame.key)) not in self._entered:
            self._entered[call] = self._place(ctx, "agent", agent.name)
        place = self._entered[call]
        if self._strikes("empty", place):
            return ""
        if self._strikes("garbage", place):
            return self.random.choice(GARBAGE)
        reply = await call_next(request)
        # One that only passes on what others said is covered by their faults.
        if reply.text and reply.agent == agent.name and not reply.said:
            for kind, what in ("empty", "nothing"), ("garbage", "garbage"):
                text = f"{' > '.join(ctx.path)} returns {what}"
                self.faults.append(Fault(kind, place, text, frame.private))
        return reply

    async def model(
        self, ctx: InvocationContext, request: ModelRequest, call_next: AskModel
    ) -> ModelResponse:
        place, path = self._place(ctx, "model", ctx.agent.name), " > ".join(ctx.path)
        self.faults.append(Fault("model-error", place, f"the model of {path} fails"))
        self.faults.append(Fault("cut-stream", place, f"the answer of {path} is cut short"))
        fails = self._strikes("model-error", place)
        if not (fails or self._strikes("cut-stream", place)):
            return await super().model(ctx, request, call_next)
        known = self.recall(ctx, request) or ModelResponse()
        cut = ModelResponse(known.text[: self.random.randrange(len(known.text) or 1)])
        error = ModelError(f"The provider is unavailable: {INJECTED}.", status=503)
        model = ScriptedModel([error if fails else cut.replace(finish="length"), known])
        swap_model(ctx, model)
        response = await call_next(request)
        self.struck = bool(model.requests)  # A filter, or a summary's own model, may have answered.
        if len(model.requests) < 2:
            return response
        self.calls["model", ctx.agent.name] += 1  # A filter has asked again.
        return known

    async def tool(
        self,
        ctx: InvocationContext,
        request: ToolRequest,
        call_next: Callable[[ToolRequest], Awaitable[Any]],
    ) -> Any:
        tool = request.tool

        def strikes(kind: str, what: str) -> bool:
            place = self._place(ctx, "tool", tool.name)
            self.faults.append(Fault(kind, place, what))
            return self._strikes(kind, place)

        async def run(ctx: InvocationContext, arguments: Any) -> Any:
            if strikes("tool-error", f"the tool {tool.name} of {' > '.join(ctx.path)} raises"):
                raise RuntimeError(INJECTED)
            return await tool.run(ctx, arguments)

        if tool.name == CALL_MODEL and strikes("model-error", "a call_model fails"):
            raise ToolError(f"The provider is unavailable: {INJECTED}.")
        if tool.name == CALL_MODEL or tool.is_control_flow or tool.delegates:
            return await call_next(request)
        return await call_next(swap_tool(request, run))

    def _place(self, ctx: InvocationContext, verb: str, name: str) -> str:
        """Count a call. Calls are numbered within their branch, where timing has no say."""
        branch = next((f"@{frame.key}" for frame in frames(ctx) if frame.branch), "")
        self.calls[verb, name] += 1
        self._counts[verb, name + branch] += 1
        return f"{name}{branch}:{self._counts[verb, name + branch]}"

    def _strikes(self, kind: str, place: str) -> bool:
        hit = not self.struck and self.fault is not None and self.fault[:2] == (kind, place)
        self.struck |= hit
        return hit
