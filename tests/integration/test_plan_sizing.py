"""`plan` sizing a deployment for users, rates and traces, and the notes that it prints."""

import functools
import json
import math

import pytest
from pytest import approx

from support.in_process_cli import get_plan_json, get_plan_output, get_plan_text

get_cached_plan_output = functools.cache(get_plan_output)


def get_gpu_count(command_line):
    """Return the GPU count of the only option, or infinity if that option is rejected."""
    options = get_plan_json(command_line)["options"]
    return options[0]["gpus"] if options else math.inf


def test_selected_tp_size_needs_the_fewest_gpus():
    workload = "--rates 90 --prompt-tokens 1000 --output-tokens 100 --ttft-ms 1000 --tpot-ms 40"
    command_line = f"llama-3.1-70b --gpu h200 {workload}"
    gpu_counts = [get_gpu_count(f"{command_line} --tp {tp_size}") for tp_size in (1, 2, 4, 8)]
    assert get_gpu_count(command_line) == min(gpu_counts) < 100


def test_replica_count_is_the_minimum_that_meets_the_targets():
    command_line = "llama-3.1-8b --tp 1 --prompt-tokens 1000 --output-tokens 250 --tpot-ms 20"
    [option] = get_plan_json(f"{command_line} --users 2000")["options"]
    users_per_replica = math.ceil(2000 / option["replicas"])
    users_with_one_fewer = math.ceil(2000 / (option["replicas"] - 1))
    plan = get_plan_json(f"{command_line} --users {users_per_replica},{users_with_one_fewer}")
    assert [row["expected"]["attainment"] >= 0.9 for row in plan["rows"]] == [True, False]


@pytest.mark.parametrize(
    ("command_line", "expected_note"),
    [
        ("llama-3.1-70b", "(141.1 GB) and one request need 2 GPUs; give --tp 2"),
        ("llama-3.1-70b --gpu l40s --prompt-tokens 100", "need 4 GPUs"),
        ("qwen3-235b-a22b --gpu l4 --rates 1", "Ruled out: qwen3-235b-a22b, l4, bfloat16: the wei"),
        ("llama-3.1-70b --gpu l40s --rates 1 --tpot-ms 5", "even a lone request's time per token"),
        ("llama-3.1-8b --rates 1,90 --prompt-tokens 2000 --output-tokens 9", "falls behind at 90"),
        ("llama-3.1-8b --rates 0.01 --api-price 0.1,0.1", "so the API is cheaper"),
        ("llama-3.1-8b --rates 0.01 --api-price 0.1,0.1", "GPUs break even at 32.6 requests/s"),
        ("llama-3.1-8b --rates 0.01 --api-price 0.01,0.01", "never break even: that takes 325.5"),
        ("llama-3.1-70b --tp 16", "spans machines"),
        ("llama-3.1-8b --users 9 --kv-cache-tokens 900 --output-tokens 200", "preempted"),
        ("llama-3.1-8b --users 2 --output-tokens 1", "what a good engine gets"),
        ("llama-3.1-8b --users 2 --max-batch-size 9", "up to 9 sequences and 8,192 tokens"),
        ("llama-3.1-8b --users 2 --output-tokens 1", "--simulate, defaults to 256 and 4,096"),
        ("qwen3.5-35b-a3b --users 2 --tp 2 --prompt-tokens 50", "cannot run several GPUs"),
    ],
)
def test_output_has_the_expected_note_and_fits_100_columns(command_line, expected_note):
    output = get_cached_plan_output(command_line)
    assert expected_note in " ".join(output.split())
    assert max(map(len, output.splitlines())) <= 100


@pytest.mark.parametrize(
    "load_flags", ["", "--output-tokens 2 --users 1", "--output-tokens 2 --rates 1"]
)
@pytest.mark.parametrize(
    ("deployment_flags", "expected_reason"),
    [
        ("smollm2-135m,llama-3.2-1b --tp 2", "smollm2-135m's heads do not split"),
        ("llama-3.2-1b --gpu t4,l4 --weights bfloat16", "The t4 has no bfloat16"),
        ("smollm2-135m,llama-3.2-1b {length_flag} 9000", "smollm2-135m's context is 8192"),
    ],
)
def test_rejected_deployment_does_not_stop_the_others(
    deployment_flags, expected_reason, load_flags
):
    length_flag = "--prompt-tokens" if load_flags else "--context"
    command_line = f"{deployment_flags.format(length_flag=length_flag)} {load_flags}"
    plan = get_plan_json(command_line)
    [rejected_option] = plan["ruled_out"]
    assert plan["model"] == "llama-3.2-1b" and plan["rows"]
    assert expected_reason in rejected_option["reason"]
    assert f"{rejected_option['gpu']}, bfloat16: {expected_reason}" in get_plan_text(command_line)


def write_trace(directory, arrival_times, has_shared_prefix=False):
    """Write a Mooncake trace of 4,096-token prompts, each of 8 hashed blocks. With
    `has_shared_prefix`, all prompts have the same first 7 blocks."""
    lines = []
    for index, arrival_time in enumerate(arrival_times):
        hash_ids = list(range(8 * index + 9, 8 * index + 17))
        if has_shared_prefix:
            hash_ids[:7] = range(7)
        request = {
            "timestamp": round(1e3 * arrival_time),
            "input_length": 4096,
            "output_length": 20,
            "hash_ids": hash_ids,
        }
        lines.append(json.dumps(request))
    path = directory / "trace.jsonl"
    path.write_text("\n".join(lines))
    return path


def test_trace_sizing_depends_on_time_scale_and_shared_prefixes(tmp_path):
    def size_for_trace(has_shared_prefix, flags=""):
        trace_path = write_trace(tmp_path, [index / 4 for index in range(200)], has_shared_prefix)
        [option] = get_plan_json(f"llama-3.1-8b --tp 1 --trace {trace_path} --ttft-ms 400 {flags}")[
            "options"
        ]
        return option["gpus"]

    assert size_for_trace(has_shared_prefix=False) == 1
    assert size_for_trace(has_shared_prefix=False, flags="--time-scale 0.1") >= 4
    assert size_for_trace(has_shared_prefix=True, flags="--time-scale 0.1") == 1


def test_short_trace_without_targets_is_sized_for_its_mean_rate(tmp_path):
    trace_path = write_trace(tmp_path, [index / 40 for index in range(400)])
    [trace_option] = get_plan_json(f"llama-3.1-8b --tp 1 --trace {trace_path}")["options"]
    [open_loop_option] = get_plan_json(
        "llama-3.1-8b --tp 1 --rates 40 --prompt-tokens 4096 --output-tokens 20"
    )["options"]
    assert trace_option["gpus"] == approx(open_loop_option["gpus"], abs=1)
    assert open_loop_option["gpus"] > 3


def test_monthly_api_cost_requires_a_full_day_trace(tmp_path):
    trace_path = write_trace(tmp_path, range(0, 86400, 1800))
    command_line = f"llama-3.1-8b --tp 1 --trace {trace_path} --api-price 1,0"
    [option] = get_plan_json(command_line)["options"]
    assert option["api_usd_per_month"] == approx(2 * 730 * 4096e-6)
    assert "a month, so the API is cheaper" in get_plan_text(f"{command_line} --time-scale 0.5")
    [option] = get_plan_json(f"{command_line} --busiest-minutes 90")["options"]
    assert option["api_usd_per_month"] is None

    write_trace(tmp_path, range(5))
    text = get_plan_text(command_line)
    assert "$0.020 for these requests. A trace of 4 s does not" in text and "cheaper" not in text
    assert "bfloat16 1 1 2,190 0.20 - - " in text  # too few requests for a p90


def test_burst_rate_is_not_reported_as_sustainable(tmp_path):
    trace_path = write_trace(tmp_path, [0] * 100)
    command_line = f"llama-3.1-8b --tp 1 --trace {trace_path} --ttft-ms 60000 --api-price 0.01,0"
    [option] = get_plan_json(command_line)["options"]
    assert option["most_rate"] < 12 < option["break_even_rate"] < option["rate"] == 100
    assert "never break even" in get_plan_text(command_line)


def test_trace_report_shows_the_intervals_that_missed_the_targets(tmp_path):
    trace_path = write_trace(tmp_path, sorted([*range(300), *[200] * 20]))
    report_path = tmp_path / "report.html"
    command_line = f"llama-3.1-8b --tp 1 --trace {trace_path} --ttft-ms 500"
    text = get_plan_text(f"{command_line} --out {report_path}")
    assert "3:15 to 3:30" in text or "3:20 to 3:30" in text
    assert "When the targets were missed" in report_path.read_text()
    [option] = get_plan_json(f"{command_line} --busiest-minutes 0.5")["options"]
    assert option["gpus"] > 1


def test_requests_longer_than_the_context_are_misses(tmp_path):
    trace_path = tmp_path / "trace.csv"
    trace_path.write_text("Timestamp,Request tokens,Response tokens\n0,9000,5\n1,90,5\n")
    command_line = f"smollm2-135m --trace {trace_path}"
    assert "longer than its context" in get_plan_text(command_line)
    assert "Needed" in get_plan_text(f"{command_line} --ttft-ms 99 --attainment 0.5")
