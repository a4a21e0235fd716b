"""Paged attention. One program handles a tile of one sequence's rows, for one KV head's queries.

The context is divided into partitions at fixed positions, and the partitions' softmax states are
merged in order. Most programs merge as they go. A context that is long for its step is split over
several programs (split-KV), which write a partial result for each partition, and
`merge_partitions_kernel` merges those. The two paths are bit-identical: all tiles have one shape,
and `row_max` is always an integer, so every rescaling is by a power of two and therefore exact.

With an 8-bit cache, heads are Hadamard-transformed and STORED_HEAD_DIM wide. The attention kernel
then reads its queries from `out_ptr` and overwrites them with its output, and the merge kernel
applies the inverse transform to all rows. The merge kernel also applies any output gates. With a
sliding window, both kernels skip the partitions before the window.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from batchscope.backends.cuda.device import GpuProperties
from batchscope.backends.cuda.quantized import Tensor, apply_hadamard
from batchscope.backends.cuda.rowwise import KEY_BIAS_SCALE, PAGE_SIZE, get_quantized_page_pointers
from batchscope.backends.cuda.split_kv import PARTITION_TOKENS, TASK_FIELD_COUNT
from batchscope.model_config.formats import NumberFormat

PARTITION_SIZE = tl.constexpr(PARTITION_TOKENS)
TASK_STRIDE = tl.constexpr(TASK_FIELD_COUNT)
# A partial result is an accumulator followed by `row_max` and `row_sum`, padded to 16 bytes.
PARTIAL_STATS_FLOATS = 4
PARTIAL_STATS_SIZE = tl.constexpr(PARTIAL_STATS_FLOATS)
MERGE_UNROLL = tl.constexpr(8)  # partial results that `merge_partitions_kernel` loads at once
INITIAL_ROW_MAX = tl.constexpr(-1e30)


class AttentionTileConfig(NamedTuple):
    """The tile size and launch options of `paged_attention_kernel`."""

    block_m: int  # tokens times `queries_per_kv_head`
    block_n: int  # keys per iteration, all within one KV block
    num_warps: int
    num_stages: int

    @classmethod
    def from_gpu(
        cls,
        gpu: GpuProperties,
        dtype: torch.dtype,
        queries_per_kv_head: int,
        padded_head_dim: int,
        kv_format: NumberFormat,
    ) -> "AttentionTileConfig":
        """Selects one tile for all of a model's steps, small enough to stay in registers."""
        if not gpu.has_tensor_cores(dtype):
            tile = cls(block_m=16, block_n=16, num_warps=8, num_stages=1)
        elif padded_head_dim > 128:
            tile = cls(block_m=32, block_n=32, num_warps=8, num_stages=2)
        elif kv_format.is_quantized and gpu.compute_capability not in (90, 100):
            # These GPUs dequantize the keys and values in registers.
            tile = cls(block_m=32, block_n=32, num_warps=4, num_stages=5)
        elif gpu.compute_capability == 80:
            tile = cls(block_m=32, block_n=32, num_warps=2, num_stages=5)
        else:
            tile = cls(block_m=64, block_n=32, num_warps=4, num_stages=5)
        return tile._replace(block_m=max(tile.block_m, triton.next_power_of_2(queries_per_kv_head)))

    def with_rope(self) -> "AttentionTileConfig":
        """Returns the tile for a layer that also loads a float32 RoPE table row for each key."""
        return self._replace(block_n=16, num_stages=min(self.num_stages, 3))


@triton.jit
def exp2_integer(exponent: Tensor) -> Tensor:
    """Returns exactly 2 ** exponent for an integer-valued `exponent`, or 0 on underflow."""
    return ((tl.maximum(exponent, -127.0).to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def init_softmax_state(
    BLOCK_M: tl.constexpr, PADDED_HEAD_DIM: tl.constexpr
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the online softmax's `row_max`, `row_sum` and `accumulator` for an empty context."""
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    return row_sum + INITIAL_ROW_MAX, row_sum, tl.zeros((BLOCK_M, PADDED_HEAD_DIM), tl.float32)


@triton.jit
def merge_softmax_states(
    row_max: Tensor,
    row_sum: Tensor,
    accumulator: Tensor,
    partial_max: Tensor,
    partial_sum: Tensor,
    partial_accumulator: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    new_max = tl.maximum(row_max, partial_max)
    rescale = exp2_integer(row_max - new_max)
    partial_rescale = exp2_integer(partial_max - new_max)
    row_sum = row_sum * rescale + partial_sum * partial_rescale
    accumulator = accumulator * rescale[:, None] + partial_accumulator * partial_rescale[:, None]
    return new_max, row_sum, accumulator


@triton.jit
def get_window_start(position: Tensor, SLIDING_WINDOW: tl.constexpr) -> Tensor:
    """Returns the first position that the query at `position` attends to."""
    return tl.maximum(position - SLIDING_WINDOW + 1, 0) if SLIDING_WINDOW else 0 * position


@triton.jit
def get_output_offsets(
    first_row: Tensor,
    token_offsets: Tensor,
    head_offsets: Tensor,
    dim_offsets: Tensor,
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV_HEAD: tl.constexpr,
    STORED_HEAD_DIM: tl.constexpr,
) -> tuple[Tensor, Tensor]:
    """Returns the int64 start of this program's output tile, and each element's offset from it."""
    kv_head_index = first_row.to(tl.int64) * NUM_KV_HEADS + tl.program_id(0)
    tile_start = kv_head_index * QUERIES_PER_KV_HEAD * STORED_HEAD_DIM
    head_indices = token_offsets * NUM_KV_HEADS * QUERIES_PER_KV_HEAD + head_offsets
    return tile_start, head_indices[:, None] * STORED_HEAD_DIM + dim_offsets


@triton.jit
def load_quantized_page(
    kv_cache_ptr: Tensor,
    page_index: Tensor,
    key_start: Tensor,
    key_mask: Tensor,
    STORED_HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
) -> tuple[Tensor, Tensor]:
    """Returns int8 values and float32 scales. Only the scales are masked with `key_mask`: an
    uninitialized int8 value is harmless, but an uninitialized scale may be NaN."""
    values_ptr, scales_ptr = get_quantized_page_pointers(kv_cache_ptr, page_index, STORED_HEAD_DIM)
    BLOCK_N: tl.constexpr = key_mask.shape[0]
    token_offsets = key_start // BLOCK_N % (PAGE_SIZE // BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    dim_offsets = tl.arange(0, PADDED_HEAD_DIM)[None, :]
    value_ptrs = values_ptr + token_offsets[:, None] * STORED_HEAD_DIM + dim_offsets
    quantized_values = tl.load(value_ptrs, mask=dim_offsets < STORED_HEAD_DIM, other=0)
    scales = tl.load(scales_ptr + token_offsets).to(tl.float32)
    return quantized_values, tl.where(key_mask, scales, 0.0)


@triton.jit
def paged_attention_kernel(
    qkv_ptr: Tensor,
    kv_cache_ptr: Tensor,
    tasks_ptr: Tensor,
    block_tables_ptr: Tensor,
    first_partial_indices_ptr: Tensor,
    partials_ptr: Tensor,
    out_ptr: Tensor,
    cos_sin_cache_ptr: Tensor,  # this and the next are None unless keys are cached without bias
    bias_coefficients_ptr: Tensor,
    SOFTMAX_SCALE: tl.constexpr,  # includes log2(e), because the softmax uses exp2
    IS_KV_QUANTIZED: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,  # 0 for none
    HEADS_PER_ROW: tl.constexpr,  # of qkv: queries, keys, values and any gates
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV_HEAD: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    STORED_HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Grid: (KV heads, tasks from `SplitKvPartitioner`)."""
    kv_head = tl.program_id(0)
    task_ptr = tasks_ptr + TASK_STRIDE * tl.program_id(1)
    first_row = tl.load(task_ptr)
    row_count = tl.load(task_ptr + 1)
    first_position = tl.load(task_ptr + 2)
    if row_count == 0:  # CUDA graph padding
        return
    block_table_ptr = block_tables_ptr + tl.load(task_ptr + 3)
    context_length = first_position + row_count
    first_partial_index = tl.load(first_partial_indices_ptr + first_row)  # negative if not split
    token_offsets = tl.arange(0, BLOCK_M) // QUERIES_PER_KV_HEAD
    dim_offsets = tl.arange(0, PADDED_HEAD_DIM)[None, :]
    head_offsets = tl.arange(0, BLOCK_M) % QUERIES_PER_KV_HEAD
    query_mask = (token_offsets < row_count)[:, None] & (dim_offsets < STORED_HEAD_DIM)
    # Only scalar offsets are int64: a tile of int64 offsets would not fit in the registers.
    if IS_KV_QUANTIZED:
        tile_start, tile_offsets = get_output_offsets(
            first_row,
            token_offsets,
            head_offsets,
            dim_offsets,
            NUM_KV_HEADS,
            QUERIES_PER_KV_HEAD,
            STORED_HEAD_DIM,
        )
        queries = tl.load(out_ptr + tile_start + tile_offsets, mask=query_mask, other=0.0)
    else:
        first_head = first_row.to(tl.int64) * HEADS_PER_ROW + kv_head * QUERIES_PER_KV_HEAD
        qkv_ptr += first_head * HEAD_DIM
        query_heads = token_offsets * HEADS_PER_ROW + head_offsets
        tile_offsets = query_heads[:, None] * HEAD_DIM + dim_offsets
        queries = tl.load(qkv_ptr + tile_offsets, mask=query_mask, other=0.0)
    if bias_coefficients_ptr is not None:
        bias_coefficients = tl.load(
            bias_coefficients_ptr + tile_start + tile_offsets,
            mask=query_mask & (dim_offsets < HEAD_DIM),
            other=0.0,
        )

    row_max, row_sum, accumulator = init_softmax_state(BLOCK_M, PADDED_HEAD_DIM)
    window_start = get_window_start(first_position, SLIDING_WINDOW) // BLOCK_N * BLOCK_N
    first_partition = tl.maximum(tl.load(task_ptr + 4), window_start // PARTITION_SIZE)
    end_partition = tl.load(task_ptr + 5)
    for partition in range(first_partition, end_partition):
        partial_max, partial_sum, partial_accumulator = init_softmax_state(BLOCK_M, PADDED_HEAD_DIM)
        partition_end = tl.minimum(context_length, (partition + 1) * PARTITION_SIZE)
        partition_start = partition * PARTITION_SIZE
        if SLIDING_WINDOW:
            partition_start = tl.maximum(partition_start, window_start)
        for key_start in range(partition_start, partition_end, BLOCK_N):
            key_positions = key_start + tl.arange(0, BLOCK_N)
            block_id = tl.load(block_table_ptr + key_start // PAGE_SIZE).to(tl.int64)
            key_page = (block_id * NUM_KV_HEADS + kv_head) * 2  # the values are in the next page
            if IS_KV_QUANTIZED:
                key_mask = key_positions < context_length
                keys, key_scales = load_quantized_page(
                    kv_cache_ptr, key_page, key_start, key_mask, STORED_HEAD_DIM, PADDED_HEAD_DIM
                )
                values, value_scales = load_quantized_page(
                    kv_cache_ptr,
                    key_page + 1,
                    key_start,
                    key_mask,
                    STORED_HEAD_DIM,
                    PADDED_HEAD_DIM,
                )
            else:
                first_key_index = key_page * PAGE_SIZE + key_start % PAGE_SIZE.value
                key_ptrs = kv_cache_ptr + first_key_index * HEAD_DIM
                key_ptrs += tl.arange(0, BLOCK_N)[:, None] * HEAD_DIM + dim_offsets
                kv_mask = (key_positions < context_length)[:, None] & (dim_offsets < HEAD_DIM)
                keys = tl.load(key_ptrs, mask=kv_mask, other=0.0)
                values = tl.load(key_ptrs + PAGE_SIZE * HEAD_DIM, mask=kv_mask, other=0.0)

            scores = tl.dot(queries, tl.trans(keys.to(queries.dtype)), input_precision="ieee")
            if IS_KV_QUANTIZED:
                scores *= key_scales[None, :]
            if bias_coefficients_ptr is not None:
                cos_sin_ptrs = cos_sin_cache_ptr + key_positions[:, None] * HEAD_DIM + dim_offsets
                cos_sin_mask = (key_positions < context_length)[:, None] & (dim_offsets < HEAD_DIM)
                cos_sin = tl.load(cos_sin_ptrs, mask=cos_sin_mask, other=0.0)
                cos_sin = cos_sin.to(bias_coefficients.dtype)
                bias_scores = tl.dot(bias_coefficients, tl.trans(cos_sin), input_precision="ieee")
                scores += bias_scores * KEY_BIAS_SCALE
            scores *= SOFTMAX_SCALE
            attention_mask = key_positions[None, :] <= (first_position + token_offsets)[:, None]
            if SLIDING_WINDOW:
                attention_mask &= (
                    key_positions[None, :]
                    > (first_position + token_offsets - SLIDING_WINDOW)[:, None]
                )
            scores = tl.where(attention_mask, scores, -float("inf"))
            new_max = tl.maximum(partial_max, tl.ceil(tl.max(scores, 1)))
            weights = tl.exp2(scores - new_max[:, None])
            rescale = exp2_integer(partial_max - new_max)
            partial_max = new_max
            partial_sum = partial_sum * rescale + tl.sum(weights, 1)
            # In float16, a weight times a scale could underflow.
            if IS_KV_QUANTIZED and queries.dtype.is_fp16():
                values = values * value_scales[:, None]
            elif IS_KV_QUANTIZED:
                weights *= value_scales[None, :]
            weights = weights.to(queries.dtype)
            values = values.to(queries.dtype)
            partial_accumulator = tl.dot(
                weights, values, partial_accumulator * rescale[:, None], input_precision="ieee"
            )
        if first_partial_index >= 0:
            partition_count = tl.cdiv(context_length, PARTITION_SIZE)
            partial_indices = first_partial_index + token_offsets * partition_count + partition
            partial_heads = (partial_indices * NUM_KV_HEADS + kv_head) * QUERIES_PER_KV_HEAD
            partial_heads += head_offsets
            partial_ptrs = partials_ptr + partial_heads * (PADDED_HEAD_DIM + PARTIAL_STATS_SIZE)
            tl.store(partial_ptrs[:, None] + dim_offsets, partial_accumulator, mask=query_mask)
            tl.store(partial_ptrs + PADDED_HEAD_DIM, partial_max, mask=token_offsets < row_count)
            tl.store(
                partial_ptrs + PADDED_HEAD_DIM + 1, partial_sum, mask=token_offsets < row_count
            )
        else:
            row_max, row_sum, accumulator = merge_softmax_states(
                row_max, row_sum, accumulator, partial_max, partial_sum, partial_accumulator
            )
    if first_partial_index < 0:
        tile_start, tile_offsets = get_output_offsets(
            first_row,
            token_offsets,
            head_offsets,
            dim_offsets,
            NUM_KV_HEADS,
            QUERIES_PER_KV_HEAD,
            STORED_HEAD_DIM,
        )
        out_ptrs = out_ptr + tile_start + tile_offsets
        tl.store(out_ptrs, accumulator / row_sum[:, None], mask=query_mask)


@triton.jit
def merge_partitions_kernel(
    positions_ptr: Tensor,
    first_partial_indices_ptr: Tensor,
    partials_ptr: Tensor,
    out_ptr: Tensor,
    rotated_ptr: Tensor,  # the Hadamard-transformed output; None unless the cache is 8-bit
    qkv_ptr: Tensor,  # None unless it has output gates
    SLIDING_WINDOW: tl.constexpr,
    HEADS_PER_ROW: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV_HEAD: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    STORED_HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """Grid: (rows, KV heads). One program handles all the query heads of its KV head."""
    row = tl.program_id(0)
    head_offsets = tl.arange(0, BLOCK_HEADS)
    first_partial_index = tl.load(first_partial_indices_ptr + row)
    HAS_EPILOGUE: tl.constexpr = rotated_ptr is not None or qkv_ptr is not None
    if not HAS_EPILOGUE and first_partial_index < 0:
        return
    position = tl.load(positions_ptr + row)
    heads = tl.program_id(1) * QUERIES_PER_KV_HEAD + head_offsets
    partition_count = tl.where(first_partial_index < 0, 0, position // PARTITION_SIZE + 1)
    dim_offsets = tl.arange(0, PADDED_HEAD_DIM)[None, :]
    row_max, row_sum, accumulator = init_softmax_state(BLOCK_HEADS, PADDED_HEAD_DIM)
    first_partition = get_window_start(position, SLIDING_WINDOW) // PARTITION_SIZE
    for start in range(first_partition, partition_count, MERGE_UNROLL):
        for offset in tl.static_range(MERGE_UNROLL):
            partial_index = first_partial_index + start + offset
            partial_mask = (head_offsets < QUERIES_PER_KV_HEAD) & (start + offset < partition_count)
            partial_heads = partial_index * NUM_KV_HEADS * QUERIES_PER_KV_HEAD + heads
            partial_ptrs = partials_ptr + partial_heads * (PADDED_HEAD_DIM + PARTIAL_STATS_SIZE)
            partial_accumulator = tl.load(
                partial_ptrs[:, None] + dim_offsets,
                mask=partial_mask[:, None] & (dim_offsets < STORED_HEAD_DIM),
                other=0.0,
            )
            stats_ptrs = partial_ptrs + PADDED_HEAD_DIM
            partial_max = tl.load(stats_ptrs, mask=partial_mask, other=INITIAL_ROW_MAX)
            partial_sum = tl.load(stats_ptrs + 1, mask=partial_mask, other=0.0)
            row_max, row_sum, accumulator = merge_softmax_states(
                row_max, row_sum, accumulator, partial_max, partial_sum, partial_accumulator
            )
    output_heads = (row.to(tl.int64) * NUM_KV_HEADS * QUERIES_PER_KV_HEAD + heads)[:, None]
    head_mask = (head_offsets < QUERIES_PER_KV_HEAD)[:, None]
    output = accumulator / row_sum[:, None]
    if HAS_EPILOGUE:
        unsplit_ptr = out_ptr if rotated_ptr is None else rotated_ptr
        unsplit_output = tl.load(
            unsplit_ptr + output_heads * STORED_HEAD_DIM + dim_offsets,
            mask=head_mask & (dim_offsets < STORED_HEAD_DIM),
            other=0.0,
        )
        # Rounded as `paged_attention_kernel` rounds, so that the two paths stay bit-identical.
        output = tl.where(first_partial_index < 0, unsplit_output, output.to(unsplit_output.dtype))
        output = output.to(tl.float32)
    if rotated_ptr is not None:
        output = apply_hadamard(output)
    if qkv_ptr is not None:
        FIRST_GATE_HEAD: tl.constexpr = NUM_KV_HEADS * (QUERIES_PER_KV_HEAD + 2)
        gate_heads = row.to(tl.int64) * HEADS_PER_ROW + FIRST_GATE_HEAD + heads
        gate_ptrs = qkv_ptr + gate_heads[:, None] * HEAD_DIM + dim_offsets
        gates = tl.load(gate_ptrs, mask=head_mask & (dim_offsets < HEAD_DIM), other=0.0)
        output *= tl.sigmoid(gates.to(tl.float32))
        tl.debug_barrier()  # a small tile is read by several warps, and written in place by one
    out_ptrs = out_ptr + (output_heads * HEAD_DIM + dim_offsets)
    tl.store(out_ptrs, output, mask=head_mask & (dim_offsets < HEAD_DIM))
