"""The model that `local` names. Its libraries are loaded when it is first asked."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from retinue._util.checks import check_count
from retinue.kernel import Model, ModelError, ModelRequest, ModelResponse, UsageError
from retinue.models.local.job import Job

if TYPE_CHECKING:
    from retinue.kernel import InvocationContext

DEFAULT = "HuggingFaceTB/SmolLM3-3B"
LIBRARIES = ("filelock", "gguf", "huggingface_hub", "numpy", "xllamacpp")
# Memory, not arithmetic, limits generation beyond this.
MOST_THREADS = 8


class LocalModel(Model):
    """A model that runs in this process. The first call fetches and loads it.

        LocalModel()
        LocalModel("models/qwen3-4b.gguf", context=16_384)

    `name_or_path` is a GGUF file, a folder of safetensors, or `OWNER/NAME` or
    `OWNER/NAME/FILE.gguf` on the Hugging Face hub. `context` is the most tokens in a prompt and
    its reply. Instances that agree in model, `context` and `threads` share one loaded copy, and
    their calls take turns.
    """

    vendor = "local"

    def __init__(
        self,
        name_or_path: str | os.PathLike[str] = DEFAULT,
        *,
        temperature: float = 0.0,
        max_tokens: int = 1024,
        context: int = 8192,
        threads: int | None = None,
    ) -> None:
        threads = default_threads() if threads is None else threads
        for name, value in (("max_tokens", max_tokens), ("context", context), ("threads", threads)):
            check_count(name, value)
        if not isinstance(temperature, int | float) or not temperature >= 0:
            raise UsageError(f"temperature is {temperature!r}. Give a number, 0 or more.")
        self._source = os.fspath(name_or_path)
        self._path: Path | None = None
        self._settings = {"temperature": temperature, "n_predict": max_tokens}
        self._context = context
        self._threads = threads
        self.name = "local" if self._source == DEFAULT else f"local:{self._source}"

    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        if shown := [media.label for message in request.messages for media in message.media]:
            raise ModelError(
                f"The local model reads only text, and was sent {shown[0]}. Use a hosted model."
            )
        return await Job(ctx.emit).run(lambda job: self._respond(request, job))

    def _respond(self, request: ModelRequest, job: Job) -> ModelResponse:
        if self._path is None:
            require_libraries()
        from retinue.models.local.decode import Decoder
        from retinue.models.local.engine import load
        from retinue.models.local.weights import locate

        self._path = self._path or locate(self._source, job).resolve()
        engine = load(self._path, context=self._context, threads=self._threads, job=job)
        with job.holding(engine.turn):
            return Decoder(engine, request, self._settings, job).respond()


def require_libraries() -> None:
    if missing := [name for name in LIBRARIES if find_spec(name) is None]:
        raise UsageError(
            f"The local model needs {', '.join(missing)}. "
            "In Retinue's checkout, run: pip install '.[local]'"
        )


def default_threads() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    # On a larger machine, half are usually hyperthreads or slow cores, which hold the rest back.
    return min(cores, max(4, cores // 2), MOST_THREADS)
