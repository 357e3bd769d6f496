"""Files by name, and a page of what a search found."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from retinue.kernel import ToolError
from retinue.tools.workspace.deadline import Deadline
from retinue.tools.workspace.root import Kind, RootFolder, explained
from retinue.tools.workspace.text import legible, noted

# `**` passes over these folders, unless the pattern names them.
SKIPPED = (".git", ".hg", ".svn", ".venv", "__pycache__", "node_modules")
MAX_ALTERNATIVES = 100

Pattern = tuple[str, ...]  # What is still to match, a name at a time.


class Match(NamedTuple):
    """`shown` is the path as a model spells it. Past any link, it is `name` in `parent`."""

    shown: str
    parent: Path
    name: str
    kind: Kind


class SearchStopped(Exception):
    """A search ended early. What it found until then still counts."""


class Walk:
    """A search of the workspace. `missed` holds what it could not look into, by the reason."""

    def __init__(self, root: RootFolder, deadline: Deadline) -> None:
        self.root = root
        self.deadline = deadline
        self.missed: dict[str, list[str]] = {}

    def miss(self, reason: str, name: str) -> None:
        names = self.missed.setdefault(reason, [])
        if name not in names and len(names) < 4:
            names.append(name)

    def check(self) -> None:
        if self.deadline.passed:
            raise SearchStopped(f"The search stopped after {self.deadline.seconds:g} s. Narrow it.")

    def matches(self, pattern: str) -> Iterator[Match]:
        base, rest = self._split(pattern)
        if not rest:
            return self._followed(base) if base.exists() else iter(())
        patterns = {tuple(each.split("/")) for each in _alternatives(rest)}
        return self._under(base, patterns)

    def page(self, lines: Iterable[str], skip: int, cap: int) -> str:
        """The `lines` after the first `skip` that fit in `cap`, and what is left out."""
        if skip < 0:
            raise ToolError("skip cannot be negative.")
        shown: list[str] = []
        rest = ""
        try:
            for line in itertools.islice(lines, skip, None):
                cap -= len(line) + 1
                if cap < 0 and shown:
                    rest = f"There are more. For the next, use skip={skip + len(shown)}."
                    break
                shown.append(legible(line))
        except SearchStopped as reason:
            found = ["Found until then:", *shown] if shown else []
            raise ToolError("\n".join([str(reason), *found])) from None
        notes = [
            f"{reason}: {', '.join(names[:3])}{' and more' if names[3:] else ''}."
            for reason, names in self.missed.items()
        ]
        nothing = "No more matches." if skip else "No matches."
        return noted("\n".join(shown) or nothing, *notes, rest)

    def _split(self, pattern: str) -> tuple[Path, str]:
        """The real path that `pattern` starts with, and the part with wildcards."""
        names = Path(pattern).parts
        fixed = 0
        # A name such as `[id]` is taken as it stands if there is one.
        while fixed < len(names) and (
            not re.search(r"[*?\[{]", names[fixed]) or self._exists(Path(*names[: fixed + 1]))
        ):
            fixed += 1
        if ".." in names[fixed:]:
            raise ToolError("A pattern cannot have .. after a wildcard.")
        return self.root.resolve(Path(*names[:fixed])), "/".join(names[fixed:])

    def _exists(self, path: Path) -> bool:
        return self.root.path.is_relative_to(path) or os.path.lexists(self.root.resolve(path))

    def _under(self, base: Path, patterns: set[Pattern]) -> Iterator[Match]:
        stack = [self._children(base, patterns)]
        while stack:
            for found in stack[-1]:
                if not isinstance(found, Match):
                    stack.append(self._children(*found))
                    break
                yield found
            else:
                stack.pop()

    def _children(
        self, folder: Path, patterns: set[Pattern]
    ) -> Iterator[Match | tuple[Path, set[Pattern]]]:
        """The matches in `folder`, and each subfolder with what is left to match there."""
        shown = self.root.name(folder)
        try:
            entries = self.root.entries(folder)
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError:
            self.miss("Could not be read", shown)
            return
        prefix = "" if shown == "." else f"{shown}/"
        for name, kind in entries:
            self.check()
            if kind == "folder":
                left = _advance(patterns, name, skipped=name in SKIPPED)
                if any(set(each) <= {"**"} for each in left):
                    yield Match(prefix + name, folder, name, kind)
                if any(left):
                    yield folder / name, left
            elif ("**",) in patterns or () in _advance(patterns, name):
                if kind == "file":
                    yield Match(prefix + name, folder, name, kind)
                else:
                    yield from self._followed(folder / name)

    def _followed(self, path: Path) -> Iterator[Match]:
        """`path` as a match, unless it is a link that leads outside or nowhere."""
        if os.path.exists(path):
            with suppress(ToolError):
                real = self.root.resolve(path)
                kind: Kind = "folder" if real.is_dir() else "other"
                yield Match(self.root.name(path), real.parent, real.name, kind)


def glob(root: RootFolder, pattern: str, deadline: Deadline, *, skip: int, cap: int) -> str:
    walk = Walk(root, deadline)
    with explained("list", pattern):
        names = (each.shown + "/" * (each.kind == "folder") for each in walk.matches(pattern))
        return walk.page(names, skip, cap)


def _advance(patterns: set[Pattern], name: str, *, skipped: bool = False) -> set[Pattern]:
    """What may be left of `patterns` once they have matched `name`."""
    left = set()
    for pattern in patterns:
        while pattern[:1] == ("**",):
            if not skipped:
                left.add(pattern)
                if len(pattern) == 1:
                    left.add(())
            pattern = pattern[1:]
        if pattern and (name == pattern[0] or fnmatchcase(name, pattern[0])):
            left.add(pattern[1:])
    return left


def _alternatives(pattern: str) -> list[str]:
    """`*.{c,h}` as `*.c` and `*.h`."""
    parts = re.split(r"\{([^{},]*,[^{}]*)\}", pattern)
    options = [part.split(",") if number % 2 else [part] for number, part in enumerate(parts)]
    if math.prod(map(len, options)) > MAX_ALTERNATIVES:
        raise ToolError(f"The braces give over {MAX_ALTERNATIVES} patterns. Use a wildcard.")
    return ["".join(chosen) for chosen in itertools.product(*options)]
