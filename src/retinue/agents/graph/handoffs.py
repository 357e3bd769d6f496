"""The graph of agents that hand the conversation to each other, built in one call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from retinue.agents.graph.builder import StateGraph
from retinue.agents.graph.shape import END, START
from retinue.agents.llm import LlmAgent
from retinue.kernel import AgentOptions, BaseAgent, UsageError, agents_in, choices
from retinue.tools.control import Handoff, handoff


@dataclass(frozen=True, eq=False)
class HandoffRouter:
    """Leads from `source` to the other agent that `state_key` names."""

    state_key: str
    names: list[str]
    source: str

    def __call__(self, state: Mapping[str, Any]) -> str:
        active = state.get(self.state_key)
        if active in self.names and active != self.source:
            return str(active)
        return self.names[0] if self.source == START else END


def handoff_graph(
    agents: Iterable[BaseAgent],
    *,
    name: str = "handoffs",
    state_key: str = "active_agent",
    **options: Unpack[AgentOptions],
) -> BaseAgent:
    """An agent whose turns go to the one of `agents` that `state_key` names, at first the first.

    An `LlmAgent` with no `handoff` tool of its own gets one for each of the others. Any other
    agent hands off by writing the key.

    Each handoff counts against `Limits(transfers=)`.
    """
    agents = agents_in(agents, "agents of a handoff_graph")
    names = [agent.name for agent in agents]
    if not names:
        raise UsageError("A handoff_graph needs at least one agent.")

    graph = StateGraph().add_conditional_edges(START, HandoffRouter(state_key, names, START), names)
    for agent in agents:
        graph.add_node(agent.name, _equipped(agent, agents, state_key))
        router = HandoffRouter(state_key, names, agent.name)
        graph.add_conditional_edges(agent.name, router, [*names, END])
    return graph.compile(name, **options)


def _equipped(agent: BaseAgent, agents: tuple[BaseAgent, ...], state_key: str) -> BaseAgent:
    if not isinstance(agent, LlmAgent):
        return agent
    others = {other.name: other for other in agents if other is not agent}
    own = [tool for tool in agent.tools if isinstance(tool, Handoff)]
    for tool in own:
        if tool.target not in others:
            raise UsageError(
                f"{agent.name!r} hands off to {tool.target!r}, which is not another agent of this "
                f"graph. {choices(tool.target, others)}"
            )
        if tool.state_key != state_key:
            raise UsageError(
                f"{tool.name} of {agent.name!r} writes {tool.state_key!r}, but this graph reads "
                f"{state_key!r}. Give both the same state_key."
            )
    return agent if own else agent.with_tools(handoff(a, state_key) for a in others.values())
