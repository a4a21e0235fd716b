"""Runs the loads of `sweep` on a simulated replica, and summarizes them with `sweep`'s statistics.

Load balancing is assumed to be round-robin, so one simulated replica represents all replicas.
"""

import itertools
import math
import random
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from msgspec.structs import replace

from batchscope.planner.replica import ReplicaConfig
from batchscope.planner.simulation import ReplicaSimulation, RequestArrival, SimulatedRequest
from batchscope.planner.steady_state import (
    MeanRequestLengths,
    compute_steady_state,
    find_batch_size_for_rate,
    find_max_batch_state,
)
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE
from batchscope_loadtest.sweep.intervals import TraceInterval
from batchscope_loadtest.sweep.request_records import ResponseMetrics
from batchscope_loadtest.sweep.stats import (
    MeasurementTotals,
    SweepRow,
    build_sweep_row,
    format_load,
    is_backlog_growing,
)
from batchscope_loadtest.sweep.targets import LatencyTargets
from batchscope_loadtest.workloads.workload import LengthRange, RequestWorkload, scale_output_length

# The minimum number of measured requests: if all are identical, and if lengths or times are random.
MIN_FIXED_LENGTH_REQUESTS = 20
MIN_RANDOMIZED_REQUESTS = 500


@dataclass
class SimulationResult:
    """The metrics of one simulated replica."""

    row: SweepRow
    wait_seconds_by_bottleneck: Mapping[str, float]  # as in `ReplicaSimulation`
    preemption_count: int
    intervals: list[TraceInterval] = field(default_factory=list)  # only for a trace

    def meets_targets(self, targets: LatencyTargets) -> bool:
        return self.row.attainment >= targets.attainment and not self.row.is_overloaded


class SimulatedLoad(Protocol):
    """A closed loop, an open loop or a trace. No method modifies the load or the replica."""

    @property
    def mean_lengths(self) -> MeanRequestLengths: ...

    @property
    def max_sequence_tokens(self) -> int:
        """The KV capacity that a replica needs for one request."""

    def simulate_unloaded(
        self, replica: ReplicaConfig, targets: LatencyTargets
    ) -> SimulationResult:
        """Simulate one request at a time, which gives the best latency of any replica count."""

    def estimate_replica_count(
        self, replica: ReplicaConfig, tpot_seconds: float, queue_seconds: float = 0
    ) -> float:
        """Return the closed-form, fractional replica count for a mean TPOT of `tpot_seconds`, if
        each request may wait for `queue_seconds` in the queue."""

    def create_subsample(self, replica_count: int) -> "SimulatedLoad":
        """Return a representative part that is fast enough for a search, or the load itself."""

    def simulate(
        self,
        replica: ReplicaConfig,
        replica_count: int,
        targets: LatencyTargets,
        stop_early: bool = False,
    ) -> SimulationResult:
        """Distribute the load over `replica_count` replicas, and return the metrics of one.

        With `stop_early`, the simulation may stop once `targets` can no longer be met.
        """


def build_response_record(
    request: SimulatedRequest, extra_wait_seconds: float = 0
) -> ResponseMetrics:
    """Return the metrics of a finished `request`, with `extra_wait_seconds` added to its TTFT."""
    output_tokens = request.sampling_params.max_tokens
    tpot_seconds = None
    if output_tokens > 1:
        tpot_seconds = (request.last_token_time - request.first_token_time) / (output_tokens - 1)
    return ResponseMetrics(
        error=None,
        ttft_seconds=request.first_token_time - request.arrival_time + extra_wait_seconds,
        tpot_seconds=tpot_seconds,
        effective_tpot_seconds=tpot_seconds or 0,
        prompt_tokens=request.num_prompt_tokens,
        output_tokens=output_tokens,
        has_usage=True,
    )


def summarize_open_loop(
    requests: Sequence[SimulatedRequest],
    duration_seconds: float,
    targets: LatencyTargets,
    rejected_responses: Sequence[ResponseMetrics] = (),
) -> SweepRow:
    """Return the sweep row of an open loop whose `requests` arrived within `duration_seconds`."""
    totals = MeasurementTotals(
        elapsed_seconds=duration_seconds,
        output_tokens=sum(request.sampling_params.max_tokens for request in requests),
        request_count=len(requests),
        in_flight_seconds=_sum_in_flight_seconds(requests),
        server_counter_deltas={},
    )
    responses = [*map(build_response_record, requests), *rejected_responses]
    return build_sweep_row(
        totals,
        responses,
        user_count=None,
        request_rate=len(responses) / duration_seconds,
        targets=targets,
        usd_per_hour=0,
    )


def _sum_in_flight_seconds(requests: Sequence[SimulatedRequest]) -> float:
    return sum(request.last_token_time - request.arrival_time for request in requests)


def run_open_loop(
    simulation: ReplicaSimulation,
    arrivals: Iterator[RequestArrival],
    measured_ids: range,
    targets: LatencyTargets,
    max_miss_count: float,
) -> list[SimulatedRequest]:
    """Feed `arrivals` to `simulation`, and return the finished requests among `measured_ids`.

    Runs until all of those requests have finished, or more than `max_miss_count` missed `targets`.
    """
    finished: list[SimulatedRequest] = []
    miss_count = 0
    should_count_misses = max_miss_count < len(measured_ids)
    future_arrivals = simulation.future_arrivals
    while len(finished) < len(measured_ids) and miss_count <= max_miss_count:
        # The simulation needs the next future arrival, to end a run of decode steps at that time.
        while not future_arrivals or future_arrivals[-1].arrival_time <= simulation.current_time:
            arrival = next(arrivals, None)
            if arrival is None:
                break
            future_arrivals.append(arrival)
        for request in simulation.advance_clock():
            if request.id not in measured_ids:
                continue
            finished.append(request)
            if should_count_misses:
                record = build_response_record(request)
                if targets.find_missed_targets(record.ttft_seconds, record.effective_tpot_seconds):
                    miss_count += 1
    return finished


@dataclass(frozen=True)
class SyntheticWorkload:
    """Requests with uniformly distributed lengths, whose prompts start with a shared prefix."""

    prompt_lengths: LengthRange
    output_lengths: LengthRange
    prefix_fraction: float = 0

    @classmethod
    def from_options(
        cls, prompt_range: str | None, output_range: str | None, prefix_fraction: float
    ) -> "SyntheticWorkload":
        workload = RequestWorkload.from_options(
            prompt_range, output_range, prefix_fraction, prompts_path=None, extra_body="{}"
        )
        return cls(workload.prompt_length_range, workload.output_length_range, prefix_fraction)

    @property
    def mean_lengths(self) -> MeanRequestLengths:
        prompt_tokens = sum(self.prompt_lengths) / 2
        min_output_tokens, max_output_tokens = self.output_lengths
        output_tokens = (min_output_tokens + max_output_tokens) / 2
        output_variance = ((max_output_tokens - min_output_tokens + 1) ** 2 - 1) / 12
        # A request is in the batch for one step per output token, so its length is its weight.
        weighted_output_tokens = output_tokens + output_variance / output_tokens
        # Only full blocks are cached, and the last prompt token is always computed.
        prefix_tokens = min(prompt_tokens * self.prefix_fraction, prompt_tokens - 1)
        return MeanRequestLengths(
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            cached_tokens=prefix_tokens // BLOCK_SIZE * BLOCK_SIZE,
            context_tokens=prompt_tokens + (weighted_output_tokens - 1) / 2,
        )

    @property
    def max_sequence_tokens(self) -> int:
        return self.prompt_lengths.max_tokens + self.output_lengths.max_tokens

    @property
    def has_fixed_lengths(self) -> bool:
        return all(
            length_range.min_tokens == length_range.max_tokens
            for length_range in (self.prompt_lengths, self.output_lengths)
        )

    def generate_arrivals(self, rng: random.Random) -> Iterator[RequestArrival]:
        """Yield requests endlessly. The caller sets each `arrival_time`, which is 0 here."""
        prompt_lengths = _generate_lengths(self.prompt_lengths, rng)
        output_lengths = _generate_lengths(self.output_lengths, rng)
        for prompt_tokens, output_tokens in zip(prompt_lengths, output_lengths):
            yield RequestArrival(
                arrival_time=0,
                prompt_tokens=prompt_tokens,
                output_tokens=output_tokens,
                prefix_token_ids=array("i", [1]) * round(prompt_tokens * self.prefix_fraction),
            )

    def __str__(self) -> str:
        return str(RequestWorkload(self.prompt_lengths, self.output_lengths, self.prefix_fraction))


def _generate_lengths(length_range: LengthRange, rng: random.Random) -> Iterator[int]:
    """Yield evenly spaced lengths in shuffled order, so that a short run has the correct mean."""
    spacing = (length_range.max_tokens - length_range.min_tokens + 1) / MIN_RANDOMIZED_REQUESTS
    lengths = [
        length_range.min_tokens + int((index + 0.5) * spacing)
        for index in range(MIN_RANDOMIZED_REQUESTS)
    ]
    while True:
        yield from rng.sample(lengths, len(lengths))


@dataclass(frozen=True)
class SyntheticLoad:
    """The part of `SimulatedLoad` that is common to closed and open loops."""

    workload: SyntheticWorkload

    @property
    def mean_lengths(self) -> MeanRequestLengths:
        return self.workload.mean_lengths

    @property
    def max_sequence_tokens(self) -> int:
        return self.workload.max_sequence_tokens

    def simulate_unloaded(
        self, replica: ReplicaConfig, targets: LatencyTargets
    ) -> SimulationResult:
        single_user_load = ClosedLoopLoad(self.workload, user_count=1)
        return single_user_load.simulate(replica, replica_count=1, targets=targets)

    def create_subsample(self, replica_count: int) -> Self:
        return self


@dataclass(frozen=True)
class ClosedLoopLoad(SyntheticLoad):
    """Each user sends its next request when its previous request has finished."""

    user_count: int

    def estimate_replica_count(
        self, replica: ReplicaConfig, tpot_seconds: float, queue_seconds: float = 0
    ) -> float:
        state = find_max_batch_state(replica, self.mean_lengths, tpot_seconds)
        # Users queue only if a limit other than the TPOT bounds the batch.
        queued_user_count = queue_seconds * state.request_rate if state.bottleneck else 0
        return self.user_count / (state.batch_size + queued_user_count)

    def simulate(
        self,
        replica: ReplicaConfig,
        replica_count: int,
        targets: LatencyTargets,
        stop_early: bool = False,
    ) -> SimulationResult:
        user_count = math.ceil(self.user_count / replica_count)
        # Users far beyond the batch size would only lengthen the queue, and are not simulated.
        batch_size = compute_steady_state(replica, self.mean_lengths, user_count).batch_size
        simulated_user_count = min(user_count, batch_size + batch_size // 4 + 8)
        simulation = ReplicaSimulation(replica)
        finished = self._run_closed_loop(simulation, simulated_user_count)

        # By Little's law, the simulated users' in-flight time gives the request rate, and that rate
        # gives the queueing delay that the remaining users would add.
        elapsed_seconds = _sum_in_flight_seconds(finished) / simulated_user_count
        extra_wait_seconds = (user_count - simulated_user_count) * elapsed_seconds / len(finished)
        responses = [build_response_record(request, extra_wait_seconds) for request in finished]
        totals = MeasurementTotals(
            elapsed_seconds=elapsed_seconds,
            output_tokens=sum(response.output_tokens for response in responses),
            request_count=len(responses),
            in_flight_seconds=user_count * elapsed_seconds,
            server_counter_deltas={},
        )
        row = build_sweep_row(
            totals, responses, user_count, request_rate=None, targets=targets, usd_per_hour=0
        )
        return SimulationResult(
            row=row,
            wait_seconds_by_bottleneck=simulation.wait_seconds_by_bottleneck,
            preemption_count=sum(request.preemption_count for request in finished),
        )

    def _run_closed_loop(
        self, simulation: ReplicaSimulation, user_count: int
    ) -> list[SimulatedRequest]:
        """Return the measured requests, which start after each user's first request finishes."""
        if self.workload.has_fixed_lengths:
            min_request_count = MIN_FIXED_LENGTH_REQUESTS
        else:
            min_request_count = MIN_RANDOMIZED_REQUESTS
        measured_count = user_count * math.ceil(min_request_count / user_count)

        arrivals = self.workload.generate_arrivals(random.Random(0))
        # As in `sweep`, shortening the first requests by different amounts staggers the users.
        for user_index in range(user_count):
            arrival = next(arrivals)
            body = scale_output_length(
                {"max_tokens": arrival.output_tokens}, fraction=(user_index + 1) / user_count
            )
            simulation.future_arrivals.append(arrival._replace(output_tokens=body["max_tokens"]))

        pending_warmup_count = user_count
        measured_ids = range(0)
        finished: list[SimulatedRequest] = []
        while len(finished) < measured_count:
            for request in simulation.advance_clock():
                simulation.future_arrivals.append(
                    next(arrivals)._replace(arrival_time=simulation.current_time)
                )
                if request.id in measured_ids:
                    finished.append(request)
                if request.id < user_count:
                    pending_warmup_count -= 1
            if pending_warmup_count == 0 and not measured_ids:
                sent_count = user_count + len(simulation.finish_times)
                measured_ids = range(sent_count, sent_count + measured_count)
        return finished

    def __str__(self) -> str:
        if self.user_count < 1000:
            return format_load(self.user_count, request_rate=None)
        return f"{self.user_count:,} users"


@dataclass(frozen=True)
class OpenLoopLoad(SyntheticLoad):
    """Requests arrive as a Poisson process, whether or not earlier requests have finished."""

    request_rate: float

    def estimate_replica_count(
        self, replica: ReplicaConfig, tpot_seconds: float, queue_seconds: float = 0
    ) -> float:
        state = find_max_batch_state(replica, self.mean_lengths, tpot_seconds)
        return self.request_rate / state.request_rate

    def simulate(
        self,
        replica: ReplicaConfig,
        replica_count: int,
        targets: LatencyTargets,
        stop_early: bool = False,
    ) -> SimulationResult:
        rate_per_replica = self.request_rate / replica_count
        batch_size = find_batch_size_for_rate(replica, self.mean_lengths, rate_per_replica)
        if batch_size is None:
            return self._simulate_overloaded(replica, rate_per_replica, targets)

        warmup_count = 3 * batch_size
        measured_count = max(MIN_RANDOMIZED_REQUESTS, 3 * batch_size)
        measured_ids = range(warmup_count, warmup_count + measured_count)
        # A replica receives every nth arrival of a Poisson process, so its inter-arrival times are
        # gamma distributed. They are rescaled so that sampling noise does not change the rate.
        rng = random.Random(0)
        intervals = [rng.gammavariate(replica_count, 1) for _ in measured_ids]
        scale = measured_count / rate_per_replica / sum(intervals)
        arrival_times = itertools.accumulate(
            scale * interval for interval in itertools.cycle(intervals)
        )
        arrivals = (
            arrival._replace(arrival_time=arrival_time)
            for arrival, arrival_time in zip(self.workload.generate_arrivals(rng), arrival_times)
        )

        simulation = ReplicaSimulation(replica)
        max_miss_count = (1 - targets.attainment) * measured_count + 1 if stop_early else math.inf
        finished = run_open_loop(simulation, arrivals, measured_ids, targets, max_miss_count)
        row = summarize_open_loop(finished, len(finished) / rate_per_replica, targets)

        start_time = min(request.arrival_time for request in finished)
        end_time = max(request.arrival_time for request in finished)
        start_finished_count = sum(time <= start_time for time in simulation.finish_times)
        is_overloaded = is_backlog_growing(
            start_in_flight_count=warmup_count - start_finished_count,
            end_in_flight_count=sum(request.last_token_time > end_time for request in finished),
            request_count=len(finished),
        )
        return SimulationResult(
            row=replace(row, is_overloaded=is_overloaded),
            wait_seconds_by_bottleneck=simulation.wait_seconds_by_bottleneck,
            preemption_count=sum(request.preemption_count for request in finished),
        )

    def _simulate_overloaded(
        self, replica: ReplicaConfig, request_rate: float, targets: LatencyTargets
    ) -> SimulationResult:
        """Above the replica's capacity the TTFT is unbounded. The other metrics are those of a
        closed loop that saturates the replica."""
        saturated_state = find_max_batch_state(replica, self.mean_lengths, tpot_seconds=math.inf)
        saturating_load = ClosedLoopLoad(self.workload, user_count=2 * saturated_state.batch_size)
        result = saturating_load.simulate(replica, replica_count=1, targets=targets)
        result.row = replace(result.row, rate=request_rate, is_overloaded=True, attainment=0)
        return result

    def __str__(self) -> str:
        return format_load(user_count=None, request_rate=self.request_rate)
