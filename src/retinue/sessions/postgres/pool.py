"""Connecting, lending connections for work that is tried again if they break, and explaining.

psycopg's own pool connects in the background and backs off without limit. So the cause of a failure
would show only as a timeout, and leases could expire after the server had come back.
"""

from __future__ import annotations

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from time import monotonic
from typing import TypeVar

import psycopg
from psycopg import errors

from retinue._util.backoff import backoff
from retinue.kernel import StoreError
from retinue.sessions.leases import this_system
from retinue.sessions.postgres import schema
from retinue.sessions.postgres.schema import Connection
from retinue.sessions.postgres.url import Address

T = TypeVar("T")

PATIENCE = 60.0  # How long work waits for a server that has gone away.
ANSWER = 20.0  # A connection that is silent for this long is given up.


# A stricter level would only make statements fail and be tried again.
READ_COMMITTED = "SET default_transaction_isolation = 'read committed'"

# libpq reports a refused connection in words, with no code.
FULL = re.compile("too many c|connection slots|no more connections allowed")
NOT_NOW = re.compile(f"the database system is|{FULL.pattern}")


class Connector:
    """What a store knows of its server, which outlasts the connections."""

    def __init__(self, address: Address, upgrade: bool = True) -> None:
        self.address = address
        self.upgrade = upgrade
        self.reached = False  # Whether the server has ever taken a connection that could write.

    async def connect(self) -> Connection:
        """A connection on which each statement commits, to tables in today's format."""
        location = self.address.location
        db = await Connection.connect(autocommit=True, **self.address.parameters)
        try:
            encoding = db.info.parameter_status("server_encoding")
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise StoreError(
                    f"{location} has the encoding {encoding}, which cannot hold every name. "
                    "Use a database made with: createdb --encoding UTF8 --template template0"
                )
            with answering(db, 20.0):
                await _survey(db)
                current = await schema.is_current(db, location)
            if not (current or self.upgrade):
                raise StoreError(
                    f"{location} has no sessions in today's format, and reading it would upgrade "
                    "it, which stops earlier versions of Retinue. Use a copy: restore a dump, and "
                    "open it once with `retinue sessions list`."
                )
            if not current:
                await schema.upgrade(db, location)
        except BaseException:
            await db.close()
            raise
        standby = map(db.info.parameter_status, ["in_hot_standby", "default_transaction_read_only"])
        self.reached = self.reached or "on" not in standby
        return db


class ConnectionPool:
    """A pool belongs to one event loop, and connects only when no connection is free."""

    def __init__(self, server: Connector, size: int) -> None:
        self._server = server
        self._slots = asyncio.Semaphore(size)
        self._free: list[Connection] = []
        self._failure: tuple[float, Exception] | None = None  # If the latest try met an outage.

    def deadline(self) -> float:
        """When work that begins now stops waiting for a server that has gone away."""
        return monotonic() + PATIENCE

    async def run(self, work: Callable[[Connection], Awaitable[T]], deadline: float = 0) -> T:
        """`work` must be safe to repeat: a broken connection hides whether it was committed."""
        server, deadline = self._server, deadline or self.deadline()
        for tries, pause in enumerate(backoff(0.01, 1.0)):
            try:
                return await self.attempt(work, deadline=deadline)
            except Exception as error:
                # A process that was suspended has waited long, and not yet tried twice.
                late = tries and monotonic() > deadline
                if late or not may_pass(error, reached=server.reached):
                    failure = explain(error, server.address.location, reached=server.reached)
                    break
            await asyncio.sleep(pause)
        raise failure  # With no context, since psycopg's error holds the password.

    async def attempt(
        self, work: Callable[[Connection], Awaitable[T]], seconds: float = 0, deadline: float = inf
    ) -> T:
        async with self._slots:
            if self._failure and self._failure[0] > deadline:
                raise self._failure[1].with_traceback(None)  # Or a long queue times out one by one.
            db = None
            try:
                db = self._free.pop() if self._free else await self._server.connect()
                with answering(db, seconds or ANSWER):
                    result = await work(db)
            except Exception as error:
                if db is None or db.closed or is_standby(error):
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


async def _survey(db: Connection) -> None:
    """Find out what lies between `db` and the server. Behind a pooler, leave nothing set."""
    found = await db.execute("SELECT pg_backend_pid(), host(inet_client_addr())")
    ((backend, seen_from),) = await found.fetchall()
    db.pooled = backend != db.info.backend_pid  # A pooler greets its clients with an id of its own.
    if db.pooled:
        db.prepare_threshold = None
    else:
        await db.execute(READ_COMMITTED)
    # Behind one pooler, the server sees all machines at one address, clones of a machine too.
    with _borrowed(db) as own:
        name = own.getsockname()
    is_hidden = isinstance(name, tuple) and name[0] != seen_from
    db.system = f"{this_system()} {name[0]}" if is_hidden else this_system()


@contextmanager
def _borrowed(db: Connection) -> Iterator[socket.socket]:
    borrowed = socket.socket(fileno=db.fileno())
    try:
        yield borrowed
    finally:
        borrowed.detach()


@contextmanager
def answering(db: Connection, seconds: float) -> Iterator[None]:
    """Break the connection if the block lasts too long. A cancellation would wait on the server."""

    def sever() -> None:
        with suppress(OSError, psycopg.Error), _borrowed(db) as own:
            own.shutdown(socket.SHUT_RDWR)

    timer = asyncio.get_running_loop().call_later(seconds, sever)
    try:
        yield
    finally:
        timer.cancel()


def is_standby(error: Exception) -> bool:
    return isinstance(error, errors.ReadOnlySqlTransaction)


def may_pass(error: Exception, *, reached: bool) -> bool:
    """Whether to try again. A server that was never `reached` more likely has a wrong URL."""
    if not isinstance(error, psycopg.Error):
        return False
    if error.sqlstate is None:
        broken = isinstance(error, psycopg.OperationalError)
        return broken and (reached or bool(NOT_NOW.search(str(error))))
    # A lost connection, a deadlock, a shutdown, a lock's timeout, or a primary that stepped down.
    passing = error.sqlstate.startswith(("08", "40", "57P", "55P03"))
    return passing or (reached and is_standby(error))


def explain(error: Exception, location: str, *, reached: bool) -> StoreError:
    if isinstance(error, StoreError):
        return error
    # Later lines may quote the data.
    fact = " ".join(str(error).partition("\n")[0].split()).rstrip(".")[:400] or repr(error)
    fact = fact.removeprefix("connection failed: ")
    if isinstance(error, errors.DuplicateTable | errors.UndefinedTable | errors.UndefinedColumn):
        return schema.foreign(location)
    if isinstance(error, errors.InsufficientPrivilege):
        fix = (
            "Let the role create a schema (GRANT CREATE ON DATABASE), or give it the schema "
            "`retinue` and the tables in it."
        )
    elif is_standby(error):
        fix = "It is probably a standby. Give the URL of the primary."
    elif isinstance(error, errors.DiskFull):
        fix = "Nothing stored was lost. Make room, then resume the run."
    elif not isinstance(error, psycopg.OperationalError) or not (
        error.sqlstate is None or may_pass(error, reached=reached)
    ):
        fix = "The server's log may say more."
    elif reached:
        fix = "The server is down, full or out of reach. Once it is back, resume the run."
    else:
        fix = "Check that the server runs, and the URL's host, port, database, user and password."
    return StoreError(f"{location} cannot be used: {fact}. {fix}")
