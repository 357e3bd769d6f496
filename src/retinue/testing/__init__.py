"""Test a system of agents with no live model."""

from retinue.analysis.messages import AgentMessage
from retinue.testing.chaos import ChaosReport, FaultResult, run_chaos
from retinue.testing.delegation import call_model, call_tool, delegate, delegate_async
from retinue.testing.explore import Disagreement, ExploreReport, Order, run_explore
from retinue.testing.misses import ReplayMiss
from retinue.testing.models import FunctionModel, ScriptedModel, call
from retinue.testing.personas import Persona
from retinue.testing.report import SystemReport
from retinue.testing.system import run_multiagent

__all__ = [
    "AgentMessage",
    "ChaosReport",
    "Disagreement",
    "ExploreReport",
    "FaultResult",
    "FunctionModel",
    "Order",
    "Persona",
    "ReplayMiss",
    "ScriptedModel",
    "SystemReport",
    "call",
    "call_model",
    "call_tool",
    "delegate",
    "delegate_async",
    "run_chaos",
    "run_explore",
    "run_multiagent",
]
