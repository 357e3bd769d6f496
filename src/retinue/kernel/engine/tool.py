"""The base of every tool, and a tool call as a step."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from retinue.kernel.context import InvocationContext
from retinue.kernel.engine.frame import Frame, as_agent_error
from retinue.kernel.engine.rules import judge, rules_in
from retinue.kernel.engine.state import State
from retinue.kernel.engine.steps import guard
from retinue.kernel.filters import AFTER_THE_CALL, BaseFilter, Hooks, ToolRequest, collect, through
from retinue.kernel.journal.history import INTERRUPTED
from retinue.kernel.types.errors import AgentError, Denied, StateError, ToolError, choices
from retinue.kernel.types.events import ToolCalled, ToolExecuted
from retinue.kernel.types.jsonable import as_text, copy_json, digest, fix_surrogates, to_jsonable
from retinue.kernel.types.messages import Actions, Message, ToolCall, ToolSpec, Value
from retinue.kernel.types.results import read_result

if TYPE_CHECKING:
    from retinue.kernel.agent import BaseAgent

NO_VERBS = "A tool is one step, so it may use no verb. Make it FunctionTool(fn, reentrant=True)."


class BadCall(ToolError):
    """The model's call is malformed, so nothing was run."""


class BaseTool(ABC):
    """Something that a model may call. `FunctionTool` explains the flags.

    `quiet` keeps its calls out of other agents' view. `transfers` marks one that passes the
    conversation on: it runs after the ordinary calls of its reply, and only the first such does.
    One that only `steers` the run, or `delegates` to agents, has no effect of its own to permit.
    """

    read_only = False
    idempotent = False
    reentrant = False
    return_direct = False
    quiet = False
    transfers = False
    is_control_flow = False
    delegates = False
    timeout: float | None = None
    max_result: int | None = 100_000
    agents: Sequence[BaseAgent] = ()  # The agents that it may run.
    approval_warning: Callable[[], Awaitable[str]] | None = (
        None  # What to tell whoever is to approve it.
    )

    def __init__(
        self,
        name: str,
        *,
        filters: Iterable[BaseFilter] | None = (),
        filters_name: Iterable[str] | None = (),
    ) -> None:
        self.name = identifier(name)
        self.filters = collect(filters, filters_name)
        self.hooks = Hooks.of(self.filters)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"

    @property
    @abstractmethod
    def spec(self) -> ToolSpec:
        """The tool as a model sees it."""

    def validate(self, arguments: dict[str, Any]) -> Any:
        """What `run` takes. Raises `BadCall` if the arguments do not fit."""
        return arguments

    def only_reads(self, arguments: dict[str, Any]) -> bool:
        """Whether this call, not validated yet, may run at once with its like."""
        return self.read_only

    async def needs_approval(self, arguments: Any) -> bool:
        return False

    @abstractmethod
    async def run(self, ctx: InvocationContext, arguments: Any) -> Any:
        """Do the work on validated arguments."""


def identifier(name: str) -> str:
    """`name` if every provider takes it as a tool's name, else a stable one derived from it."""
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name):
        return name
    words = "_".join(re.findall(r"[A-Za-z0-9_-]+", name))
    if len(words) == len(name) <= 64 and words[:1].isalpha():
        return words
    return f"{words if words[:1].isalpha() else 'tool_' + words}"[:55] + "_" + digest(name, 4)


class ToolResult(Value, frozen=True, gc=False):
    """How a call ended. `output` is kept only if it is to be the agent's reply."""

    output: Any = None
    is_error: bool = False
    malformed: bool = False
    actions: Actions | None = None


_PLAIN = ToolResult()


async def tool_step(
    ctx: InvocationContext, tool: BaseTool, call: ToolCall, *, targets: Collection[str] = ()
) -> ToolResult:
    """Answer `call` in the conversation. The tool may transfer to any of `targets`.

    The tool's own failure is an answer too. A filter's is not, unless it is a `ToolError`.
    """
    caller = ctx._frame
    frame = caller.verb(f"tool {call.name} #{digest(call.arguments)}", caller.place)
    done = await frame.perform(_answer, (tool, call, targets))
    result = done.result
    if type(result) is not ToolResult:
        result = msgspec.convert(result, ToolResult)
    return result if result.output is None else result.replace(output=copy_json(result.output))


async def _answer(frame: Frame, what: tuple[BaseTool, ToolCall, Collection[str]]) -> ToolResult:
    tool, call, targets = what
    run, agent, ctx = frame.run, frame.place.agent, InvocationContext(frame)
    frame.emit(ToolCalled(call.name, copy_json(call.arguments), call.id))
    if tool.filters:
        run.tool_rules[frame.key] = rules_in(tool.filters)
    raised: list[Exception] = []
    try:
        if run.filtered or agent.filters or tool.filters:
            output = await _filtered(ctx, tool, call, raised)
        else:
            output = await _execute(ctx, tool, call.arguments, raised)
        output, media, result = _succeeded(frame, tool, output, targets)
        text = as_text(output)
    except Exception as error:
        if not (isinstance(error, ToolError) or error in raised):
            raise
        output, text, media = None, _explain(frame, error), ()
        result = ToolResult(is_error=True, malformed=isinstance(error, BadCall))
    if frame.busy is AFTER_THE_CALL:
        frame.end_verb()
    frame.actions = None
    frame.settle()
    text = _capped(text, tool.max_result)
    frame.say(
        Message("tool", text, agent.name, (), call.id, result.is_error, tool.quiet, media=media)
    )
    frame.emit(ToolExecuted(call.name, text, copy_json(output), result.is_error, call.id))
    return result


async def _filtered(
    ctx: InvocationContext, tool: BaseTool, call: ToolCall, raised: list[Exception]
) -> Any:
    frame = ctx._frame

    async def execute(request: ToolRequest) -> Any:
        if frame.busy is AFTER_THE_CALL:
            frame.end_verb()
            frame.run.repeats[frame.key] = frame.count
        try:
            return await _execute(ctx, request.tool, to_jsonable(request.arguments), raised)
        finally:
            frame.busy = frame.busy or AFTER_THE_CALL

    hooks = frame.run.hooks.tool + frame.place.agent.hooks.tool + tool.hooks.tool
    return await through(hooks, ctx, ToolRequest(tool, copy_json(call.arguments), call.id), execute)


async def _execute(
    ctx: InvocationContext, tool: BaseTool, given: dict[str, Any], raised: list[Exception]
) -> Any:
    """Run the tool if it may be. What it raises is noted, to tell that from a filter's failure."""
    try:
        arguments = tool.validate(copy_json(given))
        return await guard(
            ctx._frame,
            partial(_run, ctx, tool, arguments),
            tool.name,
            tool.idempotent or tool.read_only or tool.reentrant,
            arguments=given,
            needs_approval=judge(ctx._frame, tool) or await tool.needs_approval(arguments),
            caution=tool.approval_warning,
            timeout=tool.timeout,
        )
    except Exception as error:
        raised.append(error)
        raise


async def _run(ctx: InvocationContext, tool: BaseTool, arguments: Any) -> Any:
    if tool.reentrant:
        return await tool.run(ctx, arguments)
    ctx._frame.busy = NO_VERBS
    try:
        return await tool.run(ctx, arguments)
    finally:
        ctx._frame.end_verb()


def _succeeded(
    frame: Frame, tool: BaseTool, output: Any, targets: Collection[str]
) -> tuple[Any, tuple[Any, ...], ToolResult]:
    try:
        output, media = read_result(output)
        if frame.lent:
            State(frame).flush()
    except StateError as error:
        raise ToolError(f"{tool.name} ran, but its result cannot be stored: {error}") from None
    if frame.actions is None and not tool.return_direct:
        return output, media, _PLAIN
    actions = frame.actions or Actions()
    target = actions.transfer_to_agent
    if target is not None and target not in targets:
        raise ToolError(f"There is no agent {target!r} to transfer to. {choices(target, targets)}")
    actions.skip_summarization = direct = bool(actions.skip_summarization or tool.return_direct)
    actions.escalate = bool(actions.escalate)
    acted = direct or actions.escalate or target is not None
    return output, media, ToolResult(output if direct else None, actions=actions if acted else None)


_CUT = re.compile(r"\n\[Cut after [\d,]{1,20} of [\d,]{1,20} characters\. Ask for less\.\]")


def _capped(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit or _CUT.fullmatch(text, limit):
        return text  # A recorded result has been cut already.
    return f"{text[:limit]}\n[Cut after {limit:,} of {len(text):,} characters. Ask for less.]"


def _explain(frame: Frame, error: Exception) -> str:
    if isinstance(error, ToolError):
        return fix_surrogates(error.message)
    if isinstance(error, Denied) and frame.key in frame.run.turn.attempts:
        return f"{INTERRUPTED} It was not run again. {error.message}".strip()
    if isinstance(error, Denied):
        return f"A person denied this call. {error.message}".strip()
    if isinstance(error, AgentError):
        return str(error)
    return as_agent_error(error, frame.place.path).reason
