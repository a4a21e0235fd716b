"""Loads a model in each number format, to compare memory, throughput and output quality."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from batchscope.backends.device import Device
from batchscope.cost_model.counting import StepCostCounter
from batchscope.diagnostics import quality, timing
from batchscope.engine.device_loader import DeviceModelLoader
from batchscope.engine.factory import LoadedModel, load_model
from batchscope.model.loading.source import ModelSource
from batchscope.model_config.formats import ModelFormats
from batchscope.protocol import LoadModelRequest
from batchscope.settings import Settings
from batchscope.worker.model_runner import DeviceModelRunner

# --weights and --kv-format. The first pair is the baseline for the others.
COMPARED_FORMATS = (
    ("auto", "auto"),
    ("auto", "int8"),
    ("int8", "auto"),
    ("int8", "int8"),
    ("int4", "auto"),
)
BATCH_SIZES = (1, 64)
CONTEXT_TOKENS = 128
MEMORY_HEADROOM_FACTOR = 1.25  # multiplies the bytes of the weights and the caches


@dataclass
class FormatComparisonRow:
    """A value that was not measured is None. The field names are keys of `check --json`."""

    weights: str
    kv_format: str
    weight_bytes: int
    kv_bytes_per_token: int
    tokens_per_s: dict[int, float] | None = None  # by batch size
    kl: float | None = None  # the mean KL divergence from the baseline
    same_top_token: float | None = None  # the fraction of positions with the baseline's top token


class FormatMeasurement(NamedTuple):
    tokens_per_s: dict[int, float] | None = None
    logprobs: Tensor | None = None  # a row for each position of the evaluation texts


def measure_format(
    model: LoadedModel[DeviceModelRunner], tokenized_texts: list[list[int]]
) -> FormatMeasurement:
    """Measures decode throughput and logprobs. Skips either if the KV cache is too small for it."""
    engine_info = model.engine_info
    context_tokens = max(1, min(CONTEXT_TOKENS, engine_info.max_model_len - timing.RESERVED_TOKENS))
    tokens_per_s = None
    if timing.can_fit_step(
        [context_tokens] * max(BATCH_SIZES), prompt_tokens=0, engine_info=engine_info
    ):
        tokens_per_s = {
            batch_size: batch_size / timing.time_steps(model, [context_tokens] * batch_size).seconds
            for batch_size in BATCH_SIZES
        }
    logprobs = None
    if tokenized_texts and max(map(len, tokenized_texts)) <= engine_info.kv_tokens:
        decoder = model.runner.decoder
        logprobs = torch.cat(
            [quality.compute_logprobs(decoder, token_ids) for token_ids in tokenized_texts]
        )
    return FormatMeasurement(tokens_per_s, logprobs)


def compare_formats(
    settings: Settings,
    device: Device,
    source: ModelSource,
    tokenized_texts: list[list[int]],
    known_measurements: dict[ModelFormats, FormatMeasurement],
) -> Iterator[FormatComparisonRow]:
    """Yields a row for each of COMPARED_FORMATS, and for the formats of `settings`. Loads the model
    in each format that `known_measurements` lacks, if it fits in memory."""
    # The baseline of an 8-bit checkpoint is its own weights, dequantized.
    model_config = replace(source.model_config, is_quantized=False)
    source = replace(source, model_config=model_config)
    max_batch_size = max(BATCH_SIZES)
    kv_tokens = max_batch_size * (CONTEXT_TOKENS + timing.RESERVED_TOKENS)
    settings = replace(
        settings,
        draft=None,
        max_batch_size=max_batch_size,
        max_context=min(quality.MAX_TEXT_TOKENS, model_config.max_position_embeddings),
        max_step_tokens=None,
        kv_cache_tokens=kv_tokens,
    )

    def load_and_measure(
        format_settings: Settings, cost_counter: StepCostCounter
    ) -> FormatMeasurement:
        gc.collect()  # frees the previous format's model
        kv_bytes = kv_tokens * cost_counter.kv_bytes_per_token
        state_bytes = max_batch_size * cost_counter.count_kv_bytes(0)
        required_bytes = cost_counter.weight_bytes + kv_bytes + state_bytes
        if MEMORY_HEADROOM_FACTOR * required_bytes >= device.get_available_bytes():
            return FormatMeasurement()
        loader = DeviceModelLoader(
            format_settings, device, LoadModelRequest(source), is_check_run=True
        )
        return measure_format(load_model(format_settings, loader), tokenized_texts)

    baseline_logprobs = None
    format_pairs = dict.fromkeys([*COMPARED_FORMATS, (settings.weights, settings.kv_format)])
    for weight_format, kv_format in format_pairs:
        formats = model_config.resolve_formats(
            device.device_type, device.dtype_name, weight_format, kv_format
        )
        cost_counter = StepCostCounter(model_config, formats)
        measurement = known_measurements.get(formats)
        if measurement is None:
            format_settings = replace(settings, weights=weight_format, kv_format=kv_format)
            measurement = load_and_measure(format_settings, cost_counter)
        row = FormatComparisonRow(
            weights=formats.weights.name,
            kv_format=formats.kv.name,
            weight_bytes=cost_counter.weight_bytes,
            kv_bytes_per_token=cost_counter.kv_bytes_per_token,
            tokens_per_s=measurement.tokens_per_s,
        )
        if (weight_format, kv_format) == COMPARED_FORMATS[0]:
            baseline_logprobs = measurement.logprobs
        if baseline_logprobs is not None and measurement.logprobs is not None:
            divergence = quality.compute_divergence(baseline_logprobs, measurement.logprobs)
            row.kl = divergence.kl
            row.same_top_token = divergence.top_token_agreement
        yield row
