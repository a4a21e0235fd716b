"""`batchscope batch`: runs a batch file with a progress bar, and prints the summary."""

import sqlite3
import sys
from pathlib import Path

from tqdm import tqdm

from batchscope.cli.output import print_text
from batchscope.utils.errors import SetupError
from batchscope.utils.open_files import raise_open_file_limit
from batchscope_client.endpoint import is_simulated
from batchscope_client.formatting import format_cell
from batchscope_loadtest.batch.input_file import BatchRequestStore
from batchscope_loadtest.batch.output_file import BatchResultFile
from batchscope_loadtest.batch.runner import BatchJob, BatchTotals
from batchscope_loadtest.sweep.results import SIMULATED_NOTICE, format_hourly_price
from batchscope_loadtest.utils.signals import run_until_signal

EXIT_STATUS_PARTIAL_FAILURE = 3  # 1 means that the run could not finish, and 2 is a usage error
TERMINAL_REFRESH_SECONDS = 0.1
LOG_INTERVAL_SECONDS = 60
LOG_BAR_FORMAT = "{n:,} of {total:,} done, {remaining} left{postfix}\n"


def run_batch(batch: BatchJob, input_path: Path, output_path: Path, retry_failed: bool) -> int:
    """Run the requests of `input_path` that have no result yet, and return the exit status."""
    raise_open_file_limit()
    signal_exit_status = 0
    try:
        with BatchResultFile(output_path, BatchRequestStore(input_path), retry_failed) as results:
            try:
                if results.pending_count:
                    signal_exit_status = _run_with_progress(batch, results)
            finally:
                _print_summary(results, batch.totals)
    except sqlite3.OperationalError as error:
        raise SetupError(
            f"Cannot keep a temporary copy of {input_path}: {error}. "
            "Set TMPDIR to a directory with free space."
        ) from None
    if results.pending_count:
        return signal_exit_status
    return EXIT_STATUS_PARTIAL_FAILURE if results.failure_count else 0


def _run_with_progress(job: BatchJob, results: BatchResultFile) -> int:
    """Return 0, or the exit status for the signal that interrupted `job`."""
    request_count = results.request_store.request_count
    is_terminal = sys.stderr.isatty()
    refresh_seconds = TERMINAL_REFRESH_SECONDS if is_terminal else LOG_INTERVAL_SECONDS
    with tqdm(
        total=request_count,
        initial=request_count - results.pending_count,
        unit=" requests",
        smoothing=0,  # use the overall mean rate, because responses arrive in bursts
        miniters=1,
        mininterval=refresh_seconds,
        delay=refresh_seconds,
        dynamic_ncols=is_terminal,
        bar_format=None if is_terminal else LOG_BAR_FORMAT,
    ) as progress_bar:

        def update_progress() -> None:
            postfix = f"{results.failure_count:,} failed" if results.failure_count else ""
            progress_bar.set_postfix_str(postfix, refresh=False)
            progress_bar.update()

        def print_message(message: str) -> None:
            if is_terminal:
                progress_bar.write(message, sys.stderr)
            else:
                print(message, file=sys.stderr)

        job.on_result = update_progress
        job.on_message = print_message
        return run_until_signal(job.run_requests(results))


def _print_summary(results: BatchResultFile, totals: BatchTotals | None) -> None:
    counts = f"{results.success_count:,} succeeded and {results.failure_count:,} failed"
    print_text(f"{results.path}: {counts}, of {results.request_store.request_count:,}.")
    if totals and totals.first_failure:
        print_text(f"This run's first failure: {totals.first_failure}")
    if results.pending_count:
        print_text(f"Still to do: {results.pending_count:,}. Run the same command to resume.")
    elif results.failure_count:
        print_text("To run the failed ones again, corrected or not, add --retry-failed.")
    if totals and totals.success_count:
        _print_metrics(totals, was_interrupted=results.pending_count > 0)
    if is_simulated(results.model):  # also if an earlier run wrote the results
        print_text(f"The responses in {results.path} are filler text, from {results.model!r}.")


def _print_metrics(totals: BatchTotals, was_interrupted: bool) -> None:
    elapsed_seconds = totals.elapsed_seconds
    output_tokens = totals.output_tokens
    cost_usd = totals.usd_per_hour * elapsed_seconds / 3600
    run_summary = f"{totals.success_count:,} succeeded in {format_cell(elapsed_seconds)} s"
    cost_summary = f"${_format_usd(cost_usd)}"
    notes = []
    if totals.missing_usage_count:
        notes.append(
            f"usage was missing from {totals.missing_usage_count:,} of them, "
            "so tokens are not counted"
        )
    else:
        run_summary += f", {totals.prompt_tokens:,} prompt and {output_tokens:,} output tokens"
        if output_tokens:
            run_summary += f", {format_cell(output_tokens / elapsed_seconds)} output tokens/s"
            usd_per_million_tokens = cost_usd * 1e6 / output_tokens
            cost_summary += f", or ${_format_usd(usd_per_million_tokens)} per million output tokens"
    notes += totals.notes
    if was_interrupted:
        notes.append("responses that were cut off took time, but their tokens are not counted")

    label = " (simulated)" if totals.is_simulated else ""
    price = f"{format_hourly_price(totals.usd_per_hour)} ({totals.price_source})"
    print_text(f"This run{label}: {run_summary}.")
    print_text(f"Its cost{label}: {cost_summary}, at {price}.")
    for note in notes:
        print_text(f"Note: {note}.")
    if totals.is_simulated:
        print_text(SIMULATED_NOTICE)


def _format_usd(usd: float) -> str:
    """Use two decimals from $1, and below that three significant digits without an exponent."""
    if usd >= 1:
        return f"{usd:,.2f}"
    rounded_usd = float(f"{usd:.3g}")
    return f"{rounded_usd:.10f}".rstrip("0").rstrip(".")
