"""A user's tasks, newest first: a merge of their sessions, each read back from its latest run."""

from __future__ import annotations

import math
import re
from bisect import bisect_left, insort
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from a2a.types import ListTasksRequest, ListTasksResponse, TaskState
from a2a.utils import task as sdk
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.errors import InvalidParamsError

from retinue.kernel import SessionLog, clock
from retinue.server.a2a.tasks import TaskView
from retinue.server.reading import Recent, stored_run
from retinue.server.service import RunService
from retinue.server.users import UserView
from retinue.sessions import Header
from retinue.sessions.store import Selection

LIVE = (TaskState.TASK_STATE_WORKING, TaskState.TASK_STATE_INPUT_REQUIRED)
UNENDED = ("running", "paused", "waiting", "interrupted")
UNORDERED = ("running", "crashed")  # Such a session may come before its turn.
COUNTED = 100  # `total_size` counts at least this many sessions, and this many tasks of each.
SKEW = 5.0  # Seconds by which a session's time may precede the commit that shows it.


class TaskPlace(NamedTuple):
    stamp: float
    session_id: str
    number: int


@dataclass
class Bookmark:
    """Where a page ended. Without one, the next page first opens every newer session again."""

    heads: list[TaskPlace] = field(default_factory=list)  # Each open session's next task, sorted.
    until: float = math.inf  # The sessions from this time on have been opened,
    since: float = math.inf  # but for those that changed from this time on and are not `opened`.
    opened: set[Header] = field(default_factory=set)
    total: int = 0
    listed: int = 0


_bookmarks = Recent[Bookmark](256)


class TaskPage:
    def __init__(
        self, service: RunService, agent: str, view: UserView, params: ListTasksRequest
    ) -> None:
        self._service, self._agent, self._view, self._params = service, agent, view, params
        self._size = (
            params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
        )
        sdk.validate_page_size(self._size)
        sdk.validate_history_length(params)
        self._oldest = params.status_timestamp_after.ToMilliseconds()
        self._cursor = self._last = _place_in(params.page_token)
        self._logs: dict[str, tuple[Header, SessionLog]] = {}
        self._opened: set[str] = set()
        self._found: list[tuple[TaskPlace, TaskView]] = []

    async def read(self) -> ListTasksResponse:
        params, now = self._params, clock.time()
        key = self._service.sessions.store.location, self._service.app_name, self._view.id
        query = key, self._agent, params.context_id, params.status, self._oldest
        old = _bookmarks.get((query, params.page_token)) or Bookmark(total=await self._count())
        mark = replace(old, heads=old.heads.copy(), opened=old.opened.copy(), since=now - SKEW)
        has_more = await self._fill(mark, max(old.since, old.until))
        tasks = [(await task.with_files(self._service)).task() for _, task in self._found]
        mark.listed += len(tasks)
        mark.opened = {header for header in mark.opened if header.last_update_time >= mark.since}
        if token := _token_for(self._found[-1][0]) if has_more else "":
            _bookmarks[query, token] = mark
        return ListTasksResponse(
            tasks=[sdk.apply_history_length(task, params) for task in tasks],
            next_page_token=token,
            page_size=self._size,
            total_size=max(mark.total, mark.listed + has_more),
        )

    async def _fill(self, mark: Bookmark, changed_since: float) -> bool:
        """Find the page's tasks. Returns whether another follows them."""
        if changed_since < math.inf:
            async for header in self._sessions(changed_since, math.inf):
                await self._open(mark, header)
        async for header in self._sessions(-math.inf, math.nextafter(mark.until, math.inf)):
            if header.status not in UNORDERED:
                newest = header.last_update_time * 1000 + 1  # No task is newer than its session.
                if newest < self._oldest:
                    break
                if await self._take(mark.heads, newest):
                    return True
                mark.until = header.last_update_time
            await self._open(mark, header)
        return await self._take(mark.heads, -math.inf)

    async def _open(self, mark: Bookmark, header: Header) -> None:
        if header not in mark.opened and header.id not in self._opened:
            self._opened.add(header.id)
            mark.opened.add(header)
            runs = range(len(await self._log(header.id, header)))
            place = partial(self._place, header.id)
            is_whole = not runs or place(runs[-1]) < self._cursor
            if count := len(runs) if is_whole else bisect_left(runs, self._cursor, key=place):
                insort(mark.heads, place(count - 1))

    async def _take(self, heads: list[TaskPlace], newer_than: float) -> bool:
        """Add wanted tasks to the page. Returns whether one was left for which it has no room."""
        while heads and heads[-1].stamp > max(newer_than, self._oldest - 1):
            _, id, number = place = heads[-1]
            is_new = place != self._last and number < len(await self._log(id))
            task = self._task(id, number) if is_new else None
            # A task that has changed since its place was noted belongs on an earlier page.
            if task and task.stamp == place.stamp and self._is_wanted(task):
                if len(self._found) == self._size:
                    return True
                self._found.append((place, task))
            self._last = heads.pop()
            if is_new and number and self._params.status not in LIVE:
                insort(heads, self._place(id, number - 1))
        return False

    async def _count(self) -> int:
        total, is_run_of = 0, partial(self._service.roots.is_run_of, self._agent)
        async for header in self._sessions(-math.inf, math.inf, 2 * COUNTED):
            log = await self._log(header.id, header)
            for number in range(len(log))[-1 if self._params.status in LIVE else -COUNTED :]:
                if self._params.status or self._oldest:
                    total += self._is_wanted(self._task(header.id, number))
                else:  # Then only the run's first row need be decoded.
                    total += is_run_of(header.id, log.start_of(number))
            if len(self._logs) >= COUNTED:
                break
        return total

    def _is_wanted(self, task: TaskView) -> bool:
        in_state = self._params.status in (TaskState.TASK_STATE_UNSPECIFIED, task.state)
        is_ours = self._service.roots.is_run_of(self._agent, task.session_id, task.log.start)
        return in_state and is_ours and task.stamp >= self._oldest

    async def _log(self, id: str, header: Header | None = None) -> SessionLog:
        """The session's rows, read once for this page. They are none if it is gone."""
        if id not in self._logs and (header := header or await self._service.find(self._view, id)):
            self._logs[id] = header, await self._service.sessions.logs.read(header) or SessionLog()
        return self._logs[id][1] if id in self._logs else SessionLog()

    def _task(self, id: str, number: int) -> TaskView:
        header, log = self._logs[id]
        run = stored_run(log, number, crashed=header.status == "crashed")
        return TaskView(self._view, header, run)

    def _place(self, id: str, number: int) -> TaskPlace:
        return TaskPlace(self._task(id, number).stamp, id, number)

    async def _sessions(self, since: float, until: float, limit: int = 0) -> AsyncIterator[Header]:
        """The sessions that may hold a wanted task, newest first."""
        service, params, seen = self._service, self._params, set[str]()
        if params.context_id:
            if header := await service.find(self._view, params.context_id):
                yield header
            return
        limit = limit or 2 * self._size + 2
        while True:
            headers = await service.sessions.store.headers(
                service.app_name,
                user_id=self._view.id,
                statuses=UNENDED if params.status in LIVE else None,
                selection=Selection(newest_first=True, since=since, until=until),
                limit=limit,
            )
            for header in headers:
                if header.uid not in seen:
                    seen.add(header.uid)
                    yield header
            if len(headers) < limit:
                return
            limit *= 4


def _token_for(place: TaskPlace) -> str:
    cursor = sdk.ListTasksCursor(int(place.stamp) * 1_000_000, f"{place.number}:{place.session_id}")
    return sdk.encode_list_tasks_cursor(cursor)


def _place_in(token: str) -> TaskPlace:
    if not token:
        return TaskPlace(math.inf, "", 0)
    cursor = sdk.decode_list_tasks_cursor(token)
    if not (cursor and (found := re.fullmatch(r"([0-9]{1,9}):(.+)", cursor.task_id))):
        raise InvalidParamsError("The pageToken is not one that this server gave.")
    return TaskPlace((cursor.timestamp_ns or 0) // 1_000_000, found[2], int(found[1]))
