"""Searching the lines of files."""

from __future__ import annotations

import io
import marshal
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO

from retinue._util.store_files import store_identities
from retinue.kernel import ToolError
from retinue.tools.workspace import matcher
from retinue.tools.workspace.deadline import Deadline
from retinue.tools.workspace.finding import Match, SearchStopped, Walk
from retinue.tools.workspace.root import RootFolder, explained, read_small
from retinue.tools.workspace.text import BLOCK, KEEP, decoded, next_block

MAX_LINE = 1_000_000  # Characters of one line that are searched.
EXCERPT = 300  # Characters of one line that are shown.


def grep(
    root: RootFolder,
    pattern: str,
    path: str,
    deadline: Deadline,
    *,
    ignore_case: bool,
    skip: int,
    cap: int,
) -> str:
    walk, pipe = Walk(root, deadline), subprocess.PIPE
    command = [sys.executable, "-I", "-S", matcher.__file__]
    with (
        explained("search", path),
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process,
    ):
        search = LineSearch(walk, process)
        search.compile(pattern, re.IGNORECASE if ignore_case else re.NOFLAG)
        return walk.page(search.lines(path), skip, cap)


class LineSearch:
    def __init__(self, walk: Walk, process: subprocess.Popen[bytes]) -> None:
        self.walk = walk
        self.process = process
        self._plans: list[matcher.Plan] = []
        self._hits: list[int] = []  # For each plan, the lines that it has sent to be matched.
        self._store_files = store_identities()

    def compile(self, pattern: str, flags: re.RegexFlag) -> None:
        try:
            answer = self._ask(pattern, flags.value)
        except (EOFError, BrokenPipeError):
            raise ToolError("The process that matches ended before it took the pattern.") from None
        if isinstance(answer, str):
            raise ToolError(
                f"The pattern is no regular expression: {answer}. To find the text as it is, "
                "set literal."
            )
        self._plans, self._hits = answer, [0] * len(answer)

    def lines(self, path: str) -> Iterator[str]:
        """Each matching line of a file, of the files in a folder, or of those that a glob names."""
        root = self.walk.root
        real = root.resolve(path)
        if real.exists() and not real.is_dir():
            yield from self._file(root.name(real), real)
            return
        matches = self.walk.matches(str(real / "**") if real.is_dir() else path)
        parent = None
        files = (match for match in matches if match.kind != "folder")
        for parent, neighbours in groupby(files, attrgetter("parent")):
            try:
                with root.folder(parent) as fd:
                    yield from self._files(fd, neighbours)
            except OSError:
                self.walk.miss("Could not be read", root.name(parent))
        if not (parent or real.is_dir()):
            raise ToolError(f"No file matches {path}. Give a file, a folder or a glob pattern.")

    def _files(self, folder: int | None, files: Iterable[Match]) -> Iterator[str]:
        for shown, parent, name, kind in files:
            try:
                data = None
                if kind == "file":
                    place = str(parent / name) if folder is None else name
                    data = read_small(folder, place, MAX_LINE, self._store_files)
                if data is None:
                    yield from self._file(shown, parent / name)
                elif _is_plain(data):
                    yield from self._matching(data if data[-1:] == b"\n" else data + b"\n", shown)
                elif data:
                    yield from self._text(io.BytesIO(data), shown)
            except ToolError:
                self.walk.miss("Not text, so not searched", shown)
            except OSError:
                self.walk.miss("Could not be read", shown)

    def _file(self, name: str, real: Path) -> Iterator[str]:
        with self.walk.root.open(real) as file:
            yield from self._text(file, name)

    def _text(self, file: BinaryIO, name: str) -> Iterator[str]:
        first, before = 1, b""
        for data in self._blocks(file, name):
            first, before = first + before.count(b"\n"), data
            self.walk.check()
            yield from self._matching(data, name, first)

    def _blocks(self, file: BinaryIO, name: str) -> Iterator[bytes]:
        """Whole lines in UTF-8, many at a time, each ending in a newline."""
        start = 0
        while (data := file.read(BLOCK) + file.readline(BLOCK)).endswith(b"\n") and _is_plain(data):
            start += len(data)
            yield data
        with decoded(file, name, start) as text:
            while block := next_block(text, name):
                room = MAX_LINE - (len(block) - block.rfind("\n") - 1)
                block += (rest := text.readline(room))
                yield self._encoded(block if block.endswith("\n") else block + "\n", name)
                while len(rest) == room and not rest.endswith("\n"):
                    self.walk.check()
                    rest = text.readline(room := BLOCK)
                    if rest.strip("\n"):
                        self.walk.miss(f"Lines were searched only to column {MAX_LINE} in", name)

    def _encoded(self, block: str, name: str) -> bytes:
        try:
            return block.encode()
        except UnicodeEncodeError:
            self.walk.miss("Some bytes are not UTF-8, and match nothing, in", name)
            return block.encode(errors=KEEP)

    def _matching(self, data: bytes, name: str, first: int = 1) -> list[str]:
        """The matches among the lines of `data`, which begin with the line `first`."""
        spans = self._candidates(data) if self._plans else [(0, len(data) - 1)]
        if not spans:
            return []
        text = b"\n".join([data[start:end] for start, end in spans]).decode(errors=KEEP)
        try:
            places = self._ask(text)
        except (EOFError, BrokenPipeError):
            raise SearchStopped(
                f"The pattern took too long or too much memory on {name}. Simplify it: "
                "avoid a repeat within a repeat, such as (a+)+, and a leading .*"
            ) from None
        lines = text.split("\n") if places else []
        found, counted = [], 0
        for index, column in places:
            if self._plans:
                first += data.count(b"\n", counted, counted := spans[index][0])
            number = first if self._plans else first + index
            found.append(f"{name}:{number}:{_excerpt(lines[index], column)}")
        return found

    def _candidates(self, data: bytes) -> list[tuple[int, int]]:
        """The start and end of each line that has a needle, by the plan with the fewest so far."""
        chosen = self._hits.index(min(self._hits))
        table, needles = self._plans[chosen]
        spans, data = set(), data.translate(table) if table else data
        for needle in needles:
            start = len(data)
            while (at := data.rfind(needle, 0, start)) >= 0:  # Python searches faster backwards.
                start = data.rfind(b"\n", 0, at) + 1
                spans.add((start, data.find(b"\n", at)))
        self._hits[chosen] += len(spans)
        return sorted(spans)

    def _ask(self, text: str, flags: int = 0) -> Any:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(marshal.dumps((text, flags)))
        self.process.stdin.flush()
        return marshal.load(self.process.stdout)


def _is_plain(data: bytes) -> bool:
    """Whether `data` is text that decoding would leave as it is."""
    if not data or b"\0" in data or b"\r" in data:
        return False
    try:
        return data.isascii() or not data.decode().startswith("\ufeff")
    except UnicodeDecodeError:
        return False


def _excerpt(line: str, start: int) -> str:
    if len(line) <= EXCERPT:
        return line
    start = max(start - EXCERPT // 3, 0)
    return f"{line[start : start + EXCERPT]} [part of a long line, from column {start + 1}]"
