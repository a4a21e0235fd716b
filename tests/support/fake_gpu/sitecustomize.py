"""With this directory on PYTHONPATH, the engine, `check` and the GPU report find a fake GPU. Their
benchmarks are reduced to sizes that Triton's interpreter completes in seconds."""

import sys
from pathlib import Path

if {"batchscope.engine.process", "check", "gpu_report.workers"} & set(sys.orig_argv):
    sys.path.append(str(Path(__file__).parents[2]))
    from unittest import mock

    from batchscope import settings
    from batchscope.backends import base
    from batchscope.backends.cuda import matmul, tuning
    from batchscope.diagnostics import step_benchmarks, timing
    from batchscope.worker import kernel_check
    from support.fake_cuda import patch_cuda
    from support.gpus import SMALL_GPU, original_select_kernels

    # Unlike assignments, these patches fail if a name does not exist.
    tilings = (
        matmul.TritonMatmul(block_m=64, block_n=256, block_k=128, num_warps=1, num_stages=1),
    )
    mock.patch.multiple(matmul, TENSOR_CORE_TILINGS=tilings, QUANTIZED_TILINGS=tilings).start()
    mock.patch.multiple(
        tuning,
        select_kernels=original_select_kernels,
        MIN_TUNED_LAYER_ROWS=16,
        MIN_TUNED_HEAD_ROWS=16,
    ).start()
    mock.patch.multiple(
        kernel_check, SEQUENCE_LENGTH=12, SAMPLE_COUNT=5, BATCH_SIZES=(1, 3), CHUNK_SIZES=(7,)
    ).start()
    mock.patch.multiple(timing, DECODE_STEP_COUNT=2, PREFILL_STEP_COUNT=2).start()
    mock.patch.object(step_benchmarks, "DECODE_BATCHES", ((1, 8), (2, 8))).start()
    base.PROBE_MATRIX_SIZE["cuda"] = 32
    settings.DEFAULT_MAX_STEP_TOKENS["cuda"] = 8
    kernel_check.LONG_PROMPT_COUNTS["cuda"] = 1
    step_benchmarks.BENCHMARK_SIZES["cuda"] = step_benchmarks.BenchmarkSizes(
        prefill_tokens=8,
        decode_count=2,
        chunk_tokens=4,
        long_context_tokens=300,
        short_context_tokens=8,
    )
    cuda_patch = patch_cuda(SMALL_GPU)  # garbage collection of this object would undo the patch
    cuda_patch.__enter__()
