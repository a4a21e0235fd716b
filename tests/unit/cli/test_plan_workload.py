"""`plan` with a workload on one replica, and its validation of flags."""

import pytest
from pytest import approx

from support.in_process_cli import get_plan_json, get_plan_text


def test_row_has_a_consistent_estimate_above_its_ceiling():
    lengths = "--prompt-tokens 1000 --output-tokens 200"
    plan = get_plan_json(f"llama-3.1-70b --gpu h200 --tp 2 --weights fp8 --users 1,32 {lengths}")
    assert (plan["weights"], plan["kv_format"], plan["usd_per_hour"]) == ("fp8", "fp8", 7.6)
    assert "another engine" in plan["serve_refuses"] and "options" not in plan
    for row in plan["rows"]:
        estimate = row["expected"]
        min_tpot_ms, max_tpot_ms = estimate["tpot_ms_range"]
        assert row["step_ms"] < min_tpot_ms < estimate["tpot_ms"] < max_tpot_ms
        request_ms = estimate["ttft_ms"] + 199 * estimate["tpot_ms"]
        assert estimate["tokens_per_s"] == approx(1e3 * row["users"] * 200 / request_ms, rel=0.02)
        output_cost = estimate["usd_per_million_output_tokens"]
        assert output_cost == approx(7.6e6 / 3600 / estimate["tokens_per_s"])
        assert estimate["usd_per_million_tokens_in_and_out"] == approx(output_cost / 6)


def get_shared_prefix_row(user_count, prefix_fraction):
    flags = f"--users {user_count} --prompt-tokens 8000 --prefix-share {prefix_fraction}"
    [row] = get_plan_json(f"llama-3.1-8b {flags}")["rows"]
    return row


def test_shared_prefix_reduces_ttft():
    shared = get_shared_prefix_row(user_count=4, prefix_fraction=0.9)
    unshared = get_shared_prefix_row(user_count=4, prefix_fraction=0)
    assert shared["expected"]["ttft_ms"] < 0.3 * unshared["expected"]["ttft_ms"]


def test_shared_prefix_is_stored_once():
    assert get_shared_prefix_row(user_count=80, prefix_fraction=0.9)["fits"]
    assert not get_shared_prefix_row(user_count=80, prefix_fraction=0)["fits"]


def test_shared_prefix_does_not_share_linear_attention_states():
    plan = get_plan_json(
        "qwen3.5-0.8b --memory-gb 2.2 --users 40 --prompt-tokens 2000 --prefix-share 0.9"
    )
    estimate = plan["rows"][0]["expected"]
    decode_batch_size = estimate["tokens_per_s"] * estimate["tpot_ms"] / 1e3
    assert plan["most_users"] < 30 and decode_batch_size == approx(plan["most_users"], rel=0.25)


@pytest.mark.parametrize("limit_flag", ["--max-batch-size 8", "--kv-cache-tokens 17000"])
def test_ceiling_excludes_queued_users(limit_flag):
    [row] = get_plan_json(f"llama-3.1-8b --users 200 --prompt-tokens 2000 {limit_flag}")["rows"]
    [eight_user_row] = get_plan_json("llama-3.1-8b --users 8 --prompt-tokens 2000")["rows"]
    assert row["users"] == 200 and row["limit"] in ("batch cap", "KV capacity")
    assert row["step_ms"] == eight_user_row["step_ms"] < row["expected"]["tpot_ms"]


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--tp 3", "llama-3.1-8b's heads do not split over 3 GPUs"),
        ("--gpu t4 --weights bfloat16", "Give --weights auto"),
        ("--weights fp4", "auto, bfloat16, fp8, int8, int4"),
        ("--users 1 --rates 1", "not both"),
        ("--gbps 1e-300 --rates 1", "from 1e-9"),
        ("--rates 1 --context 5", "is for ceilings alone"),
        ("--prompt-tokens 131000", "llama-3.1-8b's context is 131072"),
        ("--rates 1 --api-price 3", "like 0.6,0.8"),
        ("--usd-per-hour h200=3", "not in --gpu"),
        ("--usd-per-hour 2,3", "one for each GPU"),
        ("--time-scale 2", "--trace"),
        ("--profile missing.json", "check MODEL --save"),
        ("--profile missing.json --gpu h200", "Leave out --gpu"),
    ],
)
def test_invalid_flags_produce_an_error_message(flags, expected_message):
    assert expected_message in get_plan_text(f"llama-3.1-8b {flags}")
