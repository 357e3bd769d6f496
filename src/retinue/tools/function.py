"""A plain function as a tool."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import cached_property, partial, update_wrapper
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from retinue._util.checks import check_count, check_seconds
from retinue.kernel import (
    BaseFilter,
    BaseTool,
    InvocationContext,
    OutcomeUnknown,
    Reconcile,
    ResultReader,
    StateError,
    ToolSpec,
    UsageError,
    collect,
    invoke,
)
from retinue.tools.langchain import (
    LangChainSignature,
    LangChainTool,
    entry_point,
    is_langchain_tool,
)
from retinue.tools.schema import titled
from retinue.tools.signature import Signature

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class FunctionTool(BaseTool):
    """`fn`, described by its signature and docstring. A sync one runs in a thread.

    A parameter named `tool_context` or typed `InvocationContext` gets the context. `fn` may also
    be a LangChain tool.

    Describe parameters in a Google, NumPy or Sphinx docstring, or with `Annotated[str, "words"]`.
    NaN and infinity are refused as arguments. In a result, an iterable becomes a list, a pandas
    table `columns` and `rows`, the bytes of an image or PDF an attachment, and other bytes text or
    `{"base64": ...}`.

    Args:
        read_only: The tool has no effect, so it may run beside others and again after a crash.
        idempotent: Running the tool twice is as good as once, so it is never in doubt.
        requires_approval: Pause for a person first. A function decides for each call: it takes
            some of the tool's arguments by name, or all of them as one dict, and as `ctx` the
            context.
        approval_timeout: How long an approval stays open. After that the call is refused.
        reconcile: Settles a call that is in doubt, before a person is asked. It takes the call's
            idempotency key, and returns `Answer(result)`, `Retry()`, or None to ask after all.
        return_direct: The tool's result is the agent's reply.
        background: The model gets a task's id at once, and the result in a later message.
        reentrant: The tool is agent code: it may use verbs, and replay may enter it again.
        timeout: Seconds, past which a call is an error, or in doubt if it has an effect.
        max_result: The most characters of a result that a model reads. None is all.
    """

    def __init__(
        self,
        fn: Callable[..., Any] | FunctionTool | LangChainTool,
        *,
        name: str | None = None,
        description: str | None = None,
        read_only: bool = False,
        idempotent: bool = False,
        requires_approval: bool | Callable[..., Any] = False,
        approval_timeout: float | timedelta | None = None,
        reconcile: Reconcile | None = None,
        return_direct: bool = False,
        background: bool = False,
        reentrant: bool = False,
        timeout: float | None = None,
        max_result: int | None = BaseTool.max_result,
        filters: Iterable[BaseFilter] | None = (),
        filters_name: Iterable[str] | None = (),
    ) -> None:
        if isinstance(fn, FunctionTool):  # The options add to those that the tool has.
            inner, fn = fn, fn.source
            name = name or inner.given_name
            description = description or inner.description
            read_only = read_only or inner.read_only
            idempotent = idempotent or inner.idempotent
            requires_approval = requires_approval or inner.requires_approval
            approval_timeout = approval_timeout or inner.approval_timeout
            reconcile = reconcile or inner.reconcile
            return_direct = return_direct or inner.return_direct
            background = background or inner.background
            reentrant = reentrant or inner.reentrant
            timeout = timeout or inner.timeout
            max_result = inner.max_result if max_result == BaseTool.max_result else max_result
            filters = (*collect(filters, ()), *inner.filters)
            self.is_control_flow = inner.is_control_flow
            self.approval_warning = inner.approval_warning
        self.source: Any = fn
        self.signature: Signature | LangChainSignature
        if is_langchain_tool(fn):
            self.signature = LangChainSignature(fn, name)
            return_direct, fn = return_direct or fn.return_direct, entry_point(fn)
        elif callable(fn):
            self.signature = Signature(fn, name)
        else:
            raise UsageError(_not_a_tool(fn))
        if not (reconcile is None or callable(reconcile)):
            raise UsageError(f"reconcile is {reconcile!r}. Give a function of an idempotency key.")
        if isinstance(approval_timeout, timedelta):
            approval_timeout = approval_timeout.total_seconds()
        check_seconds("approval_timeout", approval_timeout, optional=True)
        check_seconds("timeout", timeout, optional=True)
        check_count("max_result", max_result, optional=True)
        self.fn: Callable[..., Any] = fn
        super().__init__(self.signature.name, filters=filters, filters_name=filters_name)
        self.description: str | None = description
        self.read_only = read_only
        self.idempotent = idempotent
        self.requires_approval: bool | Callable[..., Any] = requires_approval
        self.approval_timeout = approval_timeout
        self.reconcile = reconcile
        self.return_direct = return_direct
        self.background = check_background(self.name, background, return_direct)
        self.reentrant = reentrant
        self.timeout = timeout
        self.max_result = max_result
        self._is_async = inspect.iscoroutinefunction(fn)
        self._rule = self._adapt(requires_approval) if callable(requires_approval) else None

    @cached_property
    def spec(self) -> ToolSpec:
        description, parameters = self.signature.document()
        return ToolSpec(self.name, titled(self, self.description or description), parameters)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self.signature.parse(arguments)

    async def needs_approval(self, ctx: InvocationContext, arguments: dict[str, Any]) -> bool:
        if self._rule is None:
            return bool(self.requires_approval)
        verdict = self._rule(ctx, arguments)
        return bool(await verdict if inspect.isawaitable(verdict) else verdict)

    async def run(self, ctx: InvocationContext, arguments: dict[str, Any]) -> Any:
        """Call `fn`, and consume the iterators in its result as part of the same attempt."""
        call, reader = self.signature.bind(self.fn, arguments, ctx), ResultReader()

        def call_in_thread() -> Any:
            result = call()  # A database cursor can be read only in the thread that made it.
            return result if inspect.isawaitable(result) else reader.drain(result)

        try:
            result = await invoke(ctx, call if self._is_async else call_in_thread)
            return await reader.finish(result)
        except StateError as error:
            if not reader.draining:
                raise
            raise OutcomeUnknown(
                f"{self.name} ran, but its result cannot be read: {error}."
            ) from error
        finally:
            reader.abandoned = True

    def _adapt(self, rule: Callable[..., Any]) -> Callable[[InvocationContext, Any], Any]:
        """`rule` as a function of the context and one dict."""
        own = {field.name for field in self.signature.fields}
        signature = Signature(rule, None)
        contexts = {p.name for p in signature.parameters} & {"ctx", *signature.contexts} - own
        rest = [p for p in signature.parameters if p.name not in contexts]
        names = [p.name for p in rest if p.name in own or p.default is p.empty]

        def call(ctx: InvocationContext, named: dict[str, Any]) -> Any:
            return rule(**named | dict.fromkeys(contexts, ctx))

        if signature.open:
            return call
        if own.issuperset(names):
            return lambda ctx, arguments: call(ctx, {name: arguments[name] for name in names})
        if len(names) == 1 and contexts:
            return lambda ctx, arguments: call(ctx, {names[0]: Arguments(arguments)})
        if len(names) == 1:
            return lambda ctx, arguments: rule(Arguments(arguments))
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


def check_background(name: str, background: object, is_direct: bool) -> bool:
    if not isinstance(background, bool):
        raise UsageError(f"background is {background!r:.80}. Give True or False.")
    if background and is_direct:
        raise UsageError(
            f"The result of {name} comes later, so it cannot be its agent's reply. "
            "Leave out background, or else return_direct and skip_summarization."
        )
    return background


def _not_a_tool(thing: object) -> str:
    if isinstance(thing, list | tuple):
        return "A list is not a tool. Unpack it among the others: tools=[*some, another]."
    fix = "Give a function, an agent as AgentTool(agent), or a workspace as *workspace.tools()."
    if isinstance(thing, str):
        fix = f"Only a pool's template takes tools by name. {fix}"
    return f"{thing!r} is not a tool. {fix}"


class ToolOptions(TypedDict, total=False):
    """The options of `FunctionTool`."""

    name: str | None
    description: str | None
    read_only: bool
    idempotent: bool
    requires_approval: bool | Callable[..., Any]
    approval_timeout: float | timedelta | None
    reconcile: Reconcile | None
    return_direct: bool
    background: bool
    reentrant: bool
    timeout: float | None
    max_result: int | None
    filters: Iterable[BaseFilter] | None
    filters_name: Iterable[str] | None


class DecoratedTool(FunctionTool, Generic[P, R]):
    """A tool that can still be called as the function or method that it decorates."""

    def __init__(self, fn: Callable[P, R], options: ToolOptions) -> None:
        super().__init__(fn, **options)
        self._options = options
        update_wrapper(self, fn, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self.fn(*args, **kwargs)
        return result

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(
        self: DecoratedTool[Concatenate[Any, Q], R], instance: object, owner: type
    ) -> DecoratedTool[Q, R]: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        return DecoratedTool(self.fn.__get__(instance, owner), self._options)


@overload
def tool(fn: Callable[P, R], /, **options: Unpack[ToolOptions]) -> DecoratedTool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], DecoratedTool[P, R]]: ...
def tool(fn: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """`FunctionTool` as a decorator: `@tool`, or `@tool(read_only=True)` with its options."""
    return partial(DecoratedTool, options=options) if fn is None else DecoratedTool(fn, options)
