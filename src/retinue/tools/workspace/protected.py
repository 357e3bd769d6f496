"""The files that tools must not read or change.

`.env` holds keys, `.git` holds code that git runs, and a SQLite store holds the journal.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from retinue._util.store_files import SUFFIXES, store_identities, store_paths

SQLITE = b"SQLite format 3\0"
HEADER = 72  # Bytes of a database's header, up to the end of its application id.
APPLICATION_ID = b"Rtnu"
COMPANION = re.compile(r"(?i)(?<=[^/\\])-(wal|shm|journal)$")
HEADERS_AT_ONCE = 100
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


def database_of(path: Path) -> Path:
    """The database whose companion `path` would be, going by its name. Else `path` itself."""
    return Path(COMPANION.sub("", str(path)))


def in_use(path: Path) -> bool:
    """Whether `path` belongs to a database that some process has open. Nothing is opened."""
    return all(os.path.lexists(f"{database_of(path)}{suffix}") for suffix in ("-wal", "-shm"))


@dataclass
class ProtectedPaths:
    """What a search of a folder found. A `closed` folder could not be searched."""

    env: set[Path] = field(default_factory=set)
    git: set[Path] = field(default_factory=set)
    closed: list[Path] = field(default_factory=list)
    files: list[str] = field(default_factory=list)


def protected_in(root: Path) -> ProtectedPaths:
    """The real paths under `root` that a command must not read, or must not change."""
    found = ProtectedPaths()
    walk = os.walk(root, onerror=lambda error: found.closed.append(Path(error.filename)))
    for folder, folders, files in walk:
        found.files += [f"{folder}/{name}" for name in files]
        for name in (*filter(is_env, files), *filter(is_git, (*folders, *files))):
            real = Path(os.path.realpath(os.path.join(folder, name)))
            if root in real.parents and real.exists():
                (found.git if is_git(name) else found.env).add(real)
    return found


def own_stores(root: Path) -> list[Path]:
    """This process's stores under `root`."""
    paths = map(Path, store_paths())
    return [path for path in paths if path.is_relative_to(root) and path.exists()]


def stores_among(files: list[str]) -> list[Path]:
    """Those of `files` that are any process's stores, or hard links to a file of this one's."""
    found, databases, own = [], [], store_identities()
    for file in files:
        with suppress(OSError):
            status = os.lstat(file)
            if (status.st_dev, status.st_ino) in own:
                found.append(Path(file))
            elif status.st_size and status.st_size % 512 == 0 and _is_plain(Path(file)):  # Pages.
                databases.append(Path(file))
    # Another process reads the headers, as this one may hold locks on the user's own database.
    head = [shutil.which("head", path=os.defpath) or "head", "-q", "-c", str(HEADER)]
    for start in range(0, len(databases), HEADERS_AT_ONCE):
        batch = databases[start : start + HEADERS_AT_ONCE]
        headers = subprocess.run([*head, *batch], capture_output=True).stdout
        for number, path in enumerate(batch):
            header = headers[number * HEADER : (number + 1) * HEADER]
            if header.startswith(SQLITE) and header.endswith(APPLICATION_ID):
                found.append(path)
    return found


def files_of(databases: list[Path]) -> set[Path]:
    """`databases` and their companions, as far as they exist."""
    paths = (Path(f"{database}{suffix}") for database in databases for suffix in SUFFIXES)
    return set(filter(_is_plain, paths))


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and os.access(path, os.R_OK)
