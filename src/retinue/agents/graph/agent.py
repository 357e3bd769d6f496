"""A compiled graph, and its function nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Unpack, cast

from retinue.agents.function import resolved, takes_context
from retinue.agents.graph.shape import END, START, Router, Shape, shown
from retinue.agents.workflow import warn_if_stood_in
from retinue.kernel import (
    AgentOptions,
    BaseAgent,
    InvocationContext,
    Reducers,
    Reply,
    UsageError,
    choices,
    invoke,
    system,
)


class FunctionNode(BaseAgent):
    def __init__(self, name: str, fn: Callable[..., Any]) -> None:
        super().__init__(name)
        self.identity = FunctionNode  # Lets two graphs give their function nodes one name.
        self.fn = fn
        self._takes_context = takes_context(fn)

    async def run(self, ctx: InvocationContext) -> Reply | str:
        result = await invoke(ctx, self.fn, ctx.state, *[ctx] * self._takes_context)
        if isinstance(result, Reply | str):
            return result
        if not isinstance(result, Mapping | None):
            raise UsageError(
                f"A node returns a dict of updates, a reply or None, not a {type(result).__name__}."
            )
        if result is not None and result is not ctx.state:
            ctx.state.update(result)
        return ""


class GraphAgent(BaseAgent):
    """Runs its nodes in rounds, as branches, and replies with the last reply."""

    def __init__(
        self,
        name: str,
        nodes: Mapping[str, BaseAgent],
        shape: Shape,
        reducers: Reducers,
        **options: Unpack[AgentOptions],
    ) -> None:
        agents = [node for node in nodes.values() if not isinstance(node, FunctionNode)]
        super().__init__(name, sub_agents=dict.fromkeys(agents), **options)
        self.nodes = dict(nodes)
        self.shape = shape
        self.reducers = dict(reducers)
        system([self])

    def uses(self) -> Sequence[BaseAgent]:
        return list(self.nodes.values())

    @cached_property
    def read_only(self) -> bool:
        return all(node.read_only for node in self.nodes.values())

    async def run(self, ctx: InvocationContext) -> Reply:
        result, live = Reply(), await self._after(ctx, [START])
        silent: set[str] = set()  # The nodes that have run since the last reply.
        while live:
            names = self.shape.ready(live)
            nodes = [self.nodes[name] for name in names]
            if len(nodes) == 1 and not self.reducers:
                replies = [await ctx.call(nodes[0])]
            else:
                replies = await ctx.parallel(nodes, reducers=self.reducers)
            if said := [reply for reply in replies if reply.text]:
                result, silent = said[-1], set()
            else:
                silent.update(names)
            if any(reply.escalated for reply in replies):
                return result.replace(escalated=True)
            live.difference_update(names)
            live |= await self._after(ctx, names)
        warn_if_stood_in(ctx, result, [self.nodes[name] for name in sorted(silent)])
        return result

    async def _after(self, ctx: InvocationContext, sources: Iterable[str]) -> set[str]:
        targets: set[str] = set()
        for source in sources:
            targets.update(self.shape.edges.get(source, ()))
            for router in self.shape.routers.get(source, ()):
                chosen = await resolved(router.choose(ctx.state))
                labels = chosen if isinstance(chosen, list | tuple | set) else [chosen]
                targets.update(self._target(source, router, label) for label in labels)
        return targets - {END}

    def _target(self, source: str, router: Router, label: Any) -> str:
        if getattr(label, "__hash__", None):
            if router.mapping is None and (label == END or label in self.nodes):
                return cast(str, label)
            if router.mapping is not None and label in router.mapping:
                return router.mapping[label]
        valid = ["END" if v == END else str(v) for v in router.mapping or [*self.nodes, END]]
        raise UsageError(
            f"The router after {shown(source)} returned {label!r:.80}, which is not one of its "
            f"labels. {choices(str(label), valid)}"
        )
