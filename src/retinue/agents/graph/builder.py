"""Building a graph of agents and functions."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, Unpack

from retinue.agents.graph.agent import FunctionNode, GraphAgent
from retinue.agents.graph.shape import END, START, Router, Shape, shown
from retinue.kernel import AgentOptions, BaseAgent, Reducers, UsageError, check_options

UNNAMED = "graph"


class StateGraph:
    """Add nodes and edges, in any order, then `compile` to get an agent.

    A write to a key in `reducers` is an update, which `reducer(current, update)` folds in.

    The first write to a missing key becomes its value, and a change in place is refused. A reducer
    may be called more than once for an update. Where reducers nest, the outermost applies.

    The graph runs in rounds. Ready nodes run as isolated branches and merge in the order in which
    they were added, and then their routers read the state. If all live nodes wait for each other,
    the earliest added runs. The graph's reply is the last reply of any node.
    """

    def __init__(self, *, reducers: Reducers | None = None) -> None:
        check_options(None, "raise", reducers)
        self._reducers = reducers or {}
        self._nodes: list[tuple[str, BaseAgent]] = []
        self._edges: dict[str, list[str]] = {}
        self._routers: dict[str, list[Router]] = {}

    def add_node(self, name: str, node: BaseAgent | Callable[..., Any]) -> Self:
        """Add an agent, or `fn(state)` or `fn(state, ctx)`, sync or async.

        A function returns a dict of updates, a reply, or None. It is agent code: a resume enters
        it again unless it finished, so effects go in `ctx.step`.
        """
        if _name(name) in (START, END):
            raise UsageError(f"{shown(name)} is built in, and cannot name a node.")
        if isinstance(node, GraphAgent) and node.name == UNNAMED:
            node = copy.copy(node)
            node.name = name
        if not (isinstance(node, BaseAgent) or callable(node)):
            hint = " Compile it first." if isinstance(node, StateGraph) else ""
            raise UsageError(f"The node {name!r} must be an agent or a function.{hint}")
        self._nodes.append(
            (name, node if isinstance(node, BaseAgent) else FunctionNode(name, node))
        )
        return self

    def add_edge(self, a: str, b: str) -> Self:
        """Run `b` after `a`. Several edges from one node are branches."""
        self._edges.setdefault(_name(a), []).append(_name(b))
        return self

    def add_conditional_edges(
        self,
        source: str,
        router: Callable[..., Any],
        mapping: Mapping[Any, str] | Iterable[str] | None = None,
    ) -> Self:
        """After `source`, go where `router(state)` says: one label, or a list of them.

        `mapping` gives each label's node, or lists the nodes. Without it a label is any node's
        name, so joins must assume that the router may reach them.
        """
        if not callable(router):
            raise UsageError(f"The router after {shown(source)} must be a function of the state.")
        if mapping is not None:
            if not isinstance(mapping, Mapping):
                mapping = {name: name for name in map(_name, mapping)}
            mapping = {label: _name(target) for label, target in mapping.items()}
            if not mapping:
                raise UsageError(
                    f"The mapping after {shown(source)} is empty, so it leads nowhere."
                )
        self._routers.setdefault(_name(source), []).append(Router(router, mapping))
        return self

    def compile(self, name: str = UNNAMED, **options: Unpack[AgentOptions]) -> BaseAgent:
        """Check the graph and return it as an agent. Later changes here do not reach that agent.

        An unknown or duplicate node, a node with no way in or out, and a cycle with no exit are
        refused.
        """
        nodes: dict[str, BaseAgent] = {}
        for node_name, node in self._nodes:
            if node_name in nodes:
                raise UsageError(f"The node {node_name!r} was added twice. Rename or drop one.")
            nodes[node_name] = node
        shape = Shape(nodes, self._edges, self._routers)
        return GraphAgent(name, nodes, shape, self._reducers, **options)


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise UsageError(f"A node is named by text, not by {name!r}. Give one name at a time.")
    return name
