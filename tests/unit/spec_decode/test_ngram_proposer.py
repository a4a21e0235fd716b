"""Prompt lookup: the n-gram index, and the proposer that uses it."""

import random
from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from batchscope.scheduler.sequence import SamplingParams, Sequence
from batchscope.spec_decode.ngram_proposer import MATCH_LENGTH_THRESHOLDS, NgramIndex, NgramProposer


class ReadCountingArray(array):
    read_count = 0

    def __getitem__(self, index):
        value = super().__getitem__(index)
        self.read_count += len(value) if isinstance(index, slice) else 1
        return value


def make_sequence(sequence_id, token_ids):
    return Sequence(
        sequence_id, array("i", token_ids), num_prompt_tokens=1, sampling_params=SamplingParams()
    )


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    vocab_size=st.integers(2, 30),
    tokens_per_step=st.sampled_from([1, 5, 40]),
)
def test_every_match_is_exact_and_a_repeated_passage_is_found(seed, vocab_size, tokens_per_step):
    rng = random.Random(seed)
    filler = rng.choices(range(vocab_size), k=200)
    passage = rng.sample(range(100, 10**5), 40)
    all_token_ids = filler[:90] + passage + filler[90:] + passage[:30]
    token_ids = array("i")
    index = NgramIndex(token_ids)
    for start in range(0, len(all_token_ids), tokens_per_step):
        token_ids.extend(all_token_ids[start : start + tokens_per_step])
        position, length = index.find_longest_match()
        assert position < len(token_ids)
        assert token_ids[position - length : position] == token_ids[len(token_ids) - length :]
    assert position == 120
    assert length == MATCH_LENGTH_THRESHOLDS[-1]


def test_lookup_cost_does_not_grow_with_the_context():
    def count_token_reads(context_tokens):
        token_ids = ReadCountingArray("i", range(context_tokens))
        index = NgramIndex(token_ids)
        index.find_longest_match()
        token_ids.read_count = 0
        for token_id in range(5, 55):
            token_ids.append(token_id)
            index.find_longest_match()
        return token_ids.read_count

    assert count_token_reads(100_000) <= 1.2 * count_token_reads(200)


def test_lookup_never_uses_the_tokens_of_another_sequence():
    proposer = NgramProposer()
    passage = list(range(50))
    sequence = make_sequence(0, passage + passage[:10])
    assert proposer.estimate_draft(sequence)
    drafts, _ = proposer.propose_tokens({sequence: 3}, step_seconds=0)
    assert drafts == {sequence: [10, 11, 12]}
    assert proposer.estimate_draft(make_sequence(1, passage[:10])) is None
