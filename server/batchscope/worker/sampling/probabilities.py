"""Next-token probabilities before and after temperature and filters, for the playground."""

import msgspec
from torch import Tensor

from batchscope.backends.base import Backend
from batchscope.backends.reference import (
    compute_sampling_weights,
    sample_from_weights,
    unpack_sampling_metadata,
)
from batchscope.scheduler.sequence import SequenceChunk
from batchscope.worker.sampling.logprobs import compute_grouped_topk
from batchscope.worker.sampling.metadata import build_sampling_metadata

TOP_TOKEN_COUNT = 12
SAMPLE_COUNT = 40


def compute_token_probabilities(
    backend: Backend, logits: Tensor, chunk: SequenceChunk
) -> list[Tensor]:
    """Returns the fields of `TokenProbabilities`, in order, for one row of logits. Sample i is the
    token that the chunk's sequence would sample with seed i."""
    seeded_params = [
        msgspec.structs.replace(chunk.sequence.sampling_params, seed=seed)
        for seed in range(SAMPLE_COUNT)
    ]
    sampling_metadata = backend.device.upload(
        build_sampling_metadata(seeded_params, positions=[chunk.end] * SAMPLE_COUNT)
    )
    logits = logits[None]
    weights = compute_sampling_weights(logits, unpack_sampling_metadata(sampling_metadata[:1]))
    raw_probabilities, token_ids = compute_grouped_topk(logits.softmax(1), TOP_TOKEN_COUNT)
    processed_probabilities = weights.gather(1, token_ids) / weights.sum()
    uniform_samples = unpack_sampling_metadata(sampling_metadata).uniform_sample.T
    sampled_token_ids = sample_from_weights(weights, uniform_samples)
    return [
        token_ids[0],
        raw_probabilities[0],
        processed_probabilities[0],
        weights.count_nonzero(),
        sampled_token_ids[0],
    ]
