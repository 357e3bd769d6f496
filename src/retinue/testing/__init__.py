"""Test a system of agents with no live model."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from retinue.analysis.messages import AgentMessage
    from retinue.testing.chaos import ChaosReport, FaultResult, run_chaos
    from retinue.testing.clock import VirtualClock
    from retinue.testing.evaluation.backtesting import backtest, backtest_async
    from retinue.testing.evaluation.cases import load_cases
    from retinue.testing.evaluation.evaluating import ModelJudge, evaluate, evaluate_async
    from retinue.testing.evaluation.reports import (
        BacktestReport,
        Case,
        Comparison,
        EffectChange,
        EvalReport,
        Move,
        StepChange,
        StepGap,
        Trial,
        WorkProgress,
        load_report,
    )
    from retinue.testing.explore import Disagreement, ExploreReport, Order, run_explore
    from retinue.testing.function.calls import call_model, call_tool, delegate, delegate_async
    from retinue.testing.models import FunctionModel, ScriptedModel, call
    from retinue.testing.replay.playback import ReplayMiss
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
    *("models", "clock", "replay.playback", "system.personas", "system.report", "system.run"),
    *("function.calls", "chaos", "explore"),
    *("evaluation.reports", "evaluation.cases", "evaluation.backtesting", "evaluation.evaluating"),
)

__all__ = [
    "AgentMessage",
    "BacktestReport",
    "Case",
    "ChaosReport",
    "Comparison",
    "Disagreement",
    "EffectChange",
    "EvalReport",
    "ExploreReport",
    "FaultResult",
    "FunctionModel",
    "ModelJudge",
    "Move",
    "Order",
    "Persona",
    "ReplayMiss",
    "ScriptedModel",
    "StepChange",
    "StepGap",
    "SystemReport",
    "ToolUse",
    "Trial",
    "VirtualClock",
    "WorkProgress",
    "backtest",
    "backtest_async",
    "call",
    "call_model",
    "call_tool",
    "delegate",
    "delegate_async",
    "evaluate",
    "evaluate_async",
    "load_cases",
    "load_report",
    "run_chaos",
    "run_explore",
    "run_multiagent",
]
