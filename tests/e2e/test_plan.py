"""The parts of `plan` that involve other processes: its worker pool, and `check`'s profile."""

import json
import sys

import psutil
import pytest
from pytest import approx

from batchscope.model.loading.source import find_model_config
from batchscope.model_config.workload import StepWorkload
from batchscope.planner.profile import read_profile, validate_profile_path
from batchscope.utils.errors import SetupError
from support.checkpoints import save_checkpoint
from support.in_process_cli import get_plan_json, get_plan_text
from support.servers import run_cli, wait_until

PROFILE_WORKLOAD = "--prompt-tokens 32 --output-tokens 32"
PROFILE_MEAN_CONTEXT_TOKENS = 47


def test_sized_options_meet_the_targets_and_are_sorted_by_cost(tmp_path):
    """Runs in a subprocess, because `plan` forks workers to size several deployments."""
    command_line = (
        "plan qwen3-32b,qwen3-30b-a3b --gpu h100-sxm,l40s --weights bfloat16,fp8 "
        "--rates 30 --prompt-tokens 1000 --output-tokens 100 --ttft-ms 1000 --tpot-ms 40 "
        "--usd-per-hour l40s=0.9 --api-price 0.1,0.3 --json"
    )
    result = run_cli(*command_line.split(), "--out", tmp_path / "report")
    options = json.loads(result.stdout)["options"]
    monthly_costs = [option["usd_per_month"] for option in options]
    assert len(options) == 8 and monthly_costs == sorted(monthly_costs)

    api_usd_per_request = (1000 * 0.1 + 100 * 0.3) / 1e6
    for option in options:
        has_price_override = option["gpu"] == "l40s"
        usd_per_gpu_hour = 0.9 if has_price_override else 3
        assert option["gpus"] == option["tp"] * option["replicas"]
        assert option["usd_per_month"] == approx(option["gpus"] * usd_per_gpu_hour * 730)
        assert option["price_assumed"] != has_price_override
        estimate = option["expected"]
        assert estimate["tpot_p90_ms"] <= 40.1 and estimate["ttft_p90_ms"] <= 1000
        assert estimate["tokens_per_s"] == approx(30 * 100)
        break_even_requests_per_month = option["break_even_rate"] * 3600 * 730
        assert break_even_requests_per_month * api_usd_per_request == approx(
            option["usd_per_month"]
        )
    html = (tmp_path / "report.html").read_text()
    assert "Cheapest: qwen3-30b-a3b in fp8" in html and "cost against each user" in html


def test_workers_exit_when_their_parent_is_killed():
    script = (
        "import os, time\n"
        "from batchscope.planner.parallel import map_in_processes\n"
        "os.process_cpu_count = lambda: 2\n"
        "map_in_processes(time.sleep, [600, 600])"
    )
    with psutil.Popen([sys.executable, "-c", script]) as parent:
        try:
            wait_until(lambda: len(parent.children()) >= 2)
            workers = parent.children()
        finally:
            parent.kill()

    def has_exited(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_exited, workers)))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A tiny checkpoint with a short context, which bounds the size of the profiled steps."""
    return save_checkpoint(tmp_path_factory.mktemp("checkpoint"), max_position_embeddings=96)


@pytest.fixture(scope="module")
def profile_path(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "profile.json"
    # One thread, because waiting threads spin, which is slow on a busy machine.
    result = run_cli("check", checkpoint, "--backend", "reference", "--threads", 1, "--save", path)
    assert "Saved" in result.stdout, result.stderr
    return path


def test_plan_predicts_with_the_step_times_of_a_profile(checkpoint, profile_path):
    replica = read_profile(profile_path).create_replica(find_model_config(str(checkpoint)))
    step_seconds = replica.step_time.predict_seconds(
        StepWorkload.from_decode_batch(1, PROFILE_MEAN_CONTEXT_TOKENS)
    )
    command_line = f"{checkpoint} --profile {profile_path} {PROFILE_WORKLOAD}"
    [row] = get_plan_json(f"{command_line} --users 1")["rows"]
    assert row["expected"]["tpot_ms"] == approx(1e3 * step_seconds, rel=0.01)
    assert "what `check` measured" in get_plan_text(f"{command_line} --rates 0.1")


def test_profile_is_rejected_for_another_model_or_format(checkpoint, profile_path):
    assert "has other dimensions" in get_plan_text(f"smollm2-135m --profile {profile_path}")
    assert "not int8" in get_plan_text(f"{checkpoint} --profile {profile_path} --weights int8")


def test_profile_may_have_a_bom_and_crlf(checkpoint, profile_path, tmp_path):
    converted_path = tmp_path / "profile.json"
    converted_path.write_text("\ufeff" + profile_path.read_text().replace("\n", "\r\n"))
    command_line = f"{checkpoint} {PROFILE_WORKLOAD} --users 1"
    expected_rows = get_plan_json(f"{command_line} --profile {profile_path}")["rows"]
    assert get_plan_json(f"{command_line} --profile {converted_path}")["rows"] == expected_rows


def test_corrupt_profile_is_rejected(checkpoint, profile_path, tmp_path):
    text = profile_path.read_text()
    profile = json.loads(text)
    corrupt_path = tmp_path / "profile.json"
    for corrupt_text in (
        text[:200],
        json.dumps(profile | {"constants": profile["constants"] | {"flops": 0}}),
        json.dumps(profile | {"hardware": profile["hardware"] | {"bandwidth": -1}}),
    ):
        corrupt_path.write_text(corrupt_text)
        output = get_plan_text(f"{checkpoint} --profile {corrupt_path}")
        assert "is not a profile, or is damaged" in output


def test_saving_a_profile_does_not_overwrite_another_file(checkpoint):
    with pytest.raises(SetupError, match="another name"):
        validate_profile_path(checkpoint / "config.json")
