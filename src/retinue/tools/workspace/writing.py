"""Writing a file, and changing part of one."""

from __future__ import annotations

import io
import re
import threading
import unicodedata
from array import array
from bisect import bisect_left
from pathlib import Path

from retinue._util.text import KEEP, UNDECODED, split_mark
from retinue.kernel import ToolError
from retinue.tools.workspace.root import Root, explained
from retinue.tools.workspace.text import NotText, known, undecoded

MAX_EDIT = 10_000_000  # Bytes. An edit holds the whole file in memory.

# Shared by all workspaces, since two may hold the same file.
_LOCKS = [threading.Lock() for _ in range(64)]


def _lock(real: Path) -> threading.Lock:
    return _LOCKS[hash(str(real).casefold()) % len(_LOCKS)]


def write(root: Root, path: str, content: str) -> str:
    real, data = root.resolve(path), content.encode()
    if path.endswith("/"):
        raise ToolError(f"{path} names a folder. Write a file in it, and the folder is made.")
    with explained("write", path), _lock(real):
        root.replace(real, data)
    return f"Wrote {len(data)} bytes to {root.name(real)}."


def edit(root: Root, path: str, old: str, new: str, *, replace_all: bool, encoding: str) -> str:
    real, old, new = root.resolve(path), _unified(old), _unified(new)
    if not old:
        raise ToolError("old_string is empty. Give the text to replace, or use fs_write.")
    if old == new:
        raise ToolError("old_string and new_string are the same, so there is nothing to change.")
    with explained("edit", path), _lock(real):
        with root.open(real) as file:
            mark, text, encoding = _decode(file.read(MAX_EDIT + 1), path, encoding)
        count = _count(text, old, path, replace_all)
        if len(text) + count * (len(new) - len(old)) > MAX_EDIT:
            raise ToolError(f"This edit would grow {path} past {MAX_EDIT // 10**6} MB.")
        if not new.isascii() and UNDECODED.search(text):
            raise ToolError(f"This edit would mix two encodings. {undecoded(path)}")
        try:
            data = _replace(text, old, new).encode(encoding, KEEP)
        except UnicodeEncodeError as error:
            raise ToolError(
                f"{path} is in {encoding}, which has no {error.object[error.start]!r}."
            ) from None
        root.replace(real, mark + data)
    return f"Replaced {count} {'match' if count == 1 else 'matches'} in {root.name(real)}."


def _decode(data: bytes, path: str, encoding: str) -> tuple[bytes, str, str]:
    """The mark, the text and the encoding, from which the same bytes can be made again."""
    if len(data) > MAX_EDIT:
        raise ToolError(
            f"{path} is over {MAX_EDIT // 10**6} MB, which is too large to edit. "
            "Change it with a command."
        )
    mark, encoding = split_mark(data, known(encoding))
    try:
        text = data[len(mark) :].decode(encoding, KEEP)
        faithful = mark + text.encode(encoding, KEEP) == data
    except UnicodeError:
        raise NotText(path, encoding) from None
    if "\0" in text:
        raise NotText(path, encoding)
    if not faithful:
        raise ToolError(f"Saving {path} as {encoding} would change bytes outside the edit.")
    return mark, text, encoding


def _count(text: str, old: str, path: str, replace_all: bool) -> int:
    text = _unified(text)
    first = text.find(old)
    if first < 0:
        hint = "Read the file, and copy the text exactly, with its indentation."
        if not old.isascii() and UNDECODED.search(text):
            hint = undecoded(path)
        elif unicodedata.normalize("NFD", old) in text:
            hint = "The file holds accents as separate characters. Match text that has none."
        raise ToolError(f"old_string is not in {path}. {hint}")
    if not replace_all and (second := text.find(old, first + 1)) >= 0:
        one, two = (text.count("\n", 0, place) + 1 for place in (first, second))
        raise ToolError(
            f"old_string is in {path} more than once, first at lines {one} and {two}. "
            "Add the text around the one that you mean, or set replace_all."
        )
    return text.count(old)


def _replace(text: str, old: str, new: str) -> str:
    """A newline in `old` matches any line end, and one in `new` becomes the commonest."""
    unified = _unified(text)
    # Where `unified` is one shorter than `text`, which maps a place in it back.
    pairs = array("i", (found.start() - n for n, found in enumerate(re.finditer("\r\n", text))))
    ends = {"\n": text.count("\n") - len(pairs), "\r\n": len(pairs)}
    ends["\r"] = text.count("\r") - len(pairs)
    new = new.replace("\n", max(ends, key=lambda end: ends[end]))
    result, copied, after = io.StringIO(newline=""), 0, 0
    while (start := unified.find(old, after)) >= 0:
        result.write(text[copied : start + bisect_left(pairs, start)] + new)
        after = start + len(old)
        copied = after + bisect_left(pairs, after)
    return result.getvalue() + text[copied:]


def _unified(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
