"""Invariants of the scheduler and the block pool under random load, over a fake KV cache."""

from array import array
from collections import Counter, defaultdict
from typing import NamedTuple

from hypothesis import given, settings
from hypothesis import strategies as st

from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE, BlockPool
from batchscope.scheduler.output import MAX_PROMPT_LOGPROB_ROWS
from batchscope.scheduler.scheduler import Scheduler
from batchscope.scheduler.sequence import SamplingParams, Sequence, SequenceStatus

STOP_TOKEN_ID = 0
MAX_STEP_COUNT = 5000


class SequenceSpec(NamedTuple):
    arrival_step: int
    request_id: int
    prefix_id: int  # prompts with the same `prefix_id` share their prefix
    prompt_tokens: int
    max_tokens: int
    cache_salt: str
    return_prompt_logprobs: bool
    abort_after_steps: int | None

    def create_sequence(self, sequence_id):
        first_token_id = 1000 * self.prefix_id
        return Sequence(
            id=sequence_id,
            token_ids=array("i", range(first_token_id, first_token_id + self.prompt_tokens)),
            num_prompt_tokens=self.prompt_tokens,
            sampling_params=SamplingParams(
                max_tokens=self.max_tokens,
                stop_token_ids=frozenset([STOP_TOKEN_ID]),
                cache_salt=self.cache_salt,
                return_prompt_logprobs=self.return_prompt_logprobs,
            ),
            request_id=self.request_id,
        )


SEQUENCE_SPECS = st.builds(
    SequenceSpec,
    arrival_step=st.integers(0, 30),
    request_id=st.integers(0, 3),
    prefix_id=st.integers(1, 3),
    prompt_tokens=st.integers(1, 130) | st.sampled_from([32, 64, 96]),
    max_tokens=st.integers(1, 60),
    cache_salt=st.sampled_from(["", "", "other"]),
    return_prompt_logprobs=st.booleans(),
    abort_after_steps=st.none() | st.integers(0, 40),
)


class FakeModel:
    """Stores in each KV slot a hash of the whole prefix that the slot was computed from."""

    def __init__(self, block_pool):
        self.block_pool = block_pool
        self.prefix_hash_by_slot = {}
        self.last_sampled_token_ids = {}  # by sequence
        self.scored_positions = defaultdict(list)  # by sequence

    def compute_chunk(self, chunk):
        """Asserts that `chunk` reads only its own prefix's KV, and writes only to private, uncached
        blocks. Returns the sampled token id, or None if the chunk does not sample."""
        sequence = chunk.sequence
        token_ids = sequence.token_ids[: chunk.end].tolist()
        if len(token_ids) < chunk.end:  # the last token is still in flight
            token_ids.append(self.last_sampled_token_ids[sequence])
        assert len(token_ids) == chunk.end

        prefix_hash = hash(sequence.sampling_params.cache_salt)
        for position, token_id in enumerate(token_ids):
            prefix_hash = hash((prefix_hash, token_id))
            block_id = sequence.block_table[position // BLOCK_SIZE]
            slot = block_id * BLOCK_SIZE + position % BLOCK_SIZE
            if position >= chunk.start:
                assert self.block_pool.ref_counts[block_id] == 1
                assert block_id not in self.block_pool.block_id_to_hash
                self.prefix_hash_by_slot[slot] = prefix_hash
            assert self.prefix_hash_by_slot[slot] == prefix_hash

        for position in chunk.prompt_logprob_positions:
            assert chunk.start <= position < chunk.end
            self.scored_positions[sequence].append(position)
        if not chunk.should_sample:
            return None
        self.last_sampled_token_ids[sequence] = (sum(token_ids) + sequence.id) % 50
        return self.last_sampled_token_ids[sequence]


def assert_block_pool_is_consistent(pool, running_sequences):
    assert pool.ref_counts == Counter(
        block_id for sequence in running_sequences for block_id in sequence.block_table
    )
    assert pool.num_shared_refs == sum(pool.ref_counts.values()) - pool.num_used_blocks
    touched_blocks = sorted([*pool.ref_counts, *pool.evictable_blocks, *pool.free_blocks])
    assert touched_blocks == list(range(pool.num_resident_blocks))
    assert pool.num_resident_blocks <= pool.num_blocks

    inverse = {block_id: block_hash for block_hash, block_id in pool.hash_to_block_id.items()}
    assert inverse == pool.block_id_to_hash
    cached_blocks = set(pool.block_id_to_hash)
    assert cached_blocks.issuperset(pool.evictable_blocks)
    assert cached_blocks.isdisjoint(pool.free_blocks)


def assert_queues_are_consistent(scheduler):
    running = scheduler.running
    assert running.num_running_by_request == Counter(
        sequence.request_id for sequence in running.sequences
    )
    queued_sequences = list(scheduler.prefill_queue)
    assert len(set(queued_sequences)) == len(queued_sequences)
    for request_sequences in scheduler.prefill_queue.sequences_by_request.values():
        assert request_sequences
        assert not any(sequence.block_table for sequence in list(request_sequences)[1:])


def assert_statuses_are_consistent(scheduler, added_sequences):
    """A status follows from whether the sequence holds blocks and is in the prefill queue."""
    queued_sequences = set(scheduler.prefill_queue)
    for sequence in added_sequences:
        has_blocks = bool(sequence.block_table)
        if sequence in queued_sequences:
            expected_status = SequenceStatus.PREFILLING if has_blocks else SequenceStatus.WAITING
        else:
            expected_status = SequenceStatus.DECODING if has_blocks else SequenceStatus.FINISHED
        assert sequence.status is expected_status
        assert (sequence in scheduler.running.sequences) == has_blocks


@settings(max_examples=250)
@given(
    specs=st.lists(SEQUENCE_SPECS, min_size=1, max_size=14),
    num_blocks=st.integers(6, 24),
    num_initial_blocks=st.sampled_from([None, 0, 4]),
    token_budget=st.integers(6, 200),
    max_batch_size=st.integers(1, 6),
    enable_overlap=st.booleans(),
)
def test_no_block_leaks_or_has_two_writers_and_every_sequence_finishes(
    specs, num_blocks, num_initial_blocks, token_budget, max_batch_size, enable_overlap
):
    block_pool = BlockPool(num_blocks, num_initial_blocks)
    scheduler = Scheduler(block_pool, max_batch_size)
    model = FakeModel(block_pool)
    specs = sorted(specs, key=lambda spec: spec.arrival_step)
    sequences = [spec.create_sequence(sequence_id) for sequence_id, spec in enumerate(specs)]
    added_sequences = []
    aborted_sequences = set()
    in_flight_results = []

    for step_index in range(MAX_STEP_COUNT):
        for sequence, spec in zip(sequences, specs):
            age_steps = step_index - spec.arrival_step
            if age_steps == 0:
                scheduler.add_sequence(sequence)
                added_sequences.append(sequence)
            if age_steps == spec.abort_after_steps and not sequence.is_finished:
                scheduler.finish_sequence(sequence)
                aborted_sequences.add(sequence)

        chunks = scheduler.schedule(token_budget).chunks
        assert sum(chunk.end - chunk.start for chunk in chunks) <= token_budget
        assert len(chunks) <= len(scheduler.running.sequences) <= max_batch_size
        logprob_row_count = sum(len(chunk.prompt_logprob_positions) for chunk in chunks)
        assert logprob_row_count <= MAX_PROMPT_LOGPROB_ROWS
        assert_statuses_are_consistent(scheduler, added_sequences)

        results = [(chunk, model.compute_chunk(chunk)) for chunk in chunks]
        if enable_overlap:  # a step is committed only after the next one is scheduled
            results, in_flight_results = in_flight_results, results
        for chunk, token_id in results:
            if not chunk.sequence.is_finished:
                scheduler.commit_chunk(chunk, token_id)

        assert_block_pool_is_consistent(block_pool, scheduler.running.sequences)
        assert_queues_are_consistent(scheduler)
        assert_statuses_are_consistent(scheduler, added_sequences)
        if all(sequence.is_finished for sequence in sequences):
            break

    assert all(sequence.is_finished for sequence in sequences)
    assert not block_pool.num_used_blocks
    for sequence in set(sequences) - aborted_sequences:
        has_stopped = sequence.token_ids[-1] == STOP_TOKEN_ID
        assert has_stopped or len(sequence.token_ids) == sequence.max_total_tokens
        if sequence.sampling_params.return_prompt_logprobs:
            assert model.scored_positions[sequence] == list(range(sequence.num_prompt_tokens - 1))
        else:
            assert not model.scored_positions[sequence]
