"""Reading a file up to a limit, and writing one whole or not at all."""

from __future__ import annotations

import errno
import os
import shutil
from pathlib import Path
from typing import BinaryIO

from retinue._util.store_files import refuse_store_file
from retinue._util.text import decode
from retinue.kernel import UsageError

MIB = 2**20


def read_text(source: str | os.PathLike[str] | BinaryIO, name: str, limit: int) -> str:
    """The text of a path or an open file, which an error calls `name`. `limit` is in bytes."""
    try:
        if isinstance(source, str | os.PathLike):
            refuse_store_file(source)
            with open(source, "rb") as file:
                return read_text(file, name, limit)
        data = bytearray(piece := source.read(MIB))  # One large read would reserve it all.
        while len(piece) == MIB and len(data) <= limit:
            data += (piece := source.read(MIB))
    except OSError as error:
        raise UsageError(
            f"Cannot read {name}: {error.strerror}. Check the path, and that you may read it."
        ) from error
    if len(data) > limit:
        raise too_large(name, limit)
    return decode(bytes(data), name)


def too_large(name: str, limit: int) -> UsageError:
    return UsageError(
        f"There is more in {name} than the limit of {limit // MIB} MiB. "
        "Check that it is the right input, or make it smaller."
    )


def write_atomically(path: str | os.PathLike[str], data: bytes, *, private: bool = False) -> None:
    """Make `data` the file's content, or raise `OSError` and leave the file as it was.

    A `private` file is for its owner alone. Any other keeps the permissions that it had.
    """
    refuse_store_file(path)
    if os.path.exists(path) and not os.path.isfile(path):  # A device or a pipe.
        Path(path).write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    # A rename asks only for the folder's permission, so it would get past the file's.
    if target.exists() and not target.stat().st_mode & 0o222:
        raise PermissionError(errno.EACCES, "The file is read-only", os.fspath(path))
    draft = target.with_name(f".retinue-{os.urandom(8).hex()}.tmp")
    mode = 0o600 if private else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if target.exists() and not private:
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
