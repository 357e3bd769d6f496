"""The faults of `chaos`: a store that loses a write, and a filter that spoils one call."""

from __future__ import annotations

from collections import Counter
from random import Random
from typing import Any, NamedTuple

from retinue.kernel import (
    AgentRequest,
    Asked,
    Attempt,
    Done,
    Hooks,
    InvocationContext,
    ModelError,
    ModelRequest,
    ModelResponse,
    Record,
    Reply,
    Resumed,
    RunStart,
    RunStop,
    Settled,
    StepRequest,
    StoreError,
    ToolRequest,
    call_stack,
    digest,
    invoke,
)
from retinue.sessions.memory import MemoryStore
from retinue.sessions.store import Batch, Lease
from retinue.testing.foreign.agent import RequestAgent
from retinue.testing.foreign.routes import UNNAMED
from retinue.testing.models import ScriptedModel
from retinue.testing.replay.effects import NextTool, StandInTool
from retinue.testing.replay.filter import NextAgent, NextModel, ask_instead
from retinue.testing.replay.recording import CALL_MODEL, is_foreign
from retinue.testing.system.repeated import ResponseCache
from retinue.tools.toolset import LISTING_STEPS

INJECTED = "fault injected by chaos"
CRASHES = ("crash", "outage")
KINDS = (*CRASHES, "model-error", "tool-error", "step-error", "cut-stream", "empty", "garbage")
GARBAGE = (
    "qzx vlorp 0x7f mnnn",
    '{"result": [{"id": ',
    "<html><body><h1>502 Bad Gateway</h1></body></html>",
    "the the the the the the the the",
    "\ufffd\ufffd\ufffd null NaN",
)


class Fault(NamedTuple):
    """One thing to do to a run, at a `position` that is named alike in every try.

    A fault `must_show` if it is an error, or spoils a reply that is all that its caller gets.
    """

    kind: str
    position: str
    what: str
    must_show: bool = True

    @property
    def id(self) -> str:
        return f"{self.kind}:{self.position}"


class FailingStore(MemoryStore):
    """Loses the write at the position of `fault`. `writes` says what each held, by its position."""

    def __init__(self, fault: Fault | None = None) -> None:
        super().__init__()
        self.position = fault.position if fault and fault.kind in CRASHES else None
        self.struck = False
        self.writes: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    async def append(self, lease: Lease, batch: Batch) -> bool:
        # Timing decides which records share a write, so a write goes by any record that it holds.
        held = {}
        for name, what in filter(None, map(_describe, batch.rows)):
            self._counts[name] += 1
            held[f"{name}:{self._counts[name]}"] = what
        self.writes.update(list(held.items())[-1:])
        if self.position in held:
            self.struck = True
            raise StoreError(f"The write was lost: {INJECTED}.")
        return await super().append(lease, batch)


def _describe(record: Record) -> tuple[str, str] | None:
    """A name and a description for a record whose loss changes what a resume does."""
    if isinstance(record, Done | Attempt):
        kind, name = record.operation.kind, record.operation.name
        step = {"model": "a model call", "ask": "a question", "call": name}.get(kind)
        edge = "end" if isinstance(record, Done) else "start"
        return f"{edge}:{record.key}", f"the {edge} of {step or f'the {kind} {name}'}"
    if isinstance(record, Asked):
        return f"ask:{record.key}", "a question"
    if isinstance(record, Settled):
        return "shared:run", "the run's change of shared keys"
    edge = {RunStart: "start", RunStop: "end", Resumed: "resumption"}.get(type(record), "")
    return (f"{edge}:run", f"the {edge} of the run") if edge else None


class FaultInjector(ResponseCache):
    """Injects `fault`, once. `faults` are all that this try would have had room for."""

    def __init__(self, fault: Fault | None = None, seed: int = 0) -> None:
        self.fault = fault
        self.random = Random(f"{seed} {fault and fault.id}")
        self.innermost = Hooks(tool=(self._spoil_tool,))
        self.step_swaps = (self._spoil_step,)
        self.struck = False
        self.faults: list[Fault] = []
        self.calls: Counter[tuple[str, str]] = Counter()
        self.heard: set[tuple[str, str]] = set()  # Each agent, with a digest of what it was told.
        self._counts: Counter[tuple[str, str]] = Counter()
        self._entered: dict[tuple[str, str], str] = {}

    async def agent(
        self, ctx: InvocationContext, request: AgentRequest, call_next: NextAgent
    ) -> Reply | str:
        agent = request.agent
        self.heard.add((agent.name, digest([message.text for message in ctx.messages])))
        if is_foreign(ctx.run_id) and not (
            isinstance(agent, RequestAgent) and agent.name != UNNAMED
        ):
            return await call_next(request)
        is_root = ctx.session_id == self.watcher.session_id and ctx.key == "0"
        if is_root or agent.output_schema is not None:  # A typed reply is validated, or fails.
            return await call_next(request)
        # After a pause the agent is entered again, and that is the same call.
        if (call := (ctx.run_id, ctx.key)) not in self._entered:
            self._entered[call] = self._count(ctx, "agent", agent.name)
        position = self._entered[call]
        if self._strikes("empty", position):
            return ""
        if self._strikes("garbage", position):
            return self.random.choice(GARBAGE)
        reply = await call_next(request)
        # An agent that only passes on what others said is covered by their faults.
        if reply.text and reply.agent == agent.name and not reply.said:
            for kind, what in ("empty", "nothing"), ("garbage", "garbage"):
                text = f"{' > '.join(ctx.path)} returns {what}"
                self.faults.append(Fault(kind, position, text, ctx.run_log.called[ctx.key].private))
        return reply

    async def model(
        self, ctx: InvocationContext, request: ModelRequest, call_next: NextModel
    ) -> ModelResponse:
        position, path = self._count(ctx, "model", ctx.agent.name), " > ".join(ctx.path)
        cut_fails = not getattr(ctx.agent, "allow_cutoff", False)
        self.faults += [
            Fault("model-error", position, f"the model of {path} fails"),
            Fault("cut-stream", position, f"the answer of {path} is cut short", cut_fails),
        ]
        fails = self._strikes("model-error", position)
        if not (fails or self._strikes("cut-stream", position)):
            return await super().model(ctx, request, call_next)
        known = await self.recall(ctx, request) or ModelResponse()
        cut = ModelResponse(known.text[: self.random.randrange(len(known.text) or 1)])
        error = ModelError(f"The provider is unavailable: {INJECTED}.", status=503)
        model = ScriptedModel([error if fails else cut.replace(finish="length"), known])
        response = await ask_instead(ctx, model, request, call_next)
        self.struck = bool(model.requests)  # A filter may have answered in the model's place.
        if len(model.requests) < 2:
            return response
        self.calls["model", ctx.agent.name] += 1  # A filter has asked again.
        return known

    async def _spoil_tool(
        self, ctx: InvocationContext, request: ToolRequest, call_next: NextTool
    ) -> Any:
        tool = request.tool
        if tool.is_control_flow or tool.delegates:
            return await call_next(request)

        async def run(ctx: InvocationContext, arguments: Any) -> Any:
            kind, what = "tool-error", f"the tool {tool.name} of {' > '.join(ctx.path)} raises"
            if tool.name == CALL_MODEL:
                kind, what = "model-error", "a call_model fails"
            if self._fails(ctx, kind, "tool", tool.name, what):
                raise getattr(tool, "fails_with", RuntimeError)(INJECTED)
            return await tool.run(ctx, arguments)

        swapped: Any = StandInTool(tool, run)
        return await call_next(request.replace(tool=swapped))

    def _spoil_step(self, ctx: InvocationContext, step: StepRequest) -> StepRequest:
        async def run(*args: Any) -> Any:
            what = f"the step {step.name} of {' > '.join(ctx.path)} raises"
            if self._fails(ctx, "step-error", "step", step.name, what):
                raise RuntimeError(INJECTED)
            return await invoke(ctx, step.fn, *args)

        return step if step.name in LISTING_STEPS else step.replace(fn=run)

    def _fails(self, ctx: InvocationContext, kind: str, verb: str, name: str, what: str) -> bool:
        self.faults.append(Fault(kind, self._count(ctx, verb, name), what))
        return self._strikes(kind, self.faults[-1].position)

    def _count(self, ctx: InvocationContext, verb: str, name: str) -> str:
        """Count a call, and name its position: its number in its branch, which timing leaves be."""
        branches = (f"@{e.key}" for e in call_stack(ctx) if e.operation.kind == "branch")
        branch = next(branches, "")
        self.calls[verb, name] += 1
        self._counts[verb, name + branch] += 1
        return f"{name}{branch}:{self._counts[verb, name + branch]}"

    def _strikes(self, kind: str, position: str) -> bool:
        hit = not self.struck and self.fault is not None and self.fault[:2] == (kind, position)
        self.struck |= hit
        return hit
