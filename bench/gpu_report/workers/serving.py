"""A sweep over `batchscope serve` with default settings, on loopback."""

import asyncio
import re
import subprocess
import sys
import time
from typing import NamedTuple

from batchscope.utils.open_files import raise_open_file_limit
from batchscope_client.client import CompletionClient
from batchscope_loadtest.report.tables import build_tables, format_notes
from batchscope_loadtest.sweep.results import SweepRun, save_json
from batchscope_loadtest.sweep.runner import SweepRunner
from batchscope_loadtest.sweep.targets import LatencyTargets
from batchscope_loadtest.workloads.workload import LengthRange, RequestWorkload
from gpu_report.workers.context import StageContext, StageFailedError
from gpu_report.workers.device import open_default_device, select_model


class SweepSize(NamedTuple):
    user_counts: tuple[int, ...]
    prompt_tokens: int
    output_tokens: int
    seconds: float
    server_flags: tuple[str, ...] = ()


GPU_SWEEP = SweepSize((1, 8, 64, 256), prompt_tokens=128, output_tokens=256, seconds=4)
CPU_SWEEP = GPU_SWEEP._replace(prompt_tokens=32, output_tokens=32)
SMOKE_SWEEP = SweepSize(
    (1, 2), prompt_tokens=2, output_tokens=2, seconds=0.1, server_flags=("--max-batch-size", "2")
)


def run(context: StageContext) -> None:
    device = open_default_device()
    source = select_model(context.options, device)
    size = GPU_SWEEP if device.device_type == "cuda" else CPU_SWEEP
    if context.options.smoke_test:
        size = SMOKE_SWEEP

    raise_open_file_limit()
    start_time = time.monotonic()
    command = [sys.executable, "-m", "batchscope", "serve", source.name, "--port", "0"]
    with subprocess.Popen([*command, *size.server_flags], stdout=subprocess.PIPE) as server:
        try:
            url = wait_for_url(server)
            startup_seconds = time.monotonic() - start_time
            context.add_data(startup_seconds=startup_seconds)
            context.add_text(
                f"{source.display_name}: the server started in {startup_seconds:.0f} s."
            )
            sweep_run = run_sweep(context, url, size)
        finally:
            server.kill()

    context.add_text(f"{sweep_run.workload}. Latencies in ms.")
    context.add_text(f"{sweep_run.price_text} ({sweep_run.price_source}).")
    for table in build_tables(sweep_run):
        context.add_table(list(table), zip(*table.values()))
    for note in format_notes(sweep_run):
        context.add_text(note)
    if error_count := sum(row.errors for row in sweep_run.rows):
        raise StageFailedError(f"{error_count} requests failed")


def wait_for_url(server: subprocess.Popen[bytes]) -> str:
    for line in server.stdout or ():
        if match := re.match(rb"Serving .* at (http\S+)", line):
            return match[1].decode()
    raise StageFailedError(f"batchscope serve ended with status {server.wait()}")


def run_sweep(context: StageContext, url: str, size: SweepSize) -> SweepRun:
    """Saves the sweep after each load, in the format that `batchscope report` reads."""
    workload = RequestWorkload(
        prompt_length_range=LengthRange(size.prompt_tokens, size.prompt_tokens),
        output_length_range=LengthRange(size.output_tokens, size.output_tokens),
    )
    sweep = SweepRunner(CompletionClient(url), workload, size.seconds, LatencyTargets())

    def save_sweep(*_: object) -> None:
        if sweep.sweep_run:
            save_json(sweep.sweep_run, context.result_path.with_name("sweep.json"))

    sweep.on_row = save_sweep
    try:
        return asyncio.run(sweep.measure_loads(size.user_counts, request_rates=None))
    finally:
        save_sweep()
