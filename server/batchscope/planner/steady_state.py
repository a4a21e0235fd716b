"""A closed-form model of a replica's steady state.

The model is fast but ignores randomness in arrivals and lengths, so sizing uses it only to narrow
the search before simulating.
"""

import bisect
import math
from typing import NamedTuple

from msgspec.structs import astuple

from batchscope.cost_model.roofline import Bottleneck
from batchscope.model_config.workload import StepWorkload
from batchscope.planner.replica import ReplicaConfig


class MeanRequestLengths(NamedTuple):
    """The mean lengths of a workload's requests."""

    prompt_tokens: float
    output_tokens: float
    cached_tokens: float  # the prompt tokens that hit the prefix cache
    context_tokens: float  # averaged over decode steps, so long outputs have more weight

    @property
    def sequence_and_prefix_tokens(self) -> tuple[int, int]:
        """The KV length of a mean sequence, and of the prefix that all sequences share."""
        return round(self.context_tokens) + 1, int(self.cached_tokens)


class SteadyState(NamedTuple):
    """The operating point of one replica in a closed loop."""

    batch_size: int
    tpot_seconds: float
    request_rate: float  # requests per second
    bottleneck: str | None  # the limit that keeps `batch_size` below the user count, if any


def compute_steady_state(
    replica: ReplicaConfig, mean_lengths: MeanRequestLengths, user_count: int
) -> SteadyState:
    """Return the steady state of `user_count` users that each always have one request in flight.

    In each step, batch_size / output_tokens requests finish, and as many prompts are prefilled.
    """
    output_tokens = mean_lengths.output_tokens
    cached_tokens = mean_lengths.cached_tokens
    prefill_tokens = max(1, round(mean_lengths.prompt_tokens - cached_tokens))
    private_tokens = max(1, mean_lengths.context_tokens - cached_tokens)
    token_budget = replica.max_step_tokens

    batch_limits: dict[str | None, float] = {
        None: user_count,
        Bottleneck.MAX_BATCH_SIZE: replica.max_running_sequences,
        Bottleneck.KV_CAPACITY: (replica.kv_tokens - cached_tokens) / private_tokens,
        Bottleneck.PREFILL: 1 + token_budget * output_tokens / (prefill_tokens + output_tokens),
    }
    bottleneck = min(batch_limits, key=batch_limits.__getitem__)
    batch_size = max(1, int(batch_limits[bottleneck]))

    decode_workload = StepWorkload.from_decode_batch(
        batch_size, round(mean_lengths.context_tokens), replica.sliding_window
    )
    decode_workload.shared_context_tokens = round((batch_size - 1) * cached_tokens)
    prefill_workload = StepWorkload().add_prefill_chunk(
        round(cached_tokens), prefill_tokens, replica.sliding_window
    )
    decode_step_seconds = replica.step_time.predict_seconds(decode_workload)

    def compute_mean_step_seconds(prefilling_user_count: int) -> float:
        """Average over decode-only steps and mixed steps, which also prefill."""
        prompts_per_step = prefilling_user_count / output_tokens
        max_prompts_per_step = max(1, token_budget - batch_size) / prefill_tokens
        prompts_per_mixed_step = min(max(1, prompts_per_step), max_prompts_per_step)
        mixed_counts = (
            decode_count + round(prompts_per_mixed_step * prefill_count)
            for decode_count, prefill_count in zip(
                astuple(decode_workload), astuple(prefill_workload)
            )
        )
        prefill_seconds = (
            replica.step_time.predict_seconds(StepWorkload(*mixed_counts)) - decode_step_seconds
        )
        mixed_step_fraction = prompts_per_step / prompts_per_mixed_step
        return decode_step_seconds + mixed_step_fraction * prefill_seconds

    return SteadyState(
        batch_size=batch_size,
        # A user's own prefill precedes its first token, so only other users' prefills add to TPOT.
        tpot_seconds=compute_mean_step_seconds(batch_size - 1),
        request_rate=batch_size / output_tokens / compute_mean_step_seconds(batch_size),
        bottleneck=bottleneck,
    )


def find_max_batch_state(
    replica: ReplicaConfig, mean_lengths: MeanRequestLengths, tpot_seconds: float
) -> SteadyState:
    """Return the steady state of the largest batch whose mean TPOT is within `tpot_seconds`, or
    of batch size 1 if there is no such batch."""
    saturated_state = compute_steady_state(replica, mean_lengths, replica.max_running_sequences + 1)
    if saturated_state.tpot_seconds <= tpot_seconds:
        return saturated_state
    max_batch_size = bisect.bisect_right(
        range(1, saturated_state.batch_size + 1),
        tpot_seconds,
        key=lambda batch_size: compute_steady_state(replica, mean_lengths, batch_size).tpot_seconds,
    )
    return compute_steady_state(replica, mean_lengths, max(1, max_batch_size))


def find_batch_size_for_rate(
    replica: ReplicaConfig, mean_lengths: MeanRequestLengths, request_rate: float
) -> int | None:
    """Return the smallest batch size that serves `request_rate`, or None if none does."""
    saturated_state = find_max_batch_state(replica, mean_lengths, tpot_seconds=math.inf)
    batch_sizes = range(1, saturated_state.batch_size + 1)
    index = bisect.bisect_left(
        batch_sizes,
        request_rate,
        key=lambda batch_size: compute_steady_state(replica, mean_lengths, batch_size).request_rate,
    )
    return batch_sizes[index] if index < len(batch_sizes) else None
