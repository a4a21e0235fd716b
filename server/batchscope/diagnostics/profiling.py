"""Times a real engine's steps, and fits the planner's step-time model to the timings."""

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.fitting import fit_constants
from batchscope.cost_model.hardware import HardwareCeilings
from batchscope.cost_model.step_time import AnalyticalStepTimeModel, StepTimeConstants
from batchscope.diagnostics import timing
from batchscope.engine.factory import LoadedModel
from batchscope.model.loading.source import ModelSource
from batchscope.planner.profile import MachineProfile, get_model_dimensions
from batchscope.worker.model_runner import DeviceModelRunner


class ProfileStep(NamedTuple):
    """A step that decodes `decode_count` sequences and prefills a prompt of `prompt_tokens`."""

    decode_count: int
    context_tokens: int  # of each decoding sequence
    prompt_tokens: int = 0
    shared_prefix_tokens: int = 0  # the part of `context_tokens` that all sequences share


DECODE_STEPS = [
    *(
        ProfileStep(decode_count, context_tokens=256)
        for decode_count in (1, 2, 4, 8, 16, 32, 64, 128, 256)
    ),
    ProfileStep(decode_count=1, context_tokens=4096),
    ProfileStep(decode_count=4, context_tokens=2048),
    ProfileStep(decode_count=16, context_tokens=1024),
    ProfileStep(decode_count=48, context_tokens=768),
    ProfileStep(decode_count=24, context_tokens=1024, shared_prefix_tokens=896),
]
PREFILL_STEPS = [
    ProfileStep(decode_count=0, context_tokens=0, prompt_tokens=128),
    ProfileStep(decode_count=0, context_tokens=0, prompt_tokens=512),
    ProfileStep(decode_count=0, context_tokens=0, prompt_tokens=1536),
    ProfileStep(decode_count=2, context_tokens=256, prompt_tokens=24),
    ProfileStep(decode_count=8, context_tokens=512, prompt_tokens=64),
    ProfileStep(decode_count=16, context_tokens=256, prompt_tokens=160),
    ProfileStep(decode_count=48, context_tokens=256, prompt_tokens=256),
]
GPU_ONLY_STEPS = [
    ProfileStep(decode_count=128, context_tokens=2048),
    ProfileStep(decode_count=0, context_tokens=0, prompt_tokens=4096),
    ProfileStep(decode_count=64, context_tokens=1024, prompt_tokens=1024),
]
STEPS_BY_DEVICE = {
    "cpu": DECODE_STEPS + PREFILL_STEPS,
    "cuda": DECODE_STEPS + PREFILL_STEPS + GPU_ONLY_STEPS,
}
PASS_COUNT = 2  # separated in time, so that a brief load on the machine does not skew the profile
DECODE_STEPS_PER_PASS = 9
PREFILL_STEPS_PER_PASS = 3
PRIOR_CONSTANTS = StepTimeConstants(
    bandwidth=0.85,
    flops=0.8,
    overlap=3,
    kv_bandwidth=0.8,
    attention_flops=0.6,
    layer_seconds=10e-6,
    residual_passes=8,
    output_token_seconds=20e-6,
    prompt_seconds=100e-6,
    shared_reads=0.5,
)
PRIOR_STDDEVS = dict.fromkeys(
    ("bandwidth", "flops", "overlap", "kv_bandwidth", "attention_flops"), 1.0
)
PRIOR_STDDEVS |= dict.fromkeys(("layer_seconds", "output_token_seconds", "prompt_seconds"), 2.0)
PRIOR_STDDEVS |= dict.fromkeys(("residual_passes", "shared_reads"), 2.0)
NOISE_STDDEV = 0.08
# The next two are assumed, since no HTTP is timed here.
# The time to receive a request and to send its first token.
REQUEST_OVERHEAD_SECONDS = 0.004
# The CPU time to stream one token, which delays a CPU engine but not a GPU.
STREAMING_OVERHEAD_SECONDS = {"cpu": 20e-6, "cuda": 0}


def measure_profile(model: LoadedModel[DeviceModelRunner], source: ModelSource) -> MachineProfile:
    """Times the device's profile steps, clamped to the engine's limits, and fits a profile."""
    engine_info = model.engine_info
    max_tokens = max(0, engine_info.max_model_len - timing.RESERVED_TOKENS)
    unique_steps = dict.fromkeys(
        ProfileStep(
            decode_count=min(step.decode_count, engine_info.max_batch_size - 1),
            context_tokens=min(step.context_tokens, max_tokens),
            prompt_tokens=min(step.prompt_tokens, max_tokens),
            shared_prefix_tokens=min(step.shared_prefix_tokens, max_tokens),
        )
        for step in STEPS_BY_DEVICE[engine_info.device]
    )
    timings = []
    for _ in range(PASS_COUNT):
        for step in unique_steps:
            context_lengths = [step.context_tokens] * step.decode_count
            if not timing.can_fit_step(context_lengths, step.prompt_tokens, engine_info):
                continue
            step_count = PREFILL_STEPS_PER_PASS if step.prompt_tokens else DECODE_STEPS_PER_PASS
            timings.append(
                timing.time_steps(
                    model,
                    context_lengths,
                    step.prompt_tokens,
                    step.shared_prefix_tokens,
                    step_count,
                )
            )

    cost_counter = StepCostCounter(source.model_config, engine_info.formats)
    constants, fit_error_range = fit_step_time_constants(
        timings, cost_counter, engine_info.hardware
    )
    output_token_seconds = (
        constants.output_token_seconds + STREAMING_OVERHEAD_SECONDS[engine_info.device]
    )
    return MachineProfile(
        profile_format=1,
        model=source.name,
        model_dimensions=get_model_dimensions(source.model_config),
        device=engine_info.device,  # type: ignore[arg-type]
        dtype=engine_info.dtype,  # type: ignore[arg-type]
        weights=engine_info.formats.weights.name,  # type: ignore[arg-type]
        kv_format=engine_info.formats.kv.name,  # type: ignore[arg-type]
        hardware=engine_info.hardware,
        constants=replace(constants, output_token_seconds=output_token_seconds),
        fit_error_range=fit_error_range,
        request_seconds=REQUEST_OVERHEAD_SECONDS,
        max_batch_size=engine_info.max_batch_size,
        max_step_tokens=model.runner.step_limits.max_tokens,
        kv_tokens=engine_info.kv_tokens,
    )


def fit_step_time_constants(
    timings: list[timing.StepTiming], cost_counter: StepCostCounter, hardware: HardwareCeilings
) -> tuple[StepTimeConstants, tuple[float, float]]:
    """Returns the fitted constants, and the 10th and 90th percentiles of measured over predicted
    step time, widened to include 1."""

    def compute_log_errors(constants: StepTimeConstants) -> list[float]:
        step_time_model = AnalyticalStepTimeModel(cost_counter, hardware, constants)
        return [
            math.log(step_time_model.predict_seconds(workload) / seconds)
            for workload, seconds in timings
        ]

    constants = fit_constants(compute_log_errors, PRIOR_CONSTANTS, PRIOR_STDDEVS, NOISE_STDDEV)
    low_ratio, high_ratio = np.exp(-np.percentile(compute_log_errors(constants), [90, 10])).tolist()
    return constants, (min(low_ratio, 1), max(high_ratio, 1))
