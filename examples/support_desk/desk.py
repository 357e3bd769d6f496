"""The support desk that `retinue demo` runs. Its source is in src/retinue/demo.

retinue run examples/support_desk/desk.py "Where is order 1043?"
"""

from retinue.demo import agent

__all__ = ["agent"]
