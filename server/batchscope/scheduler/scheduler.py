"""Continuous batching, with fairness between HTTP requests.

A step has a token budget, and each sequence needs its uncomputed tokens. Every decoding sequence
gets its one token, and prefills fill the rest of the budget. Chunked prefill, mixed steps and
recomputation after preemption all follow from that.

Prefills are scheduled in two passes. A quarter of their budget goes to the requests with the fewest
decoding sequences, in round-robin order, so that none starves. The rest goes to the requests with
the fewest tokens left to prefill, so that a short prompt does not wait for a long one.
"""

import heapq
from collections.abc import Callable
from typing import Literal

from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE, BlockPool
from batchscope.scheduler.output import SchedulerOutput
from batchscope.scheduler.prefill_queue import PrefillQueue
from batchscope.scheduler.running_batch import RunningBatch
from batchscope.scheduler.sequence import Sequence, SequenceChunk, SequenceStatus

SHORTEST_FIRST_BUDGET_FRACTION = 0.75


class Scheduler:
    def __init__(self, block_pool: BlockPool, max_batch_size: int) -> None:
        self.block_pool = block_pool
        self.prefill_queue = PrefillQueue()
        self.running = RunningBatch(block_pool, self.prefill_queue, max_batch_size)

    @property
    def decoding_sequences(self) -> list[Sequence]:
        """The sequences that can decode a token in the next step."""
        return [
            sequence
            for sequence in self.running.sequences
            if sequence.status is SequenceStatus.DECODING
            and sequence.num_uncomputed_tokens
            and not sequence.is_waiting_for_grammar
        ]

    def add_sequence(self, sequence: Sequence) -> None:
        """Queues a new sequence. Sequence ids must increase in order of arrival."""
        cached_blocks = self.block_pool.get_cached_blocks(sequence)
        sequence.num_cache_hit_tokens_at_arrival = BLOCK_SIZE * len(cached_blocks)
        self.prefill_queue.append(sequence)

    def schedule(self, token_budget: int) -> SchedulerOutput:
        """Chooses the next step's chunks, admitting and preempting sequences as needed."""
        output = SchedulerOutput(token_budget)
        for sequence in list(self.running.sequences):
            if sequence.num_tokens > BLOCK_SIZE * len(sequence.block_table):
                self.running.append_blocks_or_preempt(sequence, output)

        # Prefills are added first, because admitting one may preempt a decoding sequence.
        decoding_sequences = self.decoding_sequences[:token_budget]
        self.schedule_prefills(output, len(decoding_sequences))
        for sequence in decoding_sequences:
            if sequence.status is SequenceStatus.DECODING:
                output.schedule_chunk(sequence)

        chunks = output.chunk_by_sequence
        output.shared_context_tokens = self.block_pool.count_shared_context_tokens(chunks)
        if output.shared_context_tokens:
            # A backend can read a shared prefix once for sequences that are adjacent in the batch.
            ordered_sequences = sorted(chunks, key=lambda sequence: sequence.block_table)
            output.chunk_by_sequence = {
                sequence: chunks[sequence] for sequence in ordered_sequences
            }
        self.block_pool.assign_state_indices(output.chunk_by_sequence)
        return output

    def schedule_prefills(self, output: SchedulerOutput, num_decoding_sequences: int) -> None:
        """Spends the token budget on prefills, except one token for each decoding sequence."""
        if not self.prefill_queue.sequences_by_request:
            return
        output.token_budget -= num_decoding_sequences

        # Pass 1, fewest decoding sequences first: all but what is reserved for pass 2.
        reserved_tokens = int(SHORTEST_FIRST_BUDGET_FRACTION * output.token_budget)
        reserved_logprob_rows = int(SHORTEST_FIRST_BUDGET_FRACTION * output.prompt_logprob_budget)
        output.token_budget -= reserved_tokens
        output.prompt_logprob_budget -= reserved_logprob_rows
        self._schedule_prefills_by_priority(output, self._count_decoding_in_request)

        # Pass 2, shortest prefill first: the reserved part, and whatever pass 1 has left.
        output.token_budget += reserved_tokens
        output.prompt_logprob_budget += reserved_logprob_rows
        self._schedule_prefills_by_priority(output, self._estimate_prefill_tokens_in_request)

        output.token_budget += num_decoding_sequences

    def commit_chunk(
        self, chunk: SequenceChunk, token_id: int | None
    ) -> Literal["stop", "length"] | None:
        """Updates a sequence from a computed chunk, whose draft tokens must have been accepted.
        `token_id` is the sampled token, if any. Returns the finish reason, if the sequence ends.
        vLLM calls this `update_from_output`."""
        sequence = chunk.sequence
        if chunk.draft_token_ids:
            sequence.num_computed_tokens = chunk.end
            sequence.num_in_flight_tokens = 1  # `token_id`, which is appended below
        self.block_pool.cache_full_blocks(sequence, chunk.end)
        self.block_pool.commit_state_snapshots(chunk)
        if token_id is None:
            return None

        sequence.token_ids.append(token_id)
        sequence.num_in_flight_tokens -= 1
        if token_id in sequence.sampling_params.stop_token_ids:
            self.finish_sequence(sequence)
            return "stop"
        if len(sequence.token_ids) == sequence.max_total_tokens:
            self.finish_sequence(sequence)
            return "length"
        return None

    def finish_sequence(self, sequence: Sequence, invalidate_cache: bool = False) -> None:
        """Removes an unfinished sequence. `invalidate_cache` also drops its blocks from the prefix
        cache, because a failed sequence's KV may be wrong."""
        if sequence.status is not SequenceStatus.DECODING:
            self.prefill_queue.remove(sequence)
        if sequence.is_running:
            self.running.remove_sequence(sequence, invalidate_cache)
        sequence.status = SequenceStatus.FINISHED

    def _schedule_prefills_by_priority(
        self, output: SchedulerOutput, get_priority: Callable[[Sequence], int]
    ) -> None:
        """`get_priority` ranks a request by its first queued sequence. The lowest value goes first,
        and ties go in round-robin order. After an admission fails, a pass tries no more."""
        sequences_by_request = self.prefill_queue.sequences_by_request
        can_admit = not output.is_admission_closed
        first_sequences = [
            sequences[0]
            for sequences in sequences_by_request.values()
            if can_admit or sequences[0].is_running
        ]
        heap = [
            (get_priority(sequence), queue_index, sequence)
            for queue_index, sequence in enumerate(first_sequences)
        ]
        heapq.heapify(heap)
        while heap and output.token_budget:
            _, queue_index, queued_sequence = heapq.heappop(heap)
            # A preemption may have put another of the request's sequences in front.
            request_id = queued_sequence.request_id
            sequence = sequences_by_request[request_id][0]
            is_out_of_logprob_rows = (
                sequence.num_remaining_prompt_logprobs and not output.prompt_logprob_budget
            )
            if sequence.is_waiting_for_grammar or is_out_of_logprob_rows:
                continue

            if can_admit and not sequence.is_running:
                can_admit = self.running.try_admit_sequence(sequence, output)
            if not sequence.is_running:
                # Admission failed, so keep only running prefills. A sorted list is a valid heap.
                heap = sorted(
                    (priority, index, other)
                    for priority, index, other in heap
                    if sequences_by_request[other.request_id][0].is_running
                )
                continue

            is_prefill_complete = output.schedule_chunk(sequence)
            if is_prefill_complete:
                self.prefill_queue.finish_prefill(sequence)
                sequence.status = SequenceStatus.DECODING
                if next_sequence := self.prefill_queue.get_first_sequence(request_id):
                    next_index = queue_index + len(first_sequences)  # last among equal priorities
                    heapq.heappush(heap, (get_priority(next_sequence), next_index, next_sequence))

    def _count_decoding_in_request(self, first_sequence: Sequence) -> int:
        num_running = self.running.num_running_by_request[first_sequence.request_id]
        return num_running - 1 if first_sequence.is_running else num_running

    def _estimate_prefill_tokens_in_request(self, first_sequence: Sequence) -> int:
        """Assumes that the request's other queued prompts are as long as its first."""
        tokens_per_prompt = (
            first_sequence.num_tokens - first_sequence.num_cache_hit_tokens_at_arrival
        )
        num_queued = len(self.prefill_queue.sequences_by_request[first_sequence.request_id])
        if first_sequence.is_running:
            return first_sequence.num_uncomputed_tokens + tokens_per_prompt * (num_queued - 1)
        return tokens_per_prompt * num_queued
