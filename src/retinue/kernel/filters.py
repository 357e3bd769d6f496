"""Filters: the one way to wrap agents, model calls and tool calls."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from retinue.kernel.types.errors import UsageError, choices
from retinue.kernel.types.messages import ModelRequest, ModelResponse, Reply, Value

if TYPE_CHECKING:
    from retinue.kernel.agent import BaseAgent
    from retinue.kernel.context import InvocationContext
    from retinue.kernel.engine.tool import BaseTool


class AgentRequest(Value, frozen=True):
    """`agent` is about to answer `message`."""

    agent: BaseAgent
    message: str


class ToolRequest(Value, frozen=True):
    """`tool` is about to run on `arguments`, which are not validated yet."""

    tool: BaseTool
    arguments: dict[str, Any]
    call_id: str = ""

    @property
    def name(self) -> str:
        return self.tool.name


class BaseFilter:
    """Override any of the three hooks.

    A hook may change the request (`request.replace(...)`), change the result, answer without
    `call_next`, or raise to fail the run. Replay does not enter the hooks of finished work.
    """

    async def agent(
        self,
        ctx: InvocationContext,
        request: AgentRequest,
        call_next: Callable[[AgentRequest], Awaitable[Reply]],
    ) -> Reply | str:
        return await call_next(request)

    async def model(
        self,
        ctx: InvocationContext,
        request: ModelRequest,
        call_next: Callable[[ModelRequest], Awaitable[ModelResponse]],
    ) -> ModelResponse | str:
        return await call_next(request)

    async def tool(
        self,
        ctx: InvocationContext,
        request: ToolRequest,
        call_next: Callable[[ToolRequest], Awaitable[Any]],
    ) -> Any:
        """Raise `ToolError` to refuse the call and tell the model why."""
        return await call_next(request)


AFTER_THE_CALL = (
    "A model or tool hook may use no verb after call_next, since a pause there would make the call "
    "again. Use the verb before call_next, or in an agent hook."
)

Hook = Callable[[Any, Any, Any], Awaitable[Any]]
_registry: dict[str, BaseFilter] = {}


def register_filter(name: str, filter: BaseFilter) -> None:
    """Make `filter` available as `filters_name=[name]` to whatever is built afterwards."""
    _registry[name] = _checked(filter)


def collect(
    filters: Iterable[BaseFilter] | None, names: Iterable[str] | None = None
) -> tuple[BaseFilter, ...]:
    """`filters`, then the registered filters called `names`, outermost first."""
    found = [_checked(f) for f in _several(filters)]
    for name in _several(names):
        if not (isinstance(name, str) and name in _registry):
            raise UsageError(
                f"No filter is registered as {name!r}. {choices(name, _registry)} "
                "Call register_filter(name, filter) first."
            )
        found.append(_registry[name])
    return tuple(found)


def _several(given: object) -> Iterable[Any]:
    """None stands for an empty list, and a lone item for a list of one."""
    if given is None:
        return ()
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _checked(filter: object) -> BaseFilter:
    if not isinstance(filter, BaseFilter):
        raise UsageError(f"{filter!r} is not a filter. Give an instance of a BaseFilter subclass.")
    for name in Hooks._fields:
        if not inspect.iscoroutinefunction(getattr(filter, name)):
            raise UsageError(
                f"{type(filter).__name__}.{name} is a filter's hook, so it must be "
                f"`async def {name}(self, ctx, request, call_next)`."
            )
    return filter


class Hooks(NamedTuple):
    """The hooks that some filters override. The others cost nothing."""

    agent: tuple[Hook, ...] = ()
    model: tuple[Hook, ...] = ()
    tool: tuple[Hook, ...] = ()

    @classmethod
    def of(cls, filters: Sequence[BaseFilter]) -> Hooks:
        def overridden(name: str) -> tuple[Hook, ...]:
            hooks, default = (getattr(f, name) for f in filters), getattr(BaseFilter, name)
            return tuple(hook for hook in hooks if getattr(hook, "__func__", None) is not default)

        return cls(*map(overridden, cls._fields)) if filters else cls()


async def through(
    hooks: Sequence[Hook],
    ctx: InvocationContext,
    request: Any,
    work: Callable[[Any], Awaitable[Any]],
    tidy: Callable[[Any], Any] = lambda result: result,
) -> Any:
    """Do `work(request)` inside `hooks`. Each hook's result passes through `tidy`."""
    if not hooks:
        return await work(request)
    return tidy(await hooks[0](ctx, request, lambda r: through(hooks[1:], ctx, r, work, tidy)))
