"""Tools that are known only once a run asks for them."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from retinue.kernel import BaseFilter, BaseTool, InvocationContext


class Toolset(ABC):
    """Stands in an agent's `tools` for all that it lists. `name` identifies it in the journal."""

    name: str
    tool_names: Collection[str] | None = None  # All that it may offer, if that is known early.
    filters: Sequence[BaseFilter] = ()  # They wrap each of its tools.

    @abstractmethod
    async def _listing(self, ctx: InvocationContext) -> str:
        """What there is now, as text: a session stores a text once, however often it comes."""

    @abstractmethod
    def _tools(self, listing: str) -> Sequence[BaseTool]:
        """The tools that `listing` describes, made with no I/O."""


async def list_tools(ctx: InvocationContext, toolsets: Sequence[Toolset]) -> list[BaseTool]:
    """The tools of `toolsets`. This is a step, so a resume sees the tools that the run saw."""

    async def ask(toolset: Toolset) -> str:
        return ctx._frame.run.listings.get(toolset.name) or await toolset._listing(ctx)

    async def ask_all() -> dict[str, str]:
        asked = map(ask, toolsets)
        found = {}
        answers = await asyncio.gather(*asked, return_exceptions=True)
        for toolset, answer in zip(toolsets, answers, strict=True):
            if isinstance(answer, BaseException):
                raise answer
            found[toolset.name] = answer
        return found

    listings = await ctx.step("list tools", ask_all, idempotent=True)
    # One that was added while the run was paused has no listing until the next activation.
    listed = (toolset for toolset in toolsets if toolset.name in listings)
    return [tool for toolset in listed for tool in toolset._tools(listings[toolset.name])]
