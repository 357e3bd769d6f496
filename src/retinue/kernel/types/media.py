"""Images and PDFs in a conversation."""

from __future__ import annotations

import base64
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Struct

from retinue.kernel.types.errors import UsageError

MAX_BYTES = 32 * 2**20
SIGNATURES = {
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"%PDF-": "application/pdf",
}

# Each may raise `OSError` for a file that this process must not open, such as a store's.
path_checks: list[Callable[[str | os.PathLike[str]], None]] = []


class Media(Struct, frozen=True, omit_defaults=True):
    """A PNG, JPEG, GIF or WebP image, or a PDF. `data` is its bytes in base64."""

    mime_type: str
    data: str
    name: str = ""

    def __repr__(self) -> str:
        return f"<Media {self.label}>"

    @property
    def label(self) -> str:
        """What stands for it where only text can."""
        return f"{self.name or 'a file'} ({self.mime_type}, {len(self.data) * 3 // 4:,} bytes)"

    @classmethod
    def from_bytes(cls, content: bytes, name: str = "") -> Media:
        """Its type is read from the content, since providers refuse one that is mislabelled."""
        name = name.encode(errors="replace").decode()
        what = repr(name) if name else "The content"
        if len(content) > MAX_BYTES:
            raise UsageError(f"{what} is over {MAX_BYTES >> 20} MiB. Shrink it, or send a part.")
        known = [kind for start, kind in SIGNATURES.items() if content.startswith(start)]
        if content[:4] == b"RIFF" and content[8:12] == b"WEBP":
            known = ["image/webp"]
        if not known:
            raise UsageError(
                f"{what} is not a PNG, JPEG, GIF, WebP or PDF. Convert it, or send its text."
            )
        return cls(known[0], base64.b64encode(content).decode(), name)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Media:
        try:
            for check in path_checks:
                check(path)
            with open(path, "rb") as file:
                return cls.from_bytes(file.read(MAX_BYTES + 1), Path(path).name)
        except OSError as error:
            raise UsageError(f"{os.fspath(path)!r} cannot be read: {error.strerror}.") from error


def as_media(items: Iterable[Media | str | os.PathLike[str]]) -> tuple[Media, ...]:
    """`items`, with each path read."""
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        items = [items]
    found = []
    for item in items:
        if not isinstance(item, Media | str | os.PathLike):
            raise UsageError("media takes paths, and Media.from_bytes(content) for the rest.")
        found.append(item if isinstance(item, Media) else Media.from_file(item))
    return tuple(found)
