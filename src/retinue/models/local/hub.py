"""Files from the Hugging Face hub. Its own client starts a broken download anew; this resumes."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from retinue.kernel import ModelError
from retinue.models.local.job import Job

# Tries in a row that gain no byte, and the seconds between them.
ATTEMPTS = 3
PAUSE = 1.0
STALL_SECONDS = 120
CHUNK = 1 << 20


class Unavailable(ModelError):
    """The hub answered that it does not have, or will not give, a repository or file."""


@dataclass(frozen=True)
class RemoteFile:
    repository: str
    name: str
    size: int
    version: str
    sha256: str | None

    def partial(self, folder: Path) -> Path:
        # With the version in the name, bytes of two uploads are never joined.
        return folder / f"{self.name}.{self.version[:12]}.partial"

    def missing(self, folder: Path) -> int:
        """The bytes still to fetch."""
        for path in (folder / self.name, self.partial(folder)):
            if path.exists():
                return max(self.size - path.stat().st_size, 0)
        return self.size


def list_files(repository: str) -> list[RemoteFile]:
    """The files at the top of a repository."""
    # The client's own listing has no timeout, and tries a dead network for half a minute.
    url = f"{constants.ENDPOINT}/api/models/{repository}/tree/main"
    try:
        response = get_session().get(
            url, headers=build_hf_headers(), follow_redirects=True, timeout=STALL_SECONDS
        )
        response.raise_for_status()
        return [
            RemoteFile(repository, e["path"], e["size"], e["oid"], e.get("lfs", {}).get("oid"))
            for e in response.json()
            if e["type"] == "file" and Path(e["path"]).name == e["path"]
        ]
    except Exception as error:
        raise failure(repository, error) from error


def download(files: Sequence[RemoteFile], folder: Path, text: str, job: Job) -> None:
    """Put `files` in `folder`. Each takes its name only once it is whole and checked."""
    total, done = sum(file.size for file in files), 0

    def report(size: int) -> None:
        job.progress(text, done + size, total)

    for file in files:
        if not (folder / file.name).exists():
            fetch(file, folder, report, job)
            verify(file, file.partial(folder), job)
            file.partial(folder).replace(folder / file.name)
        done += file.size


def fetch(file: RemoteFile, folder: Path, report: Callable[[int], None], job: Job) -> None:
    failures = 0
    with file.partial(folder).open("ab") as output:
        while (start := output.tell()) < file.size:
            report(start)
            try:
                with closing(read_from(file, start)) as chunks:
                    for chunk in chunks:
                        output.write(chunk)
                        report(output.tell())
            except ModelError as error:
                failures = 1 if output.tell() > start else failures + 1
                if isinstance(error, Unavailable) or failures == ATTEMPTS:
                    raise
                job.stopped.wait(PAUSE)


def read_from(file: RemoteFile, start: int) -> Generator[bytes, None, None]:
    url = hf_hub_url(file.repository, file.name)
    headers = {**build_hf_headers(), "Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    try:
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=STALL_SECONDS
        ) as response:
            response.raise_for_status()
            # A server that knows no ranges sends the whole file.
            position = start if response.status_code == 206 else 0
            for chunk in response.iter_bytes():
                yield chunk[max(start - position, 0) :]
                position += len(chunk)
        if position < file.size:
            raise EOFError(f"{file.name} ended early")
    except Exception as error:
        # The hub's client has changed its HTTP library, and so its errors, more than once.
        raise failure(file.repository, error) from error


def verify(file: RemoteFile, path: Path, job: Job) -> None:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while chunk := stream.read(CHUNK):
            digest.update(chunk)
            if file.size > 100 * CHUNK:
                job.progress(f"Checking {file.name}", stream.tell(), file.size)
    if path.stat().st_size != file.size or file.sha256 not in (None, digest.hexdigest()):
        path.unlink()
        raise ModelError(
            f"{file.name} of {file.repository} arrived damaged and was deleted. "
            "Run again to fetch it anew."
        )


def failure(repository: str, error: Exception) -> ModelError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return Unavailable(
            f"The hub does not serve {repository} (HTTP {status}). Check the name, and set "
            "HF_TOKEN if the model is private or gated.",
            status=status,
        )
    cause = f"HTTP {status}" if status else f"{type(error).__name__}: {error}"
    return ModelError(
        f"Cannot download {repository} ({cause}). Check the connection and run again: the "
        "download goes on where it stopped. With no network, use local:PATH-TO-A-GGUF-FILE.",
        status=status,
    )
