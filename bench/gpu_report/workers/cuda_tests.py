"""The tests under tests/cuda, in parallel: they time nothing, and mostly wait for the compiler."""

import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import torch

from batchscope.backends.device import count_usable_cores
from gpu_report.options import REPOSITORY_ROOT
from gpu_report.workers.context import StageContext, StageFailedError

MAX_PROCESS_COUNT = 12
GPU_BYTES_PER_PROCESS = 5e9
SELECTION = "not test_every_kernel_compiles"  # it cross-compiles, and does not use the GPU
SMOKE_SELECTION = "test_an_8_bit_table"


def run(context: StageContext) -> None:
    with tempfile.TemporaryDirectory() as scratch_directory:
        junit_path = Path(scratch_directory, "junit.xml")
        command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--durations=10"]
        command += ["--junitxml", str(junit_path), "--basetemp", f"{scratch_directory}/tests"]
        if context.options.smoke_test:
            command += ["tests/cuda/test_matmul.py", "-k", SMOKE_SELECTION]
        else:
            command += ["tests/cuda", "-k", SELECTION, "-n", str(choose_process_count())]
        exit_status = subprocess.run(command, cwd=REPOSITORY_ROOT).returncode
        if junit_path.exists():
            add_outcomes(context, junit_path)
    if exit_status:
        raise StageFailedError(f"pytest ended with status {exit_status}")


def choose_process_count() -> int:
    process_count = min(count_usable_cores(), MAX_PROCESS_COUNT)
    if torch.cuda.is_available():
        free_bytes, _ = torch.cuda.mem_get_info()
        process_count = min(process_count, int(free_bytes / GPU_BYTES_PER_PROCESS))
    return max(1, process_count)


def add_outcomes(context: StageContext, junit_path: Path) -> None:
    passed_count = 0
    other_outcomes = []
    for case in ElementTree.parse(junit_path).iter("testcase"):
        problems = [child for child in case if child.tag in ("failure", "error", "skipped")]
        if problems:
            message = problems[0].get("message", "").partition("\n")[0]
            other_outcomes.append([case.get("name"), problems[0].tag, message[:200]])
        else:
            passed_count += 1
    context.add_data(passed_count=passed_count, other_outcomes=other_outcomes)
    context.add_text(f"{passed_count} passed. Without a GPU, they use Triton's interpreter.")
    if other_outcomes:
        context.add_table(["Test", "Outcome", "Message"], other_outcomes)
