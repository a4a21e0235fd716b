"""Lets matmuls prefetch the next layer's KV pages.

Past the ridge, a matmul is compute-bound and leaves memory bandwidth idle, while the attention op
after it is memory-bound. So each thread lists the pages that its decode rows will read, and its
matmul tasks prefetch those pages into the last-level cache. No result depends on the prefetching.
"""

from batchscope.backends.cpu.operands import AttentionOperands
from batchscope.backends.cpu.tasks import (
    BLOCK_TABLE_COLUMN,
    FIRST_TILE_COLUMN,
    POSITION_COLUMN,
    ROW_COUNT_COLUMN,
    SHARED_PAGES_COLUMN,
    TILE_COUNT_COLUMN,
    StepContext,
)
from batchscope.backends.cpu.vector import Pointer, jit_inline, jit_kernel
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE

MIN_PREFETCH_ROWS = 32  # with fewer rows, the weights need all the bandwidth
MAX_PREFETCH_BYTES = 5 << 20  # per thread; more would be evicted before use
MAX_PREFETCH_STRIDE = 32
MAX_PREFETCH_PAGES = 1020

# A prefetch list is an int64 array: four header fields, and then each page's offset in bytes.
CACHE_ADDRESS_FIELD = 0
PAGE_BYTES_FIELD = 1
PAGE_COUNT_FIELD = 2
NEXT_PAGE_FIELD = 3
FIRST_OFFSET_FIELD = 4
PREFETCH_LIST_WORDS = 2 * (FIRST_OFFSET_FIELD + MAX_PREFETCH_PAGES)  # in 32-bit words


@jit_inline
def count_pages_before_window(operands: AttentionOperands, position: int) -> int:
    """Return the number of pages that end before the sliding window of the query at `position`."""
    return max(0, position + 1 - operands.sliding_window) // BLOCK_SIZE


@jit_kernel
def build_prefetch_list(
    prefetch_list: Pointer,
    operands: AttentionOperands,
    step: StepContext,
    first_task: int,
    end_task: int,
) -> None:
    """List the unshared pages of the decode rows in attention tasks [first_task, end_task).

    The page offsets are the same in every layer's KV cache.
    """
    page_count = 0
    max_pages = min(MAX_PREFETCH_PAGES, MAX_PREFETCH_BYTES // operands.page_bytes)
    for task_index in range(first_task, end_task):
        kv_head_index, group_index = divmod(task_index, len(step.prefix_groups))
        first_tile = step.prefix_groups[group_index, FIRST_TILE_COLUMN]
        shared_page_count = step.prefix_groups[group_index, SHARED_PAGES_COLUMN]
        tile_count = step.prefix_groups[group_index, TILE_COUNT_COLUMN]
        for tile_index in range(first_tile, first_tile + tile_count):
            is_decode = step.tiles[tile_index, ROW_COUNT_COLUMN] == 1
            position = step.tiles[tile_index, POSITION_COLUMN]
            end_page = position // BLOCK_SIZE + 1 if is_decode else 0
            first_page = shared_page_count + count_pages_before_window(operands, position)
            for page in range(first_page, min(end_page, first_page + max_pages - page_count)):
                block_id = step.block_tables[step.tiles[tile_index, BLOCK_TABLE_COLUMN] + page]
                page_offset = block_id * operands.block_bytes + kv_head_index * operands.page_bytes
                prefetch_list[FIRST_OFFSET_FIELD + page_count] = page_offset
                page_count += 1
    prefetch_list[PAGE_BYTES_FIELD] = operands.page_bytes
    prefetch_list[PAGE_COUNT_FIELD] = page_count


@jit_inline
def reset_prefetch_list(prefetch_list: Pointer, kv_cache_address: int) -> None:
    """Rewind the list for the layer at `kv_cache_address`. An address of 0 disables the list."""
    prefetch_list[CACHE_ADDRESS_FIELD] = kv_cache_address
    prefetch_list[NEXT_PAGE_FIELD] = 0 if kv_cache_address else MAX_PREFETCH_PAGES


@jit_inline
def has_prefetch_page(prefetch_list: Pointer) -> bool:
    return prefetch_list[NEXT_PAGE_FIELD] < prefetch_list[PAGE_COUNT_FIELD]


@jit_inline
def pop_prefetch_page(prefetch_list: Pointer, depth: int) -> tuple[int, int]:
    """Return the next page's address, and the stride that prefetches it in `depth` iterations."""
    prefetch_list[NEXT_PAGE_FIELD] += 1
    kv_cache_address = prefetch_list[CACHE_ADDRESS_FIELD]
    page_offset = prefetch_list[FIRST_OFFSET_FIELD + prefetch_list[NEXT_PAGE_FIELD] - 1]
    page_address = kv_cache_address + page_offset
    stride = min(MAX_PREFETCH_STRIDE, -(-prefetch_list[PAGE_BYTES_FIELD] // depth))
    return page_address, stride
