"""A pool's agents as its store has them, whether or not they are loaded."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from retinue.kernel import HIDDEN, SessionBusy, SessionError
from retinue.pool.budget import ExchangeData
from retinue.runner import lifecycle
from retinue.runner.budget import Spent
from retinue.runner.decisions import deny_doubts
from retinue.sessions import Header, SessionService, items
from retinue.sessions.items import ItemOutcome, SignalItem
from retinue.sessions.names import check_name, new_id

ROOM = "room:"  # With a room's id, this makes its session's.
ORIGIN = HIDDEN + "pool"  # The state key of an agent's template id and its model's name.
# A signal that no run takes. Unlike state, it can be sent without a run or the session's lease.
DESTROYED = HIDDEN + "destroyed"
MAX_SKEW = 60  # Seconds by which the clocks of two processes may differ.


def is_unfinished(header: Header) -> bool:
    """Whether the session's latest run has stopped short of its end."""
    return header.status not in ("new", "ok", "blocked", "cancelled", "running")


class StoredAgents:
    def __init__(self, service: SessionService, app_name: str) -> None:
        self.service = service
        self.app_name = app_name

    async def find(self, id: str) -> Header | None:
        """The header of a session, whichever user it belongs to."""
        return await self.service.store.header(self.app_name, id)

    async def header(self, id: str) -> Header:
        found = await self.find(check_name("session_id", id))
        return found or await self.service.require(self.app_name, "user", id)

    async def origin(self, header: Header) -> Any:
        """The agent's "template" and "model", or None if no pool made the session."""
        return (await self.service.read(header)).first_state().get(ORIGIN)

    async def require_origin(self, header: Header) -> Any:
        if (origin := await self.origin(header)) is None:
            raise SessionError(
                f"The session {header.id!r} was not made by a pool. Open it with a Runner."
            )
        return origin

    async def living_template(self, header: Header) -> str | None:
        """The id of the agent's template, unless this is no agent or a destroyed one."""
        origin = await self.origin(header)
        return origin["template"] if origin and not await self.is_destroyed(header) else None

    async def agents_and_rooms(self, templates: Collection[str]) -> tuple[list[str], list[str]]:
        """The ids of the living agents of `templates`, and of all rooms."""
        agents, rooms = [], []
        for header in await self.service.list_sessions(app_name=self.app_name):
            if header.id.startswith(ROOM):
                rooms.append(header.id.removeprefix(ROOM))
            elif not header.due_for or header.due_for in templates:  # Or it is another root's.
                with suppress(SessionError):  # It was deleted meanwhile.
                    if await self.living_template(header) in templates:
                        agents.append(header.id)
        return agents, rooms

    async def spent_in(self, exchange: ExchangeData, user_id: str) -> dict[str, Spent]:
        """What each run of a chain of messages has used, by its id."""
        spent, since = {}, exchange.began - MAX_SKEW
        recent = await self.service.list_sessions(
            app_name=self.app_name, user_id=user_id, since=since
        )
        for header in recent:
            with suppress(SessionError):  # It was deleted meanwhile.
                log = await self.service.read(header)
                for run in map(log.run, reversed(range(len(log)))):
                    if run.start.time < since:
                        break
                    if (ExchangeData.of(run) or ExchangeData(run.id)).exchange == exchange.exchange:
                        spent[run.id] = Spent.by(run)
        return spent

    async def create(self, id: str, user_id: str, state: Mapping[str, Any]) -> Header:
        earlier = await self.find(check_name("session_id", id))
        if earlier and await self.is_destroyed(earlier):
            await self._set_aside(earlier)
        try:
            await self.service.create_session(
                app_name=self.app_name, user_id=user_id, session_id=id, state=state
            )
        except SessionError:
            raise SessionError(
                f"An agent {id!r} is stored already. Load it with pool.resume({id!r}), erase it "
                f"with pool.delete({id!r}), or choose another id."
            ) from None
        return await self.header(id)

    async def deny_doubts(self, header: Header) -> None:
        if is_unfinished(header):
            async with self.service.locks.writer(header, self.service.wait) as writer:
                await deny_doubts(writer)

    async def is_destroyed(self, header: Header) -> bool:
        found = await self.service.store.items(header)
        return any(item.id.startswith(SignalItem.prefix + DESTROYED) for item in found)

    async def mark_destroyed(self, header: Header) -> None:
        await items.send(self.service.store, header, SignalItem(DESTROYED), DESTROYED + new_id())
        await self._correct_due(header)

    async def unmark_destroyed(self, header: Header) -> None:
        if await self.is_destroyed(header):
            async with self.service.locks.writer(header, self.service.wait) as writer:
                for item_id, signal in writer.inbox.of(SignalItem):
                    if signal.name == DESTROYED:
                        writer.inbox.close(item_id, ItemOutcome())
                await writer.commit_inbox()

    async def _set_aside(self, header: Header) -> None:
        """Move a destroyed agent's session to another id, and cancel its unfinished run.

        The copy's id follows from the session, so a move that a crash cut short is done again.
        """
        service, copy_id = self.service, f"{header.id[:200]}-destroyed-{header.uid}"
        await service.delete_session(
            app_name=self.app_name, user_id=header.user_id, session_id=copy_id
        )
        async with service.locks.writer(header, service.wait) as writer:
            await lifecycle.cancel(writer, writer.lease.header.run_id, {})
        await self._correct_due(await service.move(header, copy_id))

    async def _correct_due(self, header: Header) -> None:
        """Any item makes a session due, until a holder finds that there is nothing to do."""
        with suppress(SessionBusy):
            async with self.service.locks.writer(header, 0) as writer:
                await writer.commit_inbox()
