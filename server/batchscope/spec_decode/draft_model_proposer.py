"""Draft tokens from a smaller model, sampled with the request's own parameters and random numbers.

The draft model has its own KV cache, and prefills a sequence only once draft tokens are requested
for it. So a draft model that does not pay costs no time.
"""

from array import array
from collections.abc import Mapping

from msgspec.structs import replace

from batchscope.cost_model.interface import StepTimeModel
from batchscope.model_config.workload import StepWorkload
from batchscope.protocol import DraftPassRecord
from batchscope.scheduler.kv_cache.block_pool import BlockPool
from batchscope.scheduler.sequence import Sequence, SequenceChunk
from batchscope.spec_decode.proposer import (
    MAX_DRAFT_TOKENS,
    AcceptanceEstimator,
    DraftEstimate,
    Proposer,
)
from batchscope.worker.interface import ModelRunner, PendingStep

ACCEPTANCE_PRIOR = 0.75
# Evidence decays with every output token, proposed or not, so a poor draft is retried now and then.
SEQUENCE_ACCEPTANCE_DECAY = 0.96
GLOBAL_ACCEPTANCE_DECAY = 0.998
# A sequence is expected to generate this many more tokens, or as many as it has so far if more.
TYPICAL_OUTPUT_TOKENS = 128
MIN_TOKEN_BUDGET = 64
MIN_TOKEN_BUDGET_PER_SEQUENCE = 4


class DraftSequenceState:
    """The draft model's copy of a sequence. Its first `num_verified_tokens` tokens are the target
    model's, and the rest are draft tokens."""

    def __init__(self, sequence: Sequence, vocab_size: int) -> None:
        target_params = sequence.sampling_params
        logit_bias = target_params.logit_bias or {}
        sampling_params = replace(
            target_params,
            logprobs=None,
            return_prompt_logprobs=False,
            logit_bias={
                token_id: bias for token_id, bias in logit_bias.items() if token_id < vocab_size
            },
            stop_token_ids=frozenset(
                token_id for token_id in target_params.stop_token_ids if token_id < vocab_size
            ),
        )
        self.draft_sequence = Sequence(
            id=sequence.id,
            token_ids=array("i"),
            num_prompt_tokens=sequence.num_prompt_tokens,
            sampling_params=sampling_params,
        )
        self.vocab_size = vocab_size
        self.num_verified_tokens = 0
        self.acceptance_estimator = AcceptanceEstimator()
        self.num_tokens_at_last_decay = len(sequence.token_ids)

    def sync_tokens(self, target_token_ids: array) -> None:
        """Copies the target's tokens, and keeps the KV of the draft tokens that were accepted."""
        draft_sequence = self.draft_sequence
        max_reusable_tokens = min(draft_sequence.num_computed_tokens, len(target_token_ids) - 1)
        num_matching_tokens = self.num_verified_tokens
        while (
            num_matching_tokens < max_reusable_tokens
            and draft_sequence.token_ids[num_matching_tokens]
            == target_token_ids[num_matching_tokens]
        ):
            num_matching_tokens += 1

        new_token_ids = target_token_ids[self.num_verified_tokens :]
        if max(new_token_ids, default=0) >= self.vocab_size:  # the target's vocabulary is padded
            new_token_ids = array(
                "i", (token_id if token_id < self.vocab_size else 0 for token_id in new_token_ids)
            )
        draft_sequence.token_ids[self.num_verified_tokens :] = new_token_ids
        draft_sequence.num_computed_tokens = min(max_reusable_tokens, num_matching_tokens)
        self.num_verified_tokens = len(target_token_ids)


class DraftModelProposer(Proposer):
    """All three arguments are the draft model's own."""

    def __init__(
        self, runner: ModelRunner, block_pool: BlockPool, step_time_model: StepTimeModel
    ) -> None:
        self.runner = runner
        self.block_pool = block_pool
        self.step_time_model = step_time_model
        self.step_limits = runner.step_limits
        one_token = step_time_model.cost_counter(StepWorkload(prefill_tokens=1))
        self.prefill_seconds_per_token = one_token.linears.flops / step_time_model.hardware.flops
        self.draft_states: dict[Sequence, DraftSequenceState] = {}
        self.acceptance_estimator = AcceptanceEstimator()

    def estimate_draft(self, sequence: Sequence) -> DraftEstimate | None:
        num_tokens = len(sequence.token_ids)
        max_length = min(MAX_DRAFT_TOKENS, self.step_limits.max_context_tokens - num_tokens)
        if max_length <= 0:
            return None
        if sequence not in self.draft_states:
            vocab_size = self.runner.model_config.vocab_size
            self.draft_states[sequence] = DraftSequenceState(sequence, vocab_size)
        state = self.draft_states[sequence]

        num_new_tokens = num_tokens - state.num_tokens_at_last_decay
        state.num_tokens_at_last_decay = num_tokens
        state.acceptance_estimator.record_trials(0, 0, SEQUENCE_ACCEPTANCE_DECAY**num_new_tokens)
        self.acceptance_estimator.record_trials(0, 0, GLOBAL_ACCEPTANCE_DECAY**num_new_tokens)
        global_probability = self.acceptance_estimator.estimate_probability(ACCEPTANCE_PRIOR)
        probability = state.acceptance_estimator.estimate_probability(global_probability)

        # A forward pass is shared by all sequences that could take part in it.
        predict_seconds = self.step_time_model.predict_seconds
        batch_size = len(self.draft_states)
        fixed_seconds = predict_seconds(StepWorkload.from_decode_batch(1, 0))
        batch_seconds = predict_seconds(StepWorkload.from_decode_batch(batch_size, num_tokens))
        seconds_per_token = (batch_seconds - fixed_seconds) / batch_size
        seconds_per_token += self._amortize_prefill_seconds(sequence, state)
        return DraftEstimate(
            acceptance_probabilities=[probability] * max_length,
            seconds_per_token=seconds_per_token,
            seconds_per_pass=fixed_seconds,
        )

    def propose_tokens(
        self, draft_lengths: Mapping[Sequence, int], step_seconds: float
    ) -> tuple[dict[Sequence, list[int]], list[DraftPassRecord]]:
        chunks, target_by_draft = self._schedule_first_pass(draft_lengths, step_seconds)
        last_position_by_draft = {
            draft_sequence: len(sequence.token_ids) + draft_lengths[sequence] - 1
            for draft_sequence, sequence in target_by_draft.items()
        }

        draft_passes = []
        previous_pass: PendingStep | None = None
        while chunks or previous_pass:
            # As in the engine, a pass is launched before the previous one's output is processed.
            launched_pass = self._launch_pass(chunks) if chunks else None
            if previous_pass:
                draft_passes.append(self._process_pass_output(previous_pass))
            previous_pass = launched_pass
            chunks = [
                SequenceChunk(
                    chunk.sequence, start=chunk.end, end=chunk.end + 1, should_sample=True
                )
                for chunk in chunks
                if chunk.should_sample and chunk.end < last_position_by_draft[chunk.sequence]
            ]

        drafts = {}
        for draft_sequence, sequence in target_by_draft.items():
            self.block_pool.cache_full_blocks(draft_sequence, len(sequence.token_ids))
            drafts[sequence] = draft_sequence.token_ids[len(sequence.token_ids) :].tolist()
        return drafts, draft_passes

    def record_acceptance(
        self, sequence: Sequence, num_draft_tokens: int, num_accepted_tokens: int
    ) -> None:
        # The draft tokens after the first rejected one are no evidence either way.
        trial_count = min(num_draft_tokens, num_accepted_tokens + 1)
        for estimator in (
            self.draft_states[sequence].acceptance_estimator,
            self.acceptance_estimator,
        ):
            estimator.record_trials(num_accepted_tokens, trial_count, decay=1)

    def remove_sequence(self, sequence: Sequence) -> None:
        if state := self.draft_states.pop(sequence, None):
            self.block_pool.free_sequence(state.draft_sequence)

    def _amortize_prefill_seconds(self, sequence: Sequence, state: DraftSequenceState) -> float:
        """The draft model's outstanding prefill, divided by the output tokens still expected."""
        num_tokens = len(sequence.token_ids)
        num_computed_tokens = max(
            state.draft_sequence.num_computed_tokens, sequence.num_cache_hit_tokens or 0
        )
        num_prefill_tokens = num_tokens - num_computed_tokens
        if num_prefill_tokens <= MAX_DRAFT_TOKENS + 1:
            return 0.0
        expected_tokens = max(TYPICAL_OUTPUT_TOKENS, num_tokens - sequence.num_prompt_tokens)
        remaining_tokens = min(expected_tokens, sequence.max_total_tokens - num_tokens)
        prefill = StepWorkload().add_prefill_chunk(num_computed_tokens, num_prefill_tokens)
        return self.step_time_model.predict_seconds(prefill) / remaining_tokens

    def _schedule_first_pass(
        self, draft_lengths: Mapping[Sequence, int], step_seconds: float
    ) -> tuple[list[SequenceChunk], dict[Sequence, Sequence]]:
        """Returns the pass's chunks, and each draft sequence's target sequence. A long prompt is
        prefilled over several steps, so that it does not stall the decoding sequences."""
        token_budget = max(
            int(step_seconds / self.prefill_seconds_per_token),
            MIN_TOKEN_BUDGET_PER_SEQUENCE * len(draft_lengths),
            MIN_TOKEN_BUDGET,
        )
        token_budget = min(token_budget, self.step_limits.max_tokens)
        chunks = []
        target_by_draft = {}
        for sequence, draft_length in draft_lengths.items():
            if not token_budget:
                break
            draft_sequence = self._allocate_draft_sequence(sequence, draft_length)
            if draft_sequence is None:
                continue
            start = draft_sequence.num_computed_tokens
            end = min(len(draft_sequence.token_ids), start + token_budget)
            should_sample = end == len(draft_sequence.token_ids)
            chunks.append(SequenceChunk(draft_sequence, start, end, should_sample))
            target_by_draft[draft_sequence] = sequence
            token_budget -= end - start
        return chunks, target_by_draft

    def _allocate_draft_sequence(self, sequence: Sequence, draft_length: int) -> Sequence | None:
        """Returns the up-to-date draft sequence, with blocks for `draft_length` more tokens; or
        None if the draft model's KV cache is full."""
        block_pool = self.block_pool
        state = self.draft_states[sequence]
        state.sync_tokens(sequence.token_ids)
        draft_sequence = state.draft_sequence
        if not draft_sequence.block_table:
            cached_blocks = block_pool.get_cached_blocks(draft_sequence)
            num_new_blocks = block_pool.get_num_blocks_to_allocate(draft_sequence, cached_blocks)
            if block_pool.num_used_blocks + num_new_blocks > block_pool.num_blocks:
                return None
            block_pool.allocate_sequence(draft_sequence, cached_blocks)
        if not block_pool.try_append_blocks(draft_sequence, block_pool.num_blocks, draft_length):
            return None
        return draft_sequence

    def _launch_pass(self, chunks: list[SequenceChunk]) -> PendingStep:
        sequences = [chunk.sequence for chunk in chunks]
        return self.runner.launch_step(
            chunks, self.block_pool.count_shared_context_tokens(sequences)
        )

    def _process_pass_output(self, pending_pass: PendingStep) -> DraftPassRecord:
        result = pending_pass.wait_for_result()
        for chunk, output in zip(result.chunks, result.outputs):
            chunk.sequence.num_computed_tokens = chunk.end
            if output.token_id is not None:
                # FAILED_TOKEN_ID becomes token 0, which the target model will most likely reject.
                chunk.sequence.token_ids.append(max(0, output.token_id))
        prediction = self.step_time_model.predict_breakdown(result.workload)
        self.step_time_model.observe_step(result.workload, result.seconds)
        return DraftPassRecord(
            workload=result.workload,
            seconds=result.seconds,
            attention_seconds=result.attention_seconds,
            predicted=prediction,
        )
