"""The agent at the root of a pooled agent's runs."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import msgspec

from retinue.agents import BaseAgent, LlmAgent
from retinue.kernel import InvocationContext, ModelChoice, Reply, judge
from retinue.pool.tasks import Task, TaskTool

# A run that starts with one of these keys is no message for the model. Being state, they are in the
# journal, so such a run pauses and resumes as any other.
TASK = "temp:delegate_task"
SAID = "temp:said_in_room"
IN_ROOM = "temp:heard_in_room"  # Who said it, for a message to which silence is an answer.


class Root(LlmAgent):
    """A pooled agent's `LlmAgent`, which also carries out `delegate_task` and a room's notes."""

    tasks: TaskTool | None = None
    task_models: dict[str, ModelChoice]  # By run. A model object cannot be journalled.

    def uses(self) -> Sequence[BaseAgent]:
        return [*super().uses(), *(self.tasks.agents if self.tasks else ())]

    async def run(self, ctx: InvocationContext) -> Reply | str:
        if SAID in ctx.state:
            return str(ctx.state.pop(SAID))
        if self.tasks and TASK in ctx.state:
            # A permission may deny the task, but the caller's own code needs no approval.
            judge(ctx, self.tasks)
            task = msgspec.convert(ctx.state[TASK], Task)
            return await self.tasks.delegate(ctx, task, self.task_models.get(ctx.run_id))
        agent = copy.copy(self)
        agent.allow_silence = ctx.state.pop(IN_ROOM, None) is not None
        return await LlmAgent.run(agent, ctx)
