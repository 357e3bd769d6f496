"""The patterns. Each is an ordinary agent on the kernel's verbs, so any nests in any other."""

from retinue.agents.chain import ChainAgent
from retinue.agents.cycle import CycleAgent
from retinue.agents.function import FunctionAgent
from retinue.agents.graph.builder import StateGraph
from retinue.agents.graph.handoffs import handoff_graph
from retinue.agents.graph.shape import END, START
from retinue.agents.llm import LlmAgent, Summary, Window
from retinue.agents.parallel import ParallelAgent
from retinue.agents.remote import RemoteA2aAgent
from retinue.agents.remote.address import RemoteError
from retinue.agents.room import RoomAgent
from retinue.agents.team import TeamAgent
from retinue.agents.transfer import TransferAgent
from retinue.kernel import BaseAgent, InvocationContext

__all__ = [
    "END",
    "START",
    "BaseAgent",
    "ChainAgent",
    "CycleAgent",
    "FunctionAgent",
    "InvocationContext",
    "LlmAgent",
    "ParallelAgent",
    "RemoteA2aAgent",
    "RemoteError",
    "RoomAgent",
    "StateGraph",
    "Summary",
    "TeamAgent",
    "TransferAgent",
    "Window",
    "handoff_graph",
]
