"""How a system is put together. This is the one place where analysis knows the patterns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from retinue.agents import (
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    LlmAgent,
    ParallelAgent,
    RemoteA2aAgent,
    RoomAgent,
    TeamAgent,
    TransferAgent,
)
from retinue.agents.graph.agent import FunctionNode, GraphAgent
from retinue.agents.graph.handoffs import HandoffRouter
from retinue.agents.graph.shape import END, START
from retinue.analysis.code import Code, is_users, read_code
from retinue.kernel import BaseAgent, BaseTool, agents_in, system
from retinue.pool import AgentPool
from retinue.pool.serving import PoolOutline
from retinue.tools.chosen import ChosenTools
from retinue.tools.control import Handoff
from retinue.tools.function import FunctionTool
from retinue.tools.toolset import Toolset

T = TypeVar("T", bound=Hashable)

# A subclass that keeps `run` keeps its pattern. A subclass with its own `run` may do anything.
KINDS: dict[type[BaseAgent], str] = {
    TeamAgent: "team",
    LlmAgent: "llm",
    ChainAgent: "chain",
    ParallelAgent: "parallel",
    CycleAgent: "cycle",
    RoomAgent: "room",
    GraphAgent: "graph",
    TransferAgent: "transfer",
    RemoteA2aAgent: "remote",
    FunctionAgent: "function",
    FunctionNode: "function",
    PoolOutline: "pool",
}
CHILDREN = {"chain": "step", "cycle": "step", "parallel": "branch", "room": "speaker"}
DELEGATIONS = ("tool", "member", "task", "template")


class Link(NamedTuple):
    """One way in which an agent runs `part`.

    `how` is "step", "branch", "speaker", "node", "transfer", "tool", "member", "task", "template",
    "calls" for what an agent declares and runs in its own way, or "code" for an agent that its code
    refers to. `label` is a step's number, a node's name, or the ids of a template's loaded agents.
    """

    how: str
    part: Part
    label: str = ""


class Route(NamedTuple):
    """An edge of a graph. A `target` of None may be any node. A plain edge has no `when`."""

    source: str
    target: str | None
    when: str | None = None


@dataclass(eq=False)
class Part:
    """An agent in a system. `path` is the shortest way to it."""

    agent: BaseAgent
    path: tuple[str, ...]
    links: list[Link] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.agent.name

    @cached_property
    def kind(self) -> str:
        """The name of the agent's pattern, or "custom"."""
        for base, kind in KINDS.items():
            if isinstance(self.agent, base) and type(self.agent).run is base.run:
                return kind
        return "custom"

    @cached_property
    def tools(self) -> list[BaseTool]:
        tools = self.agent.tools
        listed = tools if isinstance(tools, list | tuple) else ()
        return [tool for tool in listed if isinstance(tool, BaseTool)]

    @property
    def toolsets(self) -> tuple[Toolset, ...]:
        return self.agent.toolsets if isinstance(self.agent, LlmAgent) else ()

    @cached_property
    def sources(self) -> list[object]:
        """The user's code that gets the context or the state while this agent runs."""
        agent = self.agent
        owners: list[BaseAgent | BaseTool | Toolset] = [agent, *self.tools, *self.toolsets]
        found: list[object] = [f for owner in owners for f in owner.filters if is_users(type(f))]
        found += [each.choose for each in self.toolsets if isinstance(each, ChosenTools)]
        for tool in self.tools:
            if not isinstance(tool, FunctionTool):
                found += [tool] * is_users(type(tool))
            elif tool.signature.contexts and is_users(tool.signature.source):
                found.append(tool.fn)
        if self.kind == "custom":
            found += [type(agent), *vars(agent).values()]
        elif isinstance(agent, FunctionAgent | FunctionNode):
            found.append(agent.fn)
        elif isinstance(agent, LlmAgent) and callable(agent.instruction):
            found.append(agent.instruction)
        elif isinstance(agent, RoomAgent) and callable(agent.speaker):
            found.append(agent.speaker)
        return found

    @cached_property
    def code(self) -> Code:
        return read_code(self.sources)

    @cached_property
    def uses_state(self) -> bool:
        return isinstance(self.agent, FunctionNode) or self.code.mentions("state")

    @cached_property
    def below(self) -> list[Part]:
        """This agent, and all that it may run."""
        return reach([self], lambda part: (link.part for link in part.links))

    @cached_property
    def nodes(self) -> dict[str, Part]:
        return {link.label: link.part for link in self.links if link.how == "node"}

    @cached_property
    def routes(self) -> list[Route]:
        if not isinstance(self.agent, GraphAgent):
            return []
        shape = self.agent.shape
        routes = [Route(source, end) for source, ends in shape.edges.items() for end in ends]
        for source, routers in shape.routers.items():
            for choose, mapping in routers:
                if isinstance(choose, HandoffRouter):
                    routes += self._handoffs(source)
                elif mapping is None:
                    routes.append(Route(source, None, "router"))
                else:
                    routes += [Route(source, end, str(label)) for label, end in mapping.items()]
        return routes

    def after(self, node: str) -> list[str]:
        """The nodes to which an edge of this graph may lead from `node`."""
        return self._ahead.get(node, [])

    @cached_property
    def _ahead(self) -> dict[str, list[str]]:
        ahead: dict[str, list[str]] = {}
        for source, target, _ in self.routes:
            ahead.setdefault(source, []).extend(self.nodes if target is None else [target])
        return ahead

    def _handoffs(self, source: str) -> list[Route]:
        """The router of a `handoff_graph` lists every node, but follows only the handoffs."""
        if source == START:
            return [Route(START, next(iter(self.nodes)), "at first")]
        below = self.nodes[source].below
        named = {tool.target for part in below for tool in part.tools if isinstance(tool, Handoff)}
        by_code = any(part.uses_state for part in below)
        targets = [name for name in self.nodes if name != source and (by_code or name in named)]
        return [*(Route(source, name, "handoff") for name in targets), Route(source, END, "answer")]


def outline(agent: BaseAgent | AgentPool) -> list[Part]:
    """Each agent that `agent` may run, once, nearest first and starting with itself."""
    agent = PoolOutline(agent) if isinstance(agent, AgentPool) else agent
    system(agents_in([agent], "things that are analysed"))
    parts = [Part(agent, (agent.name,))]
    known = {id(agent): parts[0]}
    for part in parts:
        for how, other, label in _links(part):
            if id(other) not in known:
                parts.append(Part(other, (*part.path, other.name)))
                known[id(other)] = parts[-1]
            part.links.append(Link(how, known[id(other)], label))
    return parts


def reach(starts: Iterable[T], onward: Callable[[T], Iterable[T]]) -> list[T]:
    """`starts`, and all that `onward` leads to from them."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for item in found:
        for other in onward(item):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found


def _links(part: Part) -> list[tuple[str, BaseAgent, str]]:
    links = list(_declared(part))
    # `task_run` declares all its templates, those that it may not use too.
    placed = {id(a) for _, a, _ in links} | {id(a) for tool in part.tools for a in tool.agents}
    placed.add(id(part.agent))
    for how, agents in ("calls", part.agent.uses()), ("code", part.code.agents):
        for other in agents:
            if id(other) not in placed:
                placed.add(id(other))
                links.append((how, other, ""))
    return links


def _declared(part: Part) -> Iterator[tuple[str, BaseAgent, str]]:
    agent = part.agent
    if isinstance(agent, GraphAgent):
        yield from (("node", node, name) for name, node in agent.nodes.items())
    elif isinstance(agent, PoolOutline):
        yield from (
            ("template", each, ", ".join(agent.ids(each.name))) for each in agent.sub_agents
        )
    elif how := CHILDREN.get(part.kind):
        for number, child in enumerate(agent.sub_agents, 1):
            yield how, child, str(number) if how == "step" else ""
    elif isinstance(agent, LlmAgent | TransferAgent):
        if isinstance(agent, TransferAgent):
            yield "calls", agent.agent, ""
        yield from (("transfer", child, "") for child in agent.sub_agents)
    for tool in part.tools:
        allowed = getattr(tool, "allowed", None)
        for other in tool.agents:
            if not isinstance(allowed, dict):
                yield "member" if other in getattr(agent, "members", ()) else "tool", other, ""
            elif other.name in allowed:
                yield "task", other, ""
