"""Files in a conversation."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from msgspec import Struct

from retinue.kernel.types.errors import UsageError

MAX_BYTES = 32 * 2**20
UNKNOWN = "application/octet-stream"
MIME_TYPE = re.compile(r"[a-z0-9][\w.+-]{0,126}/[a-z0-9][\w.+-]{0,126}", re.ASCII)

# Providers refuse a whole request if a file that claims one of these types does not start so.
SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}

_OFFICE = "application/vnd.openxmlformats-officedocument"
# What Python's own table lacks, in some versions, or spells in a way that providers do not take.
_SUFFIXES = {
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
    ".md": "text/markdown",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
    ".gz": "application/gzip",
    ".wav": "audio/wav",
    ".ogg": "audio/ogg",
    ".flac": "audio/flac",
    ".m4a": "audio/mp4",
}

# Each may raise `OSError` for a file that this process must not open, such as a store's.
path_checks: list[Callable[[str | os.PathLike[str]], None]] = []


class Media(Struct, frozen=True, omit_defaults=True):
    """A file of any type, such as an image, a table or a sound. `data` is its bytes in base64."""

    mime_type: str
    data: str
    name: str = ""

    def __repr__(self) -> str:
        return f"<Media {self.label}>"

    @property
    def label(self) -> str:
        """What stands for it where only text can."""
        return f"{self.name or 'a file'} ({self.mime_type}, {len(self.data) * 3 // 4:,} bytes)"

    @property
    def content(self) -> bytes:
        return base64.b64decode(self.data)

    @classmethod
    def from_bytes(cls, content: bytes, name: str = "", mime_type: str | None = None) -> Media:
        """An image or a PDF is known by its content, and the rest by `mime_type` or `name`."""
        if not isinstance(content, bytes | bytearray | memoryview):
            raise UsageError(
                f"A file's content is bytes, not {type(content).__name__}. "
                "Encode text first, or give a path to Media.from_file."
            )
        content, name = bytes(content), name.encode(errors="replace").decode()
        if len(content) > MAX_BYTES:
            what = repr(name) if name else "The content"
            raise UsageError(f"{what} is over {MAX_BYTES >> 20} MiB. Shrink it, or send a part.")
        kind = checked_type(content) or _other_type(content, name, mime_type)
        return cls(kind, base64.b64encode(content).decode(), name)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], mime_type: str | None = None) -> Media:
        try:
            for check in path_checks:
                check(path)
            with open(path, "rb") as file:
                return cls.from_bytes(file.read(MAX_BYTES + 1), Path(path).name, mime_type)
        except OSError as error:
            raise UsageError(f"{os.fspath(path)!r} cannot be read: {error.strerror}.") from error


def received_media(content: bytes, name: str, claimed: str) -> Media:
    """A file from a server whose work is done, so kept even if its type is missing or untrue."""
    found = MIME_TYPE.match(claimed.lower())
    kind = found[0] if found and found[0] not in SIGNATURES else UNKNOWN
    return Media.from_bytes(content, name[-256:], kind)


def checked_type(content: bytes) -> str | None:
    """The type of an image or a PDF."""
    return next((kind for kind, start in SIGNATURES.items() if re.match(start, content)), None)


def _other_type(content: bytes, name: str, given: str | None) -> str:
    by_name = _types_by_suffix().get(Path(name).suffix.lower(), UNKNOWN)
    claimed = given.partition(";")[0].strip().lower() if given else by_name
    if not MIME_TYPE.fullmatch(claimed):
        raise UsageError(f"{given!r:.80} is no media type. Give one such as 'text/csv'.")
    if claimed in SIGNATURES:
        raise UsageError(
            f"{repr(name) if name else 'The content'} is not the {claimed} that it claims to be. "
            "It may be damaged, or of another type. Convert it, or give its real mime_type."
        )
    for kind in claimed, by_name:
        if kind != UNKNOWN and kind not in SIGNATURES:
            return kind
    is_text = b"\0" not in content and content.decode(errors="ignore").encode() == content
    return "text/plain" if is_text else UNKNOWN


@cache
def _types_by_suffix() -> dict[str, str]:
    """Python's table and not the machine's, so that a file has the same type everywhere."""
    import mimetypes

    return mimetypes.MimeTypes().types_map[True] | _SUFFIXES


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
