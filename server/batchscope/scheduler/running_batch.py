"""The running sequences: admission and preemption.

When the batch is full or KV blocks run out, the request with the most running sequences loses its
newest one. A preempted sequence frees its blocks, and is recomputed later. The oldest running
sequence is never preempted, so it always makes progress.
"""

from collections import Counter

from batchscope.scheduler.kv_cache.block_pool import BlockPool
from batchscope.scheduler.output import SchedulerOutput
from batchscope.scheduler.prefill_queue import PrefillQueue
from batchscope.scheduler.sequence import Sequence, SequenceStatus

# To admit a sequence, only a request with this many more running sequences is preempted. With a
# difference of one, two requests would preempt each other forever.
MIN_RUNNING_COUNT_DIFFERENCE = 2


class RunningBatch:
    def __init__(
        self, block_pool: BlockPool, prefill_queue: PrefillQueue, max_batch_size: int
    ) -> None:
        self.block_pool = block_pool
        self.prefill_queue = prefill_queue
        self.max_batch_size = max_batch_size
        self.block_limit = block_pool.num_blocks  # the demo lowers it to show preemption
        self.sequences: list[Sequence] = []  # in order of admission
        self.num_running_by_request: Counter[int] = Counter()

    def admit_sequence(self, sequence: Sequence, cached_blocks: list[int]) -> None:
        """Allocates the sequence's blocks, starting with its prefix cache hits."""
        self.block_pool.allocate_sequence(sequence, cached_blocks)
        self.sequences.append(sequence)
        self.num_running_by_request[sequence.request_id] += 1
        sequence.status = SequenceStatus.PREFILLING

    def remove_sequence(self, sequence: Sequence, invalidate_cache: bool = False) -> None:
        """Frees the sequence's blocks. The caller sets its new status."""
        self.sequences.remove(sequence)
        self.num_running_by_request[sequence.request_id] -= 1
        if not self.num_running_by_request[sequence.request_id]:
            del self.num_running_by_request[sequence.request_id]
        self.block_pool.free_sequence(sequence, invalidate_cache)

    def try_admit_sequence(self, sequence: Sequence, scheduler_output: SchedulerOutput) -> bool:
        """Admits a waiting sequence, preempting requests with more running sequences if that frees
        enough. Otherwise records in `scheduler_output` what it waits for, and returns False."""
        if scheduler_output.is_admission_closed:
            return False
        blocked_sequence_id = scheduler_output.blocked_sequence_id
        if blocked_sequence_id is not None and sequence.id <= blocked_sequence_id:
            return False
        block_pool = self.block_pool
        cached_blocks = block_pool.get_cached_blocks(sequence)
        num_new_blocks = block_pool.get_num_blocks_to_allocate(sequence, cached_blocks)
        block_limit = self._get_block_limit(is_oldest=not self.sequences)
        num_excess_blocks = block_pool.num_used_blocks + num_new_blocks - block_limit
        num_excess_sequences = len(self.sequences) + 1 - self.max_batch_size

        def count_needed_preemptions(candidates: list[Sequence]) -> int:
            """Exceeds len(candidates) if preempting all of them would not be enough."""
            count_for_blocks = block_pool.get_num_sequences_to_preempt(
                candidates, num_excess_blocks, pinned_blocks=cached_blocks
            )
            return max(num_excess_sequences, count_for_blocks)

        was_just_preempted = sequence in scheduler_output.preempted
        if was_just_preempted or num_excess_blocks > 0 or num_excess_sequences > 0:
            num_running = self.num_running_by_request[sequence.request_id]
            min_running = num_running + MIN_RUNNING_COUNT_DIFFERENCE
            candidates = self._list_preemption_candidates(scheduler_output, min_running)
            preemption_count = count_needed_preemptions(candidates)
            if was_just_preempted or preemption_count > len(candidates):
                if num_excess_sequences > 0:
                    scheduler_output.is_batch_full = True
                    scheduler_output.is_admission_closed = True
                    return False
                scheduler_output.is_out_of_blocks = True
                scheduler_output.blocked_sequence_id = sequence.id
                # Later arrivals may overtake this sequence. But once their blocks alone would be
                # enough for it, admission stops until they finish, so that it cannot starve.
                later_arrivals = [other for other in self.sequences if other.id > sequence.id]
                if count_needed_preemptions(later_arrivals) <= len(later_arrivals):
                    scheduler_output.is_admission_closed = True
                return False
            for candidate in candidates[:preemption_count]:
                self.preempt_sequence(candidate, scheduler_output)

        self.admit_sequence(sequence, cached_blocks)
        scheduler_output.admitted.append((sequence, sequence.num_computed_tokens))
        return True

    def append_blocks_or_preempt(
        self, sequence: Sequence, scheduler_output: SchedulerOutput
    ) -> None:
        """Allocates a block for the sequence's next token, preempting until one is free. The
        sequence itself may be the one that is preempted."""
        while sequence.is_running and sequence.num_uncomputed_tokens:
            block_limit = self._get_block_limit(is_oldest=sequence is self.sequences[0])
            if self.block_pool.try_append_blocks(sequence, block_limit):
                return
            candidates = self._list_preemption_candidates(scheduler_output, min_running=1)
            self.preempt_sequence(candidates[0], scheduler_output)
            scheduler_output.is_out_of_blocks = True

    def preempt_sequence(self, sequence: Sequence, scheduler_output: SchedulerOutput) -> None:
        self.prefill_queue.requeue_preempted(sequence)
        self.remove_sequence(sequence)
        sequence.status = SequenceStatus.WAITING
        scheduler_output.preempted.append(sequence)

    def _get_block_limit(self, is_oldest: bool) -> int:
        # `block_limit` may be less than one sequence needs, and the oldest still has to finish.
        return self.block_pool.num_blocks if is_oldest else self.block_limit

    def _list_preemption_candidates(
        self, scheduler_output: SchedulerOutput, min_running: int
    ) -> list[Sequence]:
        """In preemption order: always the newest sequence of the request that has the most, for as
        long as that request has at least `min_running`. Scheduled sequences are left out."""
        seen_by_request: Counter[int] = Counter()
        ranked_indices = []
        for index, sequence in enumerate(self.sequences):
            seen_by_request[sequence.request_id] += 1
            rank_in_request = seen_by_request[sequence.request_id]
            is_scheduled = sequence in scheduler_output.chunk_by_sequence
            if index > 0 and rank_in_request >= min_running and not is_scheduled:
                ranked_indices.append((rank_in_request, index))
        return [self.sequences[index] for _, index in sorted(ranked_indices, reverse=True)]
