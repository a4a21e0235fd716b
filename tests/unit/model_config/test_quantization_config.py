"""Parsing of the `quantization_config` in config.json."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchscope.model_config.parsing import BUILT_IN_CONFIGS, parse_model_config
from batchscope.utils.errors import SetupError
from support.compressed_tensors_configs import (
    FP8,
    PER_BLOCK,
    PER_CHANNEL,
    PER_GROUP,
    make_config_group,
    make_quantization_config,
)

SMOLLM2_CONFIG = BUILT_IN_CONFIGS["smollm2-135m"]
INVALID_VALUES = [None, True, 0, -1, 1.5, "", "x", [], [0], [[]], {}, {"": 1}]


def make_section(weights, storage_format="pack-quantized", **extra_keys):
    """A compressed-tensors `quantization_config` with one config group."""
    return make_quantization_config(storage_format, make_config_group(weights), **extra_keys)


def parse_with_section(section, require_loadable=True):
    return parse_model_config(SMOLLM2_CONFIG | {"quantization_config": section}, require_loadable)


@pytest.mark.parametrize(
    ("section", "checkpoint_format", "is_loadable"),
    [
        ({"quant_method": "fp8"}, "fp8", True),
        (make_section(FP8, "float-quantized"), "fp8", True),
        (make_section({"type": "int"}, "int-quantized"), "int8", True),
        (make_section({"num_bits": 4, "group_size": 128}), "int4", False),
        ({"quant_method": "awq", "bits": 4}, "int4", False),
        ({"quant_method": "gptq", "bits": 8}, "int8", False),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "int4", False),
    ],
)
def test_checkpoint_format_is_detected(section, checkpoint_format, is_loadable):
    model_config = parse_with_section(section, require_loadable=False)
    assert model_config.checkpoint_format == checkpoint_format
    assert (model_config.get_rejection_reason(context_tokens=1) is None) == is_loadable


def test_bit_width_that_the_cost_model_lacks_is_rejected():
    with pytest.raises(SetupError, match="gptq"):
        parse_with_section({"quant_method": "gptq", "bits": 3}, require_loadable=False)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        *(({"quant_method": name}, name) for name in ("awq", "gptq", "mxfp4", "modelopt")),
        ({"load_in_4bit": True}, "bitsandbytes"),
        (make_section(PER_GROUP | {"num_bits": 4}), "4-bit int"),
        (make_section(FP8 | {"num_bits": 4}, "nvfp4-pack-quantized"), "nvfp4"),
        (make_section(FP8 | PER_GROUP, "mxfp8-quantized"), "mxfp8"),
        (make_section(PER_CHANNEL, "dense"), "format dense"),
        (make_section(PER_GROUP | {"strategy": "tensor_group"}), "tensor_group"),
        (make_section(PER_GROUP | {"actorder": "group"}), "activation order"),
        (make_section(PER_GROUP | {"actorder": True}), "activation order"),
        (make_section(PER_CHANNEL, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (make_section(PER_CHANNEL, transform_config={"config_groups": {"u": {}}}), "rotations"),
    ],
)
def test_unsupported_quantization_is_rejected_by_name(section, message):
    with pytest.raises(SetupError, match=f"{message}.*original checkpoint with .*--weights int4"):
        parse_with_section(section)


def test_mlx_is_rejected_by_name():
    section = {"group_size": 64, "bits": 8}
    with pytest.raises(SetupError, match="MLX"):
        parse_model_config(
            SMOLLM2_CONFIG | {"quantization": section, "quantization_config": section}
        )


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("fp8", "Expected `object`"),
        ({"bits": 4}, "no quant_method"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        (make_section({"strategy": "group"}), "group lacks a size"),
        (make_section({"strategy": "block", "block_structure": "0x4"}), "block lacks a size"),
        (make_section({"num_bits": "8"}), "num_bits"),
        (
            make_quantization_config("pack-quantized", make_config_group({}, targets=["re:("])),
            "missing",
        ),
    ],
)
def test_malformed_section_is_rejected_with_the_cause(section, message):
    with pytest.raises(SetupError, match=f"bad quantization_config.*{message}"):
        parse_with_section(section)


@settings(max_examples=150)
@given(data=st.data(), value=st.sampled_from(INVALID_VALUES))
def test_invalid_value_at_any_key_raises_only_setup_error(data, value):
    section = copy.deepcopy(make_section(PER_BLOCK | {"type": "int", "actorder": None}))
    parent = section
    key = data.draw(st.sampled_from(sorted(parent)))
    while isinstance(parent[key], dict) and data.draw(st.integers(0, 9)) > 0:
        parent = parent[key]
        key = data.draw(st.sampled_from(sorted(parent)))
    parent[key] = value
    try:
        assert parse_with_section(section).hidden_size == 576
    except SetupError as error:
        assert "quantiz" in str(error)
        assert "\n" not in str(error)
