"""Tables that several stages report."""

from batchscope.diagnostics.step_benchmarks import SPEED_HEADERS, StepSpeed
from batchscope.worker.kernel_check import CheckResult
from gpu_report.workers.context import StageContext, StageFailedError


def add_speed_table(context: StageContext, speeds: list[StepSpeed]) -> None:
    context.add_table(SPEED_HEADERS, (speed.format_row() for speed in speeds))


def add_check_table(context: StageContext, heading: str, checks: list[CheckResult]) -> None:
    rows = ([check.name, check.found, check.passed] for check in checks)
    context.add_table([heading, "Found", "Passed"], rows)


def require_checks_passed(checks: list[CheckResult]) -> None:
    failures = [f"{check.name}: no ({check.found})" for check in checks if not check.passed]
    if failures:
        raise StageFailedError("; ".join(failures))
