"""Prints a plan, as text or as JSON."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from batchscope.cli.output import print_json, print_table, print_text
from batchscope.planner import formatting
from batchscope.planner.deployment_options import RejectedOption
from batchscope.planner.replica_estimates import ReplicaEstimates

if TYPE_CHECKING:  # imports numpy, which ceilings do not need
    from batchscope.planner.evaluation import PlanResult

TEXT_WRAP_COLUMNS = 100


def print_ceilings(
    replica_estimates: Sequence[ReplicaEstimates],
    rejected_options: Sequence[RejectedOption],
    tpot_ms: float | None,
    as_json: bool,
) -> None:
    """Print a plan without a workload."""
    if as_json:
        print_json(_serialize_estimates(replica_estimates, rejected_options, tpot_ms))
        return
    for estimates in replica_estimates:
        _print_replica(estimates, [formatting.build_ceilings_table(estimates)])
        if estimates is not replica_estimates[-1]:
            print_text()
    _print_paragraphs(formatting.format_rejection_notes(rejected_options))
    _print_paragraphs([formatting.CEILINGS_NOTE])


def print_plan_result(plan_result: "PlanResult", as_json: bool) -> None:
    """Print a plan with a simulated workload."""
    if as_json:
        print_json(_serialize_plan_result(plan_result))
    else:
        _print_plan_text(plan_result)


def _serialize_estimates(
    replica_estimates: Sequence[ReplicaEstimates],
    rejected_options: Sequence[RejectedOption],
    tpot_ms: float | None,
) -> dict[str, object]:
    """All keys except `rows` and `ruled_out` describe the first of `replica_estimates`."""
    first_estimates = replica_estimates[0]
    deployment = first_estimates.deployment
    planner = first_estimates.planner
    return first_estimates.deployment_labels | {
        "dtype": planner.cost_counter.formats.activations.name,
        "serve_refuses": first_estimates.serve_rejection_reason,
        "hardware": planner.hardware,
        "ridge_point": planner.hardware.ridge_point,
        "context": planner.context_tokens,
        "usd_per_hour": planner.usd_per_hour,
        "price_assumed": deployment.is_price_assumed,
        "tpot_ms": tpot_ms,
        "most_users": planner.find_max_users(),
        "gpus_to_fit": deployment.find_min_gpu_count(first_estimates.required_kv_tokens),
        "rows": [
            row
            for estimates in replica_estimates
            for row in estimates.serialize_rows(include_labels=len(replica_estimates) > 1)
        ],
        "ruled_out": rejected_options,
    }


def _serialize_plan_result(plan_result: "PlanResult") -> dict[str, object]:
    plan_request = plan_result.plan_request
    document = _serialize_estimates(
        plan_result.replica_estimates, plan_result.rejected_options, plan_request.targets.tpot_ms
    )
    document["workload"] = str(plan_request.workload)
    document["targets"] = plan_request.targets
    document["basis"] = formatting.format_methodology_note(plan_result.replica_estimates[0])
    if plan_request.needs_sizing:
        document["options"] = list(map(plan_result.serialize_option, plan_result.sized_options))
    return document


def _print_plan_text(plan_result: "PlanResult") -> None:
    plan_request = plan_result.plan_request
    replica_estimates = plan_result.replica_estimates
    option_count = len(plan_result.sized_options) + len(plan_result.rejected_options)
    is_sizing_comparison = plan_request.needs_sizing and option_count > 1
    if plan_result.displayed_estimates and not is_sizing_comparison:
        if plan_request.user_counts or plan_request.request_rates:
            _print_paragraphs([f"{plan_request.workload}."])
        for estimates in replica_estimates:
            tables = formatting.build_expected_tables(estimates, plan_request.targets)
            _print_replica(estimates, tables)
            if plan_request.needs_sizing or estimates is not replica_estimates[-1]:
                print_text()
    if plan_request.needs_sizing:
        _print_sizing(plan_result)
    else:
        _print_paragraphs(formatting.format_rejection_notes(plan_result.rejected_options))
    methodology_note = formatting.format_methodology_note(replica_estimates[0])
    _print_paragraphs([formatting.TERMINOLOGY_NOTE, methodology_note])


def _print_sizing(plan_result: "PlanResult") -> None:
    _print_paragraphs([f"{formatting.format_sizing_criteria(plan_result)}:"])
    if plan_result.sized_options:
        _print_columns(formatting.build_options_table(plan_result))
    _print_paragraphs(formatting.format_summary(plan_result))
    _print_paragraphs(formatting.format_options_notes(plan_result))
    if trace_misses := formatting.describe_trace_misses(plan_result):
        summary, table = trace_misses
        clause = summary[0].lower() + summary[1:]
        _print_paragraphs([f"Of the replicas that were simulated: {clause}"])
        if table:
            _print_columns(table)


def _print_replica(estimates: ReplicaEstimates, tables: Iterable[formatting.TableColumns]) -> None:
    _print_paragraphs(formatting.format_heading(estimates))
    for table in tables:
        _print_columns(table)
    _print_paragraphs(formatting.format_replica_notes(estimates))


def _print_columns(table: formatting.TableColumns) -> None:
    two_line_headers = [header if "\n" in header else f"\n{header}" for header in table]
    print_table(two_line_headers, zip(*table.values()))


def _print_paragraphs(paragraphs: Iterable[str]) -> None:
    for text in paragraphs:
        print_text(
            textwrap.fill(text, TEXT_WRAP_COLUMNS, break_long_words=False, break_on_hyphens=False)
        )
