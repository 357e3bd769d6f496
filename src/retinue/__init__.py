"""Systems of LLM agents that you can compose, pause, resume and test."""

from retinue.agents import (
    END,
    START,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    LlmAgent,
    ParallelAgent,
    StateGraph,
    Summary,
    TeamAgent,
    TransferAgent,
    Window,
    handoff_graph,
)
from retinue.kernel import events
from retinue.kernel.agent import BaseAgent
from retinue.kernel.context import InvocationContext
from retinue.kernel.errors import (
    AgentError,
    Denied,
    LimitExceeded,
    ModelError,
    ReplayMismatch,
    RetinueError,
    RunCancelled,
    SessionBusy,
    SessionError,
    SessionPaused,
    StateError,
    StoreError,
    ToolError,
    UsageError,
)
from retinue.kernel.events import Event
from retinue.kernel.filters import AgentRequest, BaseFilter, ToolRequest, register_filter
from retinue.kernel.limits import Limits
from retinue.kernel.messages import (
    Message,
    ModelRequest,
    ModelResponse,
    Reply,
    ToolCall,
    ToolSpec,
    Usage,
)
from retinue.kernel.model import Model
from retinue.kernel.pending import Allow, Answer, Deny, Pending, Retry
from retinue.models import ChatCompletionsModel
from retinue.runner import Runner, RunResult, RunStream
from retinue.sessions import Session, SessionService
from retinue.tools import AgentTool, BaseTool, FunctionTool, ask_user, exit_loop, handoff

__all__ = [
    "END",
    "START",
    "AgentError",
    "AgentRequest",
    "AgentTool",
    "Allow",
    "Answer",
    "BaseAgent",
    "BaseFilter",
    "BaseTool",
    "ChainAgent",
    "ChatCompletionsModel",
    "CycleAgent",
    "Denied",
    "Deny",
    "Event",
    "FunctionAgent",
    "FunctionTool",
    "InvocationContext",
    "LimitExceeded",
    "Limits",
    "LlmAgent",
    "Message",
    "Model",
    "ModelError",
    "ModelRequest",
    "ModelResponse",
    "ParallelAgent",
    "Pending",
    "ReplayMismatch",
    "Reply",
    "RetinueError",
    "Retry",
    "RunCancelled",
    "RunResult",
    "RunStream",
    "Runner",
    "Session",
    "SessionBusy",
    "SessionError",
    "SessionPaused",
    "SessionService",
    "StateError",
    "StateGraph",
    "StoreError",
    "Summary",
    "TeamAgent",
    "ToolCall",
    "ToolError",
    "ToolRequest",
    "ToolSpec",
    "TransferAgent",
    "Usage",
    "UsageError",
    "Window",
    "ask_user",
    "events",
    "exit_loop",
    "handoff",
    "handoff_graph",
    "register_filter",
]
