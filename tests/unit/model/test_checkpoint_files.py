"""Finding, validating and fingerprinting the files of a local checkpoint."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from batchscope.model.loading.checkpoint import SafetensorsCheckpoint
from batchscope.model.loading.dequantize import upcast_to_float32
from batchscope.model.loading.fingerprint import CheckpointFingerprint
from batchscope.model.loading.lora import LoraMergedWeights
from batchscope.model.loading.source import find_adapter, find_model, find_model_config
from batchscope.utils.errors import SetupError
from support.checkpoints import save_checkpoint, update_json_file

SHARD_GLOB = "model-*.safetensors"


def test_eos_token_ids_come_from_config_and_generation_config(tmp_path):
    update_json_file(save_checkpoint(tmp_path) / "generation_config.json", eos_token_id=[3, 5])
    assert find_model(str(tmp_path)).eos_token_ids == (3, 5, 257)


def test_checkpoint_directory_takes_precedence_over_a_built_in_config(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Qwen3-32B").symlink_to(tiny)
    source = find_model("Qwen3-32B")
    assert source.directory
    assert source.model_config == find_model_config("Qwen3-32B") == find_model_config(str(tiny))

    Path("smollm2-135m").mkdir()  # not a checkpoint: for example, a directory for results
    assert find_model("smollm2-135m").directory is None


def test_invalid_path_is_rejected_with_the_cause(tiny):
    with pytest.raises(SetupError, match=r"is a file\. Give the directory"):
        find_model(str(tiny / "model.safetensors"))
    with pytest.raises(SetupError, match="Unknown adapter"):
        find_adapter("./typo")


def test_unreadable_weights_file_is_not_reported_as_missing(tmp_path):
    (tmp_path / "model.safetensors").mkdir()
    with pytest.raises(SetupError, match="Is a directory"):
        SafetensorsCheckpoint(tmp_path)


@pytest.mark.parametrize("find", [find_model, find_model_config])
def test_gguf_is_rejected_by_name(tiny, tmp_path, find):
    gguf_path = tmp_path / "model-Q4_0.GGUF"
    gguf_path.write_bytes(b"GGUF\xff")
    for model in (tmp_path, gguf_path, "some/model-GGUF:Q4_K_M"):
        with pytest.raises(SetupError, match=r"GGUF.*--weights int4"):
            find(str(model))
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    assert find(str(tmp_path))


def test_invalid_adapter_config_value_is_rejected_by_name(tiny, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": "32"}')
    with pytest.raises(SetupError, match=r"bad value.*lora_alpha"):
        LoraMergedWeights(SafetensorsCheckpoint(tiny), tmp_path)


def test_every_fp8_value_upcasts_as_in_torch():
    fp8_values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    expected = fp8_values.float()
    is_number = ~expected.isnan()
    assert upcast_to_float32(fp8_values)[is_number].equal(expected[is_number])


def flip_one_bit(path):
    """Change the content and keep the timestamps, as `cp -p` and rsync can."""
    original_stat = path.stat()
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("file_glob", "modify_file", "is_unchanged"),
    [
        (SHARD_GLOB, Path.touch, True),
        (SHARD_GLOB, lambda path: path.with_name("other.safetensors").touch(), True),
        (SHARD_GLOB, flip_one_bit, False),
        (SHARD_GLOB, Path.unlink, False),
        (SHARD_GLOB, lambda path: path.with_name("model.safetensors").touch(), False),
        ("adapter_model.safetensors", flip_one_bit, False),
        ("adapter_config.json", lambda path: update_json_file(path, lora_alpha=1), False),
    ],
)
def test_fingerprint_detects_changed_weights(tmp_path, file_glob, modify_file, is_unchanged):
    save_checkpoint(tmp_path, max_shard_size="60KB")
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 12}')
    save_file({"lora_A.weight": torch.ones(4, 72)}, tmp_path / "adapter_model.safetensors")
    fingerprint = CheckpointFingerprint(
        model_directory=str(tmp_path), adapter_directory=str(tmp_path)
    )
    fingerprint.start_checksum_thread()
    fingerprint.checksum_thread.join()
    time.sleep(0.02)  # file timestamps have the resolution of the kernel's timer tick
    modify_file(next(tmp_path.glob(file_glob)))
    assert fingerprint.has_same_content() == is_unchanged
    assert fingerprint.has_same_file_stats() == is_unchanged
