"""What a store knows of a pooled agent: how it was made, and whether it was destroyed."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from retinue.kernel import HIDDEN, SessionBusy
from retinue.runner import lifecycle
from retinue.sessions import Header, SessionService, items
from retinue.sessions.items import ItemOutcome, SignalItem
from retinue.sessions.names import new_id

ORIGIN = HIDDEN + "pool"  # The state key of an agent's template id and its model's name.
# A signal that no run takes. Unlike state, it can be sent without a run or the session's lease.
DESTROYED = HIDDEN + "destroyed"


async def origin_of(service: SessionService, header: Header) -> Any:
    """The agent's "template" and "model", or None if no pool made the session."""
    return (await service.read(header)).first_state().get(ORIGIN)


async def is_destroyed(service: SessionService, header: Header) -> bool:
    found = await service.store.items(header)
    return any(item.id.startswith(SignalItem.prefix + DESTROYED) for item in found)


async def mark_destroyed(service: SessionService, header: Header) -> None:
    await items.send(service.store, header, SignalItem(DESTROYED), DESTROYED + new_id())
    await _correct_due(service, header)


async def unmark_destroyed(service: SessionService, header: Header) -> None:
    if await is_destroyed(service, header):
        async with service.locks.writer(header, service.wait) as writer:
            for item_id, signal in writer.inbox.of(SignalItem):
                if signal.name == DESTROYED:
                    writer.inbox.close(item_id, ItemOutcome())
            await writer.commit_inbox()


async def set_aside(service: SessionService, header: Header) -> None:
    """Move a destroyed agent's session to another id. A run that it left unfinished is cancelled.

    The copy's id follows from the session, so a move that a crash cut short is simply done again.
    """
    names = {"app_name": header.app_name, "user_id": header.user_id}
    copy_id = f"{header.id[:200]}-destroyed-{header.uid}"
    await service.delete_session(**names, session_id=copy_id)
    async with service.locks.writer(header, service.wait) as writer:
        await lifecycle.cancel(writer, writer.lease.header.run_id)
    await _correct_due(service, await service.move(header, copy_id))


async def _correct_due(service: SessionService, header: Header) -> None:
    """Any item makes a session due, until a holder finds that there is nothing to do."""
    with suppress(SessionBusy):
        async with service.locks.writer(header, 0) as writer:
            await writer.commit_inbox()
