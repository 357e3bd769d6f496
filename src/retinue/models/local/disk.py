"""Where models are kept, and how several processes share that place."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from retinue.kernel import ModelError
from retinue.models.local.job import Job

ELSEWHERE = "or set RETINUE_CACHE to a folder on another disk."


def cache_folder() -> Path:
    if chosen := os.environ.get("RETINUE_CACHE"):
        return Path(chosen).expanduser() / "models"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "retinue" / "models"


@contextmanager
def claim(folder: Path, job: Job) -> Iterator[None]:
    """Be the only writer of `folder`. The system drops the claim of a process that dies."""
    lock = FileLock(folder / "lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.2)
            except Timeout:
                job.progress("Waiting for another process that is fetching this model")
        yield
    except OSError as error:
        raise ModelError(
            f"Cannot write the model to {folder}: {error.strerror or error}. "
            f"Make sure that it is writable and has room, {ELSEWHERE}"
        ) from error
    finally:
        lock.release()


def require_space(folder: Path, size: int, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        raise ModelError(
            f"{purpose} needs {readable(size)} in {folder}, and only {readable(free)} is free. "
            f"Make room, {ELSEWHERE}"
        )


def readable(size: int) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
