"""Prints the Grafana dashboard; `make dashboard` saves it.

Every ratio is a quotient of summed counter rates, so it holds for one replica or for all.
"""

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import BigValueColorMode, BigValueTextMode, StackingMode
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DataSourceRef,
    VariableOption,
    VariableRefresh,
)

DATA_SOURCE = DataSourceRef(type_val="prometheus", uid="prometheus")
COUNTING_NOTE = "Counted from the model's shapes, not by hardware counters."
CEILINGS_NOTE = "MBU is the share of the memory's bandwidth in use, and MFU that of the arithmetic."
DRAFT_NOTE = (
    "With --draft, the server proposes tokens ahead. Each accepted one saves its user a step."
)
BOTTLENECK_NOTE = (
    "While requests wait, time goes to KV capacity or the batch cap. Otherwise it is shared among "
    "reading prompts, weight reads, KV reads, arithmetic and host overhead."
)
SIMULATION_LAG_NOTE = "(too slow: the machine does not keep up with the simulation)"
# A panel with one of these legends shows the parts of a whole, so its series are stacked.
STACKED_LEGENDS = {"{{part}}", "{{limit}}"}


def select_series(metric: str) -> str:
    """Returns the PromQL selector of `metric` on the replicas that the viewer has selected."""
    return f'batchscope_{metric}{{instance=~"$instance"}}'


def sum_rate(counter: str, by: str = "") -> str:
    return f"sum by ({by}) (rate({select_series(counter)}[$__rate_interval]))"


def divide_rates(numerator: str, denominator: str, by: str = "") -> str:
    """Only the numerator is grouped by the label `by`."""
    return f"{sum_rate(numerator, by)} / scalar({sum_rate(denominator)})"


def build_quantile_queries(histogram: str) -> dict[str, str]:
    """Returns queries by legend: p50, p90 and p99."""
    bucket_rates = sum_rate(f"{histogram}_bucket", by="le")
    return {
        f"p{percentile}": f"histogram_quantile({percentile / 100}, {bucket_rates})"
        for percentile in (50, 90, 99)
    }


RUNNING_REQUESTS = f"sum({select_series('num_requests_running')})"
WAITING_REQUESTS = f"sum({select_series('num_requests_waiting')})"
TOKENS_PER_S = sum_rate("generation_tokens_total")
TOKENS_PER_S_PER_USER = divide_rates(
    "inter_token_latency_seconds_count", "inter_token_latency_seconds_sum"
)
TTFT_QUANTILES = build_quantile_queries("time_to_first_token_seconds")
STEP_LATENCY = divide_rates("step_seconds_sum", "step_seconds_count")
ARITHMETIC_INTENSITY = divide_rates("step_flops_total", "step_bytes_total")


def build_cost_query(by: str = "") -> str:
    """Returns the query for USD per million generated tokens."""
    return f"1e6 * {sum_rate('cost_usd_total', by)} / scalar({TOKENS_PER_S} > 0)"


def build_deployment_query() -> str:
    """Returns the query for the model, weight format and device that the replicas serve.

    The device label of a simulated replica that lags gets SIMULATION_LAG_NOTE appended.
    """
    replicas = select_series("info")
    lag_rate = sum_rate("simulation_late_seconds_total", by="instance")
    lagging = f"{replicas} and on (instance) {lag_rate} > 0"
    annotated = f'label_replace({lagging}, "device", "$1 {SIMULATION_LAG_NOTE}", "device", "(.*)")'
    return f"count by (model, weights, device) ({annotated} or on (instance) {replicas})"


# Each is (title, unit, query).
STAT_PANELS = [
    ("Users", "none", f"{RUNNING_REQUESTS} + {WAITING_REQUESTS}"),
    ("Waiting", "none", WAITING_REQUESTS),
    ("Total tokens/s", "locale", TOKENS_PER_S),
    ("Tokens/s per user", "locale", TOKENS_PER_S_PER_USER),
    ("Median time to first token", "s", TTFT_QUANTILES["p50"]),
    ("Step latency", "s", STEP_LATENCY),
    ("FLOPs per byte", "none", ARITHMETIC_INTENSITY),
    ("Per million tokens", "currencyUSD", build_cost_query()),
]
# By row heading. Each is (title, unit, description, queries by legend).
TIME_SERIES_PANELS = {
    "1 versus 64": [
        ("Users", "none", "", {"running": RUNNING_REQUESTS, "waiting": WAITING_REQUESTS}),
        ("Tokens/s", "none", "", {"total": TOKENS_PER_S, "per user": TOKENS_PER_S_PER_USER}),
        ("Step latency", "s", "The floor is a step's least time at the ceilings.", {
            "step": STEP_LATENCY,
            "floor": divide_rates("step_floor_seconds_total", "step_seconds_count"),
            "host overhead": divide_rates("host_seconds_total", "step_seconds_count"),
        }),
        ("Arithmetic intensity", "none", COUNTING_NOTE, {
            "FLOPs per byte": ARITHMETIC_INTENSITY,
            "ridge": f"avg({select_series('ridge_point')})",
        }),
        ("Use of the ceilings", "percentunit", f"{CEILINGS_NOTE} {COUNTING_NOTE}", {
            "MBU": divide_rates("step_bandwidth_seconds_total", "step_seconds_sum"),
            "MFU": divide_rates("step_compute_seconds_total", "step_seconds_sum"),
        }),
        ("Cost per million tokens", "currencyUSD", "Assumed unless --usd-per-hour is given.", {
            "{{part}}": build_cost_query(by="part"),
        }),
    ],
    "What limits it": [
        ("Bytes per step", "decbytes", COUNTING_NOTE, {
            "{{part}}": divide_rates("step_bytes_total", "step_seconds_count", by="part"),
        }),
        ("Busy time by limit", "percentunit", BOTTLENECK_NOTE, {
            "{{limit}}": divide_rates("limit_seconds_total", "limit_seconds_total", by="limit"),
        }),
        ("KV cache in use", "percentunit", "", {
            "{{instance}}": select_series("kv_cache_usage_ratio"),
        }),
    ],
    "Work that is saved": [
        ("Prefix hits", "percentunit", "Prompt tokens found in the cache, and so not computed.", {
            "hits": divide_rates("prefix_cache_hits_total", "prefix_cache_queries_total"),
        }),
        ("Draft tokens per second", "none", DRAFT_NOTE, {
            "proposed": sum_rate("draft_tokens_total"),
            "accepted": sum_rate("accepted_draft_tokens_total"),
        }),
        ("Draft acceptance rate", "percentunit", DRAFT_NOTE, {
            "accepted": divide_rates("accepted_draft_tokens_total", "draft_tokens_total"),
        }),
    ],
    "What users feel": [
        ("Time to first token", "s", "", TTFT_QUANTILES),
        ("Inter-token latency", "s", "", build_quantile_queries("inter_token_latency_seconds")),
        ("Time in the queue", "s", "", build_quantile_queries("request_queue_time_seconds")),
        ("Preemptions per second", "none", "", {"preemptions": sum_rate("num_preemptions_total")}),
        ("Requests per second", "none", "", {
            "{{outcome}}": sum_rate("requests_total", by="outcome"),
        }),
        ("Tokens/s by replica", "none", "", {
            "{{instance}}": sum_rate("generation_tokens_total", by="instance"),
        }),
    ],
}  # fmt: skip


def build_target(expression: str, legend: str, index: int = 0) -> prometheus.Dataquery:
    """`index` is the query's position in its panel, which Grafana names with a letter."""
    return prometheus.Dataquery().expr(expression).legend_format(legend).ref_id("ABC"[index])


def build_replica_variable() -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable("instance")
        .label("Replica")
        .datasource(DATA_SOURCE)
        .query("label_values(batchscope_engine_up, instance)")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(VariableOption(selected=True, text="All", value="$__all"))
    )


def build_deployment_panel() -> stat.Panel:
    panel = stat.Panel().title("Serving").datasource(DATA_SOURCE).span(24).height(3)
    panel.text_mode(BigValueTextMode.NAME).color_mode(BigValueColorMode.NONE)
    target = build_target(build_deployment_query(), legend="{{model}} in {{weights}} on {{device}}")
    # An instant query omits the models that were served earlier in the time range.
    return panel.with_target(target.instant())


def build_stat_panel(title: str, unit: str, expression: str) -> stat.Panel:
    panel = stat.Panel().title(title).unit(unit).datasource(DATA_SOURCE).span(3).height(4)
    # With the default, "lastNotNull", an idle server would keep showing its last busy value.
    panel.reduce_options(common.ReduceDataOptions().calcs(["last"]))
    panel.color_mode(BigValueColorMode.NONE)
    return panel.with_target(build_target(expression, legend=title))


def build_time_series_panel(
    title: str, unit: str, description: str, queries_by_legend: dict[str, str]
) -> timeseries.Panel:
    panel = timeseries.Panel().title(title).unit(unit).description(description)
    panel.datasource(DATA_SOURCE).span(8).height(8).min(0).line_width(2)
    if queries_by_legend.keys() & STACKED_LEGENDS:
        panel.stacking(common.StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(40)
    for index, (legend, expression) in enumerate(queries_by_legend.items()):
        panel.with_target(build_target(expression, legend, index))
    return panel


def build_dashboard_json() -> str:
    builder = dashboard.Dashboard("Batchscope").uid("batchscope")
    builder.refresh("5s").time("now-5m", "now").tooltip(DashboardCursorSync.CROSSHAIR)
    builder.with_variable(build_replica_variable())
    builder.with_panel(build_deployment_panel())
    for title, unit, expression in STAT_PANELS:
        builder.with_panel(build_stat_panel(title, unit, expression))
    for heading, panels in TIME_SERIES_PANELS.items():
        builder.with_row(dashboard.Row(heading))
        for title, unit, description, queries_by_legend in panels:
            builder.with_panel(build_time_series_panel(title, unit, description, queries_by_legend))

    dashboard_model = builder.build()
    for panel_id, panel in enumerate(dashboard_model.panels, start=1):
        panel.id_val = panel_id
    return JSONEncoder(sort_keys=True, indent=1).encode(dashboard_model)


if __name__ == "__main__":
    print(build_dashboard_json())
