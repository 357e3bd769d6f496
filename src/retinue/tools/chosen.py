"""`tools=` as a function of the context."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn, Self

import msgspec

from retinue.kernel import (
    BaseFilter,
    BaseTool,
    InvocationContext,
    ToolError,
    ToolRequest,
    ToolSpec,
    UsageError,
    recorded_next,
)
from retinue.tools.function import FunctionTool
from retinue.tools.langchain import LangChainTool, is_langchain_tool
from retinue.tools.toolset import Toolset

ToolList = Iterable[BaseTool | Toolset | Callable[..., Any] | LangChainTool]
Tools = ToolList | Callable[[InvocationContext], ToolList | Awaitable[ToolList]]


def as_tools(tools: Tools) -> tuple[Any, ...]:
    """`tools`, each as a `BaseTool` or a `Toolset`."""
    if isinstance(tools, str | BaseTool) or is_langchain_tool(tools):
        raise _not_a_list(tools)
    if isinstance(tools, Iterable):
        return tuple(t if isinstance(t, BaseTool | Toolset) else FunctionTool(t) for t in tools)
    try:
        parameters = inspect.signature(tools).bind(None).signature.parameters
    except (TypeError, ValueError):
        raise _not_a_list(tools) from None
    takes = next(iter(parameters.values())).annotation
    if inspect.isbuiltin(tools) or takes in (str, int, float, "str", "int", "float"):
        raise _not_a_list(tools)  # One tool, whose brackets were forgotten.
    return (ChosenTools(tools),)


def _not_a_list(tools: object) -> UsageError:
    return UsageError(
        "tools must be a list of functions or tools, or a function of the context that returns "
        f"one, not {tools!r:.80}."
    )


class Choice(msgspec.Struct, omit_defaults=True):
    """What the function gave: each tool's `_traits` by name, and each server's listing."""

    tools: dict[str, tuple[bool, bool]]
    servers: dict[str, str] = {}


class ChosenTools(Toolset):
    """The tools that `choose(ctx)` gives before each request.

    The journal holds only what replay depends on. The tools themselves are always today's, so one
    that the function no longer gives cannot run, even if a call to it has been approved.
    """

    name = "a function of the context"

    def __init__(self, choose: Callable[[InvocationContext], Any]) -> None:
        self.choose = choose
        self._stack = ExitStack()
        self._wrapped: dict[int, FunctionTool] = {}  # By the id of the function that each holds.
        self._tools: list[BaseTool] = []
        self._servers: list[Toolset] = []
        self._opened: dict[str, Toolset] = {}
        self._listings: dict[str, str] = {}

    @contextmanager
    def opened(self) -> Iterator[Self]:
        own = type(self)(self.choose)
        with own._stack:
            yield own

    async def prepare(self, ctx: InvocationContext) -> None:
        made = self.choose(ctx)
        given = await made if inspect.isawaitable(made) else made
        if isinstance(given, str) or not isinstance(given, Iterable) or is_langchain_tool(given):
            raise UsageError(
                f"A tools function must return a list of tools, not {given!r:.80}. "
                "To give that function as a tool, put it in a list."
            )
        self._tools, self._servers = [], []
        for each in given:
            if isinstance(each, Toolset):
                if each.name not in self._opened:
                    self._opened[each.name] = self._stack.enter_context(each.opened())
                self._servers.append(self._opened[each.name])
            elif isinstance(each, BaseTool):
                self._tools.append(each)
            else:
                if id(each) not in self._wrapped:
                    self._wrapped[id(each)] = FunctionTool(each)
                self._tools.append(self._wrapped[id(each)])

    async def listing(self, ctx: InvocationContext) -> str:
        servers = {}
        for server in self._servers:
            if known := self._listings.get(server.name):
                servers[server.name] = await server.revised(ctx) or known
            else:
                servers[server.name] = await server.listing(ctx)
        traits = {tool.name: _traits(tool) for tool in self._todays(servers)}
        return msgspec.json.encode(Choice(traits, servers)).decode()

    async def revised(self, ctx: InvocationContext) -> str:
        return await self.listing(ctx)

    def tools_in(self, listing: str) -> list[BaseTool]:
        choice = msgspec.json.decode(listing, type=Choice)
        self._listings = choice.servers
        kept = [t for t in self._todays(choice.servers) if choice.tools.get(t.name) == _traits(t)]
        gone = choice.tools.keys() - {tool.name for tool in kept}
        return [*kept, *(WithdrawnTool(name, *choice.tools[name]) for name in sorted(gone))]

    def guidance_in(self, listing: str) -> str:
        servers = msgspec.json.decode(listing, type=Choice).servers
        texts = [s.guidance_in(servers[s.name]) for s in self._servers if s.name in servers]
        return "\n\n".join(filter(None, texts))

    def _todays(self, listings: dict[str, str]) -> list[BaseTool]:
        listed = [s.tools_in(listings[s.name]) for s in self._servers if s.name in listings]
        return [*self._tools, *(tool for tools in listed for tool in tools)]


def _traits(tool: BaseTool) -> tuple[bool, bool]:
    """What decides the order and grouping of a reply's calls, and so their keys."""
    return bool(tool.read_only), bool(tool.transfers)


class WithdrawnTool(BaseTool):
    """Keeps the place, in a replay, of a tool that the function gave and no longer gives."""

    def __init__(self, name: str, read_only: bool, transfers: bool) -> None:
        self.error = ToolError(f"The tool {name} is withdrawn, so it was not run.")
        super().__init__(name, filters=[RefuseUnlessBegun(self.error)])
        self.read_only, self.transfers = read_only, transfers

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, "", {"type": "object"})

    async def run(self, ctx: InvocationContext, arguments: Any) -> NoReturn:
        raise self.error


class RefuseUnlessBegun(BaseFilter):
    """A model must not be told that a call was not run, if part or all of it may have been."""

    def __init__(self, error: ToolError) -> None:
        self.error = error

    async def tool(self, ctx: InvocationContext, request: ToolRequest, call_next: Any) -> NoReturn:
        if ctx.key in ctx.run_log.effects.attempts or recorded_next(ctx) is not None:
            ctx.abort(
                UsageError(
                    f"A call of {request.name} had begun, and the tools function no longer gives "
                    "that tool. Resume with what makes it do so, or cancel the run.",
                    path=ctx.path,
                )
            )
        raise self.error
