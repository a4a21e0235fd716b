"""The token budget of a step, chosen so that prefills do not stall the decoding sequences."""

import bisect
from collections.abc import Callable

from batchscope.model_config.workload import StepWorkload

MAX_DECODE_SLOWDOWN = 2.5  # prefill may make a step this many times as long as decoding alone
MIN_PREFILL_TOKENS = 16


def compute_token_budget(
    predict_seconds: Callable[[StepWorkload], float],
    decode_workload: StepWorkload,
    waiting_to_decoding_ratio: float,
    prefill_start_position: int,
    max_tokens: int,
    sliding_window: int | None = None,
) -> int:
    """Returns the decode rows plus as many prefill tokens as the allowed slowdown permits.

    `waiting_to_decoding_ratio` is the number of requests that wait for a first token for each one
    that is decoding. Above 1 it multiplies the slowdown, since TTFT then affects more requests than
    the inter-token latency does. The next prefill chunk starts at `prefill_start_position`.

    The fixed cost of having any prefill in a step is allowed on top of the slowdown, because
    smaller chunks would only pay it more often. So the step may take

        decode + fixed + (slowdown - 1) * max(decode, fixed)
    """
    decode_row_count = decode_workload.decode_row_count

    def predict_with_prefill(prefill_tokens: int) -> float:
        workload = StepWorkload(
            decode_row_count=decode_row_count,
            decode_context_tokens=decode_workload.decode_context_tokens,
            logit_row_count=decode_row_count,
            out_of_window_tokens=decode_workload.out_of_window_tokens,
            # A decode row has one query, so it has one query-key pair for each token.
            out_of_window_pair_count=decode_workload.out_of_window_tokens,
        )
        if prefill_tokens:
            workload.add_prefill_chunk(prefill_start_position, prefill_tokens, sliding_window)
        return predict_seconds(workload)

    decode_seconds = predict_with_prefill(0)
    min_mixed_seconds = predict_with_prefill(1)
    fixed_prefill_seconds = min_mixed_seconds - decode_seconds
    slowdown = MAX_DECODE_SLOWDOWN * max(1, waiting_to_decoding_ratio)
    allowed_seconds = min_mixed_seconds + (slowdown - 1) * max(
        decode_seconds, fixed_prefill_seconds
    )
    prefill_tokens = bisect.bisect_right(
        range(1, max_tokens + 1), allowed_seconds, key=predict_with_prefill
    )
    return min(max_tokens, decode_row_count + max(prefill_tokens, MIN_PREFILL_TOKENS))
