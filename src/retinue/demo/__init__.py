"""The support desk that `retinue demo` runs."""

from retinue.demo.desk import agent

__all__ = ["agent"]
