"""Chooses each sequence's draft length, to maximize the step's expected tokens per second.

Below the ridge point an extra row is nearly free, so even an unlikely draft token is worth
verifying. Above it, a draft token costs as much as a decode row, so draft lengths fall to zero.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from batchscope.cost_model.interface import StepTimeModel
from batchscope.model_config.workload import StepWorkload
from batchscope.spec_decode.proposer import DraftEstimate

MIN_SPEEDUP = 1.03  # a smaller predicted speedup is within the step-time model's error
MIN_ACCEPTANCE_PROBABILITY = 0.04  # an extra row is never entirely free
COMPUTE_BOUND_DRAFT_TOKENS = 1 << 16  # far past the ridge point of any device


class DecodeTimeModel(NamedTuple):
    """A decode step's duration in seconds, as a function of its number of draft tokens: the maximum
    of a memory-bound line and a compute-bound line."""

    linear_segments: list[tuple[float, float]]  # the intercept and slope of each line

    @classmethod
    def from_predictor(
        cls, step_time_model: StepTimeModel, batch_size: int, total_context_tokens: int
    ) -> "DecodeTimeModel":
        """Linearizes `step_time_model` on each side of the ridge point."""

        def predict_seconds(num_draft_tokens: int) -> float:
            workload = StepWorkload(
                decode_row_count=batch_size,
                decode_context_tokens=total_context_tokens,
                logit_row_count=batch_size + num_draft_tokens,
                draft_token_count=num_draft_tokens,
                draft_pair_count=num_draft_tokens * total_context_tokens // batch_size,
            )
            return step_time_model.predict_seconds(workload)

        linear_segments = []
        for num_draft_tokens in (0, COMPUTE_BOUND_DRAFT_TOKENS):
            seconds = predict_seconds(num_draft_tokens)
            slope = predict_seconds(num_draft_tokens + 1) - seconds
            intercept = seconds - num_draft_tokens * slope
            linear_segments.append((intercept, slope))
        return cls(linear_segments)

    def __call__(self, num_draft_tokens: int) -> float:
        (memory_intercept, memory_slope), (compute_intercept, compute_slope) = self.linear_segments
        return max(
            memory_intercept + memory_slope * num_draft_tokens,
            compute_intercept + compute_slope * num_draft_tokens,
        )


def select_best_estimate(
    estimates: Sequence[DraftEstimate | None], batch_size: int, step_seconds: float
) -> int | None:
    """Returns the index of the estimate that gives the highest throughput if each of `batch_size`
    sequences gets one such draft token. Returns None if every estimate is None."""

    def compute_throughput(index: int) -> float:
        estimate = estimates[index]
        if estimate is None:
            return 0.0
        expected_tokens = 1 + estimate.acceptance_probabilities[0]
        seconds = step_seconds + estimate.seconds_per_pass + batch_size * estimate.seconds_per_token
        return expected_tokens / seconds

    if not any(estimates):
        return None
    return max(range(len(estimates)), key=compute_throughput)


def choose_draft_lengths(
    estimates: Sequence[DraftEstimate],
    batch_size: int,
    decode_time_model: DecodeTimeModel,
    max_draft_tokens: int,
) -> list[int]:
    """Returns a draft length for each of `estimates`, at most `max_draft_tokens` in total.

    Adds draft tokens in descending order of acceptance probability, and keeps the prefix of that
    order with the highest expected throughput.
    """
    # Each sequence's next draft token: (-probability, estimate index, depth within the draft).
    candidates = [
        (-estimate.acceptance_probabilities[0], index, 0)
        for index, estimate in enumerate(estimates)
    ]
    heapq.heapify(candidates)
    selected_indices: list[int] = []  # the estimate index of each draft token
    expected_tokens = float(batch_size)
    token_seconds = 0.0  # the proposers' cost that is paid for each draft token
    pass_seconds = 0.0  # the proposers' cost that the whole batch shares
    baseline_seconds = decode_time_model(0)
    best_throughput = batch_size / baseline_seconds
    best_count = 0

    while candidates and len(selected_indices) < max_draft_tokens:
        negated_probability, index, depth = heapq.heappop(candidates)
        probability = -negated_probability
        if probability < MIN_ACCEPTANCE_PROBABILITY:
            break
        estimate = estimates[index]
        count = len(selected_indices) + 1
        step_seconds = decode_time_model(count)
        marginal_seconds = step_seconds - decode_time_model(count - 1) + estimate.seconds_per_token
        if probability < best_throughput * marginal_seconds:
            continue

        selected_indices.append(index)
        expected_tokens += probability
        token_seconds += estimate.seconds_per_token
        pass_seconds = max(pass_seconds, (depth + 1) * estimate.seconds_per_pass)
        throughput = expected_tokens / (step_seconds + token_seconds + pass_seconds)
        if throughput > best_throughput:
            best_throughput = throughput
            best_count = count
        if depth + 1 < len(estimate.acceptance_probabilities):
            next_probability = probability * estimate.acceptance_probabilities[depth + 1]
            heapq.heappush(candidates, (-next_probability, index, depth + 1))

    draft_lengths = [0] * len(estimates)
    if best_throughput * baseline_seconds >= MIN_SPEEDUP * batch_size:
        for index in selected_indices[:best_count]:
            draft_lengths[index] += 1
    return draft_lengths
