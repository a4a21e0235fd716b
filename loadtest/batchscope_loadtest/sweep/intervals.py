"""Groups a trace's requests into equal time intervals, and finds the periods that miss targets.

The latencies may be measured or simulated.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from batchscope_loadtest.sweep.targets import LatencyTargets
from batchscope_loadtest.workloads.traces import format_duration, format_timestamp

OUTCOME_GOOD = "good"
OUTCOME_ERROR = "errors"
OUTCOME_TOO_LONG = "too long"
INTERVAL_WIDTHS_SECONDS = (
    *(1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(3600 * hours for hours in (1, 2, 6, 24)),
)
MIN_INTERVALS = 20
MAX_INTERVALS = 120
REQUESTS_PER_INTERVAL = 20
MAX_REPORTED_PERIODS = 10

ColumnTable = dict[str, list[object]]  # column header -> cells


class TraceInterval(msgspec.Struct, frozen=True):
    """The results of the requests that arrived in one interval, regardless of when they ended."""

    start: float  # seconds from the first request
    seconds: float
    # Request counts by outcome: "good", "TTFT", "TPOT", "TTFT and TPOT", "errors" or "too long"
    outcomes: dict[str, int]
    ttft_ms_p50: float | None
    ttft_ms_max: float | None
    tpot_ms_p50: float | None
    tpot_ms_max: float | None

    @property
    def end(self) -> float:
        return self.start + self.seconds

    def meets_targets(self, targets: LatencyTargets) -> bool:
        request_count = sum(self.outcomes.values())
        if not request_count:
            return True
        return self.outcomes.get(OUTCOME_GOOD, 0) / request_count >= targets.attainment


def group_into_intervals(
    arrival_times: ArrayLike,
    ttft_seconds: ArrayLike,
    tpot_seconds: ArrayLike,
    targets: LatencyTargets,
    exceeds_context: ArrayLike = False,
) -> list[TraceInterval]:
    """Each array has one value for each request, in arrival order. All times are in seconds.

    A TTFT of NaN marks a failed request, and a TPOT of NaN marks a one-token response.
    """
    arrival_times, ttft_seconds, tpot_seconds, exceeds_context = np.broadcast_arrays(
        arrival_times, ttft_seconds, tpot_seconds, exceeds_context
    )
    is_failed = exceeds_context | np.isnan(ttft_seconds)
    ttft_seconds, tpot_seconds = np.where(is_failed, np.nan, [ttft_seconds, tpot_seconds])

    def classify_outcome(ttft: float, tpot: float, is_too_long: bool) -> str:
        if math.isnan(ttft):
            return OUTCOME_TOO_LONG if is_too_long else OUTCOME_ERROR
        missed_targets = targets.find_missed_targets(ttft, tpot)
        return " and ".join(missed_targets) if missed_targets else OUTCOME_GOOD

    outcomes = list(
        map(
            classify_outcome, ttft_seconds.tolist(), tpot_seconds.tolist(), exceeds_context.tolist()
        )
    )
    duration_seconds = arrival_times[-1]
    width_seconds = _choose_interval_width(duration_seconds, request_count=len(arrival_times))
    boundary_times = width_seconds * np.arange(duration_seconds // width_seconds + 2)
    boundary_indices = np.searchsorted(arrival_times, boundary_times)

    intervals = []
    for index, (start_index, end_index) in enumerate(itertools.pairwise(boundary_indices)):
        ttft_ms_p50, ttft_ms_max = _compute_median_and_max_ms(ttft_seconds[start_index:end_index])
        tpot_ms_p50, tpot_ms_max = _compute_median_and_max_ms(tpot_seconds[start_index:end_index])
        intervals.append(
            TraceInterval(
                start=width_seconds * index,
                seconds=width_seconds,
                outcomes=dict(Counter(outcomes[start_index:end_index])),
                ttft_ms_p50=ttft_ms_p50,
                ttft_ms_max=ttft_ms_max,
                tpot_ms_p50=tpot_ms_p50,
                tpot_ms_max=tpot_ms_max,
            )
        )
    return intervals


def _choose_interval_width(duration_seconds: float, request_count: int) -> int:
    """Return the smallest round width, in seconds, that does not give too many intervals."""
    max_intervals = np.clip(request_count / REQUESTS_PER_INTERVAL, MIN_INTERVALS, MAX_INTERVALS)
    for width_seconds in INTERVAL_WIDTHS_SECONDS:
        if duration_seconds < max_intervals * width_seconds:
            return width_seconds
    return int(duration_seconds / max_intervals) + 1


def _compute_median_and_max_ms(seconds: np.ndarray) -> tuple[float | None, float | None]:
    finite_ms = 1e3 * seconds[np.isfinite(seconds)]
    if not len(finite_ms):
        return None, None
    return float(np.median(finite_ms)), float(finite_ms.max())


def find_missed_periods(
    intervals: Sequence[TraceInterval], targets: LatencyTargets
) -> list[list[TraceInterval]]:
    """Return the runs of consecutive intervals that miss `targets`, ignoring empty intervals."""
    nonempty_intervals = (interval for interval in intervals if interval.outcomes)
    groups = itertools.groupby(nonempty_intervals, lambda interval: interval.meets_targets(targets))
    return [list(group) for meets_targets, group in groups if not meets_targets]


def describe_misses(
    intervals: Sequence[TraceInterval],
    targets: LatencyTargets,
    start_offset_seconds: float = 0,
    time_scale: float = 1,
) -> tuple[str, ColumnTable]:
    """Return a summary sentence and a table of the worst missed periods.

    `start_offset_seconds` and `time_scale` are those of the `RequestTrace`.
    """
    periods = find_missed_periods(intervals, targets)
    attainment_text = f"{100 * targets.attainment:g}% of requests"
    width_text = format_duration(intervals[0].seconds)
    if not periods:
        return f"In every interval of {width_text}, at least {attainment_text} were good.", {}

    worst_periods = sorted(periods, key=_count_misses, reverse=True)[:MAX_REPORTED_PERIODS]
    worst_periods.sort(key=lambda period: period[0].start)
    rows = [_build_period_row(period, start_offset_seconds, time_scale) for period in worst_periods]
    sentence = (
        f"Fewer than {attainment_text} were good in {sum(map(len, periods))} of the "
        f"{len(intervals)} intervals of {width_text}"
    )
    if len(worst_periods) < len(periods):
        sentence += f". The worst {len(worst_periods)} of {len(periods)} stretches"
    return f"{sentence}:", {header: [row[header] for row in rows] for header in rows[0]}


def _count_misses(period: list[TraceInterval]) -> int:
    return sum(
        request_count
        for interval in period
        for outcome, request_count in interval.outcomes.items()
        if outcome != OUTCOME_GOOD
    )


def _build_period_row(
    period: list[TraceInterval], start_offset_seconds: float, time_scale: float
) -> dict[str, object]:
    bounds = (period[0].start, period[-1].end)
    outcome_counts = sum((Counter(interval.outcomes) for interval in period), Counter())
    request_count = outcome_counts.total()
    del outcome_counts[OUTCOME_GOOD]
    most_frequent_miss, _ = outcome_counts.most_common(1)[0]

    row: dict[str, object] = {"When": " to ".join(map(format_timestamp, bounds))}
    if start_offset_seconds or time_scale != 1:
        file_bounds = (start_offset_seconds + bound / time_scale for bound in bounds)
        row["In the file"] = " to ".join(map(format_timestamp, file_bounds))
    ttft_maxima = [interval.ttft_ms_max for interval in period if interval.ttft_ms_max]
    tpot_maxima = [interval.tpot_ms_max for interval in period if interval.tpot_ms_max]
    return row | {
        "Requests": request_count,
        "Missed": outcome_counts.total(),
        "Most often": most_frequent_miss,
        "TTFT max": max(ttft_maxima, default=None),
        "TPOT max": max(tpot_maxima, default=None),
    }
