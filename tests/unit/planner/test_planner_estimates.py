"""The planner's step-time model, its fit to a profile, and its search for a replica count."""

import random

import msgspec
import pytest
from pytest import approx

from batchscope.cost_model.hardware import find_gpu
from batchscope.cost_model.roofline import compute_floor_by_bottleneck
from batchscope.cost_model.step_time import PUBLISHED_FIT, AnalyticalStepTimeModel
from batchscope.diagnostics import profiling, timing
from batchscope.model.loading.source import find_model_config
from batchscope.model_config.workload import StepWorkload
from batchscope.planner.sizing import find_min_satisfying

LLAMA_CONFIG = find_model_config("llama-3.1-8b")


@pytest.mark.parametrize("model", ["llama-3.1-70b", "qwen3-30b-a3b", "qwen3.5-35b-a3b"])
def test_no_prediction_is_below_the_roofline_floor(model):
    rng = random.Random(0)
    model_config = find_model_config(model)
    for _ in range(40):
        step_time_model = AnalyticalStepTimeModel.from_gpu(
            model_config,
            gpu=find_gpu(rng.choice(["h100-sxm", "b200", "a100-80gb", "l40s"])),
            weight_format=rng.choice(["bfloat16", "fp8", "int8", "int4"]),
            tp_size=rng.choice([1, 2, 8]),
        )
        workload = StepWorkload.from_decode_batch(
            batch_size=rng.randint(1, 500), num_computed_tokens=rng.randint(0, 9000)
        )
        if rng.random() < 0.5:
            workload.add_prefill_chunk(
                num_computed_tokens=rng.randint(0, 9000), num_new_tokens=rng.randint(1, 4000)
            )
        step_cost = step_time_model.cost_counter(workload)
        floors = compute_floor_by_bottleneck(step_cost, step_time_model.hardware)
        all_reduce_seconds = step_time_model.compute_all_reduce_seconds(workload.token_count)
        assert step_time_model.predict_seconds(workload) > sum(floors.values()) + all_reduce_seconds


def test_all_reduce_over_a_slow_link_cancels_the_tensor_parallel_speedup():
    def predict_prefill_seconds(gpu_name, tp_size):
        model = AnalyticalStepTimeModel.from_gpu(LLAMA_CONFIG, find_gpu(gpu_name), tp_size)
        return model.predict_seconds(StepWorkload().add_prefill_chunk(0, 2048))

    def compute_speedup(gpu_name):
        single_gpu_seconds = predict_prefill_seconds(gpu_name, tp_size=1)
        return single_gpu_seconds / predict_prefill_seconds(gpu_name, tp_size=4)

    assert compute_speedup("l40s") < 1.2
    assert 2 < compute_speedup("h100-sxm") < 4


def test_profile_fit_recovers_the_constants_despite_outliers():
    published_model = AnalyticalStepTimeModel.from_gpu(LLAMA_CONFIG, find_gpu("h100-sxm"))
    cost_counter = published_model.cost_counter
    hardware = published_model.hardware
    true_constants = msgspec.structs.replace(
        PUBLISHED_FIT.constants, bandwidth=0.5, flops=0.4, kv_bandwidth=0.3
    )
    true_model = AnalyticalStepTimeModel(cost_counter, hardware, true_constants)

    rng = random.Random(0)
    timings = []
    for index, step in enumerate(2 * profiling.STEPS_BY_DEVICE["cuda"]):
        batch_size, context_tokens, prompt_tokens, _ = step
        workload = StepWorkload.from_decode_batch(batch_size, context_tokens)
        workload.add_prefill_chunk(0, prompt_tokens)
        is_outlier = index % 11 == 0
        slowdown = 3 if is_outlier else rng.gauss(1, 0.02)
        timings.append(timing.StepTiming(workload, slowdown * true_model.predict_seconds(workload)))

    fitted_constants, _ = profiling.fit_step_time_constants(timings, cost_counter, hardware)
    fitted_model = AnalyticalStepTimeModel(cost_counter, hardware, fitted_constants)
    for workload in (
        StepWorkload.from_decode_batch(3, 9000),
        StepWorkload.from_decode_batch(100, 600).add_prefill_chunk(500, 700),
    ):
        expected_seconds = true_model.predict_seconds(workload)
        assert fitted_model.predict_seconds(workload) == approx(expected_seconds, rel=0.05)


def test_search_finds_the_min_satisfying_value_from_any_initial_value():
    rng = random.Random(0)
    for _ in range(2000):
        min_value, threshold, initial_value, max_value = (
            rng.randint(1, rng.choice([9, 400])) for _ in range(4)
        )
        result = find_min_satisfying(
            lambda value, threshold=threshold: value >= threshold,
            min_value,
            initial_value,
            max_value,
        )
        expected = max(min_value, threshold)
        if expected > max_value:
            assert result is None
        else:
            assert expected <= result <= min(max_value, 1.021 * expected)
