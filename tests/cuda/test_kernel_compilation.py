"""Cross-compiles the Triton kernels for real GPUs. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

COMMON_KERNELS = [
    "add_rms_norm_kernel",
    "matmul_kernel",
    "rope_and_cache_kernel",
    "paged_attention_kernel",
    "merge_partitions_kernel",
    "summarize_groups_kernel",
    "sample_kernel",
]
DELTA_NET_AND_MOE_KERNELS = [
    "causal_conv_kernel",
    "delta_rule_kernel",
    "gated_rms_norm_kernel",
    "route_tokens_kernel",
    "expert_matmul_kernel",
    "combine_experts_kernel",
]


@pytest.mark.parametrize(
    ("arguments", "capabilities"),
    [
        ("qwen2.5-1.5b bfloat16 --gpus T4,A100,L4,H100,RTX-5090", {75, 80, 89, 90, 120}),
        ("llama-3.1-8b float32 --gpus L4 --qk-norm", {89}),
        ("qwen2.5-1.5b bfloat16 --gpus T4,H100 --weights int4 --kv-format int8", {75, 90}),
        ("qwen3.5-35b-a3b bfloat16 --gpus H100 --window 4096 --weights int8", {90}),
    ],
)
def test_every_kernel_compiles_without_spills_from_a_t4_to_blackwell(arguments, capabilities):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    # The assembler that Triton used for Hopper before 3.9, which exposes the wgmma hazard.
    if "RTX-5090" not in arguments:
        environment["TRITON_PTXAS_BLACKWELL_PATH"] = triton.knobs.nvidia.ptxas.path
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"  # the backend must override it
    script = Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, script, *arguments.split(), "--quick"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    reports = [json.loads(line) for line in result.stdout.splitlines()]

    kernel_names = COMMON_KERNELS.copy()
    kernel_names.append("embed_kernel" if "--weights" in arguments else "silu_and_mul_kernel")
    if "qwen3.5" in arguments:
        kernel_names += DELTA_NET_AND_MOE_KERNELS
    expected = {(name, capability) for name in kernel_names for capability in capabilities}
    assert {(report["kernel"], report["sm"]) for report in reports} == expected, result.stderr
    assert [report for report in reports if not report["fits"]] == []
    assert [report for report in reports if report["wgmma_hazards"]] == []
    assert all(report["fp_fusion"] for report in reports)
    assert result.returncode == 0
