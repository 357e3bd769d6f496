"""Test a system of agents with no live model."""

from retinue.testing.models import FunctionModel, ScriptedModel, call

__all__ = ["FunctionModel", "ScriptedModel", "call"]
