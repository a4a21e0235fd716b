"""Runs the stages one at a time, so that no timing shares the GPU with other work."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import asdict

from gpu_report.options import Options
from gpu_report.results import StageResult
from gpu_report.stages import ENGINE_MODULES, PACKAGE_BY_MODULE, STAGES, Stage
from gpu_report.storage import ReportDirectory


def run_stages(
    names: list[str], options: Options, directory: ReportDirectory, timeout_seconds: float
) -> bool:
    """Runs the named stages that have not passed yet. Returns whether all have passed now."""
    for name in names:
        print(f"{name:<17}", end="", flush=True)
        if directory.load_result(name).status == "passed":
            print("passed in an earlier run")
            continue
        try:
            run_stage(name, options, directory, timeout_seconds)
        finally:
            directory.redact_paths(name)
            directory.write_summary()
        result = directory.load_result(name)
        reason = f": {result.reason}" if result.reason else ""
        print(f"{result.status} after {result.seconds:.0f} s{reason}", flush=True)
    return all(directory.load_result(name).status == "passed" for name in names)


def run_stage(
    name: str, options: Options, directory: ReportDirectory, timeout_seconds: float
) -> None:
    result_path = directory.get_result_path(name)
    log_path = directory.get_log_path(name)
    if missing_packages := find_missing_packages(STAGES[name]):
        reason = f"it needs `pip install {' '.join(missing_packages)}`"
        StageResult(status="skipped", reason=reason).save(result_path)
        return

    StageResult().save(result_path)
    command = [sys.executable, "-m", "gpu_report.workers", name, str(result_path)]
    command.append(json.dumps(asdict(options)))
    start_time = time.monotonic()
    with log_path.open("wb") as log_file:
        # The worker ends its process group when its standard input closes, as it does even if
        # this process is killed.
        worker = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=subprocess.STDOUT,
            env=build_worker_environment(),
            process_group=0,
        )
    try:
        reason = f"its process ended with status {worker.wait(timeout_seconds)}"
    except subprocess.TimeoutExpired:
        reason = f"it ran past --timeout-seconds {timeout_seconds:g}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.communicate()

    result = directory.load_result(name)
    result.seconds = time.monotonic() - start_time
    if result.status == "incomplete":
        result.status = "failed"
        result.reason = reason
    if result.status == "failed":
        result.reason += f" (see {log_path.name})"
    result.save(result_path)


def find_missing_packages(stage: Stage) -> list[str]:
    modules = (*ENGINE_MODULES, *stage.extra_modules)
    missing_modules = [module for module in modules if not importlib.util.find_spec(module)]
    return [PACKAGE_BY_MODULE.get(module, module) for module in missing_modules]


def build_worker_environment() -> dict[str, str]:
    """The user's server settings would change what is measured, and nothing may be downloaded."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("BATCHSCOPE_")
    }
    return environment | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
