"""`batchscope check`, through the same command that users run."""

import subprocess
import sys

import msgspec

from batchscope.diagnostics.step_benchmarks import StepSpeed
from batchscope.protocol import EngineInfo
from batchscope.worker.kernel_check import CheckResult
from gpu_report.workers.context import StageContext, StageFailedError
from gpu_report.workers.tables import add_check_table, add_speed_table, require_checks_passed


class CheckOutput(msgspec.Struct):
    model: str
    engine: EngineInfo
    checks: list[CheckResult]
    rows: list[StepSpeed]
    targets: list[CheckResult]
    transformers_step_ms: float | None


def run(context: StageContext) -> None:
    command = [sys.executable, "-m", "batchscope", "check", "--no-compare", "--json"]
    if context.options.model:
        command.append(context.options.model)
    process = subprocess.run(command, stdout=subprocess.PIPE)
    if not process.stdout:
        raise StageFailedError(f"batchscope check ended with status {process.returncode}")
    context.add_data(**msgspec.json.decode(process.stdout))

    output = msgspec.json.decode(process.stdout, type=CheckOutput)
    hardware = output.engine.hardware
    context.add_text(f"{output.model} on {hardware.name}. Measured ceilings: {hardware}.")
    add_check_table(context, "Check", output.checks)
    add_speed_table(context, output.rows)
    if output.transformers_step_ms:
        context.add_text(f"transformers, 1 user: {output.transformers_step_ms:.1f} ms a token.")
    if output.targets:
        add_check_table(context, "Target on an H100 SXM", output.targets)
    require_checks_passed(output.checks)
