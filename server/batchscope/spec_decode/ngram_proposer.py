"""N-gram speculation (prompt lookup), which needs no draft model: finds an earlier occurrence of
the sequence's last tokens, and proposes the tokens that followed it."""

import bisect
from array import array
from collections.abc import Mapping

import numpy as np

from batchscope.protocol import DraftPassRecord
from batchscope.scheduler.sequence import Sequence
from batchscope.spec_decode.proposer import (
    MAX_DRAFT_TOKENS,
    AcceptanceEstimator,
    DraftEstimate,
    Proposer,
)

NGRAM_SIZES = (2, 4, 8)
HASH_MULTIPLIER = 0x9E3779B97F4A7C15
UINT64_MASK = 2**64 - 1
HASH_BUCKETS_PER_TOKEN = 4
MAX_SCALAR_INDEXING_TOKENS = 12  # up to this many new tokens are indexed faster without NumPy
# A longer match is more likely to continue, so acceptance is estimated by class of match length.
MATCH_LENGTH_THRESHOLDS = (2, 3, 4, 6, 12)  # the minimum length of each class
ACCEPTANCE_PRIORS = (0.25, 0.4, 0.5, 0.65, 0.85)
SEQUENCE_ACCEPTANCE_DECAY = 0.9
GLOBAL_ACCEPTANCE_DECAY = 0.995


class NgramIndex:
    """A hash table from each n-gram of `token_ids` to the position after its latest occurrence. A
    collision only loses the older n-gram, since every match is verified against `token_ids`."""

    def __init__(self, token_ids: array) -> None:
        self.token_ids = token_ids
        self.num_indexed_tokens = 0
        self.hash_table = np.zeros(0, np.int32)
        self.last_match_position = 0
        self.num_tokens_at_last_match = 0

    def find_longest_match(self) -> tuple[int, int]:
        """Finds an earlier occurrence of a suffix of `token_ids`. Returns the position after that
        occurrence and the match length, which is capped at the last of MATCH_LENGTH_THRESHOLDS."""
        num_tokens = len(self.token_ids)
        self._index_ngrams(num_tokens)
        buckets = self._compute_buckets(num_tokens)
        positions = [self.hash_table.item(bucket) for bucket in reversed(buckets)]
        if self.last_match_position:
            # On a tie, continuing the previous match is better than a later occurrence.
            num_new_tokens = num_tokens - self.num_tokens_at_last_match
            positions.insert(0, self.last_match_position + num_new_tokens)
        self.last_match_position = max(positions, key=self._get_match_length, default=0)
        self.num_tokens_at_last_match = num_tokens
        return self.last_match_position, self._get_match_length(self.last_match_position)

    def _get_match_length(self, position: int) -> int:
        """How many tokens before `position` equal the sequence's last tokens."""
        token_ids = self.token_ids
        max_length = min(position, MATCH_LENGTH_THRESHOLDS[-1])
        length = 0
        while length < max_length and token_ids[position - 1 - length] == token_ids[-1 - length]:
            length += 1
        return length

    def _compute_buckets(self, end: int) -> list[int]:
        """The hash buckets of the n-grams that end just before `end`, shortest n-gram first."""
        buckets = []
        ngram_hash = 0
        for size in range(1, min(end, NGRAM_SIZES[-1]) + 1):
            token_id = self.token_ids[end - size]
            ngram_hash = ((ngram_hash + token_id + 1) * HASH_MULTIPLIER) & UINT64_MASK
            if size in NGRAM_SIZES:
                buckets.append((ngram_hash >> 32) % len(self.hash_table))
        return buckets

    def _index_ngrams(self, num_tokens: int) -> None:
        """Adds the new n-grams that are followed by a token. Rebuilds a table that is too small."""
        if len(self.hash_table) < HASH_BUCKETS_PER_TOKEN * num_tokens:
            self.hash_table = np.zeros(2 * HASH_BUCKETS_PER_TOKEN * num_tokens + 1024, np.int32)
            self.num_indexed_tokens = 0
        start = self.num_indexed_tokens
        self.num_indexed_tokens = num_tokens
        if num_tokens - start > MAX_SCALAR_INDEXING_TOKENS:
            self._index_ngrams_vectorized(start, num_tokens)
            return
        for position in range(start, num_tokens):
            for bucket in self._compute_buckets(position):
                self.hash_table[bucket] = position

    def _index_ngrams_vectorized(self, start: int, end: int) -> None:
        """Uses the same hash as `_compute_buckets`, for the positions `start` to `end` at once."""
        window_start = max(0, start - NGRAM_SIZES[-1])
        window = np.array(self.token_ids[window_start:end], np.uint64)
        positions = np.arange(start, end)
        hashes = np.zeros(len(positions), np.uint64)
        for size in range(1, NGRAM_SIZES[-1] + 1):
            token_ids = window[np.maximum(positions - size - window_start, 0)]
            hashes = (hashes + token_ids + 1) * np.uint64(HASH_MULTIPLIER)
            if size in NGRAM_SIZES:
                is_complete = positions >= size
                buckets = (hashes[is_complete] >> 32) % len(self.hash_table)
                self.hash_table[buckets] = positions[is_complete]


class NgramMatchState:
    """One sequence's index, acceptance rates and latest match. Holds no other sequence's tokens."""

    def __init__(self, token_ids: array) -> None:
        self.ngram_index = NgramIndex(token_ids)
        self.acceptance_estimators = [AcceptanceEstimator() for _ in MATCH_LENGTH_THRESHOLDS]
        self.match_position = 0
        self.match_length = 0


class NgramProposer(Proposer):
    """The proposer of `--draft lookup`. Its acceptance rates over all sequences are the priors for
    each sequence's own rates."""

    def __init__(self) -> None:
        self.match_states: dict[Sequence, NgramMatchState] = {}
        self.acceptance_estimators = [AcceptanceEstimator() for _ in MATCH_LENGTH_THRESHOLDS]

    def estimate_draft(self, sequence: Sequence) -> DraftEstimate | None:
        state = self.match_states.get(sequence)
        if state is None:
            state = NgramMatchState(sequence.token_ids)
            self.match_states[sequence] = state
        self._score_last_match(state, sequence.token_ids)
        state.match_position, state.match_length = state.ngram_index.find_longest_match()
        if state.match_length < MATCH_LENGTH_THRESHOLDS[0]:
            return None
        probability_by_class = [
            sequence_estimator.estimate_probability(global_estimator.estimate_probability(prior))
            for sequence_estimator, global_estimator, prior in zip(
                state.acceptance_estimators, self.acceptance_estimators, ACCEPTANCE_PRIORS
            )
        ]
        acceptance_probabilities = [
            probability_by_class[_get_length_class(state.match_length + depth)]
            for depth in range(MAX_DRAFT_TOKENS)
        ]
        return DraftEstimate(acceptance_probabilities)

    def propose_tokens(
        self, draft_lengths: Mapping[Sequence, int], step_seconds: float
    ) -> tuple[dict[Sequence, list[int]], list[DraftPassRecord]]:
        draft_token_ids = {}
        for sequence, draft_length in draft_lengths.items():
            position = self.match_states[sequence].match_position
            continuation = sequence.token_ids[position : position + draft_length].tolist()
            # A continuation that reaches the end of the sequence repeats.
            draft_token_ids[sequence] = (continuation * draft_length)[:draft_length]
        return draft_token_ids, []

    def remove_sequence(self, sequence: Sequence) -> None:
        self.match_states.pop(sequence, None)

    def _score_last_match(self, state: NgramMatchState, token_ids: array) -> None:
        """Updates the acceptance rates by comparing the last match's continuation with the tokens
        generated since. This needs no verification, so it covers unproposed matches too."""
        if state.match_length < MATCH_LENGTH_THRESHOLDS[0]:
            return
        start = state.ngram_index.num_tokens_at_last_match
        for depth in range(min(len(token_ids) - start, MAX_DRAFT_TOKENS)):
            is_correct = token_ids[state.match_position + depth] == token_ids[start + depth]
            length_class = _get_length_class(state.match_length + depth)
            state.acceptance_estimators[length_class].record_trials(
                accepted_count=is_correct, trial_count=1, decay=SEQUENCE_ACCEPTANCE_DECAY
            )
            self.acceptance_estimators[length_class].record_trials(
                accepted_count=is_correct, trial_count=1, decay=GLOBAL_ACCEPTANCE_DECAY
            )
            if not is_correct:
                return


def _get_length_class(match_length: int) -> int:
    return bisect.bisect_right(MATCH_LENGTH_THRESHOLDS, match_length) - 1
