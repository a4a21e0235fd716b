"""Processes a step's logits. All work is queued on the device, without synchronizing."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from batchscope.backends.base import Backend
from batchscope.backends.masks import TokenBitmasks
from batchscope.scheduler.sequence import SequenceChunk
from batchscope.worker.sampling.logprobs import StepLogprobs
from batchscope.worker.sampling.penalties import apply_logit_biases, apply_penalties, has_penalties
from batchscope.worker.sampling.probabilities import compute_token_probabilities

# Returns the token ids of a chunk's sequence, up to the end of the chunk.
TokenHistoryGetter = Callable[[SequenceChunk], array]


@dataclass
class SamplerOutput:
    """Host tensors, whose contents are valid only after the step has finished."""

    sampled_token_ids: Tensor  # one for each chunk that samples
    logprobs: StepLogprobs | None = None
    # The fields of `TokenProbabilities`, by chunk index.
    probabilities: dict[int, list[Tensor]] = field(default_factory=dict)


class Sampler:
    """Turns a step's logits into token ids, logprobs and the playground's probabilities."""

    def __init__(self, backend: Backend, padding_token_ids: list[int]) -> None:
        """`padding_token_ids` are rows of the LM head that have no token, and are never sampled."""
        self.backend = backend
        self.device = backend.device
        self.padding_token_ids = self.device.upload(np.array(padding_token_ids, np.int64))
        buffer_shape = (backend.step_limits.max_logit_rows, backend.model_config.vocab_size)
        self.logprob_buffer = torch.empty(buffer_shape, device=self.device.device_type)

    def __call__(
        self,
        logits: Tensor,
        chunks: list[SequenceChunk],
        sampling_metadata: np.ndarray,
        get_token_history: TokenHistoryGetter,
    ) -> SamplerOutput:
        """`logits` has a row for each chunk that samples, followed by the rows for prompt logprobs.
        Modifies `logits`, and sets `backend.last_sampled_token_ids`."""
        logprobs = None
        if any(
            chunk.prompt_logprob_positions
            or (chunk.should_sample and chunk.sequence.sampling_params.logprobs is not None)
            for chunk in chunks
        ):
            logprobs = StepLogprobs(self.device, chunks, logits, self.logprob_buffer)

        sampled_chunks = [chunk for chunk in chunks if chunk.should_sample]
        token_ids = self.backend.last_sampled_token_ids[:0]
        probabilities = {}
        if sampled_chunks:
            logits = logits[: len(sampled_chunks)]
            if len(self.padding_token_ids):
                logits.index_fill_(1, self.padding_token_ids, -torch.inf)
            for row, chunk in enumerate(sampled_chunks):
                if chunk.sequence.sampling_params.return_probabilities:
                    tensors = compute_token_probabilities(self.backend, logits[row], chunk)
                    probabilities[chunks.index(chunk)] = list(map(self.device.download, tensors))
            token_ids = self.sample_tokens(
                logits, sampled_chunks, sampling_metadata, get_token_history
            )

        if logprobs:
            logprobs.gather_logprobs(token_ids)
        self.backend.last_sampled_token_ids = token_ids
        return SamplerOutput(self.device.download(token_ids), logprobs, probabilities)

    def sample_tokens(
        self,
        logits: Tensor,
        chunks: list[SequenceChunk],
        sampling_metadata: np.ndarray,
        get_token_history: TokenHistoryGetter,
    ) -> Tensor:
        """Applies biases, penalties and grammar masks, and samples one token id for each chunk."""
        histories = {
            row: (
                np.asarray(get_token_history(chunk)),
                chunk.sequence.num_prompt_tokens,
                chunk.sequence.sampling_params,
            )
            for row, chunk in enumerate(chunks)
            if has_penalties(chunk.sequence.sampling_params)
        }
        apply_logit_biases(self.backend, logits, chunks)
        apply_penalties(self.backend, logits, histories)
        masks = {
            row: chunk.sequence.constraint.get_mask(chunk.sequence, chunk.draft_token_ids)
            for row, chunk in enumerate(chunks)
            if chunk.sequence.constraint and not chunk.sequence.is_finished
        }
        if masks:
            bitmasks = TokenBitmasks.from_rows(masks)
            return self.backend.sample_masked(logits, sampling_metadata, bitmasks)
        return self.backend.sample(logits, sampling_metadata)
