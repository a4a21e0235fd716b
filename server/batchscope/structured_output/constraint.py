"""One sequence's state in its grammar, and the mask of the tokens that may come next."""

import time
from concurrent.futures import Future
from typing import TYPE_CHECKING

from batchscope.scheduler.sequence import Sequence

if TYPE_CHECKING:
    from llguidance import LLMatcher

SLOW_MASK_THRESHOLD_SECONDS = 1e-3  # a typical mask takes tens of microseconds
MASK_TIME_SMOOTHING = 1 / 8  # the latest mask's weight in the moving average


class GrammarConstraint:
    """Computes one sequence's token masks. The matcher's state is derived from the sequence's
    tokens alone, so an engine restart or a preemption is safe."""

    def __init__(self, compile_future: "Future[LLMatcher]", vocab_size: int) -> None:
        self.compile_future = compile_future
        self.vocab_size = vocab_size
        self.matcher: LLMatcher | None = None  # a private copy, made for the first mask
        self.num_consumed_tokens = 0  # output tokens that `matcher` has consumed
        self.error = ""
        self.mean_mask_seconds = 0.0  # an exponential moving average
        # A mask computed in the background. While it is set, the sequence gets no draft tokens.
        self.next_mask_future: Future[bytearray] | None = None

    @property
    def is_slow(self) -> bool:
        return self.mean_mask_seconds > SLOW_MASK_THRESHOLD_SECONDS

    def get_mask(self, sequence: Sequence, draft_token_ids: tuple[int, ...] = ()) -> bytearray:
        """Takes the mask of `next_mask_future` if that is set, and otherwise computes the mask."""
        future = self.next_mask_future
        self.next_mask_future = None
        return future.result() if future else self.compute_mask(sequence, draft_token_ids)

    def compute_mask(self, sequence: Sequence, draft_token_ids: tuple[int, ...] = ()) -> bytearray:
        """Returns a bit for each token id, lowest bit first, that is set if the token may follow
        `sequence` and `draft_token_ids`. Sets `error` if the grammar cannot be enforced."""
        start_time = time.thread_time()
        matcher, mask = self._run_matcher(sequence, draft_token_ids)
        if matcher.is_error():
            # The lexer's cache may be full, so retry with a new copy of the matcher.
            self.matcher = None
            self.num_consumed_tokens = 0
            matcher, mask = self._run_matcher(sequence, draft_token_ids)

        # llguidance's EOS has the id `vocab_size`. The request's stop tokens replace it.
        eos_byte, eos_bit = divmod(self.vocab_size, 8)
        can_stop = (mask[eos_byte] >> eos_bit) & 1
        mask[eos_byte] &= (1 << eos_bit) - 1
        can_continue = mask != bytes(len(mask))
        num_output_tokens = self.num_consumed_tokens + len(draft_token_ids)
        must_continue = can_continue and num_output_tokens < sequence.sampling_params.min_tokens
        if matcher.is_error() or not (can_stop or can_continue):
            cause = matcher.get_error().partition("\n")[0] or "no token fits"
            self.error = f"The schema could not be enforced to the end ({cause}). Simplify it."
            mask[:] = b"\xff" * len(mask)  # the engine fails the sequence, whatever is sampled
        elif can_stop and not must_continue:
            for token_id in sequence.sampling_params.stop_token_ids:
                mask[token_id >> 3] |= 1 << (token_id & 7)

        mask_seconds = time.thread_time() - start_time
        self.mean_mask_seconds += MASK_TIME_SMOOTHING * (mask_seconds - self.mean_mask_seconds)
        return mask

    def _run_matcher(
        self, sequence: Sequence, draft_token_ids: tuple[int, ...]
    ) -> tuple["LLMatcher", bytearray]:
        """Consumes the sequence's new tokens. Returns the matcher, and its bitmask after
        `draft_token_ids`, which are rolled back."""
        if self.matcher is None:
            self.matcher = self.compile_future.result().deep_copy()
        matcher = self.matcher
        start = sequence.num_prompt_tokens + self.num_consumed_tokens
        if new_token_ids := sequence.token_ids[start:].tolist():
            matcher.consume_tokens(new_token_ids)
            self.num_consumed_tokens += len(new_token_ids)
        # The sample after a draft token that the grammar forbids is discarded, so any mask will do.
        num_consumed_drafts = 0
        if draft_token_ids:
            num_consumed_drafts = matcher.try_consume_tokens(list(draft_token_ids))
        mask = bytearray(matcher.compute_bitmask())
        if num_consumed_drafts:
            matcher.rollback(num_consumed_drafts)
        return matcher, mask
