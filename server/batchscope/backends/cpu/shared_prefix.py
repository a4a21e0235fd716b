"""Finds the sequences of a step that can read a common prefix together.

A decoding sequence fills only a few rows of attention's register tile, and reads its whole context
for those rows. A shared-prefix group is a run of adjacent sequences whose block tables start with
the same blocks: their queries fill the register tile together, and read the shared pages once.
"""

import functools

import numpy as np

from batchscope.backends.batch import ForwardBatch
from batchscope.backends.cpu.tasks import (
    BLOCK_TABLE_COLUMN,
    POSITION_COLUMN,
    ROW_COUNT_COLUMN,
    SHARED_PAGES_COLUMN,
    TILE_COUNT_COLUMN,
)
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE

MAX_GROUP_TILES = 8  # 8 decode rows fill whole register tiles for any `queries_per_kv_head`
MIN_SHARED_PAGES = 2


@functools.lru_cache(64)
def _make_singleton_groups(tile_count: int) -> np.ndarray:
    """Return one group per tile, with no shared pages. The result is cached: do not modify it."""
    groups = [(tile_index, 1, 0) for tile_index in range(tile_count)]
    return np.array(groups, np.int32).reshape(-1, 3)


def find_shared_prefix_groups(
    batch: ForwardBatch, tiles: np.ndarray, sliding_window: int
) -> np.ndarray:
    """Partition `tiles` into groups, and return (first tile, tile count, shared pages) for each.

    A tile is alone in its group if it shares no pages, or if its `sliding_window` no longer reaches
    position 0.
    """
    block_tables = batch.block_tables
    table_starts = tiles[:, BLOCK_TABLE_COLUMN]
    first_block_ids = block_tables[table_starts]
    if len(set(first_block_ids.tolist())) == len(batch.sequence_table):
        return _make_singleton_groups(len(tiles))

    groups = _make_singleton_groups(len(tiles)).copy()
    positions = tiles[:, POSITION_COLUMN]
    has_same_first_block = first_block_ids[1:] == first_block_ids[:-1]
    # The tiles of one long prompt have the same block table, and fill the register tile alone.
    is_new_sequence = table_starts[1:] != table_starts[:-1]
    is_in_window = tiles[:, ROW_COUNT_COLUMN] + positions <= sliding_window
    can_join_previous = (
        has_same_first_block & is_new_sequence & is_in_window[1:] & is_in_window[:-1]
    )
    first_tile = -1
    last_joined_tile = -1
    for tile_index in (np.flatnonzero(can_join_previous) + 1).tolist():
        previous_start = table_starts[tile_index - 1]
        start = table_starts[tile_index]
        full_page_count = min(positions[tile_index - 1], positions[tile_index]) // BLOCK_SIZE
        previous_block_ids = block_tables[previous_start : previous_start + full_page_count]
        is_same_block = previous_block_ids == block_tables[start : start + full_page_count]
        shared_page_count = full_page_count if is_same_block.all() else int(is_same_block.argmin())
        if shared_page_count < MIN_SHARED_PAGES:
            continue
        if last_joined_tile != tile_index - 1:
            first_tile = tile_index - 1
            groups[first_tile, SHARED_PAGES_COLUMN] = shared_page_count
        elif (
            groups[first_tile, TILE_COUNT_COLUMN] == MAX_GROUP_TILES
            or 2 * shared_page_count < groups[first_tile, SHARED_PAGES_COLUMN]
        ):
            continue  # this tile may start the next group
        groups[first_tile, TILE_COUNT_COLUMN] += 1
        groups[first_tile, SHARED_PAGES_COLUMN] = min(
            shared_page_count, groups[first_tile, SHARED_PAGES_COLUMN]
        )
        groups[tile_index, TILE_COUNT_COLUMN] = 0
        last_joined_tile = tile_index
    return groups[groups[:, TILE_COUNT_COLUMN] > 0]
