"""Builds the `sample` op's metadata. A row's random number depends only on seed and position."""

from collections.abc import Iterable

import numpy as np

from batchscope.backends.sampling_metadata import SamplingMetadata
from batchscope.scheduler.sequence import SamplingParams

GREEDY_TEMPERATURE_THRESHOLD = 1e-3  # a lower temperature means greedy sampling


def build_sampling_metadata(
    sampling_params: Iterable[SamplingParams], positions: Iterable[int]
) -> np.ndarray:
    """Returns a float32 table with one `SamplingMetadata` row for each token to sample."""
    return np.array(list(map(_build_row, sampling_params, positions)), dtype=np.float32)


def _build_row(sampling_params: SamplingParams, position: int) -> SamplingMetadata:
    temperature = sampling_params.temperature
    is_greedy = temperature < GREEDY_TEMPERATURE_THRESHOLD or sampling_params.top_k == 1
    random_bits = _hash_splitmix64(_hash_splitmix64(sampling_params.seed) + position)
    return SamplingMetadata(
        inverse_temperature=0 if is_greedy else 1 / temperature,
        top_k=sampling_params.top_k,
        top_p=sampling_params.top_p,
        min_p=sampling_params.min_p,
        uniform_sample=(random_bits >> 40) / 2**24,  # 24 bits are exact in float32
    )


def _hash_splitmix64(value: int) -> int:
    value = (value + 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ (value >> 27)) * 0x94D049BB133111EB % 2**64
    return value ^ (value >> 31)
