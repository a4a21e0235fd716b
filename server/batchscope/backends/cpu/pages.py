"""The KV page layout, and the task descriptions that the two attention ops share.

A page holds one KV head's keys and values for one block. Keys are stored as panels of
[dimension, token], and values as panels of [token, dimension], so both attention matmuls run the
microkernel of tile.py directly on the KV cache. An int8 page begins with the scales of its values.
"""

from typing import NamedTuple

import numpy as np

from batchscope.backends.cpu.kv_prefetch import count_pages_before_window
from batchscope.backends.cpu.matmul import get_input_row_length, get_panel_length
from batchscope.backends.cpu.operands import AttentionOperands
from batchscope.backends.cpu.quantized import get_scales_bytes
from batchscope.backends.cpu.tasks import (
    BLOCK_TABLE_COLUMN,
    FIRST_ROW_COLUMN,
    FIRST_TILE_COLUMN,
    POSITION_COLUMN,
    ROW_COUNT_COLUMN,
    SHARED_PAGES_COLUMN,
    StepContext,
)
from batchscope.backends.cpu.tile import PANEL_WIDTH
from batchscope.backends.cpu.vector import (
    F32,
    INT32,
    Pointer,
    TypeTag,
    get_address,
    get_elements_per_word,
    jit_inline,
    make_input_pointer,
    make_pointer,
)
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE

TILE_TOKENS = 8  # the maximum number of rows in a query tile
PREFETCH_DISTANCE_PAGES = 4
KEY_PANELS_PER_PAGE = BLOCK_SIZE // PANEL_WIDTH
SHARED_PREFIX_SPAN = -1  # the `span_index` of a group's shared pages


class AttentionTask(NamedTuple):
    """One KV head for one query tile.

    `position` and `block_table` start at the first page that the sliding window still reaches.
    """

    first_row: int
    row_count: int
    position: int  # of the first row
    block_table: Pointer
    skipped_page_count: int  # the pages before the sliding window
    kv_head_index: int
    # The next three point into this head's page in block 0. Add `get_page_offset` for other pages.
    page_base: Pointer
    keys: Pointer
    values: Pointer
    block_stride: int  # in elements
    depth: int  # words per key
    queries: Pointer  # [row, queries_per_kv_head, query_length], from `first_row`
    query_length: int
    bias_queries: Pointer  # [row, queries_per_kv_head, padded_head_dim], from `first_row`


@jit_inline
def make_attention_task(
    operands: AttentionOperands,
    step: StepContext,
    kv_head_index: int,
    tile_index: int,
    storage_type: TypeTag,
) -> AttentionTask:
    first_row = step.tiles[tile_index, FIRST_ROW_COLUMN]
    row_count = step.tiles[tile_index, ROW_COUNT_COLUMN]
    position = step.tiles[tile_index, POSITION_COLUMN]
    skipped_page_count = count_pages_before_window(operands, position)
    block_tables = make_pointer(step.block_tables.ctypes.data, INT32)
    block_table = block_tables + step.tiles[tile_index, BLOCK_TABLE_COLUMN] + skipped_page_count
    page_base = make_pointer(operands.kv_cache + kv_head_index * operands.page_bytes, storage_type)
    depth = operands.padded_head_dim // get_elements_per_word(storage_type)
    keys = page_base + KEY_PANELS_PER_PAGE * get_scales_bytes(storage_type)
    query_length = get_input_row_length(storage_type, depth, group_count=1)
    first_query = (kv_head_index * step.row_count + first_row) * operands.queries_per_kv_head
    return AttentionTask(
        first_row=first_row,
        row_count=row_count,
        position=position - skipped_page_count * BLOCK_SIZE,
        block_table=block_table,
        skipped_page_count=skipped_page_count,
        kv_head_index=kv_head_index,
        page_base=page_base,
        keys=keys,
        values=keys + KEY_PANELS_PER_PAGE * get_panel_length(storage_type, depth),
        block_stride=operands.block_bytes * get_elements_per_word(storage_type) // 4,
        depth=depth,
        queries=make_input_pointer(operands.queries, storage_type) + first_query * query_length,
        query_length=query_length,
        bias_queries=(
            make_pointer(operands.bias_queries, F32) + first_query * operands.padded_head_dim
        ),
    )


@jit_inline
def get_page_offset(task: AttentionTask, page: int) -> int:
    """Return the offset, in elements, from block 0 to the block of the sequence's `page`."""
    return task.block_table[page] * task.block_stride


class QuerySpan(NamedTuple):
    """Consecutive queries of a register tile, and the range of KV pages that they read together."""

    task: AttentionTask  # of the sequence whose pages are read
    next_task: AttentionTask  # whose pages are prefetched next
    first_query: int  # a row of the register tile
    query_count: int
    first_page: int
    end_position: int  # exclusive


@jit_inline
def make_query_span(
    operands: AttentionOperands,
    step: StepContext,
    kv_head_index: int,
    group_index: int,
    first_query: int,
    end_query: int,
    span_index: int,
    storage_type: TypeTag,
) -> QuerySpan:
    """Return one span of the queries [first_query, end_query) of a shared-prefix group.

    SHARED_PREFIX_SPAN is all of those queries over the shared pages. A `span_index` from 0 is the
    queries in that tile of the group, over the tile's unshared pages. Its `query_count` is 0 if the
    tile has no query in the range.
    """
    first_tile = step.prefix_groups[group_index, FIRST_TILE_COLUMN]
    tile_index = first_tile + max(0, span_index)
    # Both returned spans must have the same Numba type, so this cannot stay int32.
    shared_page_count: int = np.int64(step.prefix_groups[group_index, SHARED_PAGES_COLUMN])  # type: ignore[assignment]
    task = make_attention_task(operands, step, kv_head_index, tile_index, storage_type)
    if span_index < 0:
        return QuerySpan(
            task=task,
            next_task=task,
            first_query=0,
            query_count=end_query - first_query,
            first_page=0,
            end_position=shared_page_count * BLOCK_SIZE,
        )
    is_last_tile = tile_index + 1 == len(step.tiles)
    next_kv_head_index = min(kv_head_index + int(is_last_tile), operands.num_kv_heads - 1)
    next_tile_index = 0 if is_last_tile else tile_index + 1
    next_task = make_attention_task(
        operands, step, next_kv_head_index, next_tile_index, storage_type
    )
    queries_per_row = operands.queries_per_kv_head
    tile_start = (task.first_row - step.tiles[first_tile, FIRST_ROW_COLUMN]) * queries_per_row
    span_start = max(first_query, tile_start)
    span_end = min(end_query, tile_start + task.row_count * queries_per_row)
    end_position = task.position + (span_end - 1 - tile_start) // queries_per_row + 1
    return QuerySpan(
        task=task,
        next_task=next_task,
        first_query=span_start - first_query,
        query_count=max(0, span_end - span_start),
        first_page=shared_page_count,
        end_position=end_position,
    )


@jit_inline
def get_prefetch_address(span: QuerySpan, page: int) -> int:
    """Return the address that is read PREFETCH_DISTANCE_PAGES after `page`.

    `page` counts in reading order: the keys of `span`, its values, then the next task's keys.
    """
    task = span.task
    next_task = span.next_task
    end_page = -(-span.end_position // BLOCK_SIZE)
    page += PREFETCH_DISTANCE_PAGES
    if page < end_page:
        return get_address(task.page_base + get_page_offset(task, page))
    page += span.first_page - end_page
    if page < end_page:
        return get_address(task.values + get_page_offset(task, page))
    page = min(page - end_page + span.first_page, next_task.position // BLOCK_SIZE)
    return get_address(next_task.page_base + get_page_offset(next_task, page))
