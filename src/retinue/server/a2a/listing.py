"""A user's tasks, newest first. There is no index, so each session that may hold one is read."""

from __future__ import annotations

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

LIVE = (TaskState.TASK_STATE_WORKING, TaskState.TASK_STATE_INPUT_REQUIRED)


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
    for header in await _sessions(service, view, params):
        for run in await read_tasks(service, view, header):
            wanted = params.status in (TaskState.TASK_STATE_UNSPECIFIED, run.state)
            if wanted and service.is_run_of(agent, header.id, run.log) and run.stamp >= since:
                total += 1
                if not cursor or _cursor(run).sort_key() < cursor.sort_key():
                    best.append(run)
        best = sorted(best, key=lambda run: (run.stamp, run.task_id), reverse=True)[: size + 1]
    tasks = [sdk.apply_history_length(run.task(), params) for run in best[:size]]
    token = sdk.encode_list_tasks_cursor(_cursor(best[size - 1])) if best[size:] else ""
    return ListTasksResponse(tasks=tasks, next_page_token=token, page_size=size, total_size=total)


async def _sessions(service: RunService, view: UserView, params: ListTasksRequest) -> list[Header]:
    if params.context_id:
        try:
            return [await service.header(view, params.context_id)]
        except NotFound:
            return []
    headers = await service.sessions.list_sessions(app_name=service.app_name, user_id=view.id)
    live = (*UNFINISHED, "crashed")
    return [header for header in headers if params.status not in LIVE or header.status in live]


def _cursor(run: TaskView) -> sdk.ListTasksCursor:
    return sdk.ListTasksCursor(run.stamp * 1_000_000, run.task_id)
