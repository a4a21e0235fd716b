"""Charts of a trace replay over time: request outcomes, missed periods and latencies."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import plotly.graph_objects as go

from batchscope_loadtest.report.page import (
    GREY,
    SERIES_COLORS,
    ChartSection,
    add_target_line,
    create_chart,
    escape_chart_text,
)
from batchscope_loadtest.sweep.intervals import (
    INTERVAL_WIDTHS_SECONDS,
    OUTCOME_ERROR,
    OUTCOME_GOOD,
    OUTCOME_TOO_LONG,
    TraceInterval,
    find_missed_periods,
)
from batchscope_loadtest.sweep.targets import LatencyTargets
from batchscope_loadtest.workloads.traces import format_timestamp

# outcome -> (legend label, color)
OUTCOME_STYLES = {
    OUTCOME_GOOD: ("Good", "#4c9be8"),
    "TTFT": ("Missed TTFT", "#f0a030"),
    "TPOT": ("Missed TPOT", "#a56be0"),
    "TTFT and TPOT": ("Missed both", "#d6336c"),
    OUTCOME_ERROR: ("Error", "#9c6644"),
    OUTCOME_TOO_LONG: ("Too long for the context", GREY),
}
# field of `LatencyTargets`, and field prefix in `TraceInterval` -> (chart title, y-axis title)
LATENCY_LABELS = {"ttft_ms": ("Time to first token", "TTFT"), "tpot_ms": ("Time per token", "TPOT")}
MAX_TICKS = 8


class IntervalSeries(NamedTuple):
    """One server's results for a trace."""

    name: str
    intervals: Sequence[TraceInterval]
    targets: LatencyTargets
    color: str = SERIES_COLORS[0]


def build_interval_charts(series_list: Sequence[IntervalSeries]) -> Iterator[ChartSection]:
    """Yield a full-width outcome chart for each series, then latency charts of all the series."""
    for series in series_list:
        yield ChartSection([build_misses_chart(series, include_name=len(series_list) > 1)])
    yield ChartSection([_build_latency_chart(series_list, metric) for metric in LATENCY_LABELS])


def build_misses_chart(series: IntervalSeries, include_name: bool = False) -> go.Figure:
    """Plot the request rate stacked by outcome, and shade the periods that missed the targets."""
    intervals = series.intervals
    has_thresholds = series.targets.has_thresholds
    title = "When the targets were missed (shaded)" if has_thresholds else "Requests over time"
    if include_name:
        title += f": {series.name}"
    figure = _create_time_chart(title, "Requests per second", [series])
    for outcome, (label, color) in OUTCOME_STYLES.items():
        request_counts = [interval.outcomes.get(outcome, 0) for interval in intervals]
        if not any(request_counts):
            continue
        figure.add_bar(
            x=_get_midpoints(intervals),
            y=[count / interval.seconds for interval, count in zip(intervals, request_counts)],
            width=0.9 * intervals[0].seconds,
            customdata=[
                [format_timestamp(interval.start), count]
                for interval, count in zip(intervals, request_counts)
            ],
            hovertemplate="From %{customdata[0]}: %{customdata[1]} requests",
            name=label,
            marker={"color": color, "line_width": 0},
        )
    if has_thresholds:
        for period in find_missed_periods(intervals, series.targets):
            figure.add_vrect(
                x0=period[0].start,
                x1=period[-1].end,
                fillcolor="#d6336c",
                opacity=0.14,
                line_width=0,
                layer="below",
            )
    return figure.update_layout(barmode="stack", showlegend=True, legend_traceorder="normal")


def _build_latency_chart(series_list: Sequence[IntervalSeries], metric: str) -> go.Figure:
    """Plot the median and the maximum of `metric`, a key of `LATENCY_LABELS`."""
    title, y_title = LATENCY_LABELS[metric]
    figure = _create_time_chart(f"{title}, ms (dotted: max)", y_title, series_list)
    for series in series_list:
        for statistic, dash_style in (("p50", "solid"), ("max", "dot")):
            figure.add_scatter(
                x=_get_midpoints(series.intervals),
                y=[getattr(interval, f"{metric}_{statistic}") for interval in series.intervals],
                customdata=[format_timestamp(interval.start) for interval in series.intervals],
                hovertemplate=f"From %{{customdata}}: {statistic} %{{y:,.1f}} ms<extra></extra>",
                mode="lines+markers",
                marker_size=4,
                name=escape_chart_text(series.name),
                legendgroup=series.name,
                showlegend=statistic == "p50" and len(series_list) > 1,
                line={"color": series.color, "dash": dash_style},
            )
    for target_ms in {getattr(series.targets, metric) for series in series_list} - {None}:
        add_target_line(figure, target_ms)
    return figure


def _get_midpoints(intervals: Sequence[TraceInterval]) -> list[float]:
    return [interval.start + interval.seconds / 2 for interval in intervals]


def _create_time_chart(
    title: str, y_title: str, series_list: Sequence[IntervalSeries]
) -> go.Figure:
    """Create an empty chart whose x-axis covers the arrival times of every series."""
    end_seconds = round(max(series.intervals[-1].end for series in series_list))
    tick_spacing = next(
        (width for width in INTERVAL_WIDTHS_SECONDS if end_seconds <= MAX_TICKS * width),
        end_seconds // MAX_TICKS,
    )
    ticks = list(range(0, end_seconds + 1, tick_spacing))
    unit = "hours:minutes:seconds" if end_seconds >= 3600 else "minutes:seconds"
    figure = create_chart(title, x_title=f"When requests were due, in {unit}", y_title=y_title)
    return figure.update_xaxes(
        tickvals=ticks, ticktext=list(map(format_timestamp, ticks)), range=[0, end_seconds]
    )
