"""Turn a folder of safetensors into one GGUF file, with numpy alone and in little memory."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quantization
from numpy.typing import NDArray

from retinue.kernel import UsageError
from retinue.models.local.task import BlockingTask

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "smollm3": gguf.MODEL_ARCH.SMOLLM3}
DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Below this many weights, four bits cost a model too much and save little time.
SMALL_MODEL = 2_000_000_000
ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Tensor:
    name: str
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def rows(self, count: int) -> Iterator[NDArray[np.float32]]:
        """Read `count` rows at a time. A memory map would leave them all resident."""
        dtype, width = np.dtype(DTYPES[self.dtype]), self.shape[-1]
        height = math.prod(self.shape[:-1])
        with self.file.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, height, count):
                size = min(count, height - start)
                raw = np.frombuffer(file.read(size * width * dtype.itemsize), dtype)
                if self.dtype == "BF16":
                    raw = (raw.astype(np.uint32) << 16).view(np.float32)
                yield raw.astype(np.float32, copy=False).reshape(size, width)


def check_convertible(folder: Path, name: str) -> None:
    """Refuse a model by its small files alone, so that nobody fetches its weights in vain."""
    config = read_json(folder / "config.json")
    if config.get("model_type") not in ARCHITECTURES:
        problem = f"its architecture is {config.get('model_type')!r}"
    elif config.get("rope_scaling") or rope(config).get("rope_type", "default") != "default":
        problem = "it scales its positions"
    elif word_splitter(read_json(folder / "tokenizer.json")) is None:
        problem = "its tokenizer is of another kind"
    else:
        return
    raise UsageError(
        f"Cannot convert {name}: {problem}. Retinue converts the SmolLM2 and SmolLM3 families. "
        "For any other model, name a GGUF file or a repository that holds one."
    )


def convert(folder: Path, target: Path, *, name: str, task: BlockingTask) -> None:
    """Write the model in `folder` to `target`, which appears only when it is whole."""
    partial = target.with_suffix(".partial")
    try:
        check_convertible(folder, name)
        write(folder, partial, name, task)
        partial.replace(target)
    except (KeyError, ValueError, TypeError, FileNotFoundError) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(
            f"Cannot convert {name}: a file in {folder} is missing or damaged "
            f"({type(error).__name__}: {error}). Fetch the model again."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write(folder: Path, target: Path, name: str, task: BlockingTask) -> None:
    config = read_json(folder / "config.json")
    architecture = ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    tensors = [tensor for file in sorted(folder.glob("*.safetensors")) for tensor in index(file)]
    small = sum(math.prod(tensor.shape) for tensor in tensors) < SMALL_MODEL
    kinds = [quantization(tensor, small=small) for tensor in tensors]
    sizes = [stored_size(tensor, kind) for tensor, kind in zip(tensors, kinds, strict=True)]

    with closing(gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])) as writer:
        writer.add_name(name)
        describe_network(writer, config)
        describe_tokenizer(writer, folder, config["vocab_size"])
        for tensor, kind, size in zip(tensors, kinds, sizes, strict=True):
            known_as = names.get_name(tensor.name, try_suffixes=(".weight", ".bias"))
            if known_as is None:
                raise ValueError(f"unknown tensor {tensor.name}")
            writer.add_tensor_info(known_as, tensor.shape, np.dtype("f4"), size, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for done, (tensor, kind) in enumerate(zip(tensors, kinds, strict=True)):
            task.progress(f"Converting {name}", sum(sizes[:done]), sum(sizes))
            blocks = [gguf.quantize(rows, kind) for rows in reordered(tensor, config)]
            writer.write_tensor_data(np.concatenate(blocks))
    task.progress(f"Converting {name}", sum(sizes), sum(sizes))


def index(file: Path) -> Iterator[Tensor]:
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = 8 + int.from_bytes(stream.read(8), "little")
        if start > size:
            raise ValueError(f"{file.name} is not a safetensors file")
        header = json.loads(stream.read(start - 8))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        if start + end > size:
            raise ValueError(f"{file.name} is cut short")
        yield Tensor(name, file, start + begin, entry["dtype"], tuple(entry["shape"]))


def quantization(tensor: Tensor, *, small: bool) -> Quantization:
    if len(tensor.shape) == 1 or tensor.shape[-1] % 32:
        return Quantization.F32
    # Rounding harms these few tensors the most.
    delicate = any(part in tensor.name for part in ("embed_tokens", "lm_head", "v_proj", "k_proj"))
    return Quantization.Q8_0 if small or delicate else Quantization.Q4_0


def stored_size(tensor: Tensor, kind: Quantization) -> int:
    weights_in_block, bytes_in_block = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(tensor.shape) // weights_in_block * bytes_in_block


def reordered(tensor: Tensor, config: dict[str, Any]) -> Iterator[NDArray[np.float32]]:
    """The rows in llama.cpp's order: it rotates a head's neighbours, and not its two halves."""
    if not tensor.name.endswith(("q_proj.weight", "k_proj.weight")):
        yield from tensor.rows(ROWS_AT_ONCE)
        return
    for head in tensor.rows(head_size(config)):
        yield head.reshape(2, -1, head.shape[1]).swapaxes(0, 1).reshape(head.shape)


def describe_network(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads", config["num_attention_heads"]))
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_rope_dimension_count(head_size(config))
    writer.add_rope_freq_base(rope(config).get("rope_theta", 10_000.0))


def describe_tokenizer(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json")
    tokens = [f"[unused {number}]" for number in range(size)]
    kinds = [gguf.TokenType.UNUSED] * size
    for text, number in tokenizer["model"]["vocab"].items():
        tokens[number], kinds[number] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], kinds[added["id"]] = added["content"], kind
    merges = tokenizer["model"]["merges"]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(word_splitter(tokenizer) or "default")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokens.index(settings["eos_token"]))
    writer.add_bos_token_id(tokens.index(settings.get("bos_token") or settings["eos_token"]))
    writer.add_add_bos_token(False)
    if (template := folder / "chat_template.jinja").exists():
        writer.add_chat_template(template.read_text(encoding="utf-8"))
    elif "chat_template" in settings:
        writer.add_chat_template(settings["chat_template"])


def word_splitter(tokenizer: dict[str, Any]) -> str | None:
    """llama.cpp's name for the way this tokenizer cuts text into words, if we know it."""
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if [step["type"] for step in steps] == ["Digits", "ByteLevel"]:
        return "smollm"
    if steps and steps[0].get("pattern") == {"Regex": LLAMA_3_WORDS}:
        return "llama-bpe" if tokenizer["model"].get("ignore_merges") else "smaug-bpe"
    return None


def head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def rope(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("rope_parameters") or config


def read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))
