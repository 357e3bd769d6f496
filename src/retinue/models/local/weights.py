"""From a model's name or path to a GGUF file on this disk."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from filelock import FileLock, Timeout
from huggingface_hub.utils.tqdm import tqdm

from retinue.kernel import ModelError, UsageError, choices, get_logger
from retinue.models.local.convert import check_convertible, convert
from retinue.models.local.task import BlockingTask

logger = get_logger("retinue")

LISTING_TIMEOUT = 120
UNAVAILABLE = (401, 403, 404)
# A ready GGUF is a third of the download, and needs no converting.
READY_MADE = {"HuggingFaceTB/SmolLM3-3B": "ggml-org/SmolLM3-3B-GGUF"}
# The quantization that is fastest on a CPU comes first.
QUANTIZATIONS = ("q4_0", "q4_k_m", "q5_k_m", "q8_0")
DESCRIPTIONS = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(\w[\w.-]*\.gguf))?")


def locate(name: str, task: BlockingTask) -> Path:
    """Find, fetch or convert the model. A model that is in the cache needs no network."""
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return from_folder(path, task)
    if path.is_file():
        return checked(path)
    match = HUB_NAME.fullmatch(name)
    if not match or match[1].endswith(".gguf"):
        raise UsageError(
            f"There is no model at {name!r}. Give a GGUF file, a folder of safetensors, or a "
            "name on the Hugging Face hub, such as HuggingFaceTB/SmolLM2-1.7B-Instruct."
        )
    return cached(name.replace("/", "--"), lambda at: from_hub(match[1], match[2], at, task), task)


def cached(name: str, make: Callable[[Path], None], task: BlockingTask) -> Path:
    """The model `name` in the cache. If it is missing, one process calls `make` and others wait."""
    target = cache_folder() / name / "model.gguf"
    if target.exists():
        return target
    lock = FileLock(target.parent / "lock")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.2)
            except Timeout:
                task.progress("Waiting for another process that is fetching this model")
        if not target.exists():
            make(target)
        return target
    except OSError as error:
        raise ModelError(
            f"Cannot write the model to {target.parent}: {error.strerror or error}. Make sure that"
            " it is writable and has room, or set RETINUE_CACHE to a folder on another disk."
        ) from error
    finally:
        lock.release()


def cache_folder() -> Path:
    if chosen := os.environ.get("RETINUE_CACHE"):
        return Path(chosen).expanduser() / "models"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "retinue" / "models"


def checked(path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise UsageError(f"{path} is not a GGUF file. For safetensors, give their folder.")
    return path


def from_folder(folder: Path, task: BlockingTask) -> Path:
    if ready := best_gguf(path.name for path in folder.iterdir()):
        return checked(folder / ready)
    weights = sorted(folder.glob("*.safetensors"))
    if not weights:
        raise UsageError(f"{folder} holds no GGUF file and no safetensors. Give a model's folder.")
    # Weights that were trained further are another model.
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime) for file in weights]
    name = folder.resolve().name
    digest = hashlib.sha256(repr(stamps).encode()).hexdigest()[:12]

    def make(target: Path) -> None:
        logger.warning("Converting %s once, into %s", folder, target.parent)
        convert(folder, target, name=name, task=task)

    return cached(f"{name}-{digest}", make, task)


def from_hub(repository: str, filename: str | None, target: Path, task: BlockingTask) -> None:
    if repository in READY_MADE and not filename:
        try:
            return fetch_model(READY_MADE[repository], None, target, task)
        except ModelError as error:
            if error.status not in UNAVAILABLE:  # Some mirrors serve only safetensors.
                raise
    fetch_model(repository, filename, target, task)


def fetch_model(source: str, filename: str | None, target: Path, task: BlockingTask) -> None:
    # Files go beside the target and not to the hub's own cache, so that safetensors can be deleted
    # once they are converted.
    folder = target.parent / "download"
    files = list_files(source)
    if filename and filename not in files:
        raise UsageError(f"{source} has no {filename}. {choices(filename, ggufs(files))}")
    weights = [name for name in files if name.endswith(".safetensors")]
    if ready := filename or best_gguf(files):
        fetch_weights(source, [ready], folder, task)
        (folder / ready).replace(target)
    elif weights and {"config.json", "tokenizer.json"} <= files:
        for name in files.intersection(DESCRIPTIONS):
            download(source, name, folder, lambda size: task.check())
        check_convertible(folder, source)
        fetch_weights(source, weights, folder, task)
        convert(folder, target, name=source, task=task)
    else:
        raise ModelError(
            f"{source} holds neither a whole GGUF file nor safetensors with a config.json and a "
            "tokenizer.json. Name a repository that does."
        )
    shutil.rmtree(folder)


def list_files(repository: str) -> set[str]:
    """The files at the top of a repository."""
    with hub_errors(repository):
        files = hub.model_info(repository, timeout=LISTING_TIMEOUT).siblings or ()
    return {file.rfilename for file in files if Path(file.rfilename).name == file.rfilename}


def fetch_weights(repository: str, names: list[str], folder: Path, task: BlockingTask) -> None:
    with hub_errors(repository):
        files = {name: hub.get_hf_file_metadata(hub.hf_hub_url(repository, name)) for name in names}
    total, done = sum(file.size or 0 for file in files.values()), 0
    stage = f"Downloading {repository} ({tqdm.format_sizeof(total, 'B')})"
    # Only a warning reaches stderr where logging is not set up.
    logger.warning("%s once, into %s", stage, folder.parent)

    def report(size: int) -> None:
        task.progress(stage, done + size, total)

    for name, file in files.items():
        report(0)
        download(repository, name, folder, report)
        done += file.size or 0
        # The client checks only the size. A large file's tag is its SHA-256.
        with (folder / name).open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        if len(file.etag or "") == len(digest) and file.etag != digest:
            (folder / name).unlink()
            raise ModelError(f"{name} of {repository} arrived damaged. Run again to fetch it anew.")


def download(repository: str, name: str, folder: Path, report: Callable[[int], None]) -> None:
    furthest = 0  # The client may keep two bars for one file.

    class ReportingBar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.n += n or 0
            furthest = max(furthest, int(self.n))
            report(furthest)

    with hub_errors(repository):
        hub.hf_hub_download(repository, name, local_dir=folder, tqdm_class=ReportingBar)


@contextmanager
def hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's HTTP library, and so its errors, vary by version.
        if isinstance(error, OSError) and error.errno:
            raise  # The fault is the disk's.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in UNAVAILABLE:
            raise ModelError(
                f"The hub does not serve {repository} (HTTP {status}). Check the name, and set "
                "HF_TOKEN if the model is private or gated.",
                status=status,
            ) from error
        raise ModelError(
            f"Cannot download {repository} ({type(error).__name__}: {error}). Check the connection"
            " and run again. With no network, use local:PATH-TO-A-GGUF-FILE."
        ) from error


def ggufs(names: Iterable[str]) -> list[str]:
    """The names that hold a whole model, and not a part of one or its image projector."""
    partial = re.compile(r"mmproj|-\d{5}-of-\d{5}")
    return [name for name in names if name.endswith(".gguf") and not partial.search(name)]


def best_gguf(names: Iterable[str]) -> str | None:
    whole = sorted(ggufs(names))
    preferred = [name for kind in QUANTIZATIONS for name in whole if kind in name.lower()]
    return next(iter(preferred + whole), None)
