"""What one step will compute."""

from dataclasses import dataclass, field

from batchscope.scheduler.sequence import Sequence, SequenceChunk

MAX_PROMPT_LOGPROB_ROWS = 64  # for each step; it bounds the logits that prompt logprobs need


@dataclass
class SchedulerOutput:
    """The scheduler fills this, and spends the two budgets as it goes."""

    token_budget: int
    prompt_logprob_budget: int = MAX_PROMPT_LOGPROB_ROWS
    chunk_by_sequence: dict[Sequence, SequenceChunk] = field(default_factory=dict)
    # Each admitted sequence, with the number of its tokens that hit the prefix cache.
    admitted: list[tuple[Sequence, int]] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)
    is_out_of_blocks: bool = False  # a sequence waits, or was preempted, for lack of KV blocks
    is_batch_full: bool = False  # a sequence waits because max_batch_size is reached
    is_admission_closed: bool = False  # no further sequence may be admitted in this step
    blocked_sequence_id: int | None = None  # waits for blocks; only later arrivals may be admitted
    shared_context_tokens: int = 0  # tokens in blocks that another scheduled sequence reads too

    @property
    def chunks(self) -> list[SequenceChunk]:
        return list(self.chunk_by_sequence.values())

    def schedule_chunk(self, sequence: Sequence) -> bool:
        """Schedules as many of the sequence's uncomputed tokens as the budgets allow, and counts
        them as computed. Returns whether that was all of them, so that the step samples."""
        start = sequence.num_computed_tokens
        num_uncomputed_tokens = sequence.num_uncomputed_tokens
        end = start + min(num_uncomputed_tokens, self.token_budget)

        logprob_start = sequence.num_prompt_logprobs
        if sequence.num_remaining_prompt_logprobs:
            if sequence.num_remaining_prompt_logprobs > self.prompt_logprob_budget:
                end = min(end, logprob_start + self.prompt_logprob_budget)
            logprob_end = min(end, sequence.num_prompt_tokens - 1)
            sequence.num_prompt_logprobs = max(logprob_start, logprob_end)
            self.prompt_logprob_budget -= sequence.num_prompt_logprobs - logprob_start

        should_sample = end - start == num_uncomputed_tokens
        if should_sample:
            sequence.num_in_flight_tokens += 1
        sequence.num_computed_tokens = end
        self.token_budget -= end - start

        # Prefills are scheduled in two passes, so the sequence may have a chunk already.
        if earlier_chunk := self.chunk_by_sequence.get(sequence):
            start = earlier_chunk.start
            logprob_start = earlier_chunk.prompt_logprob_positions.start
        if end > start:
            logprob_positions = range(logprob_start, sequence.num_prompt_logprobs)
            chunk = SequenceChunk(sequence, start, end, should_sample, logprob_positions)
            self.chunk_by_sequence[sequence] = chunk
        return should_sample

    def add_draft_tokens(self, sequence: Sequence, draft_token_ids: list[int]) -> None:
        """Extends the sequence's chunk. A draft token counts as computed only once it is accepted,
        so a rejection needs no rollback."""
        chunk = self.chunk_by_sequence[sequence]
        self.chunk_by_sequence[sequence] = chunk._replace(
            end=chunk.end + len(draft_token_ids), draft_token_ids=tuple(draft_token_ids)
        )
