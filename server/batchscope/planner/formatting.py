"""Formats a plan as tables and sentences, for both the terminal and the HTML report."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from batchscope.cost_model.hardware import GIB, GpuDatasheet
from batchscope.cost_model.memory import USABLE_MEMORY_FRACTION
from batchscope.cost_model.step_time import PUBLISHED_FIT
from batchscope.model_config.summary import describe_architecture_costs
from batchscope.planner.deployment_options import GPUS_PER_NODE, DeploymentOption, RejectedOption
from batchscope.planner.profile import MachineProfile
from batchscope.planner.replica_estimates import LoadEstimate, ReplicaEstimates
from batchscope.settings import Settings
from batchscope_client.formatting import format_cell
from batchscope_loadtest.sweep.targets import LatencyTargets

if TYPE_CHECKING:  # these modules import numpy, which ceilings do not need
    from batchscope.planner.evaluation import PlanResult
    from batchscope.planner.forecast import EstimateBounds
    from batchscope.planner.sizing import SizedDeployment

TableColumns = dict[str, list[object]]  # cells by column header; a header may have two lines
TableRow = dict[str, object]
CEILINGS_NOTE = (
    "Both are ceilings for decoding on one replica, counted from shapes: real servers are slower, "
    "and prompts cost extra. The weights-only one reads all parameters and no KV. To fit is to "
    f"stay within {USABLE_MEMORY_FRACTION:.0%} of memory. Replicas and the monthly cost spread "
    "the row's users over as many as they need. Dollars are for output tokens. For the speed to "
    "expect, give --prompt-tokens and --output-tokens."
)
TERMINOLOGY_NOTE = (
    "TPOT is the time per token and TTFT the time to the first token, in ms: medians, unless p90 "
    "says that 90% of requests are within it. A ceiling is for decoding alone, at the full rates."
)
MULTI_NODE_NOTE = (
    f"A replica of more than {GPUS_PER_NODE} GPUs spans machines. Its all-reduces are counted "
    "as within one, so it will be slower than this."
)


def convert_rows_to_columns(
    rows: Iterable[Mapping[str, object]], excluded_columns: Collection[str] = ()
) -> TableColumns:
    rows = list(rows)
    return {
        header: [row[header] for row in rows]
        for header in rows[0]
        if header not in excluded_columns
    }


def format_heading(estimates: ReplicaEstimates) -> Iterator[str]:
    """Yield three lines: the model and context, the hardware, and the memory and price."""
    deployment = estimates.deployment
    planner = estimates.planner
    hardware = planner.hardware

    context = f"{planner.context_tokens:,} tokens of context per user"
    if estimates.has_workload:
        context += " on average"
    yield f"{deployment.model_name} in {planner.cost_counter.formats}, {context}"

    gpus = hardware.name
    price = f"${deployment.usd_per_gpu_hour:.2f} an hour"
    if estimates.tp_size > 1:
        gpus = f"{estimates.tp_size} x {gpus}"
        price += " for each GPU"
    if deployment.is_price_assumed:
        price += " (assumed: give --usd-per-hour)"
    yield f"{gpus}: {hardware}"
    yield f"{hardware.memory / 1e9:,.1f} GB ({hardware.memory / GIB:,.1f} GiB) and {price}"


def build_ceilings_table(estimates: ReplicaEstimates) -> TableColumns:
    ceilings = [estimate.ceiling for estimate in estimates.load_estimates]
    return convert_rows_to_columns(
        {
            "Users": ceiling.users,
            "Step\nms": ceiling.step_ms,
            "Tokens/s\nceiling": ceiling.tokens_per_s,
            "Weights-only\nceiling": ceiling.weights_only_tokens_per_s,
            "FLOPs\n/byte": ceiling.flops_per_byte,
            "Limit": ceiling.limit,
            "Fits": ceiling.fits,
            "$ per M\ntokens": ceiling.usd_per_million_tokens,
            "Replicas": ceiling.replicas,
            "$ per\nmonth": ceiling.usd_per_month,
        }
        for ceiling in ceilings
    )


def build_expected_tables(
    estimates: ReplicaEstimates, targets: LatencyTargets
) -> Iterator[TableColumns]:
    """Yield a latency table and a throughput table, or nothing if no load was simulated."""
    latency_rows: list[TableRow] = []
    throughput_rows: list[TableRow] = []
    for estimate in estimates.load_estimates:
        expected = estimate.expected
        if not expected:
            continue
        ceiling = estimate.ceiling
        load_cell = _build_load_cell(estimate)
        latency_rows.append(
            {
                **load_cell,
                "TPOT\nexpected": expected.tpot_ms,
                "TPOT\nrange": _format_bounds(expected.tpot_ms_range),
                "TPOT\np90": expected.tpot_p90_ms,
                "TPOT at the\nceiling": ceiling.step_ms if ceiling.fits else None,
                "TTFT\nexpected": "no end" if expected.falls_behind else expected.ttft_ms,
                "TTFT\nrange": _format_bounds(expected.ttft_ms_range),
                "TTFT\np90": expected.ttft_p90_ms,
            }
        )
        throughput_ceiling = expected.replicas * ceiling.tokens_per_s
        throughput_rows.append(
            {
                **load_cell,
                "Tokens/s\nexpected": expected.tokens_per_s,
                "Tokens/s\nrange": _format_bounds(expected.tokens_per_s_range),
                "Tokens/s\nceiling": throughput_ceiling if ceiling.fits else None,
                "Ceiling's\nlimit": ceiling.limit,
                "Within\ntargets": f"{expected.attainment:.0%}",
                "$ per M\noutput": expected.usd_per_million_output_tokens,
                "$ per M\nin + out": expected.usd_per_million_tokens_in_and_out,
            }
        )
    if latency_rows:
        yield convert_rows_to_columns(latency_rows)
        excluded_columns = [] if targets.has_thresholds else ["Within\ntargets"]
        yield convert_rows_to_columns(throughput_rows, excluded_columns)


def _build_load_cell(estimate: LoadEstimate) -> TableRow:
    if estimate.request_rate:
        return {"Rate\n/s": f"{estimate.request_rate:.4g}"}
    return {"Users": estimate.ceiling.users}


def _format_bounds(bounds: "EstimateBounds") -> str | None:
    """Return "low-high", or a single number if the bounds are equal."""
    if bounds is None:
        return None
    low, high = bounds
    if low == high:
        return format_cell(low)
    return f"{format_cell(low)}-{format_cell(high)}"


def format_replica_notes(estimates: ReplicaEstimates) -> Iterator[str]:
    """Yield the notes under one replica's tables: capacity, overload and `serve` support."""
    deployment = estimates.deployment
    model_config = deployment.model_config
    planner = estimates.planner
    first_expected = estimates.load_estimates[0].expected

    if not planner.can_fit(1) or (estimates.has_workload and not first_expected):
        shortage = deployment.describe_memory_shortage(
            estimates.tp_size, estimates.required_kv_tokens
        )
        if shortage:
            yield f"It does not fit: {shortage}."
    elif not estimates.has_workload:
        yield _describe_max_users(estimates)

    if first_expected and first_expected.replicas > 1:
        yield (
            f"These metrics are of {first_expected.replicas:,} such replicas, "
            "which share the trace."
        )
    overloaded_rates = [
        f"{estimate.request_rate:g}"
        for estimate in estimates.load_estimates
        if estimate.expected and estimate.expected.falls_behind
    ]
    if overloaded_rates:
        rate_list = ", ".join(overloaded_rates)
        yield f"One replica falls behind at {rate_list} requests/s, and runs saturated."
    if any(
        estimate.expected and estimate.expected.preemptions_per_request
        for estimate in estimates.load_estimates
    ):
        yield "The KV cache runs out: some requests are preempted, and computed again."
    if estimates.tp_size > GPUS_PER_NODE:
        yield MULTI_NODE_NOTE
    yield from describe_architecture_costs(model_config, planner.cost_counter.formats)

    if reason := estimates.serve_rejection_reason:
        if reason == deployment.describe_unsupported_features(estimates.tp_size):
            yield reason
        else:
            yield f"`batchscope serve` refuses this model as it is. {reason}"
    elif estimates.max_sequence_tokens > model_config.max_position_embeddings:
        yield (
            f"Beyond {model_config.max_position_embeddings:,} tokens, "
            "`batchscope serve` needs --max-context."
        )


def _describe_max_users(estimates: ReplicaEstimates) -> str:
    planner = estimates.planner
    max_user_count = planner.find_max_users()
    capacity = f"{max_user_count:,} users"
    if math.isfinite(planner.target_tpot_ms):
        capacity += f" within {planner.target_tpot_ms:g} ms per token"
    bottleneck = "the latency target" if planner.can_fit(max_user_count + 1) else "memory"
    unit = "device" if estimates.tp_size == 1 else "replica"
    return f"One {unit} holds at most {capacity}; {bottleneck} stops the next."


def format_methodology_note(estimates: ReplicaEstimates) -> str:
    """Describe how the estimates were obtained. This is also `basis` in `plan --json`."""
    deployment = estimates.deployment
    if isinstance(deployment.hardware_source, MachineProfile):
        return (
            "Expected figures are simulated with Batchscope's scheduler, and step times fitted to "
            f"what `check` measured of {deployment.hardware_source.model} on "
            f"{deployment.gpu_name}. A range is how far 80% of those steps lay from the fit."
        )
    replica = deployment.create_replica(estimates.tp_size, estimates.max_sequence_tokens)
    serve_max_step_tokens, serve_max_batch_size = Settings().get_max_step_size("cuda")
    return (
        "Expected figures are what a good engine gets: simulated with Batchscope's scheduler, and "
        "step times fitted to published runs of vLLM, SGLang and TensorRT-LLM on H100s and H200s. "
        "A range held 80% of the runs that were left out of a fit. That of the TTFT is wide, as "
        "those runs start all their users at once. "
        f"A step holds up to {replica.max_running_sequences:,} sequences and "
        f"{replica.max_step_tokens:,} tokens. `batchscope serve`, also with --simulate, defaults "
        f"to {serve_max_batch_size:,} and {serve_max_step_tokens:,}, and "
        "prefills in smaller chunks while other sequences decode, so its queues can differ."
    )


def format_sizing_criteria(plan_result: "PlanResult") -> str:
    """Describe the load and the latency targets that the options are sized for."""
    plan_request = plan_result.plan_request
    load = str(plan_result.peak_load)
    if plan_request.user_counts or plan_request.request_rates:
        load += f", of {plan_request.workload}"
    if plan_request.targets.has_thresholds:
        return f"For {load}, so that {plan_request.targets}"
    return f"For {load}, to keep up (no targets)"


def build_options_table(plan_result: "PlanResult") -> TableColumns:
    """Return one row per sized option. The model column is omitted if there is only one model."""
    model_names = {option.deployment.model_name for option in plan_result.sized_options}
    model_names |= {option.model for option in plan_result.rejected_options}
    return convert_rows_to_columns(
        (_build_option_row(plan_result, option) for option in plan_result.sized_options),
        excluded_columns=["Model"] if len(model_names) == 1 else [],
    )


def _build_option_row(plan_result: "PlanResult", option: "SizedDeployment") -> TableRow:
    deployment = option.deployment
    expected = option.expected
    footnote_marker = "*" if plan_result.get_serve_rejection_reason(option) else " "
    row: TableRow = {
        "Model": deployment.model_name,
        "GPU": deployment.gpu_name,
        "Weights": deployment.formats.weights.name,
        "tp": option.tp_size,
        "GPUs": f"{option.gpu_count:,}{footnote_marker}",
        "$ per\nmonth": round(option.usd_per_month),
    }
    if break_even_rate := plan_result.compute_break_even_rate(option):
        is_reachable = break_even_rate <= option.max_request_rate
        row["Even at\nreq/s"] = break_even_rate if is_reachable else "never"
    else:
        row["$ per M\noutput"] = expected.usd_per_million_output_tokens
    row["TPOT\np90"] = expected.tpot_p90_ms
    row["TTFT\np90"] = None if expected.ttft_p90_ms is None else round(expected.ttft_p90_ms)
    row["Limit"] = option.bottleneck
    return row


def format_summary(plan_result: "PlanResult") -> Iterator[str]:
    """Yield a sentence on the cheapest option and, with an API price, the cost comparison."""
    if not plan_result.sized_options:
        yield "No deployment option can serve this."
        return
    cheapest = plan_result.sized_options[0]
    deployment = cheapest.deployment
    replica_count = cheapest.expected.replicas

    label = "Cheapest" if len(plan_result.sized_options) > 1 else "Needed"
    gpus = f"{cheapest.gpu_count:,} x {deployment.gpu_name}"
    if cheapest.tp_size > 1:
        noun = "replicas" if replica_count > 1 else "replica"
        gpus += f", as {replica_count:,} {noun} of {cheapest.tp_size}"
    yield (
        f"{label}: {deployment.model_name} in {deployment.formats.weights.name} on {gpus}, "
        f"for ${cheapest.usd_per_month:,.0f} a month."
    )

    break_even_rate = plan_result.compute_break_even_rate(cheapest)
    if not break_even_rate:
        return
    if break_even_rate > cheapest.max_request_rate:
        break_even = (
            f"never break even: that takes {format_cell(break_even_rate)} requests/s, "
            f"and they can serve about {format_cell(cheapest.max_request_rate)}"
        )
    else:
        break_even = f"break even at {format_cell(break_even_rate)} requests/s"
        if replica_count > 1:
            rate_per_replica = break_even_rate / replica_count
            break_even += f"; one replica alone does at {format_cell(rate_per_replica)}"
    yield f"{_describe_api_cost(plan_result, cheapest)} These GPUs {break_even}."


def _describe_api_cost(plan_result: "PlanResult", option: "SizedDeployment") -> str:
    from batchscope_loadtest.workloads.traces import format_duration

    if trace := plan_result.plan_request.short_trace:
        trace_usd = len(trace) * (plan_result.api_usd_per_request or 0)
        return (
            f"The API would cost ${format_cell(trace_usd)} for these requests. A trace of "
            f"{format_duration(trace.duration_seconds)} does not give a month's bill, which "
            "depends on your mean rate around the clock."
        )
    api_usd_per_month = plan_result.compute_api_usd_per_month(option) or 0
    cheaper = "the API" if api_usd_per_month < option.usd_per_month else "hosting"
    return (
        f"At {format_cell(option.request_rate)} requests/s around the clock the API would cost "
        f"${api_usd_per_month:,.0f} a month, so {cheaper} is cheaper."
    )


def format_rejection_notes(rejected_options: Iterable[RejectedOption]) -> Iterator[str]:
    for option in rejected_options:
        yield f"Ruled out: {option.model}, {option.gpu}, {option.weights}: {option.reason}."


def format_options_notes(plan_result: "PlanResult") -> Iterator[str]:
    """Yield the notes under the options table."""
    yield from format_rejection_notes(plan_result.rejected_options)
    options = plan_result.sized_options
    if not options:
        return
    yield "tp is the GPUs in one replica. The limit is what one replica fewer would run into."
    if any(option.tp_size > GPUS_PER_NODE for option in options):
        yield MULTI_NODE_NOTE
    deployments = [option.deployment for option in options]
    if isinstance(deployments[0].hardware_source, GpuDatasheet):
        yield _describe_tpot_error(deployments)
    yield _describe_gpu_prices(deployments)
    if any(
        deployment.weight_format == "fp8" and deployment.kv_format == "auto"
        for deployment in deployments
    ):
        yield "With FP8 weights the KV cache is in FP8 too, unless --kv-format says otherwise."
    if any(plan_result.get_serve_rejection_reason(option) for option in options):
        features = dict.fromkeys(
            feature
            for option in options
            for feature in option.deployment.list_unsupported_features(option.tp_size)
        )
        unsupported = " or ".join(features) if features else "this model"
        yield f"* Needs another engine: `batchscope serve` cannot run {unsupported}."


def _describe_tpot_error(deployments: list[DeploymentOption]) -> str:
    error_ranges = {}
    if any(not deployment.model_config.moe_config for deployment in deployments):
        error_ranges["dense models"] = PUBLISHED_FIT.dense.tpot
    if any(deployment.model_config.moe_config for deployment in deployments):
        error_ranges["experts"] = PUBLISHED_FIT.experts.tpot
    range_list = ", and ".join(
        f"{low:.0%} to {high:.0%} for {architecture}"
        for architecture, (low, high) in error_ranges.items()
    )
    return f"Leave a margin. Of the expected TPOT, published runs took {range_list}."


def _describe_gpu_prices(deployments: list[DeploymentOption]) -> str:
    price_by_gpu = {}
    for deployment in deployments:
        suffix = " (assumed)" if deployment.is_price_assumed else ""
        price_by_gpu[deployment.gpu_name] = f"${deployment.usd_per_gpu_hour:.2f}{suffix}"
    price_list = ", ".join(f"{gpu_name} {price}" for gpu_name, price in price_by_gpu.items())
    note = f"An hour of one GPU: {price_list}."
    if any(deployment.is_price_assumed for deployment in deployments):
        note += " Give yours with --usd-per-hour."
    return note


def describe_trace_misses(plan_result: "PlanResult") -> tuple[str, TableColumns] | None:
    """Return a sentence and a table of the trace intervals in which the cheapest option missed the
    latency targets. Return None without a trace, targets or a sized option."""
    from batchscope_loadtest.sweep.intervals import describe_misses
    from batchscope_loadtest.workloads.traces import RequestTrace

    trace = plan_result.plan_request.workload
    targets = plan_result.plan_request.targets
    if not isinstance(trace, RequestTrace):
        return None
    if not plan_result.sized_options or not targets.has_thresholds:
        return None
    return describe_misses(
        plan_result.sized_options[0].intervals,
        targets,
        trace.start_offset_seconds,
        trace.time_scale,
    )
