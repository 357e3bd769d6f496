"""The files of SQLite stores, which the tools must leave alone, whichever process uses them."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from retinue._util.store_files import SUFFIXES, is_store_file, store_paths

SQLITE = b"SQLite format 3\0"
HEADER = 72  # Bytes of a database's header, up to the end of its application id.
APPLICATION_ID = b"Rtnu"
COMPANION = re.compile(r"(?i)(?<=[^/\\])-(wal|shm|journal)$")


def database_of(path: Path) -> Path:
    """The database whose companion `path` would be, going by its name. Else `path` itself."""
    return Path(COMPANION.sub("", str(path)))


def in_use(path: Path) -> bool:
    """Whether `path` belongs to a database that some process has open. Nothing is opened."""
    database = COMPANION.sub("", str(path))  # A search asks for each file, and a Path is slow.
    return all(os.path.lexists(f"{database}{suffix}") for suffix in ("-wal", "-shm"))


def own_stores(root: Path) -> list[Path]:
    """This process's stores anywhere under `root`."""
    return [
        path for path in map(Path, store_paths()) if path.is_relative_to(root) and path.exists()
    ]


def top_stores(root: Path) -> list[Path]:
    """Any process's stores directly in `root`, and hard links there to this process's."""
    found, databases = [], []
    for path in root.iterdir():
        with suppress(OSError):
            status = path.lstat()
            if status.st_nlink > 1 and is_store_file(status):
                found.append(path)
            elif _is_plain(path) and status.st_size and status.st_size % 512 == 0:  # Whole pages.
                databases.append(path)
    if databases and (head := shutil.which("head", path=os.defpath)):
        # Another process reads the headers, as this one may hold locks on the user's own database.
        command: list[str | Path] = [head, "-q", "-c", str(HEADER), *databases]
        headers = subprocess.run(command, capture_output=True).stdout
        for number, path in enumerate(databases):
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
