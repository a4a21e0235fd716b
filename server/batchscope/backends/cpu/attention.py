"""Paged attention. All query heads of one KV head share one pass over its keys and values."""

import math

import numpy as np

from batchscope.backends.cpu.matmul import (
    LOG2_E,
    accumulate_panel,
    get_input_row_length,
    get_panel_length,
    sigmoid,
)
from batchscope.backends.cpu.operands import AttentionOperands, unpack_operands
from batchscope.backends.cpu.pages import (
    KEY_PANELS_PER_PAGE,
    SHARED_PREFIX_SPAN,
    QuerySpan,
    get_page_offset,
    get_prefetch_address,
    make_attention_task,
    make_query_span,
)
from batchscope.backends.cpu.quantized import accumulate_group, apply_hadamard_in_place
from batchscope.backends.cpu.softmax import compute_attention_weights
from batchscope.backends.cpu.tasks import (
    FIRST_TILE_COLUMN,
    POSITION_COLUMN,
    ROW_COUNT_COLUMN,
    SHARED_PAGES_COLUMN,
    TILE_COUNT_COLUMN,
    StepContext,
    ThreadContext,
    task_kernel,
)
from batchscope.backends.cpu.tile import (
    PANEL_WIDTH,
    TILE_HEIGHT,
    PrefetchStreams,
    Tile,
    accumulate_tile,
    fill_tile,
    load_tile,
    make_panel_prefetch,
    specialize_row_count,
    store_tile,
)
from batchscope.backends.cpu.vector import (
    F32,
    LANE_COUNT,
    Pointer,
    TypeTag,
    dispatch_by_format,
    get_address,
    get_elements_per_word,
    jit_inline,
    load_vector,
    make_input_pointer,
    make_pointer,
    prefetch,
    store_partial,
    store_vector,
)
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE

ROW_SUM_FLOATS = 64  # reserved at the start of a thread's scratch for the softmax denominators


@jit_inline
def _accumulate_float_values(
    panel: Pointer,
    tile: Tile,
    weights: Pointer,
    weight_stride: int,
    token_count: int,
    prefetch_streams: PrefetchStreams,
) -> Tile:
    depth = -(-token_count // get_elements_per_word(panel))
    return accumulate_tile(tile, weights, weight_stride, panel, depth, prefetch_streams)


@jit_inline
def _accumulate_quantized_values(
    panel: Pointer,
    tile: Tile,
    weights: Pointer,
    weight_stride: int,
    token_count: int,
    prefetch_streams: PrefetchStreams,
) -> Tile:
    """Read the whole page: the values past `token_count` are multiplied by weights of 0."""
    depth = BLOCK_SIZE // 4
    column_scales = (1.0, 1.0)  # the values' scales are already folded into `weights`
    return accumulate_group(
        tile, weights, weight_stride, panel, depth, column_scales, prefetch_streams
    )


@jit_inline
def _add_key_bias_to_scores(
    storage_type: TypeTag,
    operands: AttentionOperands,
    skipped_page_count: int,
    bias_queries: Pointer,
    query_count: int,
    score_stride: int,
    scratch: Pointer,
) -> None:
    """Add the contribution of `operands.key_bias`, which the cached keys omit, to the scores.

    `scratch` is [TILE_HEIGHT, padded_head_dim], and the scores must directly follow it in memory.
    """
    padded_head_dim = operands.padded_head_dim
    position_count = score_stride if operands.key_bias else 0
    for first_position in range(0, position_count, PANEL_WIDTH):
        rope_offset = (skipped_page_count * BLOCK_SIZE + first_position) * padded_head_dim
        rope_panel = make_pointer(operands.rope_panels, F32) + rope_offset
        next_panel_address = get_address(rope_panel + PANEL_WIDTH * padded_head_dim)
        prefetch_streams = make_panel_prefetch(next_panel_address)
        tile = accumulate_panel(rope_panel, bias_queries, padded_head_dim, 1, prefetch_streams)
        store_tile(tile, TILE_HEIGHT, scratch, PANEL_WIDTH)
        for query in range(query_count):
            scores = scratch + TILE_HEIGHT * padded_head_dim + query * score_stride + first_position
            for offset in range(0, PANEL_WIDTH, LANE_COUNT):
                key_scores = load_vector(scores + offset)
                bias_scores = load_vector(scratch + query * PANEL_WIDTH + offset)
                store_vector(scores + offset, key_scores + bias_scores)


@jit_inline
def _apply_inverse_hadamard(storage_type: TypeTag, accumulators: Pointer, length: int) -> None:
    """Quantized values are cached after a Hadamard transform, which is its own inverse."""
    apply_hadamard_in_place(accumulators, length)


@jit_inline
def _do_nothing(*arguments: object) -> None:
    pass


accumulate_value_page = dispatch_by_format(_accumulate_float_values, _accumulate_quantized_values)
add_key_bias = dispatch_by_format(_do_nothing, _add_key_bias_to_scores)
undo_hadamard = dispatch_by_format(_do_nothing, _apply_inverse_hadamard)


@specialize_row_count
def compute_scores(
    query_count: int, span: QuerySpan, queries: Pointer, out: Pointer, out_stride: int
) -> None:
    """Store `queries @ keys.T` for the pages of `span` in `out`, indexed by [query, position]."""
    task = span.task
    end_page = -(-span.end_position // BLOCK_SIZE)
    panel_length = get_panel_length(task.keys, task.depth)
    for page in range(span.first_page, end_page):
        prefetch_page = make_pointer(get_prefetch_address(span, page), task.keys)
        # An int8 page begins with its values' scales, so its keys end one cache line later.
        prefetch(get_address(prefetch_page + KEY_PANELS_PER_PAGE * panel_length))
        for panel_index in range(KEY_PANELS_PER_PAGE):
            panel = task.keys + get_page_offset(task, page) + panel_index * panel_length
            prefetch_address = get_address(prefetch_page + panel_index * panel_length)
            prefetch_streams = make_panel_prefetch(prefetch_address)
            tile = accumulate_panel(panel, queries, task.depth, 1, prefetch_streams)
            panel_out = out + page * BLOCK_SIZE + panel_index * PANEL_WIDTH
            store_tile(tile, query_count, panel_out, out_stride)


@specialize_row_count
def accumulate_values(
    query_count: int,
    span: QuerySpan,
    weights: Pointer,
    weight_stride: int,
    first_dim: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """Store PANEL_WIDTH dimensions of `weights @ values`, from `first_dim` on, in `out`.

    A span that starts after the shared pages continues from their partial sums in `out`. So the
    summation order is the same as for a sequence that shares no pages.
    """
    task = span.task
    end_page = -(-span.end_position // BLOCK_SIZE)
    elements_per_word = get_elements_per_word(task.values)
    tile = load_tile(out + first_dim, out_stride) if span.first_page else fill_tile(0)
    page_depth = BLOCK_SIZE // elements_per_word
    page_weights_length = get_input_row_length(task.values, page_depth, group_count=1)
    for page in range(span.first_page, end_page):
        panel = task.values + get_page_offset(task, page) + first_dim * BLOCK_SIZE
        prefetch_address = get_prefetch_address(span, end_page - span.first_page + page)
        panel_offset_bytes = first_dim * BLOCK_SIZE * 4 // elements_per_word
        prefetch_streams = make_panel_prefetch(prefetch_address + panel_offset_bytes)
        token_count = min(BLOCK_SIZE, span.end_position - page * BLOCK_SIZE)
        page_weights = weights + page * page_weights_length
        tile = accumulate_value_page(
            panel, tile, page_weights, weight_stride, token_count, prefetch_streams
        )
    store_tile(tile, query_count, out + first_dim, out_stride)


@task_kernel
def paged_attention_kernel(
    encoded_op: Pointer,
    step: StepContext,
    task_index: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    """Attention for one KV head and one shared-prefix group, TILE_HEIGHT queries at a time.

    A query is one query head of one row. The group's queries are numbered row by row.
    """
    operands = unpack_operands(encoded_op, AttentionOperands)
    kv_head_index, group_index = divmod(task_index, len(step.prefix_groups))
    first_tile = step.prefix_groups[group_index, FIRST_TILE_COLUMN]
    tile_count = step.prefix_groups[group_index, TILE_COUNT_COLUMN]
    first_task = make_attention_task(operands, step, kv_head_index, first_tile, storage_type)
    queries_per_kv_head = operands.queries_per_kv_head
    head_dim = operands.head_dim
    padded_head_dim = operands.padded_head_dim
    softmax_scale = np.float32(LOG2_E / math.sqrt(head_dim))

    # The scratch memory holds `row_sums`, `accumulators`, `scores` and `weights`, in that order.
    row_sums = thread.scratch
    accumulators = thread.scratch + ROW_SUM_FLOATS
    scores = accumulators + TILE_HEIGHT * padded_head_dim
    has_shared_pages = step.prefix_groups[group_index, SHARED_PAGES_COLUMN] != 0
    first_span_index = SHARED_PREFIX_SPAN if has_shared_pages else 0
    query_count = 0
    page_count = 0
    for tile_index in range(first_tile, first_tile + tile_count):
        row_count = step.tiles[tile_index, ROW_COUNT_COLUMN]
        query_count += row_count * queries_per_kv_head
        end_position = row_count + step.tiles[tile_index, POSITION_COLUMN]
        page_count = max(page_count, -(-end_position // BLOCK_SIZE))
    page_count -= first_task.skipped_page_count
    score_stride = page_count * BLOCK_SIZE
    page_depth = BLOCK_SIZE // get_elements_per_word(storage_type)
    weight_stride = get_input_row_length(storage_type, page_depth, group_count=page_count)
    weights = make_input_pointer(get_address(scores + TILE_HEIGHT * score_stride), storage_type)

    for first_query in range(0, query_count, TILE_HEIGHT):
        end_query = min(query_count, first_query + TILE_HEIGHT)
        span_arguments = (operands, step, kv_head_index, group_index, first_query, end_query)
        # Most groups have only span 0, so it is computed once for all three loops.
        first_tile_span = make_query_span(*span_arguments, 0, storage_type)

        # scores = queries @ keys.T
        for span_index in range(first_span_index, tile_count):
            if span_index:
                span = make_query_span(*span_arguments, span_index, storage_type)
            else:
                span = first_tile_span
            if span.query_count:
                query_offset = (first_query + span.first_query) * first_task.query_length
                span_queries = first_task.queries + query_offset
                span_scores = scores + span.first_query * score_stride
                compute_scores(span.query_count, span, span_queries, span_scores, score_stride)
        add_key_bias(
            storage_type,
            operands,
            first_task.skipped_page_count,
            first_task.bias_queries + first_query * padded_head_dim,
            end_query - first_query,
            score_stride,
            accumulators,
        )

        # weights = softmax(scores), causally masked and not yet normalized
        for span_index in range(tile_count):
            if span_index:
                span = make_query_span(*span_arguments, span_index, storage_type)
            else:
                span = first_tile_span
            for query in range(span.first_query, span.first_query + span.query_count):
                context_length = (
                    span.task.position
                    + (first_query + query) // queries_per_kv_head
                    + first_task.first_row
                    - span.task.first_row
                    + 1
                )
                padded_length = -(-span.end_position // BLOCK_SIZE) * BLOCK_SIZE
                query_weights = weights + query * weight_stride
                for position in range(context_length - operands.sliding_window):
                    scores[query * score_stride + position] = -np.inf
                row_sums[query] = compute_attention_weights(
                    query_weights,
                    span.task,
                    scores + query * score_stride,
                    context_length,
                    padded_length,
                    softmax_scale,
                )

        # accumulators = weights @ values
        for span_index in range(first_span_index, tile_count):
            if span_index:
                span = make_query_span(*span_arguments, span_index, storage_type)
            else:
                span = first_tile_span
            span_weights = weights + span.first_query * weight_stride
            span_accumulators = accumulators + span.first_query * padded_head_dim
            end_dim = padded_head_dim if span.query_count else 0
            for first_dim in range(0, end_dim, PANEL_WIDTH):
                accumulate_values(
                    span.query_count,
                    span,
                    span_weights,
                    weight_stride,
                    first_dim,
                    span_accumulators,
                    padded_head_dim,
                )
        undo_hadamard(storage_type, accumulators, (end_query - first_query) * padded_head_dim)

        # out = accumulators / row_sums, times the sigmoid of the output gate if there is one
        for query in range(end_query - first_query):
            row_in_group, head_offset = divmod(first_query + query, queries_per_kv_head)
            column = (kv_head_index * queries_per_kv_head + head_offset) * head_dim
            inverse_row_sum = np.float32(1) / row_sums[query]
            row = first_task.first_row + row_in_group
            out = make_pointer(operands.out, activation_type) + row * operands.out_stride + column
            query_head = make_pointer(operands.qkv, F32) + row * operands.qkv_stride + column
            # A row of `qkv` holds the queries, keys and values, and then the gates.
            gates = query_head + (queries_per_kv_head + 2) * operands.num_kv_heads * head_dim
            accumulator = accumulators + query * padded_head_dim
            for dim in range(0, head_dim, LANE_COUNT):
                result = load_vector(accumulator + dim) * inverse_row_sum
                if operands.gated:
                    result = result * sigmoid(load_vector(gates + dim))
                store_partial(out, dim, head_dim, result, scratch=accumulator + dim)
