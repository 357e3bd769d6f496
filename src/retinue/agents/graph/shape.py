"""Where a graph's edges may lead, and so when each node is ready."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from graphlib import CycleError, TopologicalSorter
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
    """The edges of a graph, checked."""

    def __init__(
        self,
        nodes: Collection[str],
        edges: Mapping[str, Sequence[str]],
        routers: Mapping[str, Sequence[Router]],
    ) -> None:
        self.edges = {source: tuple(targets) for source, targets in edges.items()}
        self.routers = {source: tuple(found) for source, found in routers.items()}
        self._order = {name: number for number, name in enumerate(nodes)}
        # A router with no mapping may lead anywhere. Listing its edges would take quadratic room.
        self._unmapped = {s for s, found in routers.items() if not all(r.mapping for r in found)}
        self._targets: dict[str, list[str]] = {name: [] for name in [START, *nodes]}
        self._sources: dict[str, set[str]] = {name: set() for name in [*nodes, END]}
        self._ancestors: dict[str, set[str]] = {}  # Only of the joins that have needed them.
        for source in dict.fromkeys([*edges, *routers]):
            mapped = [t for r in routers.get(source, ()) for t in (r.mapping or {}).values()]
            self._link(source, [*edges.get(source, ()), *mapped], nodes)
        self._check(nodes)

    def ready(self, live: Set[str]) -> list[str]:
        """The nodes of `live` that run this round, in the order in which they were added."""
        waiting = sorted(live, key=self._order.__getitem__)
        return [name for name in waiting if not self._awaits_another(name, live)] or waiting[:1]

    def _awaits_another(self, name: str, live: Set[str]) -> bool:
        """Whether `name` is a join that another live node can still reach."""
        if len(live) == 1 or len(sources := self._sources[name] | self._unmapped) == 1:
            return False
        return bool((live & sources) - {name} or (live & self._ancestors_of(name)) - {name})

    def _ancestors_of(self, name: str) -> set[str]:
        if name not in self._ancestors:
            self._ancestors[name] = _reach(self._sources[name] | self._unmapped, self._sources)
        return self._ancestors[name]

    def _link(self, source: str, targets: list[str], nodes: Collection[str]) -> None:
        if source not in self._targets:
            raise UsageError(
                f"An edge starts at {shown(source)}, which is not a node. {choices(source, nodes)}"
            )
        self._targets[source] = targets
        for target in targets:
            if target not in self._sources:
                raise UsageError(
                    f"An edge from {shown(source)} leads to {shown(target)}, which is not a node. "
                    + choices(target, [*nodes, "END"])
                )
            self._sources[target].add(source)

    def _check(self, nodes: Collection[str]) -> None:
        if not (nodes and (self._targets[START] or START in self._unmapped)):
            raise UsageError("The graph has no way in. Add a node, and add_edge(START, its name).")
        for name in nodes:
            if not (self._targets[name] or name in self._unmapped):
                raise UsageError(f"The node {name!r} has no way out. Add add_edge({name!r}, END).")
        reached = _reach([START], self._targets)
        for name in nodes if reached.isdisjoint(self._unmapped) else ():
            if name not in reached:
                raise UsageError(f"The node {name!r} has no way in: no path from START reaches it.")
        # A cycle is endless if it has no path to END, or only plain edges, which are always taken.
        trapped = [name for name in nodes if name not in self._ancestors_of(END)]
        _refuse_cycle({name: self._targets[name] for name in trapped} or self.edges)


def _reach(starts: Iterable[str], neighbours: Mapping[str, Iterable[str]]) -> set[str]:
    """`starts`, and all that can be reached from them."""
    found, waiting = set(), list(starts)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += neighbours.get(name, ())
    return found


def _refuse_cycle(edges: Mapping[str, Sequence[str]]) -> None:
    try:
        TopologicalSorter(edges).prepare()
    except CycleError as error:
        # graphlib takes the targets for predecessors, so it lists the cycle backwards.
        raise UsageError(
            f"Nothing can leave the cycle {' -> '.join(reversed(error.args[1]))}: each round "
            "starts it again. Make one of its edges conditional, with a way to END."
        ) from None
