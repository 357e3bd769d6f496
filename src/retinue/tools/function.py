"""A plain function as a tool."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

from retinue.kernel import (
    BaseFilter,
    BaseTool,
    InvocationContext,
    ToolSpec,
    UsageError,
    collect,
    outcome,
)
from retinue.tools.signature import Signature


class FunctionTool(BaseTool):
    """`fn`, described by its signature and docstring. A sync one runs in a thread.

    A parameter named `tool_context` or typed `InvocationContext` gets the context.

    Args:
        read_only: It has no effect, so it may run beside others and again after a crash.
        idempotent: Running it twice is as good as once, so it is never in doubt.
        requires_approval: Pause for a person first. A function decides for each call: it takes
            some of the tool's arguments by name, or all of them as one dict.
        return_direct: Its result is the agent's reply.
        reentrant: It is agent code: it may use verbs, and replay may enter it again.
        timeout: Seconds. Past them it is an error, or in doubt if it has an effect.
        max_result: The most characters of its result that a model reads. None is all.
    """

    def __init__(
        self,
        fn: Callable[..., Any] | FunctionTool,
        *,
        name: str | None = None,
        description: str | None = None,
        read_only: bool = False,
        idempotent: bool = False,
        requires_approval: bool | Callable[..., Any] = False,
        return_direct: bool = False,
        reentrant: bool = False,
        timeout: float | None = None,
        max_result: int | None = BaseTool.max_result,
        filters: Iterable[BaseFilter] | None = (),
        filters_name: Iterable[str] | None = (),
    ) -> None:
        if isinstance(fn, FunctionTool):
            name, description = name or fn.name, description or fn.description
            requires_approval = requires_approval or fn.requires_approval
            read_only, idempotent = read_only or fn.read_only, idempotent or fn.idempotent
            reentrant, return_direct = reentrant or fn.reentrant, return_direct or fn.return_direct
            max_result = fn.max_result if max_result == BaseTool.max_result else max_result
            timeout, filters = timeout or fn.timeout, (*collect(filters, ()), *fn.filters)
            self.is_control_flow, self.approval_warning, fn = (
                fn.is_control_flow,
                fn.approval_warning,
                fn.fn,
            )
        if not callable(fn):
            raise UsageError(_not_a_tool(fn))
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise UsageError(f"The tool {fn.__name__} is a generator. Return its result whole.")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"timeout is {timeout!r}. Give seconds above 0, or None.")
        if max_result is not None and (type(max_result) is not int or max_result < 1):
            raise UsageError(f"max_result is {max_result!r}. Give a number of characters, or None.")
        self.fn: Callable[..., Any] = fn
        self._is_async = inspect.iscoroutinefunction(fn)
        self._signature = signature = Signature(fn, "")
        name = name or getattr(signature.source, "__name__", type(fn).__name__)
        super().__init__(name, filters=filters, filters_name=filters_name)
        signature.owner = f"A parameter of the tool {self.name}"
        self.description: str | None = description
        self.read_only = read_only
        self.idempotent = idempotent
        self.requires_approval: bool | Callable[..., Any] = requires_approval
        self.return_direct = return_direct
        self.reentrant = reentrant
        self.timeout = timeout
        self.max_result = max_result
        self._rule = self._adapt(requires_approval) if callable(requires_approval) else None

    @cached_property
    def spec(self) -> ToolSpec:
        description, parameters = self._signature.describe()
        return ToolSpec(self.name, self.description or description, parameters)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._signature.parse(arguments)

    async def needs_approval(self, arguments: dict[str, Any]) -> bool:
        if self._rule is None:
            return bool(self.requires_approval)
        verdict = self._rule(arguments)
        return bool(await verdict if inspect.isawaitable(verdict) else verdict)

    async def run(self, ctx: InvocationContext, arguments: dict[str, Any]) -> Any:
        args, kwargs = self._signature.bind(arguments, ctx)
        return await outcome(ctx, partial(self.fn, *args, **kwargs), self._is_async)

    def _adapt(self, rule: Callable[..., Any]) -> Callable[[dict[str, Any]], Any]:
        """`rule` as a function of one dict."""
        own = {field.name for field in self._signature.fields}
        parameters = inspect.signature(rule).parameters.values()
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            return lambda arguments: rule(**arguments)
        names = [p.name for p in parameters if p.name in own or p.default is p.empty]
        if own.issuperset(names):
            return lambda arguments: rule(**{name: arguments[name] for name in names})
        if len(names) == 1:
            return lambda arguments: rule(Arguments(arguments))
        raise UsageError(
            f"requires_approval of {self.name} takes {', '.join(names)}, but the tool's arguments "
            f"are {', '.join(sorted(own))}. Take some of those by name, or one dict."
        )


class Arguments(dict[str, Any]):
    """All of a call's arguments. A rule that takes them for one, by a mistyped name, must fail."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, dict):
            raise UsageError(
                "requires_approval compared all the arguments with one value. "
                f"Name its parameter after one of them: {', '.join(self)}."
            )
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _not_a_tool(thing: object) -> str:
    if isinstance(thing, list | tuple):
        return "A list is not a tool. Unpack it among the others: tools=[*some, another]."
    fix = "Give a function, an agent as AgentTool(agent), or a workspace as *workspace.tools()."
    if isinstance(thing, str):
        fix = f"Only a pool's template takes tools by name. {fix}"
    return f"{thing!r} is not a tool. {fix}"
