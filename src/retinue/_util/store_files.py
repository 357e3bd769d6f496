"""The files that this process's SQLite stores use, which nothing but SQLite may open.

Closing any descriptor of a file drops every POSIX lock that the process has on it. Another process
then takes the database to be unused and deletes its write-ahead log, with the commits in it.
"""

from __future__ import annotations

import errno
import os
import weakref

from retinue.kernel import path_checks

SUFFIXES = ("", "-wal", "-shm", "-journal")

Identity = tuple[int, int]

_registered: set[weakref.ref[StoreFiles]] = set()


class StoreFiles:
    """The database at the real path `path` and its companions, registered while this lives."""

    def __init__(self, path: str) -> None:
        self.names = [path + suffix for suffix in SUFFIXES]
        self.opened: dict[str, Identity | None] = {}  # An open file may since have been renamed.
        _registered.add(weakref.ref(self, _registered.discard))


def store_paths() -> list[str]:
    """The real path of each store's database."""
    return [files.names[0] for ref in _registered.copy() if (files := ref())]


def store_identities() -> set[Identity]:
    """The device and inode of each file that a store has at this moment."""
    stores = [files for ref in _registered.copy() if (files := ref())]
    named = [identity(name) for files in stores for name in files.names]
    opened = [each for files in stores for each in list(files.opened.values())]
    return {each for each in (*named, *opened) if each}


def is_store_file(file: str | os.PathLike[str] | os.stat_result) -> bool:
    """Whether `file` is a store's, under any name or link. Ask before opening it.

    A path also counts if a store would make that file later. Nothing is opened.
    """
    if isinstance(file, os.stat_result):
        return (file.st_dev, file.st_ino) in store_identities()
    if not _registered:
        return False
    if existing := identity(file):
        return existing in store_identities()
    names = {(path + suffix).casefold() for path in store_paths() for suffix in SUFFIXES}
    return os.path.realpath(file).casefold() in names  # Some file systems ignore case.


def refuse_store_file(path: str | os.PathLike[str]) -> None:
    """Raise `OSError` for a store's file, as opening a forbidden file would."""
    if is_store_file(path):
        raise OSError(errno.EBUSY, "It belongs to a session store that is in use", os.fspath(path))


def identity(path: str | os.PathLike[str]) -> Identity | None:
    """The device and inode of the file at `path`, or None if there is none."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


path_checks.append(refuse_store_file)
