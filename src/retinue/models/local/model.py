"""The model that `local` names. llama.cpp is imported when the model is first asked."""

from __future__ import annotations

import os
from pathlib import Path

from retinue._util.checks import check_count
from retinue._util.extras import needs_extra
from retinue._util.portal import Portal
from retinue.kernel import InvocationContext, Model, ModelRequest, ModelResponse, UsageError
from retinue.models.adapt import fitted
from retinue.models.local.task import BlockingTask

DEFAULT = "HuggingFaceTB/SmolLM3-3B"
# Memory, not arithmetic, limits generation beyond this many threads.
MOST_THREADS = 8

# A download must not hold up the models that are loaded.
_fetcher = Portal("retinue-download")


class LocalModel(Model):
    """A model that runs in this process. The first call fetches and loads it.

        LocalModel()
        LocalModel("models/qwen3-4b.gguf", context=16_384)

    `name_or_path` is a GGUF file, a folder of safetensors, or `OWNER/NAME` or
    `OWNER/NAME/FILE.gguf` on the Hugging Face hub. `context` is the most tokens in a prompt and
    its reply. Instances that agree in model, `context` and `threads` share one loaded copy.
    Calls to local models take turns.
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
        from retinue.models.local.decode import ReplyWriter
        from retinue.models.local.engine import load, worker

        request = fitted(request, takes="")
        task = BlockingTask(ctx.emit)
        path = self._path = self._path or await task.run(_fetcher, lambda: self._locate(task))

        def respond() -> ModelResponse:
            engine = load(path, context=self._context, threads=self._threads, task=task)
            return ReplyWriter(engine, request, self._settings, task).respond()

        return await task.run(worker, respond)

    def _locate(self, task: BlockingTask) -> Path:
        with needs_extra("local", "The local model"):
            from retinue.models.local.engine import import_llama
            from retinue.models.local.weights import locate

            import_llama()
        return locate(self._source, task).resolve()


def default_threads() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    # On a larger machine, half are usually hyperthreads or slow cores, which hold the rest back.
    return min(cores, max(4, cores // 2), MOST_THREADS)
