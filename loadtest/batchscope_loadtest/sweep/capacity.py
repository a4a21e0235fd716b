"""Finds the highest load that meets the latency targets, and explains why the next load fails."""

import math
from collections.abc import Sequence

import msgspec

from batchscope_loadtest.sweep.intervals import (
    OUTCOME_ERROR,
    OUTCOME_TOO_LONG,
    TraceInterval,
    find_missed_periods,
)
from batchscope_loadtest.sweep.stats import OVERLOAD_NOTE, SweepRow, format_load
from batchscope_loadtest.sweep.targets import LatencyTargets
from batchscope_loadtest.workloads.traces import format_duration


class CapacityResult(msgspec.Struct, frozen=True):
    """The highest passing load and the lowest failing load. The fields are saved JSON keys."""

    users: int  # in an open loop, the mean number of in-flight requests; 0 if no load passes
    usd_per_million_tokens: float | None
    failing_users: int | None
    failing_target: str | None  # the most frequent key of `SweepRow.misses`, or "rate"
    summary: str = msgspec.field(name="verdict")
    rate: float | None = None
    failing_rate: float | None = None


def find_capacity_bounds(
    rows: Sequence[SweepRow], targets: LatencyTargets
) -> tuple[SweepRow | None, SweepRow | None]:
    """Return the row before the first failing row, and that failing row. `rows` is sorted."""
    passing_row = None
    for row in rows:
        if row.attainment < targets.attainment or row.is_overloaded:
            return passing_row, row
        passing_row = row
    return passing_row, None


def compute_capacity(rows: Sequence[SweepRow], targets: LatencyTargets) -> CapacityResult:
    passing_row, failing_row = find_capacity_bounds(rows, targets)
    is_open_loop = bool(rows[0].rate)

    if passing_row:
        load_text = format_load(passing_row.users, passing_row.rate)
        cost_text = _format_cost_suffix(passing_row.usd_per_million_tokens)
        summary = f"Holds {load_text} within the targets{cost_text}."
    else:
        lowest_load_text = "the lowest rate" if is_open_loop else "one user"
        summary = f"Not even {lowest_load_text} is served within the targets."

    failing_target = None
    if failing_row:
        if failing_row.attainment < targets.attainment:
            failing_target, reason = _describe_most_frequent_miss(failing_row)
        else:
            failing_target = "rate"
            reason = OVERLOAD_NOTE
        summary += f" At {format_load(failing_row.users, failing_row.rate)}, {reason}."
    elif is_open_loop:
        summary += " No higher rate was tried."
    else:
        summary += " The search ended at --max-users."

    return CapacityResult(
        users=round(passing_row.users) if passing_row else 0,
        usd_per_million_tokens=passing_row.usd_per_million_tokens if passing_row else None,
        failing_users=round(failing_row.users) if failing_row else None,
        failing_target=failing_target,
        summary=summary,
        rate=passing_row.rate if passing_row else None,
        failing_rate=failing_row.rate if failing_row else None,
    )


def compute_trace_capacity(
    row: SweepRow, intervals: Sequence[TraceInterval], targets: LatencyTargets
) -> CapacityResult:
    """Decide whether a trace replay passes. `row` has the totals of the whole trace."""
    # Round down, so that a failing trace never appears to reach `targets.attainment`.
    attainment_percent = math.floor(1000 * row.attainment + 1e-6) / 10
    attainment_text = f"{attainment_percent:g}% of its requests are good"
    if row.attainment < targets.attainment:
        failing_target, reason = _describe_most_frequent_miss(row)
        return CapacityResult(
            users=0,
            usd_per_million_tokens=None,
            failing_users=round(row.users),
            failing_target=failing_target,
            summary=f"Does not hold the trace: {attainment_text}. {reason}.",
            failing_rate=row.rate,
        )

    cost_text = _format_cost_suffix(row.usd_per_million_tokens)
    summary = f"Holds the trace: {attainment_text}{cost_text}."
    if missed_periods := find_missed_periods(intervals, targets):
        missed_seconds = sum(interval.seconds for period in missed_periods for interval in period)
        summary += f" During {format_duration(missed_seconds)} of it, too few were."
    return CapacityResult(
        users=round(row.users),
        usd_per_million_tokens=row.usd_per_million_tokens,
        failing_users=None,
        failing_target=None,
        summary=summary,
        rate=row.rate,
    )


def _format_cost_suffix(usd_per_million_tokens: float | None) -> str:
    if not usd_per_million_tokens:
        return ""
    return f", at ${usd_per_million_tokens:.3g} per million output tokens"


def _describe_most_frequent_miss(row: SweepRow) -> tuple[str, str]:
    """Return the most frequent key of `row.misses`, and a clause that explains that miss."""
    target = max(row.misses, key=row.misses.__getitem__)
    subject = f"{row.misses[target] / row.requests:.0%} of requests"
    if target == OUTCOME_TOO_LONG:
        return target, f"{subject} are too long for the server's context"
    if target == OUTCOME_ERROR:
        error_note = next((note for note in row.notes if "most often" in note), "see the notes")
        return target, f"{subject} fail: {error_note}"
    return target, f"{subject} miss the {target} target: {_explain_latency_miss(row, target)}"


def _explain_latency_miss(row: SweepRow, target: str) -> str:
    """Explain a miss of `target` ("TTFT" or "TPOT"), from the server's metrics if it has any."""
    step_metrics = row.server
    if not step_metrics:
        percentiles = row.ttft_ms if target == "TTFT" else row.tpot_ms
        if percentiles.p50 is None:
            return "whole replies take longer than that for each token"
        p90_text = f", and its p90 {percentiles.p90:.1f} ms" if percentiles.p90 else ""
        return f"its median is {percentiles.p50:.1f} ms{p90_text}"

    bottleneck = step_metrics.bottleneck
    if bottleneck == "batch cap":
        bottleneck = "the batch cap"
    step_text = f"a step takes {step_metrics.step_ms:.1f} ms, limited by {bottleneck}"
    if target == "TPOT":
        return step_text
    if step_metrics.queue_ms > (row.ttft_ms.p50 or 0) / 2:
        return f"the mean wait in the queue is {step_metrics.queue_ms:.0f} ms, and {step_text}"
    return f"their prompts take that long to read in, as {step_text}"
