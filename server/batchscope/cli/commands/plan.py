"""`batchscope plan`: estimates a deployment's speed, memory fit and cost, without a device."""

import itertools
from pathlib import Path

import typer

from batchscope.cli.options import parse_name_list, parse_number_list
from batchscope.cli.output import print_text
from batchscope.cli.plan_options import PlanOptions
from batchscope.cli.plan_output import print_ceilings, print_plan_result
from batchscope.cli.workload_options import validate_workload_options
from batchscope.cost_model.hardware import ASSUMED_USD_PER_HOUR, GpuDatasheet, find_gpu
from batchscope.model.loading.source import find_model_config
from batchscope.planner.deployment_options import (
    DeploymentOption,
    ReplicaLimitOverrides,
    partition_deployments,
)
from batchscope.planner.prices import parse_api_price, parse_gpu_prices
from batchscope.planner.profile import MachineProfile, read_profile
from batchscope.planner.replica_estimates import estimate_ceilings
from batchscope.utils.errors import SetupError

PLAN_WEIGHT_FORMATS = ("auto", "bfloat16", "fp8", "int8", "int4")
DEFAULT_GPU_NAME = "h100-sxm"
DEFAULT_USER_COUNTS = (1, 8, 64, 256)
DEFAULT_CONTEXT_TOKENS = 1024
# Ceilings depend on none of these fields of `PlanOptions`, so setting one requests a simulation.
SIMULATION_OPTIONS = (
    "prompt_tokens output_tokens prefix_share rates trace time_scale busiest_minutes ttft_ms "
    "attainment api_price out max_batch_size max_step_tokens kv_cache_tokens"
).split()


def run_plan(options: PlanOptions) -> None:
    """Print ceilings alone, or simulate a workload if `options` describe one."""
    target_ms = options.ttft_ms or options.tpot_ms
    validate_workload_options(options.users, options.rates, options.attainment, target_ms)
    user_counts = list(DEFAULT_USER_COUNTS)
    if options.users is not None:
        user_counts = parse_number_list(options.users, "--users", int)
    tp_sizes = []
    if options.tp is not None:
        tp_sizes = list(dict.fromkeys(parse_number_list(options.tp, "--tp", int)))

    has_gpu_options = any((options.gpu, options.tflops, options.gbps, options.memory_gb))
    if options.profile and (has_gpu_options or tp_sizes not in ([], [1])):
        reason = "is of one device. Leave out --gpu, --tp, --tflops, --gbps and --memory-gb."
        raise typer.BadParameter(reason, param_hint="--profile")
    has_workload = any(getattr(options, name) not in (None, 0) for name in SIMULATION_OPTIONS)
    if has_workload and options.context is not None:
        reason = "is for ceilings alone. With a workload, give --prompt-tokens and --output-tokens."
        raise typer.BadParameter(reason, param_hint="--context")

    if has_workload or (options.profile and options.context is None):
        _plan_workload(options, user_counts, tp_sizes)
    else:
        _plan_ceilings(options, user_counts, tp_sizes)


def _plan_ceilings(options: PlanOptions, user_counts: list[int], tp_sizes: list[int]) -> None:
    context_tokens = DEFAULT_CONTEXT_TOKENS if options.context is None else options.context
    deployments, rejected_options = partition_deployments(
        _list_deployments(options), tp_sizes, context_tokens, length_flag_names="--context"
    )
    replica_estimates = [
        estimate_ceilings(deployment, tp_size, user_counts, context_tokens, options.tpot_ms)
        for deployment in deployments
        for tp_size in deployment.filter_tp_sizes(tp_sizes or [1])
    ]
    print_ceilings(replica_estimates, rejected_options, options.tpot_ms, options.as_json)


def _plan_workload(options: PlanOptions, user_counts: list[int], tp_sizes: list[int]) -> None:
    # These modules import numpy, which ceilings do not need.
    from batchscope.planner.evaluation import PlanRequest, compute_plan
    from batchscope.planner.load_simulation import SyntheticWorkload
    from batchscope_loadtest.sweep.targets import LatencyTargets
    from batchscope_loadtest.utils.output_files import validate_report_path
    from batchscope_loadtest.workloads.traces import load_trace_from_options

    deployments = _list_deployments(options)
    trace = load_trace_from_options(
        options.trace,
        options.time_scale,
        options.busiest_minutes,
        users=options.users,
        rates=options.rates,
        prompt_tokens=options.prompt_tokens,
        output_tokens=options.output_tokens,
        prefix_share=options.prefix_share or None,
    )
    report_path = options.out
    if report_path:
        if report_path.suffix.lower() not in (".html", ".htm"):
            report_path = Path(f"{report_path}.html")
        input_paths = [path for path in (options.trace, options.profile) if path]
        validate_report_path(report_path, input_paths)
    request_rates = []
    if options.rates is not None:
        request_rates = parse_number_list(options.rates, "--rates", float)
    workload = trace or SyntheticWorkload.from_options(
        options.prompt_tokens, options.output_tokens, options.prefix_share
    )
    plan_request = PlanRequest(
        workload=workload,
        user_counts=[] if trace or request_rates else user_counts,
        request_rates=request_rates,
        targets=LatencyTargets(
            ttft_ms=options.ttft_ms,
            tpot_ms=options.tpot_ms,
            attainment=options.attainment or LatencyTargets().attainment,
        ),
        tp_sizes=tp_sizes,
        api_price=None if options.api_price is None else parse_api_price(options.api_price),
    )
    plan_result = compute_plan(plan_request, deployments)
    print_plan_result(plan_result, options.as_json)
    if report_path:
        from batchscope.planner.report import write_report  # plotly is slow to import

        write_report(plan_result, report_path)
        if not options.as_json:
            print_text(f"Wrote {report_path}")


def _list_deployments(options: PlanOptions) -> list[DeploymentOption]:
    """Return the Cartesian product of the requested models, hardware and weight formats."""
    weight_formats = parse_name_list(
        options.weights.lower().replace("bf16", "bfloat16"), "--weights", PLAN_WEIGHT_FORMATS
    )
    priced_hardware = _list_priced_hardware(options)
    if Path(options.model).exists():  # a path may contain commas
        model_names = [options.model]
    else:
        model_names = parse_name_list(options.model, "MODEL")
    model_configs = {model_name: find_model_config(model_name) for model_name in model_names}
    limit_overrides = _get_limit_overrides(options)

    deployments = []
    for model_name, (hardware_source, price_override), weight_format in itertools.product(
        model_names, priced_hardware, weight_formats
    ):
        model_config = model_configs[model_name]
        if isinstance(hardware_source, MachineProfile):
            hardware_source.validate_model_and_formats(
                model_name,
                model_config,
                weights=weight_format,
                kv_format=options.kv_format,
                dtype=options.dtype,
            )
            assumed_price = ASSUMED_USD_PER_HOUR[hardware_source.device]
        else:
            assumed_price = hardware_source.usd_per_hour
        deployments.append(
            DeploymentOption(
                model_name=model_name,
                model_config=model_config,
                hardware_source=hardware_source,
                weight_format=weight_format,
                kv_format=options.kv_format,
                dtype=options.dtype,
                usd_per_gpu_hour=price_override or assumed_price,
                is_price_assumed=price_override is None,
                limit_overrides=limit_overrides,
            )
        )
    return deployments


def _get_limit_overrides(options: PlanOptions) -> ReplicaLimitOverrides:
    overrides = ReplicaLimitOverrides()
    if options.max_batch_size:
        overrides["max_batch_size"] = options.max_batch_size
    if options.max_step_tokens:
        overrides["max_step_tokens"] = options.max_step_tokens
    if options.kv_cache_tokens:
        overrides["kv_tokens"] = options.kv_cache_tokens
    return overrides


def _list_priced_hardware(
    options: PlanOptions,
) -> list[tuple[GpuDatasheet | MachineProfile, float | None]]:
    """Return the profile or each requested GPU, with its price from `--usd-per-hour` or None."""
    price_by_gpu = parse_gpu_prices(options.usd_per_hour)
    default_price = price_by_gpu.get(None)
    gpu_names = parse_name_list(DEFAULT_GPU_NAME if options.gpu is None else options.gpu, "--gpu")
    gpu_by_name = {} if options.profile else {gpu.name: gpu for gpu in map(find_gpu, gpu_names)}
    if unused_names := price_by_gpu.keys() - {None, *gpu_by_name}:
        raise SetupError(
            f"--usd-per-hour names {unused_names.pop()}, which is not in --gpu. Add it there."
        )
    if options.profile:
        return [(read_profile(options.profile), default_price)]
    return [
        (
            gpu.with_overrides(options.tflops, options.gbps, options.memory_gb),
            price_by_gpu.get(gpu_name, default_price),
        )
        for gpu_name, gpu in gpu_by_name.items()
    ]
