"""A user's tasks, newest first. There is no index, so it reads each session that may hold one."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import suppress

from a2a.types import ListTasksRequest, ListTasksResponse, TaskState
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.errors import InvalidParamsError
from a2a.utils.task import (
    ListTasksCursor,
    apply_history_length,
    decode_list_tasks_cursor,
    encode_list_tasks_cursor,
    validate_history_length,
    validate_page_size,
)

from retinue.server.a2a.tasks import TaskView, read_tasks
from retinue.server.errors import NotFound
from retinue.server.service import RunService
from retinue.sessions.service import UNFINISHED
from retinue.sessions.store import Header

LIVE = (TaskState.TASK_STATE_WORKING, TaskState.TASK_STATE_INPUT_REQUIRED)


async def list_page(
    service: RunService, agent: str, user: str, params: ListTasksRequest
) -> ListTasksResponse:
    size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
    validate_page_size(size)
    validate_history_length(params)
    cursor = decode_list_tasks_cursor(params.page_token)
    if params.page_token and not cursor:
        raise InvalidParamsError("The pageToken is not one that this server gave.")
    since, total, best = params.status_timestamp_after.ToMilliseconds(), 0, list[TaskView]()
    async for header in _headers(service, user, params):
        for run in await read_tasks(service, header):
            if (
                run.log.start.agent == agent
                and params.status in (TaskState.TASK_STATE_UNSPECIFIED, run.state)
                and run.stamp >= since
            ):
                total += 1
                if not cursor or _place(run).sort_key() < cursor.sort_key():
                    best.append(run)
        if len(best) > 4 * size:
            best = _newest(best)[: size + 1]
    best = _newest(best)
    tasks = [apply_history_length(run.task(), params) for run in best[:size]]
    token = encode_list_tasks_cursor(_place(best[size - 1])) if best[size:] else ""
    return ListTasksResponse(tasks=tasks, next_page_token=token, page_size=size, total_size=total)


async def _headers(
    service: RunService, user: str, params: ListTasksRequest
) -> AsyncIterator[Header]:
    if params.context_id:
        with suppress(NotFound):
            yield await service.header(user, params.context_id)
        return
    store, after = service.sessions.store, ""
    statuses = UNFINISHED if params.status in LIVE else None
    while headers := await store.headers(
        service.app_name, user_id=user, statuses=statuses, after=after, limit=500
    ):
        for header in headers:
            yield header
        after = headers[-1].id


def _place(run: TaskView) -> ListTasksCursor:
    return ListTasksCursor(run.stamp * 1_000_000, run.task_id)


def _newest(runs: list[TaskView]) -> list[TaskView]:
    return sorted(runs, key=lambda run: (run.stamp, run.task_id), reverse=True)
