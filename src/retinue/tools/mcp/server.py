"""An MCP server, as a user describes it."""

from __future__ import annotations

import asyncio
import inspect
import os
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import msgspec
from msgspec import structs

from retinue._util.endpoint import parse_url
from retinue.kernel import (
    BaseFilter,
    BaseTool,
    InvocationContext,
    UsageError,
    choices,
    collect,
    identifier,
)
from retinue.tools.mcp.endpoint import Endpoint, as_command, as_env, as_headers
from retinue.tools.mcp.host import release, use
from retinue.tools.mcp.tool import Listed, McpTool
from retinue.tools.toolset import Toolset

Headers = Mapping[str, str]
Approval = Callable[[str, dict[str, Any]], bool | Awaitable[bool]]


class McpServer(Toolset):
    """A server's tools, for the `tools` of any number of agents. Give `command` or `url`.

    It connects when a run first needs it, and again if the connection is lost. Options name a
    tool as the server does, with no prefix, and True stands for all.

    Args:
        name: What errors and the journal call it.
        command: The program and its arguments, for stdio.
        env: What the program gets besides a few variables such as PATH and HOME.
        url: Its address, for streamable HTTP.
        headers: A dict, or a function of the context. With that, no users share a connection.
        only: The tools to offer. By default, all.
        prefix: Goes before each name that the model and a `Permission` see.
        read_only: The tools that have no effect.
        idempotent: The tools for which twice is as good as once.
        trust_annotations: Take the server's word, too, on those two points.
        requires_approval: The tools to pause for, or a function of a name and the arguments.
        timeout: Seconds for a call. Past them it is an error, or in doubt if it has an effect.
        connect_timeout: Seconds to start or connect, and again to list the tools.
        max_result: The most characters of a result that a model reads. None is all.
        filters: They wrap each of its tools.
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
        _check_limits(timeout, connect_timeout, max_result)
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
            self.tool_names = [identifier(prefix + tool) for tool in sorted(self.only)]
        self._headers = headers if callable(headers) else None
        self._endpoint = _endpoint(name, connect_timeout, command, env, cwd, url, headers)
        weakref.finalize(self, release, self._endpoint.owner).atexit = False

    def __repr__(self) -> str:
        return f"McpServer(name={self.name!r})"

    async def close(self) -> None:
        """End its connections and its process now. A later run opens them again."""
        if closing := release(self._endpoint.owner):
            await asyncio.wrap_future(closing)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _listing(self, ctx: InvocationContext) -> str:
        tools = await use(await self._endpoint_for(ctx), lambda found: found.list_tools())
        named = {tool.name: tool for tool in tools}
        if self._headers is None:  # Otherwise this user may rightly lack some.
            self._check_names(named)
        # In order of name, so that a provider's cache hits whatever order the server has.
        offered = [named[name] for name in sorted(named) if self._offers(name)]
        return msgspec.json.encode(offered).decode()

    def _tools(self, listing: str) -> list[McpTool]:
        tools = msgspec.json.decode(listing, type=list[Listed])
        return [McpTool(self, tool) for tool in tools if self._offers(tool.name)]

    async def _endpoint_for(self, ctx: InvocationContext) -> Endpoint:
        if self._headers is None:
            return self._endpoint
        try:
            made = self._headers(ctx)
            headers = await made if inspect.isawaitable(made) else made
        except Exception as error:
            # Its message is left out of ours, which is stored, since it may quote a key.
            raise UsageError(
                f"The headers function of {self.name!r} raised {type(error).__name__}. "
                "If it reads ctx.deps, give deps= to every run and every resume."
            ) from error
        pairs = as_headers(self.name, headers)
        return structs.replace(self._endpoint, headers=pairs, user=ctx.user_id)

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


def _endpoint(
    name: str, limit: float, command: Any, env: Any, cwd: Any, url: Any, headers: Any
) -> Endpoint:
    endpoint = Endpoint(name=name, owner=object(), connect_timeout=limit)
    if command is not None and url is None and headers is None:
        return structs.replace(
            endpoint,
            command=as_command(name, command),
            env=as_env(name, env or {}),
            cwd=cwd and os.fspath(cwd),
        )
    if url is not None and command is None and env is None and cwd is None:
        return structs.replace(
            endpoint,
            url=parse_url(url if isinstance(url, str) else "", f"The url of {name!r}").geturl(),
            headers=() if callable(headers) else as_headers(name, headers or {}),
        )
    raise UsageError(
        f"Give the MCP server {name!r} either command=, with any env= and cwd=, "
        "or url=, with any headers=."
    )


def _check_limits(timeout: object, connect_timeout: object, max_result: object) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"timeout is {timeout!r}. Give seconds above 0, or None.")
    if not (isinstance(connect_timeout, int | float) and connect_timeout > 0):
        raise UsageError(f"connect_timeout is {connect_timeout!r}. Give seconds above 0.")
    if max_result is not None and (type(max_result) is not int or max_result < 1):
        raise UsageError(f"max_result is {max_result!r}. Give a number of characters, or None.")


def _all_or_names(option: str, chosen: object) -> bool | frozenset[str]:
    return chosen if isinstance(chosen, bool) else _names(option, chosen)


def _names(option: str, names: object) -> frozenset[str]:
    listed: list[Any] = list(names) if isinstance(names, Iterable) else [None]
    if isinstance(names, str) or not all(isinstance(name, str) for name in listed):
        raise UsageError(f"{option} is {names!r}. Give a list of the server's names for its tools.")
    return frozenset(listed)
