"""llama.cpp, loaded once per process and model. Everything here blocks, and runs on `worker`."""

from __future__ import annotations

import atexit
import http.client
import json
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retinue._util.portal import Portal
from retinue.kernel import ModelError, ReplyCutOff
from retinue.models.local.task import BlockingTask, exiting

# A request can be stopped only between batches of its prompt.
BATCH_TOKENS = 64
# Prompts of earlier calls, so that agents that take turns do not read theirs again.
PROMPT_CACHE_MIB = 512

engines: dict[tuple[Path, int, int], Engine] = {}
worker = Portal("retinue-local")


@dataclass(frozen=True)
class Completion:
    text: str
    cut_short: bool
    output_tokens: int
    cached_tokens: int


class Engine:
    """One loaded model, with room for one conversation at a time."""

    def __init__(self, path: Path, context: int, threads: int) -> None:
        self.compiles: dict[str, bool] = {}
        # llama.cpp always opens a loopback port. The key keeps other programs out.
        self._key = secrets.token_urlsafe()
        self._server = start_server(path, context, threads, self._key)
        # The context may be less than was asked for: no more than the model was trained on.
        self.context: int = self._ask("/props")["default_generation_settings"]["n_ctx"]

    def tokenize(self, text: str, *, special: bool = False, first: bool = False) -> list[int]:
        """Only `special` text can hold control tokens. The `first` gets the model's opener."""
        body = {"content": text, "parse_special": special, "add_special": first}
        return list(self._ask("/tokenize", body)["tokens"])

    def has_token(self, text: str) -> bool:
        return len(self.tokenize(text, special=True)) == 1

    def apply_template(self, messages: list[dict[str, str]]) -> str:
        body = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
        return str(self._ask("/apply-template", body)["prompt"])

    def complete(
        self,
        prompt: list[int],
        settings: dict[str, Any],
        task: BlockingTask,
        on_text: Callable[[str], object] | None = None,
    ) -> Completion:
        pieces: list[str] = []
        last: dict[str, Any] = {}
        failures: list[BaseException] = []

        def receive(chunk: dict[str, Any]) -> bool:
            # An exception cannot pass through llama.cpp. Returning True stops it.
            try:
                task.check()
                last.update(chunk)
                if "error" not in chunk and (text := chunk["choices"][0]["text"]):
                    pieces.append(text)
                    if on_text:
                        on_text(text)
            except BaseException as error:
                failures.append(error)
            return bool(failures)

        request = {**settings, "prompt": prompt, "stream": True, "return_progress": True}
        self._server.handle_completions(request, receive)
        if failures:
            raise failures[0]
        if "usage" not in last:
            raise (ReplyCutOff if pieces else ModelError)(f"llama.cpp gave up: {reason(last)}")
        finish = last["choices"][0]["finish_reason"]
        if finish not in ("stop", "length"):
            raise ReplyCutOff(f"llama.cpp stopped for an unknown reason: {finish}")
        return Completion(
            text="".join(pieces),
            cut_short=finish == "length",
            output_tokens=last["usage"]["completion_tokens"],
            cached_tokens=last["usage"]["prompt_tokens_details"]["cached_tokens"],
        )

    def close(self) -> None:
        del self._server

    def _ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        # The binding has no call for these routes. http.client, unlike others, never uses a proxy.
        address = self._server.listening_address.removeprefix("http://")
        data = json.dumps(body, ensure_ascii=False).encode(errors="replace") if body else None
        headers = {"Authorization": f"Bearer {self._key}"}
        connection = http.client.HTTPConnection(address)
        try:
            connection.request("POST" if body else "GET", path, data, headers)
            answer = json.load(connection.getresponse())
        finally:
            connection.close()
        if "error" in answer:
            raise ModelError(f"llama.cpp refused the conversation: {reason(answer)}", status=400)
        return answer


def reason(answer: dict[str, Any]) -> str:
    return str(answer.get("error", answer).get("message", "it stopped early"))


def load(path: Path, *, context: int, threads: int, task: BlockingTask) -> Engine:
    key = (path, context, threads)
    if key not in engines:
        task.progress("Loading the model")
        engines[key] = Engine(*key)
        task.progress("Loading the model", 1, 1)
    return engines[key]


def import_llama() -> Any:
    # OpenMP reads this as it loads. By default its threads spin for milliseconds at each of a
    # token's hundreds of barriers, and generation all but stops when a core is taken.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    import xllamacpp

    return xllamacpp


def start_server(path: Path, context: int, threads: int, key: str) -> Any:
    xllamacpp = import_llama()
    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.n_ctx = context
    params.n_parallel = 1
    params.n_batch = params.n_ubatch = BATCH_TOKENS
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    params.cache_ram_mib = PROMPT_CACHE_MIB
    # The weights are repacked as they load, so a memory map would hold them a second time.
    params.load_mode = xllamacpp.llama_load_mode.LLAMA_LOAD_MODE_NONE
    params.hostnames = ["127.0.0.1"]
    params.api_keys = [key]
    params.n_threads_http = 2
    params.ui = params.warmup = params.endpoint_slots = False
    params.verbosity = 3 if os.environ.get("RETINUE_LLAMA_LOG") else -1
    try:
        return xllamacpp.Server(params)
    except RuntimeError as error:
        raise ModelError(
            f"llama.cpp cannot load {path}. The file may be damaged or of a kind that it does not "
            "know, or memory may be short. Set RETINUE_LLAMA_LOG=1 to see its reason."
        ) from error


async def unload() -> None:
    while engines:
        engines.popitem()[1].close()


@atexit.register
def _shut_down() -> None:
    """A thread that is still inside llama.cpp when the interpreter ends would crash it."""
    exiting.set()
    if worker.started:
        worker.call(unload)
