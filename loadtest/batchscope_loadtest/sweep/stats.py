"""Summarizes a measurement window as one row of results."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec
import numpy as np

from batchscope_loadtest.sweep.intervals import OUTCOME_ERROR, OUTCOME_TOO_LONG
from batchscope_loadtest.sweep.measurement import MeasurementWindow
from batchscope_loadtest.sweep.request_records import ResponseMetrics, collect_streaming_notes
from batchscope_loadtest.sweep.server_metrics import ServerStepMetrics, compute_server_step_metrics
from batchscope_loadtest.sweep.targets import LatencyTargets

MAX_DRIVER_CPU_FRACTION = 0.85
MAX_DRIVER_LAG_SECONDS = 0.02
RATE_TOLERANCE = 0.1  # of the actual request rate, relative to the requested rate
OVERLOAD_NOTE = "requests come faster than they are served, so their waits keep growing"


class LatencyPercentiles(msgspec.Struct, frozen=True):
    """In milliseconds. A tail percentile is None unless at least one sample lies beyond it."""

    samples: int
    p50: float | None
    p90: float | None
    p99: float | None

    @classmethod
    def from_seconds(cls, seconds: Sequence[float] | np.ndarray) -> Self:
        def compute_percentile_ms(percent: int, min_sample_count: int) -> float | None:
            if len(seconds) < min_sample_count:
                return None
            return 1e3 * float(np.percentile(seconds, percent))

        return cls(
            samples=len(seconds),
            p50=compute_percentile_ms(50, min_sample_count=1),
            p90=compute_percentile_ms(90, min_sample_count=10),
            p99=compute_percentile_ms(99, min_sample_count=100),
        )


class SweepRow(msgspec.Struct, frozen=True, kw_only=True):
    """The results at one load. The field names are saved JSON keys and CSV columns."""

    users: int | float  # in an open loop, the mean number of in-flight requests
    rate: float | None  # offered requests per second; None in a closed loop
    seconds: float
    requests: int
    errors: int
    mean_prompt_tokens: float | None
    mean_output_tokens: float | None = None
    mean_max_tokens: float | None = None  # the mean requested output length
    tokens_per_s: float
    tokens_per_s_per_user: float | None  # `tokens_per_s` / `users`, so TTFT lowers it
    decode_tokens_per_s: float | None = None  # 1 / mean TPOT, which excludes TTFT
    ttft_ms: LatencyPercentiles
    tpot_ms: LatencyPercentiles
    itl_ms: LatencyPercentiles
    goodput: float  # requests per second that succeed and meet every target
    attainment: float  # the fraction of requests that succeed and meet every target
    misses: dict[str, int]  # request counts by "TTFT", "TPOT", "errors" or "too long"
    # In an open loop, requests arrived faster than they were served.
    is_overloaded: bool = msgspec.field(name="falls_behind", default=False)
    usd_per_million_tokens: float | None
    server: ServerStepMetrics | None
    notes: list[str]

    @property
    def load(self) -> float:
        """The request rate of an open loop, or the user count of a closed loop."""
        return self.rate or self.users


class MeasurementTotals(NamedTuple):
    """The work that was done within the measured time. Counts may be fractional at its edges."""

    elapsed_seconds: float
    output_tokens: float
    request_count: float
    in_flight_seconds: float  # summed over all requests
    server_counter_deltas: dict[str, float]


def format_load(user_count: float | None, request_rate: float | None) -> str:
    if request_rate:
        return "1 request/s" if request_rate == 1 else f"{request_rate:g} requests/s"
    return "1 user" if user_count == 1 else f"{user_count:g} users"


def summarize_window(
    window: MeasurementWindow,
    user_count: int | None,
    request_rate: float | None,
    targets: LatencyTargets,
    usd_per_hour: float,
) -> SweepRow:
    responses = [
        ResponseMetrics.from_stream(stream)
        for stream in window.streams
        if stream.arrival_time >= window.start_time
    ]
    totals = _compute_window_totals(window)
    row = build_sweep_row(totals, responses, user_count, request_rate, targets, usd_per_hour)
    is_overloaded = bool(request_rate) and _is_overloaded(window, arrival_count=len(responses))
    notes = _collect_window_notes(window, row) + row.notes
    if is_overloaded:
        notes.append(OVERLOAD_NOTE)
    return msgspec.structs.replace(row, is_overloaded=is_overloaded, notes=notes)


def _compute_window_totals(window: MeasurementWindow) -> MeasurementTotals:
    """Count tokens and requests. One that crosses an edge of `window` counts fractionally."""
    output_tokens = 0.0
    request_count = 0.0
    for stream in window.streams:
        tokens_in_window = sum(
            token_count * _compute_overlap_fraction(window, wait_start_time, receive_time)
            for wait_start_time, receive_time, token_count in stream.iter_chunk_timings()
        )
        output_tokens += tokens_in_window
        if stream.output_tokens and not stream.error:
            request_count += tokens_in_window / stream.output_tokens
        else:
            end_time = stream.end_time or window.end_time
            request_count += _compute_overlap_fraction(window, stream.arrival_time, end_time)
    in_flight_seconds = sum(
        min(stream.end_time or window.end_time, window.end_time)
        - max(stream.arrival_time, window.start_time)
        for stream in window.streams
    )
    return MeasurementTotals(
        elapsed_seconds=window.end_time - window.start_time,
        output_tokens=output_tokens,
        request_count=request_count,
        in_flight_seconds=in_flight_seconds,
        server_counter_deltas=window.server_counter_deltas,
    )


def _compute_overlap_fraction(
    window: MeasurementWindow, start_time: float, end_time: float
) -> float:
    """Return the fraction of the time from `start_time` to `end_time` that lies in `window`."""
    if window.start_time <= start_time and end_time <= window.end_time:
        return 1
    if end_time <= start_time:
        return 0
    overlap_seconds = min(end_time, window.end_time) - max(start_time, window.start_time)
    return max(0, overlap_seconds) / (end_time - start_time)


def build_sweep_row(
    totals: MeasurementTotals,
    responses: Sequence[ResponseMetrics],
    user_count: int | None,
    request_rate: float | None,
    targets: LatencyTargets,
    usd_per_hour: float,
) -> SweepRow:
    """Compute throughput and cost from `totals`, and latencies and misses from `responses`."""
    elapsed_seconds = totals.elapsed_seconds
    tokens_per_s = totals.output_tokens / elapsed_seconds
    mean_user_count = user_count or totals.in_flight_seconds / elapsed_seconds
    usd_per_million_tokens = None
    if totals.output_tokens:
        cost_usd = usd_per_hour * elapsed_seconds / 3600
        usd_per_million_tokens = cost_usd * 1e6 / totals.output_tokens

    error_free = [response for response in responses if not response.error]
    # A request that was interrupted has a TTFT but no output tokens.
    completed = [response for response in error_free if response.output_tokens]
    prompt_lengths = [response.prompt_tokens for response in completed if response.prompt_tokens]
    output_lengths = [response.output_tokens for response in completed]
    requested_lengths = [response.max_tokens for response in completed if response.max_tokens]
    ttfts = [response.ttft_seconds for response in error_free]
    tpots = [response.tpot_seconds for response in error_free if response.tpot_seconds is not None]
    itls = np.frombuffer(b"".join(response.inter_token_latencies for response in error_free))

    misses_by_response = [_find_misses(response, targets) for response in responses]
    attainment = misses_by_response.count([]) / len(responses)

    notes = collect_streaming_notes(completed)
    error_counts = Counter(
        response.error for response in responses if response.error not in (None, OUTCOME_TOO_LONG)
    )
    if error_counts:
        most_frequent_error, _ = error_counts.most_common(1)[0]
        notes.insert(0, f"{error_counts.total()} errors, most often: {most_frequent_error}")

    return SweepRow(
        users=user_count or float(f"{mean_user_count:.3g}"),
        rate=request_rate,
        seconds=elapsed_seconds,
        requests=len(responses),
        errors=len(responses) - len(error_free),
        mean_prompt_tokens=_compute_mean(prompt_lengths),
        mean_output_tokens=_compute_mean(output_lengths),
        mean_max_tokens=_compute_mean(requested_lengths),
        tokens_per_s=tokens_per_s,
        tokens_per_s_per_user=tokens_per_s / mean_user_count if mean_user_count else None,
        decode_tokens_per_s=len(tpots) / sum(tpots) if tpots else None,
        ttft_ms=LatencyPercentiles.from_seconds(ttfts),
        tpot_ms=LatencyPercentiles.from_seconds(tpots),
        itl_ms=LatencyPercentiles.from_seconds(itls),
        goodput=attainment * totals.request_count / elapsed_seconds,
        attainment=attainment,
        misses=dict(Counter(miss for misses in misses_by_response for miss in misses)),
        usd_per_million_tokens=usd_per_million_tokens,
        server=compute_server_step_metrics(totals.server_counter_deltas),
        notes=notes,
    )


def _is_overloaded(window: MeasurementWindow, arrival_count: int) -> bool:
    end_in_flight_count = sum(
        (stream.end_time or math.inf) > window.end_time for stream in window.streams
    )
    return is_backlog_growing(
        start_in_flight_count=len(window.streams) - arrival_count,
        end_in_flight_count=end_in_flight_count,
        request_count=arrival_count,
    )


def is_backlog_growing(
    start_in_flight_count: int, end_in_flight_count: int, request_count: int
) -> bool:
    """Whether the in-flight count grew by over 10% of `request_count`, and beyond Poisson noise."""
    growth = end_in_flight_count - start_in_flight_count
    poisson_stddev = math.sqrt(start_in_flight_count + end_in_flight_count)
    return growth > max(0.1 * request_count, 3 * poisson_stddev)


def _find_misses(response: ResponseMetrics, targets: LatencyTargets) -> list[str]:
    """Return the keys of `SweepRow.misses` that `response` counts toward."""
    if response.error == OUTCOME_TOO_LONG:
        return [OUTCOME_TOO_LONG]
    if response.error:
        return [OUTCOME_ERROR]
    return targets.find_missed_targets(response.ttft_seconds, response.effective_tpot_seconds)


def _compute_mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _collect_window_notes(window: MeasurementWindow, row: SweepRow) -> list[str]:
    """Return a note for each reason to distrust the measurement."""
    notes = []
    percentiles_by_metric = {"TTFT": row.ttft_ms, "TPOT": row.tpot_ms, "ITL": row.itl_ms}
    for percentile_name in ("p90", "p99"):
        undersampled_metrics = [
            metric
            for metric, percentiles in percentiles_by_metric.items()
            if percentiles.samples and getattr(percentiles, percentile_name) is None
        ]
        if undersampled_metrics:
            metric_names = " and ".join(undersampled_metrics)
            notes.append(
                f"too few samples for {percentile_name} of {metric_names}; raise --seconds"
            )
            break
    if row.rate:
        actual_rate = row.requests / row.seconds
        if abs(actual_rate / row.rate - 1) > RATE_TOLERANCE:
            notes.append(f"by chance, requests came at {actual_rate:.3g} a second; raise --seconds")
    if (
        window.driver_cpu_fraction > MAX_DRIVER_CPU_FRACTION
        or window.driver_lag_seconds > MAX_DRIVER_LAG_SECONDS
    ):
        notes.append(
            f"the driver was the bottleneck ({window.driver_cpu_fraction:.0%} of a core, timers "
            f"{1e3 * window.driver_lag_seconds:.0f} ms late); use another machine, or Locust with "
            "workers"
        )
    return notes
