"""FLOP and byte counts against published numbers and torch's FLOP counter, the GPU datasheets, and
the step-time predictor."""

import random
import statistics
from array import array

import pytest
import torch
from pytest import approx
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from batchscope.backends.batch import ForwardBatch
from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import (
    GPU_CEILINGS,
    HardwareCeilings,
    find_datasheet_ceilings,
    find_gpu,
)
from batchscope.cost_model.online_step_time import OnlineStepTimeModel
from batchscope.cost_model.roofline import (
    Bottleneck,
    compute_floor_by_bottleneck,
    compute_rows_at_ridge,
)
from batchscope.model.loading.source import find_model_config
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.layers import LinearConfig
from batchscope.model_config.workload import StepWorkload
from batchscope.planner.ceilings import CeilingPlanner
from support.checkpoints import make_model
from support.engines import make_decoder

BF16_FORMATS = ModelFormats.from_dtype("bfloat16")
FLOAT32_FORMATS = ModelFormats.from_dtype("float32")
LLAMA_8B_COUNTER = StepCostCounter(find_model_config("llama-3.1-8b"), BF16_FORMATS)
H100 = GPU_CEILINGS["h100-sxm"]
USD_PER_HOUR = 3
ALTERNATING_LAYER_TYPES = ["sliding_attention", "full_attention"] * 2


def make_h100_planner(context_tokens, cost_counter=LLAMA_8B_COUNTER, **options):
    return CeilingPlanner(cost_counter, H100, context_tokens, USD_PER_HOUR, **options)


def compute_matmul_cost(out_features, in_features, row_count):
    linear = LinearConfig(projections=(("matrix", out_features),), in_features=in_features)
    return linear.compute_cost(row_count, BF16_FORMATS)


@pytest.mark.parametrize(
    ("name", "published_count"),
    [
        ("llama-3.1-8b", 8_030_261_248),
        ("llama-3.2-1b", 1_235_814_400),
        ("qwen2.5-1.5b", 1_543_714_304),
        ("smollm2-135m", 134_515_008),
    ],
)
def test_built_in_parameter_count_matches_the_published_count(name, published_count):
    assert find_model_config(name).parameter_count == published_count


def test_checkpoint_parameter_count_matches_transformers(tiny):
    expected = AutoModelForCausalLM.from_pretrained(tiny).num_parameters()
    assert find_model_config(str(tiny)).parameter_count == expected


def test_matmul_arithmetic_intensity_and_ridge_point():
    intensities = [
        round(compute_matmul_cost(14336, 4096, row_count).arithmetic_intensity, 1)
        for row_count in (1, 8, 64, 512, 4096)
    ]
    assert intensities == [1.0, 8.0, 62.7, 441.1, 1792.0]
    assert round(H100.ridge_point) == 295
    single_row_cost = compute_matmul_cost(14336, 4096, row_count=1)
    assert compute_rows_at_ridge(single_row_cost, H100.ridge_point) == approx(326, abs=1)
    assert compute_rows_at_ridge(single_row_cost, ridge_point=114) == approx(119, abs=1)
    assert compute_rows_at_ridge(compute_matmul_cost(64, 64, row_count=1), ridge_point=295) is None


def test_step_byte_counts():
    decode_workload = StepWorkload.from_decode_batch(batch_size=1, num_computed_tokens=0)
    weight_bytes = LLAMA_8B_COUNTER(decode_workload).total.weight_bytes
    assert round(weight_bytes / 1e9, 2) == 15.01
    assert LLAMA_8B_COUNTER.kv_bytes_per_token == 131_072
    assert weight_bytes / LLAMA_8B_COUNTER.kv_bytes_per_token == approx(114_500, rel=1e-3)
    prefill_workload = StepWorkload().add_prefill_chunk(num_computed_tokens=0, num_new_tokens=8)
    assert LLAMA_8B_COUNTER(prefill_workload).lm_head.total_bytes == 0


@pytest.mark.parametrize(
    ("context_tokens", "read_ms", "intensity"), [(0, 4.49, 64), (1024, 7.05, 42), (2048, 9.61, 32)]
)
def test_decode_step_at_batch_size_64(context_tokens, read_ms, intensity):
    cost = LLAMA_8B_COUNTER(StepWorkload.from_decode_batch(64, context_tokens)).total
    read_bytes = cost.weight_bytes + cost.kv_bytes
    assert round(1e3 * read_bytes / H100.bandwidth, 2) == read_ms
    assert round(cost.flops / read_bytes) == intensity
    step_ms = make_h100_planner(context_tokens).build_row(64).step_ms
    assert read_ms * 1.005 < step_ms < read_ms * 1.025


def test_planner_throughput_and_price():
    planner = make_h100_planner(context_tokens=1024)
    single_user_row = planner.build_row(1)
    assert round(single_user_row.weights_only_step_ms, 2) == 4.79
    assert round(single_user_row.weights_only_tokens_per_s) == 209
    batch_row = planner.build_row(64)
    assert round(batch_row.weights_only_tokens_per_s) == 13_350
    expected_usd = USD_PER_HOUR * 1e6 / 3600 / batch_row.tokens_per_s
    assert batch_row.usd_per_million_tokens == approx(expected_usd)


@pytest.mark.parametrize(
    ("user_count", "context_tokens", "bottleneck"),
    [
        (1, 0, Bottleneck.WEIGHT_READS),
        (64, 4096, Bottleneck.KV_READS),
        (999, 0, Bottleneck.COMPUTE),
        (64, 8192, Bottleneck.KV_CAPACITY),
    ],
)
def test_planner_bottleneck(user_count, context_tokens, bottleneck):
    assert make_h100_planner(context_tokens).build_row(user_count).limit == bottleneck


def test_planner_replica_count_for_a_tpot_target():
    planner = make_h100_planner(context_tokens=1024, target_tpot_ms=10)
    max_users = planner.find_max_users()
    assert planner.build_row(max_users).step_ms <= 10 < planner.build_row(max_users + 1).step_ms
    row = planner.build_row(10 * max_users + 1)
    assert row.replicas == 11
    assert row.usd_per_month == 11 * USD_PER_HOUR * 730
    assert make_h100_planner(context_tokens=1024, target_tpot_ms=1).build_row(1).replicas is None


def test_flop_count_matches_torch(tiny):
    decoder = make_decoder(tiny, "reference")
    model_config = decoder.backend.model_config
    block_table = array("i", range(4))
    chunks = [
        (array("i", [1] * num_new_tokens), num_computed_tokens, block_table)
        for num_computed_tokens, num_new_tokens in ((70, 1), (9, 1), (20, 30))
    ]
    with FlopCounterMode(display=False) as flop_counter:
        decoder(ForwardBatch.from_chunks(chunks, logit_indices=[0, 1]))
    workload = StepWorkload(decode_row_count=2, decode_context_tokens=71 + 10, logit_row_count=2)
    workload.add_prefill_chunk(num_computed_tokens=20, num_new_tokens=30)
    # The reference backend also computes the pairs that the causal mask discards.
    masked_pair_count = len(model_config.layers) * 30 * 29 // 2
    heads = model_config.heads
    masked_flops = 4 * heads.num_query_heads * heads.head_dim * masked_pair_count
    step_cost = StepCostCounter(model_config, FLOAT32_FORMATS)(workload)
    assert step_cost.total.flops == flop_counter.get_total_flops() - masked_flops


@pytest.mark.parametrize(
    "overrides",
    [
        {"model_type": "mistral"},
        {"model_type": "smollm3", "use_sliding_window": True, "pad_token_id": None},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "mistral", "layer_types": ALTERNATING_LAYER_TYPES},
        {"model_type": "qwen2", "max_window_layers": 1},
        {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
        {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 9},
        {"model_type": "qwen3", "use_sliding_window": True, "layer_types": ALTERNATING_LAYER_TYPES},
    ],
    ids=str,
)
@pytest.mark.parametrize("context_tokens", [9, 50])
def test_sliding_window_counts_match_the_transformers_cache(tmp_path, overrides, context_tokens):
    batch_size = 7
    model = make_model(**{"num_hidden_layers": 4, "sliding_window": 16} | overrides)
    model.config.save_pretrained(tmp_path)
    with torch.no_grad():
        cache_layers = model(torch.ones(1, context_tokens, dtype=torch.long)).past_key_values.layers
    bytes_per_token_per_layer = 2 * cache_layers[0].keys[:, :, 0].nbytes
    # Both token counts are summed over the batch and the layers.
    read_tokens = batch_size * sum(layer.keys.shape[2] + 1 for layer in cache_layers)
    written_tokens = batch_size * len(cache_layers)

    model_config = find_model_config(str(tmp_path))
    cost_counter = StepCostCounter(model_config, FLOAT32_FORMATS)
    memory_bytes = make_h100_planner(context_tokens, cost_counter).compute_memory_bytes(batch_size)
    assert memory_bytes - cost_counter.weight_bytes == read_tokens * bytes_per_token_per_layer
    attention_cost = cost_counter.compute_decode_cost(batch_size, context_tokens).attention
    assert attention_cost.kv_bytes == (read_tokens + written_tokens) * bytes_per_token_per_layer
    heads = model_config.heads
    assert attention_cost.flops == read_tokens * 4 * heads.num_query_heads * heads.head_dim


def test_attention_uses_its_own_compute_ceiling():
    model_config = find_model_config("smollm2-135m")
    formats = model_config.resolve_formats("cpu", "bfloat16", weight_format="int8")
    workload = StepWorkload().add_prefill_chunk(num_computed_tokens=0, num_new_tokens=4096)
    step_cost = StepCostCounter(model_config, formats)(workload)
    hardware = HardwareCeilings("mixed", flops=2e12, bandwidth=1e15, memory=0, attention_flops=1e12)
    expected_seconds = step_cost.linears.flops / 2e12 + step_cost.attention.flops / 1e12
    assert compute_floor_by_bottleneck(step_cost, hardware)[Bottleneck.COMPUTE] == expected_seconds


def test_datasheet_memory_and_flops_by_dtype():
    reported_mib = {
        "h100-sxm": 81559,
        "h100-pcie": 81559,
        "h200": 143771,
        "b200": 183359,
        "a100-80gb": 81920,
        "l40s": 46068,
        "l4": 23034,
        "rtx-4090": 24564,
        "t4": 15360,
    }
    datasheet_mib = {name: ceilings.memory / 2**20 for name, ceilings in GPU_CEILINGS.items()}
    assert datasheet_mib == approx(reported_mib, rel=5e-3)
    for gpu in map(find_gpu, GPU_CEILINGS):
        assert gpu.get_ceilings("float32").flops < 0.51 * gpu.get_ceilings("float16").flops
    assert find_datasheet_ceilings("NVIDIA H100 80GB HBM3", "float32").flops == 67e12
    assert find_datasheet_ceilings("Tesla T4").flops == 65e12


def test_datasheet_is_found_by_cuda_device_name():
    assert find_datasheet_ceilings("NVIDIA H100 80GB HBM3").name == "h100-sxm"
    assert find_datasheet_ceilings("NVIDIA L4").name == "l4"
    assert find_datasheet_ceilings("NVIDIA L40S").name == "l40s"
    assert find_datasheet_ceilings("NVIDIA L40") is None
    assert find_datasheet_ceilings("NVIDIA H200 NVL") is None


def test_predictor_converges_on_hardware_that_is_slower_than_its_ceilings():
    rng = random.Random(0)
    cost_counter = StepCostCounter(find_model_config("smollm2-135m"), BF16_FORMATS)
    hardware = HardwareCeilings("optimistic", flops=1e12, bandwidth=8e10, memory=0)
    predictor = OnlineStepTimeModel(cost_counter, hardware)
    relative_errors = []
    for _ in range(600):
        workload = StepWorkload.from_decode_batch(rng.randint(1, 64), rng.randint(64, 2048))
        if rng.random() < 0.2:
            workload.add_prefill_chunk(rng.randint(0, 1000), rng.randint(1, 200))
        step_cost = cost_counter(workload)
        true_seconds = 1e-3 + sum(max(op.flops / 7e11, op.total_bytes / 4e10) for op in step_cost)
        breakdown = predictor.predict_breakdown(workload)
        assert min(breakdown) >= 0
        relative_errors.append(abs(sum(breakdown) / true_seconds - 1))
        predictor.observe_step(workload, true_seconds * rng.gauss(1, 0.03))
    assert relative_errors[0] > 0.25
    assert statistics.median(relative_errors[100:]) < 0.03
