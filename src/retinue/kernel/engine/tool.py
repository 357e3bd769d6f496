"""The verb `call_tool`: filters, validation, approval, the run, and the model's answer."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, NoReturn

from msgspec import Struct

from retinue.kernel.engine.background import start_task
from retinue.kernel.engine.decisions import answer_in, asked_at, decide
from retinue.kernel.engine.effects import Work, run_once
from retinue.kernel.engine.frame import Frame, frame_of
from retinue.kernel.engine.threads import abandonable
from retinue.kernel.hooks import AFTER_THE_CALL, through
from retinue.kernel.interfaces import BaseTool, InvocationContext, Rule, ToolRequest
from retinue.kernel.journal.history import INTERRUPTED
from retinue.kernel.journal.records import Asked, Invoked, Operation
from retinue.kernel.journal.results import StoredToolResult, tool_result
from retinue.kernel.state import State
from retinue.kernel.types.errors import (
    AgentError,
    BadCall,
    BadEdit,
    Denied,
    OutcomeUnknown,
    StateError,
    ToolError,
    UsageError,
    choices,
    list_completed,
)
from retinue.kernel.types.failure import Failure, as_agent_error
from retinue.kernel.types.jsonable import as_text, copy_json, digest, fix_surrogates, to_jsonable
from retinue.kernel.types.media import Media
from retinue.kernel.types.messages import Actions, Message, ToolCall, ToolResult, ToolSpec
from retinue.kernel.types.pending import Answer, Deny
from retinue.kernel.types.results import is_lazy, read_result
from retinue.kernel.types.secrets import mask, mask_data

NO_VERBS = "A tool is one step, so it may use no verb. Make it FunctionTool(fn, reentrant=True)."
BAD_JSON = "The call was not run: its arguments are not one whole JSON object. Send it again."


class RefusedTool(BaseTool):
    """Stands in for the tool of a call that cannot run, so that it is answered as any other."""

    def __init__(self, name: str, error: ToolError, *, quiet: bool = False) -> None:
        super().__init__(name)
        self.error = error
        self.quiet = quiet

    @classmethod
    def unknown(cls, name: str, valid: Iterable[str]) -> RefusedTool:
        text = f"There is no tool {name!r}. {choices(name, valid)}"
        return cls(name, BadCall(text, unknown_tool=name))

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, "", {"type": "object"})

    def validate(self, arguments: dict[str, Any]) -> NoReturn:
        raise self.error

    async def run(self, ctx: InvocationContext, arguments: Any) -> NoReturn:
        raise self.error


async def call_tool(
    caller: Frame, tool: BaseTool | Iterable[BaseTool], call: ToolCall, targets: Collection[str]
) -> ToolResult:
    if not isinstance(tool, BaseTool):
        tools = list(tool) if isinstance(tool, Iterable) else [tool]
        if not all(isinstance(each, BaseTool) for each in tools):
            raise UsageError("call_tool takes tools, such as FunctionTool(fn), and not functions.")
        named = {each.name: each for each in tools}
        tool = named.get(call.name) or RefusedTool.unknown(call.name, named)
    operation = Operation("tool", call.name, digest(call.arguments))
    done = await caller.verb(operation).execute(ToolRun(tool, call, targets, tool).answer)
    return tool_result(done)


class ToolRun(Struct):
    """One call of `tool`. A filter may have another tool be the one that `ran`."""

    tool: BaseTool
    call: ToolCall
    targets: Collection[str]
    ran: BaseTool
    raised: Exception | None = None  # By the latest try, as opposed to by a filter.
    tries: int = 0
    is_handed_on: bool = False

    async def answer(self, frame: Frame) -> StoredToolResult:
        """Answer in the conversation. The tool's own failure, or any `ToolError`, is an answer."""
        if frame.key in frame.run.expected:
            self._take_up(frame)
        tool, call = self.tool, self.call
        _begin(frame, tool, call)
        media: tuple[Media, ...] = ()
        try:
            output, media, actions = self._accept(frame, await self._filtered(frame))
            result = StoredToolResult(output, actions=actions)
            if self.is_handed_on:
                result = result.replace(details={"task_id": output["task_id"]})
        except Exception as error:
            if not (isinstance(error, ToolError) or error is self.raised):
                raise
            result = StoredToolResult(
                output=_explain(frame, error),
                is_error=True,
                malformed=isinstance(error, BadCall),
                details=Failure.of(error).details if isinstance(error, ToolError) else {},
            )
        if frame.busy is AFTER_THE_CALL:
            frame.end_verb()
        frame.actions, frame.unseen = None, self._is_unseen(frame, result)
        frame.go_on()
        whole = as_text(result.output)
        if mask(whole) != whole:
            result = result.replace(output=mask_data(result.output))
            whole = as_text(result.output)
        text = _cut(whole, self.ran, did_run=not result.is_error)
        agent = frame.node.agent.name
        frame.say(
            Message("tool", text, agent, (), call.id, result.is_error, tool.quiet, media=media)
        )
        if text is not whole or (result.actions and result.actions.skip_summarization):
            return result
        return result.replace(output=None, is_json=type(result.output) is not str)

    def _take_up(self, frame: Frame) -> None:
        """Go on with a call that awaited a decision, with the arguments that a person gave."""
        if isinstance(self.tool, RefusedTool):
            raise frame.mismatch(frame.key, frame.operation, "a tool that is gone or renamed")
        self.call = frame.run.log.edits.get(frame.key, self.call)

    async def _filtered(self, frame: Frame) -> Any:
        tool, call = self.tool, self.call
        if call.withheld:
            raise BadCall(f"There is no tool {call.name!r} now, so it was not run.")
        settings, own = frame.run.settings, frame.node.agent.hooks.tool + tool.hooks.tool
        if tool.background and not settings.is_task and tool.in_background(call.arguments):
            return await self._hand_to_task(frame)
        hooks = settings.hooks.tool + own + settings.innermost.tool
        if not hooks:
            return await self._try(frame, tool, call.arguments)

        async def innermost(request: ToolRequest) -> Any:
            if frame.busy is AFTER_THE_CALL:
                frame.end_verb()
                frame.run_again()
            try:
                return await self._try(frame, request.tool, to_jsonable(request.arguments))
            finally:
                frame.busy = frame.busy or AFTER_THE_CALL

        request = ToolRequest(tool, copy_json(call.arguments), call.id)
        return await through(hooks, frame.context(), request, innermost)

    async def _hand_to_task(self, frame: Frame) -> Any:
        """Refuse at once what could never run. Hooks and approvals are left to the task."""
        if self.call.raw is not None:
            raise BadCall(BAD_JSON)
        try:
            self.tool.validate(copy_json(self.call.arguments))
        except Exception as error:
            self.raised = error
            raise
        judge(frame.context(), self.tool)
        self.is_handed_on = True
        return await start_task(frame, self.tool, self.call)

    async def _try(self, frame: Frame, tool: BaseTool, given: dict[str, Any]) -> Any:
        self.ran, self.raised, self.tries = tool, None, self.tries + 1
        try:
            if self.call.raw is not None:
                raise BadCall(BAD_JSON)
            return await _approve_and_run(frame, tool, given)
        except Exception as error:
            self.raised = error
            raise

    def _accept(self, frame: Frame, output: Any) -> tuple[Any, tuple[Media, ...], Actions | None]:
        """The stored form of `output`, its media, and what the tool asks of its agent."""
        tool = self.tool
        try:
            output, media = read_result(output)
            if frame.has_lent:
                State(frame).flush()
        except StateError as error:
            raise OutcomeUnknown(
                f"{tool.name} ran, but its result cannot be stored: {error}"
            ) from None
        if frame.actions is None and not tool.return_direct:
            return output, media, None
        asked = frame.actions or Actions()
        target = asked.transfer_to_agent
        if target is not None and target not in self.targets:
            raise ToolError(
                f"There is no agent {target!r} to transfer to. {choices(target, self.targets)}",
                unknown_agent=fix_surrogates(str(target)),
            )
        direct = bool(asked.skip_summarization or tool.return_direct)
        actions = Actions(bool(asked.escalate), target, direct)
        return output, media, None if actions == Actions() else actions

    def _is_unseen(self, frame: Frame, result: StoredToolResult) -> bool:
        """Whether the model cannot tell from its answer what became of the call's effects."""
        if self.raised is None and not result.is_error:
            return False
        if self.ran.reentrant:
            return self.tries > 0
        known = isinstance(self.raised, ToolError) and not isinstance(self.raised, OutcomeUnknown)
        return not known and frame.key in frame.run.log.effects.attempts


def _begin(frame: Frame, tool: BaseTool, call: ToolCall) -> None:
    run, most = frame.run, frame.run.limits.tool_calls
    if most is not None and len(run.log.invoked) >= most and frame.key not in run.log.invoked:
        raise run.exceeded("tool_calls", run.recent_agents(), frame.node.path)
    run.record(
        Invoked(frame.key, frame.operation, call, tool.return_direct and tool.is_control_flow)
    )
    if tool.filters:
        frame.rules = frame.rules + [found for found in tool.filters if isinstance(found, Rule)]


async def _approve_and_run(frame: Frame, tool: BaseTool, given: dict[str, Any]) -> Any:
    # An approval that was asked for is waited for, even if today's code would not ask.
    ctx, asked = frame.context(), asked_at(frame, "approval")
    arguments = _as_decided(frame, tool, given, asked) if asked else tool.validate(copy_json(given))
    has_effect = not (
        tool.read_only or tool.reentrant or (tool.is_control_flow and tool.idempotent)
    )
    needs_approval = judge(ctx, tool) or asked or await tool.needs_approval(ctx, arguments)
    shown = _describe(tool, given, arguments) if needs_approval or has_effect else given
    if needs_approval:
        warning = await tool.approval_warning() if tool.approval_warning else ""
        prompt = f"Allow {tool.name}? {warning}".rstrip()
        decision = await decide(
            frame, "approval", prompt, tool.name, shown, warning, tool.approval_timeout
        )
        if isinstance(decision, Answer | Deny):
            return answer_in(frame, decision)

    async def run() -> Any:
        if tool.reentrant:
            return await tool.run(ctx, arguments)
        frame.busy = NO_VERBS
        try:
            running = tool.run(ctx, arguments)
            return await (running if tool.timeout is None else abandonable(frame, running))
        finally:
            frame.end_verb()

    work = Work(
        name=tool.name,
        run=run,
        owner=frame,
        has_effect=has_effect,
        idempotent=tool.idempotent or not has_effect,
        arguments=shown,
        reconcile=tool.reconcile,
        timeout=tool.timeout,
    )
    return await run_once(frame, work)


def judge(ctx: InvocationContext, tool: BaseTool) -> bool:
    """Whether the rules over `ctx` want a call of `tool` approved. A denial by any rule raises."""
    needed = False
    for rule in frame_of(ctx).rules:
        needed = rule.needs_approval(tool) or (needed and not rule.relaxes)
    return needed


def _describe(tool: BaseTool, given: dict[str, Any], validated: Any) -> dict[str, Any]:
    """What will run, as data. A default that is a live object goes by its type."""
    described = tool.describe(validated)
    if described is None:
        return given
    shown = {}
    for name, value in described.items():
        with suppress(StateError):
            if not is_lazy(value):
                shown[name] = read_result(value)[0]
                continue
        shown[name] = given.get(name, f"<{type(value).__name__}>")
    return shown


def _as_decided(frame: Frame, tool: BaseTool, given: dict[str, Any], asked: Asked) -> Any:
    """The validated arguments of a call that a person was asked about."""
    is_edited = frame.key in frame.run.log.edits
    if asked.pending.tool != tool.name:
        raise frame.mismatch(frame.key, frame.operation, f"tool {tool.name}")
    try:
        validated = tool.validate(copy_json(given))
    except BadCall as fault:
        if is_edited:
            raise frame.run.abort(BadEdit.of(asked.pending, fault)) from None
        raise frame.mismatch(frame.key, frame.operation, "other parameters") from None
    return validated if is_edited else _as_approved(frame, tool, given, validated, asked)


def _as_approved(
    frame: Frame, tool: BaseTool, given: dict[str, Any], validated: Any, asked: Asked
) -> Any:
    """The validated arguments that are those which the approver saw. If none are, a mismatch."""
    approved = asked.pending.arguments
    current = given if asked.as_given else _describe(tool, given, validated)
    if digest(current) == digest(approved):
        return validated
    if not asked.as_given:
        # A default may differ from call to call, as a new id does. The approved one is what runs.
        try:
            validated = tool.validate(copy_json(_with_defaults(given, approved)))
            if digest(_describe(tool, given, validated)) == digest(approved):
                return validated
        except BadCall:
            pass
    before, after = (Operation("tool", tool.name, digest(each)) for each in (approved, current))
    raise frame.mismatch(frame.key, before, after)


def _with_defaults(given: Any, defaults: Any) -> Any:
    if isinstance(given, dict) and isinstance(defaults, dict):
        return defaults | {k: _with_defaults(v, defaults.get(k)) for k, v in given.items()}
    if isinstance(given, list) and isinstance(defaults, list) and len(given) == len(defaults):
        return list(map(_with_defaults, given, defaults))
    return given


def _cut(text: str, tool: BaseTool, did_run: bool) -> str:
    limit = tool.max_result
    if limit is None or len(text) <= limit:
        return text
    has_acted = did_run and not tool.read_only
    advice = "The call did run, so do not repeat it." if has_acted else "Ask for less."
    return f"{text[:limit]}\n[Cut after {limit:,} of {len(text):,} characters. {advice}]"


def _explain(frame: Frame, error: Exception) -> str:
    """What the model reads of `error`."""
    effects = frame.run.log.effects
    if isinstance(error, ToolError):
        text = fix_surrogates(error.message)
    elif isinstance(error, Denied) and frame.key in effects.attempts:
        text = f"{INTERRUPTED} It was not run again. {error.message}".strip()
    elif isinstance(error, Denied):
        text = f"A person denied this call. {error.message}".strip()
    elif isinstance(error, AgentError):
        error.details.pop("completed", None)  # The list below covers the whole tool call.
        text = str(error)
    else:
        text = as_agent_error(error, frame.node.path).reason
    return text + list_completed(effects.completed(frame.key) if frame.children else ())
