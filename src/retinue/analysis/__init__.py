"""Look at a system, or at its runs, with no model call."""

from retinue.analysis.checks import Finding, check
from retinue.analysis.diagram import Diagram
from retinue.analysis.runs import Difference, Step, diff

__all__ = ["Diagram", "Difference", "Finding", "Step", "check", "diff"]
