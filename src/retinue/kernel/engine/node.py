"""An agent, with its position among the agents that led to it."""

from __future__ import annotations

from msgspec import Struct

from retinue.kernel.interfaces import BaseAgent

Lineage = tuple[BaseAgent, ...]


class AgentNode(Struct, eq=False, kw_only=True):
    """A node holds no run's data, so a runner's nodes serve all its runs.

    `lineage` runs from the head of the agent's transfer group down to the agent.
    """

    agent: BaseAgent
    lineage: Lineage = ()
    path: tuple[str, ...] = ()
    depth: int = 0
    inside_loop: bool = False  # Whether an ancestor within the delegation catches an escalation.
    resumes_last_agent: bool = False  # Whether the group's next turn starts where this one ends.
    children: dict[int, AgentNode] = {}  # The nodes of the agents that it has called, by their id.

    def below(self, lineage: Lineage, *, delegated: bool) -> AgentNode:
        inside_loop = self.inside_loop or (self.agent.catches_escalation and self.depth > 0)
        return AgentNode(
            agent=lineage[-1],
            lineage=lineage,
            path=(*self.path, *[member.name for member in lineage]),
            depth=self.depth + 1,
            inside_loop=inside_loop and not delegated,
            resumes_last_agent=lineage[0].next_turn == "last_agent" and not delegated,
        )
