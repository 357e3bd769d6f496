"""Under `authenticate`, no workspace may give every user the same folder."""

from __future__ import annotations

from typing import Any

from retinue.kernel import BaseAgent, Hooks, InvocationContext, ToolRequest, system
from retinue.runner.override import Override
from retinue.server.roots import Roots
from retinue.sessions.writer import SessionWriter
from retinue.tools.workspace import has_one_folder, one_folder


def check_workspaces(roots: Roots) -> None:
    for root in roots.outlines:
        for agent in system([root]).values():
            if any(map(has_one_folder, agent.tools or ())):
                raise one_folder(agent)


def watch_workspaces(roots: Roots, _: BaseAgent, writer: SessionWriter) -> Override | None:
    """The same check as an interceptor, for tools and agents that are made during a run."""
    ours = roots.sessions.store.location, roots.app_name
    is_ours = (writer.store.location, writer.lease.header.app_name) == ours
    return Override(innermost=Hooks(tool=(_check_call,))) if is_ours else None


async def _check_call(ctx: InvocationContext, request: ToolRequest, call_next: Any) -> Any:
    if has_one_folder(request.tool):
        ctx.abort(one_folder(ctx.agent))
    return await call_next(request)
