"""Background tasks in the store: each is a session, whose id begins with that of its parent."""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import takewhile
from typing import Any

import msgspec

from retinue.kernel import RunStart, SessionError, Value
from retinue.sessions import items
from retinue.sessions.items import StopItem
from retinue.sessions.store import Header, Store

MARK = "~task-"
TASK_ID = re.compile(rf"(.+){MARK}(\d+)-[\d.]+")
PARENT = re.compile(rf'[^\s"]{{1,256}}(?={MARK})')
TICKET = "background_task"  # In the data of a task's run.
BUDGET = "task_budget"  # In the data of a task's run, and of the run that answers its result.
BY_PARENT = "parent"  # The id of the item with which a parent stops its task.
ENDED = ("ok", "failed", "cancelled", "blocked")


class TaskTicket(Value, frozen=True, kw_only=True):
    """The call that a task makes. `route` names the agents and tools that led to it."""

    parent_uid: str
    tool: str
    arguments: dict[str, Any]
    route: list[tuple[str, str]]
    depth: int
    limits: dict[str, int | float | None]


def task_id(parent_id: str, run_number: int, key: str) -> str:
    """The id of the task that is started at the position `key`. Replay gives the same one."""
    return f"{parent_id}{MARK}{run_number}-{key}"


def parent_of(session_id: str) -> str | None:
    """The id of the session that started this one, if this one is a task."""
    found = MARK in session_id and TASK_ID.fullmatch(session_id)
    return found[1] if found else None


def without_parents(text: str) -> str:
    """`text` with each task's id cut down to what is the same in any session."""
    return PARENT.sub("", text) if MARK in text else text


def run_number_of(task_id: str) -> int:
    """Which of its parent's runs started the task, from 1."""
    return int(task_id.rpartition(MARK)[2].partition("-")[0])


def ticket_of(start: RunStart) -> TaskTicket | None:
    is_task = isinstance(start.data, dict) and TICKET in start.data
    return msgspec.convert(start.data[TICKET], TaskTicket) if is_task else None


def comes_of_task(start: RunStart) -> bool:
    """Whether the run is a task, or answers the result of one."""
    return isinstance(start.data, dict) and BUDGET in start.data


def budget_of(start: RunStart) -> str:
    """The id of the run that answered a person, and whose limits this run's tasks share."""
    return str(start.data[BUDGET]) if comes_of_task(start) else start.run_id


def is_open(task: Header) -> bool:
    """Whether the task has yet to end. One that was withdrawn before it began stays "new"."""
    return task.due is not None if task.status == "new" else task.status not in ENDED


async def tasks_of(store: Store, parent: Header) -> list[Header]:
    """The session's tasks, oldest first."""
    prefix, size = parent.id + MARK, 4  # Most sessions have none, so the first page is small.
    found: list[Header] = []
    while True:
        after = found[-1].id if found else prefix
        page = await store.headers(parent.app_name, user_id=parent.user_id, after=after, limit=size)
        own = list(takewhile(lambda header: header.id.startswith(prefix), page))
        found += own
        if len(own) < size:
            break
        size = 500
    found = [header for header in found if parent_of(header.id) == parent.id]
    return sorted(
        found, key=lambda header: [*map(int, re.split(r"[-.]", header.id[len(prefix) :]))]
    )


async def stop_tasks(store: Store, parent: Header) -> list[Header]:
    """Tell the session's open tasks to end with no report, and give those. This does not wait."""
    stopped = [task for task in await tasks_of(store, parent) if is_open(task)]
    for task in stopped:
        with suppress(SessionError):  # It was deleted meanwhile.
            if run_id := await run_id_of(store, task):
                await items.send(store, task, StopItem(run_id), BY_PARENT)
                await store.flag_cancel(task.replace(run_id=run_id))
    return stopped


async def run_id_of(store: Store, task: Header) -> str:
    """The id of the task's run, begun or not. It is "" if the task was never sent its call."""
    if task.run_id:
        return task.run_id
    sent = await store.items(task, closed=True)
    return sent[0].id.removeprefix(items.MessageItem.prefix) if sent else ""
