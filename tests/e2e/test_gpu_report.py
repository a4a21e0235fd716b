"""`make gpu-report`, on the CPU and on the fake GPU."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from torch.autograd import DeviceType
from torch.autograd.profiler_util import Interval

from batchscope_loadtest.sweep.results import load_sweep_run
from gpu_report import runner, stages
from gpu_report.markdown import format_table
from gpu_report.options import Options
from gpu_report.storage import ReportDirectory, ReportDirectoryError
from gpu_report.workers.kernel_profile import KernelTime, sum_kernel_times
from support.checkpoints import save_checkpoint
from support.servers import REPOSITORY_ROOT, require_executable, wait_until

FAKE_GPU = {"PYTHONPATH": str(REPOSITORY_ROOT / "tests/support/fake_gpu"), "TRITON_INTERPRET": "1"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    return save_checkpoint(tmp_path_factory.mktemp("small"), max_position_embeddings=128, **sizes)


def start_report(output_directory, flags, environment=None):
    arguments = f"--smoke-test --output {output_directory} {flags}"
    return subprocess.Popen(
        [require_executable("make"), "gpu-report", f"PYTHON={sys.executable}", f"ARGS={arguments}"],
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A shell's background job ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def run_report(*arguments):
    process = start_report(*arguments)
    output, _ = process.communicate(timeout=600)
    return process.returncode, output


def load_result(output_directory, stage_name):
    return json.loads((output_directory / f"{stage_name}.json").read_text())


def test_the_fake_gpu_gives_step_times_and_a_baseline(model, tmp_path):
    flags = f"--model {model} --stages baseline,check,profile"
    status, output = run_report(tmp_path, flags, FAKE_GPU)
    assert status == 0, output + (tmp_path / "summary.md").read_text()

    check = load_result(tmp_path, "check")["data"]
    assert (check["engine"]["device"], check["engine"]["backend"]) == ("cuda", "cuda")
    assert [entry["passed"] for entry in check["checks"]] == [True] * 3
    step_kinds = [row["name"].split(",")[0] for row in check["rows"]]
    assert step_kinds[-3:] == ["decode", "mixed", "prefill"]
    assert check["transformers_step_ms"] > 0
    profile_rows = load_result(tmp_path, "profile")["data"]["rows"]
    assert [row["name"] for row in profile_rows] == [row["name"] for row in check["rows"]]
    baseline = load_result(tmp_path, "baseline")["data"]
    assert (len(baseline["matmul"]), len(baseline["attention"])) == (5, 2)
    assert all(min(row[-2:]) > 0 for row in baseline["matmul"] + baseline["attention"])


def test_a_failed_stage_stops_no_other_and_a_second_run_retries_only_it(model, tmp_path):
    flags = f"--model {model} --experts-model {REPOSITORY_ROOT}/absent"
    flags += " --stages startup,http,tests,experts"
    # This setting would replace the measured server with a simulated one.
    status, output = run_report(tmp_path, flags, {"BATCHSCOPE_SIMULATE": "h100-sxm"})
    assert status and "experts          failed" in output and output.count(" passed after") == 3
    sweep = load_sweep_run(tmp_path / "sweep.json")
    assert [row.users for row in sweep.rows] == [1, 2] and sweep.complete and not sweep.simulated
    assert load_result(tmp_path, "tests")["data"] == {"passed_count": 1, "other_outcomes": []}
    summary = (tmp_path / "summary.md").read_text()
    assert "Every figure in this report is the CPU's" in summary and "| int4 | not run |" in summary
    assert "Unknown model 'absent'" in summary and f"{REPOSITORY_ROOT}/" not in summary

    status, output = run_report(tmp_path, flags)
    assert status and "experts          failed" in output
    assert output.count("passed in an earlier run") == 3


def test_a_stage_past_its_timeout_fails_and_the_next_one_starts(tmp_path):
    status, output = run_report(tmp_path, "--stages startup,check --timeout-seconds 0.05")
    assert status and output.count("it ran past --timeout-seconds 0.05") == 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_an_interrupted_report(model, tmp_path, signal_number):
    def find_running_check():
        processes = psutil.Process(make.pid).children(recursive=True)
        return any("--no-compare" in process.cmdline() for process in processes) and processes

    make = start_report(tmp_path, f"--model {model} --stages check")
    processes = wait_until(find_running_check)
    processes[0].send_signal(signal_number)
    make.communicate(timeout=60)
    assert psutil.wait_procs(processes, timeout=5)[1] == []
    assert load_result(tmp_path, "check")["status"] == "incomplete"


def test_a_stage_without_its_packages_is_skipped_and_names_them(tmp_path, monkeypatch):
    stage = stages.Stage("Tests", "cuda_tests", extra_modules=("absent_a", "pytest", "absent_b"))
    monkeypatch.setitem(stages.STAGES, "tests", stage)
    directory = ReportDirectory(tmp_path, Options())
    assert not runner.run_stages(["tests"], Options(), directory, timeout_seconds=1)
    assert "it needs \\`pip install absent_a absent_b\\`" in directory.summary_path.read_text()


def test_a_directory_takes_one_run_and_one_configuration(tmp_path):
    directory = ReportDirectory(tmp_path, Options())
    with pytest.raises(ReportDirectoryError, match="Another run"):
        ReportDirectory(tmp_path, Options())
    directory.get_result_path("check").write_text('{"status": "passed"}')
    directory.fingerprint_file.close()
    with pytest.raises(ReportDirectoryError, match="results for other code, options"):
        ReportDirectory(tmp_path, Options(model="qwen2.5-1.5b"))
    with pytest.raises(ReportDirectoryError, match="holds other files"):
        ReportDirectory(tmp_path.parent, Options())


def test_kernel_times_are_per_step_and_leave_out_host_events():
    events = [
        SimpleNamespace(name=name, device_type=device_type, time_range=Interval(100, 100 + span))
        for name, device_type, span in [
            ("attend", DeviceType.CUDA, 20),
            ("cudaGraphLaunch", DeviceType.CPU, 500),
            *[("matmul", DeviceType.CUDA, 15)] * 4,
        ]
    ]
    assert sum_kernel_times(events, step_count=2) == [
        KernelTime("matmul", launch_count=2, microseconds=30, fraction=0.75),
        KernelTime("attend", launch_count=0.5, microseconds=10, fraction=0.25),
    ]


def test_a_kernel_name_stays_text_in_a_table():
    table = format_table(["Kernel"], [["fill<float>|a\n[b](c)"]])
    assert table.splitlines()[2:] == [r"| fill\<float>\|a \[b](c) |"]
