"""The workspace's folder. Every file that a tool touches is opened here, and lies inside."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from retinue._util.store_files import Identity, is_store_file
from retinue.kernel import ToolError
from retinue.tools.workspace.protected import SQLITE, database_of, in_use, is_env

# Each system lacks some of these. Without O_NONBLOCK, opening a FIFO would wait for a writer.
FLAGS = sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
DIRECTORY = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0) | FLAGS
HAS_DIR_FD = os.open in os.supports_dir_fd

# "other" is what needs a closer look: a link, a device, or any file beside a database in use.
Kind = Literal["folder", "file", "other"]


class RootFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.realpath(os.path.expanduser(path)))

    def resolve(self, path: str | Path) -> Path:
        """The real path of `path`, which is absolute or starts from the root."""
        if "\0" in str(path):
            raise ToolError("A path cannot hold a NUL character.")
        joined = self.path / path
        # On Windows, merely resolving a path on another machine's share connects to it.
        if joined.drive.lower() == self.path.drive.lower():
            real = Path(os.path.realpath(joined))
            # After a link that loops, `realpath` may leave later links as they are.
            if real.is_relative_to(self.path) and real == Path(os.path.realpath(real)):
                if (is_env(real.name) or is_env(joined.name)) and not real.is_dir():
                    raise ToolError(f"{path} is for keys, so these tools leave it alone.")
                return real
        raise ToolError(
            f"{path} leads outside the workspace. Give a path relative to the workspace, "
            "through no link that leaves it."
        )

    def name(self, real: Path) -> str:
        """`real` as a model should spell it."""
        return real.relative_to(self.path).as_posix()

    def entries(self, real: Path) -> list[tuple[str, Kind]]:
        """The names in a folder, in order."""
        with self.folder(real) as fd, os.scandir(real if fd is None else fd) as listing:
            entries = list(listing)
            has_database = any(entry.name.lower().endswith("-shm") for entry in entries)
            found: list[tuple[str, Kind]] = []
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    found.append((entry.name, "folder"))
                elif not is_env(entry.name):
                    is_plain = entry.is_file(follow_symlinks=False) and not has_database
                    found.append((entry.name, "file" if is_plain else "other"))
        return sorted(found)

    @contextmanager
    def open(self, real: Path) -> Iterator[BinaryIO]:
        """An ordinary file that is no store's, to read."""
        with self._beside(real) as (folder, name):
            self._check(real, os.lstat(name, dir_fd=folder))
            fd = os.open(name, os.O_RDONLY | FLAGS, dir_fd=folder)
        try:
            with open(fd, "rb", closefd=False) as file:
                yield file
        finally:
            # If a store has opened the file meanwhile, closing it would drop the store's locks.
            if not is_store_file(os.fstat(fd)):
                os.close(fd)

    @contextmanager
    def draft(self, real: Path, data: bytes) -> Iterator[Callable[[], os.stat_result]]:
        """Write `data` beside the file, and give a function that makes it the file's content."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._beside(real, create=True) as (fd, name):
            old = None
            with suppress(FileNotFoundError):
                self._check(real, old := os.lstat(name, dir_fd=fd))
            if is_store_file(real) or any(map(self._is_database, {real, database_of(real)})):
                raise self._database(real)
            # A rename asks only for the folder's permission, so it would get past the file's.
            if old and not (old.st_mode & 0o222 and os.access(name, os.W_OK, dir_fd=fd)):
                raise ToolError(f"{self.name(real)} is read-only.")
            draft = name.with_name(f".retinue-{os.urandom(8).hex()}.tmp")
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | FLAGS
            try:
                with open(os.open(draft, flags, 0o600 if old else 0o666, dir_fd=fd), "wb") as file:
                    file.write(data)
                    file.flush()
                    if old:
                        _inherit(file.fileno(), old)
                    os.fsync(file.fileno())
                    written = os.fstat(file.fileno())

                def publish() -> os.stat_result:
                    os.replace(draft, name, src_dir_fd=fd, dst_dir_fd=fd)
                    return written

                yield publish
            finally:
                with suppress(OSError):
                    os.unlink(draft, dir_fd=fd)

    def _is_database(self, real: Path) -> bool:
        """Whether the file is a SQLite database, as a store that is closed now would be."""
        if not real.is_file() or real.is_symlink():
            return False
        with self.open(real) as file:
            return file.read(len(SQLITE)) == SQLITE

    def _database(self, real: Path) -> ToolError:
        return ToolError(f"{self.name(real)} is part of a database, which these tools leave alone.")

    def _check(self, real: Path, status: os.stat_result) -> None:
        if stat.S_ISDIR(status.st_mode):
            raise ToolError(f"{self.name(real)} is a folder, not a file. fs_glob lists it.")
        if not stat.S_ISREG(status.st_mode):
            raise ToolError(
                f"{self.name(real)} is no ordinary file: it is a pipe, a socket, a device or a "
                "link that loops."
            )
        if is_store_file(status) or in_use(real):
            raise self._database(real)

    @contextmanager
    def _beside(self, real: Path, *, create: bool = False) -> Iterator[tuple[int | None, Path]]:
        """The `dir_fd` and the name by which to reach a file."""
        if real == self.path:
            raise ToolError("That is the workspace's folder, not a file. fs_glob lists it.")
        with self.folder(real.parent, create=create) as fd:
            yield fd, real if fd is None else Path(real.name)

    @contextmanager
    def folder(self, real: Path, *, create: bool = False) -> Iterator[int | None]:
        """A descriptor of the folder, where the system has them.

        A running command may put a link in a folder's place after `resolve` has looked. So this
        goes down one name at a time and follows no link.
        """
        if not HAS_DIR_FD:
            if create:
                real.mkdir(parents=True, exist_ok=True)
            yield None
            return
        fd = os.open(self.path, DIRECTORY)
        try:
            for name in real.relative_to(self.path).parts:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=fd)
                outer, fd = fd, os.open(name, DIRECTORY, dir_fd=fd)
                os.close(outer)
            yield fd
        finally:
            os.close(fd)


def read_small(
    folder: int | None, name: str, most: int, store_files: set[Identity]
) -> bytes | None:
    """All of a "file" entry, faster than `RootFolder.open`. None if that must judge the file."""
    status = os.lstat(name, dir_fd=folder)
    is_store = (status.st_dev, status.st_ino) in store_files
    if is_store or status.st_size > most or not stat.S_ISREG(status.st_mode):
        return None
    if not status.st_size:
        return b""
    data, fd = b"", os.open(name, os.O_RDONLY | FLAGS, dir_fd=folder)
    try:
        data = os.read(fd, status.st_size + 1)
    finally:
        # A store may be newer than `store_files`, and then closing would drop the store's locks.
        if (data and b"\0" not in data) or not is_store_file(os.fstat(fd)):
            os.close(fd)
    return data if len(data) == status.st_size else None


def _inherit(fd: int, old: os.stat_result) -> None:
    if sys.platform != "win32":  # A mode on Windows only says read-only, and this file is not.
        with suppress(OSError):  # Only root may give a file away.
            os.fchown(fd, old.st_uid, old.st_gid)
        os.fchmod(fd, old.st_mode & 0o777)


@contextmanager
def explained(verb: str, path: str) -> Iterator[None]:
    """Turn the system's errors into ones that name the path as the model gave it."""
    try:
        yield
    except FileNotFoundError:
        raise ToolError(f"{path} does not exist. fs_glob finds files by name.") from None
    except OSError as error:
        raise ToolError(f"Cannot {verb} {path}: {error.strerror or error}.") from None
