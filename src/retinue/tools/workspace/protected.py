"""Two kinds of file need protecting: `.env` holds keys, and `.git` holds code that git runs."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

SAMPLES = ("example", "sample", "template", "dist")
# This only decides when to ask. Unless a command was asked about, `.git` is mounted read-only.
WRITING_GIT = re.compile(
    r"(?<![.\w-])git\s+(?!(status|diff|log|show|blame|grep|ls-files|rev-parse)\s*(\s|$|[;|&)]))"
)


def is_env(name: str) -> bool:
    """Whether a file of this name holds keys, as `.env` and `.env.local` do."""
    name = name.casefold().rstrip(". ")  # Some file systems ignore these differences.
    return (name == ".env" or name.startswith(".env.")) and name.rpartition(".")[2] not in SAMPLES


def is_git(name: str) -> bool:
    return name.casefold().rstrip(". ") == ".git"


@dataclass
class ProtectedPaths:
    """What a search of a folder found. A `closed` folder could not be searched."""

    env: set[Path] = field(default_factory=set)
    git: set[Path] = field(default_factory=set)
    closed: list[Path] = field(default_factory=list)


def protected_in(root: Path) -> ProtectedPaths:
    """The real paths under `root` that a command must not read, or must not change."""
    found = ProtectedPaths()
    walk = os.walk(root, onerror=lambda error: found.closed.append(Path(error.filename)))
    for folder, folders, files in walk:
        for name in (*filter(is_env, files), *filter(is_git, (*folders, *files))):
            real = Path(os.path.realpath(os.path.join(folder, name)))
            if root in real.parents and real.exists():
                (found.git if is_git(name) else found.env).add(real)
    return found
