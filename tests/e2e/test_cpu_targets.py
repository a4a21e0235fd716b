"""`batchscope check` passes on the cpu backend, compiled for each instruction set."""

import json
import platform

import pytest

from batchscope.backends.cpu.vector import CPU_FEATURES
from support.servers import run_cli

GENERIC_ENV = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
AVX2_ENV = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
if "+avx2" in CPU_FEATURES and not CPU_FEATURES & {"+avx512f", "+avxvnni"}:
    AVX2_ENV = {}  # the host's kernels are the same, and are already in the kernel cache

# Name -> (environment variables, flags, expected kernel variant).
TARGETS = {"no vector extensions": (GENERIC_ENV, [], "256-bit vectors")}
if platform.machine() == "x86_64":
    TARGETS["AVX2"] = (AVX2_ENV, [], "256-bit vectors")
    # This covers the int8 matmul too, since an int4 model has an int8 LM head.
    TARGETS["AVX2 quantized"] = (
        AVX2_ENV,
        ["--weights", "int4", "--kv-format", "int8"],
        "256-bit vectors with AVX2's dot products",
    )


def run_passing_check(checkpoint, *flags, env=None):
    """Run `check`, assert that it passes and times each workload, and return (report, stderr)."""
    result = run_cli("check", checkpoint, "--device", "cpu", "--json", *flags, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    has_draft_tokens = any(trial["guesses"] for trial in report["drafts"])
    check_count = 4 if has_draft_tokens else 3
    assert [check["passed"] for check in report["checks"]] == [True] * check_count
    workload_kinds = [row["name"].partition(",")[0] for row in report["rows"]]
    assert workload_kinds == ["decode"] * 6 + ["mixed", "prefill"]
    return report, result.stderr


def test_check_passes_and_compares_formats_on_the_host(tiny):
    report, stderr = run_passing_check(tiny, "--draft", "lookup", "--weights", "int8")
    assert [trial["text"] for trial in report["drafts"]] == ["prose", "code"]
    # A progress bar starts for each row with quantized weights, and none for reloading the model.
    assert stderr.count("00:00<?") == 3
    exact, int8_kv, int8, _, int4 = report["formats"]
    assert 0 == exact["kl"] < int8_kv["kl"] < int8["kl"] < int4["kl"]
    assert 1 == exact["same_top_token"] > int8["same_top_token"] > int4["same_top_token"]
    assert exact["weight_bytes"] > int8["weight_bytes"] > int4["weight_bytes"]
    assert all(set(row["tokens_per_s"]) == {"1", "64"} for row in report["formats"])


@pytest.mark.parametrize("target", TARGETS)
def test_check_passes_on_another_instruction_set(tiny, target):
    env, flags, expected_variant = TARGETS[target]
    report, _ = run_passing_check(tiny, "--no-compare", *flags, env=env)
    assert report["variant"] == expected_variant
    assert report["formats"] == []
