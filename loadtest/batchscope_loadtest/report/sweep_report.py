"""The HTML report that shows one sweep, or compares several."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import plotly.graph_objects as go

from batchscope_loadtest.report import page
from batchscope_loadtest.report.interval_charts import IntervalSeries, build_interval_charts
from batchscope_loadtest.report.tables import (
    CLIENT_COLUMNS,
    LOAD_COLUMNS,
    build_tables,
    describe_outcome,
    describe_trace_misses,
    format_notes,
)
from batchscope_loadtest.sweep.results import SIMULATED_NOTICE, SweepRun
from batchscope_loadtest.sweep.targets import LatencyTargets

GLOSSARY_TEXT = (
    "Latencies are in ms. TTFT is the time to the first token, TPOT the time per token after it, "
    "and ITL the gap between chunks. User tok/s is the total over the users; Decode tok/s leaves "
    "out the wait for the first token. Dollars are for output tokens. Good requests have no error "
    "and meet every target. FLOPs and bytes are counted from shapes; MBU and MFU are shares of the "
    "server's ceilings."
)
MIN_LABELED_LOAD_RATIO = 1.4


class PlotConfig(NamedTuple):
    """A chart of one of `CLIENT_COLUMNS` against the load."""

    title: str
    column: str
    tail_column: str | None = None  # a tail percentile, drawn as a dotted line
    target_field: str | None = None  # the field of `LatencyTargets` to draw as a horizontal line


PLOTS = (
    PlotConfig(title="Output tokens per second", column="Total tok/s"),
    PlotConfig(
        title="Time to first token, ms (dotted: p90)",
        column="TTFT p50",
        tail_column="TTFT p90",
        target_field="ttft_ms",
    ),
    PlotConfig(
        title="Time per token, ms (dotted: p90)",
        column="TPOT p50",
        tail_column="TPOT p90",
        target_field="tpot_ms",
    ),
    PlotConfig(title="Requests per second within the targets", column="Good req/s"),
    PlotConfig(title="Dollars per million output tokens", column="$/M tokens"),
)
ATTAINMENT_PLOT = PlotConfig(
    title="Requests within the targets, %", column="Good %", target_field="attainment"
)


class SweepSeries(NamedTuple):
    """A run, with its name and color in the report."""

    name: str
    color: str
    run: SweepRun


def write_report(runs: Sequence[SweepRun], path: Path, source_paths: Sequence[Path] = ()) -> None:
    """Write the report to `path`. `source_paths` disambiguate runs that have the same label."""
    names = _make_unique_names(runs, source_paths or [path])
    colors = itertools.cycle(page.SERIES_COLORS)
    series_list = [SweepSeries(name, color, run) for name, color, run in zip(names, colors, runs)]
    page.write_page(path, "Batchscope sweep", _build_sections(series_list))


def _build_sections(series_list: Sequence[SweepSeries]) -> Iterator[page.PageSection]:
    for name, color, run in series_list:
        if summary := describe_outcome(run):
            detail = ""
            if run.targets.has_thresholds:
                detail = f"{run.pass_criterion}. An error is a miss."
            yield page.SummarySection(text=f"{name}: {summary}", detail=detail, color=color)
    for name, _, run in series_list:
        if run.simulated:
            yield page.WarningSection(f"{name}: {SIMULATED_NOTICE}")
    for warning in _describe_differences([series.run for series in series_list]):
        yield page.WarningSection(warning)

    interval_series_list = [
        IntervalSeries(name=name, intervals=run.replay.intervals, targets=run.targets, color=color)
        for name, color, run in series_list
        if run.replay
    ]
    if interval_series_list:
        yield from build_interval_charts(interval_series_list)
    if len(series_list) > 1 or not interval_series_list:  # a single trace would be one point
        yield _build_load_charts(series_list)

    for name, _, run in series_list:
        yield from _build_run_sections(name, run)
    yield page.NoteSection(GLOSSARY_TEXT)


def _build_run_sections(name: str, run: SweepRun) -> Iterator[page.PageSection]:
    yield page.HeadingSection(name)
    yield page.NoteSection(
        f"{run.model} at {run.url}, {run.started}. {run.workload}. "
        f"{run.price_text} ({run.price_source})."
    )
    yield from map(page.TableSection, build_tables(run))
    if trace_misses := describe_trace_misses(run):
        sentence, missed_periods_table = trace_misses
        yield page.NoteSection(sentence)
        if missed_periods_table:
            yield page.TableSection(missed_periods_table)
    yield from map(page.NoteSection, format_notes(run))


def _build_load_charts(series_list: Sequence[SweepSeries]) -> page.ChartSection:
    figures = [_build_tradeoff_chart(series_list)]
    # User counts and request rates cannot share an x-axis.
    for is_open_loop in (False, True):
        matching_series = [
            series for series in series_list if series.run.is_open_loop == is_open_loop
        ]
        if not matching_series:
            continue
        plot_configs = list(PLOTS)
        if any(series.run.targets.has_thresholds for series in matching_series):
            plot_configs.append(ATTAINMENT_PLOT)
        figures += [_build_load_chart(matching_series, plot_config) for plot_config in plot_configs]
    return page.ChartSection(
        [figure.update_layout(showlegend=len(series_list) > 1) for figure in figures]
    )


def _make_unique_names(runs: Sequence[SweepRun], source_paths: Sequence[Path]) -> list[str]:
    """Return the labels. A duplicate is prefixed with its file name, or else path, or number."""
    labels = [run.label for run in runs]
    file_names = [path.name for path in source_paths]
    full_paths = [str(path) for path in source_paths]
    run_numbers = [str(index + 1) for index in range(len(runs))]
    names = labels
    for prefixes in (file_names, full_paths, run_numbers):
        name_counts = Counter(names)
        names = [
            f"{prefix}: {label}" if name_counts[name] > 1 else name
            for name, label, prefix in zip(names, labels, prefixes)
        ]
    return names


def _describe_differences(runs: Sequence[SweepRun]) -> Iterator[str]:
    """Yield a warning for each setting that makes `runs` hard to compare."""
    for values, warning in (
        ([run.price_text for run in runs], "Prices differ, which moves the costs"),
        ([run.workload for run in runs], "Workloads differ, which moves every figure"),
        ([run.model for run in runs], "Models differ"),
        ([str(run.targets) for run in runs], "Targets differ, which moves goodput and verdicts"),
    ):
        distinct_values = dict.fromkeys(values)
        if len(distinct_values) > 1:
            yield f"{warning}: {' against '.join(distinct_values)}."


def _build_tradeoff_chart(series_list: Sequence[SweepSeries]) -> go.Figure:
    """Plot total throughput against per-user throughput, with points labeled by load."""
    figure = page.create_chart(
        title="Total speed against each user's", x_title="User tok/s", y_title="Total tok/s"
    )
    for series in series_list:
        _add_line(figure, series, x_column="User tok/s", y_column="Total tok/s")
        figure.data[-1].update(
            text=_format_point_labels(series.run),
            textposition="top right",
            textfont_color=series.color,
            mode="lines+markers+text",
        )
    return figure


def _build_load_chart(series_list: Sequence[SweepSeries], plot_config: PlotConfig) -> go.Figure:
    """Plot one column against the load. The series must be all open-loop or all closed-loop."""
    is_open_loop = series_list[0].run.is_open_loop
    x_column = "Rate /s" if is_open_loop else "Users"
    figure = page.create_chart(
        title=plot_config.title,
        x_title="Requests per second offered" if is_open_loop else x_column,
        y_title=plot_config.column.removesuffix(" p50"),
    )
    for series in series_list:
        _add_line(figure, series, x_column, plot_config.column)
        if plot_config.tail_column:
            _add_line(figure, series, x_column, plot_config.tail_column)
            figure.data[-1].update(line_dash="dot", marker_symbol="circle-open", showlegend=False)
    target_values = {
        _get_target_value(series.run.targets, plot_config.target_field) for series in series_list
    }
    for target_value in filter(None, target_values):
        page.add_target_line(figure, target_value)
    get_load = LOAD_COLUMNS[x_column]
    loads = {get_load(row) for series in series_list for row in series.run.rows}
    tick_values = filter(None, _mask_crowded_loads(sorted(filter(None, loads))))
    return figure.update_xaxes(type="log", tickvals=list(tick_values))


def _get_target_value(targets: LatencyTargets, target_field: str | None) -> float | None:
    if not target_field or not targets.has_thresholds:
        return None
    if target_field == "attainment":
        return 100 * targets.attainment
    return getattr(targets, target_field)


def _add_line(figure: go.Figure, series: SweepSeries, x_column: str, y_column: str) -> None:
    figure.add_scatter(
        x=list(map(CLIENT_COLUMNS[x_column], series.run.rows)),
        y=list(map(CLIENT_COLUMNS[y_column], series.run.rows)),
        mode="lines+markers",
        name=page.escape_chart_text(series.name),
        legendgroup=series.name,
        line_color=series.color,
        cliponaxis=False,
    )


def _mask_crowded_loads(sorted_loads: Sequence[float]) -> Iterator[float | None]:
    """Replace a load with None if it is too close to label, as a capacity search's loads are."""
    last_labeled_load = 0.0
    for load in sorted_loads:
        if load >= MIN_LABELED_LOAD_RATIO * last_labeled_load:
            last_labeled_load = load
        yield load if load == last_labeled_load else None


def _format_point_labels(run: SweepRun) -> list[str]:
    unit = "/s" if run.is_open_loop else ""
    loads = _mask_crowded_loads([row.load for row in run.rows])
    return [f"{load:g}{unit}" if load else "" for load in loads]
