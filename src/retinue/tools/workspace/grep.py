"""Searching the lines of files."""

from __future__ import annotations

import marshal
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from retinue.kernel import ToolError
from retinue.tools.workspace import matcher
from retinue.tools.workspace.deadline import Deadline
from retinue.tools.workspace.finding import SearchStopped, Walk
from retinue.tools.workspace.root import RootFolder, explained
from retinue.tools.workspace.text import BLOCK, KEEP, UNDECODED, decoded, next_block

MAX_LINE = 1_000_000  # Characters of one line that are searched.
EXCERPT = 300  # Characters of one line that are shown.
FOLD_TO_ASCII = "\u0130\u0131\u017f\u212a"  # With case ignored, these match i, s and k.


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
        self._needles = [b""]
        self._any_case = False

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
        needles, self._any_case = answer
        self._needles = [(n.lower() if self._any_case else n).encode() for n in needles]

    def lines(self, path: str) -> Iterator[str]:
        """Each matching line of a file, of the files in a folder, or of those that a glob names."""
        root = self.walk.root
        real = root.resolve(path)
        if real.exists() and not real.is_dir():
            yield from self._file(root.name(real), real)
            return
        any_file = False
        for name, file, folder in self.walk.matches(str(real / "**") if real.is_dir() else path):
            if folder:
                continue
            any_file = True
            try:
                yield from self._file(name, file)
            except ToolError:
                self.walk.miss("Not text, so not searched", name)
            except OSError:
                self.walk.miss("Could not be read", name)
        if not (any_file or real.is_dir()):
            raise ToolError(f"No file matches {path}. Give a file, a folder or a glob pattern.")

    def _file(self, name: str, real: Path) -> Iterator[str]:
        first = 1
        with self.walk.root.open(real) as raw:
            if os.fstat(raw.fileno()).st_size < MAX_LINE and self._has_nothing(raw.read()):
                return
            with decoded(raw, name) as file:
                for block in self._blocks(file, name):
                    places = self._places(block, name)
                    lines = block.split("\n") if places else []
                    for number, start in places:
                        yield f"{name}:{first + number}:{_excerpt(lines[number], start)}"
                    first += block.count("\n") + 1

    def _places(self, block: str, name: str) -> Any:
        """The number of each line that matches, with the column."""
        if self._has_nothing(block.encode(errors=KEEP)):
            return []
        if not block.isascii() and UNDECODED.search(block):
            self.walk.miss("Some bytes are not UTF-8, and match nothing, in", name)
        try:
            return self._ask(block)
        except (EOFError, BrokenPipeError):
            raise SearchStopped(
                f"The pattern took too long or too much memory on {name}. Simplify it: "
                "avoid a repeat within a repeat, such as (a+)+, and a leading .*"
            ) from None

    def _has_nothing(self, data: bytes) -> bool:
        """Whether `data` is clean UTF-8 that lacks what every match must hold."""
        if not data.isascii():
            try:
                text = data.decode()
            except UnicodeDecodeError:
                return False
            if self._any_case and any(letter in text for letter in FOLD_TO_ASCII):
                return False
        data = data.lower() if self._any_case else data
        return b"\0" not in data and not any(needle in data for needle in self._needles)

    def _blocks(self, file: TextIO, name: str) -> Iterator[str]:
        """Whole lines, many at a time, without the last one's end."""
        while block := next_block(file, name):
            self.walk.check()
            room = MAX_LINE - (len(block) - block.rfind("\n") - 1)
            rest = file.readline(room)
            yield (block + rest).removesuffix("\n")
            while len(rest) == room and not rest.endswith("\n"):
                self.walk.check()
                rest = file.readline(room := BLOCK)
                if rest.strip("\n"):
                    self.walk.miss(f"Lines were searched only to column {MAX_LINE} in", name)

    def _ask(self, text: str, flags: int = 0) -> Any:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(marshal.dumps((text, flags)))
        self.process.stdin.flush()
        return marshal.load(self.process.stdout)


def _excerpt(line: str, start: int) -> str:
    if len(line) <= EXCERPT:
        return line
    start = max(start - EXCERPT // 3, 0)
    return f"{line[start : start + EXCERPT]} [part of a long line, from column {start + 1}]"
