"""Doing a session's background tasks, which would otherwise end with the command's process."""

import asyncio

from retinue.runner import Runner, RunResult
from retinue.sessions.tasks import is_open, tasks_of

POLL = 0.05  # Seconds between looks at work that is under way.


async def finish_tasks(
    runner: Runner, session_id: str, user_id: str, after: str
) -> list[RunResult]:
    """Take each task as far as it goes with no person, signal or delay, and answer its result.

    Returns the session's runs that follow the run `after`, and then the tasks that are still open.
    """
    service = runner.session_service
    parent = await service.require(runner.app_name, user_id, session_id)
    if not await tasks_of(service.store, parent):
        return []
    log = await service.read(parent)
    first = len(log) if (number := log.find(after)) is None else number + 1
    while True:
        now, tasks = await service.store.now(), await tasks_of(service.store, parent)
        # A task sends its result before it ends, so the parent is read after its tasks.
        parent = await service.require(runner.app_name, user_id, session_id)
        ours = [each for each in (*tasks, parent) if each.due_for in ("", runner.agent.name)]
        busy = [each for each in ours if each.due is not None and each.due <= now]
        if not busy:
            break
        await asyncio.gather(*[runner.advance(each.id) for each in busy], asyncio.sleep(POLL))
    runs = [(session_id, run.id) for run in (await service.read(parent)).runs(first)]
    runs += [(task.id, task.run_id) for task in tasks if is_open(task) and task.run_id]
    return [await runner.result(*run, user_id=user_id) for run in runs]
