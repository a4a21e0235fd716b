"""MoE, linear attention, sliding windows and sharding, against transformers and manual counts."""

import json
import math
import random
import statistics

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import find_gpu
from batchscope.cost_model.step_time import AnalyticalStepTimeModel
from batchscope.model.loading.source import find_model_config
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.layers import DeltaNetConfig
from batchscope.model_config.parsing import BUILT_IN_CONFIGS, parse_model_config
from batchscope.model_config.workload import StepWorkload
from batchscope.utils.errors import SetupError
from support.checkpoints import make_model

BF16_FORMATS = ModelFormats.from_dtype("bfloat16")
MOE_CONFIG = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
DELTA_NET_CONFIG = {
    "num_hidden_layers": 4,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 6,
}
CONFIGS_BY_MODEL_TYPE = {
    "qwen3_moe": MOE_CONFIG | {"mlp_only_layers": [0]},
    "qwen3_5_text": DELTA_NET_CONFIG,
    "qwen3_5_moe_text": DELTA_NET_CONFIG | MOE_CONFIG | {"shared_expert_intermediate_size": 14},
}


def parse_with_sliding_window(built_in_name, sliding_window):
    overrides = {"model_type": "mistral", "sliding_window": sliding_window}
    return parse_model_config(BUILT_IN_CONFIGS[built_in_name] | overrides)


def get_tensor_shapes(layer):
    """The shapes, by name, of the weights that a LayerConfig describes."""
    shapes = {f"{norm.name}.weight": (norm.size,) for norm in layer.mixer.norms + layer.mlp.norms}
    if isinstance(layer.mixer, DeltaNetConfig):
        shapes |= layer.mixer.extra_tensor_shapes
    for linear in layer.linears:
        for name, out_features in linear.projections:
            for expert_index in range(linear.num_experts):
                shapes[f"{name.format(expert_index)}.weight"] = (out_features, linear.in_features)
    return shapes


# test_cost_model.py compares the first four with their published parameter counts.
@pytest.mark.parametrize("name", list(BUILT_IN_CONFIGS)[4:])
def test_built_in_parameter_count_matches_transformers(name):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**BUILT_IN_CONFIGS[name]))
    assert find_model_config(name).parameter_count == model.num_parameters()


@pytest.mark.parametrize("model_type", CONFIGS_BY_MODEL_TYPE)
def test_layer_configs_describe_every_tensor_in_the_checkpoint(tmp_path, model_type):
    make_model(model_type, **CONFIGS_BY_MODEL_TYPE[model_type]).save_pretrained(tmp_path)
    saved_shapes = {
        name.partition("layers.")[2]: tuple(tensor.shape)
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
        if "layers." in name
    }
    described_shapes = {
        f"{layer_index}.{name}": shape
        for layer_index, layer in enumerate(find_model_config(str(tmp_path)).layers)
        for name, shape in get_tensor_shapes(layer).items()
    }
    assert described_shapes == saved_shapes


def test_linear_attention_state_has_a_constant_size():
    cost_counter = StepCostCounter(find_model_config("qwen3.5-0.8b"), BF16_FORMATS)
    state_bytes = 18 * (16 * 128 * 128 * 4 + 3 * 6144 * 2)
    kv_bytes_per_token = 6 * 2 * 2 * 256 * 2
    assert cost_counter.kv_bytes_per_token == kv_bytes_per_token
    assert cost_counter.count_kv_bytes(1000) == state_bytes + 1000 * kv_bytes_per_token
    step_cost = cost_counter.compute_decode_cost(batch_size=5, num_computed_tokens=0)
    assert step_cost.attention.kv_bytes == 5 * 2 * (state_bytes + kv_bytes_per_token)


@pytest.mark.parametrize("batch_size", [1, 8, 64])
def test_step_reads_the_experts_that_a_uniform_router_selects(batch_size):
    rng = random.Random(0)
    active_expert_count = statistics.fmean(
        len({expert for _ in range(batch_size) for expert in rng.sample(range(128), 8)})
        for _ in range(200)
    )
    non_expert_weight_count = 2048 * (2 * 4096 + 2 * 512 + 128)
    weights_per_expert = 3 * 2048 * 768
    read_weight_count = 48 * (non_expert_weight_count + active_expert_count * weights_per_expert)
    weights_per_token = 48 * (non_expert_weight_count + 8 * weights_per_expert)

    cost_counter = StepCostCounter(find_model_config("qwen3-30b-a3b"), BF16_FORMATS)
    linear_cost = cost_counter.compute_decode_cost(batch_size, num_computed_tokens=0).linears
    assert linear_cost.weight_bytes == approx(2 * read_weight_count, rel=0.01)
    assert linear_cost.flops == 2 * batch_size * weights_per_token


def test_sliding_window_is_counted_per_sequence():
    rng = random.Random(0)
    window = 20
    cost_counter = StepCostCounter(parse_with_sliding_window("smollm2-135m", window), BF16_FORMATS)
    for _ in range(200):
        workload = StepWorkload()
        pair_count = 0
        kv_token_count = 0
        for _ in range(3):
            num_computed_tokens = rng.randint(0, 50)
            num_new_tokens = rng.randint(1, 40)
            workload.add_prefill_chunk(num_computed_tokens, num_new_tokens, window)
            key_ranges = [
                range(max(0, position + 1 - window), position + 1)
                for position in range(num_computed_tokens, num_computed_tokens + num_new_tokens)
            ]
            pair_count += sum(map(len, key_ranges))
            kv_token_count += len(set().union(*key_ranges)) + num_new_tokens  # read and written
        attention_cost = cost_counter.compute_attention_cost(workload)
        assert attention_cost.flops == pair_count * 30 * 4 * 576
        assert attention_cost.kv_bytes == kv_token_count * cost_counter.kv_bytes_per_token


def test_shared_prefix_is_counted_once_while_it_is_inside_the_sliding_window():
    h100 = find_gpu("h100-sxm")
    full_attention_model = AnalyticalStepTimeModel.from_gpu(find_model_config("llama-3.1-8b"), h100)
    sliding_window_model = AnalyticalStepTimeModel.from_gpu(
        parse_with_sliding_window("llama-3.1-8b", 1000), h100
    )

    def assert_same_cost(workload, full_attention_workload):
        expected_cost = full_attention_model.cost_counter(full_attention_workload)
        expected_time = full_attention_model.predict_seconds(full_attention_workload)
        assert sliding_window_model.cost_counter(workload) == expected_cost
        assert sliding_window_model.predict_seconds(workload) == approx(expected_time)

    inside_window = StepWorkload.from_decode_batch(8, num_computed_tokens=900, sliding_window=1000)
    inside_window.shared_context_tokens = 7 * 800
    assert_same_cost(inside_window, inside_window)

    past_window = StepWorkload.from_decode_batch(8, num_computed_tokens=5000, sliding_window=1000)
    past_window.shared_context_tokens = 7 * 3000
    assert_same_cost(past_window, StepWorkload.from_decode_batch(8, num_computed_tokens=999))


@pytest.mark.parametrize("name", ["llama-3.1-70b", "qwen3-235b-a22b", "qwen3.5-35b-a3b"])
def test_shards_sum_to_the_whole_model_except_for_replicated_kv_heads(name):
    model_config = find_model_config(name)
    model_counter = StepCostCounter(model_config, BF16_FORMATS)
    for tp_size in (2, 4, 8, 16):
        shard_counter = StepCostCounter(model_config.shard(tp_size), BF16_FORMATS)
        assert 1 <= tp_size * shard_counter.weight_bytes / model_counter.weight_bytes < 1.03
        kv_replica_count = math.ceil(tp_size / model_config.heads.num_kv_heads)
        expected_kv_bytes = kv_replica_count * model_counter.kv_bytes_per_token
        assert tp_size * shard_counter.kv_bytes_per_token == expected_kv_bytes
    with pytest.raises(SetupError, match=r"over 3 GPUs. Use --tp 1, 2, 4"):
        model_config.shard(3)


def test_fp8_halves_everything_except_the_vocab_tables():
    model_config = find_model_config("llama-3.1-70b")
    formats = model_config.resolve_formats("cuda", "bfloat16", weight_format="fp8", kv_format="fp8")
    cost_counter = StepCostCounter(model_config, formats)
    assert round(cost_counter.weight_bytes / 1e9, 1) == 72.7  # as Llama-3.1-70B-Instruct-FP8
    assert cost_counter.kv_bytes_per_token == 80 * 8 * 2 * 128


def test_nested_text_config_is_parsed_even_if_the_model_cannot_be_loaded():
    nested_config = AutoConfig.for_model("qwen3_5", text_config=BUILT_IN_CONFIGS["qwen3.5-0.8b"])
    hf_config = json.loads(nested_config.to_json_string())
    hf_config["quantization_config"] = {"quant_method": "fp8"}
    model_config = parse_model_config(hf_config, require_loadable=False)
    assert model_config.parameter_count == find_model_config("qwen3.5-0.8b").parameter_count
    assert model_config.checkpoint_format == "fp8"
    with pytest.raises(SetupError, match="nests its language model"):
        parse_model_config(hf_config | {"model_type": "llava"})
