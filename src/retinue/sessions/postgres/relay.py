"""Passing news between machines with LISTEN and NOTIFY, on one connection for all sessions.

A session has a channel. News travels in base64, cut to fit NOTIFY. The pieces are sent in one
transaction, so they arrive together and in order.

Any role may listen on any channel, so a channel's name is hashed with a key that is in our tables.
Behind a pooler in transaction mode a store only sends: its LISTEN would stay on a connection that
the pooler lends to other clients.
"""

from __future__ import annotations

import asyncio
import os
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from itertools import count
from time import monotonic

from retinue.kernel import get_logger
from retinue.sessions.postgres.pool import ConnectionPool, Connector, answering
from retinue.sessions.postgres.schema import DURABLE, Connection

Receive = Callable[[bytes], None]

PIECE = 7900  # A payload must be under 8,000 bytes.
MAX_NEWS = 16 << 20  # Larger news reaches only this store's own listeners.
ANSWER = 10.0
RETRY = 0.5
ECHO = 1.0  # How long a notification may take to come back through a pooler.
NOTIFY = "SELECT count(pg_notify(c, p)) FROM unnest(%b::text[], %b::text[]) AS news (c, p)"
# No app has an empty name, so this row of the shared keys is nobody's.
READ_KEY = "SELECT value FROM retinue.shared WHERE app_name = '' AND user_id = '' AND digest = ''"
MAKE_KEY = (
    "INSERT INTO retinue.shared VALUES ('', '', '', '', %b)"
    f" ON CONFLICT DO NOTHING RETURNING {DURABLE}"
)
# Monitoring roles can read a statement's text, but not its parameters.
SET_CHANGES = "SELECT FROM set_config('retinue.listen', %s, false)"
RUN_CHANGES = "DO $$ BEGIN EXECUTE current_setting('retinue.listen'); END $$"

logger = get_logger("retinue")


def channel_of(app_name: str, session_id: str) -> str:
    return f"retinue_{blake2b(ascii((app_name, session_id)).encode(), digest_size=16).hexdigest()}"


class Relay:
    """A relay belongs to one event loop. Requests that come together share a round trip."""

    def __init__(self, server: Connector, pool: ConnectionPool) -> None:
        self.listeners: dict[str, list[Receive]] = {}
        self.hears: bool | None = None  # Whether LISTEN works, once that is known.
        self.wake = asyncio.Event()
        self._server = server
        self._pool = pool
        self._db: Connection | None = None
        self._retry_at = 0.0
        self._key = b""
        self._listening: dict[str, str] = {}  # The channels, by their names on the server.
        self._name = os.urandom(8).hex()
        self._serial = count()  # PostgreSQL drops a payload that equals another in its transaction.
        self._outbox: list[tuple[str, str]] = []
        self._pieces: list[str] = []
        self._round = asyncio.Event()

    async def announce(self, channel: str, news: bytes) -> None:
        self.deliver(channel, news)
        if len(news) <= MAX_NEWS:
            text = b64encode(news).decode()
            for at in range(0, len(text) or 1, PIECE):
                head = f"{self._name} {next(self._serial)} {at} {len(text)}"
                self._outbox.append((channel, f"{head} {text[at : at + PIECE]}"))
            await self._next_round()

    async def add(self, channel: str, receive: Receive) -> None:
        self.listeners.setdefault(channel, []).append(receive)
        await self._next_round()

    async def remove(self, channel: str, receive: Receive) -> None:
        with suppress(KeyError, ValueError):  # A forked child never added the listener.
            self.listeners[channel].remove(receive)
            if not self.listeners[channel]:
                del self.listeners[channel]
                self.wake.set()

    async def serve(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            self.wake.clear()
            outbox, done = self._outbox, self._round
            self._outbox, self._round = [], asyncio.Event()
            try:
                await self._exchange(outbox)
            except Exception:  # News may be lost, and is never sent twice.
                await self._disconnect()
            done.set()
            await self._wait()
        await self._disconnect()

    async def _next_round(self) -> None:
        self.wake.set()
        await self._round.wait()

    async def _exchange(self, outbox: list[tuple[str, str]]) -> None:
        if self._db is not None:
            try:
                self._collect(self._db)
            except Exception:  # The connection broke while idle, so nothing has been sent.
                await self._disconnect()
        if self._db is None:
            if not (outbox or self.listeners) or monotonic() < self._retry_at:
                return
            try:
                self._db = await self._server.connect()
            finally:
                self._retry_at = monotonic() + RETRY
            with answering(self._db, ANSWER):
                self._key = await _read_key(self._db)
        db = self._db
        if self.listeners and self.hears is None:
            self.hears = not db.pooled or await self._echoes(db)
            db.add_notify_handler(lambda note: self._hear(note.channel, note.payload))
        wanted = {self._hidden(channel): channel for channel in self.listeners if self.hears}
        changes = [f"LISTEN {channel}" for channel in wanted.keys() - self._listening]
        changes += [f"UNLISTEN {channel}" for channel in self._listening.keys() - wanted]
        with answering(db, ANSWER):
            if changes:
                await db.execute(SET_CHANGES, [";".join(changes)])
                self._listening |= wanted  # News may come with the answer.
                await db.execute(RUN_CHANGES, prepare=False)
                self._listening = wanted
            if outbox:
                channels = [self._hidden(channel) for channel, _ in outbox]
                await db.execute(NOTIFY, [channels, [payload for _, payload in outbox]])
        self._collect(db)

    def _hidden(self, channel: str) -> str:
        return f"retinue_{blake2b(channel.encode(), key=self._key, digest_size=16).hexdigest()}"

    async def _echoes(self, db: Connection) -> bool:
        """Whether a notification reaches `db` while it is idle, as it does in session mode."""
        channel = f"retinue_{self._name}"
        with answering(db, ANSWER):
            listen = await db.execute(f"SELECT pg_backend_pid(); LISTEN {channel}")
            notify = f"SELECT pg_backend_pid(); NOTIFY {channel}"
            sent = await self._pool.attempt(lambda other: other.execute(notify), ANSWER)
            heard = False
            if await listen.fetchall() != await sent.fetchall():
                async for note in db.notifies(timeout=ECHO, stop_after=1):
                    heard = heard or note.channel == channel
            await db.execute(f"UNLISTEN {channel}")
        if not heard:
            logger.warning(
                "%s is behind a pooler that passes on no notifications, so text deltas from other "
                "processes do not arrive. Stored events do. For deltas, connect directly or in "
                "session mode.",
                self._server.address.location,
            )
        return heard

    async def _wait(self) -> None:
        if self._db is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(RETRY if self.listeners else None):
                    await self.wake.wait()
            return
        # psycopg's `notifies()` would keep the connection from sending meanwhile.
        loop, socket = asyncio.get_running_loop(), self._db.fileno()
        loop.add_reader(socket, self.wake.set)
        try:
            await self.wake.wait()
        finally:
            loop.remove_reader(socket)

    def _collect(self, db: Connection) -> None:
        db.pgconn.consume_input()
        while note := db.pgconn.notifies():
            self._hear(note.relname.decode(), note.extra.decode(errors="replace"))

    def _hear(self, channel: str, payload: str) -> None:
        with suppress(ValueError):  # The payload is another program's.
            sender, _, at, size, piece = payload.split(" ")
            if at == "0":
                self._pieces = []
            if sender != self._name and int(at) == PIECE * len(self._pieces):
                self._pieces.append(piece)
                if int(at) + len(piece) == int(size):
                    text, self._pieces = "".join(self._pieces), []
                    self.deliver(self._listening.get(channel, ""), b64decode(text))

    def deliver(self, channel: str, news: bytes) -> None:
        for receive in self.listeners.get(channel, ()):
            with suppress(Exception):  # The other listeners depend on this task.
                receive(news)

    async def _disconnect(self) -> None:
        db, self._db, self._listening = self._db, None, {}
        if self.hears:
            self.hears = None
        if db is not None:
            await db.close()


async def _read_key(db: Connection) -> bytes:
    while (row := await (await db.execute(READ_KEY)).fetchone()) is None:
        await db.execute(MAKE_KEY, [os.urandom(32)])
    return bytes(row[0])
