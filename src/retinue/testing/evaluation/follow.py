"""Today's agent, led through a recorded conversation. Nothing is asked, and nothing runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, NoReturn

from retinue.kernel import (
    IMPORTED,
    SHARED,
    TEMP,
    AgentRequest,
    Allow,
    BaseFilter,
    Codec,
    Decision,
    Done,
    Hooks,
    InvocationContext,
    ModelError,
    ModelRequest,
    ModelResponse,
    Pending,
    Reply,
    RetinueError,
    Retry,
    RunCancelled,
    RunInContext,
    RunStart,
    SessionLog,
    StepLog,
    StepRequest,
    ToolRequest,
    ancestors,
    call_stack,
    render,
    visible,
)
from retinue.runner import Runner, RunResult
from retinue.runner.override import Override
from retinue.sessions import Header
from retinue.sessions.names import new_header
from retinue.sessions.tasks import parent_of
from retinue.sessions.writer import SessionWriter
from retinue.testing.evaluation.reports import StepGap
from retinue.testing.evaluation.work import overriding
from retinue.testing.models import FunctionModel
from retinue.testing.replay.effects import NextTool, is_own_code, repeat_step, repeat_tool
from retinue.testing.replay.filter import NextAgent, NextModel, ask_instead
from retinue.testing.replay.recording import StepAnswer, ToolAnswer
from retinue.tools.toolset import LISTING_STEPS

# Given today's request as its filters left it, it returns the model's answer.
Ask = Callable[[InvocationContext, ModelRequest], Awaitable[ModelResponse]]
ERASED = "(an erased temp: value)"


class RecordedCall(NamedTuple):
    """A model call in a recorded conversation. `filtered` passes today's request to an `Ask`."""

    header: Header
    context: RunInContext
    step: StepLog
    filtered: Callable[[Ask], Awaitable[ModelResponse]]

    @property
    def place(self) -> str:
        return f"{self.context.run.id}/{self.step.key}"

    @property
    def purpose(self) -> list[str]:
        """Keeps apart the answers to equal requests, so that each is a sample of its own."""
        return [self.header.user_id, self.header.id, self.place]

    def gap(self, reason: str) -> StepGap:
        return StepGap(self.header.id, self.header.user_id, self.place, reason)


Visit = Callable[[RecordedCall], Awaitable[None]]


async def follow(
    runner: Runner, header: Header, log: SessionLog, visit: Visit, deps: Any
) -> StepGap | None:
    """Visit each recorded model call. Returns the step from which that was not possible."""
    id, user = header.id, header.user_id
    for number, context in enumerate(log.in_context()):
        start, follower = context.run.start, Follower(header, context, visit)
        given = {write.key for write in start.writes}
        state = {
            key: ERASED if _is_erased(key, value) else value
            for key, value in visible(context.state).items()
            if number == 0 or key in given or key.startswith(SHARED)
        }
        try:
            with overriding(follower.override):
                if parent_of(id):
                    result = await _begin_task(runner, header, start, deps)
                else:
                    result = await runner.run(
                        context.run.message,
                        session_id=id,
                        user_id=user,
                        state=state,
                        deps=deps,
                        media=start.media,
                        caller=start.caller,
                    )
                while (decisions := follower.decisions(result)) or follower.ended_waits():
                    result = await runner.resume(id, decisions, user_id=user, deps=deps)
            reason = f"today's agent ends the turn before this step, as {result.status}"
            is_short = result.status != "ok" and context.run.status == "ok"
        except RetinueError as error:
            reason = follower.lost or f"today's agent fails here: {error}"
            is_short = context.run.status == "ok" and not isinstance(error, RunCancelled)
        if follower.lost or follower.due or is_short:
            key = next(iter(follower.due), follower.latest)
            return StepGap(id, user, f"{start.run_id}/{key}", reason)
        await runner.cancel(id, user_id=user)
    return None


async def _begin_task(runner: Runner, header: Header, start: RunStart, deps: Any) -> RunResult:
    """Only its first record says which call a background task makes, so resume from that."""
    task = new_header(runner.app_name, header.user_id, header.id, may_be_task=True)
    rows = Codec().encode_all([start.replace(agent=runner.agent.name)])
    await runner.session_service.store.create(task.replace(status="running"), rows, {})
    return await runner.resume(header.id, user_id=header.user_id, deps=deps)


class Follower(BaseFilter):
    """Pairs each verb of today's run with a step of the recorded one, and gives that result.

    Verbs pair up by name within the agent that uses them, so a step that is gone shifts no other.
    """

    observes_only = True  # Nobody reads its runs' deltas, so none need be held back.

    def __init__(self, header: Header, context: RunInContext, visit: Visit) -> None:
        self.header, self.context, self.visit, self.run = header, context, visit, context.run
        self.steps = steps = context.run.steps()
        self.is_imported = context.run.start.agent == IMPORTED
        self.lost = ""  # What today's run did that the recorded one did not.
        self.latest = "0"
        self.parents = {step.parent for step in steps.values()}
        self.unused: dict[tuple[str, str], list[StepLog]] = {}  # By kind, and the agent's key.
        self.due: dict[str, StepLog] = {}  # The model calls that are still to be compared.
        self.has_erased = any(_is_erased(*item) for item in context.state.items())
        for key, step in steps.items():
            for number, write in enumerate(step.writes):
                if _is_erased(write.key, write.value) and write.how != "delete":
                    step.writes[number], self.has_erased = write._replace(value=ERASED), True
            above = [steps[k] for k in ancestors(key) if k in steps]
            owner = next((other.key for other in above if other.kind == "call"), "")
            nested = bool(above) and above[0].kind == "model"  # Such as a summary of the history.
            if step.kind == "call":
                self.unused.setdefault(("call", ""), []).append(step)
            else:
                self.unused.setdefault((step.kind + "+" * nested, owner), []).append(step)
            is_optional = nested or self.run.is_checking(key) or self.run.status == "blocked"
            if step.kind == "model" and step.result and not is_optional:
                self.due[key] = step
        self.paired: dict[str, StepLog] = {}  # By today's key.
        if parent_of(header.id) and steps:  # A task's root passes no filter.
            self.paired["0"] = self.unused["call", ""].pop(0)
        self._asks: dict[str, Ask] = {}
        self._writer: SessionWriter | None = None
        self._ended: list[Done] = []  # Results for today's waits, which the next resume adds.

    def override(self, writer: SessionWriter) -> Override:
        self._writer = writer
        while self._ended:
            writer.append(self._ended.pop())
        innermost = Hooks(model=(self._ask,), tool=(self._swap_tool,))
        return Override(filters=[self], innermost=innermost, step_swaps=(self._swap_step,))

    def ended_waits(self) -> bool:
        """End each open sleep or wait as its recorded one ended. Returns whether there was one."""
        run = self._writer and self._writer.journal.run
        assert run
        for key in run.open_waits():
            operation = run.awaited[key].operation
            owner = self.paired.get(next(above for above in ancestors(key) if above in run.called))
            waits = self.unused.get((operation.kind, owner.key), []) if owner else []
            if step := next((s for s in waits if s.operation == operation and s.status), None):
                waits.remove(step)
                self._ended += [Done(key, operation, step.result)] * (step.status == "ok")
        return bool(self._ended)

    def decisions(self, result: RunResult) -> dict[str, Decision]:
        return {item.id: found for item in result.pending if (found := self._decide(item))}

    def _decide(self, pending: Pending) -> Decision | None:
        if pending.kind != "question":  # What is allowed is only answered from the record.
            return Allow() if pending.kind == "approval" else Retry()
        for step in self.steps.values():
            for asked, decision in step.asked:
                if (asked.kind, asked.prompt) == (pending.kind, pending.prompt):
                    step.asked.remove((asked, decision))
                    return decision
        return None

    async def agent(
        self, ctx: InvocationContext, request: AgentRequest, call_next: NextAgent
    ) -> Reply:
        if self.run.status == "blocked" or not self.run.called:
            return self.run.reply  # A guard took the turn, or its message only joined the history.
        self._pair(ctx, "call", request.agent.name)
        return await call_next(request)

    async def model(
        self, ctx: InvocationContext, request: ModelRequest, call_next: NextModel
    ) -> ModelResponse:
        nested = [*call_stack(ctx)][1].operation.kind == "model"
        step = self._pair(ctx, "model" + "+" * nested)
        step = self._finished(ctx, step, f"asks the model of {ctx.agent.name!r}")
        if step.failure:
            raise step.failure.replace(path=()).error()
        first = next(iter(self.due), step.key)
        if step.key in self.due and first != step.key and not self._side_by_side(first, step.key):
            self._lose(ctx, f"asks {ctx.agent.name!r} before {self.due[first].path[-1]!r}")
        if steering := [message for message in step.messages if message.role == "user"]:
            for message in steering:
                ctx.say(message)
            request = request.replace(
                messages=render(ctx.agent.name, [*request.messages, *steering])
            )

        async def through_filters(ask: Ask) -> ModelResponse:
            self._asks[ctx.key] = ask
            try:
                return await call_next(request)
            finally:
                del self._asks[ctx.key]  # It holds whole requests, and in a cycle of references.

        await self.visit(RecordedCall(self.header, self.context, step, through_filters))
        self.due.pop(step.key, None)
        response: ModelResponse = step.result
        return response

    async def tool(self, ctx: InvocationContext, request: ToolRequest, call_next: NextTool) -> Any:
        step = self._pair(ctx, "tool", ctx.run_log.invoked[ctx.key].call.name)
        # Format 1 has no record of a delegation that is unfinished, only of the steps below it.
        uses_verbs = step.key in self.parents if step else request.tool.reentrant
        if uses_verbs:
            return await call_next(request)
        return self._repeat(ctx, request)

    async def _ask(
        self, ctx: InvocationContext, request: ModelRequest, call_next: NextModel
    ) -> ModelResponse:
        texts = (message.text for message in request.messages)
        if self.has_erased and any(ERASED in text for text in (request.instruction, *texts)):
            raise ModelError("Its request holds a temp: value, which the record does not keep.")
        response = await self._asks[ctx.key](ctx, request)
        return await ask_instead(ctx, FunctionModel(lambda _: response), request, call_next)

    async def _swap_tool(
        self, ctx: InvocationContext, request: ToolRequest, call_next: NextTool
    ) -> Any:
        return await call_next(request) if is_own_code(request.tool) else self._repeat(ctx, request)

    def _repeat(self, ctx: InvocationContext, request: ToolRequest) -> Any:
        step = self._finished(ctx, self.paired.get(ctx.key), f"calls {request.name!r}")
        if step.failure:
            ctx.abort(step.failure.error())
        for message in step.messages[:-1]:  # What it said beside its result, as a handoff does.
            ctx.say(message)
        return repeat_tool(ctx, ToolAnswer(step.result, step.writes, step.messages[-1].media))

    def _swap_step(self, ctx: InvocationContext, request: StepRequest) -> StepRequest:
        step = self._pair(ctx, "step", request.name)
        if request.name in LISTING_STEPS and not (step and step.result):
            return request  # An imported conversation lists no server's tools, so ask the server.
        step = self._finished(ctx, step, f"takes the step {request.name!r}")
        answer = StepAnswer(step, done.actions if (done := self.run.done.get(step.key)) else None)

        async def repeat(*_: Any) -> Any:
            return await repeat_step(ctx, answer)

        return request.replace(fn=repeat, reconcile=None)

    def _pair(self, ctx: InvocationContext, kind: str, name: str = "") -> StepLog | None:
        if ctx.key in self.paired:  # A resume enters unfinished verbs again.
            return self.paired[ctx.key]
        here, *above = call_stack(ctx)
        callers = [self.paired.get(e.key) for e in above if e.operation.kind == "call"]
        if self.is_imported:  # One agent made every step, whichever of today's stands for it.
            found = [] if kind == "call" else self.unused.get((kind, "0"), [])
        elif kind == "call":
            found = self.unused.get((kind, ""), [])
        else:
            found = self.unused.get((kind, callers[0].key), []) if callers[0] else []
        within = next((f"{c.key}." for c in callers if c), "")
        fit = [s for s in found if s.key.startswith(within) and name in ("", s.operation.name)]
        fit = [s for s in fit if s.operation == here.operation] or fit
        if fit:
            # Branches come in any order, and all other verbs in the recorded one.
            in_branch = any(entry.operation.kind == "branch" for entry in above)
            step = next((s for s in fit if in_branch and s.key == ctx.key), fit[0])
            found.remove(step)
            self.paired[ctx.key], self.latest = step, step.key
        return self.paired.get(ctx.key)

    def _side_by_side(self, key: str, other: str) -> bool:
        own = {other, *ancestors(other)} - set(ancestors(key))
        parting = self.steps.get(min(own, key=len))
        return parting is None or parting.kind == "branch" or other.startswith(f"{key}.")

    def _finished(self, ctx: InvocationContext, step: StepLog | None, does: str) -> StepLog:
        if step and (step.status == "ok" or step.failure):
            return step
        if not self.due and (self.is_imported or self.run.status != "ok"):
            ctx.abort(RunCancelled("The recorded turn goes no further."))
        self._lose(ctx, f"{does}, and the recording has no answer for that")

    def _lose(self, ctx: InvocationContext, does: str) -> NoReturn:
        self.lost = self.lost or f"today's agent {does}"
        ctx.abort(RunCancelled(self.lost))


def _is_erased(key: str, value: object) -> bool:
    return value is None and key.startswith(TEMP)
