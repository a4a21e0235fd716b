"""Writes a plan as one self-contained HTML page, in the layout of a sweep report."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import plotly.graph_objects as go

from batchscope.cost_model.roofline import compute_usd_per_million_tokens
from batchscope.planner import formatting
from batchscope.planner.deployment_options import DeploymentOption
from batchscope.planner.evaluation import PlanResult
from batchscope.planner.forecast import PerformanceEstimate
from batchscope.planner.steady_state import MeanRequestLengths, SteadyState, compute_steady_state
from batchscope_loadtest.report import page
from batchscope_loadtest.report.interval_charts import IntervalSeries, build_interval_charts

MAX_VISIBLE_CURVES = len(page.SERIES_COLORS)
CURVE_BATCH_SIZES = sorted({round(2 ** (exponent / 2)) for exponent in range(25)})


class CostSeries(NamedTuple):
    """One curve of the cost chart, with a marker for each of `simulated_points`."""

    deployment: DeploymentOption
    tp_size: int
    simulated_points: list[PerformanceEstimate]


def write_report(plan_result: PlanResult, path: Path) -> None:
    page.write_page(path, "Batchscope plan: simulated, not measured", _build_sections(plan_result))


def _build_sections(plan_result: PlanResult) -> Iterator[page.PageSection]:
    targets = plan_result.plan_request.targets
    if plan_result.plan_request.needs_sizing:
        yield page.SummarySection(
            text=" ".join(formatting.format_summary(plan_result)),
            detail=f"{formatting.format_sizing_criteria(plan_result)}.",
        )
    yield page.WarningSection(formatting.format_methodology_note(plan_result.replica_estimates[0]))
    if plan_result.sized_options:
        yield _build_table_section(formatting.build_options_table(plan_result))
    yield from map(page.NoteSection, formatting.format_options_notes(plan_result))
    yield page.ChartSection([_build_cost_chart(plan_result)])
    yield page.NoteSection(
        "Each line is one replica kept busy by more and more users, in closed form. Its dot is "
        "simulated with this load, and pays for any time in which the GPUs are idle."
    )

    cheapest = plan_result.sized_options[0] if plan_result.sized_options else None
    if cheapest and cheapest.intervals:
        yield page.HeadingSection("The trace, on the simulated replicas of the cheapest")
        series = IntervalSeries(cheapest.deployment.model_name, cheapest.intervals, targets)
        yield from build_interval_charts([series])
        if trace_misses := formatting.describe_trace_misses(plan_result):
            summary, table = trace_misses
            yield page.NoteSection(summary)
            yield page.TableSection(table)

    for estimates in plan_result.displayed_estimates:
        title, *details = formatting.format_heading(estimates)
        yield page.HeadingSection(title)
        yield page.NoteSection("; ".join(details) + ".")
        yield from map(_build_table_section, formatting.build_expected_tables(estimates, targets))
        yield from map(page.NoteSection, formatting.format_replica_notes(estimates))
    yield page.NoteSection(formatting.TERMINOLOGY_NOTE)


def _build_table_section(table: formatting.TableColumns) -> page.TableSection:
    return page.TableSection({header.replace("\n", " "): cells for header, cells in table.items()})


def _build_cost_chart(plan_result: PlanResult) -> go.Figure:
    """Plot the cost per output token against the decode speed per user."""
    has_hidden_curves = len(plan_result.sized_options) > MAX_VISIBLE_CURVES
    title = "Expected cost against each user's speed"
    if has_hidden_curves:
        title += f", for the {MAX_VISIBLE_CURVES} cheapest"
    figure = page.create_chart(
        title, x_title="Tokens/s for each user (1 / TPOT)", y_title="$ per million output tokens"
    )
    mean_lengths = plan_result.peak_load.mean_lengths
    colors = itertools.cycle(page.SERIES_COLORS)
    for index, series in enumerate(_list_cost_series(plan_result)):
        deployment = series.deployment
        name = (
            f"{deployment.model_name}, {series.tp_size} x {deployment.gpu_name}, "
            f"{deployment.formats.weights.name}"
        )
        is_hidden = has_hidden_curves and index >= MAX_VISIBLE_CURVES
        style = {
            "legendgroup": str(index),
            "name": page.escape_chart_text(name),
            "line_color": next(colors),
            "visible": "legendonly" if is_hidden else True,
        }
        states = _compute_curve_states(series, mean_lengths)
        usd_per_hour = series.tp_size * deployment.usd_per_gpu_hour
        throughputs = [state.request_rate * mean_lengths.output_tokens for state in states]
        figure.add_scatter(
            x=[1 / state.tpot_seconds for state in states],
            y=[
                compute_usd_per_million_tokens(usd_per_hour, tokens_per_second)
                for tokens_per_second in throughputs
            ],
            text=[f"{state.batch_size} users" for state in states],
            mode="lines",
            **style,
        )
        figure.add_scatter(
            x=[1e3 / point.tpot_ms if point.tpot_ms else None for point in series.simulated_points],
            y=[point.usd_per_million_output_tokens for point in series.simulated_points],
            mode="markers",
            marker_size=9,
            showlegend=False,
            **style,
        )
    if target_tpot_ms := plan_result.plan_request.targets.tpot_ms:
        figure.add_vline(
            1e3 / target_tpot_ms,
            line={"dash": "dash", "color": page.GREY, "width": 1},
            annotation_text=f"target {target_tpot_ms:g} ms",
        )
    figure.update_layout(height=560, showlegend=True, legend_y=-0.15)
    return figure.update_yaxes(type="log", dtick="D2", tickformat="~g")


def _list_cost_series(plan_result: PlanResult) -> list[CostSeries]:
    if plan_result.sized_options:
        return [
            CostSeries(option.deployment, option.tp_size, simulated_points=[option.expected])
            for option in plan_result.sized_options
        ]
    return [
        CostSeries(
            estimates.deployment,
            estimates.tp_size,
            simulated_points=[
                estimate.expected for estimate in estimates.load_estimates if estimate.expected
            ],
        )
        for estimates in plan_result.replica_estimates
    ]


def _compute_curve_states(
    series: CostSeries, mean_lengths: MeanRequestLengths
) -> list[SteadyState]:
    """Return one steady state per distinct batch size, or none if no request fits the replica."""
    if not series.simulated_points:
        return []
    sequence_tokens, prefix_tokens = mean_lengths.sequence_and_prefix_tokens
    replica = series.deployment.create_replica(series.tp_size, sequence_tokens, prefix_tokens)
    states = (
        compute_steady_state(replica, mean_lengths, user_count) for user_count in CURVE_BATCH_SIZES
    )
    return list({state.batch_size: state for state in states}.values())
