"""The op before attention: applies QK norm and RoPE, and writes keys and values to the KV cache."""

import math

import numpy as np
from llvmlite import ir
from numba import types

from batchscope.backends.cpu.matmul import get_panel_length
from batchscope.backends.cpu.operands import AttentionOperands, unpack_operands
from batchscope.backends.cpu.pages import AttentionTask, get_page_offset, make_attention_task
from batchscope.backends.cpu.quantized import (
    apply_hadamard_in_place,
    compute_absmax,
    compute_scale,
    get_scales_bytes,
    get_zero_point,
    quantize_inputs,
    store_quantized,
)
from batchscope.backends.cpu.tasks import (
    BLOCK_TABLE_COLUMN,
    StepContext,
    ThreadContext,
    task_kernel,
)
from batchscope.backends.cpu.tile import PANEL_WIDTH, get_panel_index
from batchscope.backends.cpu.vector import (
    BF16,
    F32,
    INT32,
    LANE_COUNT,
    Pointer,
    TypeTag,
    define_intrinsic,
    dispatch_by_format,
    float_from_bits,
    get_address,
    get_element_bits,
    get_elements_per_word,
    jit_inline,
    load_vector,
    make_pointer,
    prefetch,
    store_scalar,
    store_vector,
)
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE

PREFETCH_DISTANCE_ROWS = 2
CACHE_LINE_FLOATS = 16


@jit_inline
def _apply_rms_norm(head: Pointer, head_dim: int, weight: Pointer, eps: float) -> None:
    """Normalize `head` in place."""
    square_sum = np.float32(0)
    for dim in range(head_dim):
        square_sum += head[dim] * head[dim]
    inverse_rms = np.float32(1 / math.sqrt(square_sum / head_dim + eps))
    for dim in range(head_dim):
        head[dim] *= inverse_rms * weight[dim]


@jit_inline
def _apply_rope(
    head: Pointer, head_dim: int, padded_head_dim: int, cos_sin: Pointer, sign: float, out: Pointer
) -> None:
    """Write the rotated `head` to `out`, zero-padded to `padded_head_dim`.

    `cos_sin` holds the cosines, then the sines. A `sign` of -1 gives the inverse rotation.
    """
    half_dim = head_dim // 2
    vectorized_end = half_dim - half_dim % LANE_COUNT
    for dim in range(0, vectorized_end, LANE_COUNT):
        x1 = load_vector(head + dim)
        x2 = load_vector(head + half_dim + dim)
        cos = load_vector(cos_sin + dim)
        sin = load_vector(cos_sin + half_dim + dim) * sign
        store_vector(out + dim, x1 * cos - x2 * sin)
        store_vector(out + half_dim + dim, x2 * cos + x1 * sin)
    for dim in range(vectorized_end, half_dim):
        scalar_sin = cos_sin[half_dim + dim] * np.float32(sign)
        store_scalar(out + dim, head[dim] * cos_sin[dim] - head[half_dim + dim] * scalar_sin)
        store_scalar(
            out + half_dim + dim, head[half_dim + dim] * cos_sin[dim] + head[dim] * scalar_sin
        )
    for dim in range(head_dim, padded_head_dim):
        out[dim] = 0


@jit_inline
def _store_float_head(
    out: Pointer, head: Pointer, padded_head_dim: int, scale_out: Pointer
) -> None:
    for dim in range(0, padded_head_dim, LANE_COUNT):
        store_vector(out + dim, load_vector(head + dim))


@jit_inline
def _store_quantized_head(
    out: Pointer, head: Pointer, padded_head_dim: int, scale_out: Pointer
) -> None:
    """Apply the Hadamard transform to `head` in place, then quantize it with a single scale."""
    apply_hadamard_in_place(head, padded_head_dim)
    scale = compute_scale(compute_absmax(head, padded_head_dim, include_pair_sums=False))
    store_scalar(scale_out, scale)
    store_quantized(head, padded_head_dim, np.float32(1) / scale, get_zero_point(out), out)


@jit_inline
def _store_float_query(
    out: Pointer,
    query: Pointer,
    head_dim: int,
    padded_head_dim: int,
    cos_sin: Pointer,
    scratch: Pointer,
) -> None:
    _apply_rope(query, head_dim, padded_head_dim, cos_sin, sign=1.0, out=out)


@jit_inline
def _store_quantized_query(
    out: Pointer,
    query: Pointer,
    head_dim: int,
    padded_head_dim: int,
    cos_sin: Pointer,
    scratch: Pointer,
) -> None:
    _apply_rope(query, head_dim, padded_head_dim, cos_sin, sign=1.0, out=scratch)
    apply_hadamard_in_place(scratch, padded_head_dim)
    quantize_inputs(scratch, group_size=padded_head_dim, group_count=1, out=out)


# Converts a float32 key or value to the number format of the KV cache.
_store_head = dispatch_by_format(_store_float_head, _store_quantized_head)
# Applies RoPE to a query, and stores it as an input row for the matmul with the keys.
_store_query = dispatch_by_format(_store_float_query, _store_quantized_query)


@define_intrinsic(types.void, None, None)
def _copy_element(builder: ir.IRBuilder, destination: ir.Value, source: ir.Value) -> None:
    """The store is atomic only to stop LLVM from turning a loop of copies into a slower scatter."""
    alignment = get_element_bits(destination) // 8
    builder.store_atomic(builder.load(source), destination, "unordered", align=alignment)


@jit_inline
def _cache_key(task: AttentionTask, position: int, key: Pointer, padded_head_dim: int) -> None:
    """Write `key` to one column of a key panel. The memory after `key` is used as scratch."""
    slot = position % BLOCK_SIZE
    converted_key = make_pointer(get_address(key + padded_head_dim), task.keys)
    page_keys = task.keys + get_page_offset(task, position // BLOCK_SIZE)
    panel = page_keys + slot // PANEL_WIDTH * get_panel_length(page_keys, task.depth)
    column = slot % PANEL_WIDTH
    scale_out = make_pointer(get_address(panel), BF16) + column
    _store_head(converted_key, key, padded_head_dim, scale_out)
    column_words = make_pointer(get_address(panel) + get_scales_bytes(panel), INT32) + column
    key_words = make_pointer(get_address(converted_key), INT32)
    for word_index in range(task.depth):
        _copy_element(column_words + word_index * PANEL_WIDTH, key_words + word_index)


@jit_inline
def _cache_value(
    task: AttentionTask,
    position: int,
    value: Pointer,
    padded_head_dim: int,
    is_last_token: bool,
    scratch: Pointer,
) -> None:
    """Write `value` to one row of each value panel in its page."""
    slot = position % BLOCK_SIZE
    converted_value = make_pointer(get_address(scratch), task.values)
    page_offset = get_page_offset(task, position // BLOCK_SIZE)
    elements_per_word = get_elements_per_word(converted_value)
    scale_out = make_pointer(get_address(task.page_base + page_offset), BF16) + slot
    _store_head(converted_value, value, padded_head_dim, scale_out)
    # bfloat16 is read in pairs of tokens, and 0 * NaN is NaN. So if the last token starts a pair,
    # whole words are written, which zeroes the uninitialized half.
    is_unpaired = is_last_token and elements_per_word == 2 and slot % 2 == 0
    for first_dim in range(0, padded_head_dim, PANEL_WIDTH):
        panel = task.values + page_offset + first_dim * BLOCK_SIZE
        out = panel + get_panel_index(converted_value, reduction_index=slot, column=0)
        for column in range(PANEL_WIDTH):
            if is_unpaired:
                make_pointer(get_address(out), INT32)[column] = converted_value[first_dim + column]
            else:
                _copy_element(
                    out + column * elements_per_word, converted_value + first_dim + column
                )


@jit_inline
def _prefetch_floats(values: Pointer, length: int) -> None:
    for offset in range(0, length, CACHE_LINE_FLOATS):
        prefetch(get_address(values + offset))


@jit_inline
def _is_last_tile_of_sequence(step: StepContext, tile_index: int) -> bool:
    if tile_index == len(step.tiles) - 1:
        return True
    next_table_start = step.tiles[tile_index + 1, BLOCK_TABLE_COLUMN]
    return next_table_start != step.tiles[tile_index, BLOCK_TABLE_COLUMN]


@task_kernel
def rope_and_cache_kernel(
    encoded_op: Pointer,
    step: StepContext,
    task_index: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    """For one KV head and one query tile: prepare the queries, and cache the keys and values."""
    operands = unpack_operands(encoded_op, AttentionOperands)
    kv_head_index, tile_index = divmod(task_index, len(step.tiles))
    task = make_attention_task(operands, step, kv_head_index, tile_index, storage_type)
    scratch = thread.scratch
    head_dim = operands.head_dim
    padded_head_dim = operands.padded_head_dim
    queries_per_kv_head = operands.queries_per_kv_head
    eps = float_from_bits(operands.eps)
    key_bias = make_pointer(operands.key_bias, F32) + kv_head_index * head_dim
    for tile_row in range(task.row_count):
        position = task.position + tile_row
        cos_sin = make_pointer(operands.cos_sin_cache, F32) + position * head_dim
        qkv = make_pointer(operands.qkv, F32) + (task.first_row + tile_row) * operands.qkv_stride
        queries = qkv + kv_head_index * queries_per_kv_head * head_dim
        key = qkv + (operands.num_kv_heads * queries_per_kv_head + kv_head_index) * head_dim
        value = key + operands.num_kv_heads * head_dim
        # Another core may have written the next rows, and the hardware prefetcher does not follow
        # a stride as large as `qkv_stride`.
        prefetch_offset = PREFETCH_DISTANCE_ROWS * operands.qkv_stride
        _prefetch_floats(queries + prefetch_offset, queries_per_kv_head * head_dim)
        _prefetch_floats(key + prefetch_offset, head_dim)
        _prefetch_floats(value + prefetch_offset, head_dim)

        for head_offset in range(queries_per_kv_head):
            query = queries + head_offset * head_dim
            query_index = tile_row * queries_per_kv_head + head_offset
            if operands.query_norm:
                _apply_rms_norm(query, head_dim, make_pointer(operands.query_norm, F32), eps)
            query_out = task.queries + query_index * task.query_length
            _store_query(query_out, query, head_dim, padded_head_dim, cos_sin, scratch)
            if operands.key_bias:
                # The dot product of `bias_query` with a position's cosines and sines equals that of
                # the query with the bias rotated to that position.
                _apply_rope(query, head_dim, padded_head_dim, cos_sin, sign=1.0, out=scratch)
                bias_query = task.bias_queries + query_index * padded_head_dim
                _apply_rope(scratch, head_dim, padded_head_dim, key_bias, sign=-1.0, out=bias_query)

        if operands.key_norm:
            _apply_rms_norm(key, head_dim, make_pointer(operands.key_norm, F32), eps)
        bias_length = head_dim if operands.key_bias else 0
        for dim in range(bias_length):
            key[dim] -= key_bias[dim]
        _apply_rope(key, head_dim, padded_head_dim, cos_sin, sign=1.0, out=scratch)
        _cache_key(task, position, scratch, padded_head_dim)

        if head_dim < padded_head_dim:
            for dim in range(padded_head_dim):
                scratch[dim] = value[dim] if dim < head_dim else 0
            value = scratch
        is_last_row = tile_row == task.row_count - 1
        is_last_token = is_last_row and _is_last_tile_of_sequence(step, tile_index)
        _cache_value(
            task, position, value, padded_head_dim, is_last_token, scratch + padded_head_dim
        )
