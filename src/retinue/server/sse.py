"""A response of server-sent events that always cleans up after its client.

sse-starlette is not used here: it takes a lock and a cancel scope for each event, which costs ten
times the CPU, and it ends streams at SIGTERM, when their runs are still draining.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from time import monotonic
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from retinue.server.errors import ErrorEvent, describe, encode

PING_SECONDS = 15.0  # Proxies close a connection that stays silent.
STALL_SECONDS = 60.0  # A client that takes nothing for this long is dropped.
# JSON may hold these as they are, but clients that use `str.splitlines` end a line at them.
LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}


def frame(data: Any, *, event: str = "", id: int = 0) -> bytes:
    """One event. JSON escapes line ends, so no text can pose as a field or as another event."""
    head = (f"id: {id}\n" if id else "") + (f"event: {event}\n" if event else "")
    return b"%bdata: %b\n\n" % (head.encode(), encode(data))


class EventStream(Response):
    """Sends `frames` as fast as the client takes them, and closes them when it leaves.

    The status waits for the first frame, which may be b"". So an error before that is an ordinary
    response, and one after it is the last event.
    """

    media_type = "text/event-stream"

    def __init__(self, frames: AsyncGenerator[bytes]) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({"x-accel-buffering": "no"})
        self._frames = frames
        self._sending: float | None = None  # Since when the client has kept a frame waiting.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._frames):
            first = await anext(self._frames, b"")
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            with suppress(TimeoutError, OSError):
                async with asyncio.timeout(None) as end:
                    watching = asyncio.create_task(self._watch(receive, send, end))
                    try:
                        await self._write(first, send)
                    finally:
                        watching.cancel()

    async def _write(self, first: bytes, send: Send) -> None:
        chunk: bytes | None = first
        count = 0
        while chunk is not None:
            await self._send(chunk, send)
            if not (count := count + 1) % 64:  # A long replay must not starve other requests.
                await asyncio.sleep(0)
            try:
                chunk = await anext(self._frames, None)
            except Exception as error:
                chunk = frame(ErrorEvent(describe(error)), event="error")
        await self._send(b"", send, more=False)

    async def _send(self, chunk: bytes, send: Send, *, more: bool = True) -> None:
        if not chunk.isascii():
            for raw, escaped in LINE_BREAKS.items():
                chunk = chunk.replace(raw, escaped)
        self._sending = monotonic()
        await send({"type": "http.response.body", "body": chunk, "more_body": more})
        self._sending = None

    async def _watch(self, receive: Receive, send: Send, end: asyncio.Timeout) -> None:
        """Keep the connection alive, and bring `end` on when the client has gone or stalled."""
        gone = asyncio.create_task(_disconnect(receive))
        try:
            with suppress(TimeoutError, OSError):
                while not (await asyncio.wait([gone], timeout=PING_SECONDS))[0]:
                    if self._sending is None:
                        async with asyncio.timeout(STALL_SECONDS):
                            ping = {"body": b": ping\n\n", "more_body": True}
                            await send({"type": "http.response.body", **ping})
                    elif monotonic() - self._sending > STALL_SECONDS:
                        break
            end.reschedule(0)
        finally:
            gone.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
