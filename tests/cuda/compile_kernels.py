"""Compiles every kernel that a model can launch, for real GPUs, and prints each one's resource use.

    python tests/cuda/compile_kernels.py llama-3.1-8b bfloat16 [--gpus T4,H100] [--weights int4]

Run it without TRITON_INTERPRET. It needs no GPU: launches are intercepted, not run. A GPU that
has no bfloat16 gets float16. It exits with 1 if a kernel spills too much, exceeds shared memory,
or overwrites a register that an asynchronous `wgmma` may still be reading.
"""

import argparse
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parent.parent))

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from batchscope.backends import make_backend
from batchscope.backends.base import DeltaNetWeights, QkNormWeights
from batchscope.backends.cuda import matmul
from batchscope.backends.cuda.dispatch import list_matmul_shapes
from batchscope.model_config.layers import DeltaNetConfig
from batchscope.model_config.parsing import BUILT_IN_CONFIGS, parse_model_config
from batchscope.model_config.workload import StepLimits
from batchscope.scheduler.sequence import SamplingParams
from batchscope.worker.sampling.metadata import build_sampling_metadata
from support.gpus import GPU_PROPERTIES, InterpreterDevice
from support.wgmma_hazards import count_hazards

MAX_SPILLED_BYTES = 128
ROW_COUNT = 2
original_run = JITFunction.run


def make_placeholder_matrix(backend, out_features, in_features, format, has_bias=False):
    """Returns a matrix in the backend's layout. Only one row is stored, since no kernel runs."""
    bias = torch.ones(1) if has_bias else None
    matrix = backend.load_matrix(torch.ones(1, in_features), bias, format)
    return matrix._replace(out_features=out_features)


def compile_model_kernels(model_config, dtype, gpu, options):
    """Returns (compiled kernel, keyword arguments) pairs. Triton's own launch path specializes and
    compiles each kernel, and stops before running it."""
    target = GPUTarget("cuda", gpu.compute_capability, 32)
    fake_driver = mock.Mock(
        get_current_target=lambda: target, get_current_device=lambda: gpu.compute_capability
    )
    triton.runtime.driver.set_active(fake_driver)
    kernels_by_hash = {}

    def compile_without_running(kernel, *arguments, grid, warmup, **keywords):
        compiled = original_run(kernel, *arguments, grid=grid, warmup=True, **keywords)
        kernels_by_hash[compiled.hash] = compiled, keywords

    device = InterpreterDevice(dtype, gpu)
    formats = model_config.resolve_formats(
        "cuda", device.dtype_name, options.weights, options.kv_format
    )
    step_limits = StepLimits(
        max_tokens=ROW_COUNT,
        max_sequences=ROW_COUNT,
        max_logit_rows=ROW_COUNT,
        max_context_tokens=256,
    )
    backend = make_backend("cuda", device, model_config, step_limits, formats)
    with mock.patch.object(JITFunction, "run", compile_without_running):
        launch_decoder_ops(backend, options.window)
        launch_matmuls(backend, options.quick)
    return kernels_by_hash.values()


def launch_decoder_ops(backend, sliding_window):
    """Calls every op of the model except the dense matmuls."""
    model_config = backend.model_config
    formats = backend.formats
    graph_runner = backend.graph_runner
    inputs = graph_runner.get_inputs(graph_runner.get_graph_size(ROW_COUNT, ROW_COUNT))
    placeholder = torch.zeros(ROW_COUNT, model_config.hidden_size)  # for any float32 argument
    x = backend.add_rms_norm(placeholder, hidden_states=None, weight=placeholder[0])
    backend.add_rms_norm(placeholder, hidden_states=x, weight=placeholder[0])
    if formats.weights.is_quantized:
        format = model_config.embedding.get_weight_format(formats)
        backend.embed(make_placeholder_matrix(backend, 1, model_config.hidden_size, format), inputs)

    attention_config = model_config.attention_layers[0]
    qk_norms = QkNormWeights(placeholder, placeholder) if attention_config.has_qk_norm else None
    key_biases = [None]
    if formats.kv.is_quantized and attention_config.has_qkv_bias and not qk_norms:
        key_biases.append(placeholder)
    for key_bias in key_biases:
        backend.attention(
            qkv=x.new_empty(ROW_COUNT, attention_config.linears[0].out_features),
            qk_norms=qk_norms,
            key_bias=key_bias,
            cos_sin_cache=placeholder,
            kv_cache=backend.allocate_kv_cache(1),
            inputs=inputs,
            sliding_window=sliding_window or attention_config.sliding_window,
            gated=attention_config.has_output_gate,
        )

    mixer_config = model_config.layers[0].mixer
    if isinstance(mixer_config, DeltaNetConfig):
        backend.delta_net(
            x=x.new_empty(ROW_COUNT, mixer_config.linears[0].out_features),
            config=mixer_config,
            weights=DeltaNetWeights(placeholder, placeholder, placeholder, placeholder),
            states=backend.allocate_state_cache(mixer_config, 1),
            inputs=inputs,
        )

    if moe_config := model_config.moe_config:
        router, gate_up, down = (
            make_placeholder_matrix(
                backend, linear.out_features, linear.in_features, linear.get_weight_format(formats)
            )
            for linear in moe_config.linears[:3]
        )
        router_logits = x.new_empty(ROW_COUNT, router.out_features)
        shared_output = x if moe_config.shared_expert_intermediate_size else None
        backend.fused_moe(x, router_logits, moe_config, gate_up, down, shared_output, inputs)

    metadata = build_sampling_metadata([SamplingParams()] * ROW_COUNT, [0] * ROW_COUNT)
    backend.sample(backend.logits_buffer, metadata)


def launch_matmuls(backend, quick):
    """Calls each candidate kernel with every matmul shape, or with only one if `quick`."""
    gpu = backend.device.gpu
    dtype = backend.device.dtype
    all_shapes = list_matmul_shapes(backend.model_config, backend.formats)
    gated_shape = next((shape for shape in all_shapes if shape.gated), all_shapes[0])
    candidates = matmul.list_candidate_kernels(gpu, dtype, backend.formats.weights)
    for index, kernel in enumerate(candidates):
        # The gated matmul needs the most registers. Small tiles rotate through all the shapes.
        if not quick:
            shapes = all_shapes
        elif isinstance(kernel, matmul.TritonMatmul) and kernel.block_m < 128:
            shapes = [all_shapes[index % len(all_shapes)]]
        else:
            shapes = [gated_shape]
        for shape in shapes:
            if kernel in matmul.list_candidate_kernels(gpu, dtype, shape.format):
                matrix = make_placeholder_matrix(
                    backend, shape.out_features, shape.in_features, shape.format, shape.has_bias
                )
                out = torch.empty(ROW_COUNT, shape.out_features) if shape.is_lm_head else None
                x = torch.empty(ROW_COUNT, shape.in_features, dtype=dtype)
                kernel(x, matrix, shape.gated, out)


def build_kernel_report(gpu, compiled, keywords):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        cuobjdump = triton.knobs.nvidia.cuobjdump.path
        environment = {"PATH": str(Path(cuobjdump).parent)}  # cuobjdump runs the nvdisasm there
        usage = subprocess.check_output([cuobjdump, "--dump-resource-usage", cubin.name], text=True)
        hazard_count = 0
        if gpu.compute_capability == 90:
            command = [cuobjdump, "--dump-sass", cubin.name]
            hazard_count = count_hazards(
                subprocess.check_output(command, text=True, env=environment)
            )
    register_count, spilled_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    shared_bytes = compiled.metadata.shared
    return {
        "kernel": compiled.name,
        "tile": [keywords[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K") if name in keywords],
        "sm": gpu.compute_capability,
        "registers": register_count,
        "spilled_bytes": spilled_bytes,
        "shared_bytes": shared_bytes,
        "wgmma_hazards": hazard_count,
        "fp_fusion": compiled.metadata.enable_fp_fusion,
        "fits": spilled_bytes <= MAX_SPILLED_BYTES and shared_bytes <= gpu.shared_memory_bytes,
    }


def build_gpu_reports(gpu_name, options):
    gpu = GPU_PROPERTIES[gpu_name]
    dtype = getattr(torch, options.dtype)
    if dtype == torch.bfloat16 and gpu.compute_capability < 80:
        dtype = torch.float16
    overrides = {"model_type": "qwen3"} if options.qk_norm else {}
    model_config = parse_model_config(BUILT_IN_CONFIGS[options.model] | overrides)
    kernels = compile_model_kernels(model_config, dtype, gpu, options)
    return [build_kernel_report(gpu, compiled, keywords) for compiled, keywords in kernels]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=BUILT_IN_CONFIGS)
    parser.add_argument("dtype", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--gpus", default=",".join(GPU_PROPERTIES))
    parser.add_argument("--weights", choices=["auto", "int8", "int4"], default="auto")
    parser.add_argument("--kv-format", choices=["auto", "int8"], default="auto")
    parser.add_argument("--qk-norm", action="store_true", help="as a Qwen3 of these sizes")
    parser.add_argument("--window", type=int, help="as if it had this sliding window")
    parser.add_argument("--quick", action="store_true", help="each tiling with one matrix")
    options = parser.parse_args()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        jobs = [(name, options) for name in options.gpus.split(",")]
        reports_by_gpu = pool.starmap(build_gpu_reports, jobs, chunksize=1)
    reports = [report for gpu_reports in reports_by_gpu for report in gpu_reports]
    print(*map(json.dumps, reports), sep="\n")
    sys.exit(not all(report["fits"] and not report["wgmma_hazards"] for report in reports))
