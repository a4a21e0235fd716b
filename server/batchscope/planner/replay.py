"""Replays a trace of real traffic on simulated replicas, at the trace's own arrival times."""

import functools
import math
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from batchscope.planner.load_simulation import (
    MIN_RANDOMIZED_REQUESTS,
    SimulatedLoad,
    SimulationResult,
    build_response_record,
    run_open_loop,
    summarize_open_loop,
)
from batchscope.planner.replica import ReplicaConfig
from batchscope.planner.simulation import ReplicaSimulation, RequestArrival, SimulatedRequest
from batchscope.planner.steady_state import MeanRequestLengths, find_max_batch_state
from batchscope_loadtest.sweep.intervals import (
    OUTCOME_TOO_LONG,
    TraceInterval,
    group_into_intervals,
)
from batchscope_loadtest.sweep.request_records import ResponseMetrics
from batchscope_loadtest.sweep.targets import LatencyTargets
from batchscope_loadtest.workloads.traces import RequestTrace

# The size of the subsample that a search simulates, and its number of contiguous segments.
SAMPLE_REQUESTS_PER_REPLICA = 3000
SAMPLE_SEGMENT_COUNT = 10
QUEUE_DRAIN_SECONDS = 60  # how long after the trace's end the replicas may still be serving it
MAX_SAMPLED_HASHES = 1_000_000
ISOLATED_ARRIVAL_INTERVAL_SECONDS = 1e6  # longer than any request takes


@dataclass(frozen=True)
class TraceReplayLoad:
    """The `SimulatedLoad` of a recorded trace."""

    trace: RequestTrace
    max_context_tokens: int  # longer requests are rejected, and count as misses as in `sweep`

    @functools.cached_property
    def mean_lengths(self) -> MeanRequestLengths:
        """The means over the requests that fit the context, assuming that no prefix is evicted."""
        trace = self.trace
        prompt_lengths = trace.prompt_tokens
        output_lengths = trace.output_tokens
        fits_context = prompt_lengths + output_lengths <= self.max_context_tokens
        if fits_context.any():
            prompt_lengths = prompt_lengths[fits_context]
            output_lengths = output_lengths[fits_context]
        hash_ids = () if trace.hash_ids is None else trace.hash_ids[:MAX_SAMPLED_HASHES]
        cache_hit_rate = 1 - len(np.unique(hash_ids)) / len(hash_ids) if len(hash_ids) else 0
        prompt_tokens = float(prompt_lengths.mean())
        context_tokens = np.average(prompt_lengths + output_lengths / 2, weights=output_lengths)
        return MeanRequestLengths(
            prompt_tokens=prompt_tokens,
            output_tokens=float(output_lengths.mean()),
            cached_tokens=cache_hit_rate * prompt_tokens,
            context_tokens=float(context_tokens),
        )

    @property
    def max_sequence_tokens(self) -> int:
        """The mean length, not the maximum: the targets may allow the longest requests to miss."""
        return round(self.mean_lengths.prompt_tokens + self.mean_lengths.output_tokens)

    @property
    def request_rate(self) -> float:
        return self.trace.request_rate

    def simulate_unloaded(
        self, replica: ReplicaConfig, targets: LatencyTargets
    ) -> SimulationResult:
        rows = np.random.default_rng(0).permutation(len(self.trace))[:MIN_RANDOMIZED_REQUESTS]
        arrival_times = ISOLATED_ARRIVAL_INTERVAL_SECONDS * np.arange(len(rows))
        trace = replace(self.trace.select_rows(np.sort(rows)), arrival_times=arrival_times)
        unloaded = replace(self, trace=trace)
        return unloaded.simulate(replica, replica_count=1, targets=targets, stop_early=True)

    def estimate_replica_count(
        self, replica: ReplicaConfig, tpot_seconds: float, queue_seconds: float = 0
    ) -> float:
        """Without a TTFT target (`queue_seconds` is 0), only this estimate forces the replicas to
        sustain the trace's mean rate, so it then allows no time to drain the queue."""
        drain_seconds = QUEUE_DRAIN_SECONDS if queue_seconds else 0
        request_rate = len(self.trace) / max(1, self.trace.duration_seconds + drain_seconds)
        state = find_max_batch_state(replica, self.mean_lengths, tpot_seconds)
        return min(len(self.trace), request_rate / state.request_rate)

    def create_subsample(self, replica_count: int) -> SimulatedLoad:
        """Concatenate evenly spaced segments of the trace. A short trace is returned whole."""
        trace = self.trace
        segment_length = SAMPLE_REQUESTS_PER_REPLICA * replica_count // SAMPLE_SEGMENT_COUNT
        if len(trace) < 2 * segment_length * SAMPLE_SEGMENT_COUNT:
            return self
        start_rows = np.linspace(0, len(trace) - segment_length, SAMPLE_SEGMENT_COUNT).astype(int)
        rows = (start_rows[:, None] + np.arange(segment_length)).ravel()
        inter_arrival_seconds = np.diff(trace.arrival_times, prepend=0)[rows]
        subsample = replace(trace.select_rows(rows), arrival_times=inter_arrival_seconds.cumsum())
        return replace(self, trace=subsample)

    def simulate(
        self,
        replica: ReplicaConfig,
        replica_count: int,
        targets: LatencyTargets,
        stop_early: bool = False,
    ) -> SimulationResult:
        trace = self.trace
        partitions = self._partition_rows(replica_count)
        max_sequence_tokens = min(self.max_context_tokens, replica.kv_tokens)
        is_accepted = trace.prompt_tokens + trace.output_tokens <= max_sequence_tokens
        rejected_rows = [
            row for partition in partitions for row in partition[~is_accepted[partition]].tolist()
        ]
        max_miss_count = math.inf
        if stop_early:
            request_count = sum(map(len, partitions))
            max_miss_count = (1 - targets.attainment) * request_count - len(rejected_rows) + 1

        finished: list[SimulatedRequest] = []
        wait_seconds_by_bottleneck: Counter[str] = Counter()
        for partition in partitions:
            simulation = ReplicaSimulation(replica)
            accepted_rows = partition[is_accepted[partition]]
            finished += run_open_loop(
                simulation,
                arrivals=self._generate_arrivals(accepted_rows),
                measured_ids=range(len(accepted_rows)),
                targets=targets,
                max_miss_count=max_miss_count,
            )
            wait_seconds_by_bottleneck.update(simulation.wait_seconds_by_bottleneck)

        finish_times = [request.last_token_time for request in finished]
        elapsed_seconds = max([trace.duration_seconds, *finish_times]) or 1
        result = SimulationResult(
            row=summarize_open_loop(
                finished,
                duration_seconds=elapsed_seconds * len(partitions),
                targets=targets,
                rejected_responses=[ResponseMetrics(error=OUTCOME_TOO_LONG)] * len(rejected_rows),
            ),
            wait_seconds_by_bottleneck=wait_seconds_by_bottleneck,
            preemption_count=sum(request.preemption_count for request in finished),
        )
        if not stop_early or result.meets_targets(targets):
            result.intervals = self._build_intervals(finished, rejected_rows, targets)
        return result

    def _build_intervals(
        self, finished: list[SimulatedRequest], rejected_rows: list[int], targets: LatencyTargets
    ) -> list[TraceInterval]:
        # Each record is (arrival time, TTFT, TPOT, is rejected). None becomes NaN in the array.
        records: list[tuple[float, float, float | None, bool]] = []
        for request in finished:
            metrics = build_response_record(request)
            records.append(
                (request.arrival_time, metrics.ttft_seconds, metrics.tpot_seconds, False)
            )
        records += [(self.trace.arrival_times[row], 0, None, True) for row in rejected_rows]
        records.sort(key=lambda record: record[0])
        arrival_times, ttft_seconds, tpot_seconds, is_rejected = np.array(records, dtype=float).T
        return group_into_intervals(
            arrival_times, ttft_seconds, tpot_seconds, targets, exceeds_context=is_rejected > 0
        )

    def _partition_rows(self, replica_count: int) -> list[np.ndarray]:
        """Assign the trace's rows to replicas round-robin, and return the rows of just enough
        replicas to total SAMPLE_REQUESTS_PER_REPLICA requests.

        The replica order is shuffled in each round. Otherwise a periodic pattern in the trace could
        assign all long requests to one replica.
        """
        row_count = len(self.trace)
        round_count = math.ceil(row_count / replica_count)
        rows_by_round = np.arange(round_count * replica_count).reshape(-1, replica_count)
        rows_by_replica = np.random.default_rng(0).permuted(rows_by_round, axis=1).T
        partitions = [rows[rows < row_count] for rows in rows_by_replica]
        nonempty_partitions = [rows for rows in partitions if len(rows)]
        return nonempty_partitions[: math.ceil(SAMPLE_REQUESTS_PER_REPLICA / round_count)]

    def _generate_arrivals(self, rows: np.ndarray) -> Iterator[RequestArrival]:
        trace = self.trace
        for row, arrival_time, prompt_tokens, output_tokens in zip(
            rows,
            trace.arrival_times[rows].tolist(),
            trace.prompt_tokens[rows].tolist(),
            trace.output_tokens[rows].tolist(),
        ):
            prefix_token_ids = array("i")
            if trace.hash_ids is not None:
                prefix_token_ids.frombytes(trace.generate_token_ids(row).tobytes())
            yield RequestArrival(arrival_time, prompt_tokens, output_tokens, prefix_token_ids)

    def __str__(self) -> str:
        return str(self.trace)
