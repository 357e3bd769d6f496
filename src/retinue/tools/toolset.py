"""Tools that are known only once a run asks for them."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Self

from retinue.kernel import BaseFilter, BaseTool, InvocationContext, RunLog, digest, recorded_next

LISTING_STEP = "list tools"  # The step's result is a dict of listings, by the toolset's name.
REVISION_STEP = "list tools again"  # And this one's has those that have changed.
LISTING_STEPS = (LISTING_STEP, REVISION_STEP)

# Listings to use instead of asking the servers of these names, as a replay does.
given_listings: ContextVar[Mapping[str, str]] = ContextVar("given_listings")


def revision_key(name: str, run: RunLog, key: str) -> str:
    """Where `given_listings` has what the server `name` listed in the revision step at `key`."""
    return f"{name}\n{key}\n{digest(run.start.message)}"


class Toolset(ABC):
    """Stands in an agent's `tools` for all that it lists. `name` identifies it in the journal."""

    name: str
    tool_names: Collection[str] | None = None  # All that it may offer, if that is known early.
    filters: Sequence[BaseFilter] = ()  # These wrap each of its tools.

    def opened(self) -> AbstractContextManager[Self]:
        """The toolset as one agent uses it, from the agent's start to its end."""
        return nullcontext(self)

    async def prepare(self, ctx: InvocationContext) -> None:
        """Agent code that runs before each request to the model, in a resume's replay as well."""
        return

    @abstractmethod
    async def listing(self, ctx: InvocationContext) -> str:
        """Today's tools, as text: a session stores a text once, however often it comes."""

    @abstractmethod
    async def revised(self, ctx: InvocationContext) -> str | None:
        """The listing before a later request. None if that cannot be had cheaply."""

    @abstractmethod
    def tools_in(self, listing: str) -> Sequence[BaseTool]:
        """The tools that `listing` describes, made with no I/O."""

    def guidance_in(self, listing: str) -> str:
        """What the model is to be told about the tools of `listing`."""
        return ""


class OpenToolsets:
    """The toolsets of one agent at work, which close with `stack`.

    Each listing that differs from the last is a step, so a resume sees the tools that the run saw.
    """

    def __init__(self, toolsets: Sequence[Toolset], stack: ExitStack) -> None:
        self._toolsets = [stack.enter_context(toolset.opened()) for toolset in toolsets]
        self._listings: dict[str, str] | None = None

    async def current(self, ctx: InvocationContext) -> tuple[list[BaseTool], list[str]]:
        """The tools and the guidance for the next request."""
        for toolset in self._toolsets:
            await toolset.prepare(ctx)
        if self._listings is None:
            ask = partial(self._ask_all, ctx)
            self._listings = await ctx.step(LISTING_STEP, ask, idempotent=True)
        else:
            recorded = recorded_next(ctx)
            changed = await self._changes(ctx, self._listings) if recorded is None else {}
            if changed or recorded == REVISION_STEP:
                self._listings |= await ctx.step(REVISION_STEP, changed.copy, idempotent=True)
        # A toolset that was added while the run was paused has no listing yet.
        listings = self._listings or {}
        listed = [(each, listings[each.name]) for each in self._toolsets if each.name in listings]
        tools = [tool for toolset, listing in listed for tool in toolset.tools_in(listing)]
        return tools, [toolset.guidance_in(listing) for toolset, listing in listed]

    async def _ask_all(self, ctx: InvocationContext) -> dict[str, str]:
        found = {}
        asked = [toolset.listing(ctx) for toolset in self._toolsets]
        answers = await asyncio.gather(*asked, return_exceptions=True)
        for toolset, answer in zip(self._toolsets, answers, strict=True):
            if isinstance(answer, BaseException):
                raise answer
            found[toolset.name] = answer
        return found

    async def _changes(self, ctx: InvocationContext, known: dict[str, str]) -> dict[str, str]:
        found = {toolset.name: await toolset.revised(ctx) for toolset in self._toolsets}
        return {name: text for name, text in found.items() if text and text != known.get(name)}
