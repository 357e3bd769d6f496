"""Where a graph's edges may lead, and so when each node is ready."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from retinue.kernel import UsageError, choices

START = "__start__"
END = "__end__"


class Router(NamedTuple):
    """A conditional edge. With no mapping, a label is a node's name."""

    choose: Callable[..., Any]
    mapping: dict[Any, str] | None


def shown(name: str) -> str:
    return {START: "START", END: "END"}.get(name) or repr(name)


class Shape:
    """A checked graph. Sets of nodes are bits of an int, so that large graphs stay cheap."""

    def __init__(
        self,
        nodes: Collection[str],
        edges: Mapping[str, Sequence[str]],
        routers: Mapping[str, Sequence[Router]],
    ) -> None:
        self.edges = {source: tuple(targets) for source, targets in edges.items()}
        self.routers = {source: tuple(found) for source, found in routers.items()}
        self._bit = {name: 1 << number for number, name in enumerate([*nodes, END])}
        # A router with no mapping may lead anywhere, and is kept apart to save listing that.
        self._free = {s for s, found in routers.items() if any(r.mapping is None for r in found)}
        self._next: dict[str, list[str]] = {name: [] for name in [START, *nodes]}
        for source in [*edges, *routers]:
            mapped = [t for r in routers.get(source, ()) for t in (r.mapping or {}).values()]
            self._link(source, [*edges.get(source, ()), *mapped], nodes)
        self._reach = self._reaches()
        self._check(nodes)
        self._joins = self._find_joins(nodes)

    def ready(self, live: Collection[str]) -> list[str]:
        """The nodes of `live` that run this round, in the order in which they were added."""
        waiting = sorted(live, key=self._bit.__getitem__)
        if len(waiting) == 1:
            return waiting
        once = twice = 0  # The nodes that one live node can reach, and that two can.
        for name in waiting:
            twice |= once & self._reach[name]
            once |= self._reach[name]

        def awaits_another(name: str) -> bool:
            bit = self._bit[name]
            return bool(bit & (twice if bit & self._reach[name] else once))

        ready = [name for name in waiting if not (name in self._joins and awaits_another(name))]
        return ready or waiting[:1]

    def _link(self, source: str, targets: Iterable[str], nodes: Collection[str]) -> None:
        if source not in self._next:
            raise UsageError(
                f"An edge starts at {shown(source)}, which is not a node. {choices(source, nodes)}"
            )
        self._next[source] = list(dict.fromkeys(targets))
        for target in self._next[source]:
            if target not in self._bit:
                raise UsageError(
                    f"An edge from {shown(source)} leads to {shown(target)}, which is not a node. "
                    + choices(target, [*nodes, "END"])
                )

    def _reaches(self) -> dict[str, int]:
        everything = (self._bit[END] << 1) - 1
        reach = {name: everything if name in self._free else 0 for name in [*self._next, END]}
        order, changed = _deepest_first(self._next), True
        while changed:
            changed = False
            for name in order:
                bits = reach[name]
                for target in self._next[name]:
                    bits |= self._bit[target] | reach[target]
                changed |= bits != reach[name]
                reach[name] = bits
            order.reverse()  # Edges that lead back are learnt fastest the other way round.
        return reach

    def _check(self, nodes: Collection[str]) -> None:
        if not self._reach[START] or not nodes:
            raise UsageError("The graph has no way in. Add a node, and add_edge(START, its name).")
        for name in nodes:
            if not self._reach[name]:
                raise UsageError(f"The node {name!r} has no way out. Add add_edge({name!r}, END).")
        for name in nodes:
            if not self._reach[START] & self._bit[name]:
                raise UsageError(
                    f"The node {name!r} has no way in: no path from START leads to it."
                )
        if cycle := self._endless(nodes):
            raise UsageError(
                f"Nothing can leave the cycle {' -> '.join(cycle)}: each round starts it again. "
                "Make one of its edges conditional, with a way to END."
            )

    def _endless(self, nodes: Collection[str]) -> list[str]:
        """A cycle with no path to END, or else one of plain edges, which are always taken."""
        trapped = {name for name in nodes if not self._reach[name] & self._bit[END]}
        edges: Mapping[str, Sequence[str]] = self._next
        if not trapped:
            edges, trapped = {name: self.edges.get(name, ()) for name in nodes}, set(nodes)
            for name in _deepest_first(edges):
                if trapped.isdisjoint(edges[name]):
                    trapped.discard(name)
        path: dict[str, None] = {}
        name = next((name for name in nodes if name in trapped), END)
        while name != END and name not in path:
            path[name] = None
            name = next(target for target in edges[name] if target in trapped)
        return [*list(path)[list(path).index(name) :], name] if path else []

    def _find_joins(self, nodes: Collection[str]) -> set[str]:
        sources = Counter(
            t for s, found in self._next.items() if s not in self._free for t in found
        )
        return {name for name in nodes if sources[name] + len(self._free) > 1}


def _deepest_first(edges: Mapping[str, Sequence[str]]) -> list[str]:
    """Each node after those that it leads to, cycles aside."""
    order, seen = [], {END}
    stack = [(name, False) for name in reversed(list(edges))]
    while stack:
        name, finished = stack.pop()
        if finished:
            order.append(name)
        elif name not in seen:
            seen.add(name)
            stack += [(name, True), *((target, False) for target in edges[name])]
    return order
