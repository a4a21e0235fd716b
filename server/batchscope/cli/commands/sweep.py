"""`batchscope sweep`: runs a sweep with a progress display, and prints and saves its results."""

from collections.abc import Coroutine

import typer
from rich.console import Console

from batchscope.cli.options import parse_number_list
from batchscope.cli.output import print_json, print_table, print_text
from batchscope.cli.sweep_options import SweepOptions
from batchscope.cli.workload_options import validate_workload_options
from batchscope.utils.errors import SetupError
from batchscope.utils.open_files import raise_open_file_limit
from batchscope_client import ClientError
from batchscope_client.client import CompletionClient
from batchscope_loadtest.report.tables import (
    build_tables,
    describe_outcome,
    describe_trace_misses,
    format_notes,
)
from batchscope_loadtest.sweep.results import SIMULATED_NOTICE, SweepRun, save_csv, save_json
from batchscope_loadtest.sweep.runner import DEFAULT_MAX_USERS, DEFAULT_WINDOW_SECONDS, SweepRunner
from batchscope_loadtest.sweep.stats import SweepRow, format_load
from batchscope_loadtest.sweep.targets import LatencyTargets
from batchscope_loadtest.utils.output_files import SweepFiles
from batchscope_loadtest.utils.signals import run_until_signal
from batchscope_loadtest.workloads.traces import load_trace_from_options
from batchscope_loadtest.workloads.workload import RequestWorkload

MAX_USERS_PER_DRIVER = 10_000


def run_sweep(options: SweepOptions) -> None:
    trace = load_trace_from_options(
        options.trace,
        options.time_scale,
        options.busiest_minutes,
        users=options.users,
        rates=options.rates,
        max_users=options.max_users,
        seconds=options.seconds,
        prompt_tokens=options.prompt_tokens,
        output_tokens=options.output_tokens,
        prefix_share=options.prefix_share or None,
        prompts=options.prompts,
    )
    validate_workload_options(
        options.users, options.rates, options.attainment, options.ttft_ms or options.tpot_ms
    )
    workload = RequestWorkload.from_options(
        options.prompt_tokens,
        options.output_tokens,
        options.prefix_share,
        options.prompts,
        options.extra_body,
    )
    targets = LatencyTargets(
        ttft_ms=options.ttft_ms,
        tpot_ms=options.tpot_ms,
        attainment=options.attainment or LatencyTargets().attainment,
    )
    runner = SweepRunner(
        client=CompletionClient(options.url, options.api_key, options.model),
        workload=workload,
        window_seconds=options.seconds or DEFAULT_WINDOW_SECONDS,
        targets=targets,
        usd_per_hour=options.usd_per_hour,
        label=options.label,
    )
    input_paths = [path for path in (options.prompts, options.trace) if path]
    files = SweepFiles(options.out, input_paths)
    if trace:
        measurement = runner.replay_trace(trace)
    else:
        user_counts, request_rates, max_user_count = _parse_loads(options)
        measurement = runner.measure_loads(user_counts, request_rates, max_user_count)
    _run_with_progress(runner, measurement, files, options.as_json)


def _parse_loads(options: SweepOptions) -> tuple[list[int] | None, list[float] | None, int]:
    """Return the values of `--users`, `--rates` and `--max-users`."""
    user_counts = None
    if options.users is not None:
        user_counts = parse_number_list(options.users, "--users", int)
    request_rates = None
    if options.rates is not None:
        request_rates = parse_number_list(options.rates, "--rates", float)
    max_user_count = options.max_users or DEFAULT_MAX_USERS
    load_levels = [max_user_count, *(user_counts or ()), *(request_rates or ())]
    if max(load_levels) > MAX_USERS_PER_DRIVER:
        raise SetupError(
            f"One driver runs at most {MAX_USERS_PER_DRIVER:,} users. Use Locust with workers."
        )
    return user_counts, request_rates, max_user_count


def _run_with_progress(
    runner: SweepRunner,
    measurement: Coroutine[object, object, SweepRun],
    files: SweepFiles,
    as_json: bool,
) -> None:
    """Run `measurement`, a coroutine of `runner`. The rows measured so far are saved and printed
    even if a signal or a ClientError ends the run."""
    raise_open_file_limit()
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    for warning in runner.workload.warnings:
        console.print(warning)

    def record_row(row: SweepRow) -> None:
        assert runner.sweep_run
        json_path, _, _ = files.paths
        save_json(runner.sweep_run, json_path)
        throughput = f"{row.tokens_per_s:,.0f} tokens/s"
        if runner.sweep_run.simulated:
            throughput += ", simulated"
        console.print(f"{format_load(row.users, row.rate):>12}: {throughput}")

    deferred_error: Exception | None = None
    with console.status("Connecting", refresh_per_second=2) as status:
        runner.on_progress = status.update
        runner.on_message = console.print
        runner.on_row = record_row
        runner.rejection_hint = " To leave a field out, give --extra-body '{\"FIELD\": null}'."
        try:
            if exit_status := run_until_signal(measurement):
                deferred_error = typer.Exit(exit_status)
        except ClientError as error:
            deferred_error = error

    sweep_run = runner.sweep_run
    if sweep_run and sweep_run.rows:
        try:
            saved_message = _save_results(sweep_run, files)
        finally:  # print the results even if the disk is full
            if as_json:
                print_json(sweep_run)
            else:
                _print_results(sweep_run)
        console.print(saved_message)
    elif sweep_run:
        console.print("The sweep stopped before it had any metrics, so nothing is saved.")
    if deferred_error:
        raise deferred_error


def _save_results(sweep_run: SweepRun, files: SweepFiles) -> str:
    """Write the JSON, CSV and HTML files, and return a message that names them."""
    json_path, csv_path, html_path = files.paths
    save_json(sweep_run, json_path)
    save_csv(sweep_run, csv_path)

    from batchscope_loadtest.report.sweep_report import write_report  # plotly is slow to import

    write_report([sweep_run], html_path)
    backup_path = files.move_to_final_paths() if sweep_run.complete else None
    message = "Saved {}, {} and {}".format(*files.paths)
    if backup_path:
        message += f". The file that had this name is now {backup_path}"
    return message


def _print_results(sweep_run: SweepRun) -> None:
    print_text(f"\n{sweep_run.model}: {sweep_run.workload}. Latencies in ms.")
    print_text(f"{sweep_run.price_text} ({sweep_run.price_source}).")
    if sweep_run.simulated:
        print_text(SIMULATED_NOTICE)
    for table in build_tables(sweep_run):
        headers = [name.replace(" ", "\n") if " " in name else f"\n{name}" for name in table]
        print_table(headers, zip(*table.values()))
    if trace_misses := describe_trace_misses(sweep_run):
        summary, intervals_table = trace_misses
        print_text(summary)
        if intervals_table:
            print_table(list(intervals_table), zip(*intervals_table.values()))
    for note in format_notes(sweep_run):
        print_text(note)
    if sweep_run.targets.has_thresholds:
        print_text(f"\n{sweep_run.pass_criterion}.")
    if outcome := describe_outcome(sweep_run):
        print_text(outcome)
