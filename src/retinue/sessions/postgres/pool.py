"""A few connections, each lent for one piece of work, which is tried again if it breaks.

psycopg's own pool connects in the background, so a wrong password would show only as a timeout.
"""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable
from math import inf
from time import monotonic
from typing import TypeVar

from retinue.sessions.postgres import schema
from retinue.sessions.postgres.schema import Connection
from retinue.sessions.postgres.url import Address

T = TypeVar("T")

PATIENCE = 60.0  # How long work waits for a server that has gone away.
ANSWER = 20.0  # A connection that is silent for this long is given up.


class Server:
    """What a store knows of its server. It outlasts the connections."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.reached = False  # Whether it has ever taken a connection that could write.

    async def connect(self) -> Connection:
        db = await schema.connect(self.address)
        standby = map(db.info.parameter_status, ["in_hot_standby", "default_transaction_read_only"])
        self.reached = self.reached or "on" not in standby
        return db


class Pool:
    """It belongs to one event loop, and connects only when no connection is free."""

    def __init__(self, server: Server, size: int) -> None:
        self._server = server
        self._slots = asyncio.Semaphore(size)
        self._free: list[Connection] = []
        self._failure: tuple[float, Exception] | None = None  # If the latest try met an outage.

    async def run(self, work: Callable[[Connection], Awaitable[T]], patience: float = 0) -> T:
        """`work` must be safe to repeat: a broken connection hides whether it was committed."""
        server, deadline, pause = self._server, monotonic() + (patience or PATIENCE), 0.0
        while True:
            try:
                return await self.attempt(work, ANSWER, deadline)
            except Exception as error:
                # A process that was suspended has waited long, and not yet tried twice.
                late = pause and monotonic() > deadline
                if late or not schema.may_pass(error, reached=server.reached):
                    failure = schema.explain(error, server.address.location, reached=server.reached)
                    break
            await asyncio.sleep(pause * random.uniform(0.5, 1.0))
            pause = min(2 * pause + 0.02, 1.0)
        raise failure  # With no context, since psycopg's error holds the password.

    async def attempt(
        self, work: Callable[[Connection], Awaitable[T]], seconds: float, deadline: float = inf
    ) -> T:
        async with self._slots:
            if self._failure and self._failure[0] > deadline:
                raise self._failure[1].with_traceback(None)  # Or a long queue times out one by one.
            db = None
            try:
                db = self._free.pop() if self._free else await self._server.connect()
                with schema.answering(db, seconds):
                    result = await work(db)
            except Exception as error:
                if db is None or db.closed or schema.is_standby(error):
                    self._failure = monotonic(), error
                    if db is not None:
                        await db.close()
                        await self.close()  # The others probably broke with it.
                raise
            finally:
                if db is not None and not db.closed:
                    self._free.append(db)
            self._failure = None
            return result

    async def close(self) -> None:
        while self._free:
            await self._free.pop().close()
