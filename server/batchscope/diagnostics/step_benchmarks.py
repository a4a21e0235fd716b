"""The steps that `check` times against their roofline floors, and the targets for an H100."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from batchscope.backends.device import Device
from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import HardwareCeilings
from batchscope.cost_model.roofline import compute_arithmetic_seconds, compute_floor_by_bottleneck
from batchscope.diagnostics import timing
from batchscope.engine.device_loader import DeviceModelLoader, open_backend
from batchscope.engine.factory import LoadedModel, load_model
from batchscope.model.loading.source import find_model_config
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.workload import StepLimits
from batchscope.protocol import EngineInfo, LoadModelRequest
from batchscope.settings import Settings
from batchscope.worker.kernel_check import SEQUENCE_LENGTH, CheckResult, check_backend
from batchscope.worker.model_runner import DeviceModelRunner


class BenchmarkSizes(NamedTuple):
    prefill_tokens: int
    decode_count: int  # short sequences in the mixed step and in the long-context step
    chunk_tokens: int  # prompt tokens in the mixed step
    long_context_tokens: int
    short_context_tokens: int = 128
    extra_decode_batches: tuple[tuple[int, int], ...] = ()


BENCHMARK_SIZES = {
    "cpu": BenchmarkSizes(
        prefill_tokens=512, decode_count=16, chunk_tokens=64, long_context_tokens=8000
    ),
    "cuda": BenchmarkSizes(
        prefill_tokens=2048,
        decode_count=16,
        chunk_tokens=496,
        long_context_tokens=32_000,
        extra_decode_batches=((256, 1024),),
    ),
}
# Pairs of batch size and context length.
DECODE_BATCHES = ((1, 128), (8, 128), (64, 128), (1, 1024), (64, 1024))
SPEED_HEADERS = ("Step (users x context)", "ms", "Floor ms", "Tokens/s", "MBU", "MFU")
H100_MAX_STEP_MS = {"64 x 1,024": 9.0, "256 x 1,024": 18.0}
H100_MAX_SINGLE_USER_MS = 6.2
H100_MAX_QUANTIZED_SINGLE_USER_MS = {"int8": 3.8, "int4": 2.8}


@dataclass(frozen=True)
class StepSpeed:
    """One timed step. The field names are keys of `check --json`."""

    name: str
    step_ms: float
    floor_ms: float
    tokens_per_s: float
    mbu: float
    mfu: float

    def format_row(self) -> list[object]:
        """The cells under SPEED_HEADERS."""
        utilizations = [f"{self.mbu:.0%}", f"{self.mfu:.0%}"]
        return [self.name, self.step_ms, self.floor_ms, self.tokens_per_s, *utilizations]


def select_default_model(device: Device) -> str:
    """The built-in model that `check` times if it is given no model."""
    if device.device_type == "cpu":
        return "smollm2-135m"
    weight_bytes = StepCostCounter(
        find_model_config("llama-3.1-8b"), ModelFormats.from_dtype(device.dtype_name)
    ).weight_bytes
    has_enough_memory = 1.25 * weight_bytes < device.get_available_bytes()
    return "llama-3.1-8b" if has_enough_memory else "qwen2.5-1.5b"


def verify_backend(
    settings: Settings, device: Device, model_config: ModelConfig
) -> tuple[list[CheckResult], str]:
    """The checks' results, and the backend's variant. Call it before the KV cache is allocated."""
    formats = model_config.resolve_formats(
        device.device_type, device.dtype_name, settings.weights, settings.kv_format
    )
    step_limits = StepLimits(
        max_tokens=1, max_sequences=1, max_logit_rows=1, max_context_tokens=SEQUENCE_LENGTH
    )
    backend = open_backend(settings, device, model_config, formats, step_limits)
    return check_backend(backend), backend.kernel_variant


def load_model_for_timing(
    settings: Settings,
    device: Device,
    load_request: LoadModelRequest,
    max_batch_size: int | None = None,
) -> LoadedModel[DeviceModelRunner]:
    """Loads a model with the batch size and context that the timed steps need. It loads even if its
    kernels disagree with the reference, which `verify_backend` reports."""
    sizes = BENCHMARK_SIZES[device.device_type]
    max_user_count = max(
        user_count for user_count, _ in DECODE_BATCHES + sizes.extra_decode_batches
    )
    required_context = max(sizes.long_context_tokens, sizes.prefill_tokens) + timing.RESERVED_TOKENS
    settings = replace(
        settings,
        max_batch_size=max_batch_size or max_user_count + 2,
        max_context=min(load_request.source.model_config.max_position_embeddings, required_context),
        max_step_tokens=None,
    )
    return load_model(
        settings, DeviceModelLoader(settings, device, load_request, is_check_run=True)
    )


def get_single_user_context_tokens(engine_info: EngineInfo) -> int:
    """The context length of the first timed step, which decodes one sequence."""
    _, context_tokens = DECODE_BATCHES[0]
    return min(context_tokens, _get_max_context_tokens(engine_info))


def measure_step_speeds(
    model: LoadedModel[DeviceModelRunner],
) -> tuple[list[StepSpeed], HardwareCeilings]:
    """Times each of `list_timed_steps`. Also returns the hardware ceilings, with the bandwidth
    raised if a step read its weights faster than the probe did."""
    backend = model.runner.backend
    cost_counter = StepCostCounter(backend.model_config, backend.formats)
    timings = {
        name: timing.time_steps(model, context_lengths, prompt_tokens)
        for name, (context_lengths, prompt_tokens) in list_timed_steps(model.engine_info).items()
    }
    hardware = model.engine_info.hardware
    for workload, seconds in timings.values():
        weight_bytes = cost_counter(workload).total.weight_bytes
        hardware = hardware.with_observed_bandwidth(weight_bytes, seconds)
    speeds = [
        _compute_step_speed(name, step_timing, cost_counter, hardware)
        for name, step_timing in timings.items()
    ]
    return speeds, hardware


def check_h100_targets(
    speeds: list[StepSpeed], generate_ms: float | None, weight_format: str = "bfloat16"
) -> list[CheckResult]:
    """`speeds[0]` is the single-user decode step. `generate_ms` is transformers' step time."""

    def check_step_time(load_name: str, step_ms: float, max_ms: float) -> CheckResult:
        return CheckResult(
            name=f"{load_name}: at most {max_ms} ms",
            found=f"{step_ms:.2f} ms",
            passed=step_ms <= max_ms,
        )

    single_user_ms = speeds[0].step_ms
    target_ms = H100_MAX_QUANTIZED_SINGLE_USER_MS.get(weight_format, H100_MAX_SINGLE_USER_MS)
    results = [check_step_time("1 user", single_user_ms, target_ms)]
    for speed in speeds:
        load_name = speed.name.removeprefix("decode, ")
        if load_name in H100_MAX_STEP_MS:
            results.append(check_step_time(load_name, speed.step_ms, H100_MAX_STEP_MS[load_name]))
    results += [
        CheckResult("Prefill: at least 55% MFU", found=f"{speed.mfu:.0%}", passed=speed.mfu >= 0.55)
        for speed in speeds
        if speed.name.startswith("prefill")
    ]
    if generate_ms:
        speedup = generate_ms / single_user_ms
        results.append(
            CheckResult("At least 4x transformers", found=f"{speedup:.1f}x", passed=speedup >= 4)
        )
    return results


def list_timed_steps(engine_info: EngineInfo) -> dict[str, tuple[list[int], int]]:
    """The steps that fit the engine, by name: the context length of each decoding sequence, and the
    number of prompt tokens."""
    sizes = BENCHMARK_SIZES[engine_info.device]
    max_context = _get_max_context_tokens(engine_info)
    steps: dict[str, tuple[list[int], int]] = {}
    for batch_size, context_tokens in DECODE_BATCHES + sizes.extra_decode_batches:
        context_tokens = min(context_tokens, max_context)
        steps[f"decode, {batch_size} x {context_tokens:,}"] = ([context_tokens] * batch_size, 0)

    decode_count = min(sizes.decode_count, max_context)
    short_context = min(sizes.short_context_tokens, max_context)
    long_context = min(sizes.long_context_tokens, max_context)
    chunk_tokens = min(sizes.chunk_tokens, max_context)
    prefill_tokens = min(sizes.prefill_tokens, max_context)
    short_contexts = [short_context] * decode_count
    batch_name = f"{decode_count} x {short_context:,}"
    steps[f"decode, {batch_name} + 1 x {long_context:,}"] = ([*short_contexts, long_context], 0)
    steps[f"mixed, {batch_name} + prompt of {chunk_tokens:,}"] = (short_contexts, chunk_tokens)
    steps[f"prefill, {prefill_tokens:,}"] = ([], prefill_tokens)
    return {name: step for name, step in steps.items() if timing.can_fit_step(*step, engine_info)}


def _get_max_context_tokens(engine_info: EngineInfo) -> int:
    return max(1, engine_info.max_model_len - timing.RESERVED_TOKENS)


def _compute_step_speed(
    name: str,
    step_timing: timing.StepTiming,
    cost_counter: StepCostCounter,
    hardware: HardwareCeilings,
) -> StepSpeed:
    workload, seconds = step_timing
    step_cost = cost_counter(workload)
    return StepSpeed(
        name,
        step_ms=1e3 * seconds,
        floor_ms=1e3 * sum(compute_floor_by_bottleneck(step_cost, hardware).values()),
        tokens_per_s=workload.token_count / seconds,
        mbu=step_cost.total.total_bytes / seconds / hardware.bandwidth,
        mfu=sum(compute_arithmetic_seconds(op_cost, hardware) for op_cost in step_cost) / seconds,
    )
