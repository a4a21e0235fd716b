"""The workload of an engine step, and the cost of an op in FLOPs and bytes of memory traffic."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec


class StepLimits(NamedTuple):
    """Upper bounds on the size of one step."""

    max_tokens: int
    max_sequences: int
    max_logit_rows: int
    max_context_tokens: int


class StepWorkload(msgspec.Struct, array_like=True):
    """The token counts that determine the cost of a step, summed over its sequences.

    A row is one input token of the forward pass. A pair is a (query, key) pair in attention."""

    decode_row_count: int = 0
    # Tokens that the decode rows attend to, including those rows themselves.
    decode_context_tokens: int = 0
    prefill_tokens: int = 0
    prefill_context_tokens: int = 0
    # Pairs of the prefill rows under the causal mask.
    prefill_pair_count: int = 0
    logit_row_count: int = 0
    # Decode and prefill context tokens in blocks that another sequence of the step also reads.
    shared_context_tokens: int = 0
    # Rows that verify draft tokens, in addition to the decode rows.
    draft_token_count: int = 0
    # Pairs of the draft rows that decode_context_tokens does not already include.
    draft_pair_count: int = 0
    # Sequences that the prefill tokens belong to.
    prefill_sequence_count: int = 0
    # Context tokens and pairs that a layer with a sliding window skips.
    out_of_window_tokens: int = 0
    out_of_window_pair_count: int = 0
    # Distinct experts selected, summed over the layers. It is 0 if no router has run, and the cost
    # model then uses the expected number.
    active_expert_count: int = 0

    @classmethod
    def from_decode_batch(
        cls, batch_size: int, num_computed_tokens: int, sliding_window: int | None = None
    ) -> "StepWorkload":
        """A decode step of `batch_size` sequences, each with `num_computed_tokens` in the cache."""
        context_tokens = num_computed_tokens + 1
        workload = cls(
            decode_row_count=batch_size,
            decode_context_tokens=batch_size * context_tokens,
            logit_row_count=batch_size,
        )
        if sliding_window and context_tokens > sliding_window:
            out_of_window_tokens = batch_size * (context_tokens - sliding_window)
            workload.out_of_window_tokens = out_of_window_tokens
            workload.out_of_window_pair_count = out_of_window_tokens
        return workload

    def add_decode_rows(
        self, context_lengths: list[int], sliding_window: int | None
    ) -> "StepWorkload":
        """Add one decode row for each of `context_lengths`, in place. Returns self."""
        self.decode_row_count += len(context_lengths)
        self.decode_context_tokens += sum(context_lengths)
        if sliding_window:
            out_of_window_tokens = sum(
                length - sliding_window for length in context_lengths if length > sliding_window
            )
            self.out_of_window_tokens += out_of_window_tokens
            self.out_of_window_pair_count += out_of_window_tokens
        return self

    def add_draft_token(self, context_tokens: int, sliding_window: int | None) -> None:
        """Add a draft row that attends to `context_tokens` tokens. It adds only one token to the
        KV reads, because a sequence's context is read once for all of that sequence's rows."""
        self.draft_token_count += 1
        self.decode_context_tokens += 1
        self.draft_pair_count += context_tokens - 1
        if sliding_window and context_tokens > sliding_window:
            self.out_of_window_pair_count += context_tokens - sliding_window

    def add_prefill_chunk(
        self, num_computed_tokens: int, num_new_tokens: int, sliding_window: int | None = None
    ) -> "StepWorkload":
        """Add one sequence's prefill chunk, in place. Returns self."""
        context_tokens = num_computed_tokens + num_new_tokens
        self.prefill_sequence_count += 1
        self.prefill_tokens += num_new_tokens
        self.prefill_context_tokens += context_tokens
        self.prefill_pair_count += (
            num_new_tokens * num_computed_tokens + num_new_tokens * (num_new_tokens + 1) // 2
        )
        if sliding_window and context_tokens > sliding_window:
            # Each query skips one more key than the previous query: an arithmetic series.
            min_skipped_keys = max(0, num_computed_tokens + 1 - sliding_window)
            max_skipped_keys = context_tokens - sliding_window
            term_count = max_skipped_keys - min_skipped_keys + 1
            self.out_of_window_tokens += min_skipped_keys
            self.out_of_window_pair_count += (min_skipped_keys + max_skipped_keys) * term_count // 2
        return self

    @property
    def token_count(self) -> int:
        return self.decode_row_count + self.draft_token_count + self.prefill_tokens

    @property
    def decode_workload(self) -> "StepWorkload":
        """The decode part of a mixed step. Shared and out-of-window tokens are divided between
        decode and prefill in proportion to their context tokens."""
        decode_tokens = self.decode_context_tokens
        total_tokens = decode_tokens + self.prefill_context_tokens
        out_of_window_tokens = self.out_of_window_tokens * decode_tokens // total_tokens
        return StepWorkload(
            decode_row_count=self.decode_row_count,
            decode_context_tokens=decode_tokens,
            logit_row_count=self.decode_row_count,
            shared_context_tokens=self.shared_context_tokens * decode_tokens // total_tokens,
            out_of_window_tokens=out_of_window_tokens,
            out_of_window_pair_count=out_of_window_tokens,
        )

    @property
    def kind(self) -> str:
        if self.decode_row_count and self.prefill_tokens:
            return "mixed"
        return "decode" if self.decode_row_count else "prefill"


class OpCost(NamedTuple):
    """The FLOPs and memory traffic of one op, or of a sum of ops."""

    flops: int
    weight_bytes: int = 0
    kv_bytes: int = 0
    activation_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.kv_bytes + self.activation_bytes

    @property
    def arithmetic_intensity(self) -> float:
        """FLOPs per byte."""
        return self.flops / self.total_bytes if self.total_bytes else 0.0

    def scale_by(self, factor: int) -> "OpCost":
        return OpCost(*(factor * value for value in self))

    @classmethod
    def from_sum(cls, costs: Iterable["OpCost"]) -> "OpCost":
        """The field-by-field sum of `costs`, which must not be empty."""
        return cls(*map(sum, zip(*costs)))
