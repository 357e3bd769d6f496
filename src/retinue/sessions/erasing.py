"""Erasing a session with its background tasks, and deciding which may be pruned."""

from __future__ import annotations

from retinue.kernel import (
    SessionBusy,
    SessionError,
    StoreError,
)
from retinue.sessions import tasks
from retinue.sessions.items import MessageItem
from retinue.sessions.locks import SessionLocks
from retinue.sessions.logs import LogCache
from retinue.sessions.store import (
    FINAL,
    Header,
    Lease,
    Store,
)
from retinue.sessions.unfinished import is_owed


async def erase(
    locks: SessionLocks, logs: LogCache, header: Header, wait: float, *, unchanged: bool = False
) -> bool:
    """Delete the session, unless it is gone, or must be `unchanged` and has been used since."""
    store = locks.store
    locks.forget(header)  # So that a run which queues behind this is told of the deletion.
    try:
        async with locks.lease(header, wait) as lease:
            if unchanged and (lease.header != header or await _has_message(store, lease)):
                return False
            found = await tasks.tasks_of(store, header)
            if any(map(tasks.is_open, found)):
                if unchanged:
                    return False
                await tasks.stop_tasks(store, header)
            for task in found:
                await erase(locks, logs, task, wait)
            if not await store.delete(lease, unless_sent_to=unchanged):
                return False
            locks.forget(header)
            logs.forget(header)
    except SessionBusy:
        raise
    except SessionError:
        return False
    return True


async def prune(locks: SessionLocks, logs: LogCache, header: Header) -> bool:
    """Erase the session, unless it is in use or awaits something."""
    try:
        if header.status not in FINAL and await awaits(logs, header):
            return False
    except StoreError:  # A damaged session may await anything, and must not end the pruning.
        return False
    try:
        return await erase(locks, logs, header, 0, unchanged=True)
    except SessionBusy:
        return False


async def awaits(logs: LogCache, header: Header) -> bool:
    """Whether the latest run awaits a decision, or has yet to be finished by a worker."""
    log = await logs.read(header)
    return bool(log and ((run := log.run()).pending() or is_owed(run)))


async def _has_message(store: Store, lease: Lease) -> bool:
    found = await store.items(lease.header) if lease.unclosed else ()
    return any(item.id.startswith(MessageItem.prefix) for item in found)
