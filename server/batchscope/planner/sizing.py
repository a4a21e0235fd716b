"""Finds the minimum GPU count with which a deployment serves a load within its latency targets."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from batchscope.cost_model.roofline import Bottleneck
from batchscope.planner.ceilings import HOURS_PER_MONTH
from batchscope.planner.deployment_options import DeploymentOption, RejectedOption
from batchscope.planner.forecast import PerformanceEstimate, estimate_performance
from batchscope.planner.load_simulation import SimulatedLoad, SimulationResult
from batchscope.planner.replica import ReplicaConfig
from batchscope.planner.steady_state import find_max_batch_state
from batchscope_loadtest.sweep.intervals import OUTCOME_TOO_LONG, TraceInterval
from batchscope_loadtest.sweep.targets import LatencyTargets

# The closed form gives only the mean TPOT. As ratios to the TPOT target, these are a mean that
# certainly misses the target, and a mean that probably meets it.
FAILING_TPOT_RATIO = 1.1
PASSING_TPOT_RATIO = 0.93
LOWER_BOUND_MARGIN = 0.98  # allows for the closed form's error in a replica's capacity
SEARCH_RELATIVE_TOLERANCE = 0.02  # of the replica count; the step time model is far less accurate
MAX_ESTIMATE_MULTIPLIER = 256  # a search stops at this multiple of its initial replica count
# A limit is reported as the bottleneck if requests waited for more than this fraction of the run.
MIN_BOTTLENECK_WAIT_FRACTION = 0.1
MISS_REASON_LABELS = {"TTFT": "first token", "TPOT": "time per token", OUTCOME_TOO_LONG: "context"}
SINGLE_REPLICA_LABEL = "none: 1 replica"


class SizedDeployment(NamedTuple):
    """A deployment with the tensor-parallel size and replica count that need the fewest GPUs."""

    deployment: DeploymentOption
    tp_size: int
    bottleneck: str  # why one replica fewer would miss the targets
    expected: PerformanceEstimate
    intervals: list[TraceInterval]  # empty unless the load is a trace
    request_rate: float  # the offered requests per second
    max_request_rate: float  # the highest rate that the replicas sustain within the targets

    @property
    def gpu_count(self) -> int:
        return self.tp_size * self.expected.replicas

    @property
    def usd_per_month(self) -> float:
        return self.gpu_count * self.deployment.usd_per_gpu_hour * HOURS_PER_MONTH


class ReplicaCountSearch:
    """Searches for the minimum replica count at one tensor-parallel size.

    The closed form gives the lower bound and the starting point. Simulations decide the result.
    """

    def __init__(
        self, replica: ReplicaConfig, load: SimulatedLoad, targets: LatencyTargets
    ) -> None:
        self.replica = replica
        self.load = load
        self.targets = targets
        self.tp_size = replica.step_time.tp_size
        self.target_tpot_seconds = (targets.tpot_ms or math.inf) / 1e3
        lower_bound = load.estimate_replica_count(
            replica,
            tpot_seconds=FAILING_TPOT_RATIO * self.target_tpot_seconds,
            queue_seconds=(targets.ttft_ms or 0) / 1e3,
        )
        self.min_replica_count = math.ceil(LOWER_BOUND_MARGIN * lower_bound)
        self.estimated_replica_count = math.ceil(
            load.estimate_replica_count(replica, PASSING_TPOT_RATIO * self.target_tpot_seconds)
        )
        # The key is (id(load), replica_count), where the load is `self.load` or a subsample of it.
        self.result_cache: dict[tuple[int, int], SimulationResult] = {}

    def get_infeasibility_reason(self) -> str | None:
        """Return why even an unloaded replica misses the targets, or None if it meets them."""
        result = self.load.simulate_unloaded(self.replica, self.targets)
        if result.meets_targets(self.targets):
            return None
        row = result.row
        miss_reason = max(row.misses, key=row.misses.__getitem__)
        if miss_reason == OUTCOME_TOO_LONG:
            return "too many requests are longer than its context or its KV cache"
        percentiles = row.ttft_ms if miss_reason == "TTFT" else row.tpot_ms
        latency_ms = percentiles.p90 or percentiles.p50
        return f"even a lone request's {MISS_REASON_LABELS[miss_reason]} takes {latency_ms:,.1f} ms"

    def find_min_replica_count(
        self, load: SimulatedLoad, initial_count: int, max_count: int
    ) -> int | None:
        """Return the minimum replica count up to `max_count` that serves `load` within the targets,
        or None. Adds each simulation's result to `result_cache`."""

        def meets_targets(replica_count: int) -> bool:
            key = (id(load), replica_count)
            if key not in self.result_cache:
                self.result_cache[key] = load.simulate(
                    self.replica, replica_count, self.targets, stop_early=True
                )
            return self.result_cache[key].meets_targets(self.targets)

        return find_min_satisfying(
            meets_targets,
            min_value=self.min_replica_count,
            initial_value=initial_count,
            max_value=max_count,
        )

    def find_bottleneck(self, replica_count: int) -> str:
        """Return the label of the limit or target for which `replica_count` is insufficient."""
        if replica_count == 0:
            return SINGLE_REPLICA_LABEL
        simulated_counts = [
            count
            for load_id, count in self.result_cache
            if load_id == id(self.load) and count <= replica_count
        ]
        if not simulated_counts:  # the closed form's lower bound excluded `replica_count`
            state = find_max_batch_state(
                self.replica, self.load.mean_lengths, self.target_tpot_seconds
            )
            return state.bottleneck or MISS_REASON_LABELS["TPOT"]
        result = self.result_cache[id(self.load), max(simulated_counts)]
        miss_counts = result.row.misses
        miss_reason = max(miss_counts, key=miss_counts.__getitem__, default=None)
        wait_seconds = result.wait_seconds_by_bottleneck
        min_wait_seconds = MIN_BOTTLENECK_WAIT_FRACTION * result.row.seconds
        if miss_reason != "TPOT" and sum(wait_seconds.values()) > min_wait_seconds:
            return max(wait_seconds, key=wait_seconds.__getitem__)
        return MISS_REASON_LABELS[miss_reason] if miss_reason else Bottleneck.PREFILL


def size_deployment(
    deployment: DeploymentOption,
    tp_sizes: Sequence[int],
    load: SimulatedLoad,
    targets: LatencyTargets,
) -> SizedDeployment | RejectedOption:
    """Select the one of `tp_sizes` and the replica count that serve `load` with the fewest GPUs."""
    sequence_tokens, prefix_tokens = load.mean_lengths.sequence_and_prefix_tokens
    searches = []
    rejection_reason = ""
    for tp_size in sorted(tp_sizes):
        replica = deployment.create_replica(tp_size, sequence_tokens, prefix_tokens)
        search = ReplicaCountSearch(replica, load, targets)
        if replica.kv_tokens < load.max_sequence_tokens:
            shortage = deployment.describe_memory_shortage(tp_size, load.max_sequence_tokens)
            rejection_reason = shortage or "its KV cache cannot hold one request"
        elif infeasibility_reason := search.get_infeasibility_reason():
            rejection_reason = f"{infeasibility_reason}, with --tp {tp_size}"
        else:
            searches.append(search)

    if best := _select_best_search(searches):
        search, subsample_replica_count = best
        # The selection simulated a subsample of `load`, so search again with the whole load.
        replica_count = search.find_min_replica_count(
            load,
            initial_count=subsample_replica_count,
            max_count=MAX_ESTIMATE_MULTIPLIER * subsample_replica_count,
        )
        if replica_count:
            return _build_sized_deployment(deployment, search, replica_count)
    if searches:
        rejection_reason = "no number of replicas met the targets"
    return RejectedOption(
        model=deployment.model_name,
        gpu=deployment.gpu_name,
        weights=deployment.formats.weights.name,
        reason=rejection_reason,
    )


def _select_best_search(
    searches: Sequence[ReplicaCountSearch],
) -> tuple[ReplicaCountSearch, int] | None:
    """Return the search that needs the fewest GPUs for its load's subsample, and its replica count.

    At equal GPU counts the smaller `tp_size` is selected, because it scales in smaller increments.
    """
    best: tuple[ReplicaCountSearch, int] | None = None
    for search in sorted(
        searches, key=lambda search: search.tp_size * search.estimated_replica_count
    ):
        if best:
            best_search, best_replica_count = best
            max_gpu_count = best_replica_count * best_search.tp_size
            if search.tp_size > best_search.tp_size:
                max_gpu_count -= 1
            max_replica_count = max_gpu_count // search.tp_size
        else:
            max_replica_count = MAX_ESTIMATE_MULTIPLIER * search.estimated_replica_count
        replica_count = search.find_min_replica_count(
            search.load.create_subsample(search.estimated_replica_count),
            initial_count=search.estimated_replica_count,
            max_count=max_replica_count,
        )
        if replica_count:
            best = (search, replica_count)
    return best


def _build_sized_deployment(
    deployment: DeploymentOption, search: ReplicaCountSearch, replica_count: int
) -> SizedDeployment:
    load = search.load
    result = search.result_cache[id(load), replica_count]
    # This can be below the offered rate: a trace's burst can arrive faster than it is served.
    served_rate = replica_count * result.row.requests / result.row.seconds
    max_batch_state = find_max_batch_state(
        search.replica, load.mean_lengths, search.target_tpot_seconds
    )
    return SizedDeployment(
        deployment=deployment,
        tp_size=search.tp_size,
        bottleneck=search.find_bottleneck(replica_count - 1),
        expected=estimate_performance(
            result, search.replica, replica_count, deployment.usd_per_gpu_hour
        ),
        intervals=result.intervals,
        request_rate=getattr(load, "request_rate", served_rate),  # a closed loop has no set rate
        max_request_rate=max(served_rate, replica_count * max_batch_state.request_rate),
    )


def find_min_satisfying(
    predicate: Callable[[int], bool], min_value: int, initial_value: int, max_value: int
) -> int | None:
    """Return the lowest integer in [min_value, max_value] that satisfies `predicate`, or None.

    `predicate` must be monotonic. An exponential search from `initial_value` brackets the result,
    and bisection then narrows the bracket to SEARCH_RELATIVE_TOLERANCE.
    """
    failing = min_value - 1
    passing = max_value + 1
    candidate = initial_value
    stride = max(1, round(2 * SEARCH_RELATIVE_TOLERANCE * initial_value))
    tolerance = 1.0  # exact until a passing value is found
    while passing - failing > tolerance:
        candidate = min(max(candidate, failing + 1), passing - 1)
        if predicate(candidate):
            passing = candidate
            tolerance = max(1, SEARCH_RELATIVE_TOLERANCE * passing)
            candidate = max(passing - stride, (failing + passing) // 2)
        else:
            failing = candidate
            candidate = min(failing + stride, (failing + passing + 1) // 2)
        stride *= 2
    return passing if passing <= max_value else None
