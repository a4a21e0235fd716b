"""Our matmul and attention kernels beside torch's own, on the model's shapes."""

import statistics
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F

from batchscope.backends import make_backend
from batchscope.backends.batch import ForwardBatch
from batchscope.backends.cuda.backend import CudaBackend
from batchscope.backends.cuda.dispatch import list_matmul_shapes
from batchscope.backends.cuda.tuning import MatmulShape
from batchscope.backends.device import Device
from batchscope.model.rope import build_rope_table
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.workload import StepLimits
from batchscope.scheduler.kv_cache.block_pool import get_num_required_blocks
from gpu_report.workers.context import StageContext
from gpu_report.workers.device import open_default_device, select_model

type Call = Callable[[], object]

REPLAY_COUNT = 7
# Calls take turns over copies of their operands, so that these come from memory and not from L2.
ROTATED_BYTES = 400_000_000
MAX_COPY_COUNT = 32


class AttentionCase(NamedTuple):
    sequence_count: int
    query_tokens: int  # 1 to decode, or `context_tokens` for a prefill
    context_tokens: int


class Sizes(NamedTuple):
    row_counts: tuple[int, ...]
    max_head_rows: int
    attention_cases: tuple[AttentionCase, ...]
    max_copy_count: int = MAX_COPY_COUNT


GPU_SIZES = Sizes(
    row_counts=(1, 64, 256, 2048),
    max_head_rows=256,
    attention_cases=(
        AttentionCase(1, 1, 1024),
        AttentionCase(64, 1, 1024),
        AttentionCase(256, 1, 1024),
        AttentionCase(1, 2048, 2048),
    ),
)
CPU_SIZES = Sizes((1, 64), 64, GPU_SIZES.attention_cases[:2], max_copy_count=2)
SMOKE_SIZES = Sizes((2,), 2, (AttentionCase(2, 1, 8), AttentionCase(1, 4, 4)), max_copy_count=1)


def run(context: StageContext) -> None:
    device = open_default_device()
    source = select_model(context.options, device)
    sizes = GPU_SIZES if device.device_type == "cuda" else CPU_SIZES
    if context.options.smoke_test:
        sizes = SMOKE_SIZES
    benchmark = Benchmark(device, source.model_config, sizes)
    context.add_text(
        f"{source.display_name}, {device.dtype_name}, on {device.name}. Microseconds a call, "
        f"the median of {REPLAY_COUNT} runs. torch has its default settings, which are not "
        "batch-invariant."
    )

    matmul_rows = [
        [str(matmul_shape), row_count, *benchmark.time_matmul(matmul_shape, row_count)]
        for matmul_shape in list_matmul_shapes(source.model_config, benchmark.formats)
        for row_count in sizes.row_counts
        if not matmul_shape.is_lm_head or row_count <= sizes.max_head_rows
    ]
    context.add_data(matmul=matmul_rows)
    context.add_table(["Matrix", "Rows", "torch", "Batchscope"], matmul_rows)
    context.add_text("Batchscope's time includes the SiLU gate, and the head's float32 output.")

    attention_rows = [[*case, *benchmark.time_attention(case)] for case in sizes.attention_cases]
    context.add_data(attention=attention_rows)
    headers = ["Sequences", "Query tokens", "Context", "torch", "Batchscope"]
    context.add_table(headers, attention_rows)
    context.add_text(
        "torch's scaled_dot_product_attention reads contiguous keys and values. Batchscope reads "
        "a paged cache, and its time includes RoPE and the cache write."
    )


class Benchmark:
    """Its methods return torch's microseconds and ours. The CPU backend runs only whole steps, so
    on a CPU ours is None."""

    def __init__(self, device: Device, model_config: ModelConfig, sizes: Sizes) -> None:
        self.device = device
        self.model_config = model_config
        self.sizes = sizes
        self.formats = ModelFormats.from_dtype(device.dtype_name)
        cases = sizes.attention_cases
        step_limits = StepLimits(
            max_tokens=max(*sizes.row_counts, *(case.query_tokens for case in cases)),
            max_sequences=max(case.sequence_count for case in cases),
            max_logit_rows=sizes.max_head_rows,
            max_context_tokens=max(case.context_tokens for case in cases),
        )
        backend_name = "cuda" if device.device_type == "cuda" else "reference"
        self.backend = make_backend(backend_name, device, model_config, step_limits)

    def time_matmul(self, matmul_shape: MatmulShape, row_count: int) -> tuple[float, float | None]:
        x = self._draw_normal(row_count, matmul_shape.in_features)
        bias = self._draw_normal(matmul_shape.out_features) if matmul_shape.has_bias else None
        weight = 0.02 * self._draw_normal(matmul_shape.out_features, matmul_shape.in_features)
        matrices = [
            self.backend.load_matrix(weight, bias, matmul_shape.format)
            for _ in range(self._count_copies(weight.nbytes))
        ]
        with self.device.use_default_blas():
            torch_calls = [partial(F.linear, x, matrix.weight, bias) for matrix in matrices]
            torch_microseconds = self._time_calls(torch_calls)
        if not isinstance(self.backend, CudaBackend):
            return torch_microseconds, None

        out = self.backend.logits_buffer[:row_count] if matmul_shape.is_lm_head else None
        run_matmul = self.backend.matmul_dispatcher.run_matmul
        calls = [partial(run_matmul, x, matrix, matmul_shape.gated, out) for matrix in matrices]
        return torch_microseconds, self._time_calls(calls)

    def time_attention(self, case: AttentionCase) -> tuple[float, float | None]:
        heads = self.model_config.heads
        kv_size = (case.sequence_count, heads.num_kv_heads, case.context_tokens, heads.head_dim)
        copy_count = self._count_copies(2 * self._draw_normal(*kv_size).nbytes)
        query = self._draw_normal(
            case.sequence_count, heads.num_query_heads, case.query_tokens, heads.head_dim
        )
        torch_microseconds = self._time_calls(
            [
                partial(
                    F.scaled_dot_product_attention,
                    query,
                    self._draw_normal(*kv_size),
                    self._draw_normal(*kv_size),
                    is_causal=case.query_tokens > 1,
                    enable_gqa=True,
                )
                for _ in range(copy_count)
            ]
        )
        if not isinstance(self.backend, CudaBackend):
            return torch_microseconds, None
        calls = self._build_attention_calls(self.backend, case, copy_count)
        return torch_microseconds, self._time_calls(calls)

    def _build_attention_calls(
        self, backend: CudaBackend, case: AttentionCase, copy_count: int
    ) -> list[Call]:
        blocks_per_sequence = get_num_required_blocks(case.context_tokens)
        block_count = case.sequence_count * blocks_per_sequence
        token_ids = array("i", [0] * case.query_tokens)
        first_position = case.context_tokens - case.query_tokens
        chunks = [
            (token_ids, first_position, array("i", range(first, first + blocks_per_sequence)))
            for first in range(0, block_count, blocks_per_sequence)
        ]
        graph_size = backend.graph_runner.get_graph_size(
            case.sequence_count * case.query_tokens, logit_row_count=1
        )
        backend.graph_runner.upload_batch(
            ForwardBatch.from_chunks(chunks, logit_indices=[0]), graph_size
        )
        inputs = backend.graph_runner.get_inputs(graph_size)

        layer = self.model_config.attention_layers[0]
        rope = build_rope_table(
            layer.rope, layer.heads.head_dim, case.context_tokens, self.device.device_type
        )
        qkv = self._draw_normal(graph_size.token_count, layer.linears[0].out_features)
        block_size = backend.allocate_kv_cache(1).shape[2:]
        caches = [self._draw_normal(block_count, *block_size) for _ in range(copy_count)]
        return [
            partial(backend.attention, qkv, None, None, rope, cache, inputs) for cache in caches
        ]

    def _draw_normal(self, *size: int) -> torch.Tensor:
        return torch.randn(size, dtype=self.device.dtype, device=self.device.device_type)

    def _count_copies(self, operand_bytes: int) -> int:
        return min(self.sizes.max_copy_count, 1 + ROTATED_BYTES // operand_bytes)

    def _time_calls(self, calls: Sequence[Call]) -> float:
        def run_calls() -> None:
            for call in calls:
                call()

        replay = self.device.capture_graph(run_calls)
        events = []
        for _ in range(1 + REPLAY_COUNT):
            replay()
            events.append(self.device.record_event())
        durations = [self.device.get_elapsed_seconds(start, end) for start, end in pairwise(events)]
        return 1e6 * statistics.median(durations) / len(calls)
