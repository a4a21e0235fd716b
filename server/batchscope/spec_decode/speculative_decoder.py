"""Speculative decoding: adds draft tokens to a step, and verifies them.

The target model computes a row for each draft token, and samples at every row as it always would.
A draft token is accepted only if it equals the token sampled before it. Logits are batch-invariant
and randomness is keyed by position, so the output is the same whatever is proposed.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from batchscope.cost_model.interface import StepTimeModel
from batchscope.model_config.workload import StepWorkload
from batchscope.protocol import DraftPassRecord
from batchscope.scheduler.output import SchedulerOutput
from batchscope.scheduler.running_batch import RunningBatch
from batchscope.scheduler.scheduler import Scheduler
from batchscope.scheduler.sequence import Sequence, SequenceChunk
from batchscope.spec_decode.policy import (
    DecodeTimeModel,
    choose_draft_lengths,
    select_best_estimate,
)
from batchscope.spec_decode.proposer import DraftEstimate, Proposer

log = logging.getLogger(__name__)

# If a draft token would not pay even at this acceptance probability, no proposer is asked.
OPTIMISTIC_ACCEPTANCE_PROBABILITY = 0.9
DraftLengthsByProposer = dict[Proposer, dict[Sequence, int]]


class Proposal(NamedTuple):
    proposer: Proposer
    start: int  # the position of the first draft token
    draft_token_ids: list[int]


def verify_draft_tokens(chunk: SequenceChunk) -> bool:
    """Whether the target model sampled exactly the chunk's draft tokens, which makes the token
    sampled after them valid. The sequence's shorter chunks must have been committed first."""
    # The sequence only reaches this position if all earlier draft tokens were accepted.
    target_token_ids = chunk.sequence.token_ids[chunk.end - 1 :].tolist()
    return target_token_ids == [chunk.draft_token_ids[-1]]


class SpeculativeDecoder:
    """Chooses a proposer and a draft length for each sequence. `step_time_model` is for the target
    model, and `max_rows` bounds a step's decode rows and draft tokens together."""

    def __init__(
        self, proposers: Iterable[Proposer], step_time_model: StepTimeModel, max_rows: int
    ) -> None:
        self.proposers = list(proposers)
        self.step_time_model = step_time_model
        self.max_rows = max_rows
        self.tracked_sequences: set[Sequence] = set()  # those that a proposer may hold state for
        self.pending_proposals: dict[Sequence, Proposal] = {}

    def should_speculate(self, scheduler: Scheduler) -> bool:
        """Whether the next step would get draft tokens, judging by the tokens sampled so far."""
        self._record_acceptance()
        sequences = scheduler.decoding_sequences
        if not sequences or len(sequences) < len(scheduler.running.sequences):
            return False
        lengths_by_proposer, _ = self._choose_draft_lengths(sequences)
        return bool(lengths_by_proposer)

    def add_draft_tokens(
        self, scheduler_output: SchedulerOutput, running: RunningBatch
    ) -> list[DraftPassRecord] | None:
        """Extends the chunks of a decode step. Returns the forward passes that proposing took, or
        None if it does not speculate. A step with prefill has a better use for spare compute."""
        self._record_acceptance()
        if not all(chunk.is_decode for chunk in scheduler_output.chunks):
            return None
        sequences = list(scheduler_output.chunk_by_sequence)
        lengths_by_proposer, step_seconds = self._choose_draft_lengths(sequences)
        if not lengths_by_proposer:
            return None

        draft_passes = []
        for proposer, draft_lengths in lengths_by_proposer.items():
            # Draft tokens take only free blocks, and never cause a preemption.
            allocated_lengths = {
                sequence: length
                for sequence, length in draft_lengths.items()
                if running.block_pool.try_append_blocks(sequence, running.block_limit, length)
            }
            try:
                drafts, proposer_passes = proposer.propose_tokens(allocated_lengths, step_seconds)
            except Exception:
                log.exception("The draft failed. Going on without it.")
                self.proposers.remove(proposer)
                continue
            draft_passes += proposer_passes
            for sequence, draft_token_ids in drafts.items():
                scheduler_output.add_draft_tokens(sequence, draft_token_ids)
                proposal = Proposal(proposer, len(sequence.token_ids), draft_token_ids)
                self.pending_proposals[sequence] = proposal
        return draft_passes

    def observe_step(self, workload: StepWorkload, measured_seconds: float) -> None:
        self.step_time_model.observe_step(workload, measured_seconds)

    def _choose_draft_lengths(
        self, sequences: list[Sequence]
    ) -> tuple[DraftLengthsByProposer, float]:
        """Also returns the step's predicted seconds without draft tokens."""
        batch_size = len(sequences)
        context_tokens = sum(len(sequence.token_ids) for sequence in sequences)
        decode_time = DecodeTimeModel.from_predictor(
            self.step_time_model, batch_size, context_tokens
        )
        step_seconds = decode_time(0)
        seconds_per_draft_token = decode_time(1) - step_seconds
        if seconds_per_draft_token > OPTIMISTIC_ACCEPTANCE_PROBABILITY * step_seconds / batch_size:
            return {}, step_seconds

        candidates: list[tuple[Proposer, Sequence]] = []
        estimates: list[DraftEstimate] = []
        for sequence in sequences:
            max_length = sequence.max_total_tokens - len(sequence.token_ids) - 1
            if max_length <= 0 or not sequence.can_speculate:
                continue
            self.tracked_sequences.add(sequence)
            own_estimates = [proposer.estimate_draft(sequence) for proposer in self.proposers]
            best_index = select_best_estimate(own_estimates, batch_size, step_seconds)
            if best_index is not None and (estimate := own_estimates[best_index]):
                probabilities = estimate.acceptance_probabilities[:max_length]
                candidates.append((self.proposers[best_index], sequence))
                estimates.append(estimate._replace(acceptance_probabilities=probabilities))

        max_draft_tokens = self.max_rows - batch_size
        lengths = choose_draft_lengths(estimates, batch_size, decode_time, max_draft_tokens)
        lengths_by_proposer: DraftLengthsByProposer = defaultdict(dict)
        for (proposer, sequence), length in zip(candidates, lengths):
            if length:
                lengths_by_proposer[proposer][sequence] = length
        return lengths_by_proposer, step_seconds

    def _record_acceptance(self) -> None:
        """Tells the proposers how their last drafts fared, and which sequences stopped running."""
        for sequence, (proposer, start, draft_token_ids) in self.pending_proposals.items():
            target_token_ids = sequence.token_ids[start : start + len(draft_token_ids)]
            num_accepted_tokens = 0
            for target_token_id, draft_token_id in zip(target_token_ids, draft_token_ids):
                if target_token_id != draft_token_id:
                    break
                num_accepted_tokens += 1
            proposer.record_acceptance(sequence, len(target_token_ids), num_accepted_tokens)
        self.pending_proposals.clear()

        stopped = [sequence for sequence in self.tracked_sequences if not sequence.is_running]
        for sequence in stopped:
            self.tracked_sequences.remove(sequence)
            for proposer in self.proposers:
                proposer.remove_sequence(sequence)
