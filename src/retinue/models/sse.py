"""Server-sent events, as model providers really write them."""

from __future__ import annotations

from msgspec.json import encode

from retinue.models.failure import AttemptFailed

MAX_EVENT_BYTES = 16 * 2**20


class EventParser:
    """Turns bytes, split anywhere, into the data of each event.

    Nothing is decoded here, so only CR and LF end a line and no character is split. Event names
    are dropped, since every protocol repeats them in the data. Lines that are no part of an event,
    such as a plain JSON body or a proxy's complaint, come out as one payload at the end.
    """

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._stray: list[bytes] = []
        self._after_cr = False
        self._held = 0

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the events that `chunk` completes."""
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = lines.pop() if lines and chunk[-1] not in b"\r\n" else None
        if lines and self._partial:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial.clear()
        if rest:
            self._partial.append(rest)
        events = self._parse(lines)
        self._held = 0 if events else self._held + len(chunk)
        if self._held > MAX_EVENT_BYTES:
            raise AttemptFailed(f"sent an event of more than {MAX_EVENT_BYTES // 2**20} MiB")
        return events

    def close(self) -> list[bytes]:
        """Return what the end of the stream completes."""
        events = self._parse([b"".join(self._partial), b""])
        return [*events, b"\n".join(self._stray)] if self._stray else events

    def _parse(self, lines: list[bytes]) -> list[bytes]:
        events = []
        data = self._data
        for line in lines:
            if not line:
                if payload := b"\n".join(data).strip():
                    events.append(payload)
                data.clear()
            elif line.startswith(b"data:"):
                data.append(line[5:])
            elif line.startswith(b"error:"):
                # Older llama.cpp servers report a failure in a field of their own.
                reason = line[6:].strip()
                if not reason.startswith(b"{"):
                    reason = encode(reason.decode(errors="replace"))
                events.append(b'{"error":%b}' % reason)
            elif line.startswith(b"\xef\xbb\xbf"):
                events += self._parse([line.lstrip(b"\xef\xbb\xbf")])
            elif not line.startswith((b":", b"event:", b"id:", b"retry:")):
                self._stray.append(line)
        return events
