"""Finding, fetching and converting a model."""

import errno
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

from retinue import ModelError, UsageError
from retinue.models.local.model import DEFAULT
from retinue.models.local.task import Abandoned, BlockingTask
from retinue.models.local.weights import READY_MADE, best_gguf, locate
from tests.models.local_kit import LAYER, Hub, Listener, make_model, weights


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RETINUE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return make_model(tmp_path / "tiny")


@pytest.fixture(autouse=True)
def hub(folder, monkeypatch):
    with Hub() as hub:
        hub.publish("acme/tiny", folder)
        # Child processes read the variables, and this one has read them already.
        for name in ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_TELEMETRY"):
            monkeypatch.setenv(name, "1")
            monkeypatch.setattr(constants, name, True)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        yield hub
        hub.shutdown()


def find(name, listener=None):
    return locate(str(name), BlockingTask((listener or Listener()).emit))


def tensors(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def test_conversion_keeps_the_weights_and_interleaves_each_head(folder):
    converted, original = tensors(find(folder)), weights(261)
    query = original[f"{LAYER}.self_attn.q_proj.weight"]

    assert len(converted) == len(original)
    up = original[f"{LAYER}.mlp.up_proj.weight"]
    assert np.allclose(converted["blk.0.ffn_up.weight"], up, atol=0.005)
    rows = converted["blk.0.attn_q.weight"][[0, 1, 2, 32, 33]]
    assert np.allclose(rows, query[[0, 16, 1, 32, 48]], atol=0.005)


def test_a_large_model_gets_four_bits(folder, monkeypatch):
    monkeypatch.setattr("retinue.models.local.convert.SMALL_MODEL", 0)
    kinds = {t.name: t.tensor_type.name for t in gguf.GGUFReader(find(folder)).tensors}
    assert kinds["blk.0.ffn_up.weight"] == "Q4_0"
    assert kinds["token_embd.weight"] == "Q8_0"


def test_a_folder_is_converted_once_and_again_when_it_changes(folder):
    first, listener = find(folder), Listener()
    assert find(folder, listener) == first
    assert listener.events == []
    os.utime(folder / "model.safetensors", (0, 0))
    assert find(folder) != first


def test_a_download_says_its_size_shows_progress_and_leaves_only_the_model(hub, caplog):
    listener = Listener()
    path = find("acme/tiny", listener)

    assert "Downloading acme/tiny (92.3kB) once" in caplog.text
    for stage in ("Downloading acme/tiny (92.3kB)", "Converting acme/tiny"):
        first, *_, last = [event for event in listener.events if event.text == stage]
        assert (first.done, last.done) == (0, last.total)
    assert {file.name for file in path.parent.iterdir()} <= {"model.gguf", "lock"}
    hub.repositories.clear()
    assert find("acme/tiny") == path


def test_a_failed_download_is_made_again_in_the_next_run(hub):
    hub.faults = [410]
    with pytest.raises(ModelError, match=r"(?s)Cannot download acme/tiny.*run again"):
        find("acme/tiny")
    assert find("acme/tiny").exists()


def test_a_cancelled_download_stops(cache):
    def cancel(event):
        task.cancelled = True

    task = BlockingTask(cancel)
    with pytest.raises(Abandoned):
        locate("acme/tiny", task)
    assert not list(cache.rglob("*.safetensors"))


def test_a_damaged_download_is_not_kept(hub):
    hub.faults = ["garble"]
    with pytest.raises(ModelError, match="arrived damaged"):
        find("acme/tiny")
    assert find("acme/tiny").exists()
    assert hub.fetched == 2


def test_a_stopped_conversion_leaves_no_model_and_keeps_the_download(hub, cache):
    task = BlockingTask(lambda event: setattr(task, "cancelled", "Converting" in event.text))
    with pytest.raises(Abandoned):
        locate("acme/tiny", task)
    assert not [*cache.rglob("*.gguf"), *cache.rglob("*.partial")]
    assert find("acme/tiny").exists()
    assert hub.fetched == 1


def test_the_default_is_taken_ready_made(hub):
    hub.repositories[READY_MADE[DEFAULT]] = {"m-f16.gguf": b"GGUF 16", "m-Q4_K_M.gguf": b"GGUF 4"}
    assert find(DEFAULT).read_bytes() == b"GGUF 4"
    assert find(f"{READY_MADE[DEFAULT]}/m-f16.gguf").read_bytes() == b"GGUF 16"
    with pytest.raises(UsageError, match=r"Did you mean 'm-f16\.gguf'"):
        find(f"{READY_MADE[DEFAULT]}/m-f17.gguf")


def test_the_default_is_converted_where_the_ready_one_is_refused(hub, folder):
    hub.publish(DEFAULT, folder)
    assert "token_embd.weight" in tensors(find(DEFAULT))


def test_parts_and_projectors_are_not_taken_for_a_model():
    names = ["mmproj-q4_0.gguf", "m-q4_0-00001-of-00002.gguf", "README.md"]
    assert best_gguf(names) is None
    assert best_gguf([*names, "m-f16.gguf"]) == "m-f16.gguf"


def test_two_processes_fetch_once(hub):
    code = """
from retinue.models.local.task import BlockingTask
from retinue.models.local.weights import locate
print("ready", flush=True)
input()
print(locate("acme/tiny", BlockingTask(lambda event: None)))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as other:
        other.stdout.readline()
        print(file=other.stdin, flush=True)
        path = find("acme/tiny")
        assert other.communicate()[0].strip() == str(path)
    assert hub.fetched == 1


def test_a_disk_that_fills_up_is_reported(folder, cache, monkeypatch):
    def fail(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
    with pytest.raises(ModelError, match=r"No space left on device.*RETINUE_CACHE"):
        find(folder)
    assert not list(cache.rglob("model.*"))


def test_an_unknown_repository():
    with pytest.raises(ModelError, match=r"does not serve acme/nope \(HTTP 403\)"):
        find("acme/nope")


def test_an_unreachable_hub(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ModelError, match=r"Cannot download acme/tiny.*Check the connection"):
        find("acme/tiny")


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    hub.publish("acme/other", make_model(tmp_path / "other", model_type="mamba"))
    with pytest.raises(UsageError, match=r"architecture is 'mamba'.*name a GGUF"):
        find("acme/other")
    assert hub.fetched == 0


@pytest.mark.parametrize("name", ["", "smollm", "models/missing.gguf", "../up/there", "/no/such"])
def test_a_name_that_is_neither_a_path_nor_a_repository(name):
    with pytest.raises(UsageError, match="There is no model at"):
        find(name)


def test_paths_that_hold_no_model(folder):
    with pytest.raises(UsageError, match="not a GGUF file"):
        find(folder / "model.safetensors")
    with pytest.raises(UsageError, match="holds no GGUF file and no safetensors"):
        find(folder.parent)
    os.truncate(folder / "model.safetensors", 5000)
    with pytest.raises(UsageError, match="cut short"):
        find(folder)
