"""An MCP server as a user describes it, and its tools."""

from __future__ import annotations

import asyncio
import copy
import inspect
import os
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any, Self

import msgspec
from msgspec import structs

from retinue._util.checks import check_count, check_seconds
from retinue._util.endpoint import HttpEndpoint, parse_url
from retinue.kernel import (
    BaseFilter,
    BaseTool,
    InvocationContext,
    OutcomeUnknown,
    ToolError,
    ToolRequest,
    ToolSpec,
    UsageError,
    choices,
    collect,
    digest,
    identifier,
    keep_secrets,
    next_key,
)
from retinue.tools.arguments import as_read, check
from retinue.tools.mcp.endpoint import (
    ConnectionLost,
    ListedTool,
    McpEndpoint,
    McpError,
    McpListing,
    NoResult,
)
from retinue.tools.mcp.pool import if_open, release, use
from retinue.tools.schema import titled
from retinue.tools.toolset import Toolset, given_listings, revision_key

Headers = Mapping[str, str]
Approval = Callable[[str, dict[str, Any]], bool | Awaitable[bool]]


class McpServer(Toolset):
    """A server's tools, for the `tools` of any number of agents. Give `command` or `url`.

    It connects when a run first needs it, and again if the connection is lost. Options name a
    tool as the server does, with no prefix, and True stands for all.

    Arguments are validated against the tool's schema, and approvals see them with its defaults. A
    result is the server's text, any structured content that says more, and files as `Media`. The
    server's progress becomes `progress` events, and its instructions follow the agent's. A child's
    standard error is logged to `retinue.mcp` at INFO. `Runner.close` does not stop a server.

    Args:
        name: What errors and the journal call it.
        command: The program and its arguments, for stdio.
        env: What the program gets besides a few variables such as PATH and HOME.
        url: The address, for streamable HTTP.
        headers: A dict, or a function of the context. With that, no runs share a connection.
        only: The tools to offer. By default, all.
        prefix: Goes before each name that the model and a `Permission` see.
        read_only: The tools that have no effect.
        idempotent: The tools for which twice is as good as once.
        trust_annotations: Take the server's word, too, on those two points.
        requires_approval: The tools to pause for, or a function of a name and the arguments.
        timeout: Seconds for a call, past which it is an error, or in doubt if it has an effect.
        connect_timeout: Seconds to start or connect, and again to list the tools.
        max_result: The most characters of a result that a model reads. None is all.
        filters: Wrap each of the tools.
    """

    def __init__(
        self,
        name: str,
        *,
        command: Sequence[str | os.PathLike[str]] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Headers
        | Callable[[InvocationContext], Headers | Awaitable[Headers]]
        | None = None,
        only: Collection[str] | None = None,
        prefix: str = "",
        read_only: bool | Collection[str] = False,
        idempotent: bool | Collection[str] = False,
        trust_annotations: bool = False,
        requires_approval: bool | Collection[str] | Approval = False,
        timeout: float | None = 120,
        connect_timeout: float = 30,
        max_result: int | None = BaseTool.max_result,
        filters: Iterable[BaseFilter] | None = (),
        filters_name: Iterable[str] | None = (),
    ) -> None:
        if not (isinstance(name, str) and name.isprintable() and name.strip()) or "://" in name:
            raise UsageError("An MCP server takes a name first: McpServer('docs', url=...).")
        check_seconds("timeout", timeout, optional=True)
        check_seconds("connect_timeout", connect_timeout)
        check_count("max_result", max_result, optional=True)
        if not isinstance(prefix, str):
            raise UsageError(f"The prefix of {name!r} must be text, such as 'docs_'.")
        self.name = name
        self.only = None if only is None else _names("only", only)
        self.prefix = prefix
        self.read_only = _all_or_names("read_only", read_only)
        self.idempotent = _all_or_names("idempotent", idempotent)
        self.trust_annotations = trust_annotations
        self.requires_approval: bool | frozenset[str] | Approval = (
            requires_approval
            if callable(requires_approval)
            else _all_or_names("requires_approval", requires_approval)
        )
        self.timeout = timeout
        self.max_result = max_result
        self.filters = collect(filters, filters_name)
        if self.only is not None:
            self.tool_names = list(self._safe_names(self.only).values())
        self._tools: Callable[[str], list[McpTool]] | None = None  # One agent's, once opened.
        self._headers = headers if callable(headers) else None
        if command is not None and url is None and headers is None:
            place = _child(name, command, env or {}, cwd)
            keep_secrets(self, place["env"])
        elif url is not None and command is None and env is None and cwd is None:
            self._url = parse_url(url, f"The url of {name!r}")
            fixed = {} if headers is None or self._headers else headers
            place = {"http": HttpEndpoint.of(self._url, fixed, repr(name)).keep_secret()}
        else:
            raise UsageError(
                f"Give the MCP server {name!r} either command=, with any env= and cwd=, "
                "or url=, with any headers=."
            )
        self._endpoint = McpEndpoint(
            name=name, owners=(object(),), connect_timeout=connect_timeout, **place
        )
        weakref.finalize(self, release, *self._endpoint.owners).atexit = False

    def __repr__(self) -> str:
        return f"McpServer(name={self.name!r})"

    async def close(self) -> None:
        """End its connections and its process now. A later run opens them again."""
        if closing := release(self._endpoint.owners[0]):
            await asyncio.wrap_future(closing)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @contextmanager
    def opened(self) -> Iterator[Self]:
        own, owner = copy.copy(self), object()
        own._tools = lru_cache(1)(own._make_tools)
        if self._headers is None:
            yield own
            return
        own._endpoint = structs.replace(self._endpoint, owners=(*self._endpoint.owners, owner))
        try:
            yield own
        finally:
            release(owner)

    async def listing(self, ctx: InvocationContext) -> str:
        if given := given_listings.get({}).get(self.name):
            return given
        found = await use(await self._endpoint_for(ctx), lambda found: found.list_tools())
        if self._headers is None:  # Otherwise this user may rightly lack some.
            self._check_names([tool.name for tool in found.tools])
        return self._encode(found)

    async def revised(self, ctx: InvocationContext) -> str | None:
        if self.name in (given := given_listings.get({})):
            return given.get(revision_key(self.name, ctx.run_log, next_key(ctx)))
        found = await if_open(await self._endpoint_for(ctx), lambda found: found.current_tools())
        return None if found is None else self._encode(found)

    def tools_in(self, listing: str) -> list[McpTool]:
        return (self._tools or self._make_tools)(listing)

    def _make_tools(self, listing: str) -> list[McpTool]:
        tools = [tool for tool in _decode(listing).tools if self._offers(tool.name)]
        names = self._safe_names(self.only or [tool.name for tool in tools])
        return [McpTool(self, tool, names[tool.name]) for tool in tools]

    def guidance_in(self, listing: str) -> str:
        instructions = _decode(listing).instructions.strip()
        prefixed = f", whose names here start with {self.prefix}" if self.prefix else ""
        start = f"The server {self.name!r} says this about its tools{prefixed}:"
        return instructions and f"{start}\n{instructions}"

    def _encode(self, found: McpListing) -> str:
        named = {tool.name: tool for tool in found.tools}
        # In order of name, so that a provider's cache hits whatever order the server has.
        offered = [named[name] for name in sorted(named) if self._offers(name)]
        return msgspec.json.encode(structs.replace(found, tools=offered)).decode()

    def _safe_names(self, names: Collection[str]) -> dict[str, str]:
        """The model's name for each of `names`. Of two with one safe form, it keeps them apart."""
        safe = {name: identifier(self.prefix + name) for name in sorted(names)}
        uses = Counter(safe.values())
        for name, form in safe.items():
            if uses[form] > 1 and form != self.prefix + name:
                safe[name] = f"{form[:55]}_{digest(name, 4)}"
        return safe

    async def _endpoint_for(self, ctx: InvocationContext) -> McpEndpoint:
        if self._headers is None:
            return self._endpoint
        try:
            made = self._headers(ctx)
            headers = await made if inspect.isawaitable(made) else made
        except Exception as error:
            # The function's own message may quote a key, and this one is stored.
            raise UsageError(
                f"The headers function of {self.name!r} raised {type(error).__name__}. "
                "If it reads ctx.deps, give deps= to every run and every resume."
            ) from error
        http = HttpEndpoint.of(self._url, headers, repr(self.name)).keep_secret()
        return structs.replace(self._endpoint, http=http)

    def _offers(self, name: str) -> bool:
        return self.only is None or name in self.only

    def _check_names(self, listed: Collection[str]) -> None:
        for option in "only", "requires_approval", "read_only", "idempotent":
            names = getattr(self, option)
            if isinstance(names, frozenset) and (unknown := sorted(names.difference(listed))):
                raise UsageError(
                    f"{self._endpoint} has no tool {unknown[0]!r}, which {option}= names. "
                    f"{choices(unknown[0], sorted(listed))}"
                )


class McpTool(BaseTool):
    """One of a server's tools."""

    def __init__(self, server: McpServer, listed: ListedTool, name: str) -> None:
        super().__init__(server.prefix + listed.name, filters=[*server.filters, RetryIfLost()])
        self.name = name
        self._server = server
        self._listed = listed
        trusted = server.trust_annotations
        self.read_only = self._among(server.read_only) or (trusted and listed.read_only)
        self.idempotent = self._among(server.idempotent) or (trusted and listed.idempotent)
        self.timeout = server.timeout
        self.max_result = server.max_result

    @cached_property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, titled(self, self._listed.description), self._listed.parameters)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        check(self._listed.parameters, arguments)
        return arguments

    def describe(self, validated: dict[str, Any]) -> dict[str, Any]:
        return as_read(self._listed.parameters, validated, defaults=True)

    async def needs_approval(self, ctx: InvocationContext, arguments: dict[str, Any]) -> bool:
        rule = self._server.requires_approval
        if not callable(rule):
            return self._among(rule)
        verdict = rule(self._listed.name, self.describe(arguments))
        return bool(await verdict if inspect.isawaitable(verdict) else verdict)

    async def run(self, ctx: InvocationContext, arguments: dict[str, Any]) -> Any:
        try:
            endpoint = await self._server._endpoint_for(ctx)
            return await use(
                endpoint, lambda found: found.call(self._listed.name, arguments, ctx.emit)
            )
        except (McpError, UsageError) as error:
            raise ToolError(error.message) from None
        except ConnectionLost:
            raise
        except NoResult as error:
            raise OutcomeUnknown(error.message) from None

    def _among(self, chosen: bool | frozenset[str]) -> bool:
        return chosen if isinstance(chosen, bool) else self._listed.name in chosen


class RetryIfLost(BaseFilter):
    """Passes on a lost call once more. The kernel runs it if that is safe, and else it pauses."""

    async def tool(self, ctx: InvocationContext, request: ToolRequest, call_next: Any) -> Any:
        try:
            return await call_next(request)
        except ConnectionLost:
            return await call_next(request)


@lru_cache(64)
def _decode(listing: str) -> McpListing:
    found: Any = msgspec.json.decode(listing, type=McpListing | list[ListedTool])
    return found if isinstance(found, McpListing) else McpListing(found)  # As format 1 has it.


def _child(name: str, command: object, env: object, cwd: Any) -> dict[str, Any]:
    """The fields of an endpoint that describe a child process."""
    words = command if isinstance(command, Sequence) and not isinstance(command, str) else ()
    if not (words and all(isinstance(word, str | os.PathLike) for word in words)):
        raise UsageError(
            f"The command of {name!r} must be a list of the program and its arguments, such as "
            "['python', 'server.py']. No shell reads it."
        )
    if not isinstance(env, Mapping):
        raise UsageError(f"The env of {name!r} must be a dict of names and values.")
    for variable, value in env.items():
        if not (isinstance(variable, str) and isinstance(value, str)):
            raise UsageError(f"In the env of {name!r}, {variable!r} is not text. Is it set?")
    command = tuple(map(os.fspath, words))
    return {"command": command, "env": tuple(env.items()), "cwd": cwd and os.fspath(cwd)}


def _all_or_names(option: str, chosen: object) -> bool | frozenset[str]:
    return chosen if isinstance(chosen, bool) else _names(option, chosen)


def _names(option: str, names: object) -> frozenset[str]:
    listed: list[Any] = list(names) if isinstance(names, Iterable) else [None]
    if isinstance(names, str) or not all(isinstance(name, str) for name in listed):
        raise UsageError(f"{option} is {names!r}. Give a list of the server's names for its tools.")
    return frozenset(listed)
