"""A model of random weights that is small enough to make in a test, and a hub that serves it."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from gguf.vocab import bytes_to_unicode

from retinue import Message, ModelRequest

CHATML = ["<|im_start|>", "<|im_end|>"]
WIDTH, LAYER = 64, "model.layers.0"


def make_model(folder, *, control=CHATML, template=None, **config):
    """Write a one-layer Llama whose tokens are bytes. The last `control` token ends a turn."""
    words = [*bytes_to_unicode().values(), "ĠĠ"]
    added = [
        {"id": len(words) + at, "content": text, "special": text in control}
        for at, text in enumerate([*control, "<think>", "</think>"])
    ]
    size = len(words) + len(added)
    files = {
        "config.json": {
            "model_type": "llama",
            "vocab_size": size,
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            **config,
        },
        "tokenizer.json": {
            "pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]},
            "model": {"vocab": {word: at for at, word in enumerate(words)}, "merges": [["Ġ", "Ġ"]]},
            "added_tokens": added,
        },
        "tokenizer_config.json": {"eos_token": control[-1]}
        | ({"chat_template": template} if template else {}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "model.safetensors").write_bytes(safetensors(weights(size)))
    return folder


def weights(vocabulary):
    random = np.random.default_rng(0)
    matrices = [f"self_attn.{part}_proj" for part in "qkvo"]
    matrices += [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    norms = ["model.norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm"]
    embedding = random.normal(0, 0.01, (vocabulary, WIDTH))
    # Only printable ASCII, which comes first, is ever likely: unconstrained text never ends.
    embedding[94:] = 0
    return {
        "model.embed_tokens.weight": embedding,
        **{f"{LAYER}.{name}.weight": random.normal(0, 0.1, (WIDTH, WIDTH)) for name in matrices},
        **{f"{name}.weight": np.ones(WIDTH) for name in norms},
    }


def safetensors(tensors):
    header, body = {}, b""
    for name, values in tensors.items():
        data = (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        span = [len(body), len(body) + len(data)]
        header[name] = {"dtype": "BF16", "shape": values.shape, "data_offsets": span}
        body += data
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def question(text="Hello", **fields):
    return ModelRequest(messages=[Message("user", text)], **fields)


class Listener:
    """As much of a context as a model uses."""

    def __init__(self):
        self.events = []

    def emit(self, event):
        self.events.append(event)

    def texts(self, kind):
        return [event.text for event in self.events if event.kind == kind]


class Hub(ThreadingHTTPServer):
    """Serves `repositories`, and answers 403 for any other.

    Each entry of `faults` spoils one request for weights: "garble" changes the bytes, and a number
    is the status to answer with. `fetched` counts those requests.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.faults = []
        self.fetched = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, folder):
        self.repositories[name] = {path.name: path.read_bytes() for path in folder.iterdir()}


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/models")
        owner, name, *rest = (*path[1:].split("/"), "")
        files = self.server.repositories.get(f"{owner}/{name}")
        if files is None:
            self.answer(403, b"")
        elif rest[0] != "resolve":
            listing = {"id": name, "siblings": [{"rfilename": file} for file in files]}
            self.answer(200, json.dumps(listing).encode())
        elif self.command == "HEAD" or rest[2].endswith(".json"):
            self.answer(200, files[rest[2]])
        else:
            self.server.fetched += 1
            fault = self.server.faults.pop(0) if self.server.faults else 200
            data = files[rest[2]]
            self.answer(*((200, data[::-1]) if fault == "garble" else (fault, data)))

    do_HEAD = do_GET

    def answer(self, status, data):
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *args):
        pass
