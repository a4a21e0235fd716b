"""Pre-quantized FP8 and int8 checkpoints, against compressed-tensors and transformers."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.nn.functional import max_pool2d
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from batchscope.model.loading import dequantize
from batchscope.model.loading.checkpoint import open_weights
from batchscope.model.loading.lora import LoraMergedWeights
from batchscope.model.loading.source import find_model, find_model_config
from batchscope.model_config.formats import INT4, INT8
from batchscope.utils.errors import SetupError
from support.checkpoints import (
    compute_model_logits,
    compute_reference_logits,
    make_model,
    save_checkpoint,
    update_json_file,
)
from support.compressed_tensors_configs import (
    ASYMMETRIC,
    DYNAMIC_PER_TOKEN,
    FP8,
    PER_BLOCK,
    PER_CHANNEL,
    PER_GROUP,
    STATIC_PER_TENSOR,
    make_config_group,
    make_quantization_config,
)
from support.engines import compute_all_logits, make_decoder
from support.model_checks import TOKEN_IDS, assert_logits_match, load_cpu_model, save_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# In the mixed-precision checkpoint, DOWN_PROJ is int8 with a scale per block, and UP_PROJ is packed
# and has zero points.
DOWN_PROJ = "model.layers.1.mlp.down_proj"
UP_PROJ = "model.layers.0.mlp.up_proj"


class CheckpointVariant(NamedTuple):
    quantization_config: dict
    model_overrides: dict  # keyword arguments for make_model
    max_shard_size: str


class CheckpointWithLogits(NamedTuple):
    directory: Path
    expected_logits: torch.Tensor


def make_variant(
    storage_format, *config_groups, model_overrides=None, max_shard_size="1GB", **keys
):
    quantization_config = make_quantization_config(storage_format, *config_groups, **keys)
    return CheckpointVariant(quantization_config, model_overrides or {}, max_shard_size)


CHECKPOINT_VARIANTS = {
    "FP8 per channel": make_variant(
        "float-quantized", make_config_group(FP8 | PER_CHANNEL, FP8 | DYNAMIC_PER_TOKEN)
    ),
    "FP8 weight-only, including the embedding": make_variant(
        "naive-quantized", make_config_group(FP8 | PER_CHANNEL, targets=["Linear", "Embedding"])
    ),
    "FP8 per tensor, with input and KV scales": make_variant(
        "float-quantized",
        make_config_group(FP8, FP8 | STATIC_PER_TENSOR),
        kv_cache_scheme=FP8 | STATIC_PER_TENSOR,
    ),
    "FP8 per block, tied": make_variant(
        "float-quantized",
        make_config_group(FP8 | PER_BLOCK, FP8 | DYNAMIC_PER_TOKEN),
        model_overrides={"tie_word_embeddings": True},
    ),
    "int8 with biases, sharded": make_variant(
        "int-quantized",
        make_config_group(PER_CHANNEL, STATIC_PER_TENSOR | ASYMMETRIC),
        model_overrides={"model_type": "qwen2"},
        max_shard_size="9KB",
    ),
    "int8 with zero points, including the LM head": make_variant(
        "int-quantized",
        make_config_group(PER_GROUP | ASYMMETRIC, DYNAMIC_PER_TOKEN),
        ignore=[r"re:.*0\.mlp\..*"],
    ),
    "packed": make_variant("pack-quantized", make_config_group(PER_GROUP | {"actorder": "weight"})),
    "packed with zero points, including the LM head": make_variant(
        "pack-quantized",
        make_config_group(PER_CHANNEL | ASYMMETRIC),
        model_overrides={"intermediate_size": 99},
        ignore=[],
    ),
    "mixed precision": make_variant(
        "mixed-precision",
        make_config_group(FP8 | PER_CHANNEL, FP8 | DYNAMIC_PER_TOKEN),
        make_config_group(PER_GROUP | ASYMMETRIC, targets=["re:.*(up|down)_proj$"]),
        make_config_group(PER_BLOCK, DYNAMIC_PER_TOKEN, targets=[DOWN_PROJ]),
    ),
}


def calibrate_module(module):
    """Set scales and zero points as llm-compressor would, from each block's minimum and maximum."""
    for name, parameter in module.named_parameters(recurse=False):
        if name.endswith("_scale"):
            parameter.data.fill_(0.1)
    scheme = getattr(module, "quantization_scheme", None)
    if scheme is None or scheme.weights is None:
        return
    weight = module.weight.data
    block_shape = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "group": (1, scheme.weights.group_size),
        "block": scheme.weights.block_structure,
    }[scheme.weights.strategy]
    block_min = -max_pool2d(-weight[None], block_shape, ceil_mode=True)[0]
    block_max = max_pool2d(weight[None], block_shape, ceil_mode=True)[0]
    scales, zero_points = calculate_qparams(block_min, block_max, scheme.weights)
    module.weight_scale.data.copy_(scales.view(module.weight_scale.shape))
    module.weight_zero_point.data.copy_(zero_points.view(module.weight_zero_point.shape))


def save_compressed_checkpoint(directory, variant):
    model = make_model(**variant.model_overrides)
    ct.apply_quantization_config(model, ct.QuantizationConfig(**variant.quantization_config))
    model.apply(calibrate_module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_checkpoint(directory, model=model, max_shard_size=variant.max_shard_size)
    compressor.update_config(directory)


def load_dequantized_model(directory):
    """The transformers model with dequantized weights, and without activation quantization."""
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    model.hf_quantizer.compressor.decompress_model(model)
    return model.apply(ct.disable_quantization)


def compute_dequantized_logits(directory):
    return compute_model_logits(load_dequantized_model(directory), TOKEN_IDS)


def update_tensors(directory, changes):
    """Add or replace tensors in the checkpoint. A value of None removes the tensor."""
    path = directory / "model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: value.clone() for name, value in tensors.items() if value is not None}, path)


def save_fp8_checkpoint(directory, block_shape, **model_overrides):
    """Returns the quantized tensors and their scales. transformers needs a GPU to quantize a whole
    model, so this quantizes one tensor at a time."""
    fp8_config = FineGrainedFP8Config(weight_block_size=block_shape)
    quantizer = Fp8Quantize(FineGrainedFP8HfQuantizer(fp8_config))
    save_checkpoint(directory, **model_overrides)
    fp8_tensors = {}
    for name, weight in load_file(directory / "model.safetensors").items():
        if name.endswith("proj.weight"):
            fp8_tensors |= quantizer.convert({name: [weight]})
    update_tensors(directory, fp8_tensors)
    update_json_file(directory / "config.json", quantization_config=fp8_config.to_dict())
    return fp8_tensors


@pytest.fixture(scope="module")
def mixed_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed")
    save_compressed_checkpoint(directory, CHECKPOINT_VARIANTS["mixed precision"])
    return CheckpointWithLogits(directory, compute_dequantized_logits(directory))


@pytest.fixture
def checkpoint_copy(mixed_checkpoint, tmp_path):
    """A copy of the mixed-precision checkpoint's directory that a test may modify."""
    return shutil.copytree(mixed_checkpoint.directory, tmp_path / "model")


@pytest.mark.parametrize("variant_name", CHECKPOINT_VARIANTS)
def test_compressed_tensors_checkpoint_matches_transformers(tmp_path, monkeypatch, variant_name):
    # With this size, dequantization chunks begin in the middle of quantization blocks.
    assert "cpu" in dequantize.CHUNK_ELEMENTS
    monkeypatch.setitem(dequantize.CHUNK_ELEMENTS, "cpu", 700)
    variant = CHECKPOINT_VARIANTS[variant_name]
    save_compressed_checkpoint(tmp_path, variant)
    expected = compute_dequantized_logits(tmp_path)
    unquantized_logits = compute_model_logits(make_model(**variant.model_overrides), TOKEN_IDS)
    assert not torch.allclose(expected, unquantized_logits, atol=1e-3)
    saved_section = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert saved_section["format"] == variant.quantization_config["format"]
    assert find_model_config(str(tmp_path)).is_quantized
    assert_logits_match(tmp_path, expected, "reference")


def test_fp8_blocks_match_transformers(tmp_path):
    fp8_tensors = save_fp8_checkpoint(
        tmp_path, block_shape=(12, 4), model_type="qwen3", head_dim=12, intermediate_size=96
    )
    assert fp8_tensors[f"{DOWN_PROJ}.weight_scale_inv"].shape == (6, 24)
    assert_logits_match(tmp_path, compute_reference_logits(tmp_path, TOKEN_IDS), "reference")


def test_fp8_blocks_that_do_not_divide_the_matrix(tmp_path):
    """transformers loads partial blocks only in the compressed-tensors format, so this test saves
    that format and renames the scales."""
    save_compressed_checkpoint(tmp_path, CHECKPOINT_VARIANTS["FP8 per block, tied"])
    expected = compute_dequantized_logits(tmp_path)
    weights_path = tmp_path / "model.safetensors"
    renamed_tensors = {
        name.replace("_scale", "_scale_inv"): tensor.clone()
        for name, tensor in load_file(weights_path).items()
    }
    save_file(renamed_tensors, weights_path)
    block_shape = PER_BLOCK["block_structure"]
    section = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block_shape}
    update_json_file(tmp_path / "config.json", quantization_config=section)
    assert_logits_match(tmp_path, expected, "reference")


def test_fp8_per_tensor_in_the_autofp8_layout(tmp_path):
    fp8_tensors = save_fp8_checkpoint(tmp_path, block_shape=None)
    expected = compute_reference_logits(tmp_path, TOKEN_IDS)
    changes = {}
    for name, tensor in fp8_tensors.items():
        if name.endswith("_inv"):
            changes[name] = None
            changes[name.removesuffix("_inv")] = tensor.view(())
            changes[name.replace("weight_scale_inv", "input_scale")] = torch.tensor(0.1)
    for name in ("k_scale", "v_scale", "kv_scale", "k_proj.output_scale"):
        changes[f"model.layers.0.self_attn.{name}"] = torch.tensor(0.1)
    update_tensors(tmp_path, changes)
    section = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    update_json_file(tmp_path / "config.json", quantization_config=section)
    assert_logits_match(tmp_path, expected, "reference")


@pytest.mark.parametrize("is_nested", [False, True])
def test_legacy_compression_config(mixed_checkpoint, checkpoint_copy, is_nested):
    config_path = checkpoint_copy / "config.json"
    section = json.loads(config_path.read_text())["quantization_config"]
    if is_nested:
        section = {"quantization_config": section}
    section["sparsity_config"] = {"format": "dense", "global_sparsity": 1.2}
    update_json_file(config_path, quantization_config=None, compression_config=section)
    zero_points = torch.zeros(5, 4, dtype=torch.int8)
    update_tensors(checkpoint_copy, {f"{DOWN_PROJ}.weight_zero_point": zero_points})
    assert_logits_match(checkpoint_copy, mixed_checkpoint.expected_logits, "reference")


def test_checkpoint_with_only_kv_cache_scales_loads_unquantized(tmp_path):
    variant = make_variant("dense", kv_cache_scheme=FP8 | STATIC_PER_TENSOR)
    save_compressed_checkpoint(tmp_path, variant)
    assert "model.layers.0.self_attn.k_scale" in load_file(tmp_path / "model.safetensors")
    assert not find_model_config(str(tmp_path)).is_quantized
    assert_logits_match(tmp_path, compute_model_logits(make_model(), TOKEN_IDS), "reference")


@pytest.mark.parametrize(
    ("weights_setting", "expected_format", "max_error"), [("auto", INT8, 0.06), ("int4", INT4, 0.5)]
)
def test_checkpoint_loads_as_int8_by_default_or_as_int4(
    mixed_checkpoint, weights_setting, expected_format, max_error
):
    directory, expected = mixed_checkpoint
    formats = find_model_config(str(directory)).resolve_formats("cpu", "float32", weights_setting)
    assert formats.weights == expected_format
    logits = compute_all_logits(make_decoder(directory, "reference", formats=formats), TOKEN_IDS)
    assert 1e-3 < (logits - expected).norm() / expected.norm() < max_error


def test_weights_are_dequantized_to_the_requested_dtype(mixed_checkpoint):
    source = find_model(str(mixed_checkpoint.directory))
    name = f"{DOWN_PROJ}.weight"
    float32_weight = open_weights(source, torch.float32).get_tensor(name, 72, 100)
    bfloat16_weight = open_weights(source, torch.bfloat16).get_tensor(name, 72, 100)
    torch.testing.assert_close(bfloat16_weight, float32_weight.bfloat16(), atol=0, rtol=0)


def test_adapter_is_merged_into_the_dequantized_weights(mixed_checkpoint, tmp_path):
    directory, base_logits = mixed_checkpoint
    save_adapter(tmp_path)
    peft_model = PeftModel.from_pretrained(load_dequantized_model(directory), tmp_path)
    expected = compute_model_logits(peft_model, TOKEN_IDS)
    assert not torch.allclose(expected, base_logits, atol=1e-2)
    merged_weights = LoraMergedWeights(open_weights(find_model(str(directory))), tmp_path)
    assert_logits_match(directory, expected, "reference", weights=merged_weights)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{DOWN_PROJ}.weight_scale", None, "down_proj.weight is quantized.*lacks a scale"),
        (f"{UP_PROJ}.weight_scale", None, "lacks the tensor .*up_proj.weight_scale"),
        (f"{UP_PROJ}.weight_zero_point", None, "lacks the tensor .*up_proj.weight_zero_point"),
        (f"{DOWN_PROJ}.weight_scale", torch.ones(4, 5), r"has shape \(4, 5\).*implies \(5, 4\)"),
        (f"{DOWN_PROJ}.weight_scale", torch.ones(1), "weight_scale has shape"),
        (f"{DOWN_PROJ}.weight_scale", torch.ones(5, 4, dtype=torch.uint8), "is torch.uint8"),
        (f"{DOWN_PROJ}.weight_scale", torch.full((5, 4), torch.nan), "NaN"),
        (f"{DOWN_PROJ}.weight", torch.ones(72, 100), "is torch.float32.*implies torch.int8"),
        (
            f"{UP_PROJ}.weight_packed",
            torch.ones(100, 9, dtype=torch.int32),
            "weight_packed has shape",
        ),
        (f"{UP_PROJ}.weight_g_idx", torch.arange(72), "weight_g_idx, which cannot be applied"),
        (f"{DOWN_PROJ}.weight_scale_inv", torch.ones(5, 4), "weight_scale_inv, which cannot be"),
        ("lm_head.weight_scale", torch.ones(258, 1), "lm_head.weight is torch.float32"),
    ],
)
def test_tensor_that_contradicts_the_config_is_rejected(checkpoint_copy, name, tensor, message):
    update_tensors(checkpoint_copy, {name: tensor})
    with pytest.raises(SetupError, match=message):
        make_decoder(checkpoint_copy, "reference")


def test_quantized_lm_head_with_tied_embeddings_is_rejected(tmp_path):
    variant = make_variant("pack-quantized", make_config_group(PER_CHANNEL), ignore=[])
    save_compressed_checkpoint(tmp_path, variant)
    update_json_file(tmp_path / "config.json", tie_word_embeddings=True)
    with pytest.raises(SetupError, match="Set tie_word_embeddings to false"):
        load_cpu_model(tmp_path)
