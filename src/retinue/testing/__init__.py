"""Test a system of agents with no live model."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from retinue.analysis.messages import AgentMessage
    from retinue.testing.chaos import ChaosReport, FaultResult, run_chaos
    from retinue.testing.clock import VirtualClock
    from retinue.testing.explore import Disagreement, ExploreReport, Order, run_explore
    from retinue.testing.function.calls import call_model, call_tool, delegate, delegate_async
    from retinue.testing.models import FunctionModel, ScriptedModel, call
    from retinue.testing.replay.misses import ReplayMiss
    from retinue.testing.system.personas import Persona
    from retinue.testing.system.report import SystemReport, ToolUse
    from retinue.testing.system.run import run_multiagent
else:

    def __getattr__(name):
        """Import on demand, since pytest loads this package in every project that has Retinue."""
        for module in _MODULES if name in __all__ else ():
            if hasattr(loaded := import_module(f"{__name__}.{module}"), name):
                return getattr(loaded, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_MODULES = (
    *("models", "clock", "replay.misses", "system.personas", "system.report", "system.run"),
    *("function.calls", "chaos", "explore"),
)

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
    "ToolUse",
    "VirtualClock",
    "call",
    "call_model",
    "call_tool",
    "delegate",
    "delegate_async",
    "run_chaos",
    "run_explore",
    "run_multiagent",
]
