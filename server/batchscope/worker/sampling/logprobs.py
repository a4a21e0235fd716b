"""Logprobs of sampled tokens and of prompt tokens, with each position's top logprobs."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from batchscope.backends.device import Device
from batchscope.protocol import MAX_LOGPROBS, Logprob
from batchscope.scheduler.sequence import SequenceChunk

TOPK_GROUP_SIZE = 64


class StepLogprobs:
    """The logprobs of one step: first the scored prompt rows, then the sampled rows that requested
    logprobs. They are the raw model's, so construct this before `logits` is modified."""

    def __init__(
        self, device: Device, chunks: list[SequenceChunk], logits: Tensor, logprob_buffer: Tensor
    ) -> None:
        self.device = device
        # For each row of `self.logprobs`: its chunk's index, and its number of top logprobs.
        self.chunk_index_and_top_count: list[tuple[int, int | None]] = []
        self.prompt_token_ids: list[int] = []
        sampled_entries = []
        sampled_rows = []
        sampled_row_count = 0
        for chunk_index, chunk in enumerate(chunks):
            top_count = chunk.sequence.sampling_params.logprobs
            for position in chunk.prompt_logprob_positions:
                self.chunk_index_and_top_count.append((chunk_index, top_count))
                self.prompt_token_ids.append(chunk.sequence.token_ids[position + 1])
            if chunk.should_sample:
                if top_count is not None:
                    sampled_entries.append((chunk_index, top_count))
                    sampled_rows.append(sampled_row_count)
                sampled_row_count += 1
        self.chunk_index_and_top_count += sampled_entries

        prompt_rows = range(sampled_row_count, len(logits))
        self.row_indices = device.upload(np.array([*prompt_rows, *sampled_rows], np.int64))
        self.logprobs = torch.index_select(
            logits, 0, self.row_indices, out=logprob_buffer[: len(self.row_indices)]
        )
        torch.log_softmax(self.logprobs, 1, out=self.logprobs)

    def gather_logprobs(self, sampled_token_ids: Tensor) -> None:
        """Selects each row's token logprob and top logprobs, and starts their copy to the host."""
        prompt_token_ids = self.device.upload(np.array(self.prompt_token_ids, np.int32))
        sampled_rows = self.row_indices[len(prompt_token_ids) :]
        token_ids = torch.cat([prompt_token_ids, sampled_token_ids[sampled_rows]])
        token_logprobs = self.logprobs.gather(1, token_ids.clamp(min=0).long()[:, None])[:, 0]
        if any(top_count for _, top_count in self.chunk_index_and_top_count):
            # k is constant, so that the order of ties does not depend on the rest of the batch.
            top_logprobs, top_token_ids = compute_grouped_topk(self.logprobs, MAX_LOGPROBS)
        else:
            top_logprobs = top_token_ids = self.logprobs[:, :0]
        self.host_tensors = [
            self.device.download(tensor)
            for tensor in (token_ids, token_logprobs, top_token_ids, top_logprobs)
        ]

    def iter_entries(self) -> Iterator[tuple[int, Logprob]]:
        """Yields each row's chunk index and logprob. Call only after the step has finished."""
        columns = (tensor.tolist() for tensor in self.host_tensors)
        rows = zip(self.chunk_index_and_top_count, *columns)
        for (chunk_index, top_count), token_id, logprob, top_token_ids, top_logprobs in rows:
            entry = Logprob(token_id, logprob, top_token_ids[:top_count], top_logprobs[:top_count])
            yield chunk_index, entry


def compute_grouped_topk(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A faster `values.topk(k)`: searches only the `k` column groups with the largest maxima."""
    column_count = values.shape[1]
    if column_count % TOPK_GROUP_SIZE or column_count <= k * TOPK_GROUP_SIZE:
        return values.topk(min(k, column_count))
    top_groups = values.unflatten(1, (-1, TOPK_GROUP_SIZE)).amax(2).topk(k).indices
    offsets = torch.arange(TOPK_GROUP_SIZE, device=values.device)
    candidate_columns = (top_groups[:, :, None] * TOPK_GROUP_SIZE + offsets).flatten(1)
    top_values, candidate_indices = values.gather(1, candidate_columns).topk(k)
    return top_values, candidate_columns.gather(1, candidate_indices)
