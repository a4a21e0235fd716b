"""Turns attention scores into attention weights, in the input format of the matmul with values."""

import numpy as np

from batchscope.backends.cpu.pages import AttentionTask, get_page_offset
from batchscope.backends.cpu.quantized import quantize_inputs
from batchscope.backends.cpu.vector import (
    BF16,
    LANE_COUNT,
    Pointer,
    dispatch_by_format,
    exp2,
    fma,
    get_address,
    get_elements_per_word,
    jit_inline,
    keep_first_lanes,
    load_vector,
    make_pointer,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store_vector,
)
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE


@jit_inline
def softmax(
    scores: Pointer,
    context_length: int,
    padded_length: int,
    scale: float,
    out: Pointer,
    low_precision: bool,
) -> float:
    """Write the unnormalized weights exp2((scores - row_max) * scale) to `out`; return their sum.

    The weights from `context_length` to `padded_length` are 0. `low_precision` is accurate enough
    if the cached values have only 8 bits of precision.
    """
    for offset in range(context_length - context_length % LANE_COUNT, padded_length, LANE_COUNT):
        masked = keep_first_lanes(load_vector(scores + offset), context_length - offset, -np.inf)
        store_vector(scores + offset, masked)
    row_max = splat(-np.inf)
    for offset in range(0, padded_length, 2 * LANE_COUNT):
        left = load_vector(scores + offset)
        right = load_vector(scores + offset + LANE_COUNT)
        row_max = maximum(maximum(left, right), row_max)
    shift = -reduce_max(row_max) * scale
    row_sum = splat(0.0)
    for offset in range(0, padded_length, 2 * LANE_COUNT):
        left = exp2(fma(load_vector(scores + offset), scale, shift), low_precision)
        right = exp2(fma(load_vector(scores + offset + LANE_COUNT), scale, shift), low_precision)
        store_vector(out + offset, left)
        store_vector(out + offset + LANE_COUNT, right)
        row_sum = row_sum + (left + right)
    return reduce_sum(row_sum)


@jit_inline
def _compute_float_weights(
    out: Pointer,
    task: AttentionTask,
    scores: Pointer,
    context_length: int,
    padded_length: int,
    scale: float,
) -> float:
    is_bfloat16 = get_elements_per_word(task.values) > 1
    return softmax(scores, context_length, padded_length, scale, out, low_precision=is_bfloat16)


@jit_inline
def _compute_quantized_weights(
    out: Pointer,
    task: AttentionTask,
    scores: Pointer,
    context_length: int,
    padded_length: int,
    scale: float,
) -> float:
    """Fold each value's scale into its weight, and quantize each page's weights as one group."""
    row_sum = softmax(scores, context_length, padded_length, scale, out=scores, low_precision=True)
    for page in range(padded_length // BLOCK_SIZE):
        weights = scores + page * BLOCK_SIZE
        remaining_tokens = context_length - page * BLOCK_SIZE
        value_scales = make_pointer(get_address(task.page_base + get_page_offset(task, page)), BF16)
        for offset in range(0, BLOCK_SIZE, LANE_COUNT):
            scaled = load_vector(weights + offset) * load_vector(value_scales + offset)
            store_vector(weights + offset, keep_first_lanes(scaled, remaining_tokens - offset, 0))
    quantize_inputs(scores, group_size=BLOCK_SIZE, group_count=padded_length // BLOCK_SIZE, out=out)
    return row_sum


# Writes one query's unnormalized weights to `out`, and returns the softmax denominator.
compute_attention_weights = dispatch_by_format(_compute_float_weights, _compute_quantized_weights)
