"""Long-lived agents made from templates: pools, rooms and `task_run`."""

from retinue.pool.agent import AgentStatus, PooledAgent, TaskResult
from retinue.pool.pool import AgentPool
from retinue.pool.room import Replies, Room
from retinue.pool.room_log import Member
from retinue.pool.tasks import task_run
from retinue.pool.template import AgentTemplate, Subagents
from retinue.tools import Permission

__all__ = [
    "AgentPool",
    "AgentStatus",
    "AgentTemplate",
    "Member",
    "Permission",
    "PooledAgent",
    "Replies",
    "Room",
    "Subagents",
    "TaskResult",
    "task_run",
]
