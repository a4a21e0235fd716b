"""Simulated draft tokens, each of which is accepted with a configured probability."""

from collections.abc import Mapping

from batchscope.protocol import DraftPassRecord
from batchscope.scheduler.sequence import Sequence, SequenceChunk
from batchscope.simulator.tokens import FIRST_HASHED_TOKEN_ID, WORD_TOKEN_ID
from batchscope.spec_decode.proposer import MAX_DRAFT_TOKENS, DraftEstimate, Proposer

HASH_MULTIPLIER = 0x9E3779B97F4A7C15
UINT64_MASK = 2**64 - 1


class SimulatedProposer(Proposer):
    """Simulates n-gram speculation, which takes no device time. Its `sample_token` also supplies
    the tokens of a simulated draft model."""

    def __init__(self, acceptance_rate: float) -> None:
        self.acceptance_rate = acceptance_rate
        self.draft_estimate = DraftEstimate([acceptance_rate] * MAX_DRAFT_TOKENS)

    def get_draft_token_id(self, sequence: Sequence, position: int) -> int:
        """Returns the simulated model's own token with probability `acceptance_rate`. The result
        depends only on the sequence's seed and `position`."""
        state = (hash((sequence.sampling_params.seed, position)) * HASH_MULTIPLIER) & UINT64_MASK
        random_bits = ((state ^ (state >> 32)) * HASH_MULTIPLIER) & UINT64_MASK
        is_accepted = random_bits < self.acceptance_rate * 2**64
        return WORD_TOKEN_ID if is_accepted else FIRST_HASHED_TOKEN_ID

    def sample_token(self, chunk: SequenceChunk) -> int:
        """The sampling function of a simulated draft model's runner."""
        return self.get_draft_token_id(chunk.sequence, chunk.end)

    def estimate_draft(self, sequence: Sequence) -> DraftEstimate | None:
        return self.draft_estimate

    def propose_tokens(
        self, draft_lengths: Mapping[Sequence, int], step_seconds: float
    ) -> tuple[dict[Sequence, list[int]], list[DraftPassRecord]]:
        draft_token_ids = {}
        for sequence, draft_length in draft_lengths.items():
            start = len(sequence.token_ids)
            draft_token_ids[sequence] = [
                self.get_draft_token_id(sequence, position)
                for position in range(start, start + draft_length)
            ]
        return draft_token_ids, []

    def remove_sequence(self, sequence: Sequence) -> None:
        """There is no per-sequence state to free."""
