"""Turns a simulation's result into estimates, with bounds from the step time model's error."""

from msgspec import Struct

from batchscope.cost_model.roofline import compute_usd_per_million_tokens
from batchscope.cost_model.step_time import RatioRange
from batchscope.planner.load_simulation import SimulationResult
from batchscope.planner.replica import ReplicaConfig

EstimateBounds = tuple[float, float] | None


class PerformanceEstimate(Struct, frozen=True, kw_only=True):
    """The expected performance at one load. The field names are keys of `plan --json`.

    Latencies are medians over requests, except in the `p90` fields.
    """

    replicas: int  # throughput and cost are for all of these replicas together
    tpot_ms: float | None
    ttft_ms: float | None  # None if the queue grows without bound
    tokens_per_s: float  # output tokens
    tpot_ms_range: EstimateBounds
    ttft_ms_range: EstimateBounds
    tokens_per_s_range: EstimateBounds
    tpot_p90_ms: float | None
    ttft_p90_ms: float | None
    open_requests: float  # the mean number of in-flight requests per replica
    attainment: float  # the fraction of requests within the latency targets
    falls_behind: bool  # requests arrive faster than they are served
    preemptions_per_request: float
    usd_per_million_output_tokens: float
    usd_per_million_tokens_in_and_out: float


def estimate_performance(
    simulation_result: SimulationResult,
    replica: ReplicaConfig,
    replica_count: int,
    usd_per_gpu_hour: float,
) -> PerformanceEstimate:
    """Scale one replica's `simulation_result` to `replica_count` replicas, and add the costs."""
    row = simulation_result.row
    error_ranges = replica.error_ranges
    ttft_ms = None if row.is_overloaded else row.ttft_ms.p50
    ttft_p90_ms = None if row.is_overloaded else row.ttft_ms.p90

    tokens_per_second = replica_count * row.tokens_per_s
    # In an open loop that is not overloaded, the arrival rate alone determines the throughput.
    is_arrival_bound = row.rate and not row.is_overloaded
    throughput_error_range = (1, 1) if is_arrival_bound else error_ranges.tokens_per_s

    usd_per_million_output_tokens = compute_usd_per_million_tokens(
        usd_per_gpu_hour * replica.step_time.tp_size, row.tokens_per_s
    )
    output_tokens = row.mean_output_tokens or 1
    total_tokens = output_tokens + (row.mean_prompt_tokens or 0)
    usd_per_million_total_tokens = usd_per_million_output_tokens * output_tokens / total_tokens

    return PerformanceEstimate(
        replicas=replica_count,
        tpot_ms=row.tpot_ms.p50,
        ttft_ms=ttft_ms,
        tokens_per_s=tokens_per_second,
        tpot_ms_range=_compute_bounds(row.tpot_ms.p50, error_ranges.tpot),
        ttft_ms_range=_compute_bounds(ttft_ms, error_ranges.ttft),
        tokens_per_s_range=_compute_bounds(tokens_per_second, throughput_error_range),
        tpot_p90_ms=row.tpot_ms.p90,
        ttft_p90_ms=ttft_p90_ms,
        open_requests=row.users,
        attainment=row.attainment,
        falls_behind=row.is_overloaded,
        preemptions_per_request=simulation_result.preemption_count / row.requests,
        usd_per_million_output_tokens=usd_per_million_output_tokens,
        usd_per_million_tokens_in_and_out=usd_per_million_total_tokens,
    )


def _compute_bounds(estimate: float | None, error_range: RatioRange) -> EstimateBounds:
    if not estimate:
        return None
    low_ratio, high_ratio = error_range
    return estimate * low_ratio, estimate * high_ratio
