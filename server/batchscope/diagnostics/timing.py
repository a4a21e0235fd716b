"""Times whole steps of a real engine, and transformers' `generate` as a baseline."""

import random
import secrets
import statistics
import time
from array import array
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch

from batchscope.backends.device import Device
from batchscope.engine.engine import Engine
from batchscope.engine.factory import LoadedModel
from batchscope.engine.in_process import InProcessEngine
from batchscope.model.loading.source import ModelSource, read_json
from batchscope.model_config.parsing import BUILT_IN_CONFIGS
from batchscope.model_config.workload import StepWorkload
from batchscope.protocol import EngineInfo, EngineReport
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE
from batchscope.scheduler.sequence import SamplingParams, Sequence, SequenceStatus
from batchscope.worker.model_runner import DeviceModelRunner

DECODE_STEP_COUNT = 24
PREFILL_STEP_COUNT = 5
RESERVED_TOKENS = 2 * DECODE_STEP_COUNT + BLOCK_SIZE  # for each sequence, beyond its context
SAMPLING_OPTIONS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}


class StepTiming(NamedTuple):
    workload: StepWorkload
    seconds: float  # host overhead included


def can_fit_step(
    context_lengths: Collection[int], prompt_tokens: int, engine_info: EngineInfo
) -> bool:
    """Whether the engine's KV cache and batch size allow `time_steps` with these arguments."""
    kv_tokens = sum(context_lengths) + 2 * prompt_tokens + RESERVED_TOKENS * len(context_lengths)
    batch_size = len(context_lengths) + (1 if prompt_tokens else 0)
    return kv_tokens <= engine_info.kv_tokens and batch_size <= engine_info.max_batch_size


def time_steps(
    model: LoadedModel[DeviceModelRunner],
    context_lengths: Collection[int] = (),
    prompt_tokens: int = 0,
    shared_prefix_tokens: int = 0,
    step_count: int | None = None,
    profiler: AbstractContextManager[object] | None = None,
) -> StepTiming:
    """Returns the median of steps that decode a sequence for each of `context_lengths`, and prefill
    a new prompt of `prompt_tokens`. `profiler` is active during the steps, not during setup."""
    step_count = step_count or (PREFILL_STEP_COUNT if prompt_tokens else DECODE_STEP_COUNT)
    in_process = InProcessEngine(model)
    engine = in_process.engine
    engine.speculative_decoder = None
    _add_decoding_sequences(engine, context_lengths, shared_prefix_tokens, step_count)
    # Constant KV replaces a real prefill's, since the cost of reading it is the same.
    for kv_cache in model.runner.decoder.kv_caches:
        kv_cache[: engine.scheduler.block_pool.num_resident_blocks].fill_(0.01)

    if prompt_tokens:
        batch_size = len(context_lengths)
        engine.max_step_tokens = min(engine.max_step_tokens, batch_size + prompt_tokens)
        vocabulary = range(model.runner.model_config.vocab_size)
        for sequence_id in range(batch_size, batch_size + step_count):
            # Equal tokens would all select the same experts.
            token_ids = random.Random(sequence_id).choices(vocabulary, k=prompt_tokens)
            sampling_params = SamplingParams(max_tokens=1, cache_salt=secrets.token_hex(8))
            in_process.add_sequence(sequence_id, token_ids, sampling_params)

    model.runner.synchronize()
    with profiler or nullcontext():
        reports = in_process.run_until_idle()
    return _get_median_timing(reports)


def _add_decoding_sequences(
    engine: Engine, context_lengths: Collection[int], shared_prefix_tokens: int, step_count: int
) -> None:
    """Puts the sequences straight into the batch, as if they had been prefilled."""
    prefix_blocks: list[int] = []
    for sequence_id, context_tokens in enumerate(context_lengths):
        sampling_params = SamplingParams(
            max_tokens=step_count,
            seed=sequence_id,
            **SAMPLING_OPTIONS,  # type: ignore[arg-type]
        )
        sequence = Sequence(
            id=sequence_id,
            token_ids=array("i", [sequence_id] * (context_tokens + 1)),
            num_prompt_tokens=context_tokens,
            sampling_params=sampling_params,
        )
        engine.scheduler.running.admit_sequence(sequence, cached_blocks=prefix_blocks)
        prefix_blocks = sequence.block_table[: shared_prefix_tokens // BLOCK_SIZE].tolist()
        sequence.num_computed_tokens = context_tokens
        sequence.status = SequenceStatus.DECODING
        engine.sequences[sequence_id] = sequence


def _get_median_timing(reports: list[EngineReport]) -> StepTiming:
    timings = []
    for report in reports:
        for output in report.outputs:
            if output.error:
                raise RuntimeError(output.error)
        if step := report.step:
            timings.append(StepTiming(step.workload, step.seconds + step.host_seconds))
    timings.sort(key=lambda timing: timing.seconds)
    return timings[len(timings) // 2]


def time_transformers_generate(source: ModelSource, device: Device, context_tokens: int) -> float:
    """Seconds per token of transformers' `generate` at batch size 1, with constant weights."""
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    logging.set_verbosity_error()  # silences suggestions to install other packages' kernels
    if source.directory:
        config_json = read_json(Path(source.directory, "config.json"))
    else:
        config_json = BUILT_IN_CONFIGS[source.name]
    config = AutoConfig.for_model(**config_json).get_text_config()
    options = {}
    moe_config = source.model_config.moe_config
    if moe_config and (moe_config.hidden_size % 8 or moe_config.intermediate_size % 8):
        # transformers' default matmul for experts needs rows that are a multiple of 16 bytes long.
        options["experts_implementation"] = "eager"
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=device.dtype, **options)
    model.to_empty(device=device.device_type).eval().requires_grad_(False)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.fill_(0.01)
    torch.set_num_threads(device.thread_count)
    input_ids = torch.ones(1, context_tokens, dtype=torch.long, device=device.device_type)

    # `generate` passes the streamer the prompt, and then each token once it has been sampled.
    timestamps: list[float] = []
    streamer = SimpleNamespace(
        put=lambda _: timestamps.append(time.perf_counter()), end=lambda: None
    )
    with device.use_default_blas():
        model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            min_new_tokens=2 + DECODE_STEP_COUNT,
            max_new_tokens=2 + DECODE_STEP_COUNT,
            do_sample=True,
            pad_token_id=0,
            streamer=streamer,
            **SAMPLING_OPTIONS,
        )
    return statistics.median(later - earlier for earlier, later in pairwise(timestamps[2:]))
