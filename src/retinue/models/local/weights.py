"""From a model's name or path to a GGUF file on this disk."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from retinue.kernel import UsageError, choices
from retinue.models.local import hub
from retinue.models.local.convert import check_convertible, convert
from retinue.models.local.disk import cache_folder, claim, readable, require_space
from retinue.models.local.job import Job

# A third of the download, and nothing to convert.
READY_MADE = {"HuggingFaceTB/SmolLM3-3B": "ggml-org/SmolLM3-3B-GGUF"}
# The fastest on a CPU first.
QUANTIZATIONS = ("q4_0", "q4_k_m", "q5_k_m", "q8_0")
DESCRIPTIONS = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(\w[\w.-]*\.gguf))?")


def locate(name: str, job: Job) -> Path:
    """Find, fetch or convert the model. Once it is in the cache, this needs no network."""
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return from_folder(path, job)
    if path.is_file():
        return checked(path)
    match = HUB_NAME.fullmatch(name)
    if not match or match[1].endswith(".gguf"):
        raise UsageError(
            f"There is no model at {name!r}. Give a GGUF file, a folder of safetensors, or a "
            "name on the Hugging Face hub, such as HuggingFaceTB/SmolLM2-1.7B-Instruct."
        )
    target = cache_folder() / name.replace("/", "--") / "model.gguf"
    if not target.exists():
        with claim(target.parent, job):
            if not target.exists():
                from_hub(match[1], match[2], target, job)
    return target


def checked(path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise UsageError(f"{path} is not a GGUF file. For safetensors, give their folder.")
    return path


def from_folder(folder: Path, job: Job) -> Path:
    if ready := best_gguf(path.name for path in folder.iterdir()):
        return checked(folder / ready)
    weights = sorted(folder.glob("*.safetensors"))
    if not weights:
        raise UsageError(f"{folder} holds no GGUF file and no safetensors. Give a model's folder.")
    # Weights that were trained further are another model.
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime) for file in weights]
    name = folder.resolve().name
    digest = hashlib.sha256(repr(stamps).encode()).hexdigest()[:12]
    target = cache_folder() / f"{name}-{digest}" / "model.gguf"
    if not target.exists():
        with claim(target.parent, job):
            if not target.exists():
                size = readable(sum(size for _, size, _ in stamps))
                job.announce(f"Converting {folder} ({size}) once, into {target.parent}")
                convert(folder, target, name=name, job=job)
    return target


def from_hub(repository: str, filename: str | None, target: Path, job: Job) -> None:
    downloads = target.parent / "download"
    downloads.mkdir(exist_ok=True)
    # A download of safetensors that has begun is not thrown away.
    if repository in READY_MADE and not filename and not (downloads / "config.json").exists():
        with suppress(hub.Unavailable):  # Some mirrors serve only safetensors.
            fetch_model(READY_MADE[repository], None, downloads, target, job)
    if not target.exists():
        fetch_model(repository, filename, downloads, target, job)
    shutil.rmtree(downloads)


def fetch_model(name: str, filename: str | None, downloads: Path, target: Path, job: Job) -> None:
    files = {file.name: file for file in hub.list_files(name)}
    if filename and filename not in files:
        raise UsageError(f"{name} has no {filename}. {choices(filename, ggufs(files))}")
    if ready := filename or best_gguf(files):
        fetch_weights([files[ready]], downloads, job)
        (downloads / ready).replace(target)
        return
    weights = [file for file in files.values() if file.name.endswith(".safetensors")]
    if not weights or not files.keys() >= {"config.json", "tokenizer.json"}:
        raise hub.Unavailable(
            f"{name} holds neither a whole GGUF file nor safetensors with a config.json and a "
            "tokenizer.json. Name a repository that does."
        )
    descriptions = [files[each] for each in DESCRIPTIONS if each in files]
    hub.download(descriptions, downloads, f"Reading the description of {name}", job)
    check_convertible(downloads, name)
    # The converted file stands beside the download for a moment, at up to half of its size.
    fetch_weights(weights, downloads, job, spare=sum(file.size for file in weights) // 2)
    convert(downloads, target, name=name, job=job)


def fetch_weights(
    files: Sequence[hub.RemoteFile], folder: Path, job: Job, *, spare: int = 0
) -> None:
    name, size = files[0].repository, sum(file.size for file in files)
    missing = sum(file.missing(folder) for file in files)
    require_space(folder, missing + spare, f"Fetching {name}")
    if missing:
        amount = readable(size) if missing == size else f"{readable(missing)} to go"
        job.announce(f"Downloading {name} ({amount}) once, into {folder.parent}")
    hub.download(files, folder, f"Downloading {name} ({readable(size)})", job)


def ggufs(names: Iterable[str]) -> list[str]:
    """The names that hold a whole model, and not a part of one or its eyes."""
    partial = re.compile(r"mmproj|-\d{5}-of-\d{5}")
    return [name for name in names if name.endswith(".gguf") and not partial.search(name)]


def best_gguf(names: Iterable[str]) -> str | None:
    whole = sorted(ggufs(names))
    preferred = [name for kind in QUANTIZATIONS for name in whole if kind in name.lower()]
    return next(iter(preferred + whole), None)
