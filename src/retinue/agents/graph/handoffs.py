"""The graph of agents that hand the conversation to each other, built in one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack

from retinue.agents.graph.builder import StateGraph
from retinue.agents.graph.shape import END, START
from retinue.agents.llm import LlmAgent
from retinue.kernel import AgentOptions, BaseAgent, UsageError, agents_in, choices
from retinue.tools.control import Handoff, handoff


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
    """
    agents = agents_in(agents, "agents of a handoff_graph")
    names = [agent.name for agent in agents]
    if not names:
        raise UsageError("A handoff_graph needs at least one agent.")

    def router(default: str, source: str) -> Callable[[Mapping[str, Any]], str]:
        def route(state: Mapping[str, Any]) -> str:
            active = state.get(state_key)
            return str(active) if active in names and active != source else default

        return route

    graph = StateGraph().add_conditional_edges(START, router(names[0], START), names)
    for agent in agents:
        graph.add_node(agent.name, _equipped(agent, agents, state_key))
        graph.add_conditional_edges(agent.name, router(END, agent.name), [*names, END])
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
