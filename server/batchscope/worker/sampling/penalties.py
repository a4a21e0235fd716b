"""Logit biases and penalties, applied in place. One implementation serves every backend.

Each function modifies only the rows that need it, and none synchronizes with the device.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchscope.backends.base import Backend
from batchscope.scheduler.sequence import SamplingParams, SequenceChunk


class RowPenalty(NamedTuple):
    """One penalty for one row of the logits, and the tokens that it applies to."""

    row: int
    token_ids: np.ndarray
    penalty: float


def apply_logit_biases(backend: Backend, logits: Tensor, chunks: list[SequenceChunk]) -> None:
    """Applies `logit_bias`, and `min_tokens` as a bias of -inf on the stop tokens."""
    flat_indices: list[int] = []
    bias_values: list[float] = []
    for row, chunk in enumerate(chunks):
        sampling_params = chunk.sequence.sampling_params
        biases = sampling_params.logit_bias
        num_output_tokens = chunk.end - chunk.sequence.num_prompt_tokens
        # A grammar may allow only stop tokens, so its mask enforces min_tokens instead.
        if num_output_tokens < sampling_params.min_tokens and not sampling_params.grammar:
            biases = (biases or {}) | dict.fromkeys(sampling_params.stop_token_ids, -np.inf)
        if biases:
            row_offset = row * logits.stride(0)
            flat_indices += [row_offset + token_id for token_id in biases]
            bias_values += biases.values()
    if flat_indices:
        indices = backend.device.upload(np.array(flat_indices))
        values = backend.device.upload(np.array(bias_values, np.float32))
        _get_flat_view(logits).index_add_(0, indices, values)


def has_penalties(sampling_params: SamplingParams) -> bool:
    return (
        sampling_params.presence_penalty != 0
        or sampling_params.frequency_penalty != 0
        or sampling_params.repetition_penalty != 1
    )


def apply_penalties(
    backend: Backend, logits: Tensor, histories: dict[int, tuple[np.ndarray, int, SamplingParams]]
) -> None:
    """Applies the repetition penalty to prompt and output tokens, and the presence and frequency
    penalties to output tokens. `histories` maps a row to its token ids, its number of prompt
    tokens, and its sampling parameters."""
    if not histories:
        return
    repetition_rows = []
    presence_rows = []
    frequency_rows = []
    for row, (token_ids, num_prompt_tokens, params) in histories.items():
        if params.repetition_penalty != 1:
            repetition_rows.append(RowPenalty(row, token_ids, params.repetition_penalty))
        if len(token_ids) > num_prompt_tokens:
            output_token_ids = token_ids[num_prompt_tokens:]
            if params.presence_penalty != 0:
                presence_rows.append(RowPenalty(row, output_token_ids, params.presence_penalty))
            if params.frequency_penalty != 0:
                frequency_rows.append(RowPenalty(row, output_token_ids, params.frequency_penalty))

    # A repeated token is written several times with one value, or has one value added several
    # times, so the order of the writes cannot matter.
    flat_logits = _get_flat_view(logits)
    if repetition_rows:
        indices, penalties = _upload_penalties(backend, logits, repetition_rows)
        values = flat_logits.index_select(0, indices)
        penalized = torch.where(values > 0, values / penalties, values * penalties)
        flat_logits.index_copy_(0, indices, penalized)
    if presence_rows:
        indices, penalties = _upload_penalties(backend, logits, presence_rows)
        flat_logits.index_copy_(0, indices, flat_logits.index_select(0, indices) - penalties)
    if frequency_rows:
        indices, penalties = _upload_penalties(backend, logits, frequency_rows)
        flat_logits.index_add_(0, indices, -penalties)


def _upload_penalties(
    backend: Backend, logits: Tensor, row_penalties: list[RowPenalty]
) -> tuple[Tensor, Tensor]:
    """Returns each token occurrence's index in the flat view of `logits`, and its penalty."""
    rows, token_id_arrays, penalties = zip(*row_penalties)
    token_counts = [len(token_ids) for token_ids in token_id_arrays]
    row_offsets = backend.device.upload(np.repeat(rows, token_counts) * logits.stride(0))
    flat_indices = row_offsets + backend.resolve_token_ids(np.concatenate(token_id_arrays))
    token_penalties = np.repeat(np.array(penalties, np.float32), token_counts)
    return flat_indices, backend.device.upload(token_penalties)


def _get_flat_view(logits: Tensor) -> Tensor:
    """Returns a one-dimensional view of `logits`, which includes any padding between its rows."""
    row_count, vocab_size = logits.shape
    element_count = (row_count - 1) * logits.stride(0) + vocab_size
    return logits.as_strided(size=(element_count,), stride=(1,))
