"""What a model may call."""

from retinue.kernel.context import InvocationContext
from retinue.kernel.tool import BaseTool
from retinue.tools.agent import AgentTool
from retinue.tools.control import ask_user, exit_loop, handoff
from retinue.tools.function import FunctionTool

__all__ = [
    "AgentTool",
    "BaseTool",
    "FunctionTool",
    "InvocationContext",
    "ask_user",
    "exit_loop",
    "handoff",
]
