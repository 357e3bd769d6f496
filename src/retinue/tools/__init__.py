"""What a model may call."""

from retinue.kernel import BaseTool, InvocationContext
from retinue.tools.agent import AgentTool
from retinue.tools.control import ask_user, exit_loop, handoff, search_memory
from retinue.tools.function import FunctionTool, tool
from retinue.tools.mcp import McpServer
from retinue.tools.permission import Permission
from retinue.tools.todo import todo_write
from retinue.tools.workspace import Workspace

__all__ = [
    "AgentTool",
    "BaseTool",
    "FunctionTool",
    "InvocationContext",
    "McpServer",
    "Permission",
    "Workspace",
    "ask_user",
    "exit_loop",
    "handoff",
    "search_memory",
    "todo_write",
    "tool",
]
