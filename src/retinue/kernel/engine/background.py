"""Handing a tool's call to a task, which makes that call in a session of its own."""

from __future__ import annotations

from retinue.kernel.engine.effects import Work, run_once
from retinue.kernel.engine.frame import Frame
from retinue.kernel.engine.run import CallSite
from retinue.kernel.interfaces import BaseTool
from retinue.kernel.journal.shared import SHARED
from retinue.kernel.types.errors import UsageError
from retinue.kernel.types.messages import ToolCall

STARTED = "It runs in the background. Its result will come in a later message, so do not repeat it."


async def start_task(frame: Frame, tool: BaseTool, call: ToolCall) -> dict[str, str]:
    """The model's answer to `call`. A repeat under one idempotency key finds the same task."""
    start = frame.run.settings.start_task
    if start is None:
        raise frame.run.abort(out_of_reach(tool.name))

    async def run() -> str:
        return await start(frame.context(), _site_of(frame, tool, call))

    work = Work(name=tool.name, run=run, owner=frame, idempotent=True, arguments=call.arguments)
    return {"status": "started", "task_id": await run_once(frame, work), "note": STARTED}


def out_of_reach(tool: str) -> UsageError:
    return UsageError(
        f"The background tool {tool} could not be found again by another process, with the same "
        "permissions. List it in the tools of an agent that the runner's agent declares. An agent "
        "that is made during a run will not do."
    )


def _site_of(frame: Frame, tool: BaseTool, call: ToolCall) -> CallSite:
    route: list[tuple[str, str]] = []
    for above in reversed([*frame.upwards()][1:-1]):
        if above.operation.kind == "call":
            route += [("agent", agent.name) for agent in above.node.lineage]
        elif above.operation.kind == "tool":
            route.append(("tool", above.operation.name))
    return CallSite(
        tool=tool,
        call=call,
        route=route,
        rules=frame.parent.rules if frame.parent else [],
        depth=frame.node.depth,
        limits=frame.run.limits,
        state={k: v for k, v in frame.state.values.items() if not k.startswith(SHARED)},
    )
