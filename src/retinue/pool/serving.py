"""A pool as a server and the analysis see it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from time import monotonic

from msgspec import structs

from retinue.kernel import BaseAgent, InvocationContext, ModelChoice, SessionError, UsageError
from retinue.pool.agent import PooledAgent
from retinue.pool.pool import AgentPool
from retinue.pool.room import Replies, Room
from retinue.pool.room_log import TranscriptLine
from retinue.pool.stored import ROOM
from retinue.sessions import Header, SessionService
from retinue.sessions.tasks import parent_of


class PoolOutline(BaseAgent):
    """A root above a pool's templates, so that they are checked and drawn as one system."""

    def __init__(self, pool: AgentPool) -> None:
        templates = pool._catalog.agents
        super().__init__("(pool)" if "pool" in templates else "pool", sub_agents=templates.values())
        self._pool = pool

    def ids(self, template_id: str) -> list[str]:
        """The loaded agents of that template."""
        return [id for id, agent in self._pool._agents.items() if agent.template_id == template_id]

    def roots(self) -> list[BaseAgent]:
        """For each template, the agent with which its runs begin."""
        return [self._pool._runner(agent.name, None).agent for agent in self.sub_agents]

    async def run(self, ctx: InvocationContext) -> str:
        raise UsageError("A pool is not run as a whole. Send to one of its agents.")


class ServedRoom(Room):
    """A room that never blocks its loop. It is as `refresh` last found it."""

    def _read(self) -> None:
        pass

    async def refresh(self) -> None:
        await self._relay.read()

    async def is_busy(self) -> bool:
        """Whether a member is answering, or is about to. This also refreshes the room."""
        is_running = False
        for delivery in self._relay.open:
            header = await self.pool._stored.find(delivery.member.agent_id)
            is_running |= bool(
                header and (header.status, header.run_id) == ("running", delivery.id)
            )
        await self._relay.advance()
        return is_running or any(delivery.answer is None for delivery in self._relay.open)

    async def post(
        self, id: str, sender: str, text: str, to: Iterable[str] | None, relay: int
    ) -> list[str]:
        """As `say`, but wait for nobody. Returns the mentions that match nobody."""
        return await self._post(id, sender, text, to, relay)

    async def replies(self, id: str) -> Replies:
        return await self._replies(id)

    async def lines(self, after: int) -> AsyncIterator[tuple[int, TranscriptLine]]:
        """The lines after that many, numbered from 1, for as long as the room is busy."""
        scheduler, is_busy = self.pool._scheduler, True
        while is_busy and not scheduler.is_draining:
            change = scheduler.change
            is_busy = await self.is_busy()
            for line in self._relay.log.transcript[after:]:
                after += 1
                yield after, line
            if is_busy:
                await scheduler.pause(change)


class ServedPool:
    """The pool stays its owner's to close, and may be served again after `stop`."""

    def __init__(self, pool: AgentPool) -> None:
        self.pool = pool
        self.outline = PoolOutline(pool)
        self._opening: asyncio.Task[list[PooledAgent]] | None = None

    def give_defaults(self, db: str, model: ModelChoice | None) -> None:
        """Give the pool a store, if it has nothing in its own memory yet, and a default model."""
        pool = self.pool
        is_unused = "_scheduler" not in vars(pool) and not pool._borrowed
        if is_unused and pool.session_service.store.in_process:
            pool.session_service = SessionService(db)
        if pool.model is None:
            pool.model = model
            for runner in (agent.runner for agent in pool._agents.values()):
                if runner.settings.model is None:
                    runner.settings = structs.replace(runner.settings, model=model)

    async def open(self) -> None:
        """Load what is stored, once, and go on with what was cut short."""
        if self._opening is None:
            self.pool._scheduler.serve()
            self._opening = asyncio.create_task(self.pool.resume_all())
        try:
            await asyncio.shield(self._opening)
        except Exception:
            self._opening = None
            raise

    async def drain(self, seconds: float, skip_grace: Callable[[], bool]) -> None:
        """Start no more effects. Work under way has `seconds` to finish."""
        scheduler, deadline = self.pool._scheduler, monotonic() + seconds
        scheduler.is_closed = True
        scheduler.drain()
        while scheduler.running and not skip_grace() and monotonic() < deadline:
            await scheduler.pause(scheduler.change)

    async def stop(self) -> None:
        """Interrupt what is left after `drain`. It is due again."""
        self._opening = None
        await self.pool._stop_work()
        self.pool._scheduler.is_closed = self.pool._closed
        if not self.pool._borrowed:
            await self.pool.session_service.close()

    @property
    def running(self) -> int:
        """How many runs its rooms, messages and tasks have under way."""
        return self.pool._scheduler.running

    def agents(self, user_id: str | None = None) -> list[PooledAgent]:
        return [agent for agent in self.pool._agents.values() if user_id in (None, agent.user_id)]

    async def is_agent(self, header: Header) -> bool:
        return await self.pool._stored.origin(header) is not None

    async def agent_of(self, header: Header) -> PooledAgent | None:
        """The agent whose session or task this is. Another process may have just created it."""
        pool, stored = self.pool, self.pool._stored
        if parent_id := parent_of(header.id):
            parent = await stored.find(parent_id)
            return await self.agent_of(parent) if parent else None
        if (agent := pool.get(header.id)) and agent._loaded.header.uid == header.uid:
            return agent
        if header.id.startswith(ROOM):
            raise UsageError("This session is a room's. Speak in it through /api/rooms.")
        if await stored.origin(header) is None:
            return None
        if await stored.is_destroyed(header):
            raise SessionError(f"The agent {header.id!r} was destroyed, so it runs no more.")
        if (agent := pool.get(header.id)) and agent._loaded.header.uid != header.uid:
            pool._unload(agent)  # Its session has been replaced.
        return await pool.resume(header.id)

    async def room(self, user_id: str, id: str) -> ServedRoom | None:
        header = await self.pool._stored.find(ROOM + id)
        if header is None or header.user_id != user_id:
            return None
        await (room := ServedRoom(self.pool, id, user_id=user_id)).refresh()
        return room

    async def rooms(
        self, user_id: str, after: str, limit: int
    ) -> Sequence[tuple[ServedRoom, float]]:
        """The user's rooms by id, each with the time of its last entry."""
        found = []
        for header in await self.pool.session_service.store.headers(
            self.pool.app_name, user_id=user_id, after=ROOM + after, limit=limit
        ):
            with suppress(SessionError):  # It was deleted meanwhile.
                id = header.id.removeprefix(ROOM)
                if id != header.id and (room := await self.room(user_id, id)):
                    found.append((room, header.last_update_time))
        return found
