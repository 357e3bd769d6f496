"""Keeping a store's leases alive, by the database's clock.

A lease is a mark on the session's row and no lock, so it needs no connection and outlasts one.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import psycopg

from retinue.sessions.postgres.pool import Pool, Server
from retinue.sessions.postgres.schema import FULL, Connection

TICK = 0.4  # How often the leases are looked after.
RENEW = 2.0
ANSWER = 3.0  # Short enough to renew through a new connection in time.

# Nobody could renew while the server was down, so its start counts as a renewal. `abs`, so that a
# clock that is set back does not keep a dead holder's lease.
AGE = (
    "least(abs(date_part('epoch', now() - renewed)),"
    " abs(date_part('epoch', now() - pg_postmaster_start_time())))"
)

# A row that is locked is being written, which renews it. It must not hold up the others.
TEND = f"""
WITH ours AS (SELECT * FROM unnest(%s::bigint[], %s::bigint[]) AS ours (number, token)),
due AS (
    SELECT number FROM retinue.sessions JOIN ours USING (number, token)
    WHERE abs(date_part('epoch', now() - renewed)) > {RENEW} FOR UPDATE OF sessions SKIP LOCKED
),
kept AS (UPDATE retinue.sessions SET renewed = now() WHERE number = ANY(ARRAY(TABLE due)))
SELECT token FROM ours WHERE (
    SELECT token = ours.token AND NOT cancelled FROM retinue.sessions WHERE number = ours.number
) IS NOT TRUE
"""


@dataclass(slots=True)
class Held:
    token: int
    on_cancel: Callable[[], None] | None
    number: int = 0  # The session's.
    fence: int = 0
    records: int = 0
    serial: int = 0  # Of the last commit that the server stored or refused.
    given_up: bool = False
    in_doubt: bool = False  # A commit failed, so `records` may be behind.
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Leases:
    """The leases of one store, by session uid and fencing number."""

    def __init__(self, server: Server, common: Pool) -> None:
        self.held: dict[tuple[str, int], Held] = {}
        self._own = Pool(server, 1)  # So that a queue of commits delays no renewal.
        self._common = common

    async def keep(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            for key in [key for key, held in self.held.items() if held.given_up]:
                del self.held[key]
            if self.held:
                with suppress(Exception):  # The next tick tries again.
                    await self._attempt()
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK):
                    await stop.wait()
        await self._own.close()

    async def _attempt(self) -> None:
        try:
            await self._own.attempt(self._tend, ANSWER)
        except psycopg.Error as error:
            if not FULL.search(str(error)):
                raise
            await self._common.attempt(self._tend, ANSWER)

    async def _tend(self, db: Connection) -> None:
        """Renew those that are due, and tell the holders that are cancelled or replaced."""
        leases = {held.token: held for held in self.held.values()}
        # As text, which costs a tenth of what psycopg takes to adapt a list.
        arrays = [held.number for held in leases.values()], leases
        found = await db.execute(TEND, [f"{{{','.join(map(str, each))}}}" for each in arrays])
        for (token,) in await found.fetchall():
            held = leases[token]
            if (on_cancel := held.on_cancel) and not held.given_up:
                held.on_cancel = None
                with suppress(Exception):  # The other leases depend on this task.
                    on_cancel()
