"""A user's tasks, newest first. Sessions are read from the newest, until the page is certain."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from a2a.types import ListTasksRequest, ListTasksResponse, TaskState
from a2a.utils import task as sdk
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.errors import InvalidParamsError

from retinue.server.a2a.tasks import TaskView, read_tasks
from retinue.server.errors import NotFound
from retinue.server.service import RunService
from retinue.server.users import UserView
from retinue.sessions import Header
from retinue.sessions.service import UNFINISHED
from retinue.sessions.store import Selection

LIVE = (TaskState.TASK_STATE_WORKING, TaskState.TASK_STATE_INPUT_REQUIRED)
UNORDERED = ("running", "crashed")
COUNTED = 100  # `total_size` counts at least this many sessions, and this many tasks of each.


async def list_page(
    service: RunService, agent: str, view: UserView, params: ListTasksRequest
) -> ListTasksResponse:
    size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
    sdk.validate_page_size(size)
    sdk.validate_history_length(params)
    cursor = sdk.decode_list_tasks_cursor(params.page_token)
    if params.page_token and not cursor:
        raise InvalidParamsError("The pageToken is not one that this server gave.")
    since, total, best = params.status_timestamp_after.ToMilliseconds(), 0, list[TaskView]()

    def is_wanted(run: TaskView) -> bool:
        in_state = params.status in (TaskState.TASK_STATE_UNSPECIFIED, run.state)
        return in_state and service.is_run_of(agent, run.session_id, run.log) and run.stamp >= since

    def is_ahead(run: TaskView) -> bool:
        return not cursor or _cursor(run).sort_key() < cursor.sort_key()

    async for number, header in _sessions(service, view, params):
        # No task is newer than its session, but a running session may come before its turn.
        oldest = best[size].stamp if best[size:] and number >= COUNTED else since
        if header.status not in UNORDERED and header.last_update_time * 1000 + 1 < oldest:
            break
        runs = await read_tasks(service, view, header, last=COUNTED + size)
        if len(runs) == COUNTED + size:
            newer = [run for run in runs if run.stamp > runs[0].stamp and is_wanted(run)]
            if sum(map(is_ahead, newer)) <= size:  # The page may reach the earlier runs.
                runs = await read_tasks(service, view, header)
        wanted = [run for run in runs if is_wanted(run)]
        total += len(wanted)
        best += filter(is_ahead, wanted)
        best = sorted(best, key=lambda run: (run.stamp, run.task_id), reverse=True)[: size + 1]
    tasks = [sdk.apply_history_length(run.task(), params) for run in best[:size]]
    token = sdk.encode_list_tasks_cursor(_cursor(best[size - 1])) if best[size:] else ""
    return ListTasksResponse(tasks=tasks, next_page_token=token, page_size=size, total_size=total)


async def _sessions(
    service: RunService, view: UserView, params: ListTasksRequest
) -> AsyncIterator[tuple[int, Header]]:
    """The sessions that may hold a wanted task, newest first and numbered from 0."""
    if params.context_id:
        with suppress(NotFound):
            yield 0, await service.header(view, params.context_id)
        return
    newest = partial(
        service.sessions.store.headers,
        service.app_name,
        user_id=view.id,
        statuses=(*UNFINISHED, "waiting") if params.status in LIVE else None,
        selection=Selection(newest_first=True),
    )
    seen, limit = set[str](), 2 * COUNTED
    while True:
        headers = await newest(limit=limit)
        for header in headers:
            if header.uid not in seen:
                yield len(seen), header
                seen.add(header.uid)
        if len(headers) < limit:
            return
        limit *= 4


def _cursor(run: TaskView) -> sdk.ListTasksCursor:
    return sdk.ListTasksCursor(run.stamp * 1_000_000, run.task_id)
