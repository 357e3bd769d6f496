"""Tools that are known only once a run asks for them."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, nullcontext
from contextvars import ContextVar
from typing import Self

from retinue.kernel import BaseFilter, BaseTool, InvocationContext

LISTING_STEP = "list tools"  # The step's result is a dict of listings, by the toolset's name.

# Listings to use instead of asking the toolsets of these names, as a replay does.
given_listings: ContextVar[Mapping[str, str]] = ContextVar("given_listings")


class Toolset(ABC):
    """Stands in an agent's `tools` for all that it lists. `name` identifies it in the journal."""

    name: str
    tool_names: Collection[str] | None = None  # All that it may offer, if that is known early.
    filters: Sequence[BaseFilter] = ()  # These wrap each of its tools.

    def opened(self) -> AbstractContextManager[Self]:
        """The toolset as one agent uses it, from the agent's start to its end."""
        return nullcontext(self)

    @abstractmethod
    async def listing(self, ctx: InvocationContext) -> str:
        """Today's tools, as text: a session stores a text once, however often it comes."""

    @abstractmethod
    def tools_in(self, listing: str) -> Sequence[BaseTool]:
        """The tools that `listing` describes, made with no I/O."""


@asynccontextmanager
async def open_tools(
    ctx: InvocationContext, toolsets: Sequence[Toolset]
) -> AsyncIterator[list[BaseTool]]:
    """The tools of `toolsets`. Listing is a step, so a resume sees the tools that the run saw."""

    async def ask(toolset: Toolset) -> str:
        return given_listings.get({}).get(toolset.name) or await toolset.listing(ctx)

    async def ask_all() -> dict[str, str]:
        found = {}
        answers = await asyncio.gather(*map(ask, opened), return_exceptions=True)
        for toolset, answer in zip(opened, answers, strict=True):
            if isinstance(answer, BaseException):
                raise answer
            found[toolset.name] = answer
        return found

    with ExitStack() as stack:
        opened = [stack.enter_context(toolset.opened()) for toolset in toolsets]
        listings = await ctx.step(LISTING_STEP, ask_all, idempotent=True)
        # A toolset that was added while the run was paused has no listing until the next start.
        listed = (toolset for toolset in opened if toolset.name in listings)
        yield [tool for toolset in listed for tool in toolset.tools_in(listings[toolset.name])]
