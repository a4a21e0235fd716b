"""Evaluates each deployment option on a workload, and compares its cost with a hosted API's."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from batchscope.cost_model.roofline import Bottleneck
from batchscope.planner.ceilings import HOURS_PER_MONTH, CeilingPlanner, CeilingRow
from batchscope.planner.deployment_options import (
    DeploymentOption,
    RejectedOption,
    partition_deployments,
)
from batchscope.planner.forecast import estimate_performance
from batchscope.planner.load_simulation import (
    ClosedLoopLoad,
    OpenLoopLoad,
    SimulatedLoad,
    SyntheticWorkload,
)
from batchscope.planner.parallel import map_in_processes
from batchscope.planner.prices import ApiPrice
from batchscope.planner.replay import TraceReplayLoad
from batchscope.planner.replica_estimates import LoadEstimate, ReplicaEstimates
from batchscope.planner.sizing import SizedDeployment, size_deployment
from batchscope.planner.steady_state import SteadyState, compute_steady_state
from batchscope_loadtest.sweep.targets import LatencyTargets
from batchscope_loadtest.workloads.traces import RequestTrace

SECONDS_PER_MONTH = 3600 * HOURS_PER_MONTH
# A trace of less than a day cannot be extrapolated to a month. The threshold is below 24 hours
# because a full day's first request arrives slightly late, and its last slightly early.
MIN_FULL_DAY_TRACE_SECONDS = 23 * 3600


@dataclass(frozen=True)
class PlanRequest:
    """The workload, load levels and targets that `plan` evaluates."""

    workload: SyntheticWorkload | RequestTrace
    user_counts: Sequence[int]
    request_rates: Sequence[float]  # if not empty, used instead of `user_counts`
    targets: LatencyTargets
    tp_sizes: Sequence[int]  # if empty, sizing selects the best size within one node
    api_price: ApiPrice | None = None

    @property
    def needs_sizing(self) -> bool:
        """Whether to search for the minimum GPU count, or only to simulate one replica."""
        return (
            bool(self.request_rates)
            or self.targets.has_thresholds
            or self.api_price is not None
            or isinstance(self.workload, RequestTrace)
        )

    @property
    def short_trace(self) -> RequestTrace | None:
        """The workload, if it is a trace that spans less than a day before time scaling."""
        if not isinstance(self.workload, RequestTrace):
            return None
        unscaled_seconds = self.workload.duration_seconds / self.workload.time_scale
        return self.workload if unscaled_seconds < MIN_FULL_DAY_TRACE_SECONDS else None

    def create_loads(self, deployment: DeploymentOption) -> list[SimulatedLoad]:
        if isinstance(self.workload, RequestTrace):
            return [TraceReplayLoad(self.workload, deployment.model_config.max_context_tokens)]
        if self.request_rates:
            return [OpenLoopLoad(self.workload, rate) for rate in self.request_rates]
        return [ClosedLoopLoad(self.workload, user_count) for user_count in self.user_counts]

    def get_peak_load(self, deployment: DeploymentOption) -> SimulatedLoad:
        """Return the load with the highest request rate or user count, or the trace."""
        load_levels = self.request_rates or self.user_counts
        peak_index = load_levels.index(max(load_levels)) if load_levels else 0
        return self.create_loads(deployment)[peak_index]

    def find_sized_deployment(
        self, deployment: DeploymentOption
    ) -> SizedDeployment | RejectedOption:
        if self.tp_sizes:
            tp_sizes = deployment.filter_tp_sizes(self.tp_sizes)
        else:
            tp_sizes = deployment.default_tp_sizes
        return size_deployment(deployment, tp_sizes, self.get_peak_load(deployment), self.targets)

    def estimate_replica(
        self,
        deployment_and_tp_size: tuple[DeploymentOption, int],
        sized_deployment: SizedDeployment | None = None,
    ) -> ReplicaEstimates:
        """Compute the ceilings and the expected performance at each load.

        Each user count or request rate is sent to a single replica, as in `sweep`. A trace is not
        simulated again: its estimate is that of `sized_deployment`, over all of its replicas.
        """
        deployment, tp_size = deployment_and_tp_size
        loads = self.create_loads(deployment)
        sequence_tokens, prefix_tokens = loads[0].mean_lengths.sequence_and_prefix_tokens
        max_sequence_tokens = loads[0].max_sequence_tokens
        planner = deployment.create_ceiling_planner(
            tp_size,
            context_tokens=sequence_tokens - 1,
            tpot_ms=self.targets.tpot_ms,
            shared_prefix_tokens=prefix_tokens,
        )
        replica = deployment.create_replica(tp_size, sequence_tokens, prefix_tokens)

        load_estimates = []
        for load in loads:
            expected = None
            if isinstance(load, TraceReplayLoad):
                if sized_deployment:
                    expected = sized_deployment.expected
            elif replica.kv_tokens >= max_sequence_tokens:
                result = load.simulate(replica, replica_count=1, targets=self.targets)
                expected = estimate_performance(
                    result, replica, replica_count=1, usd_per_gpu_hour=deployment.usd_per_gpu_hour
                )

            if isinstance(load, ClosedLoopLoad):
                user_count = load.user_count
            elif expected:
                user_count = max(1, round(expected.open_requests))
            else:
                user_count = 1
            steady_state = compute_steady_state(replica, load.mean_lengths, user_count)
            load_estimates.append(
                LoadEstimate(
                    ceiling=_build_ceiling_row(planner, user_count, steady_state),
                    expected=expected,
                    request_rate=getattr(load, "request_rate", None),  # a closed loop has none
                )
            )
        return ReplicaEstimates(
            deployment=deployment,
            tp_size=tp_size,
            planner=planner,
            load_estimates=load_estimates,
            max_sequence_tokens=max_sequence_tokens,
            has_workload=True,
        )


def _build_ceiling_row(
    planner: CeilingPlanner, user_count: int, steady_state: SteadyState
) -> CeilingRow:
    """Return the ceilings of the batch that runs. Users beyond a batch or KV limit are queued."""
    row = planner.build_row(user_count)
    bottleneck = steady_state.bottleneck
    if row.fits and bottleneck in (Bottleneck.MAX_BATCH_SIZE, Bottleneck.KV_CAPACITY):
        return replace(
            planner.build_row(steady_state.batch_size),
            users=user_count,
            limit=Bottleneck(bottleneck),
            replicas=row.replicas,
            usd_per_month=row.usd_per_month,
        )
    return row


@dataclass(frozen=True)
class PlanResult:
    """The outcome of a `PlanRequest`. `sized_options` is empty unless the request needs sizing."""

    plan_request: PlanRequest
    replica_estimates: list[ReplicaEstimates]
    sized_options: list[SizedDeployment]  # in ascending order of cost
    rejected_options: list[RejectedOption]

    @functools.cached_property
    def peak_load(self) -> SimulatedLoad:
        """The load that the options are sized for."""
        return self.plan_request.get_peak_load(self.replica_estimates[0].deployment)

    @property
    def displayed_estimates(self) -> list[ReplicaEstimates]:
        """With sizing, the estimates are shown only if the replica sustains at least one load."""
        sustains_any_load = any(
            estimate.expected and not estimate.expected.falls_behind
            for estimate in self.replica_estimates[0].load_estimates
        )
        if sustains_any_load or not self.plan_request.needs_sizing:
            return self.replica_estimates
        return []

    @property
    def api_usd_per_request(self) -> float | None:
        price = self.plan_request.api_price
        if price is None:
            return None
        mean_lengths = self.peak_load.mean_lengths
        usd_per_million_requests = (
            price.usd_per_million_prompt_tokens * mean_lengths.prompt_tokens
            + price.usd_per_million_output_tokens * mean_lengths.output_tokens
        )
        return usd_per_million_requests / 1e6

    def compute_api_usd_per_month(self, option: SizedDeployment) -> float | None:
        """Return None without an API price, or for a trace too short to extrapolate."""
        usd_per_request = self.api_usd_per_request
        if usd_per_request is None or self.plan_request.short_trace:
            return None
        return usd_per_request * option.request_rate * SECONDS_PER_MONTH

    def compute_break_even_rate(self, option: SizedDeployment) -> float | None:
        """Return the requests per second at which the API costs as much as `option`'s GPUs."""
        usd_per_request = self.api_usd_per_request
        if not usd_per_request:
            return None
        return option.usd_per_month / SECONDS_PER_MONTH / usd_per_request

    def serialize_option(self, option: SizedDeployment) -> dict[str, object]:
        """Return one element of `options` in `plan --json`."""
        deployment = option.deployment
        formats = deployment.formats
        return {
            "model": deployment.model_name,
            "gpu": deployment.gpu_name,
            "weights": formats.weights.name,
            "kv_format": formats.kv.name,
            "tp": option.tp_size,
            "replicas": option.expected.replicas,
            "gpus": option.gpu_count,
            "usd_per_month": option.usd_per_month,
            "usd_per_gpu_hour": deployment.usd_per_gpu_hour,
            "price_assumed": deployment.is_price_assumed,
            "limit": option.bottleneck,
            "rate": option.request_rate,
            "most_rate": option.max_request_rate,
            "api_usd_per_month": self.compute_api_usd_per_month(option),
            "break_even_rate": self.compute_break_even_rate(option),
            "serve_refuses": self.get_serve_rejection_reason(option),
            "expected": option.expected,
        }

    def get_serve_rejection_reason(self, option: SizedDeployment) -> str | None:
        """Return why `batchscope serve` cannot run `option` at the peak load, or None if it can."""
        return option.deployment.get_serve_rejection_reason(
            option.tp_size, self.peak_load.max_sequence_tokens
        )


def compute_plan(plan_request: PlanRequest, deployments: Sequence[DeploymentOption]) -> PlanResult:
    """Simulate one replica of each deployment, or size each one if `plan_request` needs sizing."""
    tp_sizes = plan_request.tp_sizes or [1]
    if isinstance(plan_request.workload, RequestTrace):
        required_context_tokens = 0  # a trace's over-long requests count as misses instead
    else:
        required_context_tokens = plan_request.workload.max_sequence_tokens
    deployments, rejected_options = partition_deployments(
        deployments,
        tp_sizes,
        sequence_tokens=required_context_tokens,
        length_flag_names="--prompt-tokens or --output-tokens",
    )
    deployments_and_tp_sizes = [
        (deployment, tp_size)
        for deployment in deployments
        for tp_size in deployment.filter_tp_sizes(tp_sizes)
    ]

    sized_options = []
    if plan_request.needs_sizing:
        for result in map_in_processes(plan_request.find_sized_deployment, deployments):
            if isinstance(result, RejectedOption):
                rejected_options.append(result)
            else:
                sized_options.append(result)
        sized_options.sort(key=lambda option: (option.usd_per_month, option.expected.tpot_ms or 0))
        if sized_options:
            cheapest = sized_options[0]
            estimates = plan_request.estimate_replica(
                (cheapest.deployment, cheapest.tp_size), sized_deployment=cheapest
            )
        else:
            estimates = plan_request.estimate_replica(deployments_and_tp_sizes[0])
        replica_estimates = [estimates]
    else:
        replica_estimates = map_in_processes(
            plan_request.estimate_replica, deployments_and_tp_sizes
        )
    return PlanResult(
        plan_request=plan_request,
        replica_estimates=replica_estimates,
        sized_options=sized_options,
        rejected_options=rejected_options,
    )
