"""Reading, writing and editing a file, and what a session has seen of it."""

from __future__ import annotations

import hashlib
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO

from retinue.kernel import HIDDEN, State, ToolError
from retinue.tools.workspace.deadline import Deadline
from retinue.tools.workspace.root import RootFolder, explained
from retinue.tools.workspace.text import (
    KEEP,
    UNDECODED,
    NotText,
    decoded,
    legible,
    next_block,
    noted,
    split_mark,
)

MAX_WHOLE = 10_000_000  # Bytes of a file that may be edited, or hashed.
MISSING = ""  # The version of a file that does not exist.

# Shared by all workspaces, since two may hold the same file.
_LOCKS = [threading.Lock() for _ in range(64)]


class SeenVersion:
    """The version of a file that a session last saw, kept in the session's state.

    After the file has changed, `unread` is the line that the session must read on from before
    it may overwrite the file. Otherwise `unread` is 0.
    """

    def __init__(self, state: State, real: Path) -> None:
        self._state = state
        self._key = f"{HIDDEN}file:{_hash(os.fsencode(real))}"

    def unread(self, version: str) -> int:
        known, line = self._state.get(self._key, (version, 0))
        return int(line) if known == version else 1

    def note(self, version: str, unread: int = 0) -> None:
        if self._state.get(self._key) != [version, unread]:
            self._state[self._key] = [version, unread]

    def note_page(self, version: str, first: int, following: int) -> None:
        """The lines from `first` were read, up to `following`, which is 0 at the file's end."""
        unread = self.unread(version)
        if first <= unread:
            unread = following and max(following, unread)
        self.note(version, unread)


def read(
    root: RootFolder,
    state: State,
    path: str,
    deadline: Deadline,
    *,
    offset: int,
    limit: int | None,
    cap: int,
) -> str:
    """One page of a file, in the same memory whatever the file's size."""
    if min(offset, 1 if limit is None else limit) < 1:
        raise ToolError("offset and limit count from 1.")
    real = root.resolve(path)
    seen, version = SeenVersion(state, real), MISSING
    with explained("read", path):
        try:
            with root.open(real) as file:
                version = _version(file)  # Taken first, so that a change meanwhile counts as one.
                with decoded(file, path) as lines:
                    text, total = _from_line(lines, path, offset, cap, deadline)
        except (FileNotFoundError, NotText):  # No more than this can be learnt of the file.
            seen.note(version)
            raise
    page, following, cut = _page(text, offset, limit, cap)
    seen.note_page(version, offset, following)
    if offset > 1 and not text:
        raise ToolError(f"offset is {offset}, but {path} ends at line {total}.")
    undecoded = _undecoded(path) if UNDECODED.search(page) else ""
    return noted(legible(page), undecoded, cut if text else f"{path} is empty.")


def _from_line(
    file: TextIO, path: str, offset: int, cap: int, deadline: Deadline
) -> tuple[str, int]:
    """Over `cap` characters from line `offset`, or all. If there are none, the count of lines."""
    line, text, last = 1, "", "\n"
    while len(text) <= cap and (block := next_block(file, path)):
        if deadline.passed:
            raise ToolError(
                f"That place in {path} was not reached within {deadline.seconds:g} s. "
                "Read nearer to the start, or cut the part out with a command."
            )
        passed = min(offset - line, block.count("\n"))
        line, last = line + passed, block[-1]
        if line == offset:
            text += block.split("\n", passed)[-1]
    return text, line - (last == "\n")


def _page(text: str, offset: int, limit: int | None, cap: int) -> tuple[str, int, str]:
    """The whole lines that fit, or part of the first; the next line, or 0; and a note on a cut."""
    page = text[:cap]
    if limit is not None and page.count("\n") >= limit:
        page = page[: len(page) - len(page.split("\n", limit)[-1])]
    if page == text:
        return page, 0, ""
    if "\n" not in page:
        cut = f"Cut within line {offset}: search it with fs_grep, or print it with a command."
        return page, offset + 1, f"{cut} For any later lines, use offset={offset + 1}."
    following = offset + page.count("\n")
    cut = f"Cut after line {following - 1}. For the rest, use offset={following}."
    return page[: page.rindex("\n") + 1], following, cut


def write(root: RootFolder, state: State, path: str, content: str) -> str:
    real, data = root.resolve(path), content.encode()
    if path.endswith("/"):
        raise ToolError(f"{path} names a folder. Write a file in it, and the folder is made.")
    seen = SeenVersion(state, real)
    with explained("write", path), _lock(real), root.draft(real, data) as publish:
        with suppress(FileNotFoundError), root.open(real) as file:
            line = seen.unread(_version(file))
            file.seek(0)
            # After a crash, the file may hold what an earlier attempt at this call wrote.
            if line and file.read(len(data) + 1) != data:
                raise ToolError(
                    f"{path} has changed since you read it, so nothing was written. Read it again, "
                    f"from line {line} to its end, and keep the changes. Or use fs_edit."
                )
        seen.note(_version_of(data, publish()))
    return f"Wrote {len(data)} bytes to {root.name(real)}."


@dataclass
class FileEdit:
    """Replace the exact old_string, which must occur just once unless replace_all is set."""

    path: str
    old_string: str
    new_string: str
    replace_all: bool = False


def edit(root: RootFolder, state: State, edits: Sequence[FileEdit]) -> str:
    """Make `edits` in order. If one does not fit or cannot be saved, no file is changed."""
    places = [root.resolve(each.path) for each in edits]
    before: dict[Path, bytes] = {}
    after: dict[Path, bytes] = {}
    counts: Counter[Path] = Counter()
    with ExitStack() as stack:
        for lock in sorted(set(map(_lock, places)), key=id):  # One order, so that none deadlocks.
            stack.enter_context(lock)
        for number, (real, each) in enumerate(zip(places, edits, strict=True), 1):
            with _numbered(number, len(edits)), explained("edit", each.path):
                if real not in before:
                    with root.open(real) as file:
                        before[real] = after[real] = file.read(MAX_WHOLE + 1)
                after[real], count = _edited(after[real], each)
            counts[real] += count
        drafts = {}
        for real, data in after.items():
            number = places.index(real)
            with _numbered(number + 1, len(edits)), explained("edit", edits[number].path):
                drafts[real] = stack.enter_context(root.draft(real, data))
        report: list[str] = []
        for real, publish in drafts.items():
            name, count = root.name(real), counts[real]
            try:
                written = publish()
            except OSError as error:
                failure = f"Cannot edit {name}: {error.strerror}. No more was edited."
                raise ToolError("\n".join([*report, failure])) from None
            # An edit does not show the session what someone else has changed elsewhere in the file.
            if not (seen := SeenVersion(state, real)).unread(_hash(before[real])):
                seen.note(_version_of(after[real], written))
            report.append(f"Replaced {count} {'match' if count == 1 else 'matches'} in {name}.")
    return "\n".join(report)


@contextmanager
def _numbered(number: int, total: int) -> Iterator[None]:
    try:
        yield
    except ToolError as error:
        if total == 1:
            raise
        raise ToolError(f"Edit {number} of {total} failed, so none was made. {error}") from None


def _edited(data: bytes, edit: FileEdit) -> tuple[bytes, int]:
    """`data` after `edit`, and how many matches that replaced."""
    path, old, new = edit.path, _unified(edit.old_string), _unified(edit.new_string)
    if not old:
        raise ToolError("old_string is empty. Give the text to replace, or use fs_write.")
    if old == new:
        raise ToolError("old_string and new_string are the same, so there is nothing to change.")
    mark, encoding = split_mark(data)
    text = _decode(data, path)
    count = _count(_unified(text), old, path, edit.replace_all)
    if len(text) + count * (len(new) - len(old)) > MAX_WHOLE:
        raise ToolError(f"This edit would grow {path} past {MAX_WHOLE // 10**6} MB.")
    if not new.isascii() and UNDECODED.search(text):
        raise ToolError(f"This edit would mix two encodings. {_undecoded(path)}")
    return mark + _replace(text, old, new, path).encode(encoding, KEEP), count


def _decode(data: bytes, path: str) -> str:
    if len(data) > MAX_WHOLE:
        raise ToolError(
            f"{path} is over {MAX_WHOLE // 10**6} MB, which is too large to edit. "
            "Change it with a command."
        )
    mark, encoding = split_mark(data)
    try:
        text = data[len(mark) :].decode(encoding, KEEP if encoding == "utf-8" else "strict")
    except UnicodeError:
        raise NotText(path) from None
    if "\0" in text:
        raise NotText(path)
    return text


def _count(text: str, old: str, path: str, replace_all: bool) -> int:
    first = text.find(old)
    if first < 0:
        hint = "Read the file, and copy the text exactly, with its indentation."
        if not old.isascii() and UNDECODED.search(text):
            hint = _undecoded(path)
        raise ToolError(f"old_string is not in {path}. {hint}")
    if not replace_all and (second := text.find(old, first + 1)) >= 0:
        one, two = (text.count("\n", 0, place) + 1 for place in (first, second))
        raise ToolError(
            f"old_string is in {path} more than once, first at lines {one} and {two}. "
            "Add the text around the one that you mean, or set replace_all."
        )
    return text.count(old)


def _replace(text: str, old: str, new: str, path: str) -> str:
    """Replace `old`, with its newlines and those of `new` written as the file writes them."""
    wanted, pairs = _unified(text).replace(old, new), text.count("\r\n")
    counts = {"\n": text.count("\n") - pairs, "\r\n": pairs, "\r": text.count("\r") - pairs}
    for end in sorted(counts, key=lambda end: -counts[end]):
        result = text.replace(old.replace("\n", end), new.replace("\n", end))
        if _unified(result) == wanted:
            return result
    raise ToolError(f"{path} mixes kinds of line end where old_string is. Edit one line at a time.")


def _unified(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _undecoded(path: str) -> str:
    return f"Some bytes of {path} are not UTF-8, and read as \ufffd. A command can convert it."


def _version(file: BinaryIO) -> str:
    status = os.fstat(file.fileno())
    return _version_of(b"" if status.st_size > MAX_WHOLE else file.read(MAX_WHOLE), status)


def _version_of(data: bytes, status: os.stat_result) -> str:
    if status.st_size > MAX_WHOLE:  # Hashing it for every page would take too long.
        return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"
    return _hash(data)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _lock(real: Path) -> threading.Lock:
    return _LOCKS[hash(str(real).casefold()) % len(_LOCKS)]
