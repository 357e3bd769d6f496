from retinue.agents.graph.builder import StateGraph
from retinue.agents.graph.handoffs import handoff_graph
from retinue.agents.graph.shape import END, START

__all__ = ["END", "START", "StateGraph", "handoff_graph"]
