"""Replaying the unfinished runs of a store against today's code, each on a copy in memory."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Literal, NamedTuple, NoReturn

from retinue.kernel import (
    BaseAgent,
    Done,
    Hooks,
    InvocationContext,
    Journal,
    Record,
    ReplayMismatch,
    RetinueError,
    Suspend,
    ToolRequest,
)
from retinue.runner import Runner
from retinue.runner.derived import agent_of, runner_for
from retinue.runner.override import Override, intercepting
from retinue.sessions import Header, SessionService
from retinue.sessions.service import UNFINISHED
from retinue.testing.replay.effects import NextTool, StandInTool, is_own_code

PATIENCE = 60.0  # Seconds for the replay of one run.


class ReplayVerdict(NamedTuple):
    """A run "fits" the code or is a "mismatch". It is "broken" if its replay fails otherwise.

    One that is "foreign" has another root `agent`, and was not replayed.
    """

    session_id: str
    run_id: str
    agent: str
    verdict: Literal["fits", "mismatch", "broken", "foreign"]
    reason: str = ""


async def replay_unfinished(
    root: BaseAgent | Runner, service: SessionService, app_name: str
) -> AsyncIterator[ReplayVerdict]:
    """Each branch stops where it would ask a model, or run a tool or a step."""
    for header in await service.store.headers(app_name, statuses=(*UNFINISHED, "waiting")):
        yield await _replay(root, service, header)


async def _replay(
    root: BaseAgent | Runner, service: SessionService, header: Header
) -> ReplayVerdict:
    found = ReplayVerdict(header.id, header.run_id, agent_of(root).name, "fits")
    may_fail = header.status == "failed"

    def watch(_: Journal, record: Record) -> None:
        nonlocal may_fail  # What follows a wait that has ended is no replay.
        may_fail |= isinstance(record, Done) and record.operation.kind in ("sleep", "wait")

    override = Override(
        innermost=Hooks(model=(_stop,), tool=(_swap_tool,)),
        step_swaps=(lambda _, step: step.replace(fn=_stop, reconcile=None),),
        watch=watch,
    )
    names = {"app_name": header.app_name, "user_id": header.user_id, "session_id": header.id}
    async with runner_for(root, app_name=header.app_name) as runner:
        try:
            copy = await runner.session_service.import_session(
                await service.export_session(**names)
            )
            if copy.agent not in ("", found.agent):
                return found._replace(agent=copy.agent, verdict="foreign")
            with intercepting(lambda *_: override):
                await asyncio.wait_for(runner.resume(header.id, user_id=header.user_id), PATIENCE)
        except ReplayMismatch as error:
            return found._replace(verdict="mismatch", reason=str(error))
        except TimeoutError:
            return found._replace(verdict="broken", reason=f"It took over {PATIENCE:g} s.")
        except RetinueError as error:
            if not (may_fail and error.result):
                return found._replace(verdict="broken", reason=str(error))
    return found


async def _stop(*_: object) -> NoReturn:
    raise Suspend


async def _swap_tool(ctx: InvocationContext, request: ToolRequest, call_next: NextTool) -> Any:
    if is_own_code(request.tool):
        return await call_next(request)
    stopping: Any = StandInTool(request.tool, _stop)
    stopping.reconcile = None
    return await call_next(request.replace(tool=stopping))
